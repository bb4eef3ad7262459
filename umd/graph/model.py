"""The graph as users hold it: its structure, its files, and the values that matchers derive from it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import msgpack, structs

from umd.files.disk import read_past, write_atomically
from umd.files.errors import GraphError
from umd.graph import binary_reader, json_form, positions
from umd.graph.flops import node_flops
from umd.graph.numbers import DTYPE_BITS
from umd.graph.registry import checked_attributes
from umd.graph.structure import MAX_BYTES, GraphStructure, Node
from umd.graph.tensor import DEFAULT_ALIGNMENT, Tensor
from umd.lazy import lazy

_encode_key = msgpack.Encoder(order="deterministic").encode


class Graph(GraphStructure, frozen=True):
    """What is to be computed. Treat its dicts as read-only, since derived values are cached."""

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

    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview) -> "Graph":
        """Reads a FlatBuffer, or the bytes of a JSON file."""
        data = bytes(data)
        return binary_reader.read(data, cls) if binary_reader.is_binary(data) else json_form.read_text(data, cls)

    @classmethod
    def from_json(cls, source: str | bytes | Mapping[str, Any]) -> "Graph":
        """Reads JSON text, or the object that it parses to."""
        if isinstance(source, str):
            source = source.encode(errors="surrogatepass")
        return json_form.read_text(source, cls) if isinstance(source, bytes) else json_form.read(source, cls)

    def to_bytes(self) -> bytes:
        from umd.graph import binary_writer  # It imports flatbuffers, which would slow start-up.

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

    @lazy
    def key(self) -> bytes:
        """Bytes that cover all of the graph but the order of its tensors, and are the same in every process."""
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
    def ordered_nodes(self) -> tuple[Node, ...]:
        """The nodes, each after those whose results it reads."""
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
        return tuple(self.tensors[uid] for uid in self.output_uids)

    @lazy
    def output_uids(self) -> tuple[int, ...]:
        return tuple([uid for uid in sorted(self.producers) if not self.tensors[uid].virtual])

    @lazy
    def writes_nothing(self) -> bool:
        """Whether no output has an element, so that there is nothing to launch."""
        return not [uid for uid in self.output_uids if 0 not in self.tensors[uid].dims]

    @lazy
    def empty_by_value_tensor(self) -> Tensor | None:
        """The first tensor that is passed by value and has no element."""
        for tensor in self.tensors.values():
            if tensor.is_runtime_pass_by_value and 0 in tensor.dims:
                return tensor
        return None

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
        """The bytes of the elements of each tensor that is not virtual, once. None if a type is unset."""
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

    @lazy
    def by_position(self) -> dict[str, Any]:
        """What references such as `$graph.nodes[0].q` start from."""
        return positions.by_position(self)
