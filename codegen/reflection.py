"""Compiles a schema with flatc, and reads the `.bfbs` that describes it."""

import subprocess
import tempfile
from pathlib import Path

from msgspec import Struct

from uhd.models.flatbuffer import Buffer, BufferTable
from umd.files.errors import UkdError

# flatc's BaseType, in order, with scalars as `struct` formats.
BASE_TYPES = ("none", "B", *"?bBhHiIqQfd", "string", "vector", "object", "union", "array")
_MOST_ITEMS = 1 << 16


class SchemaError(UkdError):
    """The schemas cannot be turned into a registry."""


class Field(Struct):
    name: str
    slot: int
    base: str
    element: str
    # Into the schema's objects or enums, as the type demands; -1 for neither.
    index: int
    default: float
    optional: bool
    annotations: dict[str, str]


class Object(Struct):
    name: str
    fields: list[Field]
    struct_size: int
    annotations: dict[str, str]


class Enum(Struct):
    name: str
    values: dict[str, int]
    # For a union, each member's index into the schema's objects.
    members: dict[str, int]
    annotations: dict[str, str]


class Schema(Struct):
    objects: list[Object]
    enums: list[Enum]


# These functions read the tables of flatc's reflection.fbs, by slot.


def _children(table: BufferTable, slot: int) -> list[BufferTable]:
    return table.tables(slot, _MOST_ITEMS, "items")


def _name(table: BufferTable) -> str:
    return table.text(0).rpartition(".")[2]


def _annotations(table: BufferTable, slot: int) -> dict[str, str]:
    return {pair.text(0): pair.text(1) for pair in _children(table, slot)}


def _type(table: BufferTable, slot: int) -> tuple[str, str, int]:
    """A type's `base`, `element` and `index`, as `Field` has them."""
    type_ = table.table(slot)
    assert type_
    return BASE_TYPES[type_.scalar(0, "b")], BASE_TYPES[type_.scalar(1, "b")], type_.scalar(2, "i", -1)


def _field(field: BufferTable) -> Field:
    base, element, index = _type(field, 1)
    default = field.scalar(5, "d") if base in ("f", "d") else field.scalar(4, "q")
    optional = field.scalar(11, "?", False)
    return Field(_name(field), field.scalar(2, "H"), base, element, index, default, optional, _annotations(field, 9))


def _object(item: BufferTable) -> Object:
    live = [_field(field) for field in _children(item, 1) if not field.scalar(6, "?")]  # not deprecated
    return Object(_name(item), sorted(live, key=lambda field: field.slot), item.scalar(4, "i"), _annotations(item, 5))


def _enum(item: BufferTable) -> Enum:
    values = _children(item, 1)
    members = values[1:] if item.scalar(2, "?") else []
    return Enum(
        name=_name(item),
        values={_name(value): value.scalar(1, "q") for value in values},
        members={_name(value): _type(value, 3)[2] for value in members},
        annotations=_annotations(item, 4),
    )


def compile_schema(path: Path) -> Schema:
    with tempfile.TemporaryDirectory() as folder:
        try:
            command = ["flatc", "--binary", "--schema", "--no-warnings", "-o", folder, str(path)]
            done = subprocess.run(command, capture_output=True, text=True)
        except FileNotFoundError:
            raise SchemaError(
                "flatc is missing: install Debian's flatbuffers-compiler or conda-forge's flatbuffers"
            ) from None
        if done.returncode:
            raise SchemaError((done.stdout + done.stderr).strip())
        root = Buffer(Path(folder, path.stem + ".bfbs").read_bytes(), b"BFBS").root()
    return Schema([_object(item) for item in _children(root, 0)], [_enum(item) for item in _children(root, 1)])
