"""Views between the ops of a region. hipDNN has none, so they move to its edges, where they are only strides."""

from collections.abc import Sequence
from functools import partial

import torch
from torch.fx import Node

from ingestor.pytorch.editing import Editor, value_of

aten = torch.ops.aten

RESHAPES = (
    aten.view.default,
    aten._unsafe_view.default,
    aten.reshape.default,
    aten.unsqueeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
)
VIEWS = (*RESHAPES, aten.permute.default, aten.transpose.int, aten.t.default, aten.expand.default)


def is_view(node: Node) -> bool:
    """Whether the node gives the same elements in another shape or order."""
    if node.target is aten.expand.default:
        return same_sizes(value_of(node).shape, value_of(node.args[0]).shape)
    return node.target in VIEWS


def same_sizes(some: Sequence[object], others: Sequence[object]) -> bool:
    """Whether sizes are equal for every shape. Comparing symbolic ones would tie the compiled code to the answer."""
    return [*map(str, some)] == [*map(str, others)]


def same_views(some: Sequence[Node], others: Sequence[Node]) -> bool:
    def effect(view: Node) -> str:
        return str((value_of(view).shape,) if view.target in RESHAPES else (view.target, view.args[1:]))

    sources = [str(value_of(views[0].args[0]).shape) for views in (some, others) if views]
    return len(set(sources)) < 2 and [*map(effect, some)] == [*map(effect, others)]


def replay(editor: Editor, before: Node, node: Node, views: Sequence[Node]) -> Node:
    for view in views:
        op = aten.reshape.default if view.target in RESHAPES[:2] else view.target
        node = editor.call(before, op, node, *view.args[1:], **view.kwargs)
    return node


def pull_back(editor: Editor, before: Node, operand: Node, views: Sequence[Node]) -> Node | None:
    """An operand that broadcasts against the last view, as one that broadcasts against what the first was given."""
    call = partial(editor.call, before)
    for view in reversed(views):
        source, seen, sizes = value_of(view.args[0]).shape, value_of(view).shape, value_of(operand).shape
        long_axes = [axis for axis in range(-len(sizes), 0) if str(sizes[axis]) != "1"]
        if not long_axes and len(sizes) <= len(source):
            continue
        if view.target in RESHAPES:
            if same_sizes(sizes, seen) and sum(not isinstance(size, int) for size in source) <= 1:
                operand = call(aten.reshape.default, operand, [n if isinstance(n, int) else -1 for n in source])
            elif not long_axes or (long_axes == [-1] and same_sizes(source[-1:], seen[-1:])):
                operand = call(aten.reshape.default, operand, [-1])
            else:
                return None
        elif view.target is not aten.expand.default:
            for _ in range(len(seen) - len(sizes)):
                operand = call(aten.unsqueeze.default, operand, 0)
            if view.target is aten.permute.default:
                order = [axis % len(seen) for axis in view.args[1]]
                operand = call(view.target, operand, [*map(order.index, range(len(seen)))])
            else:
                operand = call(view.target, operand, *view.args[1:])
    return operand
