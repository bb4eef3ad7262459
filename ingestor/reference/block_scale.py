"""Quantizing and dequantizing, with one scale for each block of elements."""

import numpy as np

from ingestor.reference.arithmetic import rearranged, times
from ingestor.reference.dependent_inputs import NodeInputs, input_chooser
from ingestor.reference.evaluation import (
    FLOAT32_ROUNDING,
    FLOAT32_SMALLEST_NORMAL,
    Array,
    Estimate,
    Tensors,
    Uncovered,
    output_dims,
    reference,
)
from ingestor.reference.number_types import INTEGERS, float_limits, value_range
from umd.graph import Node
from umd.graph.layout import Ints
from umd.graph.shapes.block_scale import block_dims, scale_dims

_SCALE_TYPES = ("FLOAT", "HALF", "BFLOAT16", "FP8_E8M0")


@reference("block_scale_dequantize")
def dequantize(node: Node, tensors: Tensors, x: Estimate, scale: Estimate) -> dict[str, Estimate]:
    dims = output_dims(node, tensors)["y"]
    if node.attributes["is_negative_scale"]:
        power = np.exp2(-scale.values)
        moved = np.exp2(scale.error + 4 * FLOAT32_ROUNDING * (1 + np.abs(scale.values))) - 1
        scale = Estimate(power, np.where(power > 0, power * moved, 0) + FLOAT32_SMALLEST_NORMAL)
    block = block_dims(dims, node.attributes)
    return {"y": times(x, rearranged(scale, lambda array: _for_each_element(array, dims, block)))}


@reference("block_scale_quantize")
def quantize(node: Node, tensors: Tensors, x: Estimate) -> dict[str, Estimate]:
    """A block's scale is the least of its type that brings the block within the range of y."""
    dims = output_dims(node, tensors)["y"]
    y_type, scale_type = tensors["y"].dtype, tensors["scale"].dtype
    if scale_type not in _SCALE_TYPES or y_type in ("UNSET", "BOOLEAN", "DOUBLE", "FP8_E8M0"):
        raise Uncovered(f"the reference does not cover quantizing to {y_type} with scales of type {scale_type}")
    if not np.isfinite(x.values).all():
        raise Uncovered("the reference does not cover quantizing NaN or an infinity")
    block = block_dims(dims, node.attributes)
    lowest, highest = value_range(y_type)

    def scales_for(sizes: Array) -> Array:
        for axis, extent in enumerate(block):
            if extent > 1 and dims[axis]:
                sizes = np.maximum.reduceat(sizes, np.arange(0, dims[axis], extent), axis)
        return _rounded_up(sizes / highest, scale_type)

    def quantized(values: Array, scales: Array) -> Array:
        divisors = _for_each_element(scales, dims, block)
        ratios = np.where(divisors == 0, 0, values / divisors).clip(lowest, highest)
        return np.rint(ratios) if y_type in INTEGERS else ratios

    # A ratio that is rounded to float32 may end on the other side of a step, in the scale or in y.
    sizes = np.abs(x.values)
    slack = x.error + 4 * FLOAT32_ROUNDING * sizes
    scale, low, high = scales_for(sizes), scales_for(np.maximum(sizes - slack, 0)), scales_for(sizes + slack)
    y = quantized(x.values, scale)
    ends = [np.abs(quantized(x.values + sign * slack, end) - y) for sign in (-1, 1) for end in (low, high)]
    return {"y": Estimate(y, np.max(ends, 0)), "scale": Estimate(scale, np.maximum(high - scale, scale - low))}


@input_chooser("block_scale_dequantize")
def exponents(inputs: NodeInputs) -> None:
    if inputs.node.attributes["is_negative_scale"]:
        inputs.set_uniform("scale", 0.5, 8)


@input_chooser("block_scale_quantize")
def unlike_blocks(inputs: NodeInputs) -> None:
    """Gives the blocks different sizes. Otherwise most would get the same scale, and a mix-up would not show."""
    if (x := inputs.get("x")) is not None:
        block = block_dims(x.shape, inputs.node.attributes)
        sizes = np.exp2(inputs.random("x").uniform(-6, 0, scale_dims(x.shape, block)))
        inputs.set("x", x * _for_each_element(sizes, x.shape, block))


def _for_each_element(scales: Array, dims: Ints, block: Ints) -> Array:
    return scales[np.ix_(*(np.arange(size) // extent for size, extent in zip(dims, block, strict=True)))]


def _rounded_up(values: Array, dtype: str) -> Array:
    limits = float_limits(dtype)
    steps = np.exp2(np.maximum(np.floor(np.log2(values)), limits.minexp) - limits.nmant)
    return np.asarray(np.minimum(np.ceil(values / steps) * steps, float(limits.max)))
