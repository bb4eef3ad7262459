"""Convolution and its gradients, as matrix products of the filters and the windows of the input."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ingestor.reference.arithmetic import drift
from ingestor.reference.dependent_inputs import NodeInputs, input_chooser
from ingestor.reference.evaluation import Array, Estimate, Tensors, Uncovered, output_dims, reference
from ingestor.reference.inputs import IEEE_TYPES
from ingestor.reference.matmul import sum_of_products
from ingestor.reference.windows import PADDING, flattened, window_positions, with_spare_slot
from umd.graph import Node
from umd.graph.layout import Ints
from umd.graph.shapes.convolution import WINDOW, convolution_groups

# Windows are copied out for BLAS about this many elements at a time, which keeps them in cache.
_PATCH_ELEMENTS = 1 << 19
_LEAST_POSITIONS = 256


@reference("convolution_fwd")
def convolution(node: Node, tensors: Tensors, x: Estimate, w: Estimate) -> dict[str, Estimate]:
    convolve = partial(_convolve, node, output_dims(node, tensors)["y"])
    return {"y": sum_of_products(convolve, x, w, terms=math.prod(w.values.shape[1:]))}


@reference("convolution_bwd_data")
def data_gradient(node: Node, tensors: Tensors, dy: Estimate, w: Estimate) -> dict[str, Estimate]:
    dims = output_dims(node, tensors)["dx"]
    groups, positions = _groups_and_positions(node, dims, w.values.shape, dy.values.shape)
    batch, (filters, channels) = dims[0], w.values.shape[:2]

    def scatter(dy: Array, w: Array) -> Array:
        rows = _as_rows(_by_group(flattened(dy), groups))
        weights = w.reshape(groups, filters // groups, channels, len(positions))
        dx = np.zeros((groups, math.prod(dims[2:]) + 1, batch, channels), np.result_type(dy, w))
        for tap, targets in enumerate(positions):
            products = rows @ np.ascontiguousarray(weights[..., tap])
            dx[:, targets] += products.reshape(groups, len(targets), batch, channels)
        return dx[:, :PADDING].transpose(2, 0, 3, 1).reshape(dims)

    return {"dx": _gradient(scatter, dy, w, terms=filters // groups * len(positions))}


@reference("convolution_bwd_filter")
def filter_gradient(node: Node, tensors: Tensors, x: Estimate, dy: Estimate) -> dict[str, Estimate]:
    dims = output_dims(node, tensors)["dw"]
    groups, positions = _groups_and_positions(node, x.values.shape, dims, dy.values.shape)
    if (positions == PADDING).any() and not np.isfinite(dy.values).all():
        raise Uncovered("the reference does not cover NaN or an infinity in a dy that may be multiplied by padding")

    def gather(x: Array, dy: Array) -> Array:
        columns = _as_rows(_by_group(flattened(dy), groups)).swapaxes(1, 2)
        padded = _by_group(with_spare_slot(x), groups)
        return np.stack([columns @ _as_rows(padded[:, sources]) for sources in positions], -1).reshape(dims)

    return {"dw": _gradient(gather, x, dy, terms=len(dy.values) * positions.shape[1])}


@input_chooser("convolution_bwd_data", "convolution_bwd_filter")
def gradient_inputs(inputs: NodeInputs) -> None:
    """Keeps hard data to one operand. The other is small enough that a sum in half precision stays finite."""
    edge = "w" if "w" in inputs.tensors else "dy"
    tensor = inputs.tensors[edge]
    if tensor.dtype in IEEE_TYPES:
        amplitude = 2 / max(tensor.numel / max(tensor.dims[1], 1), 1) ** 0.25
        inputs.set_uniform(edge, -amplitude, amplitude)


def _gradient(product: Callable[[Array, Array], Array], a: Estimate, b: Estimate, terms: int) -> Estimate:
    # These sums are long, and their terms may all have one sign.
    values, error = sum_of_products(product, a, b, terms)
    return Estimate(values, error + drift(values, terms))


def _groups_and_positions(node: Node, x: Ints, w: Ints, y: Ints) -> tuple[int, Array]:
    positions = window_positions(node, x, y, w[2:])
    # Reversing the taps in row-major order flips the filter along every axis.
    return convolution_groups(x, w), positions[:: -1 if node.attributes["conv_mode"] == "CONVOLUTION" else 1]


def _by_group(array: Array, groups: int) -> Array:
    """An array of batch, channel and position, as one of group, position, batch and channel."""
    batch, channels, positions = array.shape
    return np.ascontiguousarray(array.reshape(batch, groups, channels // groups, positions).transpose(1, 3, 0, 2))


def _as_rows(array: Array) -> Array:
    groups, positions, batch, channels = array.shape
    return array.reshape(groups, positions * batch, channels)


def _convolve(node: Node, dims: tuple[int, ...], x: Array, w: Array) -> Array:
    pre, post, stride, dilation = (node.attributes[name] for name in WINDOW)
    y = np.zeros(dims, np.result_type(x, w))
    if y.size == 0 or w.size == 0:
        return y
    spatial = tuple(range(2, x.ndim))
    groups = convolution_groups(x.shape, w.shape)
    if node.attributes["conv_mode"] == "CONVOLUTION":
        w = np.flip(w, spatial)
    filters = w.reshape(groups, len(w) // groups, -1)

    padded = np.pad(x, [(0, 0), (0, 0), *zip(pre, post, strict=True)])
    reach = tuple(step * (taps - 1) + 1 for step, taps in zip(dilation, w.shape[2:], strict=True))
    windows: Any = sliding_window_view(padded, reach, spatial)
    windows = windows[..., *(slice(None, None, step) for step in (*stride, *dilation))]
    # Both end in the batch and the output's extents, after (channel, taps) and (filter).
    windows = windows.transpose(1, *range(x.ndim, windows.ndim), 0, *spatial)
    by_filter: Any = y.swapaxes(0, 1)

    terms = filters.shape[2]
    positions = max(_PATCH_ELEMENTS // (groups * terms), _LEAST_POSITIONS // groups, 1)
    for block in _blocks(by_filter.shape[1:], positions):
        part = by_filter[..., *block]
        part[...] = (filters @ windows[..., *block].reshape(groups, terms, -1)).reshape(part.shape)
    return y


def _blocks(shape: tuple[int, ...], limit: int) -> Iterator[tuple[slice, ...]]:
    """Slices that cover `shape` in pieces of at most `limit` elements."""
    inner = math.prod(shape[1:])
    step = max(limit // inner, 1)
    rests = list(_blocks(shape[1:], limit)) if inner > limit else [(slice(None),) * len(shape[1:])]
    for start in range(0, shape[0], step):
        for rest in rests:
            yield (slice(start, start + step), *rest)
