"""PyTorch's transformer layers in their parts. In inference each is one operator, with nothing in it for an engine."""

from typing import Any

import torch
from torch.nn import functional

aten = torch.ops.aten

# The ops of hipDNN's that these layers are made of.
PARTS = ("sdpa_fwd", "layernorm", "matmul")
_KEY_PADDING = 1


def _attention(
    query: Any,
    key: Any,
    value: Any,
    width: int,
    heads: int,
    qkv_weight: Any,
    qkv_bias: Any,
    weight: Any,
    bias: Any,
    mask: Any = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    if need_weights or query.is_nested or query is not key or key is not value:
        return NotImplemented
    if mask is not None:
        mask = ~mask.bool()[:, None, None] if mask_type == _KEY_PADDING else ~mask.bool()
    q, k, v = functional.linear(query, qkv_weight, qkv_bias).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    attended = functional.scaled_dot_product_attention(q, k, v, mask)
    return functional.linear(attended.transpose(1, 2).flatten(2), weight, bias), None


def _encoder_layer(x: Any, *arguments: Any) -> Any:
    attention, (uses_gelu, norm_is_first, epsilon) = arguments[:6], arguments[6:9]
    first_norm, second_norm, up, down = (arguments[place : place + 2] for place in range(9, 17, 2))
    mask, mask_type = (*arguments[17:], None, None)[:2]
    if x.is_nested:
        return NotImplemented

    def attend(x: Any) -> Any:
        return _attention(x, x, x, *attention, mask, False, False, mask_type)[0]  # type: ignore[call-arg]

    def feed_forward(x: Any) -> Any:
        return functional.linear((functional.gelu if uses_gelu else functional.relu)(functional.linear(x, *up)), *down)

    for part, (scale, bias) in (attend, first_norm), (feed_forward, second_norm):
        if norm_is_first:
            x = x + part(functional.layer_norm(x, attention[:1], scale, bias, epsilon))
        else:
            x = functional.layer_norm(x + part(x), attention[:1], scale, bias, epsilon)
    return x


DECOMPOSITIONS = {
    aten._native_multi_head_attention.default: _attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
