"""Writes hipDNN's FlatBuffer graphs."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import flatbuffers

from umd.graph.binary_reader import VERSION
from umd.graph.registry import ENUMS, TABLES, VALUE_ARMS, edge_value
from umd.graph.spec import Attribute, Op
from umd.graph.structure import GraphStructure, Node
from umd.graph.tensor import Tensor


class _Writer:
    def __init__(self) -> None:
        self.builder = flatbuffers.Builder()

    def graph(self, graph: GraphStructure) -> int:
        stamp = graph.min_required_engine_api_version
        tensors = [self.tensor(tensor) for tensor in graph.tensors.values()]
        nodes = [self.node(node, graph.op_of(index)) for index, node in enumerate(graph.nodes)]
        written = {
            "tensors": self.tables(tensors),
            "nodes": self.tables(nodes),
            "min_required_engine_api_version": stamp and VERSION.pack(*stamp),
        }
        return self.envelope("Graph", graph, written)

    def tensor(self, tensor: Tensor) -> int:
        written: dict[str, Any] = {"data_type": tensor.dtype}
        if arm := tensor.value_type:
            written["value_type"] = list(VALUE_ARMS).index(arm) + 1
            written["value"] = self.place(struct.pack("<" + VALUE_ARMS[arm].code, tensor.value))
        return self.envelope("TensorAttributes", tensor, written)

    def node(self, node: Node, op: Op) -> int:
        fields = [(field, node.attributes[name]) for name, field in op.attributes.items()]
        for edges, uids in ((op.inputs, node.inputs), (op.outputs, node.outputs)):
            for edge in edges.values():
                field = Attribute(edge.field, edge.slot, "ints" if edge.vector else "int", "q")
                fields.append((field, edge_value(edge, uids)))
        return self.envelope("Node", node, {"attributes_type": op.tag, "attributes": self.table(fields)})

    def envelope(self, table: str, source: object, written: Mapping[str, Any]) -> int:
        """A table whose fields are those in `written`, and otherwise the source's of the same name."""
        return self.table(
            (field, written[name] if name in written else getattr(source, name))
            for name, field in TABLES[table].items()
        )

    def table(self, fields: Iterable[tuple[Attribute, Any]]) -> int:
        builder = self.builder
        stored = {field.slot: self.stored(field, value) for field, value in fields if value is not None}
        present = [(slot, value) for slot, value in stored.items() if value is not None]
        builder.StartObject(max(stored, default=-1) + 1)
        # Widest first, which leaves the least padding.
        for slot, value in sorted(present, key=_width, reverse=True):
            if isinstance(value, int):
                builder.PrependUOffsetTRelative(value)
            else:
                self.place(value)
            builder.Slot(slot)
        return int(builder.EndObject())

    def stored(self, field: Attribute, value: Any) -> Any:
        """The bytes that the table holds, or the offset that it refers to; None for a default."""
        if field.kind == "string":
            return self.builder.CreateString(value)
        if field.kind == "ints" or isinstance(field.default, bytes):
            return self.vector(field.code, value)
        if field.kind == "other":
            return value
        if value == field.default and not isinstance(value, float):  # -0.0 equals 0.0, and must survive
            return None
        return struct.pack("<" + field.code, ENUMS[field.enum].index(value) if field.enum else value)

    def vector(self, code: str, values: Sequence[int]) -> int:
        size = struct.calcsize(code)
        self.builder.StartVector(size, len(values), size)
        self.place(struct.pack(f"<{len(values)}{code}", *values), alignment=1)
        return int(self.builder.EndVector())

    def tables(self, offsets: Sequence[int]) -> int:
        self.builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self.builder.PrependUOffsetTRelative(offset)
        return int(self.builder.EndVector())

    def place(self, data: bytes, alignment: int | None = None) -> int:
        """Prepends a scalar or a struct, aligned as its size implies."""
        builder = self.builder
        builder.Prep(alignment or min(len(data) & -len(data), 8), len(data))
        builder.head -= len(data)
        builder.Bytes[builder.head : builder.head + len(data)] = data
        return int(builder.Offset())


def _width(entry: tuple[int, int | bytes]) -> int:
    """The bytes that a slot's value takes in its table. An integer is an offset."""
    return 4 if isinstance(entry[1], int) else len(entry[1])


def write(graph: GraphStructure) -> bytes:
    writer = _Writer()
    writer.builder.Finish(writer.graph(graph))
    return bytes(writer.builder.Output())
