"""Matchers and graphs for the tests, in few words."""

import json

import pytest

from umd import DescriptorError, GraphBuilder, Matcher

HEADER = {"schema": "hipdnn.umd/v1", "id": "5d0c8a52-3f7e-4b1a-9c64-0e2b7a91d3f8", "name": "a matcher"}
LOADER_HEADER = {"id": HEADER["id"], "name": "a matcher", "scope": "graph"}


def node(id, op, operands=None, results=None, **more):
    return {"kind": "op", "id": id, "op": op, "operands": operands or {}, "results": results or {}, **more}


CONV = node("conv", "convolution_fwd", {"x": "$x", "w": "$w"}, {"y": "$acc"})
RELU = node("relu", "pointwise", {"in_0": "$acc", "in_1": "$mask?", "in_2": "$other?"}, {"out_0": "$y"})


def descriptor(criteria=True, nodes=(CONV, RELU), **members):
    return {**HEADER, "nodes": list(nodes), "criteria": criteria, **members}


def matcher(*arguments, **members):
    return Matcher.from_json(json.dumps(descriptor(*arguments, **members)))


def faults(source):
    """Every diagnostic of a descriptor that is refused."""
    with pytest.raises(DescriptorError) as refusal:
        Matcher.from_json(source if isinstance(source, str) else json.dumps(source))
    return refusal.value.diagnostics


def messages(source):
    return [fault.message for fault in faults(source)]


def conv_relu(layout="nhwc", dims=(2, 8, 5, 6), **settings):
    """A graph on which CONV and RELU lie, with no $mask and no $other."""
    builder = GraphBuilder(dtype="HALF")
    x, w = builder.tensor("x", dims, layout=layout), builder.tensor("w", (24, dims[1], 3, 3))
    acc = builder.conv(x, w, padding=1, stride=(1, 2))
    builder.output(builder.relu(acc, upper_clip=float("inf"), slope=0.1), "y")
    return builder.build(**settings)


def nested(levels, wrap, innermost):
    for _ in range(levels):
        innermost = wrap(innermost)
    return innermost
