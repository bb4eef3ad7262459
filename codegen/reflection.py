"""Compiles a schema with flatc, and reads the `.bfbs` that describes it."""

import struct
import subprocess
import tempfile
from pathlib import Path

from flatbuffers.table import Table
from msgspec import Struct

from umd.files.errors import UkdError

# flatc's BaseType, in order, with scalars as `struct` formats.
BASE_TYPES = ("none", "B", *"?bBhHiIqQfd", "string", "vector", "object", "union", "array")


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
    deprecated: bool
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


class _Reflected:
    """One table of flatc's reflection.fbs, read by slot."""

    def __init__(self, data: bytes, offset_at: int) -> None:
        self.data = data
        self.table = Table(data, offset_at + struct.unpack_from("<I", data, offset_at)[0])

    def _offset(self, slot: int) -> int:
        return int(self.table.Offset(4 + 2 * slot))

    def number(self, slot: int, code: str, default: int = 0) -> int:
        offset = self._offset(slot)
        return struct.unpack_from("<" + code, self.data, self.table.Pos + offset)[0] if offset else default

    def text(self, slot: int) -> str:
        offset = self._offset(slot)
        return self.table.String(self.table.Pos + offset).decode() if offset else ""

    def child(self, slot: int) -> "_Reflected":
        return _Reflected(self.data, self.table.Pos + self._offset(slot))

    def children(self, slot: int) -> list["_Reflected"]:
        offset = self._offset(slot)
        count = self.table.VectorLen(offset) if offset else 0
        return [_Reflected(self.data, self.table.Vector(offset) + 4 * index) for index in range(count)]

    def name(self) -> str:
        return self.text(0).rpartition(".")[2]

    def annotations(self, slot: int) -> dict[str, str]:
        return {pair.text(0): pair.text(1) for pair in self.children(slot)}


def _field(field: _Reflected) -> Field:
    type_ = field.child(1)
    base = BASE_TYPES[type_.number(0, "b")]
    return Field(
        name=field.name(),
        slot=field.number(2, "H"),
        base=base,
        element=BASE_TYPES[type_.number(1, "b")],
        index=type_.number(2, "i", -1),
        default=field.number(5, "d") if base in ("f", "d") else field.number(4, "q"),
        optional=bool(field.number(11, "?")),
        deprecated=bool(field.number(6, "?")),
        annotations=field.annotations(9),
    )


def _object(item: _Reflected) -> Object:
    fields = sorted(map(_field, item.children(1)), key=lambda field: field.slot)
    live = [field for field in fields if not field.deprecated]
    return Object(item.name(), live, item.number(4, "i"), item.annotations(5))


def _enum(item: _Reflected) -> Enum:
    values = item.children(1)
    members = values[1:] if item.number(2, "?") else []
    return Enum(
        name=item.name(),
        values={value.name(): value.number(1, "q") for value in values},
        members={value.name(): value.child(3).number(2, "i") for value in members},
        annotations=item.annotations(4),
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
        root = _Reflected(Path(folder, path.stem + ".bfbs").read_bytes(), 0)
    return Schema([_object(item) for item in root.children(0)], [_enum(item) for item in root.children(1)])
