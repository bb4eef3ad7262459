"""The bounds of norms, block scales and fused graphs pass each sound way to compute them, and fail subtle faults."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest

from ingestor.reference import Uncovered, expected
from tests.ingestor.reference.checking import fails_on, one_node, passes
from umd import GraphBuilder


def looped_mean(x):
    return np.cumsum(x, 1, np.float32)[:, -1:] / x.shape[1]


def two_passes(x):
    return looped_mean(x), looped_mean((x - looped_mean(x)) ** 2)


def one_pass(x):
    return looped_mean(x), looped_mean(x * x) - looped_mean(x) ** 2


def welford(x):
    mean = squares = np.zeros_like(x[:, :1])
    for count, column in enumerate(x.T[..., None], 1):
        step = column - mean
        mean = mean + step / count
        squares = squares + step * (column - mean)
    return mean, squares / x.shape[1]


def unbiased(x):
    return x.mean(1, keepdims=True), x.var(1, keepdims=True, ddof=1)


def layernorm(x, scale, bias, epsilon=1e-5, statistics=two_passes, root=lambda v, e: np.sqrt(v + e)):
    mean, variance = statistics(x)
    inverse = 1 / root(variance, epsilon)
    return (x - mean) * inverse * scale + bias, mean, inverse


def layernorm_graph(columns, dtype="FLOAT", epsilon=(1,)):
    edges = {"x y": (6, columns), "scale bias": (columns,), "mean inv_variance": ("FLOAT", 6, 1), "epsilon": epsilon}
    return one_node("layernorm", edges, dtype)


@pytest.mark.parametrize("dtype", ["FLOAT", "HALF", "BFLOAT16"])
@pytest.mark.parametrize(("statistics", "widths"), [(two_passes, (1, 2, 33, 4096, 12000)), (welford, (1, 2, 33, 1500))])
def test_a_plain_loop_is_a_sound_norm(dtype, statistics, widths):
    for columns in widths:
        assert fails_on(layernorm_graph(columns, dtype, 1e-5), partial(layernorm, statistics=statistics)) == []


def test_the_bound_of_a_very_long_sum_is_loose_only_where_its_terms_are_alike():
    graph = one_node("reduction", {"in": (1, 300_000), "out": (1, 1)}, mode="NORM1")
    assert fails_on(graph, lambda **edges: np.cumsum(abs(edges["in"]), 1, np.float32)[:, -1]) == []
    assert not passes(graph, lambda **edges: abs(edges["in"])[:, 256:].sum(1))


@pytest.mark.parametrize(
    ("graph", "fault", "data"),
    [
        (layernorm_graph(1024), {"statistics": unbiased}, "ordinary"),
        (layernorm_graph(1024), {"statistics": lambda x: two_passes(x[:, :-1])}, "ordinary"),
        (layernorm_graph(256), {"statistics": one_pass}, "cancelling"),
        (layernorm_graph(256, "BFLOAT16"), {"root": lambda v, e: np.sqrt(v) + e}, "ordinary"),
        (layernorm_graph(256, "BFLOAT16", 1e-5), {"root": lambda v, e: np.sqrt(v) + e}, "wide"),
    ],
)
def test_a_subtly_wrong_norm_fails(graph, fault, data):
    assert passes(graph, layernorm, data)
    assert not passes(graph, partial(layernorm, **fault), data)


def test_only_the_running_variance_is_unbiased():
    def batchnorm(x, scale, bias, epsilon, momentum, prev_running_mean, prev_running_variance, ddof=1):
        y = (x - x.mean(0)) / np.sqrt(x.var(0) + epsilon) * scale + bias
        pairs = (prev_running_mean, x.mean(0)), (prev_running_variance, x.var(0, ddof=ddof))
        return y, *(old + momentum * (new - old) for old, new in pairs)

    channels = "scale bias prev_running_mean prev_running_variance next_running_mean next_running_variance"
    graph = one_node("batchnorm", {"x y": (500, 3), channels: (1, 3), "epsilon momentum": (1,)})
    assert fails_on(graph, batchnorm) == []
    assert not passes(graph, partial(batchnorm, ddof=0))


@pytest.mark.parametrize(
    ("scale_type", "right", "wrong"),
    [
        ("FP8_E8M0", lambda least: 2 ** np.ceil(np.log2(least)), lambda least: 2 ** np.rint(np.log2(least))),
        ("FLOAT", lambda least: least, lambda least: least * 448 / 447),
    ],
)
def test_a_scale_is_the_least_that_holds_its_block(scale_type, right, wrong):
    def quantize(x, choose, stored=1):
        scale = choose(abs(x).reshape(3, 32, 5).max(1) / 448)
        return (x / scale.repeat(32, 0)).clip(-448, 448), scale * stored

    edges = {"x": (96, 5), "y": ("FP8_E4M3", 96, 5), "scale": (scale_type, 3, 5)}
    graph = one_node("block_scale_quantize", edges, block_size=32, axis=0)
    assert passes(graph, partial(quantize, choose=right))
    assert not passes(graph, partial(quantize, choose=wrong))
    assert not passes(graph, partial(quantize, choose=right, stored=0.5))
    assert not passes(graph, partial(quantize, choose=lambda least: right(least)[::-1]))


@pytest.mark.parametrize(("is_negative", "factor"), [(False, lambda scale: scale), (True, lambda scale: 2**-scale)])
def test_each_block_is_dequantized_with_its_own_scale(is_negative, factor):
    def dequantize(x, scale, start=0):
        return x * factor(scale).repeat(2, 1).repeat(16, 2)[:, :5, start : start + 40]

    edges = {"x": ("FP8_E4M3", 2, 5, 40), "scale": (2, 3, 3), "y": (2, 5, 40)}
    graph = one_node("block_scale_dequantize", edges, block_size=(2, 16), is_negative_scale=is_negative)
    assert fails_on(graph, dequantize) == []
    assert not passes(graph, partial(dequantize, start=1))


def test_a_packed_type_has_values_though_no_array_is_laid_out_as_it_is():
    edges = {"x": (4,), "y": ("FP4_E2M1", 4), "scale": ("FP8_E8M0", 2)}
    results = expected(one_node("block_scale_quantize", edges, block_size=2), {0: [12, -1, 13, 2]})
    assert [result.values.tolist() for result in results.values()] == [[6, -0.5, 3.25, 0.5], [2, 4]]


def cast(dtype):
    return lambda x: x.astype(dtype).astype(np.float32)


@pytest.mark.parametrize(
    ("dtype", "sound", "wrong"),
    [
        ("FLOAT", [cast("float32")], cast("float16")),
        ("HALF", [cast("float32"), cast("float16")], cast(ml_dtypes.bfloat16)),
        ("BFLOAT16", [cast("float32"), cast(ml_dtypes.bfloat16)], cast(ml_dtypes.float8_e4m3fn)),
        ("FP8_E4M3", [cast(ml_dtypes.float8_e4m3fn)], cast("float32")),
        ("FP4_E2M1", [cast(ml_dtypes.float4_e2m1fn)], cast("float32")),
        ("INT8", [np.trunc, np.rint], np.floor),
        ("BOOLEAN", [cast(bool)], cast("float32")),
    ],
)
def test_a_later_node_reads_a_result_as_its_type_holds_it(dtype, sound, wrong):
    builder = GraphBuilder(intermediate=dtype)
    a, b = builder.tensor("a", (500,)), builder.tensor("b", (500,))
    builder.output(builder.pointwise("SUB", builder.add(a, b), a))
    verdicts = [passes(builder.build(), lambda a, b, hold=hold: hold(a + b) - a) for hold in (*sound, wrong)]
    assert verdicts == [True] * len(sound) + [False]


def test_a_mask_from_indices_has_no_slack():
    builder = GraphBuilder(intermediate="INT32")
    x = builder.tensor("x", (5, 5))
    row, column = (builder.pointwise("GEN_INDEX", x, axis_tensor_uid=axis) for axis in (0, 1))
    mask = builder.pointwise("CMP_GE", builder.add(row, builder.constant("one", 1)), column)
    builder.output(builder.pointwise("BINARY_SELECT", x, builder.constant("zero", 0), mask))
    assert [passes(builder.build(), lambda x, k=k: np.tril(x, k)) for k in (0, 1, 2)] == [False, True, False]


def test_quantizing_and_dequantizing_again_must_round():
    builder = GraphBuilder()
    x, result = builder.tensor("x", (8, 32)), builder.tensor("result", (8, 32))
    y, scale = (
        builder.tensor("y", x.dims, "FP4_E2M1", virtual=True),
        builder.tensor("s", (8, 1), "FP8_E8M0", virtual=True),
    )
    builder.node("block_scale_quantize", {"x": x}, {"y": y, "scale": scale}, block_size=32)
    builder.node("block_scale_dequantize", {"x": y, "scale": scale}, {"y": result}, block_size=[32])

    def round_trip(x):
        scale = 2 ** np.ceil(np.log2(abs(x).max(1, keepdims=True) / 6))
        return cast(ml_dtypes.float4_e2m1fn)(x / scale) * scale

    assert passes(builder.build(), round_trip)
    assert not passes(builder.build(), lambda x: x)


def test_maxima_that_rounding_makes_equal_may_have_either_index():
    builder = GraphBuilder(intermediate="BFLOAT16")
    x = builder.pointwise("TANH_FWD", builder.tensor("x", (1, 200, 16)))
    outputs = {"y": builder.tensor("y", (1, 200, 1)), "index": builder.tensor("index", (1, 200, 1), "INT32")}
    window = {"window": [16], "stride": [1], "pre_padding": [0], "post_padding": [0]}
    builder.node("resample_fwd", {"x": x}, outputs, resample_mode="MAXPOOL", **window)

    def pool(x, dtype, shift=0):
        held = cast(dtype)(np.tanh(x))
        return held.max(2), held.argmax(2) + shift

    kernels = [partial(pool, dtype=ml_dtypes.bfloat16), partial(pool, dtype="f4"), partial(pool, dtype="f4", shift=1)]
    assert [passes(builder.build(), kernel) for kernel in kernels] == [True, True, False]


def after_a_difference(mode, difference, **attributes):
    """The mode's result on a - b, whose error of about 1 comes from the size of both."""
    builder = GraphBuilder()
    a, b = (builder.pointwise("NEG", builder.tensor(name, (1,))) for name in "ab")
    y = builder.output(builder.pointwise(mode, builder.pointwise("SUB", b, a), **attributes), "y")
    graph = builder.build()
    return expected(graph, {graph.inputs[0].uid: [5e5 + difference], graph.inputs[1].uid: [5e5]})[y.uid]


