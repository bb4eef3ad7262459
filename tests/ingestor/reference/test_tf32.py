import json

import numpy as np
import pytest

from ingestor.trial import TrialProblem
from tests.ingestor.authoring import Authored, pointer, scalar
from tests.ingestor.reference.checking import fails_on, one_node, passes

TF32 = {"relaxations": ["tf32"]}


def matmul(terms, dtype="FLOAT"):
    return one_node("matmul", {"a": (12, terms), "b": (terms, 10), "c": (12, 10)}, dtype)


def narrowed(x, bits=11, cast=np.rint):
    fraction, exponent = np.frexp(x)
    return np.ldexp(cast(fraction * 2**bits), exponent - bits)


def away(x):
    return np.trunc(x.astype(float) + np.copysign(0.5, x))


def on_matrix_cores(a, b):
    """Adds four exact products at a time, and truncates each time."""
    sums = 0.0
    for start in range(0, len(b), 4):
        sums = narrowed(sums + a[:, start : start + 4].astype(float) @ b[start : start + 4], 24, np.trunc)
    return sums


SOUND = {
    "ties to even": lambda a, b: on_matrix_cores(narrowed(a), narrowed(b)),
    "ties away": lambda a, b: on_matrix_cores(narrowed(a, cast=away), narrowed(b, cast=away)),
    "one operand": lambda a, b: narrowed(a) @ b,
    "some terms": lambda a, b: narrowed(a[:, ::2]) @ narrowed(b[::2]) + a[:, 1::2] @ b[1::2],
    "exact": lambda a, b: a @ b,
}


@pytest.mark.parametrize("terms", [1, 3, 64, 4608])
@pytest.mark.parametrize("kernel", SOUND)
def test_sound_kernels_are_within_the_bound(kernel, terms):
    assert fails_on(matmul(terms), SOUND[kernel], **TF32) == []


@pytest.mark.parametrize("value", [0.1, 1 + 2**-11, 1.0])
def test_terms_that_all_round_one_way_are_within_the_bound(value):
    inputs = {0: np.full((12, 4608), value), 1: np.full((4608, 10), value)}
    assert all(passes(matmul(4608), SOUND[name], inputs=inputs, **TF32) for name in ("ties to even", "ties away"))


def test_wrong_kernels_are_not():
    assert not passes(matmul(64), SOUND["ties away"])
    assert not passes(matmul(4608), lambda a, b: narrowed(a[:, 1:]) @ narrowed(b[1:]), **TF32)
    assert not passes(matmul(4608), lambda a, b: narrowed(a, 8) @ narrowed(b, 8), **TF32)
    assert fails_on(matmul(576), lambda a, b: narrowed(a, cast=np.trunc) @ narrowed(b, cast=np.trunc), **TF32)
    assert not passes(matmul(64, "HALF"), lambda a, b: narrowed(a, 10) @ b, **TF32)


def test_the_ends_of_the_range():
    inputs = {0: np.full((12, 3), 1e-39), 1: np.full((3, 10), 1e30)}
    assert passes(matmul(3), lambda a, b: 0 * a @ b, inputs=inputs, **TF32)
    assert not passes(matmul(3), lambda a, b: 3 * a @ b, inputs=inputs, **TF32)
    inputs = {0: np.full((12, 3), 3.4e38), 1: np.full((3, 10), 1e-30)}
    assert passes(matmul(3), SOUND["ties away"], inputs=inputs, **TF32)
    assert not passes(matmul(3), lambda a, b: a @ b * 1.002, inputs=inputs, **TF32)
    problem = TrialProblem.prepare(matmul(3), inputs=inputs | {0: np.full((12, 3), np.finfo(np.float32).max)}, **TF32)
    assert not problem.uncovered
    assert "overflows TF32" in problem.tf32.uncovered


def test_attention_may_round_its_scores_operands_and_its_probabilities():
    graph = one_node("sdpa_fwd", {"q o": (1, 2, 9, 32), "k v": (1, 2, 70, 32)})

    def flash(q, k, v):
        scores = narrowed(q) @ narrowed(k).swapaxes(2, 3)
        weights = np.exp(scores - scores.max(3, keepdims=True))
        return narrowed(weights) @ narrowed(v) / weights.sum(3, keepdims=True)

    assert not passes(graph, flash)
    assert fails_on(graph, flash, **TF32) == []


SOURCE = """
__device__ float tf32(float x) { return __uint_as_float((__float_as_uint(x) + 0x1000) & ~0x1fffu); }
extern "C" __global__ void negate(const float* a, const float* b, float* c, int terms) {
    float sum = 0;
    for (int k = 0; k < terms; ++k) sum += tf32(a[blockIdx.x * terms + k]) * tf32(b[k * 10 + threadIdx.x]);
    c[blockIdx.x * 10 + threadIdx.x] = sum;
}
"""


def test_only_the_pack_that_states_it_gets_the_bound(ukd, tmp_path):
    engine, graph = Authored(tmp_path / "engine"), matmul(64)
    node = {"kind": "op", "id": "mm", "op": "matmul", "operands": {"a": "$a", "b": "$b"}, "results": {"c": "$c"}}
    engine.umd |= {"nodes": [node], "criteria": "= $graph.node_count == 1 and $a.dtype == $kernel.dtype"}
    arguments = [*map(pointer, "abc"), scalar("terms", "i32", "= $a.dims[1]")]
    engine.udd |= {"grid": {"x": 12}, "block": {"x": 10}, "args_signature": arguments}
    engine.source = SOURCE
    engine.add_pack("relaxed", engine.kernel("rounds", block=10), relaxations=["tf32"])
    # The two that are ranked before it are the same code, and fail in the same trial.
    assert engine.library().plan(graph, allow=["tf32"], measure=3).kernel == "rounds"
    graph.save(file := tmp_path / "graph.json")
    report = json.loads(ukd("run", file, "-d", engine.folder, "--no-builtin", "--kernel", "rounds", "--json")[1])
    assert (report["status"], report["data"]) == ("verified", ["ordinary", "masked", "wide", "cancelling"])
