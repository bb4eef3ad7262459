import json
import struct

import pytest

from umd.graph import ENUMS, OPS
from umd.graph.registry import JSON_SPELLINGS, TABLES, VALUE_ARMS, require_op

WIRE_TYPES = {"?": "bool", "B": "uint8", "i": "int32", "q": "int64", "f": "float32", "d": "float64"}


@pytest.fixture(scope="module")
def wire(shared_data):
    file = shared_data.parent / "formats" / "graph-wire.json"
    if not file.exists():
        pytest.skip(f"{file} is not there")
    return json.loads(file.read_text())


def wire_field(attribute):
    scalar = attribute.enum or WIRE_TYPES[attribute.code]
    type_ = scalar if attribute.is_scalar else "string" if attribute.kind == "string" else f"[{scalar}]"
    default = attribute.default if attribute.is_scalar else None
    return {"slot": attribute.slot, "name": attribute.name, "type": type_, "default": default}


def test_enums_and_unions_are_hipdnns(wire):
    assert ENUMS.keys() == wire["enums"].keys()
    for name, enum in wire["enums"].items():
        assert {value: number for number, value in enumerate(ENUMS[name])} == enum["values"]
        assert dict(zip(ENUMS[name], JSON_SPELLINGS[name], strict=True)) == enum["json"]
    assert {"NONE": 0} | {op.table: op.tag for op in OPS.values()} == wire["unions"]["NodeAttributes"]["members"]
    assert {name: tag for tag, name in enumerate(["NONE", *VALUE_ARMS])} == wire["unions"]["TensorValue"]["members"]
    for name, arm in VALUE_ARMS.items():
        assert WIRE_TYPES[arm.code] == wire["structs"][name]["fields"][0]["type"]


def test_the_tables_around_the_ops_are_hipdnns(wire):
    for table, fields in TABLES.items():
        for ours, theirs in zip(fields.values(), wire["tables"][table]["fields"], strict=True):
            assert (ours.name, ours.slot, ours.optional) == (theirs["name"], theirs["slot"], "optional" in theirs)
            if ours.default is not None or ours.optional:
                assert wire_field(ours).items() <= theirs.items()
            elif theirs["type"] in wire["structs"]:
                assert struct.calcsize(ours.code) == wire["structs"][theirs["type"]]["size"]


def test_the_ops_are_hipdnns(wire):
    for op in OPS.values():
        table = wire["tables"][op.table]
        assert op.opcode == (table["umd_opcode"] or table["matcher_opcode"])
        assert require_op(table["matcher_opcode"]) is op
        assert op.json_omits_unset == (table["json_unset_optional"] == "omitted")
        assert len(op.inputs) + len(op.outputs) + len(op.attributes) == len(table["fields"])
        for role, edges in (("input", op.inputs), ("output", op.outputs)):
            for edge in edges.values():
                theirs = table["fields"][edge.slot]
                assert (edge.field, edge.json_group) == (theirs["name"], theirs["json_group"])
                if edge.vector:
                    assert theirs["role"] == role + "_uid_vector"
                else:
                    assert (role, edge.name, edge.optional) == (theirs["role"], theirs["edge"], "optional" in theirs)
        for attribute in op.attributes.values():
            theirs = table["fields"][attribute.slot]
            ours = wire_field(attribute) | {"role": "attribute", "json_group": attribute.json_group}
            assert ours.items() <= theirs.items()
            assert attribute.optional == ("optional" in theirs)
