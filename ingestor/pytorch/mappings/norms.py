"""Batch, layer and RMS normalization."""

from typing import Any

from ingestor.pytorch.draft import GraphDraft, Squeezed
from ingestor.pytorch.mappings.products import per_channel
from ingestor.pytorch.mappings.table import MAPPERS, maps, require
from umd.graph import Tensor
from umd.graph.layout import Ints
from umd.graph.shapes.norms import collapsed


@maps("_native_batch_norm_legit_no_training", "batchnorm_inference_variance_ext", elementwise=True)
def batch_norm_inference(
    draft: GraphDraft, x: Any, scale: Any, bias: Any, mean: Any, variance: Any, momentum: float, epsilon: float
) -> Any:
    x = draft.read(x, "x")
    inputs = _read(draft, per_channel(x.dims), mean=mean, variance=variance, scale=scale, bias=bias, epsilon=epsilon)
    y = draft.result(x.dims, x)
    draft.node("batchnorm_inference_variance_ext", {"x": x, **inputs}, {"y": y})
    return y, None, None


class _WithInverseVariance:
    """Batch norm in the form of hipDNN's `batchnorm_inference`, for which ATen has no operator."""

    def __call__(self, x: Any, scale: Any, bias: Any, mean: Any, inv_variance: Any) -> Any:
        scale, bias, mean, inv_variance = (
            each.view(-1, *[1] * (x.ndim - 2)) for each in (scale, bias, mean, inv_variance)
        )
        return ((x - mean) * inv_variance * scale + bias).to(x.dtype)

    def __repr__(self) -> str:
        return "batchnorm_inference"


def batch_norm_inverse(draft: GraphDraft, x: Any, scale: Any, bias: Any, mean: Any, inv_variance: Any) -> Any:
    x = draft.read(x, "x")
    inputs = _read(draft, per_channel(x.dims), mean=mean, inv_variance=inv_variance, scale=scale, bias=bias)
    y = draft.result(x.dims, x)
    draft.node("batchnorm_inference", {"x": x, **inputs}, {"y": y})
    return y


WITH_INVERSE_VARIANCE = _WithInverseVariance()
MAPPERS[WITH_INVERSE_VARIANCE] = batch_norm_inverse


@maps("_native_batch_norm_legit_functional", "batchnorm")
def batch_norm(draft: GraphDraft, x: Any, scale: Any, bias: Any, mean: Any, variance: Any, *settings: Any) -> Any:
    is_training, momentum, epsilon = settings
    require(is_training, "batch norm that keeps statistics outside training")
    x = draft.read(x, "x")
    dims = per_channel(x.dims)
    inputs = _read(draft, dims, scale=scale, bias=bias, epsilon=epsilon, momentum=momentum)
    inputs |= _read(draft, dims, prev_running_mean=mean, prev_running_variance=variance)
    edges = ("mean", "inv_variance", "next_running_mean", "next_running_variance")
    y, statistics = draft.result(x.dims, x), _results(draft, dims, edges)
    draft.node("batchnorm", {"x": x, "peer_stats": [], **inputs}, {"y": y, **statistics})
    return y, *_squeezed(statistics)


@maps("native_batch_norm_backward", "batchnorm_bwd")
def batch_norm_backward(draft: GraphDraft, dy: Any, x: Any, scale: Any, *rest: Any) -> Any:
    mean, inv_variance, is_training = rest[2:5]
    require(is_training, "gradient of batch norm outside training")
    dims = per_channel(x.dims)
    inputs = _read(draft, dims, scale=scale, mean=mean, inv_variance=inv_variance)
    return _backward(draft, "batchnorm_bwd", dy, x, inputs | {"peer_stats": []}, ("dscale", "dbias"))


