"""Adding nodes to a traced graph on trial."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ingestor.pytorch.internals import is_mutation

SIZE = torch.ops.aten.sym_size.int
# What belongs to a node's own value. The rest of its notes, such as its place in the source, pass to what replaces it.
_OWN = ("val", "tensor_meta", "eager_input_vals", "unbacked_bindings", "original_aten", "desc")


def value_of(node: Node) -> Any:
    """The fake tensor, or tuple of them, that the node gives."""
    return node.meta.get("val")


def inherited_meta(node: Node) -> dict[str, Any]:
    return {key: value for key, value in node.meta.items() if key not in _OWN}


class Editor:
    """Makes nodes that stay out of the way until `settle`, which removes those that came to no use."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.mutations = [*filter(is_mutation, graph.nodes)]
        self._on_trial: dict[Node, None] = {}

    def call(self, before: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
        value = op(*map_arg(args, value_of), **map_arg(kwargs, value_of))
        with self.graph.inserting_before(before):
            node = self.graph.call_function(op, args, kwargs)
        node.meta = inherited_meta(before) | {"val": value}
        self._on_trial[node] = None
        return node

    def users(self, node: Node) -> list[Node]:
        """The nodes that read its elements."""
        return [user for user in node.users if user not in self._on_trial and user.target is not SIZE]

    def settle(self, replaced: Iterable[Node] = ()) -> None:
        for node in sorted({*self._on_trial, *replaced}, reverse=True):
            if not node.users:
                self.graph.erase_node(node)
        self._on_trial.clear()
