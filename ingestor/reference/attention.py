"""Scaled dot-product attention, forward and backward, as hipDNN's register of SDPA semantics defines it.

The bounds allow a kernel to round its probabilities, and their gradients, to the type of its operands.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ingestor.reference.arithmetic import exact, minus, operand_precision, rearranged, sum_rounding, times
from ingestor.reference.evaluation import (
    FLOAT32_ROUNDING,
    READS_RAGGED,
    Array,
    Estimate,
    Tensors,
    Uncovered,
    output_dims,
    reference,
)
from ingestor.reference.inputs import IEEE_TYPES
from ingestor.reference.matmul import sum_of_products
from ingestor.reference.sequences import Sequences
from umd.graph import Node
from umd.graph.shapes.attention import MASK_BLOCK, ROW_STATISTICS

MAX_SCORES = 1 << 32
_SCORES_AT_ONCE = 1 << 18
# The edges of dropout and of 8-bit scaling start with one of these.
UNCOVERED_EDGES = ("dropout", "rng_dump", "descale_", "scale_", "amax_")
# What a scaling, a sum and an exponential may cost, relative to their operands.
_FEW_ROUNDINGS = 4 * FLOAT32_ROUNDING


class _Block(NamedTuple):
    """Some rows of some heads. `at` indexes a dense array of queries, and its first two parts one of keys."""

    at: tuple[Array, Array, slice]
    q: Estimate
    k: Estimate
    v: Estimate
    scores: Estimate


@reference("sdpa_fwd")
def forward(node: Node, tensors: Tensors, **edges: Estimate) -> dict[str, Estimate]:
    problem = _Attention(node, tensors, edges)
    results = {edge: _zeros(*problem.rows, 1) for edge in ROW_STATISTICS}
    results["o"] = _zeros(*problem.rows, tensors["v"].dims[3])
    live = problem.sequences.live("q")
    for at, _, _, v, (scores, error) in problem.blocks():
        sink = np.array(-np.inf)
        if "sink_token" in edges:
            sink = np.where(live[at[0], at[2], None], edges["sink_token"].values[0, at[1]], sink)
        top = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sink)
        shift = _finite(top)
        total = np.exp(scores - shift).sum(-1, keepdims=True) + np.exp(sink - shift)
        stats = shift + np.log(total)
        p, p_error = _probabilities(scores, error, stats)
        # This bounds the error of the logarithm of the total.
        spread = np.log1p(np.sum(p_error, -1, keepdims=True)) + _FEW_ROUNDINGS * abs(shift) + sum_rounding(p.shape[2])
        if spread.max(initial=0) > 0.5:
            raise Uncovered("the scores of attention are too large for float32 to tell apart")
        top_error = np.maximum((scores + error).max(-1, keepdims=True, initial=-np.inf), sink) - top
        weights = problem.rounded(Estimate(p, p_error + (p + p_error) * np.expm1(spread)), scores)
        _put(results["o"], at, _product(weights, v))
        _put(results["stats"], at, Estimate(stats, spread + problem.precision))
        _put(results["max"], at, Estimate(top, top_error))
        _put(results["sum_exp"], at, Estimate(total, total * np.expm1(spread + problem.precision + _finite(top_error))))
    return {edge: problem.sequences.scatter(edge, results[edge]) for edge in node.outputs}


@reference("sdpa_bwd")
def backward(node: Node, tensors: Tensors, **edges: Estimate) -> dict[str, Estimate]:
    problem = _Attention(node, tensors, edges)
    saved = [problem.sequences.gather(edge, edges[edge]) for edge in ("o", "do", "stats")]
    results = {f"d{edge}": _zeros(*operand.values.shape) for edge, operand in zip("qkv", problem.operands, strict=True)}
    bias_dims = (1, 1, 1, 1, *(tensors["dbias"].dims if "dbias" in tensors else ()))[-4:]
    dbias = _zeros(*bias_dims)
    for at, q, k, v, (scores, error) in problem.blocks():
        o, do, stats = (_take(each, at) for each in saved)
        p = problem.rounded(_probabilities(scores, error + stats.error, stats.values), scores)
        if p.values.max(initial=0) > 2:
            raise Uncovered("stats is not what the forward pass of this attention gives")
        dp = _product(do, _transposed(v))
        drift = sum_of_products(lambda a, b: (a * b).sum(-1, keepdims=True), do, o, terms=o.values.shape[-1])
        ds = problem.rounded(times(p, minus(dp, drift)), scores)
        # A kernel may round before or after it applies the scale.
        scaled = times(ds, problem.scale)
        scaled = Estimate(scaled.values, scaled.error + problem.underflow * (scores > -np.inf))
        _put(results["dq"], at, _product(scaled, k))
        for edge, part in (("dk", _product(_transposed(scaled), q)), ("dv", _product(_transposed(p), do))):
            _add(results[edge], (at[0], problem.group(edge[1], at[1])), part)
        if "dbias" in tensors:
            rows = np.arange(problem.rows[2])[at[2]]
            summed = rearranged(ds, lambda array: array if bias_dims[3] != 1 else array.sum(-1, keepdims=True))
            _add(dbias, (at[0][:, None] % bias_dims[0], at[1][:, None] % bias_dims[1], rows % bias_dims[2]), summed)
    results = {edge: problem.sequences.scatter(edge, result) for edge, result in results.items()}
    if "dbias" in tensors:
        results["dbias"] = rearranged(dbias, lambda array: array.reshape(tensors["dbias"].dims))
    return results


READS_RAGGED.update((forward, backward))


class _Attention:
    """A node's operands as dense arrays, and its masked scores a block at a time."""

    def __init__(self, node: Node, tensors: Tensors, edges: Mapping[str, Estimate]) -> None:
        output_dims(node, tensors)
        self.sequences = Sequences(node, tensors, {edge: each.values for edge, each in edges.items()})
        self.rows, self._keys = tensors["q"].dims[:3], self.sequences.extents["kv"]
        self._edges, self._attributes = edges, node.attributes
        self._lengths = [self.sequences.lengths(side) for side in ("q", "kv")]
        left, right = (node.attributes[name] for name in ("left_bound", "right_bound"))
        is_causal = node.attributes["causal_mask"] or node.attributes["causal_mask_bottom_right"]
        self._left = np.inf if left in (None, -1) else left
        self._right = (0 if is_causal else np.inf) if right in (None, -1) else right
        self._is_bottom_right = (
            node.attributes["causal_mask_bottom_right"] or node.attributes["diagonal_alignment"] == "BOTTOM_RIGHT"
        )
        if gap := self._uncovered(tensors):
            raise Uncovered(f"the reference does not cover attention with {gap}")
        self.operands = [self.sequences.gather(edge, edges[edge]) for edge in "qkv"]
        stated = node.attributes["attn_scale_value"]
        scale = edges.get("scale") or exact(1 if stated is None else stated)
        self.scale = rearranged(scale, lambda array: array.reshape(()))
        self.precision, self.underflow = operand_precision(tensors, "qkv")

    def _uncovered(self, tensors: Tensors) -> str | None:
        attributes, sources = self._attributes, self.sequences.sources
        stated = {side: [edge for edge in edges if "seq_len" in edge] for side, edges in sources.items()}
        floats = [tensors[edge].dtype for edge in ("q", "k", "v", "attn_mask") if edge in tensors]
        ragged = self.sequences.ragged["q"] + self.sequences.ragged["kv"]
        gaps = {
            **{edge: edge.startswith(UNCOVERED_EDGES) for edge in tensors},
            **{f"such a ragged {edge}": each.ragged and edge not in ragged for edge, each in tensors.items()},
            **{f"operands of type {dtype}": dtype not in IEEE_TYPES for dtype in floats},
            "dropout": attributes["dropout_probability"],
            "both causal flags": attributes["causal_mask"] and attributes["causal_mask_bottom_right"],
            "ALiBi but no top-left causal mask": attributes["alibi_mask"] and (self._right or self._is_bottom_right),
            "lengths for only its queries or its keys": any(stated.values()) and not all(sources.values()),
            "padding_mask but no lengths": attributes["padding_mask"] and not any(sources.values()),
            "a block mask that is not UINT8": "block_mask" in tensors and tensors["block_mask"].dtype != "UINT8",
            f"more than {MAX_SCORES:,} scores": math.prod(self.rows) * self._keys > MAX_SCORES,
        }
        return next((name for name, is_there in gaps.items() if is_there), None)

    def group(self, edge: str, heads: Array) -> Array:
        """The head of k or of v that each of these heads of q reads."""
        count: int = self.operands["qkv".index(edge)].values.shape[1]
        return heads // (self.rows[1] // count)

    def rounded(self, estimate: Estimate, scores: Array) -> Estimate:
        """Adds the error of a conversion to the type of the operands. What is masked stays an exact zero."""
        error = estimate.error + self.precision * abs(estimate.values) + self.underflow * (scores > -np.inf)
        return Estimate(estimate.values, error)

    def blocks(self) -> Iterator[_Block]:
        (batch, heads, queries), (q, k, v) = self.rows, self.operands
        depth = q.values.shape[3] + v.values.shape[3]
        rows = min(max(_SCORES_AT_ONCE // (self._keys + 1), 64), queries + 1)
        step = max(_SCORES_AT_ONCE // ((rows + depth) * (self._keys + depth + 1)), 1)
        for first in range(0, batch * heads, step):
            b, h = np.divmod(np.arange(first, min(first + step, batch * heads)), heads)
            keys, values = _take(k, (b, self.group("k", h))), _take(v, (b, self.group("v", h)))
            for start in range(0, queries, rows):
                at = (b, h, slice(start, min(start + rows, queries)))
                part = _take(q, at)
                yield _Block(at, part, keys, values, self._scores(at, _product(part, _transposed(keys))))

    def _scores(self, at: tuple[Array, Array, slice], dots: Estimate) -> Estimate:
        b, h, rows = at
        i, j = np.arange(rows.start, rows.stop)[:, None], np.arange(self._keys)
        scores, error = times(dots, self.scale)
        error = error + _FEW_ROUNDINGS * abs(scores)
        biases = []
        if self._attributes["alibi_mask"]:
            biases.append(Estimate((j - i) * _alibi_slopes(self.rows[1])[h, None, None]))
        if "attn_mask" in self._edges:
            full = (*self.rows, self._keys)
            biases.append(rearranged(self._edges["attn_mask"], lambda array: np.broadcast_to(array, full)[at]))
        for bias in biases:
            scores, error = scores + bias.values, error + bias.error + 2 * _FEW_ROUNDINGS * abs(bias.values)
        queries, keys = (lengths[b, None, None] for lengths in self._lengths)
        diagonal = i + (keys - queries) * self._is_bottom_right
        is_kept = (i < queries) & (j < keys) & (j - diagonal <= self._right) & (diagonal - j < self._left)
        if "block_mask" in self._edges:
            bits = np.unpackbits(self._edges["block_mask"].values[b, h].astype(np.uint8), -1, bitorder="little")
            is_kept &= bits[:, i // MASK_BLOCK, j // MASK_BLOCK] == 1
        is_kept &= scores != -np.inf
        return Estimate(np.where(is_kept, scores, -np.inf), np.where(is_kept, error, 0))


def _probabilities(scores: Array, error: Array | float, stats: Array) -> Estimate:
    """`exp(scores - stats)`, which is 0 throughout a row that has no key."""
    exponents = scores - np.where(stats == -np.inf, np.inf, stats)
    p = np.exp(exponents)
    return Estimate(p, np.exp(exponents + error + _FEW_ROUNDINGS * (2 + abs(_finite(stats)))) - p)


def _alibi_slopes(heads: int) -> Array:
    whole = 1 << heads.bit_length() - 1
    steps = np.concatenate([np.arange(whole) + 1, np.arange(heads - whole) + 0.5])
    return np.asarray(np.exp2(-8 / whole * steps))


def _finite(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0)


def _product(a: Estimate, b: Estimate) -> Estimate:
    return sum_of_products(np.matmul, a, b, terms=a.values.shape[-1])


def _transposed(estimate: Estimate) -> Estimate:
    return rearranged(estimate, lambda array: array.swapaxes(-1, -2))


def _zeros(*dims: int) -> Estimate:
    return Estimate(np.zeros(dims), np.zeros(dims))


def _take(estimate: Estimate, at: tuple[Array | slice, ...]) -> Estimate:
    return rearranged(estimate, lambda array: array[at])


def _put(target: Estimate, at: tuple[Array | slice, ...], part: Estimate) -> None:
    for array, source in zip(target, part, strict=True):
        np.asarray(array)[at] = source


def _add(target: Estimate, at: tuple[Array, ...], part: Estimate) -> None:
    for array, source in zip(target, part, strict=True):
        np.add.at(np.asarray(array), at, source)
