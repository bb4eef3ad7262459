"""What a rule is, and the parts that several families of rules share."""

from collections.abc import Callable, Mapping
from typing import Any

from umd.files.errors import GraphError
from umd.graph.layout import Ints

EdgeDims = Mapping[str, Ints]
Attributes = Mapping[str, Any]
Rule = Callable[[EdgeDims, Attributes, EdgeDims], EdgeDims]

RULES: dict[str, Rule] = {}


def rule(*ops: str) -> Callable[[Rule], Rule]:
    """Registers the rule of some ops.

    A rule takes the dims of each input by edge, the node's attributes, and the dims that the graph declares for each
    output, which it reads only where the inputs leave a choice. It gives the dims of each output by edge, or raises a
    `GraphError` that says what is contradictory.
    """

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def broadcast(*shapes: Ints) -> Ints:
    """The dims that these broadcast to, as in NumPy. Where they clash, the first size other than 1 is taken."""
    dims = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis in range(-len(shape), 0):
            if dims[axis] == 1:
                dims[axis] = shape[axis]
    return tuple(dims)


def can_broadcast(*shapes: Ints) -> bool:
    dims = broadcast(*shapes)
    return all(shape[axis] in (1, dims[axis]) for shape in shapes for axis in range(-len(shape), 0))


def require_dims(edges: EdgeDims, edge: str, dims: Ints) -> None:
    if edges[edge] != dims:
        raise GraphError(f"{edge} needs dims {list(dims)}, found {list(edges[edge])}")
