"""Descriptors in, running kernels out."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ingestor.library import Library
    from ingestor.runtime.plan import Plan
    from ingestor.selection.catalog import Candidate, NoKernelError, Selection
    from ingestor.selection.natives import Launches, Problem, native

__all__ = ["Candidate", "Launches", "Library", "NoKernelError", "Plan", "Problem", "Selection", "native"]

_MODULES = {
    "Library": "library",
    "Plan": "runtime.plan",
    **dict.fromkeys(("Launches", "Problem", "native"), "selection.natives"),
    **dict.fromkeys(("Candidate", "NoKernelError", "Selection"), "selection.catalog"),
}


def __getattr__(name: str) -> Any:
    """Each name is imported on first use, so that a worker or a short command loads only what it needs."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
