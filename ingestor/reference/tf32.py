"""The further error of a sum of products on matrix cores that take float operands as TF32."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from ingestor.reference.evaluation import FLOAT32_ROUNDING, FLOAT32_SMALLEST_NORMAL, Array, Estimate, Uncovered

_ROUNDING = 2.0**-11
_DROPPED_BITS = 13
# A random walk of roundings is allowed this many of its largest steps, which is about ten standard deviations.
_STEPS = 3

is_tf32_allowed = ContextVar("tf32", default=False)


@contextmanager
def allowing_tf32() -> Iterator[None]:
    """Within this, the bound of every sum of products is that of TF32."""
    token = is_tf32_allowed.set(True)
    try:
        yield
    finally:
        is_tf32_allowed.reset(token)


def rounded(values: Array) -> Array:
    """The nearest values with 10 bits of mantissa. Ties go away from zero."""
    bits = np.asarray(values, np.float32).view(np.uint32) + np.uint32(1 << _DROPPED_BITS - 1)
    return np.where(np.isfinite(values), (bits >> _DROPPED_BITS << _DROPPED_BITS).view(np.float32), values)


def tf32_error(product: Callable[[Array, Array], Array], a: Estimate, b: Estimate, sums: Array, terms: int) -> Array:
    """What `sums`, which is `product(a, b)`, may lose beyond float32's error.

    The worst case, with every rounding the same way, would hide a dropped term in a sum of a thousand. So the bound is
    what rounding these very operands does, plus a random walk for a kernel that rounds only some, or ties to even.
    """
    near_a, near_b = rounded(a.values), rounded(b.values)
    if any((np.isinf(near) & np.isfinite(x.values)).any() for near, x in ((near_a, a), (near_b, b))):
        raise Uncovered("an operand is so near the largest float that it overflows TF32")
    size_a, size_b = np.abs(a.values), np.abs(b.values)
    spread = np.sqrt(product(np.square(size_a), np.square(size_b)))
    # Matrix cores truncate as they add, so that error does not average out.
    error: Array = terms * (FLOAT32_ROUNDING * (np.abs(sums) + spread) + FLOAT32_SMALLEST_NORMAL)
    if inexact := sum(
        not x.is_exact or bool((abs(near - x.values) > 0).any()) for near, x in ((near_a, a), (near_b, b))
    ):
        step = (1 + _ROUNDING) ** inexact - 1
        likely = np.abs(product(near_a, near_b) - sums) + _STEPS * step * spread
        error += np.fmin(likely, step * product(size_a, size_b))
    # A subnormal operand may be flushed to zero, however large the other is.
    tiny_a, tiny_b = (np.where(size < FLOAT32_SMALLEST_NORMAL, size, 0) for size in (size_a, size_b))
    if tiny_a.any() or tiny_b.any():
        error += product(tiny_a, size_b) + product(size_a, tiny_b)
    return error
