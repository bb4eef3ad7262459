"""References that need no pattern, such as `$graph.nodes[0].q.dims[2]`, and the core expression that reads each one.

All of them start from an entry of `Graph.by_position`. As in hipDNN, an enum reads as its number.
"""

from collections.abc import Iterable
from functools import cache

from umd.expr.errors import Fault
from umd.expr.resolver import Steps, indexed, require
from umd.expr.tree import GRAPH_SLOT, Expr, constant, make, slot
from umd.expr.types import ANY, BOOL, INT, NODE, STRING, TENSOR, Type
from umd.graph import ENUMS, OPS
from umd.graph.fields import ATTRIBUTE_TYPES, TENSOR_FIELDS, read_attribute, read_field, read_tensor_field
from umd.graph.spec import Attribute

POSITIONAL_FIELDS = ("nodes", "tensors", "tensor_count", "flops_by_type")
RAGGED_FIELDS = ("ragged_offset", "ragged_offset_multiplier")

_NODE_FIELDS = ("type", "compute_data_type", "flops", "data_dependent", "has_attention_mask", "has_variable_lengths")
_ATTENTION_FLAGS = {"has_attention_mask": ("attn_mask",), "has_variable_lengths": ("seq_len_q", "seq_len_kv")}
# hipDNN's heuristics name the vectors of a custom op in the singular.
_SINGULARS = {"input": "inputs", "output": "outputs"}


def read_positional(name: str, steps: Steps) -> Expr:
    """One of POSITIONAL_FIELDS, with the steps that follow it."""
    if name == "tensor_count":
        return indexed(_entry(name, INT), steps)
    if name == "flops_by_type":
        table = str(steps[0]) if steps else ""
        require(table, [op.table for op in OPS.values()], "$graph.flops_by_type", "op table")
        return indexed(_count(f"{name}.{table}"), steps[1:])
    part = _element(name, steps)
    return _node_field(part, steps[1:]) if name == "nodes" else _tensor_field(part, steps[1:])


def read_tensor(tensor: Expr, owner: str, steps: Steps) -> Expr:
    """A tensor with the last steps of its reference applied. `owner` is how messages name it."""
    if not steps:
        return tensor
    name = str(steps[0])
    require(name, [*TENSOR_FIELDS, *RAGGED_FIELDS], owner, "field")
    if name == "ragged_offset":
        uid = read_field(tensor, "ragged_offset_tensor_uid", INT)
        offsets = make("at", TENSOR, read_field(slot(GRAPH_SLOT), "tensors", ANY), uid)
        return read_tensor(offsets, f"{owner}.{name}", steps[1:])
    value = read_tensor_field(tensor, name) if name in TENSOR_FIELDS else read_field(tensor, name, INT)
    return indexed(value, steps[1:])


def _tensor_field(part: str, steps: Steps) -> Expr:
    tensor = _entry(part, TENSOR)
    if steps[:1] == ["data_type"]:
        return indexed(_number(read_tensor_field(tensor, "dtype"), ["DataType"]), steps[1:])
    return read_tensor(tensor, f"$graph.{part}", steps)


def _node_field(part: str, steps: Steps) -> Expr:
    if not steps:
        return _entry(part, NODE)
    name, rest = str(steps[0]), steps[1:]
    edges, vectors, attributes = _members()
    require(name, [*_NODE_FIELDS, *attributes, *edges, *vectors, *_SINGULARS], f"$graph.{part}", "edge or attribute")
    # One name can be an attribute of one op and an edge of another, and then what follows it decides.
    if name in edges and (isinstance(rest[0], str) if rest else name not in attributes):
        return _tensor_field(f"{part}.{name}", rest)
    if (vector := _SINGULARS.get(name, name)) in vectors:
        return _tensor_field(_element(f"{part}.{vector}", rest), rest[1:])
    if name in attributes:
        return indexed(_attribute(_entry(part, NODE), attributes[name]), rest)
    return indexed(_tensor_field(f"{part}.{name}", []) if name in edges else _derived(part, name), rest)


def _derived(part: str, name: str) -> Expr:
    """One of _NODE_FIELDS."""
    node = _entry(part, NODE)
    opcode = read_field(node, "op", STRING)
    match name:
        case "type":
            return make("at", INT, constant({op.opcode: op.tag for op in OPS.values()}), opcode)
        case "compute_data_type":
            return _number(read_field(node, name, STRING), ["DataType"])
        case "flops":
            return _count(f"{part}.flops")
        case "data_dependent":
            return _entry(f"{part}.{name}", BOOL)
    tests = [make("present", BOOL, _entry(f"{part}.{edge}", TENSOR)) for edge in _ATTENTION_FLAGS[name]]
    if name == "has_variable_lengths":
        # It is unknown beside cumulative lengths, which are newer than hipDNN's rule, and so is `data_dependent`.
        is_settled = make("present", BOOL, _entry(f"{part}.data_dependent", BOOL))
        tests.append(make("if", BOOL, is_settled, constant(False), constant(None)))
    is_attention = make("==", BOOL, opcode, constant("sdpa_fwd"))
    return make("if", BOOL, is_attention, make("or", BOOL, *tests), constant(None))


def _attribute(node: Expr, of_each_op: list[Attribute]) -> Expr:
    value = read_attribute(node, of_each_op[0])
    if enums := {each.enum for each in of_each_op if each.enum}:
        return _number(value, sorted(enums))
    type = frozenset(kind for each in of_each_op for kind in ATTRIBUTE_TYPES[each.kind])
    return make(value.op, type, *value.args, value=value.value, flavor=value.flavor)


@cache
def _members() -> tuple[list[str], list[str], dict[str, list[Attribute]]]:
    """The edges, the vectors of edges and the attributes that any op has."""
    edges = [edge for op in OPS.values() for edge in (op.inputs | op.outputs).values()]
    attributes: dict[str, list[Attribute]] = {}
    for attribute in (each for op in OPS.values() for each in op.attributes.values() if each.kind in ATTRIBUTE_TYPES):
        attributes.setdefault(attribute.name, []).append(attribute)
    single, vectors = ({edge.name for edge in edges if edge.vector is wanted} for wanted in (False, True))
    return sorted(single), sorted(vectors), attributes


def _element(name: str, steps: Steps) -> str:
    if not (steps and isinstance(steps[0], int) and steps[0] >= 0):
        raise Fault(f"$graph.{name} needs an index that counts from 0, as in $graph.{name}[0]")
    return f"{name}[{steps[0]}]"


def _entry(name: str, type: Type) -> Expr:
    return make("entry", type, read_field(slot(GRAPH_SLOT), "by_position", ANY), value=name)


def _count(name: str) -> Expr:
    return make("as_whole", INT, _entry(name, INT))


def _number(value: Expr, enums: Iterable[str]) -> Expr:
    numbers = {name: number for enum in enums for number, name in enumerate(ENUMS[enum])}
    return make("at", INT, constant(numbers), value)
