"""Batch, layer and RMS normalization. They differ in their axes, and RMS normalization takes no mean away."""

import math

import numpy as np

from ingestor.reference.arithmetic import (
    average,
    count_along,
    divided,
    exact,
    minus,
    plus,
    rearranged,
    sum_rounding,
    times,
    total,
)
from ingestor.reference.dependent_inputs import NodeInputs, input_chooser
from ingestor.reference.evaluation import FLOAT32_ROUNDING, Estimate, Tensors, Uncovered, output_dims, reference
from umd.graph import Node
from umd.graph.layout import Ints
from umd.graph.shapes.norms import ACTIVATIONS, NORMS, PARAMETERS, SCALARS, NormAxes, collapsed, norm_axes

Edges = dict[str, Estimate]

# batchnorm_bwd has no epsilon of its own, and hipDNN's reference uses this one.
_USUAL_EPSILON = 1e-5
# The ranges of random inputs. Epsilon is large, so that a fault in its use shows in any type.
_RANGES = {
    **dict.fromkeys(("scale", "bias", "prev_running_mean"), (-2, 2)),
    **dict.fromkeys(("variance", "prev_running_variance"), (0.01, 2)),
    **dict.fromkeys(("epsilon", "momentum"), (0.1, 0.4)),
}


def norm(node: Node, tensors: Tensors, **edges: Estimate) -> Edges:
    dims = output_dims(node, tensors)
    if any(edge.startswith("peer_stats") for edge in edges):
        raise Uncovered("the reference does not cover statistics that are shared between devices")
    # With given statistics, each element of x is on its own.
    elementwise = "x" if node.op.startswith("batchnorm_inference") else None
    if any(np.isinf(edge.values).any() for name, edge in edges.items() if name != elementwise):
        raise Uncovered("the reference does not cover an infinity in a norm")
    x = tensors["x"].dims
    axes = norm_axes(node.op, {edge: tensors[edge].dims for edge in edges}, node.attributes)
    for edge in edges.keys() - ACTIVATIONS:
        full = () if edge in SCALARS else collapsed(x, axes.shared if edge in PARAMETERS else axes.normalized)
        edges[edge] = _reshaped(edges[edge], full)
    if node.op == "batchnorm_bwd":
        edges["epsilon"] = exact(_USUAL_EPSILON)
    results = (_backward if "dy" in edges else _forward)(edges, axes, is_centred=not node.op.startswith("rms_norm"))
    return {edge: _reshaped(results[edge], dims[edge]) for edge in dims}


for _op in NORMS:
    reference(_op)(norm)


@input_chooser(*NORMS)
def norm_inputs(inputs: NodeInputs) -> None:
    """Keeps hard data to x and dy, and gives a backward pass the statistics of its x."""
    for edge, (low, high) in _RANGES.items():
        inputs.set_uniform(edge, low, high)
    node, x, given = inputs.node, inputs.get("x"), inputs.get("epsilon")
    axes = norm_axes(node.op, {edge: inputs.tensors[edge].dims for edge in node.inputs}, node.attributes).normalized
    epsilon = _USUAL_EPSILON if given is None else abs(given.item())
    if x is not None and x.size:
        if inputs.data == "wide":
            # Every second row is so small that the place of epsilon shows, however small that is.
            rows = collapsed(x.shape, axes)
            small = inputs.random("x").uniform(-1, 1, x.shape) * max(math.sqrt(epsilon), 1e-3)
            inputs.set("x", np.where(np.arange(math.prod(rows)).reshape(rows) % 2, small, x))
        if "dy" in node.inputs:
            given_x = {"x": Estimate(np.asarray(inputs.get("x"))), "epsilon": exact(epsilon)}
            _, statistics = _normalize(given_x, axes, not node.op.startswith("rms_norm"), 0)
            for edge in statistics.keys() & node.inputs.keys():
                inputs.set(edge, statistics[edge].values.reshape(inputs.tensors[edge].dims))
    for edge in ("inv_variance", "inv_rms"):
        inputs.set_uniform(edge, 0.5, 2)


