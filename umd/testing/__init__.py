"""Graphs for testing matchers and kernels. The three strategies need Hypothesis; the rest does not."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from umd.files.errors import UkdError, install_hint
from umd.testing.comparing import assert_agrees
from umd.testing.sketch import Sketch, generator

if TYPE_CHECKING:
    from umd.testing.strategies import accepted, graphs, near_misses

__all__ = ["Sketch", "accepted", "assert_agrees", "generator", "graphs", "near_misses"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not find_spec("hypothesis"):
        raise UkdError(f"the strategies need Hypothesis; {install_hint('verify')}")
    from umd.testing import strategies

    return getattr(strategies, name)
