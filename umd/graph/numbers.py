"""Element types, and the small floating-point formats."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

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


class _Float8(NamedTuple):
    mantissa_bits: int
    bias: int
    nans: tuple[int, ...]
    infinities: tuple[int, ...] = ()


_SIGNED_FLOAT8 = {
    "FP8_E4M3": _Float8(3, 7, nans=(0x7F, 0xFF)),
    "FP8_E5M2": _Float8(2, 15, nans=(0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF), infinities=(0x7C, 0xFC)),
    "FP8_E4M3_FNUZ": _Float8(3, 8, nans=(0x80,)),
    "FP8_E5M2_FNUZ": _Float8(2, 16, nans=(0x80,)),
}


def plain_values(settings: Mapping[str, Any]) -> dict[str, Any]:
    """NumPy's and PyTorch's numbers as Python's own, and arrays and lists as tuples."""
    values = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in settings.items()}
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}


def decode_byte(byte: int, dtype: str) -> float | None:
    """The number that these eight bits stand for, or None if the type is not eight bits wide."""
    if form := _SIGNED_FLOAT8.get(dtype):
        if byte in form.nans:
            return math.nan
        exponent, mantissa = divmod(byte & 0x7F, 1 << form.mantissa_bits)
        significand = mantissa / (1 << form.mantissa_bits) + (exponent > 0)
        size = math.inf if byte in form.infinities else math.ldexp(significand, max(exponent, 1) - form.bias)
        return -size if byte & 0x80 else size
    match dtype:
        case "FP8_E8M0":
            return math.nan if byte == 0xFF else math.ldexp(1, byte - 127)
        case "INT8":
            return float(byte - 256 if byte & 0x80 else byte)
        case "UINT8":
            return float(byte)
        case "BOOLEAN":
            return float(byte != 0)
    return None
