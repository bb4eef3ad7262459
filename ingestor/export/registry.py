"""The op registry as C++ tables, by which `select/reader.cpp` reads a graph."""

import struct
from collections.abc import Iterable

from msgspec.structs import replace

from ingestor.export.files import Generated, Unit
from ingestor.export.reads import edge_key, member
from umd.expr import ANY, NUMBER, compile_expression
from umd.expr.cpp import cpp_type
from umd.expr.cpp_text import Code, Group, braced, laid_out, number, string_view
from umd.expr.tree import FIRST_PATTERN_SLOT
from umd.graph import binary_reader, positions, structure
from umd.graph.flops import OpScope
from umd.graph.numbers import DTYPE_BITS
from umd.graph.registry import ENUMS, MAX_VECTOR, OPS, TABLES, VALUE_ARMS
from umd.graph.spec import Attribute, Edge, Op
from umd.matching import pattern, search, tails
from umd.matching.scope import DEVICE_FIELDS

# Kernels that agree in a test's fields are tested as one, unless they fall into more classes than this.
MOST_KERNEL_CLASSES = 256

_LIMITS = {
    "bytes": structure.MAX_BYTES, "nodes": structure.MAX_NODES, "tensors": structure.MAX_TENSORS,
    "rank": structure.MAX_RANK, "vector": MAX_VECTOR, "sharedBytes": binary_reader.MAX_SHARED_BYTES,
    "shortText": binary_reader.SHORT_TEXT, "shortVector": binary_reader.SHORT_VECTOR,
    "patternNodes": pattern.MAX_NODES, "searchSteps": search.MAX_STEPS, "smallGraph": search.SMALL_GRAPH,
    "kernelClasses": MOST_KERNEL_CLASSES, "tailSteps": tails.MAX_TAIL_STEPS,
    "stepOperands": max(map(len, tails.STEP_EDGES.values())),
}  # fmt: skip
_SIDES = {"constant": "constant", "byValue": "by value", "inMemory": "in memory"}
_KINDS = {"enum": "choice", "string": "text", "ints": "ints", "other": "opaque"}
_ATTRIBUTES = sorted({name for op in OPS.values() for name in op.attributes})
_EDGES = sorted({name for op in OPS.values() for name in op.inputs | op.outputs})


def op_bits(opcodes: Iterable[str]) -> str:
    return hex(sum(1 << OPS[opcode].tag for opcode in set(opcodes)))


def add_registry(generated: Generated) -> None:
    _add_header(generated)
    unit = Unit(generated)
    by_tag = sorted(OPS.values(), key=lambda op: op.tag)
    assert [op.tag for op in by_tag] == list(range(1, len(OPS) + 1)) and len(OPS) < 64
    unknown = braced(
        f"&{unit.word('unknown op')}", "{}", "{}", "{}", "noPlaces", "nullptr, nullptr, 0, 0, false, false"
    )
    types = (
        braced(f"&{unit.word(name)}", str(DTYPE_BITS.get(name, 0)), number(name not in positions.NOT_FLOATS))
        for name in ENUMS["DataType"]
    )
    arms = (braced(f"&{unit.word(name)}", repr(arm.code)) for name, arm in VALUE_ARMS.items())
    tables = {
        "Span<Op> ops": unit.array("Op", "all", "ops", [unknown, *(_op(unit, op) for op in by_tag)]),
        "Span<DataType> dataTypes": unit.array("DataType", "all", "types", types),
        "Span<ValueArm> valueArms": unit.array("ValueArm", "all", "arms", arms),
        "Span<StepSpec> stepSpecs": unit.array("StepSpec", "step", "specs", (_step(unit, x) for x in tails.STEP_EDGES)),
        "Span<Text> sideTypes": unit.array("Text", "side", "types", (f"&{unit.word(x)}" for x in tails.SIDE_TYPES)),
        "Span<uint16_t> stepAttributes": unit.array("uint16_t", "step", "", (f"a_{x}" for x in tails.STEP_ATTRIBUTES)),
    }
    public = [f"constexpr {declared} = registry::{name};" for declared, name in tables.items()]
    public.append(f"constexpr size_t flopsLetCount = {unit.let_count};")
    sections = {"ukd::core::registry": unit.definitions, "ukd::core": public}
    generated.add("registry.cpp", "hipDNN's ops and types.", ["generated/registry.h", "generated/words.h"], sections)


