"""Reads and writes hipDNN's JSON graphs."""

import json
import math
import re
import uuid
from collections.abc import Mapping, Set
from typing import Any

from umd.files import jsonc
from umd.files.errors import GraphError, did_you_mean
from umd.graph.registry import (
    ENUMS,
    JSON_SPELLINGS,
    OPS,
    TABLES,
    VALUE_ARMS,
    checked,
    edge_value,
    flatten_edge,
    integer,
    integers,
)
from umd.graph.spec import Attribute, Edge, Op
from umd.graph.structure import AnyGraph, GraphStructure, Node, check_counts, node_label, repeated_uid
from umd.graph.tensor import TENSOR_OPTIONS, Tensor

_GRAPH, _NODE, _TENSOR = TABLES["Graph"], TABLES["Node"], TABLES["TensorAttributes"]
_GROUPS = ("inputs", "outputs", "parameters", "attributes")
_DATA_TYPES = ("compute_data_type", "intermediate_data_type", "io_data_type")
_VERSION_PARTS = ("major", "minor", "patch")
_PLAIN_TENSOR_FIELDS = {key: field for key, field in _TENSOR.items() if key not in ("value_type", "value")}
_OPS_BY_TABLE = {op.table: op for op in OPS.values()}
_NODE_KEYS = {
    op.table: {"name", "type", "compute_data_type", *_GROUPS, *op.attributes}
    | {edge.field for edge in (op.inputs | op.outputs).values()}
    for op in OPS.values()
}
_dumps = json.JSONEncoder(ensure_ascii=False).encode
_TYPE_NAME = re.compile(r"\w{1,200}", re.ASCII)
_MAX_SPELLING_CHECKS = 100
# JSON has no infinity, but any reader makes one of this on the way to 32 bits.
_BEYOND_FLOAT32 = 1e39


def read_text(data: bytes, cls: type[AnyGraph]) -> AnyGraph:
    try:
        document = jsonc.parse(data)
    except jsonc.JsonError as error:
        raise GraphError(f"line {error.line}: {error}") from None
    return read(document, cls)


def read(document: object, cls: type[AnyGraph]) -> AnyGraph:
    members = _object(document)
    for key in ("nodes", "tensors"):
        if not isinstance(members.get(key), list):
            raise GraphError(f'not a hipDNN graph: it has no list of "{key}"')
    passed_over: set[str] = set()
    _refuse_misspellings(members, _GRAPH.keys(), passed_over)
    check_counts(len(members["nodes"]), len(members["tensors"]))
    compute, intermediate, io = (checked(_GRAPH[key], members.get(key)) for key in _DATA_TYPES)
    tensors: dict[int, Tensor] = {}
    for index, item in enumerate(members["tensors"]):
        try:
            tensor = _read_tensor(_object(item), intermediate, io, passed_over)
        except GraphError as error:
            name = f' ("{item["name"]}")' if _name_of(item) else ""
            raise GraphError(f"tensors[{index}]{name}: {error}") from None
        if tensors.setdefault(tensor.uid, tensor) is not tensor:
            raise repeated_uid(tensors[tensor.uid], tensor)
    nodes = []
    for index, item in enumerate(members["nodes"]):
        try:
            nodes.append(_read_node(_object(item), compute, passed_over))
        except GraphError as error:
            raise GraphError(f"{node_label(index, _name_of(item))}: {error}") from None
    return cls(
        checked(_GRAPH["name"], members.get("name")),
        tensors,
        tuple(nodes),
        compute,
        intermediate,
        io,
        checked(_GRAPH["preferred_engine_id"], members.get("preferred_engine_id")),
        checked(_GRAPH["is_override_shape_enabled"], members.get("is_override_shape_enabled")),
        _read_version(members.get("min_required_engine_api_version")),
        _read_id(members.get("id")),
    )


