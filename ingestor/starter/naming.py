"""The names that a new engine gives to a graph's nodes and tensors."""

import re
from collections.abc import Iterable
from itertools import chain, count
from typing import NamedTuple

from umd import Graph
from umd.graph import Tensor
from umd.matching.scope import RESERVED

# A name from a graph is used only if it is harmless in JSON, in an expression and in C++.
_is_plain = re.compile(r"(?=.{1,32}$)[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*").fullmatch


class Namespace:
    """A giver of names that gives none twice."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)

    def take(self, wanted: str) -> str:
        numbered = (f"{wanted}_{number}" for number in count(2))
        name = next(name for name in chain([wanted], numbered) if name not in self._taken)
        self._taken.add(name)
        return name


class NamedTensor(NamedTuple):
    """A tensor, with its name in the kernel and the reference by which descriptors read it."""

    tensor: Tensor
    name: str
    reference: str


class GraphNames(NamedTuple):
    """The id of each node, the variable of each uid, and each tensor that is on an edge or holds ragged offsets."""

    nodes: list[str]
    variables: dict[int, str]
    operands: list[NamedTensor]

    @classmethod
    def of(cls, graph: Graph) -> "GraphNames":
        namespace = Namespace(RESERVED)
        variables: dict[int, str] = {}
        operands = []
        for edge, uid in (each for node in graph.nodes for each in (node.inputs | node.outputs).items()):
            if uid not in variables:
                tensor = graph.tensors[uid]
                wanted = tensor.name.lower() if _is_plain(tensor.name) else edge.replace("[", "_").rstrip("]")
                name = variables[uid] = namespace.take(wanted)
                operands.append(NamedTensor(tensor, name, f"${name}"))
                if tensor.ragged_offset_tensor_uid is not None:
                    offsets = graph.tensors[tensor.ragged_offset_tensor_uid]
                    operands.append(NamedTensor(offsets, namespace.take(f"{name}_offsets"), f"${name}.ragged_offset"))
        nodes = [namespace.take(node.attributes.get("operation", node.op).lower()) for node in graph.nodes]
        return cls(nodes, variables, operands)


def is_number(tensor: Tensor) -> bool:
    """Whether a launch takes the tensor's value, and not its address."""
    return tensor.value is not None or tensor.is_runtime_pass_by_value
