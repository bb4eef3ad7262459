"""Nodes, and the structure of a graph. A graph that exists is valid: its constructor checks it."""

from typing import Any, TypeVar

from msgspec import Struct

from umd.files import jsonc
from umd.files.errors import GraphError
from umd.graph.registry import OPS
from umd.graph.spec import Op
from umd.graph.tensor import Tensor
from umd.lazy import lazy

MAX_BYTES = jsonc.MAX_BYTES
MAX_NODES = 1 << 15
MAX_TENSORS = 1 << 16
MAX_RANK = 64


class Node(Struct, frozen=True):
    """One op in a graph. Its edges map to uids, and hold only what is set. It has every attribute of its op."""

    name: str
    op: str
    compute_data_type: str
    inputs: dict[str, int]
    outputs: dict[str, int]
    attributes: dict[str, Any]


class GraphStructure(Struct, frozen=True, dict=True, eq=False):
    """The fields of a `Graph`, and their checks. The readers and writers need no more of it than this."""

    name: str
    tensors: dict[int, Tensor]
    nodes: tuple[Node, ...]
    compute_data_type: str = "FLOAT"
    intermediate_data_type: str = "FLOAT"
    io_data_type: str = "FLOAT"
    preferred_engine_id: int | None = None
    is_override_shape_enabled: bool = False
    min_required_engine_api_version: tuple[int, int, int] | None = None
    id: bytes | None = None

    def __post_init__(self) -> None:
        tensors = self.tensors
        check_counts(len(self.nodes), len(tensors))
        for tensor in tensors.values():
            dims = tensor.dims
            if (rank := len(dims)) > MAX_RANK:
                raise GraphError(f"{tensor.label} has {rank} dims; the limit is {MAX_RANK}")
            if rank != len(tensor.strides):
                raise GraphError(f"{tensor.label} has {rank} dims but {len(tensor.strides)} strides")
            for size in dims:
                if size < 0:
                    raise GraphError(f"{tensor.label} has a negative dim: {list(dims)}")
            if tensor.alignment < 1:
                raise GraphError(f"{tensor.label} has an alignment of {tensor.alignment}; the least is 1")
            if (offsets := tensor.ragged_offset_tensor_uid) is not None and offsets not in tensors:
                raise GraphError(f"{tensor.label} has its ragged offsets in uid {offsets}, which no tensor has")
        # Nearly every graph lists its nodes in dependency order, which one cheap pass proves sound.
        seen = set()
        in_order = True
        for node in self.nodes:
            for uid in node.inputs.values():
                seen.add(uid)
            for uid in node.outputs.values():
                if uid in seen:
                    in_order = False
                seen.add(uid)
        if not (in_order and tensors.keys() >= seen):
            self._check_uids()
            self._sort_nodes()

    def op_of(self, node_index: int) -> Op:
        if op := OPS.get(self.nodes[node_index].op):
            return op
        raise GraphError(f"{self.node_label(node_index)} is an op that this version of ukd does not know")

    def node_label(self, index: int) -> str:
        """How messages name a node."""
        return node_label(index, self.nodes[index].name)

    @lazy
    def producers(self) -> dict[int, int]:
        """The index of the node that writes each uid."""
        return {uid: index for index, node in enumerate(self.nodes) for uid in node.outputs.values()}

    def _check_uids(self) -> None:
        writers: dict[int, str] = {}
        for index, node in enumerate(self.nodes):
            for edge, uid in (node.inputs | node.outputs).items():
                if uid not in self.tensors:
                    raise GraphError(f"{self.node_label(index)}: {edge} is uid {uid}, which no tensor has")
            for edge, uid in node.outputs.items():
                writer = f"{edge} of {self.node_label(index)}"
                if uid in writers:
                    raise GraphError(f"{self.tensors[uid].label} has two producers: {writers[uid]} and {writer}")
                writers[uid] = writer

    def _sort_nodes(self) -> tuple[Node, ...]:
        from graphlib import CycleError, TopologicalSorter

        producers = self.producers
        needs = {
            index: [producers[uid] for uid in node.inputs.values() if uid in producers]
            for index, node in enumerate(self.nodes)
        }
        try:
            return tuple(self.nodes[index] for index in TopologicalSorter(needs).static_order())
        except CycleError as error:
            cycle = [self.node_label(index) for index in error.args[1]]
            shown = cycle if len(cycle) <= 8 else [*cycle[:6], "...", cycle[-1]]
            raise GraphError("the graph has a cycle: " + " -> ".join(shown)) from None


AnyGraph = TypeVar("AnyGraph", bound=GraphStructure)


def node_label(index: int, name: object) -> str:
    return f'node {index} ("{name}")' if name else f"node {index}"


def check_counts(nodes: int, tensors: int) -> None:
    if nodes > MAX_NODES:
        raise GraphError(f"the graph has {nodes} nodes; the limit is {MAX_NODES}")
    if tensors > MAX_TENSORS:
        raise GraphError(f"the graph has {tensors} tensors; the limit is {MAX_TENSORS}")


def repeated_uid(first: Tensor, second: Tensor) -> GraphError:
    return GraphError(f"{second.label} repeats the uid of {first.label}")
