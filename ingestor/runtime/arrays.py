"""Describes an array of any library as a view. Nothing here copies or reads its elements."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from ingestor.runtime.views import ArrayError, ArrayView, graph_dtype
from umd.graph.numbers import ARRAY_DTYPES

if TYPE_CHECKING:
    import numpy as np


def numpy_dtype(name: str) -> np.dtype[Any]:
    import numpy as np

    if name not in ARRAY_DTYPES:
        raise ArrayError(f"NumPy has no type that is laid out as {name} is")
    if "FP8" in name or name == "BFLOAT16":
        # Teaches NumPy the names.
        import ml_dtypes  # noqa: F401
    return np.dtype(ARRAY_DTYPES[name])


def is_torch_tensor(array: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def describe(array: object, stream: int = 0) -> ArrayView:
    """The view of a NumPy, PyTorch or DLPack array. A DLPack producer makes its data ready for `stream`."""
    if is_torch_tensor(array):
        from ingestor.runtime.pytorch import describe_tensor

        return describe_tensor(array)
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(array, numpy.ndarray):
        return _describe_numpy(array, numpy.ndarray)
    if hasattr(array, "__dlpack__"):
        from ingestor.runtime.dlpack import describe_dlpack

        return describe_dlpack(array, stream)
    raise ArrayError(f"expected a NumPy, PyTorch or DLPack array, found {type(array).__name__}")


def describe_as(label: str, array: object, stream: int = 0) -> ArrayView:
    """The view of an array that errors call `label`."""
    try:
        return describe(array, stream)
    except ArrayError as error:
        raise ArrayError(f"{label}: {error}") from None


def _describe_numpy(array: Any, ndarray: Any) -> ArrayView:
    if (kind := type(array)) is not ndarray:
        if (masked := sys.modules.get("numpy.ma")) and isinstance(array, masked.MaskedArray):
            raise ArrayError("it is a masked array, and a kernel would ignore the mask; pass its filled() or its data")
        if kind.__array_ufunc__ is not ndarray.__array_ufunc__:
            raise ArrayError(f"a {kind.__name__} has arithmetic of its own, which a kernel would ignore; use asarray()")
    size = array.itemsize or 1
    if any(stride % size for stride, dim in zip(array.strides, array.shape, strict=True) if dim > 1):
        raise ArrayError(f"its strides of {array.strides} bytes are not whole elements of {size} bytes")
    dtype = graph_dtype(array.dtype.name) if array.dtype.isnative else f"byte-swapped {array.dtype.name}"
    strides = tuple(stride // size for stride in array.strides)
    return ArrayView(array.ctypes.data, dtype, size, array.shape, strides, "cpu", array.flags.writeable, array)
