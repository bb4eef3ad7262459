"""Element types: their sizes, their names in arrays, and the values of the 8-bit ones."""

from collections.abc import Mapping
from typing import Any

# Each type's bits, and the name that NumPy, ml_dtypes and PyTorch agree on.
DTYPES = {
    "FLOAT": (32, "float32"),
    "HALF": (16, "float16"),
    "BFLOAT16": (16, "bfloat16"),
    "DOUBLE": (64, "float64"),
    "UINT8": (8, "uint8"),
    "INT8": (8, "int8"),
    "INT32": (32, "int32"),
    "INT64": (64, "int64"),
    "BOOLEAN": (8, "bool"),
    "FP8_E4M3": (8, "float8_e4m3fn"),
    "FP8_E5M2": (8, "float8_e5m2"),
    "FP8_E8M0": (8, "float8_e8m0fnu"),
    "FP8_E4M3_FNUZ": (8, "float8_e4m3fnuz"),
    "FP8_E5M2_FNUZ": (8, "float8_e5m2fnuz"),
    "FP6_E2M3": (6, "float6_e2m3fn"),
    "FP6_E3M2": (6, "float6_e3m2fn"),
    "FP4_E2M1": (4, "float4_e2m1fn"),
    "INT4": (4, "int4"),
}
DTYPE_BITS = {dtype: bits for dtype, (bits, _) in DTYPES.items()}
DTYPE_BYTES = {dtype: bits // 8 for dtype, bits in DTYPE_BITS.items() if bits >= 8}
# A graph packs the types of under a byte, and no array type is laid out like that.
ARRAY_DTYPES = {dtype: array_name for dtype, (bits, array_name) in DTYPES.items() if bits >= 8}
GRAPH_DTYPES = {array_name: name for name, array_name in ARRAY_DTYPES.items()}


def plain_values(settings: Mapping[str, Any]) -> dict[str, Any]:
    """NumPy's and PyTorch's numbers as Python's own, and arrays and lists as tuples."""
    values = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in settings.items()}
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}


def decode_byte(byte: int, dtype: str) -> float | None:
    """The number that these eight bits stand for, or None if the type is not eight bits wide."""
    if DTYPE_BITS.get(dtype) != 8:
        return None
    # They are slow to import, and few graphs hold an 8-bit constant. ml_dtypes teaches NumPy the FP8 names.
    import ml_dtypes  # noqa: F401
    import numpy as np

    return float(np.frombuffer(bytes([byte]), ARRAY_DTYPES[dtype])[0])
