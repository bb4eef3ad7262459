"""Reads hipDNN's FlatBuffer graphs, quickly and without trusting a byte.

Tables with the same vtable have their fields in the same places, so each vtable is turned once into one
`struct` call that reads them all. Offsets only point forwards and nesting is fixed, so reading always ends.
"""

import struct
from collections.abc import Callable
from functools import lru_cache
from operator import itemgetter
from typing import Any

from msgspec import Struct

from umd.files.errors import GraphError
from umd.graph.registry import ENUMS, MAX_VECTOR, OPS, TABLES, VALUE_ARMS, flatten_edge
from umd.graph.spec import Attribute, Edge, Op
from umd.graph.structure import MAX_BYTES, AnyGraph, Node, check_counts, node_label, repeated_uid
from umd.graph.tensor import Tensor

CONTAINER_IDENTIFIER = b"HDGP"
# Offsets may share a string or vector. Beyond this many extra bytes, a small file is posing as a huge one.
MAX_SHARED_BYTES = 1 << 20
# The limits on tensors and nodes already bound what this short can add up to, so it is not counted.
SHORT_TEXT = 255
SHORT_VECTOR = 8

Unpack = Callable[[bytes, int], tuple[Any, ...]]

# UTF-16 and UTF-32. None of these can start a root offset, which is small and a multiple of 4.
_WIDE_TEXT = (b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff", b"{\0")

VERSION = struct.Struct("<3I")
_UINT = struct.Struct("<I").unpack_from
_INT = struct.Struct("<i").unpack_from
_ARMS = dict(enumerate(((name, struct.Struct("<" + arm.code)) for name, arm in VALUE_ARMS.items()), 1))


class _EnumNames(dict[int, str]):
    def __init__(self, enum: str) -> None:
        super().__init__(enumerate(ENUMS[enum]))
        self.enum = enum

    def __missing__(self, number: int) -> str:
        raise GraphError(f"{number} is not a {self.enum} that this version of ukd knows")


class _VectorReaders(dict[int, Unpack]):
    """The function that reads a vector of each length, for one type of element."""

    def __init__(self, code: str) -> None:
        self.code, self.element_bytes = code, struct.calcsize(code)
        self.update({count: self[count] for count in range(SHORT_VECTOR + 1)})

    def __missing__(self, count: int) -> Unpack:
        return struct.Struct(f"<4x{count}{self.code}").unpack_from


_VECTORS = {code: _VectorReaders(code) for code in "bhHiIq"}
_LONGS, _UINTS = _VECTORS["q"], _VECTORS["I"]
_ENUM_NAMES = {enum: _EnumNames(enum) for enum in ENUMS}
_DATA_TYPES = _ENUM_NAMES["DataType"]


def _places(vtable: bytes, codes: dict[int, str]) -> tuple[Unpack, dict[int, tuple[int, int]]]:
    """A function that reads the fields that are present, and each slot's index in its result and offset."""
    if len(vtable) < 4 or vtable[1] or len(vtable) != vtable[0]:
        raise GraphError("the buffer is corrupt: a vtable has an impossible size")
    _, table_size, *offsets = struct.unpack(f"<{len(vtable) // 2}H", vtable)
    present = sorted((offset, slot) for slot, offset in enumerate(offsets) if offset and slot in codes)
    layout, end = "<4x", 4
    for offset, slot in present:
        if offset < end:
            raise GraphError("the buffer is corrupt: two fields of a table overlap")
        layout += f"{offset - end}x{codes[slot]}"
        end = offset + struct.calcsize("<" + codes[slot])
    if end > table_size:
        raise GraphError("the buffer is corrupt: a field lies outside its table")
    return struct.Struct(layout).unpack_from, {slot: (i, offset) for i, (offset, slot) in enumerate(present)}


def _is_offset(field: Attribute) -> bool:
    return not field.is_scalar and not field.code.endswith("s")


def _code(field: Attribute) -> str:
    return "I" if _is_offset(field) else field.code


def _stored_default(field: Attribute) -> Any:
    if field.enum:
        return ENUMS[field.enum].index(field.default)
    return 0 if _is_offset(field) else field.default


def _table_reader(table: str, names: str) -> Callable[[bytes], tuple[Any, ...]]:
    """A function from a vtable to `unpack, defaults, pick, *offsets`.

    `pick(unpack(data, table) + defaults)` gives the named fields in order, with 0 for an absent string, vector
    or table. `offsets` are those of such fields within the table, since each counts from its own place.
    """
    fields = [TABLES[table][name] for name in names.split()]
    codes = {field.slot: _code(field) for field in fields}

    @lru_cache(maxsize=1024)
    def reader(vtable: bytes) -> tuple[Any, ...]:
        unpack, places = _places(vtable, codes)
        absent = [field for field in fields if field.slot not in places]
        places |= {field.slot: (index, 0) for index, field in enumerate(absent, len(places))}
        pick = itemgetter(*(places[field.slot][0] for field in fields))
        offsets = [places[field.slot][1] for field in fields if _is_offset(field)]
        return unpack, tuple(map(_stored_default, absent)), pick, *offsets

    return reader


_container_reader = _table_reader("SerializedGraphAndPlan", "graph_blob plan_blob")
_graph_reader = _table_reader(
    "Graph",
    "name tensors nodes compute_data_type intermediate_data_type io_data_type preferred_engine_id "
    "is_override_shape_enabled min_required_engine_api_version id",
)
_tensor_reader = _table_reader(
    "TensorAttributes",
    "uid name data_type dims strides virtual value_type value is_runtime_pass_by_value "
    "ragged_offset_tensor_uid alignment ragged_offset_multiplier",
)
_node_reader = _table_reader("Node", "name compute_data_type attributes_type attributes")
_ABSENT_UID = (0,)
_OPS_BY_TAG = {op.tag: op for op in OPS.values()}


class _OpReader(Struct):
    """How to read one op's table under one vtable. Each index is into what `unpack` gives."""

    op: Op
    unpack: Unpack
    inputs: list[tuple[str, int]] = []
    outputs: list[tuple[str, int]] = []
    scalars: list[tuple[str, int]] = []
    enums: list[tuple[str, int, _EnumNames]] = []
    # These give the field's offset in the table too.
    vectors: list[tuple[str, int, int, _VectorReaders]] = []
    others: list[tuple[Attribute | Edge, int, int]] = []


@lru_cache(maxsize=1024)
def _op_reader(tag: int, vtable: bytes) -> _OpReader:
    op = _OPS_BY_TAG[tag]
    codes = {edge.slot: "I" if edge.vector else "q" for edge in (op.inputs | op.outputs).values()}
    unpack, places = _places(vtable, codes | {field.slot: _code(field) for field in op.attributes.values()})
    reader = _OpReader(op, unpack)
    for edges, uids in ((op.inputs, reader.inputs), (op.outputs, reader.outputs)):
        for name, edge in edges.items():
            if edge.slot not in places:
                if not edge.optional:
                    uids.append((name, -1))  # uid 0, which `node` puts after the fields
            elif edge.vector:
                reader.others.append((edge, *places[edge.slot]))
            else:
                uids.append((name, places[edge.slot][0]))
    for name, field in op.attributes.items():
        if field.slot in places:
            index, offset = places[field.slot]
            if field.enum:
                reader.enums.append((name, index, _ENUM_NAMES[field.enum]))
            elif field.is_scalar:
                reader.scalars.append((name, index))
            elif field.kind == "ints":
                reader.vectors.append((name, index, offset, _VECTORS[field.code]))
            else:
                reader.others.append((field, index, offset))
    return reader


def is_binary(data: bytes) -> bool:
    """Whether this is a FlatBuffer. One starts with small offsets, and so with zero bytes, as only wide text does."""
    return 0 in data[:8] and not data.startswith(_WIDE_TEXT)


def read(data: bytes, cls: type[AnyGraph]) -> AnyGraph:
    if len(data) > MAX_BYTES:
        raise GraphError(f"the file is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        if data[4:8] == CONTAINER_IDENTIFIER:
            data = _Reader(data).contained_graph()
        return _Reader(data).graph(cls)
    except (struct.error, IndexError):
        raise GraphError("the buffer is truncated or corrupt: an offset leads outside it") from None
    except UnicodeDecodeError:
        raise GraphError("the buffer is corrupt: a string is not UTF-8") from None


class _Reader:
    __slots__ = ("allowance", "data")

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.allowance = len(data) + MAX_SHARED_BYTES

    def contained_graph(self) -> bytes:
        (table,) = _UINT(self.data, 0)
        unpack, defaults, pick, blob_at, _ = _container_reader(self.vtable(table))
        blob, _ = pick(unpack(self.data, table) + defaults)
        if not blob:
            raise GraphError("the container holds no graph")
        return self.blob(table + blob_at + blob)

    def graph(self, cls: type[AnyGraph]) -> AnyGraph:
        data = self.data
        (table,) = _UINT(data, 0)
        unpack, defaults, pick, name_at, tensors_at, nodes_at = _graph_reader(self.vtable(table))
        name, tensors, nodes, compute, intermediate, io, engine, overrides, stamp, id_ = pick(
            unpack(data, table) + defaults
        )
        if not (tensors and nodes):
            raise GraphError("not a hipDNN graph: the buffer has no list of tensors, or none of nodes")
        compute, intermediate, io = _DATA_TYPES[compute], _DATA_TYPES[intermediate], _DATA_TYPES[io]
        tensors += table + tensors_at
        nodes += table + nodes_at
        check_counts(_UINT(data, nodes)[0], _UINT(data, tensors)[0])
        return cls(
            self.text(table + name_at + name) if name else "",
            self.tensors(tensors, intermediate, io),
            self.nodes(nodes, compute),
            compute,
            intermediate,
            io,
            engine,
            overrides,
            stamp and VERSION.unpack(stamp),
            id_,
        )

    def tensors(self, entry: int, intermediate: str, io: str) -> dict[int, Tensor]:
        data = self.data
        tensors: dict[int, Tensor] = {}
        for offset in self.vector(entry, _UINTS):
            entry += 4
            table = entry + offset
            unpack, defaults, pick, name_at, dims_at, strides_at, value_at = _tensor_reader(self.vtable(table))
            uid, name, dtype, dims, strides, virtual, arm, value, by_value, ragged, alignment, multiplier = pick(
                unpack(data, table) + defaults
            )
            arm, value = self.constant(arm, value and table + value_at + value) if arm else (None, None)
            tensor = Tensor(
                uid,
                self.text(table + name_at + name) if name else "",
                _DATA_TYPES[dtype] if dtype else intermediate if virtual else io,
                self.vector(table + dims_at + dims, _LONGS) if dims else (),
                self.vector(table + strides_at + strides, _LONGS) if strides else (),
                virtual,
                arm,
                value,
                by_value,
                ragged,
                alignment,
                multiplier,
            )
            if uid in tensors:
                raise repeated_uid(tensors[uid], tensor)
            tensors[uid] = tensor
        return tensors

    def constant(self, arm: int, at: int) -> tuple[str, float]:
        if arm not in _ARMS or not at:
            raise GraphError(f"a tensor's constant is missing, or of a kind ({arm}) that ukd does not know")
        name, layout = _ARMS[arm]
        return name, layout.unpack_from(self.data, at)[0]

    def nodes(self, entry: int, compute: str) -> tuple[Node, ...]:
        data = self.data
        nodes: list[Node] = []
        for offset in self.vector(entry, _UINTS):
            entry += 4
            table = entry + offset
            unpack, defaults, pick, name_at, fields_at = _node_reader(self.vtable(table))
            name, dtype, tag, fields = pick(unpack(data, table) + defaults)
            name = self.text(table + name_at + name) if name else ""
            dtype = _DATA_TYPES[dtype] if dtype else compute
            if tag > len(OPS):
                nodes.append(Node(name, f"unknown op {tag}", dtype, {}, {}, {}))
            elif tag and fields:
                nodes.append(self.node(name, dtype, tag, table + fields_at + fields))
            else:
                raise GraphError(f"{node_label(len(nodes), name)} has no op")
        return tuple(nodes)

    def node(self, name: str, dtype: str, tag: int, table: int) -> Node:
        reader = _op_reader(tag, self.vtable(table))
        values = reader.unpack(self.data, table) + _ABSENT_UID
        # In Python 3.11 these loops are quicker than comprehensions.
        inputs, outputs, attributes = {}, {}, reader.op.defaults.copy()
        for key, index in reader.inputs:
            inputs[key] = values[index]
        for key, index in reader.outputs:
            outputs[key] = values[index]
        for key, index in reader.scalars:
            attributes[key] = values[index]
        for key, index, names in reader.enums:
            attributes[key] = names[values[index]]
        for key, index, offset, readers in reader.vectors:
            attributes[key] = self.vector(table + offset + values[index], readers)
        for field, index, offset in reader.others:
            at = table + offset + values[index]
            if isinstance(field, Edge):
                uids = inputs if field.name in reader.op.inputs else outputs
                uids |= flatten_edge(field, self.vector(at, _LONGS))
            else:
                attributes[field.name] = self.text(at) if field.kind == "string" else self.blob(at)
        return Node(name, reader.op.opcode, dtype, inputs, outputs, attributes)

    def vtable(self, table: int) -> bytes:
        data = self.data
        start = table - _INT(data, table)[0]
        if start < 0:
            raise IndexError
        return data[start : start + data[start]]

    def text(self, at: int) -> str:
        data = self.data
        (size,) = _UINT(data, at)
        if size > SHORT_TEXT:
            self.charge(at, size)
        if data[at + 4 + size]:
            raise GraphError("the buffer is corrupt: a string has no terminator")
        return data[at + 4 : at + 4 + size].decode()

    def vector(self, at: int, readers: _VectorReaders) -> tuple[int, ...]:
        data = self.data
        (count,) = _UINT(data, at)
        if count > SHORT_VECTOR:
            if count > MAX_VECTOR:
                raise GraphError(f"the buffer is corrupt, or holds a list longer than the limit of {MAX_VECTOR}")
            self.charge(at, count * readers.element_bytes)
        return readers[count](data, at)

    def blob(self, at: int) -> bytes:
        (size,) = _UINT(self.data, at)
        self.charge(at, size)
        return self.data[at + 4 : at + 4 + size]

    def charge(self, at: int, size: int) -> None:
        if at + 4 + size > len(self.data):
            raise IndexError
        self.allowance -= size
        if self.allowance < 0:
            raise GraphError("the buffer is corrupt: its offsets lead to far more data than it holds")
