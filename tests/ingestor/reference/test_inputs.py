"""On hard data the bounds pass sound float32 arithmetic, and fail the shortcuts that each kind is there for."""

import numpy as np
import pytest

from ingestor.reference import Estimate, reference
from ingestor.reference.inputs import HARD_DATA, hard_data_for
from ingestor.runtime.arrays import numpy_dtype
from ingestor.trial import TrialProblem
from ingestor.trial.problem import logical
from umd import GraphBuilder

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def passes(graph, data, kernel, seed=0):
    """Whether the kernel, which maps float32 inputs to the output, is within the bound."""
    problem, (output,) = TrialProblem.prepare(graph, data=data, seed=seed), graph.outputs
    inputs = [logical(graph.tensors[uid], flat).astype(np.float32) for uid, flat in problem.inputs.items()]
    found = kernel(*inputs).astype(numpy_dtype(output.dtype)).astype(np.float32).reshape(-1)
    values, bounds = problem.expected[output.uid]
    return bool(((found == values) | (abs(found - values) <= bounds) | (np.isnan(found) & np.isnan(values))).all())


def matmul(depth, dtype="FLOAT"):
    builder = GraphBuilder(dtype=dtype)
    builder.output(builder.matmul(builder.tensor("a", (24, depth)), builder.tensor("b", (depth, 24))))
    return builder.build()


def plain_loop(a, b):
    return np.cumsum(a[:, None, :] * b.T[None], -1, np.float32)[..., -1]


@pytest.mark.parametrize("dtype", ["FLOAT", "HALF", "BFLOAT16"])
@pytest.mark.parametrize("data", HARD_DATA)
def test_a_plain_loop_is_within_the_bound(dtype, data):
    assert all(passes(matmul(depth, dtype), data, plain_loop) for depth in (1, 2, 9, 64, 4608))


@pytest.mark.parametrize("data", ["masked", "wide", "cancelling"])
def test_half_data_is_finite_and_so_are_its_sums(data):
    problem = TrialProblem.prepare(matmul(4608, "HALF"), data=data)
    ((values, _),) = problem.expected.values()
    assert all(np.isfinite(flat).all() for flat in problem.inputs.values())
    assert abs(values).max() < np.finfo(np.float16).max


def test_masks_show_a_product_that_mixes_its_terms():
    def winograds_inner_product(a, b):
        pairs = ((a[:, None, ::2] + b.T[None, :, 1::2]) * (a[:, None, 1::2] + b.T[None, :, ::2])).sum(-1)
        return pairs - (a[:, ::2] * a[:, 1::2]).sum(1, keepdims=True) - (b[::2] * b[1::2]).sum(0)

    assert passes(matmul(64), "ordinary", winograds_inner_product)
    assert not passes(matmul(64), "masked", winograds_inner_product)


def test_an_offset_shows_a_variance_in_one_pass():
    @reference("reduction")
    def variance(node, **edges):
        values = edges["in"].values.var(-1, keepdims=True)
        return {"out": Estimate(values, 1e-3 * values)}

    builder = GraphBuilder()
    builder.node("reduction", {"in": builder.tensor("x", (8, 64))}, {"out": builder.tensor("y", (8, 1))})
    graph = builder.build()
    verdicts = [
        passes(graph, data, kernel)
        for kernel in (lambda x: x.var(-1), lambda x: (x * x).mean(-1) - x.mean(-1) ** 2)
        for data in ("ordinary", "cancelling")
    ]
    assert verdicts == [True, True, True, False]


UNARY = {
    "EXP": "exp",
    "LOG": "log",
    "SIN": "sin",
    "TAN": "tan",
    "ERF": "erf",
    "SQRT": "sqrt",
    "RSQRT": "rsqrt",
    "RECIPROCAL": "reciprocal",
    "TANH_FWD": "tanh",
    "SIGMOID_FWD": "sigmoid",
    "GELU_FWD": "gelu",
    "ELU_FWD": "elu",
    "SWISH_FWD": "silu",
    "SOFTPLUS_FWD": "softplus",
}
BINARY = {"SUB": "sub", "MUL": "mul", "DIV": "div", "MIN_OP": "minimum", "MAX_OP": "maximum", "CMP_GT": "gt"}


@pytest.mark.parametrize("mode", UNARY | BINARY)
def test_pytorchs_float32_functions_are_within_the_bound(mode):
    torch = pytest.importorskip("torch")
    name = (UNARY | BINARY)[mode]
    function = getattr(torch, name, None) or getattr(torch.nn.functional, name)
    builder = GraphBuilder()
    builder.output(builder.pointwise(mode, *(builder.tensor(name, (2000,)) for name in "ab"[: 1 + (mode in BINARY)])))
    graph = builder.build()
    for data in HARD_DATA:
        assert passes(graph, data, lambda *inputs: function(*map(torch.from_numpy, inputs)).numpy()), data


def test_an_intermediate_result_beyond_float32_is_not_judged():
    builder = GraphBuilder()
    builder.output(builder.pointwise("LOG", builder.pointwise("EXP", builder.tensor("x", (2000,)))))
    assert TrialProblem.prepare(builder.build(), data="wide").uncovered == "an intermediate result overflows float32"


def test_types_that_cannot_hold_hard_data_get_none():
    assert hard_data_for(matmul(4)) == HARD_DATA
    assert hard_data_for(matmul(4, "INT32")) == hard_data_for(matmul(4, "FP8_E4M3")) == ()
