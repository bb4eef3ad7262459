"""The view of an array: where its elements are, in terms that belong to no library."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from msgspec import Struct

from umd.files.errors import UkdError
from umd.graph.numbers import GRAPH_DTYPES

if TYPE_CHECKING:
    import numpy as np

# NumPy's stubs admit only 0 and -1.
_MAX_OVERLAP_WORK: Any = 10_000


class ArrayError(UkdError):
    """An array cannot be handed to a kernel."""


class ArrayView(Struct, frozen=True):
    """An array's place and layout. `dtype` is a graph's name for the type, if any, and strides count elements."""

    address: int
    dtype: str
    element_bytes: int
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    device: str
    writable: bool
    # Keeps the memory alive.
    owner: object = None

    def overlaps(self, other: ArrayView) -> bool:
        """Whether the two share a byte. Views that interleave do not, unless that is too hard to prove."""
        import numpy as np

        try:
            return bool(np.shares_memory(self._outline(), other._outline(), max_work=_MAX_OVERLAP_WORK))
        except np.exceptions.TooHardError:
            return True

    def _outline(self) -> np.ndarray[Any, Any]:
        """An array at the same addresses, which must never be read."""
        from types import SimpleNamespace

        import numpy as np

        interface = {
            "version": 3,
            "data": (self.address or 1, True),
            # Not V, on which NumPy 2.1.0 crashes.
            "typestr": f"|S{self.element_bytes}",
            "shape": self.dims,
            "strides": tuple(stride * self.element_bytes for stride in self.strides),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))


def graph_dtype(array_dtype: str) -> str:
    """A graph's name for a type such as float32, or the same name if graphs have none."""
    return GRAPH_DTYPES.get(array_dtype, array_dtype)
