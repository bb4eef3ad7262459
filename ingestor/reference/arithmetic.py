"""Arithmetic on estimates. Each step carries its operands' errors forward, and adds its own float32 rounding."""

import math
from collections.abc import Callable

import numpy as np

from ingestor.reference.evaluation import (
    FLOAT32_ROUNDING,
    FLOAT32_SMALLEST_NORMAL,
    Array,
    Estimate,
    Tensors,
    Uncovered,
    require_range,
)
from ingestor.reference.number_types import float_limits
from umd.graph.layout import Ints

# Terms that differ round both ways, so a longer sum of them drifts no further than one of this many.
_LONGEST_CHAIN = 8192


def exact(value: Array | float) -> Estimate:
    return Estimate(np.asarray(value, np.float64))


def rearranged(x: Estimate, function: Callable[[Array], Array]) -> Estimate:
    """The estimate after a function that only moves, repeats or picks elements."""
    return Estimate(function(x.values), 0.0 if x.is_exact else function(np.broadcast_to(x.error, x.values.shape)))


def plus(a: Estimate, b: Estimate) -> Estimate:
    # The rounding is that of the operands, so that a kernel may add several terms in any order.
    return Estimate(a.values + b.values, a.error + b.error + FLOAT32_ROUNDING * (np.abs(a.values) + np.abs(b.values)))


def minus(a: Estimate, b: Estimate) -> Estimate:
    return plus(a, Estimate(-b.values, b.error))


def times(a: Estimate, b: Estimate) -> Estimate:
    values = a.values * b.values
    require_range(values, "FLOAT")
    error = FLOAT32_ROUNDING * np.abs(values) + FLOAT32_SMALLEST_NORMAL
    if not a.is_exact:
        error += a.error * (np.abs(b.values) + b.error)
    if not b.is_exact:
        error += b.error * np.abs(a.values)
    return Estimate(values, error)


def divided(x: Estimate, count: Array | float) -> Estimate:
    """`x / count`, which a kernel may compute with a rounded reciprocal."""
    return times(x, Estimate(np.asarray(1 / count), 2 * FLOAT32_ROUNDING / count))


def operand_precision(tensors: Tensors, edges: str) -> tuple[float, float]:
    """The relative and the absolute error of a conversion to the narrowest type of these edges. It may truncate."""
    limits = [float_limits(tensors[edge].dtype) for edge in edges]
    relative = max(2 * FLOAT32_ROUNDING, *(float(each.eps) for each in limits))
    return relative, max(FLOAT32_SMALLEST_NORMAL, *(float(each.smallest_subnormal) for each in limits))


def sum_rounding(terms: int) -> float:
    """The error of a sum as a share of its terms' sizes. Roundings add up like a random walk.

    The worst case, one rounding for each term, would hide a dropped term.
    """
    return (8 + 2 * math.sqrt(terms)) * FLOAT32_ROUNDING


def drift(sums: Array, terms: Array | int) -> Array:
    """The further error of a sum whose terms are alike, as they then all round the same way."""
    return np.asarray(terms * FLOAT32_ROUNDING * 2 / 3 * np.abs(sums))


def count_along(x: Estimate, axes: Ints) -> int:
    return math.prod(x.values.shape[axis] for axis in axes)


def total(x: Estimate, axes: Ints) -> Estimate:
    """The sum over these axes, which stay, with size 1."""
    terms = count_along(x, axes)
    sums = x.values.sum(axes, keepdims=True)
    chain: Array | int = terms
    if terms > _LONGEST_CHAIN:
        # So long a sum drifts all the way only if the terms that make up most of it are near the largest.
        peaks = np.abs(x.values).max(axes, keepdims=True)
        are_alike = np.square(x.values).sum(axes, keepdims=True) > 0.8 * peaks * np.abs(sums)
        chain = np.where(are_alike, terms, _LONGEST_CHAIN)
    return Estimate(
        sums, (sum_rounding(terms) * np.abs(x.values) + x.error).sum(axes, keepdims=True) + drift(sums, chain)
    )


def average(x: Estimate, axes: Ints) -> Estimate:
    sums, terms = total(x, axes), count_along(x, axes)
    if not terms and sums.values.size:
        raise Uncovered("the reference does not cover a mean of no elements")
    return divided(sums, terms or 1)


def largest(x: Estimate, axes: Ints) -> Estimate:
    """The maximum over these axes, which stay, with size 1."""
    if np.isnan(x.values).any():
        raise Uncovered("the reference does not cover a maximum or minimum over NaN")
    values = x.values.max(axes, keepdims=True, initial=-np.inf)
    if x.is_exact:
        return Estimate(values)
    return Estimate(values, np.fmax((x.values + x.error).max(axes, keepdims=True, initial=-np.inf) - values, 0))


def root(x: Estimate) -> Estimate:
    """The square root of what cannot be negative."""
    values = np.sqrt(x.values)
    moved = np.maximum(np.sqrt(x.values + x.error) - values, values - np.sqrt(np.maximum(x.values - x.error, 0)))
    return Estimate(values, moved + 4 * FLOAT32_ROUNDING * values)
