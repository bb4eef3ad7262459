"""Scaled dot-product attention, under the name of each kernel that PyTorch may have chosen for it."""

from typing import Any

from ingestor.pytorch.draft import GraphDraft, Squeezed
from ingestor.pytorch.mappings.table import maps, require


@maps("_scaled_dot_product_flash_attention_for_cpu", "sdpa_fwd")
def attention(
    draft: GraphDraft, q: Any, k: Any, v: Any, dropout: float = 0, is_causal: bool = False, **options: Any
) -> Any:
    inputs, attributes = _common(draft, q, k, v, dropout, is_causal, **options)
    o = draft.result((*q.dims[:3], v.dims[3]), inputs["q"])
    stats = draft.result((*q.dims[:3], 1)) if 1 in draft.used else None
    draft.node("sdpa_fwd", inputs, {"o": o, "stats": stats}, generate_stats=bool(stats) or None, **attributes)
    return o, Squeezed(stats) if stats else None, *[None] * 7


@maps("_scaled_dot_product_flash_attention", "sdpa_fwd")
def flash(draft: GraphDraft, q: Any, k: Any, v: Any, *settings: Any, **options: Any) -> Any:
    _require_square(q, k, any(settings[1:2]))
    return attention(draft, q, k, v, *settings[:2], **options)


@maps("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention", "sdpa_fwd")
def masked(
    draft: GraphDraft, q: Any, k: Any, v: Any, mask: Any, has_stats: bool, *settings: Any, **options: Any
) -> Any:
    return attention(draft, q, k, v, *settings[:2], attn_mask=mask, **options)


@maps("_scaled_dot_product_flash_attention_for_cpu_backward", "sdpa_bwd")
def backward(
    draft: GraphDraft, do: Any, q: Any, k: Any, v: Any, o: Any, stats: Any, *settings: Any, **options: Any
) -> Any:
    require(draft.used == {0, 1, 2}, "backward attention that gives only some of the gradients")
    inputs, attributes = _common(draft, q, k, v, *settings, **options)
    inputs |= {"o": draft.read(o, "o"), "do": draft.read(do, "do")}
    inputs["stats"] = draft.read(stats, "stats", (*q.dims[:3], 1))
    gradients = {f"d{edge}": draft.result(inputs[edge].dims, inputs[edge]) for edge in "qkv"}
    draft.node("sdpa_bwd", inputs, gradients, **attributes)
    return tuple(gradients.values())


@maps("_scaled_dot_product_flash_attention_backward", "sdpa_bwd")
def flash_backward(draft: GraphDraft, *args: Any, **options: Any) -> Any:
    (_, q, k, *_), (dropout, is_causal) = args, args[10:12]
    _require_square(q, k, is_causal)
    return backward(draft, *args[:6], dropout, is_causal, **options)


@maps("_scaled_dot_product_efficient_attention_backward", "sdpa_bwd")
def efficient_backward(draft: GraphDraft, *args: Any, **options: Any) -> Any:
    return backward(draft, *args[:4], *args[5:7], args[9], any(args[11:]), attn_mask=args[4], **options)


@maps("_scaled_dot_product_cudnn_attention_backward", "sdpa_bwd")
def cudnn_backward(draft: GraphDraft, *args: Any, **options: Any) -> Any:
    return backward(draft, *args[:6], *args[13:15], attn_mask=args[8], **options)


def _require_square(q: Any, k: Any, is_causal: bool) -> None:
    """The flash kernel alone puts the diagonal of its mask at the bottom right."""
    require(not is_causal or q.dims[2] == k.dims[2], "counterpart of this causal mask")


def _common(
    draft: GraphDraft, q: Any, k: Any, v: Any, dropout: float, is_causal: bool, attn_mask: Any = None, scale: Any = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    require(not dropout, "dropout with PyTorch's random numbers")
    inputs = {"q": draft.read(q, "q"), "k": draft.read(k, "k"), "v": draft.read(v, "v")}
    if attn_mask is not None:
        inputs["attn_mask"] = draft.read(attn_mask, "attn_mask", (1, 1, 1, *attn_mask.dims)[-4:])
    # An unset scale is 1 in hipDNN's frontend, so it is always given.
    return inputs, {"causal_mask": is_causal, "attn_scale_value": q.dims[3] ** -0.5 if scale is None else scale}
