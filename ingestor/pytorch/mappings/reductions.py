"""Reductions and pooling."""

from functools import partial
from typing import Any

from ingestor.pytorch.draft import GraphDraft, Squeezed
from ingestor.pytorch.mappings.products import per_axis, reduced
from ingestor.pytorch.mappings.table import maps, require
from umd.graph.shapes.norms import collapsed
from umd.graph.shapes.resampling import pooled_dims

_MODES = {
    "ADD": "sum sum.dim_IntList",
    "AVG": "mean mean.dim",
    "MUL": "prod prod.dim_int",
    "MAX_OP": "amax max",
    "MIN_OP": "amin min",
}


def reduction(mode: str, draft: GraphDraft, x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    require(dtype is None or dtype.is_floating_point, "reduction in a type that is not floating-point")
    x = draft.read(x, "x")
    axes = [dim] if isinstance(dim, int) else dim or range(x.rank)
    y = reduced(draft, mode, x, draft.result(collapsed(x.dims, [axis % x.rank for axis in axes]), x))
    return y if keepdim else Squeezed(y)


for _mode, _names in _MODES.items():
    maps(_names, "reduction")(partial(reduction, _mode))


@maps("linalg_vector_norm", "reduction")
def vector_norm(draft: GraphDraft, x: Any, ord: float = 2, *args: Any, **kwargs: Any) -> Any:
    modes = {1: "NORM1", 2: "NORM2", float("inf"): "AMAX"}
    require(ord in modes, f"norm of order {ord}")
    return reduction(modes[ord], draft, x, *args, **kwargs)


def max_pool(
    axes: int,
    draft: GraphDraft,
    x: Any,
    size: Any,
    stride: Any = (),
    pad: Any = 0,
    dilation: Any = 1,
    ceil: bool = False,
) -> Any:
    require(max(per_axis(dilation, axes)) == 1, "dilated pooling")
    x, attributes = draft.read(x, "x"), _window(axes, x.dims, size, stride, pad, ceil)
    return _pool(draft, x, attributes | {"resample_mode": "MAXPOOL", "padding_mode": "NEG_INF_PAD"}), None


def average_pool(axes: int, draft: GraphDraft, x: Any, *settings: Any) -> Any:
    return _pool(draft, draft.read(x, "x"), _average(axes, x.dims, *settings))


def average_pool_backward(axes: int, draft: GraphDraft, dy: Any, x: Any, *settings: Any) -> Any:
    dy = draft.read(dy, "dy")
    dx = draft.result(x.dims, dy)
    draft.node("resample_bwd", {"dy": dy}, {"dx": dx}, **_average(axes, x.dims, *settings))
    return dx


def adaptive_average_pool(axes: int, draft: GraphDraft, x: Any, extents: Any) -> Any:
    pairs = list(zip(x.dims[-axes:], extents, strict=True))
    require(all(extent and size % extent == 0 for size, extent in pairs), "pooling with uneven windows")
    return average_pool(axes, draft, x, [size // extent for size, extent in pairs])


for _axes in (2, 3):
    maps(f"max_pool{_axes}d_with_indices", "resample_fwd")(partial(max_pool, _axes))
    maps(f"avg_pool{_axes}d", "resample_fwd")(partial(average_pool, _axes))
    maps(f"avg_pool{_axes}d_backward", "resample_bwd")(partial(average_pool_backward, _axes))
    maps(f"_adaptive_avg_pool{_axes}d", "resample_fwd")(partial(adaptive_average_pool, _axes))


def _average(
    axes: int,
    dims: Any,
    size: Any,
    stride: Any = (),
    pad: Any = 0,
    ceil: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> dict[str, Any]:
    attributes = _window(axes, dims, size, stride, pad, ceil)
    require(divisor is None, "average with a divisor of its own")
    if counts_padding and attributes["pre_padding"] != attributes["post_padding"]:
        # PyTorch never counts what rounding up has added.
        require(not any(attributes["pre_padding"]), "average that counts only some of its padding")
        counts_padding = False
    mode = "AVGPOOL_INCLUDE_PADDING" if counts_padding else "AVGPOOL_EXCLUDE_PADDING"
    return attributes | {"resample_mode": mode, "padding_mode": "ZERO_PAD"}


def _window(axes: int, dims: Any, size: Any, stride: Any, pad: Any, ceil: bool) -> dict[str, Any]:
    require(len(dims) == axes + 2, "pooling without a batch axis")
    window, steps, before = per_axis(size, axes), per_axis(stride or size, axes), per_axis(pad, axes)
    after = []
    for extent, taps, step, padding in zip(dims[2:], window, steps, before, strict=True):
        # Rounding up adds a window, unless that would start past the input.
        short = -(extent + 2 * padding - taps) % step if ceil else 0
        after.append(padding + (short if padding + short < taps else 0))
    return {"window": window, "stride": steps, "pre_padding": before, "post_padding": tuple(after)}


def _pool(draft: GraphDraft, x: Any, attributes: dict[str, Any]) -> Any:
    y = draft.result(pooled_dims(x.dims, attributes), x)
    draft.node("resample_fwd", {"x": x}, {"y": y}, **attributes)
    return y
