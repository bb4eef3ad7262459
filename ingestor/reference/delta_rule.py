"""Linear attention by the gated delta rule: GDN, with a gate for each head, and KDA, with one for each key channel.

For each token, a head's state S of values by keys decays by the gate, then becomes `S + beta * (v - S k) k'`, and
gives `scale * S q`.
"""

import math
from itertools import pairwise

import numpy as np

from ingestor.reference.arithmetic import operand_precision
from ingestor.reference.dependent_inputs import NodeInputs, input_chooser
from ingestor.reference.evaluation import (
    FLOAT32_ROUNDING,
    UNTOUCHED,
    Array,
    Estimate,
    Malformed,
    Tensors,
    Uncovered,
    output_dims,
    reference,
)
from ingestor.reference.indices import random_cuts, require_index_types, whole_numbers
from ingestor.reference.inputs import IEEE_TYPES
from umd.graph import Node

_NORM_EPSILON = 1e-6
_LEAST_LINEAR_GATE = 1e-10
_DEFAULT_LOWER_BOUND = -5.0
# A kernel that works in chunks subtracts running sums of the gates, which costs this even in float32.
_LEAST_PRECISION = 512 * FLOAT32_ROUNDING
# The worst case grows with every token. So errors add as random ones do, and a bound is this many of their sizes.
_DEVIATIONS = 6