def _object(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise GraphError(f"expected a JSON object, found {'null' if value is None else type(value).__name__}")
    return value


def _name_of(item: object) -> str | None:
    name = item.get("name") if isinstance(item, dict) else None
    return name if isinstance(name, str) else None


def _refuse_misspellings(members: Mapping[str, Any], known: Set[str], passed_over: set[str]) -> None:
    """Raises for an unknown key that looks meant for a missing one. Others are passed over, as in hipDNN."""
    if members.keys() <= known:
        return
    for key, value in members.items():
        is_new = key not in known and key not in passed_over
        if is_new and value is not None and len(passed_over) < _MAX_SPELLING_CHECKS:
            if hint := did_you_mean(str(key), known - members.keys()):
                raise GraphError(f'"{key}" is not a key here{hint}')
            passed_over.add(key)


def _read_version(stamp: object) -> tuple[int, int, int] | None:
    if stamp is None:
        return None
    try:
        major, minor, patch = (integer(_object(stamp).get(part, 0), "I") for part in _VERSION_PARTS)
    except GraphError as error:
        raise GraphError(f"min_required_engine_api_version: {error}") from None
    return major, minor, patch


def _read_id(text: object) -> bytes | None:
    try:
        return None if text is None else uuid.UUID(text if isinstance(text, str) else "").bytes
    except ValueError:
        raise GraphError("id: expected a UUID string") from None


def _read_tensor(members: dict[str, Any], intermediate: str, io: str, passed_over: set[str]) -> Tensor:
    _refuse_misspellings(members, _TENSOR.keys(), passed_over)
    fields = _read_fields(_PLAIN_TENSOR_FIELDS, members)
    for key in ("uid", "dims", "strides"):
        if key not in fields:
            raise GraphError(f'"{key}" is missing')
    dtype = fields.pop("data_type", "UNSET")
    if dtype == "UNSET":
        dtype = intermediate if fields.get("virtual") else io
    arm, value = _read_constant(members)
    return Tensor(name=fields.pop("name", ""), dtype=dtype, value_type=arm, value=value, **fields)


def _read_fields(fields: dict[str, Attribute], members: dict[str, Any]) -> dict[str, Any]:
    """The checked value of each field that is there."""
    return {key: checked(fields[key], value) for key, value in members.items() if value is not None and key in fields}


def _read_constant(members: dict[str, Any]) -> tuple[str | None, float | None]:
    arm, value = members.get("value_type"), members.get("value")
    if arm is None or arm == "NONE":
        if value is not None:
            raise GraphError('"value" needs a "value_type", such as "Float32Value"')
        return None, None
    if not isinstance(arm, str) or arm not in VALUE_ARMS:
        raise GraphError(f"value_type: expected one of {', '.join(VALUE_ARMS)}")
    if value is None:
        raise GraphError('"value" is missing')
    return arm, checked(VALUE_ARMS[arm], value)


def _read_node(members: dict[str, Any], compute: str, passed_over: set[str]) -> Node:
    table = members.get("type")
    if not isinstance(table, str) or not _TYPE_NAME.fullmatch(table):
        raise GraphError('"type" must name the op, as "PointwiseAttributes" does')
    fields = _merge_groups(members)
    name = checked(_NODE["name"], members.get("name"))
    own_compute = checked(_NODE["compute_data_type"], fields.get("compute_data_type"))
    compute = compute if own_compute == "UNSET" else own_compute
    if not (op := _OPS_BY_TABLE.get(table)):
        if meant := [known for known in _OPS_BY_TABLE if _stem(known) == _stem(table)]:
            raise GraphError(f'"{table}" is not a type of node; did you mean "{meant[0]}"?')
        # An op that is newer than ukd loads as it does from a FlatBuffer, so that kernels decline it.
        return Node(name, f"unknown op {table}", compute, {}, {}, {})
    _refuse_misspellings(fields, _NODE_KEYS[table], passed_over)
    return Node(
        name,
        op.opcode,
        compute,
        _read_edges(op.inputs, fields),
        _read_edges(op.outputs, fields),
        op.defaults | _read_fields(op.attributes, fields),
    )


def _stem(table: str) -> str:
    return table.lower().replace("_", "").replace("attributes", "")


def _merge_groups(members: dict[str, Any]) -> dict[str, Any]:
    """A node's fields in one dict, since published files disagree on which object holds each."""
    fields = dict(members)
    for group in _GROUPS:
        inner = members.get(group)
        if inner is None:
            continue
        if not isinstance(inner, dict):
            raise GraphError(f'"{group}" must be a JSON object')
        for key, value in inner.items():
            earlier = fields.get(key)
            if earlier is None:
                fields[key] = value
            elif value is not None and value != earlier:
                raise GraphError(f'"{key}" is given twice, with different values')
    return fields


def _read_edges(edges: dict[str, Edge], fields: dict[str, Any]) -> dict[str, int]:
    uids: dict[str, int] = {}
    for name, edge in edges.items():
        value = fields.get(edge.field)
        if value is None:
            if not edge.optional:
                raise GraphError(f'"{edge.field}" is missing')
            continue
        try:
            if edge.vector:
                uids |= flatten_edge(edge, integers(value))
            else:
                uids[name] = integer(value)
        except GraphError as error:
            raise GraphError(f"{edge.field}: {error}") from None
    return uids


def write_text(graph: GraphStructure) -> str:
    """The graph as JSON. One tensor or node a line keeps it on a screen, and its diffs short."""
    document = {
        key: _write_value(_GRAPH[key], getattr(graph, key))
        for key in ("name", *_DATA_TYPES, "preferred_engine_id", "is_override_shape_enabled")
        if getattr(graph, key) is not None
    }
    if stamp := graph.min_required_engine_api_version:
        document["min_required_engine_api_version"] = dict(zip(_VERSION_PARTS, stamp, strict=True))
    if graph.id:
        document["id"] = str(uuid.UUID(bytes=graph.id))
    lists = {
        "tensors": [_write_tensor(tensor) for tensor in graph.tensors.values()],
        "nodes": [_write_node(node, graph.op_of(index)) for index, node in enumerate(graph.nodes)],
    }
    members = [f'  "{key}": {_dumps(value)}' for key, value in document.items()]
    for key, items in lists.items():
        members.append(f'  "{key}": [' + ",".join(f"\n    {_dumps(item)}" for item in items) + "\n  ]")
    return "{\n" + ",\n".join(members) + "\n}\n"


def _write_value(field: Attribute, value: Any) -> Any:
    if value is None:
        return None
    if field.enum:
        number = ENUMS[field.enum].index(value)
        return number if field.json_integer else JSON_SPELLINGS[field.enum][number]
    if field.kind == "float32" and math.isinf(value):
        return math.copysign(_BEYOND_FLOAT32, value)
    return list(value) if isinstance(value, bytes) else value


def _write_tensor(tensor: Tensor) -> dict[str, Any]:
    members = {
        "uid": tensor.uid,
        "name": tensor.name,
        "data_type": _write_value(_TENSOR["data_type"], tensor.dtype),
        "dims": tensor.dims,
        "strides": tensor.strides,
        "virtual": tensor.virtual,
    }
    if arm := tensor.value_type:
        members |= {"value_type": arm, "value": _write_value(VALUE_ARMS[arm], tensor.value)}
    return members | {key: value for key in TENSOR_OPTIONS if (value := getattr(tensor, key)) != _TENSOR[key].default}


def _write_node(node: Node, op: Op) -> dict[str, Any]:
    members = {
        "name": node.name,
        "type": op.table,
        "compute_data_type": _write_value(_NODE["compute_data_type"], node.compute_data_type),
    }
    fields = [
        *((edge.json_group, edge.field, edge_value(edge, node.inputs)) for edge in op.inputs.values()),
        *((edge.json_group, edge.field, edge_value(edge, node.outputs)) for edge in op.outputs.values()),
        *((a.json_group, a.name, _write_value(a, node.attributes[a.name])) for a in op.attributes.values()),
    ]
    for group, key, value in fields:
        if value is not None or not op.json_omits_unset:
            (members.setdefault(group, {}) if group else members)[key] = value
    return members
