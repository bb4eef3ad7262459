"""Writes the registry as a Python module."""

import math
from pathlib import Path

from msgspec import Struct, structs

from codegen.reflection import compile_schema
from codegen.registry import enum_names, json_spellings, read_attribute, read_ops

ROOT_SCHEMA = Path(__file__).parent / "schemas" / "graph.fbs"
REGISTRY = Path(__file__).parent.parent / "umd" / "graph" / "generated.py"

ENVELOPE = ("Graph", "Node", "TensorAttributes", "SerializedGraphAndPlan")
WIDTH = 110

HEADER = '''\
"""Generated from codegen/schemas by `python -m codegen`. Do not edit."""

# fmt: off
# ruff: noqa: E501

from umd.graph.spec import Attribute, Commutation, Edge, Op
'''


def _source(value: object, indent: str | None = "") -> str:
    """Python source for a value: on one line where that fits or `indent` is None, else an item a line."""
    items: list[tuple[str, object]]
    if isinstance(value, Struct):
        opening, closing = type(value).__name__ + "(", ")"
        fields = [(field, getattr(value, field.name)) for field in structs.fields(value)]
        items = [
            ("" if field.required else field.name + "=", item)
            for field, item in fields
            if item != field.default and (field.required or item != {})
        ]
    elif isinstance(value, dict):
        opening, closing, items = "{", "}", [(f"{key!r}: ", item) for key, item in value.items()]
    elif isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    else:
        return repr(value)
    line = opening + ", ".join(label + _source(item, None) for label, item in items) + closing
    is_leaf = not any(isinstance(item, dict | Struct) for _, item in items) and isinstance(value, Struct)
    if indent is None or is_leaf or len(indent + line) <= WIDTH:
        return line
    inner = indent + "    "
    lines = "".join(f"{inner}{label}{_source(item, inner)},\n" for label, item in items)
    return f"{opening}\n{lines}{indent}{closing}"


def generate(root_schema: Path = ROOT_SCHEMA) -> str:
    """The text of the registry module."""
    schema = compile_schema(root_schema)
    objects = {item.name: item for item in schema.objects}
    unions = {enum.name: enum for enum in schema.enums if enum.members}
    enums = [enum for enum in schema.enums if not enum.members]
    definitions = {
        "ENUMS: dict[str, tuple[str, ...]]": {enum.name: enum_names(enum) for enum in enums},
        "JSON_SPELLINGS: dict[str, tuple[str, ...]]": {enum.name: json_spellings(enum) for enum in enums},
        "VALUE_ARMS: dict[str, Attribute]": {
            name: read_attribute(schema, objects[name].fields[0]) for name in enum_names(unions["TensorValue"])[1:]
        },
        "TABLES: dict[str, dict[str, Attribute]]": {
            name: {field.name: read_attribute(schema, field) for field in objects[name].fields} for name in ENVELOPE
        },
        "OPS: dict[str, Op]": {op.opcode: op for op in read_ops(schema, unions["NodeAttributes"], root_schema.parent)},
    }
    return HEADER + "".join(f"\n{name} = {_source(value)}\n" for name, value in definitions.items())