@pytest.mark.parametrize(("mode", "pole"), [("SQRT", 0), ("LOG", 0), ("RECIPROCAL", 0), ("TAN", 1.5)])
def test_a_result_that_an_error_could_make_infinite_or_nan_is_left_open(mode, pole):
    assert np.isfinite(after_a_difference(mode, 2 * np.pi).error).all()
    with pytest.raises(Uncovered, match="decides whether"):
        after_a_difference(mode, pole + 0.25)


def test_a_bound_allows_for_a_step_between_the_ends_of_its_operand_s_range():
    values, bound = after_a_difference("RELU_FWD", 0.25, relu_upper_clip=-2, relu_lower_clip_slope=1)
    assert values == -2 and bound >= 2
    assert after_a_difference("LOGICAL_NOT", 0.25).error >= 1


def test_the_bound_of_a_square_allows_for_the_square_of_its_operand_s_error():
    builder = GraphBuilder()
    difference = builder.pointwise("SUB", *(builder.pointwise("NEG", builder.tensor(name, (1,))) for name in "ab"))
    y = builder.output(builder.pointwise("MUL", difference, difference), "y")
    graph = builder.build()
    assert expected(graph, {each.uid: [5e5] for each in graph.inputs})[y.uid].error > 0.5


@pytest.mark.parametrize(("mode", "dip"), [("SWISH_FWD", 0.278), ("GELU_FWD", 0.169), ("GELU_APPROX_TANH_FWD", 0.17)])
def test_a_bound_allows_for_a_dip_between_the_ends_of_its_operand_s_range(mode, dip):
    builder = GraphBuilder()
    difference = builder.pointwise("SUB", *(builder.pointwise("NEG", builder.tensor(name, (1,))) for name in "ab"))
    y = builder.output(builder.pointwise(mode, difference), "y")
    graph = builder.build()
    # The operand is -6, give or take 6, and the mode is nearly zero at both ends.
    values, bound = expected(graph, {graph.inputs[0].uid: [3.1e6 + 6], graph.inputs[1].uid: [3.1e6]})[y.uid]
    assert dip < bound - values < 0.3
