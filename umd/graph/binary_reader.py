"""Reads hipDNN's FlatBuffer graphs, quickly and without trusting a byte.

Tables with the same vtable have their fields in the same places, so each vtable is turned once into one
`struct` call that reads them all. Offsets only point forwards and nesting is fixed, so reading always ends.
"""

import struct
from collections.abc import Callable, Iterable
from functools import lru_cache
from operator import itemgetter
from typing import Any

from umd.errors import GraphError
from umd.graph.model import MAX_BYTES, MAX_RANK, Graph, Node, check_counts, node_label, repeated_uid
from umd.graph.registry import ENUMS, OPS, TABLES, VALUE_ARMS, flatten_edge
from umd.graph.spec import Attribute, Edge, Op
from umd.graph.tensor import Tensor

CONTAINER_IDENTIFIER = b"HDGP"
# Offsets may share a string or vector. Beyond this many extra elements, a small file is posing as a huge one.
MAX_SHARED_ELEMENTS = 1 << 20

Unpack = Callable[[bytes, int], tuple[Any, ...]]

_LONGS = [struct.Struct(f"<4x{count}q").unpack_from for count in range(MAX_RANK + 1)]
_ARMS = dict(enumerate(((name, struct.Struct("<" + arm.code)) for name, arm in VALUE_ARMS.items()), 1))


class _EnumNames(dict[int, str]):
    def __init__(self, enum: str) -> None:
        super().__init__(enumerate(ENUMS[enum]))
        self.enum = enum

    def __missing__(self, number: int) -> str:
        raise GraphError(f"{number} is not a {self.enum} that this version of ukd knows")


_ENUM_NAMES = {enum: _EnumNames(enum) for enum in ENUMS}
_DATA_TYPES = _ENUM_NAMES["DataType"]


def _places(vtable: bytes, codes: dict[int, str]) -> tuple[Unpack, dict[int, tuple[int, int]]]:
    """What reads the fields that are present; and for each slot, its index in that result and its offset."""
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
    """For a vtable, `unpack, defaults, pick, *offsets`.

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
_OPS_BY_TAG = {op.tag: op for op in OPS.values()}


@lru_cache(maxsize=1024)
def _op_reader(tag: int, vtable: bytes) -> tuple[Any, ...]:
    """`opcode, unpack, inputs, outputs, defaults, scalars, enums, vectors`, as `_read_nodes` uses them."""
    op: Op = _OPS_BY_TAG[tag]
    edges = op.inputs | op.outputs
    codes = {edge.slot: "I" if edge.vector else "q" for edge in edges.values()}
    unpack, places = _places(vtable, codes | {field.slot: _code(field) for field in op.attributes.values()})

    def uids(edges: Iterable[Edge]) -> list[tuple[str, int]]:
        # A required uid that is absent is 0, which the reader puts after the fields.
        single = (edge for edge in edges if not edge.vector and (edge.slot in places or not edge.optional))
        return [(edge.name, places.get(edge.slot, (-1,))[0]) for edge in single]

    present = [(field, *places[field.slot]) for field in op.attributes.values() if field.slot in places]
    vectors: list[tuple[Attribute | Edge, int, int]] = [entry for entry in present if not entry[0].is_scalar]
    vectors += [(edge, *places[edge.slot]) for edge in edges.values() if edge.vector and edge.slot in places]
    return (
        op,
        unpack,
        uids(op.inputs.values()),
        uids(op.outputs.values()),
        {name: field.default for name, field in op.attributes.items()},
        [(field.name, index) for field, index, _ in present if field.is_scalar and not field.enum],
        [(field.name, index, _ENUM_NAMES[field.enum]) for field, index, _ in present if field.enum],
        vectors,
    )


def is_binary(data: bytes) -> bool:
    """A FlatBuffer starts with a small, aligned offset. No JSON text in any encoding starts like one."""
    return len(data) >= 4 and not data[0] & 3 and data[3] < 4 and (not data[2] or 0 not in data[1:4:2])


def read(data: bytes) -> Graph:
    if len(data) > MAX_BYTES:
        raise GraphError(f"the file is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        return _Reader(_unwrap(data) if data[4:8] == CONTAINER_IDENTIFIER else data).graph()
    except (struct.error, IndexError):
        raise GraphError("the buffer is truncated or corrupt: an offset leads outside it") from None
    except UnicodeDecodeError:
        raise GraphError("the buffer is corrupt: a string is not UTF-8") from None
