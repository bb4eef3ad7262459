"""Nodes and graphs. A graph that exists is valid: its constructor checks it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct, msgpack, structs

from umd.files import jsonc
from umd.files.disk import read_past, write_atomically
from umd.files.errors import GraphError
from umd.graph.flops import node_flops
from umd.graph.numbers import DTYPE_BITS
from umd.graph.registry import OPS, checked_attributes
from umd.graph.spec import Op
from umd.graph.tensor import DEFAULT_ALIGNMENT, Tensor
from umd.lazy import lazy

MAX_BYTES = jsonc.MAX_BYTES
MAX_NODES = 1 << 15
MAX_TENSORS = 1 << 16
MAX_RANK = 64

_encode_key = msgpack.Encoder(order="deterministic").encode


class Node(Struct, frozen=True):
    """Edges map to uids, and hold only what is set. Attributes hold every attribute of the op."""

    name: str
    op: str
    compute_data_type: str
    inputs: dict[str, int]
    outputs: dict[str, int]
    attributes: dict[str, Any]


class Graph(Struct, frozen=True, dict=True, eq=False):
    """What is to be computed. Treat its dicts as read-only, since derived values are cached."""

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
            if not MAX_RANK >= len(dims) == len(tensor.strides):
                raise _bad_rank(tensor)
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

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Graph":
        """Reads a file in either form, whatever its name."""
        try:
            with Path(path).open("rb") as file:
                return cls.from_bytes(read_past(file, MAX_BYTES))
        except OSError as error:
            raise GraphError(f"{path}: cannot be read: {error.strerror}") from None
        except GraphError as error:
            raise GraphError(f"{path}: {error}") from None

    @staticmethod
    def from_bytes(data: bytes | bytearray | memoryview) -> "Graph":
        """Reads a FlatBuffer, or the bytes of a JSON file."""
        data = bytes(data)
        return binary_reader.read(data) if binary_reader.is_binary(data) else json_form.read_text(data)

    @staticmethod
    def from_json(source: str | bytes | Mapping[str, Any]) -> "Graph":
        """Reads JSON text, or the object that it parses to."""
        if isinstance(source, str):
            source = source.encode(errors="surrogatepass")
        return json_form.read_text(source) if isinstance(source, bytes) else json_form.read(source)

    def to_bytes(self) -> bytes:
        from umd.graph import binary_writer

        return binary_writer.write(self)

    def to_json(self) -> str:
        return json_form.write_text(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON if the name ends in `.json`, and a FlatBuffer otherwise."""
        as_json = Path(path).suffix.lower() == ".json"
        try:
            write_atomically(path, self.to_json().encode() if as_json else self.to_bytes())
        except OSError as error:
            raise GraphError(f"{path}: cannot be written: {error.strerror}") from None

    def with_attribute(self, node_index: int, name: str, value: object) -> "Graph":
        """A copy in which one attribute of one node has another value."""
        nodes = list(self.nodes)
        node = nodes[node_index]
        attributes = checked_attributes(self.op_of(node_index), node.attributes | {name: value})
        nodes[node_index] = structs.replace(node, attributes=attributes)
        return structs.replace(self, nodes=tuple(nodes))

    def op_of(self, node_index: int) -> Op:
        if op := OPS.get(self.nodes[node_index].op):
            return op
        raise GraphError(f"{self.node_label(node_index)} is an op that this version of ukd does not know")

    def node_label(self, index: int) -> str:
        """How messages name a node."""
        return node_label(index, self.nodes[index].name)

    @lazy
    def key(self) -> bytes:
        """Covers everything in the graph but the order of its tensors, and is the same in every process."""
        name, tensors, nodes, *settings = structs.astuple(self)
        rows = [structs.astuple(tensors[uid]) for uid in sorted(tensors)]
        return _encode_key((name, rows, [structs.astuple(node) for node in nodes], settings))

    def __eq__(self, other: object) -> bool:
        return self.key == other.key if isinstance(other, Graph) else NotImplemented

    def __ne__(self, other: object) -> bool:  # Struct's own would compare identities
        return not self == other

    def __hash__(self) -> int:
        return hash(self.key)

    @lazy
    def node_count(self) -> int:
        return len(self.nodes)

    @lazy
    def producers(self) -> dict[int, int]:
        """For each uid that a node writes, the index of that node."""
        return {uid: index for index, node in enumerate(self.nodes) for uid in node.outputs.values()}

    @lazy
    def ordered_nodes(self) -> tuple[Node, ...]:
        """Each node comes after those whose results it reads."""
        return self._sort_nodes()

    @lazy
    def inputs(self) -> tuple[Tensor, ...]:
        """What a caller supplies, by uid. The graph itself holds its constants, so those are left out."""
        used = {uid for node in self.nodes for uid in (node.inputs | node.outputs).values()}
        offsets = {self.tensors[uid].ragged_offset_tensor_uid for uid in used}
        given = (self.tensors[uid] for uid in sorted(self.tensors) if uid in used or uid in offsets)
        return tuple(
            tensor
            for tensor in given
            if not (tensor.virtual or tensor.uid in self.producers)
            and (tensor.value is None or tensor.is_runtime_pass_by_value)
        )

    @lazy
    def outputs(self) -> tuple[Tensor, ...]:
        """What a caller receives, by uid."""
        return tuple(self.tensors[uid] for uid in sorted(self.producers) if not self.tensors[uid].virtual)

    @lazy
    def version_floor(self) -> tuple[int, int]:
        """The lowest engine API version that can serve this graph."""
        minor = 0
        for tensor in self.tensors.values():
            if tensor.ragged_offset_multiplier != 1:
                minor = 4
            elif tensor.ragged_offset_tensor_uid is not None or tensor.alignment != DEFAULT_ALIGNMENT:
                minor = max(minor, 3)
            elif tensor.is_runtime_pass_by_value:
                minor = max(minor, 2)
        stamp = self.min_required_engine_api_version
        return max(stamp[:2], (1, minor)) if stamp else (1, minor)

    @lazy
    def flops(self) -> int | None:
        """The sum over the nodes, or None if any has no formula."""
        counts = [node_flops(node, self.tensors) for node in self.nodes]
        return None if None in counts else sum(filter(None, counts))

    @lazy
    def logical_bytes(self) -> int | None:
        """The elements of each tensor that is not virtual, once. None if a type is unset."""
        total = 0
        for tensor in self.tensors.values():
            if not tensor.virtual:
                if tensor.dtype not in DTYPE_BITS:
                    return None
                total += (tensor.numel * DTYPE_BITS[tensor.dtype] + 7) // 8
        return total

    @lazy
    def arithmetic_intensity(self) -> float | None:
        return self.flops / self.logical_bytes if self.flops is not None and self.logical_bytes else None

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


def node_label(index: int, name: object) -> str:
    return f'node {index} ("{name}")' if name else f"node {index}"


def check_counts(nodes: int, tensors: int) -> None:
    if nodes > MAX_NODES:
        raise GraphError(f"the graph has {nodes} nodes; the limit is {MAX_NODES}")
    if tensors > MAX_TENSORS:
        raise GraphError(f"the graph has {tensors} tensors; the limit is {MAX_TENSORS}")


def repeated_uid(first: Tensor, second: Tensor) -> GraphError:
    return GraphError(f"{second.label} repeats the uid of {first.label}")


def _bad_rank(tensor: Tensor) -> GraphError:
    if tensor.rank > MAX_RANK:
        return GraphError(f"{tensor.label} has {tensor.rank} dims; the limit is {MAX_RANK}")
    return GraphError(f"{tensor.label} has {tensor.rank} dims but {len(tensor.strides)} strides")


# The readers build the classes above, and an import inside `from_bytes` would slow every call.
from umd.graph import binary_reader, json_form  # noqa: E402
