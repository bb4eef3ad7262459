"""Element types: their sizes, their names in arrays, and the values of the 8-bit ones."""

from collections.abc import Mapping
from typing import Any

DTYPE_BITS = {
    "DOUBLE": 64,
    "INT64": 64,
    "FLOAT": 32,
    "INT32": 32,
    "HALF": 16,
    "BFLOAT16": 16,
    "UINT8": 8,
    "INT8": 8,
    "BOOLEAN": 8,
    "FP8_E4M3": 8,
    "FP8_E5M2": 8,
    "FP8_E8M0": 8,
    "FP8_E4M3_FNUZ": 8,
    "FP8_E5M2_FNUZ": 8,
    "FP6_E2M3": 6,
    "FP6_E3M2": 6,
    "FP4_E2M1": 4,
    "INT4": 4,
}
DTYPE_BYTES = {dtype: bits // 8 for dtype, bits in DTYPE_BITS.items() if bits >= 8}

# NumPy, ml_dtypes and PyTorch agree on these names. Types of under a byte are packed, which no array type is.
ARRAY_DTYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BFLOAT16": "bfloat16",
    "DOUBLE": "float64",
    "UINT8": "uint8",
    "INT8": "int8",
    "INT32": "int32",
    "INT64": "int64",
    "BOOLEAN": "bool",
    "FP8_E4M3": "float8_e4m3fn",
    "FP8_E5M2": "float8_e5m2",
    "FP8_E8M0": "float8_e8m0fnu",
    "FP8_E4M3_FNUZ": "float8_e4m3fnuz",
    "FP8_E5M2_FNUZ": "float8_e5m2fnuz",
}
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
