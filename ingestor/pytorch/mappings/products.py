"""Convolutions and matrix products."""

from collections.abc import Sequence
from operator import lt
from typing import Any

from ingestor.pytorch.draft import GraphDraft, Input, Squeezed, padded
from ingestor.pytorch.mappings.pointwise import add, scaled
from ingestor.pytorch.mappings.table import maps, require
from umd.graph import Tensor
from umd.graph.layout import Ints


def per_axis(values: Sequence[int] | int, axes: int) -> Ints:
    """PyTorch lets one number stand for every axis."""
    numbers = (values,) if isinstance(values, int) else tuple(values)
    return numbers * axes if len(numbers) == 1 else numbers


def per_channel(dims: Ints) -> Ints:
    return tuple(size if axis == 1 else 1 for axis, size in enumerate(dims))


def reduced(draft: GraphDraft, mode: str, x: Tensor, y: Tensor) -> Tensor:
    require(y.dims != x.dims, "reduction over only axes of size 1")
    draft.node("reduction", {"in": x}, {"out": y}, mode=mode)
    return y


@maps("convolution", "convolution_fwd")
def convolution(draft: GraphDraft, x: Any, w: Any, bias: Any, *settings: Any) -> Any:
    stride, padding, dilation, transposed, extra, groups = settings
    window = _window(len(x.dims) - 2, stride, padding, dilation)
    if transposed:
        extra = per_axis(extra, len(x.dims) - 2)
        require(all(map(lt, extra, window["stride"])), "transposed convolution that pads its output by a whole stride")
        x, w = draft.read(x, "dy"), draft.read(w, "w")
        axes = zip(x.dims[2:], w.dims[2:], extra, *window.values(), strict=True)
        extents = [
            (size - 1) * step - 2 * pad + gap * (taps - 1) + 1 + more for size, taps, more, step, pad, gap in axes
        ]
        y = draft.result((x.dims[0], w.dims[1] * groups, *extents), x)
        draft.node("convolution_bwd_data", {"dy": x, "w": w}, {"dx": y}, **_attributes(**window))
    else:
        y = draft.builder.conv(draft.read(x, "x"), draft.read(w, "w"), **window)  # type: ignore[arg-type]
    return y if bias is None else draft.builder.add(y, draft.read(bias, "bias", per_channel(y.dims)))


@maps("convolution_backward", "convolution_bwd_data")
def convolution_backward(draft: GraphDraft, dy: Any, x: Any, w: Any, bias_sizes: Any, *settings: Any) -> Any:
    stride, padding, dilation, transposed = settings[:4]
    require(not transposed, "gradient of a transposed convolution")
    attributes = _attributes(**_window(len(x.dims) - 2, stride, padding, dilation))
    dy, dx, dw, dbias = draft.read(dy, "dy"), None, None, None
    if 0 in draft.used:
        dx = draft.result(x.dims, dy)
        draft.node("convolution_bwd_data", {"dy": dy, "w": draft.read(w, "w")}, {"dx": dx}, **attributes)
    if 1 in draft.used:
        dw = draft.result(w.dims, dy)
        draft.node("convolution_bwd_filter", {"x": draft.read(x, "x"), "dy": dy}, {"dw": dw}, **attributes)
    if 2 in draft.used:
        dbias = Squeezed(reduced(draft, "ADD", dy, draft.result(per_channel(dy.dims))))
    return dx, dw, dbias


@maps("mm bmm", "matmul")
def matmul(draft: GraphDraft, a: Any, b: Any) -> Any:
    return draft.builder.matmul(draft.read(a, "a"), draft.read(b, "b"))


@maps("addmm baddbmm", "matmul")
def linear(draft: GraphDraft, bias: Any, a: Any, b: Any, beta: float = 1, alpha: float = 1) -> Any:
    product = scaled(draft, matmul(draft, a, b), alpha)
    if beta and isinstance(bias, Input):
        bias = draft.read(bias, "bias", padded(bias.dims, product.rank))
    return add(draft, product, bias, beta) if beta else product


def _window(axes: int, stride: Any, padding: Any, dilation: Any) -> dict[str, Ints]:
    return {"stride": per_axis(stride, axes), "padding": per_axis(padding, axes), "dilation": per_axis(dilation, axes)}


def _attributes(padding: Ints, **window: Ints) -> dict[str, Any]:
    return {"pre_padding": padding, "post_padding": padding, "conv_mode": "CROSS_CORRELATION", **window}
