"""The matchers in examples/matchers, each against graphs that its C++ original takes and turns away."""

from functools import cache
from pathlib import Path

import pytest

from umd import GraphBuilder, Matcher
from umd.graph import OPS

EXAMPLES = Path(__file__).parents[3] / "examples" / "matchers"
X, CHANNELS, ROWS, ROW = (2, 8, 5, 6), (1, 8, 1, 1), (2, 8, 5, 1), (1, 1, 1, 6)
POOL = {"pre_padding": (0, 1), "post_padding": (0, 1), "window": (3, 2), "stride": (2, 2)}
POOLED = (2, 8, 2, 4)


def tensor(dims, dtype=None, **options):
    return {"dims": dims, "dtype": dtype, **options}


# fmt: off
# For each matcher, its op and the edges and attributes of a graph that it accepts.
PLAIN = {
    "rms_norm": ("rms_norm", {"x": X, "y": X, "scale": ROW, "epsilon": (1,)}),
    "layer_norm": ("layernorm", {"x": X, "y": X, "scale": ROW, "bias": ROW, "epsilon": (1,)}),
    "batch_norm": ("batchnorm_inference",
                   {"x": X, "y": X, **dict.fromkeys(("scale", "bias", "mean", "inv_variance"), CHANNELS)}),
    "pooling": ("resample_fwd", {"x": X, "y": POOLED, "resample_mode": "MAXPOOL", "padding_mode": "ZERO_PAD", **POOL}),
    "matmul": ("matmul", {"a": (4, 3), "b": (3, 5), "c": (4, 5)}),
}
NHWC = {"x": tensor(X, layout="nhwc"), "y": tensor(X, layout="nhwc")}
BIAS = ("ADD", {"bias": tensor((1, 5))})
# The changes to that graph, and a part of the reason if it is then declined. `then` lists pointwise nodes that follow.
CASES = {
    "rms_norm": [
        ({}, None),
        (NHWC | {"bias": ROW, "inv_rms": tensor(ROWS, layout="nhwc")}, None),
        ({"scale": (1, 8, 5, 6), "inv_rms": (2, 1, 1, 1)}, None),
        ({"then": [("RELU_FWD", {"relu_lower_clip": 1, "relu_upper_clip": 6})]}, None),
        ({"scale": CHANNELS}, "the scale must be the last axes"),
        ({"scale": X}, "the scale must be the last axes"),
        ({"x": NHWC["x"]}, "share no dense layout"),
        ({"x": (2, 8, 6), "y": (2, 8, 6), "scale": (1, 1, 6)}, "share no dense layout"),
        ({"x": tensor(X, "DOUBLE")}, '$x.dtype = "DOUBLE"'),
        ({"bias": tensor(ROW, "HALF")}, "$bias.dtype == $scale.dtype"),
        ({"inv_rms": X}, "$inv_rms.dims =="),
        ({"then": [("RELU_FWD", {"relu_lower_clip_slope": 0.1})]}, "not_present($act.relu_lower_clip_slope)"),
        ({"then": [("RELU_FWD", {"relu_lower_clip": 1})]}, "$let.lower == 0"),
        ({"then": [("EXP", {})]}, '$act.operation = "EXP"'),
    ],
    "layer_norm": [
        ({}, None),
        (NHWC | {"mean": tensor(ROWS, layout="nhwc"), "inv_variance": tensor(ROWS, layout="nhwc")}, None),
        ({"scale": (5, 6), "bias": (5, 6), "mean": (2, 8, 1, 1)}, None),
        ({"mean": (2, 8, 1, 1)}, "no axis parts"),
        ({"mean": ROWS, "inv_variance": X}, "no axis parts"),
        ({"scale": CHANNELS, "bias": CHANNELS}, "no axis parts"),
        ({"bias": (6,)}, "$bias.dims == $scale.dims"),
        ({"y": tensor(X, "HALF")}, "$x.dtype == $y.dtype"),
        ({"mean": tensor(ROWS, "HALF")}, '$mean.dtype = "HALF"'),
        ({"epsilon": tensor((1,), "DOUBLE")}, "$epsilon.dtype"),
        ({"y": tensor(X, strides=(480, 60, 12, 2))}, "share no dense layout"),
    ],
    "batch_norm": [
        ({}, None),
        ({"x": tensor(X, "HALF"), "scale": (8, 1, 1), "bias": (8, 1, 1)}, None),
        (NHWC | {"scale": (8,), "bias": (8,)}, None),
        ({"x": (2, 8, 5), "y": (2, 8, 5), **dict.fromkeys(("scale", "bias", "mean", "inv_variance"), (1, 8, 1))}, None),
        ({"scale": (8,), "bias": (8,)}, "one value for each channel"),
        ({"scale": ROW, "bias": ROW}, "one value for each channel"),
        ({"mean": (8, 1, 1)}, "$mean.dims =="),
        ({"y": tensor(X, "HALF")}, '$y.dtype = "HALF"'),
        ({"bias": tensor(CHANNELS, "HALF")}, '$bias.dtype = "HALF"'),
        ({"x": tensor(X, layout="bshd")}, "$let.channels_last"),
        ({"x": NHWC["x"]}, "has_layout($y, $x.stride_order)"),
        ({"then": [("EXP", {})]}, "$graph.node_count"),
    ],
    "pooling": [
        ({}, None),
        ({"index": tensor(POOLED, "INT32"), "generate_index": True}, None),
        ({"generate_index": True}, "present($index)"),
        ({"index": tensor(POOLED, "INT32"), "resample_mode": "AVGPOOL_EXCLUDE_PADDING"}, '== "MAXPOOL" is false'),
        ({"index": POOLED}, '$index.dtype = "FLOAT"'),
        ({"padding_mode": "PADDING_NOT_SET"}, "$pool.padding_mode"),
        ({"window": (3, 2, 1)}, "$let.per_axis($pool.window, 1)"),
        ({"post_padding": (0, -1)}, "$let.per_axis($pool.post_padding, 0)"),
        ({"window": (6, 2)}, "larger than the padded input"),
        ({"y": (2, 8, 2, 3)}, "$let.pooled = [2, 4]"),
        ({"y": (2, 4, 2, 4)}, "$y.dims[0:2]"),
    ],
    "matmul": [
        ({}, None),
        ({"then": [BIAS]}, None),
        ({"then": [("SWISH_FWD", {})]}, None),
        ({"a": tensor((4, 3), "BFLOAT16"), "then": [BIAS, ("GELU_APPROX_TANH_FWD", {})]}, None),
        ({"b": tensor((3, 5), "INT8")}, '$b.dtype = "INT8"'),
        ({"compute": "HALF"}, '$matmul.compute_data_type = "HALF"'),
        ({"then": [("ADD", {"bias": tensor((1, 5), "INT32")})]}, ""),
        ({"then": [("GELU_FWD", {})]}, ""),
        ({"then": [("RELU_FWD", {}), BIAS]}, ""),
        ({"then": [BIAS, ("RELU_FWD", {}), ("RELU_FWD", {})]}, "the graph has other nodes"),
    ],
}
# fmt: on


