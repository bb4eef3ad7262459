"""Where an array's elements are, whichever library it comes from. Nothing here copies or reads them."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from umd.files.errors import UkdError
from umd.graph.numbers import ARRAY_DTYPES, GRAPH_DTYPES

if TYPE_CHECKING:
    import numpy as np

# NumPy's stubs admit only 0 and -1.
_MAX_OVERLAP_WORK: Any = 10_000


class ArrayError(UkdError):
    """An array cannot be handed to a kernel."""


class ArrayView(Struct, frozen=True):
    """`dtype` is a graph's name for the type where there is one. Strides count elements."""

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
        """Views that interleave do not overlap. When that is too hard to prove, they are taken to."""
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


def numpy_dtype(name: str) -> np.dtype[Any]:
    import numpy as np

    if name not in ARRAY_DTYPES:
        raise ArrayError(f"NumPy has no type that is laid out as {name} is")
    if "FP8" in name or name == "BFLOAT16":
        # Teaches NumPy the names.
        import ml_dtypes  # noqa: F401
    return np.dtype(ARRAY_DTYPES[name])


def graph_dtype(array_dtype: str) -> str:
    """A graph's name for a type such as float32, or the same name if graphs have none."""
    return GRAPH_DTYPES.get(array_dtype, array_dtype)


def is_torch_tensor(array: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def describe(array: object, stream: int = 0) -> ArrayView:
    """Takes a NumPy, PyTorch or DLPack array. A DLPack producer makes its data ready for `stream`."""
    if is_torch_tensor(array):
        return _describe_torch(array)
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(array, numpy.ndarray):
        return _describe_numpy(array)
    if hasattr(array, "__dlpack__"):
        from ingestor.runtime.dlpack import describe_dlpack

        return describe_dlpack(array, stream)
    raise ArrayError(f"expected a NumPy, PyTorch or DLPack array, found {type(array).__name__}")


def _describe_numpy(array: Any) -> ArrayView:
    size = array.itemsize or 1
    if any(stride % size for stride, dim in zip(array.strides, array.shape, strict=True) if dim > 1):
        raise ArrayError(f"its strides of {array.strides} bytes are not whole elements of {size} bytes")
    dtype = graph_dtype(array.dtype.name) if array.dtype.isnative else f"byte-swapped {array.dtype.name}"
    strides = tuple(stride // size for stride in array.strides)
    return ArrayView(array.ctypes.data, dtype, size, array.shape, strides, "cpu", array.flags.writeable, array)


def _describe_torch(tensor: Any) -> ArrayView:
    torch = sys.modules["torch"]
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise ArrayError("it is not a dense tensor")
    if tensor.is_neg():
        raise ArrayError("its negation is pending; call resolve_neg() first")
    try:
        address = tensor.data_ptr()
    except RuntimeError as error:
        raise ArrayError(f"it has no memory: {error}") from None
    # PyTorch calls AMD's GPUs cuda too.
    device = str(tensor.device).replace("cuda", "hip" if torch.version.hip else "cuda")
    dtype = graph_dtype(str(tensor.dtype).removeprefix("torch."))
    return ArrayView(address, dtype, tensor.itemsize, tuple(tensor.shape), tensor.stride(), device, True, tensor)