def _forward(edges: Edges, axes: NormAxes, is_centred: bool) -> Edges:
    normalized, results = _normalize(edges, axes.normalized, is_centred, 4 * FLOAT32_ROUNDING)
    y = times(normalized, edges["scale"])
    if bias := edges.get("bias"):
        # A kernel that folds the mean into the bias rounds the bias once more.
        y = plus(y, Estimate(bias.values, bias.error + FLOAT32_ROUNDING * np.abs(bias.values)))
    results["y"] = y
    if "prev_running_mean" in edges:
        if "momentum" not in edges:
            raise Uncovered("the reference does not cover running statistics without a momentum")
        count, momentum = count_along(edges["x"], axes.normalized), edges["momentum"]
        unbiased = divided(results["variance"], (count - 1) / count if count > 1 else 1)
        for name, new in (("mean", results["mean"]), ("variance", unbiased)):
            kept = times(minus(exact(1), momentum), edges[f"prev_running_{name}"])
            results[f"next_running_{name}"] = plus(kept, times(momentum, new))
    return results


def _backward(edges: Edges, axes: NormAxes, is_centred: bool) -> Edges:
    dy = edges["dy"]
    # A kernel may sum over x and take the mean away afterwards, as hipDNN's reference for layernorm_bwd does.
    normalized, statistics = _normalize(
        edges, axes.normalized, is_centred, sum_rounding(count_along(dy, axes.normalized))
    )
    scaled = times(dy, edges["scale"])
    dx = minus(scaled, times(normalized, average(times(scaled, normalized), axes.normalized)))
    if is_centred:
        dx = minus(dx, average(scaled, axes.normalized))
    return {
        "dx": times(dx, statistics["inv_variance"]),
        "dscale": total(times(dy, normalized), axes.shared),
        "dbias": total(dy, axes.shared),
    }


def _normalize(edges: Edges, axes: Ints, is_centred: bool, rounding: float) -> tuple[Estimate, Edges]:
    """Normalized x, and its statistics: those that the node is given, and the others computed.

    `rounding` is the share of x and of the mean that their difference may be off by. It allows a kernel to scale each
    before it subtracts, as one does that folds the mean into the bias.
    """
    x, statistics = edges["x"], {}
    if is_centred:
        mean = statistics["mean"] = edges.get("mean") or average(x, axes)
        error = x.error + mean.error + rounding * (np.abs(x.values) + np.abs(mean.values))
        x = Estimate(x.values - mean.values, error)
    inverse = edges.get("inv_variance") or edges.get("inv_rms")
    if inverse is None:
        if "epsilon" not in edges:
            raise Uncovered("the reference does not cover a norm that has neither saved statistics nor an epsilon")
        statistics["variance"] = edges.get("variance") or average(times(x, x), axes)
        inverse = _inverse_root(statistics["variance"], edges["epsilon"])
    return times(x, inverse), {**statistics, "inv_variance": inverse, "inv_rms": inverse}


def _inverse_root(variance: Estimate, epsilon: Estimate) -> Estimate:
    """`1 / sqrt(variance + epsilon)`. However large its error, a variance stays at zero or above."""
    values = (variance.values + epsilon.values) ** -0.5
    most = (np.maximum(variance.values - variance.error, 0) + np.maximum(epsilon.values - epsilon.error, 0)) ** -0.5
    if epsilon.values < 0 or (variance.values < 0).any() or np.isinf(most).any():
        raise Uncovered("the reference does not cover a negative variance or epsilon, or both at zero")
    least = (variance.values + variance.error + epsilon.values + epsilon.error) ** -0.5
    return Estimate(values, np.maximum(most - values, values - least) + 6 * FLOAT32_ROUNDING * values)


def _reshaped(x: Estimate, dims: Ints) -> Estimate:
    return rearranged(x, lambda array: array.reshape(dims))
