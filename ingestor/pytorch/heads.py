"""The ways to write the start of a region. A pack may accept one of them and not the others."""

from collections.abc import Iterator
from functools import partial
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ingestor.pytorch.editing import Editor, value_of

aten = torch.ops.aten

BATCH_NORM = aten._native_batch_norm_legit_no_training.default
SQUARE = aten.pow.Tensor_Scalar
# For each norm, the place among its arguments of the scale, and of any bias that hipDNN insists on.
_AFFINE = {
    BATCH_NORM: (1, 2),
    aten._native_batch_norm_legit_functional.default: (1, 2),
    aten.native_layer_norm.default: (2, 3),
    aten._fused_rms_norm.default: (2,),
}


class Head(NamedTuple):
    """A first step, whose `result` stands for the last of the `members`, which are nodes of the model.

    With a `bias`, the step leaves that out. It is added after the region, which therefore ends there.
    """

    step: Node
    result: Node
    members: tuple[Node, ...]
    bias: Node | None = None


def heads(editor: Editor, anchor: Node, folds_first: bool) -> Iterator[Head]:
    """The heads that start at a node, the better first."""
    plain = Head(anchor, anchor, (anchor,))
    if anchor.target is aten.convolution.default:
        folded = list(_folded(editor, anchor))
        yield from [*folded, plain] if folds_first else [plain, *folded]
        if (bias := anchor.args[2]) is not None:
            call = partial(editor.call, anchor)
            bare = call(anchor.target, *anchor.args[:2], None, *anchor.args[3:])
            yield Head(bare, bare, (anchor,), call(aten.view.default, bias, [-1] + [1] * (value_of(bare).ndim - 2)))
        return
    if anchor.target is SQUARE:
        yield from _rms_norm(editor, anchor)
    yield _with_affine(editor, anchor) or plain
    if anchor.target is aten.addmm.default and not anchor.kwargs:
        bare = editor.call(anchor, aten.mm.default, *anchor.args[1:])
        yield Head(bare, bare, (anchor,), anchor.args[0])


def split_gradients(editor: Editor, node: Node) -> list[Node]:
    """Replaces a convolution's backward op that gives several gradients by one for each, as hipDNN has them."""
    if node.target is not aten.convolution_backward.default or sum(node.args[-1]) < 2:
        return []
    call, parts, items = partial(editor.call, node), [], list(node.users)
    for item in items:
        if (index := item.args[1]) == 2:
            parts.append(
                result := call(aten.sum.dim_IntList, node.args[0], [0, *range(2, value_of(node.args[0]).ndim)])
            )
        else:
            parts.append(call(node.target, *node.args[:-1], [index == 0, index == 1, False]))
            result = call(getitem, parts[-1], index)
        item.replace_all_uses_with(result)
    editor.settle([node, *items])
    return [part for part in parts if part.users]


def _with_affine(editor: Editor, norm: Node) -> Head | None:
    """A norm that lacks a scale or a bias, with ones or zeros in its place."""
    places, args = _AFFINE.get(norm.target, ()), list(norm.args)
    if all(args[place] is not None for place in places):
        return None
    # A batch norm has its running mean to go by.
    like = value_of(args[3] if places[0] == 1 else args[places[0]] or args[0])
    shape = list(like.shape if places[0] == 1 else args[1])
    if any(isinstance(size, torch.SymInt) for size in shape):
        return None
    for place, value in zip(places, (1, 0), strict=False):
        args[place] = args[place] or editor.call(
            norm, aten.full.default, shape, value, dtype=like.dtype, device=like.device
        )
    whole = editor.call(norm, norm.target, *args)
    return Head(whole, whole, (norm,))


def _only_user(editor: Editor, node: Node | None, *ops: Any) -> Node | None:
    users = editor.users(node) if node else []
    return users[0] if len(users) == 1 and users[0].target in ops else None