@maps("native_layer_norm", "layernorm")
def layer_norm(draft: GraphDraft, x: Any, shape: Any, scale: Any, bias: Any, epsilon: float) -> Any:
    x = draft.read(x, "x")
    inner, outer = _split(x.dims, len(shape))
    inputs = _read(draft, inner, scale=scale, bias=bias, epsilon=epsilon)
    y, statistics = draft.result(x.dims, x), _results(draft, outer, ("mean", "inv_variance"))
    attributes = {"normalized_dim_count": len(shape), "forward_phase": _phase(draft)}
    draft.node("layernorm", {"x": x, **inputs}, {"y": y, **statistics}, **attributes)
    return y, *statistics.values()


@maps("native_layer_norm_backward", "layernorm_bwd")
def layer_norm_backward(
    draft: GraphDraft, dy: Any, x: Any, shape: Any, mean: Any, inverse: Any, scale: Any, *_: Any
) -> Any:
    inner, outer = _split(x.dims, len(shape))
    inputs = _read(draft, inner, scale=scale) | _read(draft, outer, mean=mean, inv_variance=inverse)
    return _backward(draft, "layernorm_bwd", dy, x, inputs, ("dscale", "dbias"), normalized_dim_count=len(shape))


@maps("_fused_rms_norm", "rms_norm")
def rms_norm(draft: GraphDraft, x: Any, shape: Any, scale: Any, epsilon: float | None) -> Any:
    x = draft.read(x, "x")
    inner, outer = _rms_split(x.dims, len(shape))
    if epsilon is None:
        # PyTorch takes the precision of the type that it computes in.
        epsilon = 2.0 ** (-52 if x.dtype == "DOUBLE" else -23)
    inputs = _read(draft, inner, scale=scale, epsilon=epsilon)
    y, statistics = draft.result(x.dims, x), _results(draft, outer, ("inv_rms",))
    draft.node("rms_norm", {"x": x, **inputs}, {"y": y, **statistics}, forward_phase=_phase(draft))
    return y, *statistics.values()


@maps("_fused_rms_norm_backward", "rms_norm_bwd")
def rms_norm_backward(draft: GraphDraft, dy: Any, x: Any, shape: Any, inv_rms: Any, scale: Any, mask: Any) -> Any:
    inner, outer = _rms_split(x.dims, len(shape))
    inputs = _read(draft, inner, scale=scale) | _read(draft, outer, inv_rms=inv_rms)
    return _backward(draft, "rms_norm_bwd", dy, x, inputs, ("dscale",))


def _backward(
    draft: GraphDraft, op: str, dy: Any, x: Any, inputs: Any, edges: tuple[str, ...], **attributes: Any
) -> Any:
    require(draft.used == set(range(len(edges) + 1)), "backward norm that gives only some of the gradients")
    dy, x = draft.read(dy, "dy"), draft.read(x, "x")
    dx, gradients = draft.result(x.dims, x), _results(draft, inputs["scale"].dims, edges)
    draft.node(op, {"dy": dy, "x": x, **inputs}, {"dx": dx, **gradients}, **attributes)
    return dx, *_squeezed(gradients)


def _read(draft: GraphDraft, dims: Ints, **edges: Any) -> dict[str, Any]:
    return {edge: draft.read(value, edge, dims) for edge, value in edges.items()}


def _results(draft: GraphDraft, dims: Ints, edges: tuple[str, ...]) -> dict[str, Tensor | None]:
    """The results after the first. One that nothing reads is None."""
    return {edge: draft.result(dims) if index in draft.used else None for index, edge in enumerate(edges, 1)}


def _squeezed(results: dict[str, Tensor | None]) -> list[Squeezed | None]:
    return [Squeezed(each) if each else None for each in results.values()]


def _split(dims: Ints, count: int) -> tuple[Ints, Ints]:
    """The dims of the scale and of the statistics, where the last `count` axes are normalized."""
    first = len(dims) - count
    return collapsed(dims, range(first)), collapsed(dims, range(first, len(dims)))


def _rms_split(dims: Ints, count: int) -> tuple[Ints, Ints]:
    require(count < len(dims), "RMS norm without a batch axis")
    return _split(dims, count)


def _phase(draft: GraphDraft) -> str:
    return "TRAINING" if draft.used - {0} else "INFERENCE"
