"""Descriptors in, running kernels out."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ingestor.library import Library
    from ingestor.natives import Launches, Problem, native
    from ingestor.plan import Plan
    from ingestor.selection import Candidate, NoKernelError, Selection

__all__ = ["Candidate", "Launches", "Library", "NoKernelError", "Plan", "Problem", "Selection", "native"]

_MODULES = {
    "Library": "library",
    "Plan": "plan",
    **dict.fromkeys(("Launches", "Problem", "native"), "natives"),
    **dict.fromkeys(("Candidate", "NoKernelError", "Selection"), "selection"),
}


def __getattr__(name: str) -> Any:
    """Each name is imported on first use, so that a worker or a short command loads only what it needs."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