def _folded(editor: Editor, conv: Node) -> Iterator[Head]:
    """A convolution that has its batch norm in its weight and bias. These are worked out in the graph, at each call."""
    norm = _only_user(editor, conv, BATCH_NORM)
    result = _only_user(editor, norm, getitem)
    x, weight, conv_bias, *settings = conv.args
    if not (norm and result) or result.args[1] != 0 or settings[3] or conv in norm.args[1:]:
        return
    call, dtype = partial(editor.call, norm), value_of(weight).dtype

    def cast(node: Node, dtype: Any = torch.promote_types(dtype, torch.float32)) -> Node:  # noqa: B008
        return node if value_of(node).dtype == dtype else call(aten._to_copy.default, node, dtype=dtype)

    _, scale, bias, mean, variance, _, epsilon = norm.args
    factor = call(aten.rsqrt.default, call(aten.add.Tensor, cast(variance), epsilon))
    factor = factor if scale is None else call(aten.mul.Tensor, factor, scale)
    shift = call(aten.neg.default, mean) if conv_bias is None else call(aten.sub.Tensor, cast(conv_bias), mean)
    shift = call(aten.mul.Tensor, shift, factor)
    shift = shift if bias is None else call(aten.add.Tensor, shift, bias)
    factor = call(aten.view.default, factor, [-1] + [1] * (value_of(weight).ndim - 1))
    folded = call(conv.target, x, cast(call(aten.mul.Tensor, weight, factor), dtype), cast(shift, dtype), *settings)
    yield Head(folded, folded, (conv, norm, result))


def _rms_norm(editor: Editor, square: Node) -> Iterator[Head]:
    """RMS norm as many models write it, and as PyTorch does on the CPU: x * rsqrt(mean(x ** 2) + eps) * weight."""

    def following(node: Node | None, *ops: Any) -> Node | None:
        # The backward pass reads these values too, and computes them again for itself.
        users = [user for user in editor.users(node) if user.target in ops] if node else []
        return min(users, default=None)

    def other(node: Node, operand: Node | None) -> Any:
        return node.args[node.args[0] is operand]

    def kind(node: Node) -> tuple[Any, Any]:
        return value_of(node).dtype, value_of(node).device

    x, exponent = square.args
    mean = following(square, aten.mean.dim)
    padded = following(mean, aten.add.Tensor, aten.add.Scalar)
    inverse = following(padded, aten.rsqrt.default)
    normed = following(inverse, aten.mul.Tensor)
    early_cast = following(normed, aten._to_copy.default)
    scaled = following(early_cast or normed, aten.mul.Tensor)
    if not (mean and padded and normed and scaled) or exponent != 2 or mean.args[2:] != (True,) or not mean.args[1]:
        return
    epsilon, weight, shape = padded.args[1], other(scaled, early_cast or normed), value_of(x).shape
    count, source = len(mean.args[1]), x
    if x.target is aten._to_copy.default and value_of(x).dtype == torch.float32:
        source = x.args[0]
    last = scaled if kind(scaled) == kind(source) else following(scaled, aten._to_copy.default)
    if last is None or kind(last) != kind(source):
        source, last = x, scaled
    if (
        other(normed, inverse) in (x, source)
        and isinstance(epsilon, float)
        and len(padded.args) + len(padded.kwargs) == 2
        and sorted(axis % len(shape) for axis in mean.args[1]) == list(range(len(shape) - count, len(shape)))
        and isinstance(weight, Node)
        and isinstance(value_of(weight), torch.Tensor)
        and all(isinstance(size, int) for size in value_of(weight).shape)
        and value_of(weight).shape == shape[-count:]
        and kind(last) == kind(source)
        and value_of(weight).device == value_of(x).device == value_of(source).device
        and (early_cast is None or kind(early_cast) in (kind(source), kind(weight)))
    ):
        norm = editor.call(last, aten._fused_rms_norm.default, source, list(value_of(weight).shape), weight, epsilon)
        members = dict.fromkeys(filter(None, (square, mean, padded, inverse, normed, early_cast, scaled, last)))
        yield Head(norm, editor.call(last, getitem, norm, 0), tuple(members))
