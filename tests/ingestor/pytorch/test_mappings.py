"""Each mapping's graph, computed by the reference, against PyTorch's own operator."""

import pytest
import torch

from ingestor.pytorch.forms import Form
from ingestor.pytorch.mappings import MAPPERS, translate
from ingestor.pytorch.program import AtenCall, AtenProgram, Value
from tests.ingestor.pytorch.engines import run_reference
from umd import GraphError

aten = torch.ops.aten
generator = torch.Generator().manual_seed(0)


def t(*dims):
    return 3 * torch.randn(dims, generator=generator)


def positive(*dims):
    return t(*dims).abs() + 0.5


X, IMAGE, VOLUME = t(2, 3, 4), t(2, 4, 7, 6).contiguous(memory_format=torch.channels_last), t(1, 2, 4, 5, 4)
Q, K = t(2, 5, 2, 8).transpose(1, 2) / 3, t(2, 2, 5, 8) / 3
OUT, STATS = aten._scaled_dot_product_flash_attention_for_cpu(Q, K, K, 0.0, True)
_, MEAN, RSTD = aten.native_layer_norm(X, [4], t(4), t(4), 1e-5)
_, BATCH_MEAN, BATCH_RSTD = aten.native_batch_norm(X, t(3), t(3), None, None, True, 0.1, 1e-5)
UNARY = "abs ceil erf exp floor neg reciprocal sin tan relu sigmoid silu tanh hardtanh leaky_relu hardsigmoid hardswish"

CASES = [
    *((name, X) for name in (*UNARY.split(), "gelu", "elu", "softplus", "mish", "sum", "mean", "prod", "max", "min")),
    *((name, positive(5)) for name in ("log", "sqrt", "rsqrt")),
    *((f"{name}.Tensor", X, t(3, 1)) for name in "add sub rsub mul div eq ne ge gt le lt".split()),  # noqa: SIM905
    *((f"{name}.Scalar", X, 1.5) for name in "add sub rsub mul div eq ne ge gt le lt".split()),  # noqa: SIM905
    *((name, X, t(4)) for name in ("maximum", "minimum")),
    *((name, X > 0, t(4) > 0) for name in ("logical_and", "logical_or")),
    *((name, t(2, 3, 4), X) for name in ("silu_backward", "gelu_backward")),
    ("logical_not", X > 0),
    ("eq.Scalar", torch.tensor([0.1, 0.2]).half(), 0.1),
    ("gt.Scalar", torch.tensor([0.1, 0.2]).bfloat16(), 0.1),
    ("add.Tensor", X, t(), {"alpha": 2}),
    ("sub.Tensor", X, 3, {"alpha": 2}),
    ("addcmul", X, t(4), t(3, 1), {"value": 0.5}),
    ("pow.Tensor_Scalar", X, 3),
    ("where.self", X > 0, t(4), t(3, 1)),
    ("clamp", X, -1, 2),
    ("clamp", X, None, 2),
    ("clamp_min", X, 1),
    ("clamp_max", X, 1),
    ("elu", X, 1.5, 2),
    ("gelu", X, {"approximate": "tanh"}),
    ("threshold_backward", t(2, 3, 4), X, 0),
    ("leaky_relu_backward", t(2, 3, 4), X, 0.2, False),
    ("convolution", X, t(5, 3, 2), t(5), [2], [1], [1], False, [0], 1),
    ("convolution", IMAGE, t(6, 2, 3, 2), None, [2, 1], [1], [1, 2], False, [0, 0], 2),
    ("convolution", VOLUME, t(3, 2, 2, 2, 2), t(3), [1], [0, 1, 0], [1], False, [0], 1),
    ("convolution", IMAGE, t(4, 3, 3, 3), t(6), [2, 2], [1, 0], [1, 1], True, [1, 0], 2),
    (
        "convolution_backward",
        t(2, 6, 4, 3),
        IMAGE,
        t(6, 2, 3, 3),
        [6],
        [2, 2],
        [1, 1],
        [1, 1],
        False,
        [0, 0],
        2,
        [True] * 3,
    ),
    ("mm", t(3, 4), t(5, 4).T),
    ("bmm", X, t(2, 4, 1)),
    ("addmm", t(5), t(3, 4), t(4, 5), {"beta": 2, "alpha": 3}),
    ("baddbmm", t(3, 1), X, t(2, 4, 5)),
    ("sum.dim_IntList", X, [0, -1]),
    ("mean.dim", IMAGE, [-1, -2], True),
    ("prod.dim_int", X, 1),
    ("amax", X, [1]),
    ("amin", X, [2], True),
    *(("linalg_vector_norm", X, order, [1]) for order in (1, 2, float("inf"))),
    *(("max_pool2d_with_indices", IMAGE, [3], [2], [pad], [1], ceil) for pad in (0, 1) for ceil in (False, True)),
    ("max_pool2d_with_indices", IMAGE, [2, 2], [2, 2], [1, 1], [1, 1], True),
    ("max_pool3d_with_indices", VOLUME, [2, 2, 2]),
    *(("avg_pool2d", IMAGE, [3, 3], [2, 2], [1, 1], False, counts) for counts in (False, True)),
    ("avg_pool2d", IMAGE, [2, 2], [], [0, 0], True),
    ("avg_pool3d", VOLUME, [2, 2, 2]),
    ("avg_pool2d_backward", t(2, 4, 3, 3), IMAGE, [2, 2], [], [0, 0], False, True, None),
    ("avg_pool3d_backward", t(1, 2, 2, 2, 2), VOLUME, [2] * 3, [2] * 3, [0] * 3, False, True, None),
    ("_adaptive_avg_pool2d", IMAGE, [7, 2]),
    ("_adaptive_avg_pool3d", VOLUME, [2, 1, 2]),
    ("_native_batch_norm_legit_no_training", IMAGE, t(4), t(4), t(4), positive(4), 0.1, 0.3),
    ("_native_batch_norm_legit_functional", X, t(3), t(3), t(3), positive(3), True, 0.2, 0.3),
    ("native_batch_norm_backward", t(2, 3, 4), X, t(3), None, None, BATCH_MEAN, BATCH_RSTD, True, 1e-5, [True] * 3),
    ("native_layer_norm", X, [3, 4], t(3, 4), t(3, 4), 0.3),
    ("native_layer_norm_backward", t(2, 3, 4), X, [4], MEAN, RSTD, t(4), t(4), [True] * 3),
    ("_fused_rms_norm", X, [4], t(4), 0.3),
    ("_fused_rms_norm", X / 1e4, [4], t(4), None),
    ("_scaled_dot_product_flash_attention_for_cpu", Q[:, :, :3], K, K, 0.0, True),
    ("_scaled_dot_product_flash_attention_for_cpu", Q, K[:, :1], K[:, 1:], {"attn_mask": t(5, 5), "scale": 0.2}),
    ("_scaled_dot_product_flash_attention_for_cpu_backward", t(2, 2, 5, 8), Q, K, K + 0, OUT, STATS, 0.0, True),
]


def operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def by_reference(name, *args):
    """The results of a call by its graph, and by PyTorch."""
    *args, kwargs = args if isinstance(args[-1], dict) else (*args, {})
    inputs = []

    def value(argument):
        if not isinstance(argument, torch.Tensor):
            return argument
        inputs.append(argument)
        return Value(None, len(inputs) - 1)

    call = AtenCall(operator(name), tuple(map(value, args)), {key: value(each) for key, each in kwargs.items()})
    results = call.op(*args, **kwargs)
    results = results if isinstance(results, tuple) else (results,)
    wanted = [each for each in results if each.numel() and each.dtype != torch.int64]
    outputs = [torch.zeros_like(each) for each in wanted]
    program = AtenProgram((call,), tuple(Value(0, index) for index in range(len(wanted))))
    run_reference(*translate(program, [*map(Form.of, inputs + outputs)], False), inputs + outputs)
    return outputs, wanted


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_graph_computes_what_the_operator_does(case):
    torch.testing.assert_close(*by_reference(*case), rtol=1e-4, atol=1e-4)


def test_every_operator_that_runs_on_a_cpu_has_a_case():
    untested = {str(op) for op in MAPPERS.keys() - {operator(case[0]) for case in CASES}}
    elsewhere = ("attention", "_fused_rms_norm_backward", "_to_copy", "clone", "batchnorm_inference")
    assert [name for name in untested if not any(part in name for part in elsewhere)] == []


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (("max_pool2d_with_indices", IMAGE, [2, 2], [1, 1], [0, 0], [2, 2]), "dilated"),
        (("avg_pool2d", IMAGE, [3, 3], [2, 2], [1, 1], True, True), "only some of its padding"),
        (("avg_pool2d", IMAGE, [2, 2], [], [0, 0], False, True, 3), "divisor"),
        (("_adaptive_avg_pool2d", IMAGE, [2, 2]), "uneven"),
        (("convolution", X, t(3, 2, 2), None, [1], [0], [2], True, [1], 1), "whole stride"),
        (("eq.Tensor", X, t().double()), "rounds an operand"),
        (("sum", X, {"dtype": torch.bool}), "not floating-point"),
        (("mean.dim", t(2, 1, 4), [1], True), "only axes of size 1"),
        (
            ("convolution_backward", t(1, 2, 1), t(1, 3, 2), t(2, 3, 2), [2], [1], [0], [1], False, [0], 1, [True] * 3),
            "only axes of size 1",
        ),
        (("softplus", X, 1, 2), "threshold"),
        (("clamp", X, 2, 1), "out of order"),
        (("pow.Tensor_Scalar", X.abs(), 0.3), "power"),
        (("add.Tensor", X, torch.ones(4, dtype=torch.int64)), "int64"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_hipdnn_cannot_say_is_refused(case, cause):
    with pytest.raises(GraphError, match=cause):
        by_reference(*case)
