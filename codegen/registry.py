"""Reads ops out of a schema's annotations, and refuses annotations that make no sense."""

import re
from pathlib import Path
from typing import Any

from codegen.reflection import Enum, Field, Object, Schema, SchemaError
from umd.files import jsonc
from umd.graph.spec import Attribute, Commutation, Edge, Kind, Op

# An edge becomes a variable of a flops formula, so it cannot be named like a root of the language.
RESERVED_EDGES = ("graph", "kernel", "device", "let", "node", "_", "_i")
RESERVED_ATTRIBUTES = ("compute_data_type", "name", "type", "present")
RESERVED_OPCODES = ("any",)

SCALAR_KINDS: dict[str, Kind] = {"?": "bool", "f": "float32", "d": "float64"}
INTEGERS = tuple("bBhHiIq")


def _check_name(where: str, name: str, reserved: tuple[str, ...]) -> None:
    if name in reserved:
        raise SchemaError(f'{where}: the name "{name}" is reserved')
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise SchemaError(f'{where}: the name "{name}" is not an identifier')


def enum_names(enum: Enum) -> tuple[str, ...]:
    """The names of an enum, indexed by value."""
    if list(enum.values.values()) != list(range(len(enum.values))):
        raise SchemaError(f"{enum.name}: values must count up from 0")
    return tuple(enum.values)


def json_spellings(enum: Enum) -> tuple[str, ...]:
    exceptions = dict(pair.split("=") for pair in enum.annotations.get("umd_json_names", "").split())
    lower = "umd_json_lower" in enum.annotations
    return tuple(exceptions.get(name, name.lower() if lower else name) for name in enum_names(enum))


def read_attribute(schema: Schema, field: Field, json_group: str | None = None) -> Attribute:
    kind: Kind
    code, enum = field.base, None
    default: Any
    if field.base == "string":
        kind, code, default = "string", "B", ""
    elif field.base == "vector" and field.element == "B":
        kind, code, default = "other", "B", b""
    elif field.base == "vector" and field.element in INTEGERS:
        kind, code, default = "ints", field.element, ()
    elif field.base in SCALAR_KINDS:
        kind, default = SCALAR_KINDS[field.base], bool(field.default) if code == "?" else float(field.default)
    elif field.base in INTEGERS and field.index >= 0 and not schema.enums[field.index].members:
        declared = schema.enums[field.index]
        kind, enum, default = "enum", declared.name, enum_names(declared)[int(field.default)]
    elif field.base in INTEGERS:
        kind, default = "int", field.default
    else:
        size = schema.objects[field.index].struct_size if field.base == "object" else 0
        kind, code, default = "other", f"{size}s" if size else "I", None
    optional = field.optional and len(field.base) == 1
    return Attribute(
        name=field.name,
        slot=field.slot,
        kind=kind,
        code=code,
        default=None if optional else default,
        optional=optional,
        enum=enum,
        json_group=json_group,
        json_integer="umd_json_integer" in field.annotations,
    )


def _direction(where: str, field: Field) -> str | None:
    directions = [side for side in ("input", "output") if f"umd_{side}_tensor" in field.annotations]
    named = "umd_name" in field.annotations
    if len(directions) == 2:
        raise SchemaError(f"{where}: has both umd_input_tensor and umd_output_tensor")
    if named and not directions:
        raise SchemaError(f"{where}: has umd_name, but neither umd_input_tensor nor umd_output_tensor")
    if directions and not named:
        raise SchemaError(f"{where}: has umd_{directions[0]}_tensor, but no umd_name")
    return directions[0] + "s" if directions else None


def _edge(where: str, field: Field, json_group: str | None) -> Edge:
    vector = field.base == "vector"
    if (field.element if vector else field.base) != "q" or field.index >= 0 or field.default:
        raise SchemaError(f"{where}: a tensor uid must be a long or a [long], with no default but null")
    name = field.annotations["umd_name"]
    _check_name(where, name, RESERVED_EDGES)
    return Edge(name, field.name, field.slot, field.optional or vector, vector, json_group)


def _json(where: str, text: bytes) -> Any:
    try:
        return jsonc.parse(text)
    except jsonc.JsonError as error:
        raise SchemaError(f"{where}: {error}") from None


def _commutation(table: Object, inputs: dict[str, Edge], attributes: dict[str, Attribute]) -> Commutation | None:
    if "umd_commutes" not in table.annotations:
        return None
    match table.annotations["umd_commutes"].split():
        case [first, second, "when", attribute, "is", *values] if (
            first in inputs and second in inputs and attribute in attributes
        ):
            return Commutation((first, second), attribute, tuple(values))
    raise SchemaError(f'{table.name}: umd_commutes must read "INPUT INPUT when ATTRIBUTE is VALUE..."')


def _op(schema: Schema, table: Object, tag: int, folder: Path) -> Op:
    notes = table.annotations
    if "umd_opcode" not in notes:
        raise SchemaError(f"{table.name}: has no umd_opcode")
    edges: dict[str, dict[str, Edge]] = {"inputs": {}, "outputs": {}}
    attributes: dict[str, Attribute] = {}
    for field in table.fields:
        where = f"{table.name}.{field.name}"
        if direction := _direction(where, field):
            edge = _edge(where, field, None if "umd_json_flat" in notes else direction)
            if twin := (edges["inputs"] | edges["outputs"]).get(edge.name):
                raise SchemaError(f'{where}: repeats the name "{edge.name}" of {twin.field}')
            edges[direction][edge.name] = edge
            continue
        _check_name(where, field.name, RESERVED_ATTRIBUTES)
        attribute = attributes[field.name] = read_attribute(schema, field, notes.get("umd_json_group"))
        if attribute.kind == "other" and attribute.code != "B":
            raise SchemaError(f"{where}: an attribute must be a scalar, a string or a vector of integers")
    if shared := attributes.keys() & (edges["inputs"] | edges["outputs"]):
        name = min(shared)
        raise SchemaError(f'{table.name}.{name}: repeats the name "{name}" of an edge')
    lets = [_json(file, (folder / file).read_bytes()) for file in notes.get("umd_flops_let", "").split()]
    return Op(
        opcode=notes["umd_opcode"],
        table=table.name,
        tag=tag,
        inputs=edges["inputs"],
        outputs=edges["outputs"],
        attributes=attributes,
        aliases=tuple(notes.get("umd_alias", "").split()),
        flops=_json(f"{table.name}: umd_flops", notes.get("umd_flops", "null").encode()),
        flops_let={name: expression for let in lets for name, expression in let.items()},
        commutes=_commutation(table, edges["inputs"], attributes),
        json_omits_unset="umd_json_omit_unset" in notes,
    )


def read_ops(schema: Schema, union: Enum, folder: Path) -> list[Op]:
    """The op of each member of the union, in tag order."""
    tags = enum_names(union)
    ops = [_op(schema, schema.objects[index], tags.index(name), folder) for name, index in union.members.items()]
    owners: dict[str, str] = {}
    for op in ops:
        for spelling in (op.opcode, *op.aliases):
            _check_name(op.table, spelling, RESERVED_OPCODES)
            if spelling in owners:
                raise SchemaError(f'{op.table}: repeats the opcode "{spelling}" of {owners[spelling]}')
            owners[spelling] = op.table
    for table in schema.objects:
        if "umd_opcode" in table.annotations and table.name not in union.members:
            raise SchemaError(f"{table.name}: has an umd_opcode, but is not in the union {union.name}")
    return ops
