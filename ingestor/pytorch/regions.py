"""The regions that start at a node: each prefix of the ops that follow it, where only one value goes on."""

from collections.abc import Callable, Iterator, Sequence
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ingestor.pytorch.editing import Editor, value_of
from ingestor.pytorch.heads import BATCH_NORM, Head
from ingestor.pytorch.internals import example_size
from ingestor.pytorch.mappings import ELEMENTWISE, MAPPERS, main_op
from ingestor.pytorch.views import is_view, pull_back, replay, same_sizes, same_views

MAX_STEPS = 16


class Exit(NamedTuple):
    """A value that leaves a region. The `views` of `result`, plus any `bias`, replace the model's node `replaced`."""

    replaced: Node
    result: Node
    views: tuple[Node, ...] = ()
    bias: Node | None = None


class Subgraph(NamedTuple):
    """`steps` are ATen calls with no views between them. They compute what the model's `members` do.

    `unread` are results that only PyTorch's backward attention is given, and that it ignores when there is no dropout.
    """

    steps: tuple[Node, ...]
    exits: tuple[Exit, ...]
    members: tuple[Node, ...]
    unread: tuple[Node, ...] = ()


def can_be_step(node: Node) -> bool:
    """Whether the node has a mapping, and works on plain tensors of one device with no symbolic setting."""
    if node.op != "call_function" or node.target not in MAPPERS:
        return False
    result = value_of(node)
    results = [each for each in (result if isinstance(result, tuple | list) else [result]) if each is not None]
    operands = [*map(value_of, node.all_input_nodes)]
    tensors = [each for each in operands if isinstance(each, torch.Tensor) and not _is_seed(node, each)] + results[:1]
    return (
        all(each is None or isinstance(each, torch.Tensor) or str(each).isdigit() for each in operands)
        and len({each.device for each in tensors}) == 1
        and all(map(_is_plain, tensors))
        and any(each.dtype.is_floating_point for each in tensors)
    )


def candidates(editor: Editor, head: Head, may_join: Callable[[Sequence[Node]], bool]) -> Iterator[Subgraph]:
    """The regions with this head, the shortest first. `may_join` says if a pattern has room for several main ops."""
    last = head.members[-1]
    if head.bias is not None:
        yield Subgraph((head.step,), (Exit(last, head.result, (), head.bias),), head.members)
        return
    growth = _Growth(editor, head)
    yield from growth.candidate()
    while len(growth.steps) < MAX_STEPS and (node := growth.next_user()):
        if node.target is not getitem and is_view(node) and node.args[0] in growth.values:
            growth.add_view(node)
            continue
        joins = can_be_step(node) and (node.target in ELEMENTWISE or may_join([*growth.steps, node]))
        if not joins:
            return
        growth.add_branches(node, may_join)
        if not growth.add_step(node):
            return
        yield from growth.candidate()