def graph_of(op, then=(), **members):
    builder, spec = GraphBuilder(), OPS[op]

    def take(edges):
        given = {edge: members.pop(edge) for edge in edges if edge in members}
        return {edge: builder.tensor(edge, **(t if type(t) is dict else tensor(t))) for edge, t in given.items()}

    inputs, outputs = take(spec.inputs), take(spec.outputs)
    builder.node(op, inputs, outputs, **members)
    result = next(iter(outputs.values()))
    for operation, options in then:
        if operation == "ADD":
            result = builder.add(builder.tensor("bias", **options["bias"]), result)
        else:
            result = builder.pointwise(operation, result, **options)
    builder.output(result)
    return builder.build()


@cache
def example(name):
    return Matcher.load(EXAMPLES / f"{name}.umd.json")


@pytest.mark.parametrize(("name", "changes", "reason"), [(name, *case) for name in CASES for case in CASES[name]])
def test_an_example_gives_its_verdict(name, changes, reason):
    op, members = PLAIN[name]
    match = example(name).match(graph_of(op, **members | changes))
    assert bool(match) == (reason is None), match.reason
    assert match or reason in match.reason


def test_every_example_has_cases_and_no_warning():
    assert {path.name.removesuffix(".umd.json") for path in EXAMPLES.iterdir()} == CASES.keys()
    assert [fault for name in CASES for fault in example(name).diagnostics] == []
