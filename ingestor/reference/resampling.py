"""Max and average pooling. An index is the position of a maximum among the spatial positions of x, row-major."""

import math

import numpy as np

from ingestor.reference.arithmetic import divided, drift, largest, rearranged, sum_rounding, total
from ingestor.reference.dependent_inputs import NodeInputs, input_chooser
from ingestor.reference.evaluation import Array, Estimate, Tensors, Uncovered, output_dims, reference
from ingestor.reference.windows import PADDING, flattened, window_positions, with_spare_slot
from umd.graph import Node


@reference("resample_fwd")
def forward(node: Node, tensors: Tensors, x: Estimate) -> dict[str, Estimate]:
    dims = output_dims(node, tensors)["y"]
    positions = window_positions(node, x.values.shape, dims, node.attributes["window"])
    # These have the axes batch, channel, tap and window.
    windows = rearranged(x, lambda array: with_spare_slot(array)[..., positions])
    if node.attributes["resample_mode"] == "MAXPOOL":
        results = _maxima(node, windows, positions)
    else:
        results = {"y": divided(total(windows, (2,)), _divisors(node, positions))}
    return {edge: rearranged(result, lambda array: array.reshape(dims)) for edge, result in results.items()}


@reference("resample_bwd")
def backward(node: Node, tensors: Tensors, dy: Estimate, index: Estimate | None = None) -> dict[str, Estimate]:
    dims = output_dims(node, tensors)["dx"]
    positions = window_positions(node, dims, dy.values.shape, node.attributes["window"])
    shares = rearranged(dy, flattened)
    chosen = None
    if index and node.attributes["resample_mode"] == "MAXPOOL":
        chosen = flattened(index.values)
        is_in_window = (chosen[:, :, None] == positions).any(2) | (chosen == PADDING)
        if np.any(index.error) or not is_in_window.all():
            raise Uncovered("the reference does not cover an index that is uncertain, or outside its window")
    else:
        shares = divided(shares, _divisors(node, positions))

    def spread(array: Array) -> Array:
        sums = np.zeros((*dims[:2], math.prod(dims[2:]) + 1))
        for tap in positions:
            sums[..., tap] += array if chosen is None else np.where(chosen == tap, array, 0)
        return sums[..., :PADDING].reshape(dims)

    values, terms = spread(shares.values), len(positions)
    return {
        "dx": Estimate(
            values, spread(sum_rounding(terms) * np.abs(shares.values) + shares.error) + drift(values, terms)
        )
    }


@input_chooser("resample_bwd")
def indices(inputs: NodeInputs) -> None:
    """Gives each window the index of one of its elements."""
    if inputs.is_open("index"):
        x, y = inputs.tensors["dx"].dims, inputs.tensors["dy"].dims
        positions = window_positions(inputs.node, x, y, inputs.node.attributes["window"])
        draws = inputs.random("index").random((*y[:2], *positions.shape), np.float32) + (positions != PADDING)
        inputs.set_indices("index", positions[draws.argmax(2), np.arange(positions.shape[1])])


def _maxima(node: Node, windows: Estimate, positions: Array) -> dict[str, Estimate]:
    """The maximum of each window, and its index. The first of equals is taken, and a zero of padding has index -1."""
    if node.attributes["padding_mode"] == "NEG_INF_PAD":
        if windows.values.size and (positions == PADDING).all(0).any():
            raise Uncovered("the reference does not cover the maximum of a window that holds only padding")
        windows.values[:, :, positions == PADDING] = -np.inf
        is_candidate = positions != PADDING
    else:
        is_candidate = np.ones_like(positions, bool)
    y = largest(windows, (2,))
    first = ((windows.values == y.values) & is_candidate).argmax(2)
    index = positions[first, np.arange(positions.shape[1])].astype(np.float64)
    if windows.is_exact:
        return {"y": y, "index": Estimate(index)}
    # Where a rival is within the error of a computed maximum, a kernel may choose either.
    is_rival = windows.values + windows.error >= (windows.values - windows.error).max(2, keepdims=True)
    distances = np.abs(positions - index[:, :, None])
    return {"y": y, "index": Estimate(index, distances.max(2, where=is_rival & is_candidate, initial=0))}


def _divisors(node: Node, positions: Array) -> Array | int:
    if node.attributes["resample_mode"] == "AVGPOOL_INCLUDE_PADDING":
        return len(positions)
    return np.asarray(np.maximum((positions != PADDING).sum(0), 1))
