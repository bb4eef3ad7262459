"""Reduction over the axes on which the result has size 1."""

from collections.abc import Callable

import numpy as np

from ingestor.reference.arithmetic import average, count_along, largest, root, times, total
from ingestor.reference.dependent_inputs import NodeInputs, input_chooser
from ingestor.reference.evaluation import (
    FLOAT32_ROUNDING,
    FLOAT32_SMALLEST_NORMAL,
    Estimate,
    Tensors,
    Uncovered,
    output_dims,
    reference,
    require_range,
)
from ingestor.reference.number_types import INTEGERS
from umd.graph import Node
from umd.graph.layout import Ints


def _negated(x: Estimate) -> Estimate:
    return Estimate(-x.values, x.error)


def _sizes(x: Estimate) -> Estimate:
    return Estimate(np.abs(x.values), x.error)


def _product(x: Estimate, axes: Ints) -> Estimate:
    sizes = np.abs(x.values)
    # In some order of the factors, a partial product is as large as this. It also scales up one that underflows.
    peak = np.maximum(sizes, 1).prod(axes, keepdims=True, where=np.isfinite(sizes))
    require_range(np.minimum(peak, np.finfo(np.float64).max), "FLOAT")
    values = x.values.prod(axes, keepdims=True)
    reach = (sizes + x.error).prod(axes, keepdims=True)
    rounding = count_along(x, axes) * FLOAT32_ROUNDING
    return Estimate(values, np.abs(reach * (1 + rounding) - np.abs(values)) + FLOAT32_SMALLEST_NORMAL * peak)


def _product_of_nonzero(x: Estimate, axes: Ints) -> Estimate:
    if ((np.abs(x.values) <= x.error) & (x.error > FLOAT32_SMALLEST_NORMAL)).any():
        raise Uncovered("the reference does not cover MUL_NO_ZEROS of a computed factor that may or may not be zero")
    return _product(Estimate(np.where(x.values == 0, 1, x.values), x.error), axes)


_MODES: dict[str, Callable[[Estimate, Ints], Estimate]] = {
    "ADD": total,
    "AVG": average,
    "NORM1": lambda x, axes: total(_sizes(x), axes),
    "NORM2": lambda x, axes: root(total(times(x, x), axes)),
    "MUL": _product,
    "MUL_NO_ZEROS": _product_of_nonzero,
    "MAX_OP": largest,
    "MIN_OP": lambda x, axes: _negated(largest(_negated(x), axes)),
    "AMAX": lambda x, axes: largest(_sizes(x), axes),
}


@reference("reduction")
def reduction(node: Node, tensors: Tensors, **edges: Estimate) -> dict[str, Estimate]:
    mode, dims = node.attributes["mode"], output_dims(node, tensors)["out"]
    if mode in ("MAX_OP", "MIN_OP", "AMAX") and tensors["out"].numel > tensors["in"].numel:
        raise Uncovered("the reference does not cover a maximum or minimum of no elements")
    return {"out": _MODES[mode](edges["in"], tuple(axis for axis, size in enumerate(dims) if size == 1))}


@input_chooser("reduction")
def factors(inputs: NodeInputs) -> None:
    """Gives a product factors so near 1 that it stays in range, and zeros where it is to skip them."""
    mode, x = inputs.node.attributes["mode"], inputs.tensors["in"]
    if mode.startswith("MUL") and x.numel and x.dtype not in (*INTEGERS, "BOOLEAN", "FP8_E8M0"):
        random, reach = inputs.random("in"), min(16 * inputs.tensors["out"].numel / x.numel, 1)
        signs = random.choice((-1, 1) if mode == "MUL" else (-1, -1, 0, 1, 1), x.dims)
        inputs.set("in", signs * np.exp2(random.uniform(-reach, reach, x.dims)))
