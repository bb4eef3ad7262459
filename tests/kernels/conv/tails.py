"""Tails that reach each path of tail.h, and tests of them that hold on any device that the fixture `device` names."""

import math

import numpy as np
import pytest
from msgspec.structs import replace

from ingestor import Library
from tests.kernels.conv.cases import LAST, assert_right, one_of_each_family
from umd import GraphBuilder
from umd.matching.tails import STEP_EDGES

LIBRARY = Library()


def with_tail(tail, dtype="FLOAT", layout=LAST, x=(2, 8, 5, 4), w=(16, 8, 1, 1)):
    builder = GraphBuilder(dtype=dtype)
    y = builder.conv(builder.tensor("x", x, layout=layout), builder.tensor("w", w, layout=layout))
    builder.output(tail(builder, y), "y", layout=layout)
    return builder.build()


def batch_norm(builder, x, spread="variance", rank=None):
    dims = (1, x.dims[1], *[1] * ((rank or x.rank) - 2))
    inputs = {name: builder.tensor(name, dims, "FLOAT") for name in ("mean", spread, "scale", "bias")}
    y = builder.tensor("normalized", x.dims, virtual=True)
    if spread == "variance":
        inputs["epsilon"] = builder.constant("epsilon", 0.25)
    op = "batchnorm_inference_variance_ext" if spread == "variance" else "batchnorm_inference"
    builder.node(op, {"x": x, **inputs}, {"y": y})
    return y


def residual_block(builder, y):
    return builder.relu(builder.add(builder.tensor("residual", y.dims, layout=y.stride_order), batch_norm(builder, y)))


def silu(builder, y):
    y = batch_norm(builder, y, "inv_variance", rank=2)
    return builder.pointwise("MUL", builder.pointwise("SIGMOID_FWD", y), y)


def hard_swish(builder, y):
    gate = builder.relu(builder.add(y, builder.constant("three", 3)), upper_clip=6)
    return builder.pointwise("DIV", builder.pointwise("MUL", y, gate), builder.constant("six", 6))


def odd_sides(builder, y):
    """Each side has another type, layout or kind, and one step reads only sides."""
    by_value = builder.tensor("by value", (1,), "FLOAT", is_runtime_pass_by_value=True)
    by_image = builder.tensor("by image", (*y.dims[:2], *[1] * (y.rank - 2)), "BFLOAT16", alignment=2)
    by_column = builder.tensor("by column", y.dims[-1:], "HALF", strides=(3,))
    by_channel = builder.tensor("by channel", (y.dims[1], *[1] * (y.rank - 2)), "HALF", alignment=4)
    y = builder.pointwise("SUB", builder.pointwise("MUL", by_channel, by_value), builder.pointwise("MUL", y, by_image))
    is_low = builder.tensor("is low", y.dims, "BOOLEAN", virtual=True)
    builder.node("pointwise", {"in_0": y, "in_1": by_column}, {"out_0": is_low}, operation="CMP_LT")
    keeps = builder.pointwise("LOGICAL_OR", is_low, builder.tensor("mask", y.dims, "BOOLEAN", layout=y.stride_order))
    return builder.pointwise("BINARY_SELECT", builder.tensor("whole", y.dims, "FLOAT"), y, keeps)


def long_tail(builder, y):
    """It is so long that its phases are called, and not inlined."""
    y = residual_block(builder, y)
    for _ in range(3):
        y = builder.pointwise("SOFTPLUS_FWD", y)
    return y


TAILS = {
    "residual block": with_tail(residual_block, "HALF"),
    "SiLU": with_tail(silu, "FLOAT", "contiguous", (2, 4, 12), (4, 1, 1)),
    "hard-swish": with_tail(hard_swish, "BFLOAT16", LAST, (1, 8, 2, 3, 2), (8, 1, 1, 1, 1)),
    "odd sides": with_tail(odd_sides, "HALF"),
    "odd sides, channels first": with_tail(odd_sides, "FLOAT", "contiguous"),
    "long": with_tail(long_tail, "HALF"),
}

ATTRIBUTES = {"RELU": {"relu_lower_clip": -1, "relu_upper_clip": 3}, "SWISH": {"swish_beta": 1.7}}
ATTRIBUTES |= {"ELU": {"elu_alpha": 0.3}, "SOFTPLUS": {"softplus_beta": -2}}
MODES = [(mode, {}) for mode in STEP_EDGES if mode.isupper()]
MODES += [(mode, ATTRIBUTES[mode[:-4]]) for mode, _ in MODES if mode[:-4] in ATTRIBUTES]
MODES += [(mode, ATTRIBUTES["RELU"] | {"relu_lower_clip_slope": 0.1}) for mode in ("RELU_FWD", "RELU_BWD")]
MODES += [("RELU_FWD", {"relu_upper_clip": math.nan})]
FORWARD, BACKWARD = ([each for each in MODES if each[0].endswith("_BWD") == wanted] for wanted in (False, True))
GROUPS = [modes[start : start + 8] for modes in (FORWARD, BACKWARD) for start in range(0, len(modes), 8)]


@pytest.mark.parametrize("name", TAILS)
def test_each_family_takes_a_tail(device, name):
    for candidate in one_of_each_family(LIBRARY, TAILS[name], device.name).values():
        assert_right(candidate, device)


@pytest.mark.parametrize("modes", GROUPS, ids=lambda modes: modes[0][0])
def test_each_mode_is_within_its_bound(device, modes):
    """Each channel selects one mode of exact side inputs, so that no other step's error excuses its own."""
    random, is_backward = np.random.default_rng(0), modes[0][0].endswith("_BWD")
    edges = [0, -0.0, 1, -1, 3, 1e-30, 80, -80, -1e4] + ([] if is_backward else [math.nan, math.inf, -math.inf])
    a, b = (
        np.append(each, random.normal(size=2000) * random.choice([0.01, 1, 4], 2000))
        for each in np.meshgrid(edges, edges)
    )
    inputs = {"x": np.ones((1, 1, a.size)), "w": np.ones((len(modes), 1, 1)), "b": b, "c": np.arange(a.size) % 2}

    def tail(builder, y):
        others = [builder.tensor(name, a.shape) for name in "bc"]
        for channel, (mode, attributes) in enumerate(modes):
            # These formulas give NaN at an infinity, where their limits are 0.
            inputs[f"a{channel}"] = (
                np.nan_to_num(a, nan=math.nan, neginf=-1, posinf=1) if mode[:5] in ("GELU_", "SWISH") else a
            )
            inputs[f"is {channel}"] = np.eye(len(modes))[:, [channel]]
            operands = [builder.tensor(f"a{channel}", a.shape), *others][: len(STEP_EDGES[mode])]
            result = builder.pointwise(mode, *operands, **attributes)
            y = builder.pointwise("BINARY_SELECT", result, y, builder.tensor(f"is {channel}", (len(modes), 1)))
        return y

    graph = with_tail(tail, "FLOAT", "contiguous", inputs["x"].shape, inputs["w"].shape)
    candidate = LIBRARY.select(graph, device.name, {"family": "direct"}).best
    assert_right(candidate, device, inputs={each.uid: inputs[each.name].astype(np.float32) for each in graph.inputs})


def test_the_nodes_of_a_tail_may_come_in_any_order(device):
    graph = replace(TAILS["odd sides"], nodes=TAILS["odd sides"].nodes[::-1])
    assert_right(LIBRARY.select(graph, device.name).best, device)
