import math

import numpy as np
import pytest

from ingestor.reference import Estimate, Malformed, Uncovered, convolution, evaluation, expected, reference
from ingestor.runtime.arrays import numpy_dtype
from ingestor.trial import TrialProblem
from ingestor.trial.problem import logical
from umd.files.errors import UkdError
from umd.graph import GraphBuilder

NAN, INF = math.nan, math.inf


def evaluate(make, *arrays, dtype="FLOAT"):
    """The estimate for the tensor that `make(builder, *tensors)` gives."""
    builder = GraphBuilder(dtype=dtype)
    tensors = [builder.tensor(f"in{index}", np.shape(array)) for index, array in enumerate(arrays)]
    output = builder.output(make(builder, *tensors))
    return expected(builder.build(), dict(enumerate(arrays)))[output.uid]


def passes(found, estimate):
    found = np.asarray(found, np.float64)
    with np.errstate(invalid="ignore"):
        close = np.abs(found - estimate.values) <= estimate.error
    return (close | (found == estimate.values) | (np.isnan(found) & np.isnan(estimate.values))).all()


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((2, 3, 11), (4, 3, 3), {"padding": (2,), "post_padding": (0,), "stride": 2}),
        ((2, 6, 9, 8), (4, 3, 3, 2), {"padding": (1, 0), "post_padding": (2, 3), "dilation": (2, 1)}),
        ((3, 5, 20, 19), (10, 1, 3, 3), {"padding": (1, 1), "stride": (3, 2), "mode": "CONVOLUTION"}),
        ((1, 4, 5, 6, 7), (6, 2, 2, 3, 1), {"padding": (1, 0, 2), "stride": (1, 2, 3), "mode": "CONVOLUTION"}),
    ],
)
@pytest.mark.parametrize("positions", [1, 7, 10**6])
def test_convolution_equals_pytorchs(torch, monkeypatch, x, w, options, positions):
    monkeypatch.setattr(convolution, "_PATCH_ELEMENTS", 0)
    monkeypatch.setattr(convolution, "_LEAST_POSITIONS", positions)
    x, w = normal(*x), normal(*w)
    estimate = evaluate(lambda b, x, w: b.conv(x, w, **options), x, w)

    sides = zip(options["padding"], options.get("post_padding", options["padding"]), strict=True)
    padded = torch.from_numpy(np.pad(x, [(0, 0), (0, 0), *sides]))
    filters = torch.from_numpy(w).flip(list(range(2, w.ndim)) if "mode" in options else [])
    convolve = getattr(torch.nn.functional, f"conv{x.ndim - 2}d")
    rest = (None, options.get("stride", 1), 0, options.get("dilation", 1), x.shape[1] // w.shape[1])
    np.testing.assert_allclose(estimate.values, convolve(padded.double(), filters.double(), *rest), atol=1e-12)
    assert passes(convolve(padded, filters, *rest), estimate)


SAME_NAME = "ADD SUB MUL DIV LOGICAL_AND LOGICAL_OR LOGICAL_NOT NEG ABS CEIL FLOOR RECIPROCAL SQRT RSQRT"
SAME_NAME += " EXP LOG SIN TAN ERF TANH_FWD SIGMOID_FWD"
POINTWISE = {
    **{
        mode: lambda torch, *x, mode=mode: getattr(torch, mode.removesuffix("_FWD").lower())(*x)
        for mode in SAME_NAME.split()
    },
    "ADD_SQUARE": lambda torch, a, b: a + b * b,
    "MIN_OP": lambda torch, a, b: torch.minimum(a, b),
    "MAX_OP": lambda torch, a, b: torch.maximum(a, b),
    "CMP_EQ": lambda torch, a, b: a == b,
    "CMP_NEQ": lambda torch, a, b: a != b,
    "CMP_GE": lambda torch, a, b: a >= b,
    "CMP_GT": lambda torch, a, b: a > b,
    "CMP_LE": lambda torch, a, b: a <= b,
    "CMP_LT": lambda torch, a, b: a < b,
    "IDENTITY": lambda torch, x: x,
    "GELU_FWD": lambda torch, x: torch.nn.functional.gelu(x),
    "GELU_APPROX_TANH_FWD": lambda torch, x: torch.nn.functional.gelu(x, approximate="tanh"),
    "ELU_FWD": lambda torch, x: torch.nn.functional.elu(x, 0.5),
    "SWISH_FWD": lambda torch, x: torch.nn.functional.silu(x),
    "SOFTPLUS_FWD": lambda torch, x: torch.nn.functional.softplus(x, 2, threshold=80),
    "RELU_FWD": lambda torch, x: torch.nn.functional.leaky_relu(x, 0.25).clamp(max=3),
}
ATTRIBUTES = {"elu_alpha": 0.5, "softplus_beta": 2, "relu_lower_clip_slope": 0.25, "relu_upper_clip": 3}


@pytest.mark.parametrize("mode", POINTWISE)
def test_pointwise_equals_pytorchs(torch, mode):
    binary = mode.startswith(("ADD", "SUB", "MUL", "DIV", "M", "CMP", "LOGICAL_A", "LOGICAL_O"))
    a = np.append(3 * normal(97), np.float32([0, 1, NAN]))
    arrays = [a[:, None], a] if binary else [a]
    estimate = evaluate(lambda b, *x: b.pointwise(mode, *x, **ATTRIBUTES), *arrays)
    single = [torch.from_numpy(array) for array in arrays]
    double = POINTWISE[mode](torch, *(tensor.double() for tensor in single))
    np.testing.assert_allclose(estimate.values, double.double(), rtol=1e-9, atol=1e-12)
    assert passes(POINTWISE[mode](torch, *single), estimate)
    assert not passes(estimate.values * 1.0001, estimate)


def test_matmul_of_computed_operands_equals_pytorchs(torch):
    a, b = normal(2, 1, 5, 300), normal(3, 300, 4)
    estimate = evaluate(lambda g, a, b: g.matmul(g.pointwise("EXP", a), g.pointwise("SIN", b)), a, b)
    a, b = torch.from_numpy(a), torch.from_numpy(b)
    np.testing.assert_allclose(estimate.values, a.double().exp() @ b.double().sin(), rtol=1e-10)
    assert passes(a.exp() @ b.sin(), estimate)
    assert not passes(a[..., 1:].exp() @ b[:, 1:].sin(), estimate)


@pytest.mark.parametrize("dtype", ["FLOAT", "HALF", "BFLOAT16"])
def test_the_bound_passes_a_plain_loop_and_fails_one_dropped_weight(dtype):
    builder = GraphBuilder(dtype=dtype)
    x, w = builder.tensor("x", (1, 512, 6, 6)), builder.tensor("w", (4, 512, 3, 3))
    y = builder.output(builder.relu(builder.conv(x, w)))
    graph = builder.build()
    inputs = {uid: logical(graph.tensors[uid], flat) for uid, flat in TrialProblem.prepare(graph).inputs.items()}
    estimate = expected(graph, inputs)[y.uid]

    windows = np.lib.stride_tricks.sliding_window_view(inputs[0].astype(np.float32), (3, 3), (2, 3))
    terms = np.einsum("nchwrs,kcrs->nkhwcrs", windows, inputs[1].astype(np.float32)).reshape(*y.dims, -1)
    for dropped in (0, 1):
        sums = np.cumsum(terms[..., dropped:], -1, np.float32)[..., -1]
        assert passes(np.maximum(sums, 0).astype(numpy_dtype(dtype)), estimate) == (not dropped)


@pytest.mark.parametrize(
    ("options", "result"),
    [
        ({}, [NAN, 0, 2, INF, 0]),
        ({"slope": 0.5}, [NAN, -0.5, 2, INF, -INF]),
        ({"lower_clip": 1, "upper_clip": 1.5, "slope": 0.5}, [NAN, 0, 1.5, 1.5, -INF]),
        ({"lower_clip": 1, "upper_clip": -3}, [NAN, 1, -3, -3, 1]),
        ({"lower_clip": -INF}, [NAN, -1, 2, INF, -INF]),
    ],
)
def test_relu_of_special_values(options, result):
    estimate = evaluate(lambda b, x: b.relu(x, **options), [NAN, -1, 2, INF, -INF])
    np.testing.assert_array_equal(estimate.values, result)
    assert (estimate.error < 1e-6).all()


def test_an_infinite_sum_does_not_excuse_what_follows_it():
    estimate = evaluate(lambda b, x, w: b.relu(b.conv(x, w)), [[[-INF, 1]]], [[[1]]])
    assert estimate.values.tolist() == [[[0, 1]]]
    assert (estimate.error < 1e-5).all()


@pytest.mark.parametrize(("pre", "post", "result"), [(0, 1, [3, 5, 3]), (1, 0, [1, 3, 5])])
def test_each_side_has_its_own_padding(pre, post, result):
    estimate = evaluate(lambda b, x, w: b.conv(x, w, padding=pre, post_padding=post), [[[1, 2, 3]]], [[[1, 1]]])
    assert estimate.values.tolist() == [[result]]


def test_empty_tensors():
    no_batch = evaluate(lambda b, x, w: b.conv(x, w), np.ones((0, 3, 3, 3)), np.ones((3, 3, 3, 3)))
    assert no_batch.values.shape == (0, 3, 1, 1)
    only_padding = evaluate(lambda b, x, w: b.conv(x, w, padding=1), np.ones((2, 4, 0, 5)), np.ones((4, 4, 2, 2)))
    np.testing.assert_array_equal(only_padding.values, np.zeros((2, 4, 1, 6)), strict=True)


def test_constants_and_pass_by_value_tensors():
    builder = GraphBuilder()
    scale = builder.tensor("scale", (1,), is_runtime_pass_by_value=True)
    x = builder.tensor("x", (2,))
    y = builder.output(builder.add(builder.pointwise("MUL", x, scale), builder.constant("one", 1)))
    assert expected(builder.build(), {scale.uid: 3, x.uid: [1, 2]})[y.uid].values.tolist() == [4, 7]


def conv_node(builder, x, w, y=(1, 1, 2), **changes):
    attributes = {"pre_padding": [0], "post_padding": [0], "stride": [1], "dilation": [1]}
    attributes |= {"conv_mode": "CROSS_CORRELATION", **changes}
    y = builder.tensor("y", y)
    builder.node("convolution_fwd", {"x": x, "w": w}, {"y": y}, **attributes)
    return y


@pytest.mark.parametrize(
    ("x", "w", "changes", "message"),
    [
        ((1, 1, 3), (1, 1, 2), {"y": (1, 1, 3)}, r'gives dims \[1, 1, 2\], but "y" has dims \[1, 1, 3\]'),
        ((1, 1, 3), (1, 1, 2, 1), {}, "one rank"),
        ((1, 3, 3), (1, 2, 2), {}, "whole groups"),
        ((1, 2, 3), (1, 1, 2), {}, "whole groups"),
        ((1, 1, 3), (1, 1, 9), {}, "larger than the padded input"),
        ((1, 1, 3), (1, 1, 2), {"stride": [0]}, "stride needs 1 values of 1 or more"),
        ((1, 1, 3), (1, 1, 2), {"pre_padding": [0, 0]}, "pre_padding needs 1 values"),
        ((1, 1, 3), (1, 1, 2), {"conv_mode": "UNSET"}, "conv_mode is not set"),
    ],
)
def test_a_convolution_with_no_right_result(x, w, changes, message):
    with pytest.raises(Malformed, match=message):
        evaluate(lambda b, x, w: conv_node(b, x, w, **changes), np.ones(x), np.ones(w))


def test_a_pointwise_node_with_no_right_result():
    def unchecked_add(builder, a, b):
        y = builder.tensor("y", a.dims)
        builder.node("pointwise", {"in_0": a, "in_1": b}, {"out_0": y}, operation="ADD")
        return y

    with pytest.raises(Malformed, match=r"cannot broadcast dims \[2\] and \[3\]"):
        evaluate(unchecked_add, np.ones(2), np.ones(3))
    with pytest.raises(Malformed, match="takes in_0 and in_1, found in_0"):
        evaluate(lambda b, x: b.pointwise("ADD", x), np.ones(2))


def test_a_reference_that_gives_no_output_is_broken():
    reference("pointwise", "RELU_FWD")(lambda node, **operands: {})
    with pytest.raises(evaluation.BrokenReference, match="gives none of the outputs out_0"):
        evaluate(GraphBuilder.relu, [1.0])


def test_an_author_registers_a_reference():

    def sum_rows(builder, x):
        y = builder.tensor("y", (2, 1))
        builder.node("custom_op", {"inputs": [x]}, {"outputs": [y]})
        return y

    with pytest.raises(Uncovered, match="does not cover custom_op"):
        evaluate(sum_rows, [[1, 2], [3, 4]])

    @reference("custom_op")
    def plain(node, **edges):
        return {"outputs[0]": edges["inputs[0]"].values.sum(1, keepdims=True)}

    estimate = evaluate(sum_rows, [[1, 2], [3, 4]])
    assert passes([[3.00001], [7]], estimate)
    assert not passes([[3.001], [7]], estimate)

    reference("pointwise", "gen_index")(lambda node, in_0: {"out_0": Estimate(np.arange(2), 0.5)})
    assert passes([0.4, 1], evaluate(lambda b, x: b.pointwise("GEN_INDEX", x), [9, 9]))
    with pytest.raises(UkdError, match='did you mean "matmul"'):
        reference("matmull")


def test_references_of_installed_packages_are_found(monkeypatch, tmp_path):
    (tmp_path / "counting.py").write_text(
        "from ingestor.reference import reference\n"
        "reference('pointwise', 'GEN_INDEX')(lambda node, in_0: {'out_0': range(len(in_0.values))})"
    )
    (tmp_path / "counting-1.dist-info").mkdir()
    (tmp_path / "counting-1.dist-info" / "entry_points.txt").write_text("[ukd.references]\ncounting = counting")
    monkeypatch.syspath_prepend(tmp_path)
    evaluation._import_installed_references.cache_clear()
    assert evaluate(lambda b, x: b.pointwise("GEN_INDEX", x), [9, 9]).values.tolist() == [0, 1]