def _add_header(generated: Generated) -> None:
    sections = {
        "ukd::core": [
            laid_out(Group("enum EdgeName : uint16_t {", [f"e_{name}" for name in _EDGES], "};")),
            laid_out(Group("enum AttributeName : uint16_t {", [f"a_{name}" for name in _ATTRIBUTES], "};")),
            f"inline constexpr uint8_t noPlaces[{len(_ATTRIBUTES)}] = {{}};",
            "struct Device {\n"
            + "".join(f"    {cpp_type(type)} {name}{{}};\n" for name, type in DEVICE_FIELDS.items())
            + "};",
            f"constexpr size_t firstPatternSlot = {FIRST_PATTERN_SLOT};",
            f"constexpr auto containerIdentifier = {string_view(binary_reader.CONTAINER_IDENTIFIER.decode())};",
        ],
        "ukd::core::limits": [f"constexpr size_t {name} = {value};" for name, value in _LIMITS.items()],
        "ukd::core::records": [f"constexpr int64_t {name} = {tails.RECORDS[kind]};" for name, kind in _SIDES.items()],
    }
    for table, fields in TABLES.items():
        sections[f"ukd::core::wire::{table}"] = [
            *(f"constexpr WireField {member(name)}{_wire_field(field)};" for name, field in fields.items()),
            laid_out(Group("inline constexpr WireField all[] = {", map(member, fields), "};")),
        ]
    generated.add(
        "registry.h",
        "The names, limits and tables of hipDNN's graphs, and the facts of a device.",
        ["select/graph.h"],
        sections,
    )


def _wire_field(field: Attribute | Edge) -> Code:
    if isinstance(field, Edge):
        return braced(str(field.slot), "4" if field.vector else "8", "'q'")
    is_inline = field.is_scalar or field.code.endswith("s")
    absent = ENUMS[field.enum].index(field.default) if field.enum and field.default else field.default
    size = struct.calcsize(field.code) if is_inline else 4
    return braced(str(field.slot), str(size), repr(field.code[-1]), str(int(absent) if isinstance(absent, int) else 0))


def _op(unit: Unit, op: Op) -> Code:
    # The reader lists a node's edges in this order. As in the Python library, vectors come last.
    inputs, outputs = (dict(sorted(side.items(), key=lambda each: each[1].vector)) for side in (op.inputs, op.outputs))
    op, edges, name = replace(op, inputs=inputs, outputs=outputs), inputs | outputs, op.opcode
    places = [1 + list(op.attributes).index(each) if each in op.attributes else 0 for each in _ATTRIBUTES]
    unit.lets, unit.slots = {}, {0: ("node", False)} | {slot: (edge, True) for slot, edge in enumerate(edges, 1)}
    flops = None if op.flops is None else compile_expression(op.flops, OpScope(op), NUMBER, op.flops_let)
    swapped = ["nullptr", "0", "0"]
    if commutes := op.commutes:
        values = ", ".join(f"&{unit.word(value)}" for value in commutes.values)
        test = f"isTrue(isOneOf(node->attribute<Text>(a_{commutes.attribute}), {values}))"
        function = unit.define("commutes", name, "bool ", f"(NodeRef node) {{\n    return {test};\n}}")
        swapped = [function, *(f"e_{edge}" for edge in commutes.edges)]
    return braced(
        f"&{unit.word(name)}",
        unit.array(
            "WireField", "fields", name, [*map(_wire_field, edges.values()), *map(_wire_field, op.attributes.values())]
        ),
        unit.array("EdgeSpec", "edges", name, (_edge(op, edge) for edge in edges.values())),
        unit.array("AttributeSpec", "attributes", name, (_attribute(unit, each) for each in op.attributes.values())),
        unit.array("uint8_t", "places", name, map(str, places)),
        unit.formula("flops", name, flops, NUMBER) if flops else "nullptr",
        *swapped,
        number(name in positions.PRODUCTS),
        number(name in positions.ATTENTION),
    )


def _step(unit: Unit, kind: str) -> Code:
    edges = unit.array("uint64_t", "step", "edges", map(edge_key, tails.STEP_EDGES[kind]))
    return braced(f"&{unit.word(kind)}", str(tails.RECORDS[kind]), edges, number(kind.startswith(tails.TESTS)))


def _edge(op: Op, edge: Edge) -> Code:
    name = edge.name
    members = [edge.slot, name in op.outputs, edge.optional, edge.vector, positions.edge_ranks(op.opcode)[name]]
    members += [name in positions.DECIDING, name in positions.UNSETTLED, name in positions.PLAIN_ATTENTION]
    return braced(f"e_{name}", *map(number, members))


def _attribute(unit: Unit, attribute: Attribute) -> Code:
    names = ENUMS[attribute.enum] if attribute.enum else ()
    return braced(
        f"AttributeSpec::{_KINDS.get(attribute.kind, 'number')}",
        _wire_field(attribute),
        unit.literal(None if attribute.kind == "other" else attribute.default, ANY),
        unit.array("Text", "values", attribute.enum or "", (f"&{unit.word(name)}" for name in names)),
    )
