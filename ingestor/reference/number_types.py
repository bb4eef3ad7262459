"""The values that each element type can hold. This includes the packed types, which no array is laid out as."""

from typing import Any

import ml_dtypes
import numpy as np

from umd.graph.numbers import DTYPES

INTEGERS = ("INT4", "INT8", "UINT8", "INT32", "INT64")

# ml_dtypes holds each value of a packed type in a byte of its own.
VALUE_TYPES = {dtype: np.dtype(array_name) for dtype, (_, array_name) in DTYPES.items()}


def float_limits(dtype: str) -> Any:
    return ml_dtypes.finfo(VALUE_TYPES[dtype])  # type: ignore[no-untyped-call]


def value_range(dtype: str) -> tuple[float, float]:
    """The lowest and the highest finite value of an integer or floating-point type."""
    limits = ml_dtypes.iinfo(VALUE_TYPES[dtype]) if dtype in INTEGERS else float_limits(dtype)  # type: ignore[no-untyped-call]
    return float(limits.min), float(limits.max)