class _Growth:
    """A region that takes in its users one at a time, in the order of the graph."""

    def __init__(self, editor: Editor, head: Head) -> None:
        self._editor = editor
        self.steps = [head.step]
        self.members = list(head.members)
        # For each value of the model that is inside the region: the step that gives it, and the views after that.
        self.values: dict[Node, tuple[Node, tuple[Node, ...]]] = {}
        # Results such as a norm's statistics, which may leave the region wherever it ends.
        self._extras: list[Exit] = []
        self._unread: list[Node] = []
        self._last = self._first = head.members[-1]
        self._enter(self._last, head.result, ())

    def next_user(self) -> Node | None:
        users = [user for value in self.values for user in self._outside_users(value)]
        if not users or not self._can_wait_for(node := min(users)):
            return None
        return node

    def add_view(self, node: Node) -> None:
        step, views = self.values[node.args[0]]
        self.values[node] = step, (*views, node)
        self.members.append(node)

    def add_branches(self, node: Node, may_join: Callable[[Sequence[Node]], bool]) -> None:
        """Takes in each main op that feeds only this node, such as the second product of a gated linear unit."""
        for operand in node.all_input_nodes:
            path = [operand]
            while self._editor.users(path[-1]) == (path[-2:-1] or [node]) and is_view(path[-1]):
                path.append(path[-1].args[0])
            *views, branch = path
            if (
                self.values.keys().isdisjoint([*path, *branch.all_input_nodes])
                and len(self._editor.users(branch)) == 1
                and isinstance(value_of(branch), torch.Tensor)
                and can_be_step(branch)
                and branch.target not in ELEMENTWISE
                and branch > self.members[0]
                and may_join([*self.steps, branch, node])
            ):
                self.steps.append(branch)
                self.members.append(branch)
                self.values[branch] = branch, ()
                for view in reversed(views):
                    self.add_view(view)

    def add_step(self, node: Node) -> bool:
        inside = [each for each in node.all_input_nodes if each in self.values]
        views = self.values[inside[0]][1]
        operands = {each: self.values[each][0] for each in inside}
        if node.target in ELEMENTWISE and node.target is not BATCH_NORM:
            shapes = [value_of(each).shape for each in inside]
            if not all(same_views(self.values[each][1], views) for each in inside):
                return False
            if views and not same_sizes(shapes[0], value_of(node).shape):
                return False
            for each in node.all_input_nodes:
                if each not in operands and views:
                    if not isinstance(value_of(each), torch.Tensor):
                        return False
                    operands[each] = pull_back(self._editor, node, each, views)
            if None in operands.values():
                return False
        elif all(_same_form(value_of(operands[each]), value_of(each)) for each in inside):
            # Any views have undone each other, as they do between two linear layers.
            views = ()
        else:
            return False
        step = node
        if any(old is not new for old, new in operands.items()):
            args, kwargs = map_arg((node.args, node.kwargs), lambda each: operands.get(each, each))
            kwargs = {name: value for name, value in kwargs.items() if name != "memory_format"}
            step = self._editor.call(node, node.target, *args, **kwargs)
        self.steps.append(step)
        self.members.append(node)
        self._enter(node, step, views)
        return True

    def candidate(self) -> Iterator[Subgraph]:
        """The region as it stands, if it is closed and gives its result the strides that the model's node has."""
        leaving = [value for value in self.values if self._outside_users(value)]
        if leaving not in ([], [self._last]) or not (leaving or self._extras):
            return
        exits = [Exit(value, *self.values[value]) for value in leaving]
        for old, new, views, _ in exits:
            if new is not old and not _same_form(value_of(replay(self._editor, old, new, views)), value_of(old)):
                return
        yield Subgraph(tuple(self.steps), (*exits, *self._extras), tuple(self.members), tuple(self._unread))

    def _enter(self, node: Node, step: Node, views: tuple[Node, ...]) -> None:
        self._last = node
        if isinstance(value_of(node), torch.Tensor):
            self.values[node] = step, views
            return
        for item in self._editor.users(node):
            self.members.append(item)
            result = item if step is node else self._editor.call(item, getitem, step, item.args[1])
            if item.args[1] == 0 and self._last is node:
                self.values[item], self._last = (result, ()), item
            elif main_op(step) == "sdpa_fwd" and item.args[1] > 1 and _is_fixed(value_of(item)):
                self._unread.append(item)
            elif item.users:
                self._extras.append(Exit(item, result))

    def _outside_users(self, node: Node) -> list[Node]:
        return [user for user in self._editor.users(node) if user not in self.members]

    def _can_wait_for(self, node: Node) -> bool:
        """Whether the whole region can run where this node does."""
        if node.meta.get("partitioner_tag") != self._first.meta.get("partitioner_tag"):
            return False
        if any(not user > node for extra in self._extras for user in extra.replaced.users):
            return False
        return not any(self.members[0] < mutation < node for mutation in self._editor.mutations)


def _is_seed(node: Node, tensor: Any) -> bool:
    return main_op(node) == "sdpa_bwd" and not tensor.dtype.is_floating_point


def _is_plain(tensor: Any) -> bool:
    return (
        tensor.layout is torch.strided
        and tensor.device.type in ("cpu", "cuda")
        and (tensor.dtype.is_floating_point or tensor.dtype is torch.bool)
        and tensor.dtype.itemsize > (tensor.dtype is not torch.bool)
        and all(example_size(size) for size in tensor.shape)
        and all(example_size(stride) is not None for stride in tensor.stride())
    )


def _is_fixed(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and all(isinstance(size, int) for size in value.shape)


def _same_form(one: Any, other: Any) -> bool:
    def steps(tensor: Any) -> list[Any]:
        return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if str(size) != "1"]

    # A view to or from no axes changes how PyTorch promotes types.
    return one.dtype == other.dtype and same_sizes(one.shape, other.shape) and same_sizes(steps(one), steps(other))
