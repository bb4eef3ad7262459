"""Graphs for the tests of both file forms."""

import json
import random

from msgspec import structs

from umd.graph import ENUMS, OPS, GraphBuilder

CONSTANTS = {
    "FLOAT": 0.5,
    "HALF": -2.0,
    "BFLOAT16": 3.0,
    "FP8_E4M3": 200,
    "INT32": -(2**31),
    "DOUBLE": 0.125,
    "INT64": 2**63 - 1,
    "BOOLEAN": True,
}


def conv_bias_relu():
    builder = GraphBuilder("fused", dtype="HALF")
    x = builder.tensor("x", (2, 8, 9, 9), layout="nhwc")
    w = builder.tensor("w", (4, 8, 3, 3), layout="nhwc")
    bias = builder.tensor("bias", (1, 4, 1, 1))
    builder.output(builder.relu(builder.add(builder.conv(x, w, padding=1), bias), upper_clip=6), "y")
    return builder.build()


def document():
    """The JSON of `conv_bias_relu`, to edit. Its uids are x 0, w 1, bias 2, two virtual ones, and y 5."""
    return json.loads(conv_bias_relu().to_json())


def every_op(seed, chance=0.5):
    """A node of each op and a constant of each arm. Each optional field is set with this chance."""
    rng = random.Random(seed)
    builder = GraphBuilder("évery op 算", dtype="BFLOAT16", intermediate="HALF")

    def tensor():
        dims = [rng.randrange(5) for _ in range(rng.choice([0, 1, 4, 12]))]
        options = {
            "is_runtime_pass_by_value": True,
            "ragged_offset_tensor_uid": 0,
            "alignment": 2,
            "ragged_offset_multiplier": 64,
            "uid": rng.randrange(-(2**63), 2**63),
        }
        strides = [rng.randrange(-9, 2**40) for _ in dims]
        dtype = rng.choice(ENUMS["DataType"][1:])
        return builder.tensor(rng.choice(["", "t", "n" * 300]), dims, dtype, strides=strides, **some(options))

    def some(items):
        return {key: value for key, value in items.items() if rng.random() < chance}

    def edges(specs):
        chosen = {name: edge for name, edge in specs.items() if not edge.optional} | some(specs)
        return {name: [tensor(), tensor()] if edge.vector else tensor() for name, edge in chosen.items()}

    def value(attribute):
        return rng.choice(
            {
                "bool": [False, True],
                "int": [0, -1, 2**31 - 1],
                "float32": [0.0, -1.5, 1024.25],
                "enum": ENUMS.get(attribute.enum),
                "string": ["", "my.op"],
                "ints": [(), (1, -2, 3)],
                "other": [b"", b"\0\xff\1"],
            }[attribute.kind]
        )

    for dtype, constant in CONSTANTS.items():
        builder.constant(dtype, constant, dtype)
    for op in OPS.values():
        attributes = {name: value(attribute) for name, attribute in some(op.attributes).items()}
        builder.node(op.opcode, edges(op.inputs), edges(op.outputs), **attributes)
    settings = {
        "preferred_engine_id": rng.choice([0, -7]),
        "is_override_shape_enabled": True,
        "min_required_engine_api_version": (1, 2, 3),
        "id": rng.randbytes(16),
    }
    return structs.replace(builder.build(), **some(settings))
