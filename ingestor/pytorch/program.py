"""A region as a list of ATen calls, which holds for any shape."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import getitem
from typing import Any, NamedTuple, Self

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from ingestor.pytorch.views import is_view


@dataclass(frozen=True)
class Value:
    """A result of one of the calls, or with `call` None one of the inputs."""

    call: int | None
    index: int


class AtenCall(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class AtenProgram(NamedTuple):
    calls: tuple[AtenCall, ...]
    outputs: tuple[Value, ...]

    @classmethod
    def of(cls, steps: Sequence[Node], results: Sequence[Node]) -> tuple[Self, list[Node]]:
        """The program of some nodes, and its inputs. A result is one of the nodes, or an item of one."""
        numbers = {node: number for number, node in enumerate(steps)}
        inputs: dict[Node, int] = {}
        views: dict[str, Node] = {}

        def value(node: Node) -> Any:
            if node in numbers:
                return Value(numbers[node], 0)
            if node.target is getitem and node.args[0] in numbers:
                return Value(numbers[node.args[0]], node.args[1])
            if not isinstance(node.meta.get("val"), torch.Tensor):
                return None if node.meta.get("val") is None else int(node.meta.get("val"))
            if is_view(node):
                # Each linear layer takes a view of its own, and a pattern may need to see that two read one tensor.
                node = views.setdefault(str((node.target, node.args, node.kwargs)), node)
            return Value(None, inputs.setdefault(node, len(inputs)))

        calls = [AtenCall(node.target, map_arg(node.args, value), dict(map_arg(node.kwargs, value))) for node in steps]
        return cls(tuple(calls), tuple(map(value, results))), list(inputs)

    def run(self, inputs: Sequence[Any], apply: Any = lambda call, number: call.op(*call.args, **call.kwargs)) -> Any:
        """The outputs, by PyTorch's own kernels unless `apply` stands in for them."""
        results: dict[int | None, Sequence[Any]] = {None: inputs}

        def fetch(argument: Any) -> Any:
            return results[argument.call][argument.index] if isinstance(argument, Value) else argument

        for number, (op, args, kwargs) in enumerate(self.calls):
            result = apply(AtenCall(op, map_aggregate(args, fetch), map_aggregate(kwargs, fetch)), number)
            results[number] = result if isinstance(result, tuple) else (result,)
        return [*map(fetch, self.outputs)]

    def used_results(self, number: int) -> set[int]:
        """The results of a call that are outputs, or that a later call reads."""
        found: list[Any] = [*self.outputs]
        map_aggregate([(call.args, call.kwargs) for call in self.calls[number + 1 :]], found.append)
        return {each.index for each in found if isinstance(each, Value) and each.call == number}
