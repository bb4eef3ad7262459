"""GDN and KDA agree with their form in chunks, whose 16-bit version meets the bounds unless it has a fault."""

from itertools import pairwise

import numpy as np
import pytest

from ingestor.reference import Malformed
from ingestor.reference.evaluation import UNTOUCHED
from ingestor.reference.inputs import hard_data_for
from ingestor.runtime.arrays import numpy_dtype
from ingestor.trial import TrialProblem
from tests.ingestor.reference.checking import Checked, one_node

CHUNK = 16


def delta_rule(op, more=(), depth=32, **options):
    channels = (depth,) if op == "kda" else ()
    dims = {"q": (90, 2, depth), "k": (90, 2, depth), "v": (90, 4, 8), "o": (90, 4, 8), "cu_seqlens": (4,)}
    dims |= {"g": (90, 4, *channels), "beta": (90, 4)} | dict.fromkeys(
        ("initial_state", "final_state"), (3, 4, 8, depth)
    )
    if options.get("safe_gate"):
        dims |= {"a_log": (4,), "dt_bias": (4, *channels)}
    return one_node(op, dims | dict(more), **{"output_final_state": True} | options)


def in_chunks(checked, op, dtype, fault=None, **options):
    """The form that GPU kernels use: a triangular solve for each chunk, with every matrix rounded to `dtype`."""

    def rounded(values):
        return values.astype(numpy_dtype(dtype)).astype(float)

    inputs, heads = checked.inputs, [0, 1, 0, 1] if fault == "wrong group" else [0, 0, 1, 1]
    q, k, v, g, beta = inputs["q"][:, heads], inputs["k"][:, heads], inputs["v"], inputs["g"], inputs["beta"]
    if options.get("use_qk_l2norm"):
        q, k = (rounded(each / np.sqrt((each**2).sum(-1, keepdims=True) + 1e-6)) for each in (q, k))
    if options.get("use_beta_sigmoid"):
        beta = (1 + options.get("allow_neg_eigval", 0)) / (1 + np.exp(-beta))
    if options.get("safe_gate"):
        g, rate = g + inputs["dt_bias"], np.exp(inputs["a_log"])
        g = -5 / (1 + np.exp(-rate[:, None] * g)) if op == "kda" else -rate * np.log1p(np.exp(g))
    g = (np.log(g) if options.get("gate_domain") else g).reshape(90, 4, -1)
    q = q * (1 if fault == "no scale" else options.get("scale", q.shape[2] ** -0.5))
    o, final, checkpoints = np.zeros(v.shape), inputs["initial_state"].copy(), []
    rows = inputs.get("state_indices", np.arange(3)).astype(int)
    for row, (start, end) in zip(rows, pairwise(inputs["cu_seqlens"].astype(int)), strict=True):
        state = final[row] * (fault != "no initial state")
        for first in range(start, end, CHUNK):
            checkpoints.append(state)
            part = slice(first, min(first + CHUNK, end))
            qs, ks, vs, gs, betas = (each[part].swapaxes(0, 1) for each in (q, k, v, g, beta[..., None]))
            left = np.exp(gs.cumsum(1) - gs * (fault == "late gate"))
            mixing = np.tril(betas * (ks * left) @ (ks / left).mT, -1) * (fault != "no solve")
            inverse = rounded(np.linalg.inv(np.eye(ks.shape[1]) + mixing))
            new = (
                rounded(inverse @ rounded(betas * vs))
                - rounded(inverse @ rounded(betas * ks * left)) @ rounded(state).mT
            )
            scores = np.tril((qs * left) @ (ks / left).mT, -(fault == "off by one"))
            o[part] = (rounded(qs * left) @ rounded(state).mT + rounded(scores) @ rounded(new)).swapaxes(0, 1)
            state = state * left[:, -1:] + rounded(new).mT @ rounded(ks * left[:, -1:] / left)
        final[row] = state
    return {"o": o, "final_state": final, "state_checkpoints": np.resize(checkpoints, (8, *final.shape[1:]))}


@pytest.mark.parametrize("op", ["gdn", "kda"])
@pytest.mark.parametrize("dtype", ["FLOAT", "BFLOAT16"])
@pytest.mark.parametrize(
    "options",
    [
        {"gate_domain": "LINEAR", "scale": 0.5, "depth": 2},
        {"use_qk_l2norm": True, "use_beta_sigmoid": True, "allow_neg_eigval": True, "depth": 3},
        {"use_qk_l2norm": True, "safe_gate": True},
        {"checkpoint_every_n_tokens": CHUNK, "depth": 4, "more": {"state_checkpoints": (8, 4, 8, 4)}},
        {"more": {"state_indices": (3,), "initial_state": (5, 4, 8, 32), "final_state": (5, 4, 8, 32)}},
    ],
    ids=["linear", "negative", "safe", "checkpoints", "pool"],
)
def test_the_form_in_chunks_is_within_the_bounds(op, dtype, options):
    checked = Checked(delta_rule(op, dtype=dtype, **options))
    assert checked.worst(in_chunks(checked, op, dtype, **options)) < 0.6
    unused = set(range(len(checked.inputs["initial_state"]))) - set(checked.inputs.get("state_indices", range(3)))
    assert set(np.nonzero(checked.bounds["final_state"] == UNTOUCHED)[0]) == unused


@pytest.mark.parametrize("op", ["gdn", "kda"])
def test_a_subtle_fault_is_outside_even_the_loosest_bounds(op):
    checked = Checked(delta_rule(op, dtype="BFLOAT16", use_qk_l2norm=True))
    faults = ("wrong group", "no scale", "no initial state", "late gate", "no solve", "off by one")
    worst = {fault: checked.worst(in_chunks(checked, op, "BFLOAT16", fault, use_qk_l2norm=True)) for fault in faults}
    assert min(worst.values()) > 1.5, worst


def test_a_state_that_grows_is_uncovered_and_so_there_is_no_hard_data():
    graph = delta_rule("gdn")
    (gate,) = (tensor for tensor in graph.inputs if tensor.name == "g")
    assert "grows" in TrialProblem.prepare(graph, inputs={gate.uid: np.ones(gate.dims)}).uncovered
    assert hard_data_for(graph) == ()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"more": {"k": (90, 1, 32)}}, "whole groups"),
        ({"more": {"g": (90, 4)}}, "g needs dims"),
        ({"more": {"a_log": (4,)}}, "need safe_gate"),
        ({"output_final_state": False}, "go together"),
        ({"checkpoint_every_n_tokens": 4}, "0 without"),
    ],
)
def test_a_malformed_node_is_known(options, message):
    with pytest.raises(Malformed, match=message):
        TrialProblem.prepare(delta_rule("kda", **options))