@reference("gdn")
@reference("kda")
def delta_rule(node: Node, tensors: Tensors, **edges: Estimate) -> dict[str, Estimate]:
    dims = output_dims(node, tensors)
    require_index_types(tensors, "cu_seqlens", "state_indices")
    if not all(each.is_exact for each in edges.values()) or any(tensors[e].dtype not in IEEE_TYPES for e in "qkvg"):
        raise Uncovered(
            f"the reference covers {node.op} only on inputs of the graph that are floats of 16 bits or more"
        )
    values = {edge: each.values for edge, each in edges.items()}
    tokens, heads, value_depth = dims["o"]
    q, k, v = (values[edge].repeat(heads // values[edge].shape[1], 1) for edge in "qkv")
    if node.attributes["use_qk_l2norm"]:
        q, k = (each / np.sqrt(_squares(each) + _NORM_EPSILON) for each in (q, k))
    depth, scale = max(q.shape[2], 1), node.attributes["scale"]
    q = q * (depth**-0.5 if scale is None else scale)
    decay, beta = _decay(node, values), _beta(node, values)
    if (decay > 1).any() or (abs(1 - beta * _squares(k)) > 1.02).any():
        raise Uncovered(f"the state of {node.op} grows with each token, so its error has no useful bound")

    precision, underflow = operand_precision(tensors, "qkv")
    share = _DEVIATIONS * max(precision, _LEAST_PRECISION) / math.sqrt(depth)
    results = {edge: (np.zeros(each), np.full(each, UNTOUCHED)) for edge, each in dims.items()}

    def store(edge: str, row: int, found: Array, squared_size: Array) -> None:
        if edge in results:
            results[edge][0][row], results[edge][1][row] = found, share * np.sqrt(squared_size) + depth * underflow

    every, checkpoints = node.attributes["checkpoint_every_n_tokens"], 0
    kept, key_sizes, query_sizes = decay.max(-1, keepdims=True, initial=0) ** 2, _squares(k), _squares(q)
    for row, (start, end) in zip(_state_rows(node, values), pairwise(_offsets(values, tokens)), strict=True):
        state = (
            values["initial_state"][row] if "initial_state" in values else np.zeros((heads, value_depth, k.shape[2]))
        )
        # For each row of the state, the sum of the squares of all that went into it, less what has decayed.
        mass = _squares(state)[..., 0]
        for t in range(start, end):
            if every and (t - start) % every == 0:
                store("state_checkpoints", checkpoints, state, mass[..., None])
                checkpoints += 1
            state = state * decay[t, :, None]
            recalled = np.vecdot(state, k[t, :, None])
            state += (beta[t] * (v[t] - recalled))[..., None] * k[t, :, None]
            mass = kept[t] * mass + beta[t] ** 2 * key_sizes[t] * (v[t] ** 2 + recalled**2)
            store("o", t, np.vecdot(state, q[t, :, None]), mass * query_sizes[t])
        store("final_state", row, state, mass[..., None])
    return {edge: Estimate(*result) for edge, result in results.items()}


@input_chooser("gdn", "kda")
def delta_rule_inputs(inputs: NodeInputs) -> None:
    """Keeps the state from growing, and lets it remember some tens of tokens. There is no hard data."""
    attributes, tensors = inputs.node.attributes, inputs.tensors
    tokens, _, depth = tensors["q"].dims
    sequences = tensors["cu_seqlens"].numel - 1
    inputs.set_indices("cu_seqlens", np.append(random_cuts(inputs.random("cu_seqlens"), sequences, tokens), tokens))
    if "state_indices" in tensors:
        rows = inputs.random("state_indices").permutation(tensors["initial_state"].dims[0])
        inputs.set_indices("state_indices", np.resize(rows, sequences))
    # No key is then longer than 1.
    longest = 2 if attributes["use_qk_l2norm"] else max(depth, 1) ** -0.5
    gates = (-6, -1) if attributes["safe_gate"] else (0.8, 1) if attributes["gate_domain"] == "LINEAR" else (-0.2, 0)
    ranges = {"g": gates, "beta": (-3, 3) if attributes["use_beta_sigmoid"] else (0, 1), "k": (-longest, longest)}
    ranges |= dict.fromkeys(("a_log", "dt_bias", "initial_state"), (-0.5, 0.5)) | dict.fromkeys("qv", (-2, 2))
    for edge, (low, high) in ranges.items():
        inputs.set_uniform(edge, low, high)


def _decay(node: Node, values: dict[str, Array]) -> Array:
    """What is left of the state, for each token, head and channel. GDN has one channel, which stands for all."""
    gate = values["g"] + values.get("dt_bias", 0)
    gate = gate if node.op == "kda" else gate[..., None]
    if node.attributes["gate_domain"] == "LINEAR":
        return np.asarray(np.maximum(gate, _LEAST_LINEAR_GATE))
    if node.attributes["safe_gate"]:
        rate, bound = np.exp(values.get("a_log", np.zeros(1)))[:, None], node.attributes.get("gate_lower_bound")
        lowest = _DEFAULT_LOWER_BOUND if bound is None else bound
        gate = lowest / (1 + np.exp(-rate * gate)) if node.op == "kda" else -rate * np.logaddexp(0, gate)
    return np.asarray(np.exp(gate))


def _beta(node: Node, values: dict[str, Array]) -> Array:
    beta = values["beta"][..., None]
    if node.attributes["use_beta_sigmoid"]:
        beta = (2 if node.attributes["allow_neg_eigval"] else 1) / (1 + np.exp(-beta))
    return beta


def _offsets(values: dict[str, Array], tokens: int) -> Array:
    offsets = whole_numbers("cu_seqlens", values["cu_seqlens"], tokens)
    if offsets[0] or offsets[-1] != tokens or (np.diff(offsets) < 0).any():
        raise Malformed(f"cu_seqlens must rise from 0 to {tokens}")
    return offsets


def _state_rows(node: Node, values: dict[str, Array]) -> Array:
    if "state_indices" not in values:
        return np.arange(values["cu_seqlens"].size - 1)
    rows = whole_numbers("state_indices", values["state_indices"], len(values["initial_state"]) - 1)
    if "final_state" in node.outputs and np.unique(rows).size < rows.size:
        raise Malformed("state_indices gives two sequences the same final state")
    return rows


def _squares(values: Array) -> Array:
    return np.asarray((values**2).sum(-1, keepdims=True))
