"""The further error of a sum of products on matrix cores that take float operands as TF32."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from ingestor.reference.evaluation import (
    FLOAT32_ROUNDING,
    FLOAT32_SMALLEST_NORMAL,
    Array,
    Estimate,
    Uncovered,
    scaled_size,
)

_ROUNDING = 2.0**-11
_DROPPED_BITS = 13
# A random walk of roundings is allowed this many of its largest steps, which is about ten standard deviations.
_STEPS = 3
# Operands are scaled to below 2 to this power, so that sums of products of their squares stay in range.
_SCALED_BITS = 24

is_tf32_allowed = ContextVar("tf32", default=False)


@contextmanager
def allowing_tf32() -> Iterator[None]:
    """Within this, the bound of every sum of products is that of TF32."""
    token = is_tf32_allowed.set(True)
    try:
        yield
    finally:
        is_tf32_allowed.reset(token)


def tf32_error(
    product: Callable[[Array, Array], Array], a: Estimate, b: Estimate, sums: Array, sizes: Array, terms: int
) -> Array:
    """What `sums`, which is `product(a, b)`, may lose beyond float32's error. `sizes` bounds `product(|a|, |b|)`.

    The worst case, with every rounding the same way, would hide a dropped term in a sum of a thousand. So the bound is
    what rounding these very operands does, plus a random walk for a kernel that rounds only some, or ties to even.
    """
    left, right = _Factor(a), _Factor(b)
    spread = np.ldexp(np.sqrt(product(left.squares, right.squares)), left.exponent + right.exponent)
    # Matrix cores truncate as they add, so that error does not average out.
    error = scaled_size(sums, terms * FLOAT32_ROUNDING)
    error += spread * (terms * FLOAT32_ROUNDING)
    error += terms * FLOAT32_SMALLEST_NORMAL
    if step := (1 + _ROUNDING) ** (left.is_rounded + right.is_rounded) - 1:
        likely = np.abs(np.subtract(product(left.nearest, right.nearest), sums, dtype=np.float32))
        likely += spread * (_STEPS * step)
        error += np.fmin(likely, sizes * step, out=likely)
    # A subnormal operand may be flushed to zero, however large the other is.
    if left.subnormals.any() or right.subnormals.any():
        error += product(left.subnormals, right.sizes) + product(left.sizes, right.subnormals)
    return error


class _Factor:
    """What the bound needs of one operand. It is all float32, which is enough for a bound and twice as fast."""

    def __init__(self, x: Estimate) -> None:
        values = x.values.astype(np.float32)
        is_finite = np.isfinite(values)
        # Ties go away from zero.
        bits = (values.view(np.uint32) + np.uint32(1 << _DROPPED_BITS - 1)) >> _DROPPED_BITS << _DROPPED_BITS
        self.nearest = np.where(is_finite, bits.view(np.float32), values)
        if np.isinf(self.nearest).any(where=is_finite):
            raise Uncovered("an operand is so near the largest float that it overflows TF32")
        self.is_rounded = not x.is_exact or bool((self.nearest != x.values).any(where=is_finite))
        self.sizes = np.abs(values)
        self.subnormals = np.where(self.sizes < FLOAT32_SMALLEST_NORMAL, self.sizes, 0)
        self.exponent = int(np.frexp(self.sizes.max(where=is_finite, initial=0))[1]) - _SCALED_BITS
        self.squares = np.square(np.ldexp(values, -self.exponent))
