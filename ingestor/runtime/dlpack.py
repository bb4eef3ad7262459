"""Reads a DLPack capsule. The capsule is never consumed, so its producer frees it when it is dropped."""

import ctypes
from typing import Any

from ingestor.runtime.views import ArrayError, ArrayView, graph_dtype
from umd.graph.layout import dense_strides

_READ_ONLY = 1
_CUDA_LEGACY_STREAM = 1
_BACKENDS = {2: "cuda", 10: "hip", 13: "cuda"}
# Ordinary memory, and CUDA's and ROCm's pinned memory.
_HOST_DEVICES = (1, 3, 11)
_SIZED_TYPES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_OTHER_TYPES = {
    6: "bool",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}

# Prototypes of our own: those of ctypes.pythonapi are shared with every other library in the process.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


def describe_dlpack(array: Any, stream: int) -> ArrayView:
    try:
        capsule = _export(array, stream)
        name = _capsule_name(capsule)
        address = _capsule_pointer(capsule, name)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArrayError(f"it cannot be exported through DLPack: {error}") from None
    if name == b"dltensor":
        return _view(_DLTensor.from_address(address), True, capsule)
    if name == b"dltensor_versioned" and (versioned := _DLManagedTensorVersioned.from_address(address)).major == 1:
        return _view(versioned.tensor, not versioned.flags & _READ_ONLY, capsule)
    raise ArrayError("its capsule is not of DLPack version 0 or 1")


def _export(array: Any, stream: int) -> object:
    backend = _BACKENDS.get(array.__dlpack_device__()[0])
    consumer = {"cuda": stream or _CUDA_LEGACY_STREAM, "hip": stream, None: None}[backend]
    try:
        return array.__dlpack__(stream=consumer, max_version=(1, 1), copy=False)
    except TypeError:
        # The protocol's way to meet a producer from before version 1.
        return array.__dlpack__(stream=consumer)


def _view(tensor: _DLTensor, writable: bool, capsule: object) -> ArrayView:
    dims = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else dense_strides(dims, range(tensor.ndim))
    sized = f"{_SIZED_TYPES.get(tensor.code, f'type {tensor.code} of width ')}{tensor.bits}"
    dtype = _OTHER_TYPES.get(tensor.code, sized) + (f"x{tensor.lanes}" if tensor.lanes != 1 else "")
    backend = _BACKENDS.get(tensor.device_type, f"DLPack device type {tensor.device_type}")
    device = "cpu" if tensor.device_type in _HOST_DEVICES else f"{backend}:{tensor.device_id}"
    address, element_bytes = tensor.data + tensor.byte_offset, -(-tensor.bits * tensor.lanes // 8)
    return ArrayView(address, graph_dtype(dtype), element_bytes, dims, strides, device, writable, capsule)
