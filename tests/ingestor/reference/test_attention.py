"""Attention means what PyTorch's does, and its bounds part flash attention from subtly wrong versions of it."""

from random import Random

import numpy as np
import pytest

from ingestor.reference import Malformed
from ingestor.reference.attention import UNCOVERED_EDGES
from ingestor.reference.evaluation import UNTOUCHED
from ingestor.reference.inputs import HARD_DATA, hard_data_for
from ingestor.runtime.arrays import numpy_dtype
from ingestor.trial import TrialProblem
from tests.ingestor.reference.checking import Checked, one_node
from umd.graph import OPS, Graph
from umd.testing import space
from umd.testing.choices import Constants

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

LENGTHS = dict.fromkeys(("seq_len_q", "seq_len_kv"), (3, 1, 1, 1))
PAGED = LENGTHS | {"k": (11, 2, 3, 8), "v": (11, 2, 3, 6)} | {f"page_table_{edge}": (3, 1, 3, 1) for edge in "kv"}


def attention(op="sdpa_fwd", more=(), sizes=(3, 5, 7, 8, 6), **options):
    batch, queries, keys, depth, value_depth = sizes
    dims = {"q": (batch, 4, queries, depth), "k": (batch, 2, keys, depth), "v": (batch, 2, keys, value_depth)}
    dims |= {"o": (batch, 4, queries, value_depth), "stats": (batch, 4, queries, 1)} | dict(more)
    if op == "sdpa_bwd":
        dims |= {f"d{edge}": dims[edge] for edge in "qkvo"} | (
            {"dbias": dims["attn_mask"]} if "attn_mask" in dims else {}
        )
    return one_node(op, dims, **options)


def sequences(arrays, edge, b, length):
    """A view of one sequence as heads, rows and depth, found by hipDNN's rules for addresses."""
    array = arrays[edge]
    if f"page_table_{edge}" in arrays:
        return np.concatenate(array[arrays[f"page_table_{edge}"][b].ravel().astype(int)], 1)[:, :length]
    if f"{edge}.offsets" in arrays:
        _, heads, _, depth = array.shape
        memory = array.swapaxes(1, 2).ravel()[int(arrays[f"{edge}.offsets"][b].item()) :]
        return memory[: length * heads * depth].reshape(length, heads, depth).swapaxes(0, 1)
    return array[b, :, :length]


def length_of(inputs, edge, side, b):
    if f"seq_len_{side}" in inputs:
        return int(inputs[f"seq_len_{side}"][b].item())
    if f"{edge}.offsets" in inputs:
        return int(np.diff(inputs[f"{edge}.offsets"].ravel())[b]) // inputs[edge][0, :, 0].size
    return inputs[edge].shape[2]


EVERY_EDGE = ("q", "k", "v", "o", "stats", "do", "dq", "dk", "dv")
# Each has the graph's options, and then which keys j the query i keeps, given how many more keys there are.
MEANINGS = {
    "plain": ({}, lambda i, j, more: j >= 0),
    "causal": ({"causal_mask": True, "attn_scale_value": -0.25}, lambda i, j, more: j <= i),
    "dead rows": ({"causal_mask_bottom_right": True, "sizes": (3, 7, 4, 8, 6)}, lambda i, j, more: j <= i + more),
    "window": ({"left_bound": 2, "right_bound": 1}, lambda i, j, more: (j >= i - 1) & (j <= i + 1)),
    "bias": ({"more": {"attn_mask": (4, 1, 7), "scale": (1,), "v": (3, 1, 7, 6)}}, lambda i, j, more: j >= 0),
    "padded": (
        {"more": LENGTHS, "causal_mask": True, "left_bound": 3, "diagonal_alignment": "BOTTOM_RIGHT"},
        lambda i, j, more: (j <= i + more) & (j >= i + more - 2),
    ),
    "ragged": ({"ragged": EVERY_EDGE, "causal_mask_bottom_right": True}, lambda i, j, more: j <= i + more),
    "gaps": ({"ragged": EVERY_EDGE, "more": LENGTHS}, lambda i, j, more: j >= 0),
    "paged": ({"more": PAGED, "ragged": ("q", "o")}, lambda i, j, more: j >= 0),
}


@pytest.mark.parametrize(
    ("op", "meaning"),
    [(op, each) for op in ("sdpa_fwd", "sdpa_bwd") for each in MEANINGS if op + each != "sdpa_bwdpaged"],
)
def test_each_sequence_is_what_pytorch_gives(op, meaning):
    torch = pytest.importorskip("torch")
    options, keeps = MEANINGS[meaning]
    checked = Checked(attention(op, **options), "special")
    inputs, dbias = checked.inputs, 0
    scale = inputs["scale"].item() if "scale" in inputs else options.get("attn_scale_value", 1)
    for b in range(3):
        queries, keys = length_of(inputs, "q", "q", b), length_of(inputs, "k", "kv", b)
        rows = {edge: keys if edge[-1] in "kv" else queries for edge in EVERY_EDGE}
        leaves = {edge: torch.tensor(sequences(inputs, edge, b, rows[edge]), requires_grad=True) for edge in "qkv"}
        q, k, v = (each.repeat_interleave(4 // len(each), 0) for each in leaves.values())
        bias = torch.tensor(inputs.get("attn_mask", 0.0), requires_grad=True, dtype=q.dtype)
        mask = bias + torch.where(keeps(torch.arange(queries)[:, None], torch.arange(keys), keys - queries), 0, -np.inf)
        found = {"o": torch.nn.functional.scaled_dot_product_attention(q, k, v, mask.double(), scale=scale)}
        found["stats"] = (q @ k.mT * scale + mask).logsumexp(-1, keepdim=True)
        if op == "sdpa_bwd":
            (found["o"] * torch.tensor(sequences(inputs, "do", b, queries))).sum().backward()
            found |= {f"d{edge}": leaf.grad for edge, leaf in leaves.items()}
            dbias += bias.grad.numpy() if "attn_mask" in inputs else 0
        for edge, values in found.items():
            ours = sequences(inputs | checked.values, edge, b, rows[edge])
            np.testing.assert_allclose(ours, values.detach(), atol=2e-5)
    np.testing.assert_allclose(checked.values.get("dbias", 0), dbias, atol=2e-5)


def test_padded_rows_are_zero_but_ragged_ones_are_left_alone():
    lengths = {"seq_len_q": [2, 0, 1], "seq_len_kv": [1, 1, 1], "o.offsets": [0, 72, 72, 120]}

    def checked(**options):
        graph = attention(more=LENGTHS, **options)
        given = {each.uid: np.reshape(lengths[each.name], each.dims) for each in graph.inputs if each.name in lengths}
        return Checked(graph, inputs=given)

    dense = checked()
    assert not dense.values["o"][1].any()
    assert (dense.values["stats"][0, :, 2:] == -np.inf).all()
    assert (dense.bounds["o"] >= 0).all()
    bounds = checked(ragged=["o"]).bounds["o"][:, 0, :, 0].ravel()
    assert (bounds >= 0).nonzero()[0].tolist() == [0, 1, 3]
    assert (bounds == UNTOUCHED).nonzero()[0].tolist() == list(range(5, 15))


def test_stated_lengths_leave_gaps_between_ragged_sequences():
    inputs = Checked(attention(more=LENGTHS, ragged=["k"], sizes=(3, 5, 40, 8, 6))).inputs
    lengths, blocks = inputs["seq_len_kv"].ravel(), np.diff(inputs["k.offsets"].ravel()) / 16
    assert (min(lengths), max(lengths)) == (0, 40)
    assert (blocks >= lengths).all()
    assert (blocks > lengths).any()


def test_sinks_alibi_and_block_masks_are_what_a_bias_would_be():
    more = {"sink_token": (1, 4, 1, 1), "block_mask": (1, 4, 2, 1), "max": (1, 4, 130, 1), "sum_exp": (1, 4, 130, 1)}
    checked = Checked(attention(more=more, sizes=(1, 130, 130, 2, 2), causal_mask=True, alibi_mask=True))
    q, k, v, sink, blocks = (checked.inputs[edge][0] for edge in ("q", "k", "v", "sink_token", "block_mask"))
    i, j = np.ogrid[:130, :130]
    scores = q @ k.repeat(2, 0).swapaxes(1, 2) + (j - i) / np.reshape([4, 16, 64, 256], (4, 1, 1))
    scores[(j > i) | (blocks.astype(int)[:, i // 128, 0] >> j // 128 & 1 == 0)] = -np.inf
    top = np.maximum(scores.max(-1, keepdims=True), sink)
    total = np.exp(scores - top).sum(-1, keepdims=True) + np.exp(sink - top)
    o = np.exp(scores - top) / total @ v.repeat(2, 0)
    assert checked.worst({"o": o, "stats": top + np.log(total), "max": top, "sum_exp": total}) < 1


def flash(checked, dtype, fault=None):
    """Bottom-right causal attention in float32 and in tiles, with its weights and their gradients in `dtype`."""

    def rounded(values):
        return values.astype(numpy_dtype(dtype)).astype(np.float32)

    inputs = {name: values.astype(np.float32) for name, values in checked.inputs.items()}
    heads = [0, 1, 0, 1] if fault == "wrong group" else [0, 0, 1, 1]
    q, k, v = inputs["q"], inputs["k"][:, heads], inputs["v"][:, heads]
    scale = np.float32(1 if fault == "no scale" else 0.125)
    i, j = np.ogrid[: q.shape[2], : k.shape[2]]
    last = i + (0 if fault == "top left" else j.size - i.size) + (fault == "off by one")
    is_kept = (j <= last) & (j < (j.size // 64 * 64 if fault == "last tile" else j.size))
    scores = np.where(is_kept, q @ k.swapaxes(2, 3) * scale + inputs["attn_mask"], -np.inf)
    if "do" in inputs:
        p = rounded(np.exp(scores - np.nan_to_num(inputs["stats"], neginf=0)))
        drift = (inputs["do"] * inputs["o"]).sum(-1, keepdims=True) * (fault != "no drift")
        ds = rounded(p * (inputs["do"] @ v.swapaxes(2, 3) - drift))
        dk, dv = rounded(ds.swapaxes(2, 3) @ q * scale), rounded(p.swapaxes(2, 3) @ inputs["do"])
        return {
            "dq": ds @ k * scale,
            "dk": dk[:, ::2] + dk[:, 1::2],
            "dv": dv[:, ::2] + dv[:, 1::2],
            "dbias": ds.sum(1),
        }
    top, total, o = np.float32(0 if fault == "maximum from zero" else -3e38), 0, 0
    for start in range(0, j.size, 64):
        tile = scores[..., start : start + 64]
        old, top = top, top if fault == "no maximum" else np.maximum(top, tile.max(-1, keepdims=True))
        p, kept = np.exp(tile - (top := top * (fault != "no maximum"))), np.exp(old - top) if start else 0
        total, o = total * kept + p.sum(-1, keepdims=True), o * kept + rounded(p) @ v[:, :, start : start + 64]
    return {"o": o / np.where((total > 0) | (fault == "dead row"), total, 1), "stats": top + np.log(total)}


def flash_problem(op, dtype, data):
    options = {"dtype": dtype, "causal_mask_bottom_right": True, "attn_scale_value": 0.125}
    return Checked(attention(op, {"attn_mask": (1, 1, 24, 257)}, (1, 24, 257, 64, 16), **options), data)


@pytest.mark.parametrize("dtype", ["FLOAT", "HALF", "BFLOAT16"])
@pytest.mark.parametrize("op", ["sdpa_fwd", "sdpa_bwd"])
def test_flash_attention_is_within_the_bounds(op, dtype):
    for data in ("ordinary", *HARD_DATA):
        checked = flash_problem(op, dtype, data)
        assert checked.worst(flash(checked, dtype)) < 0.7, data


MASK_FAULTS = ("off by one", "top left", "last tile", "wrong group", "no scale")


@pytest.mark.parametrize(
    ("op", "data", "faults"),
    [
        ("sdpa_fwd", "ordinary", MASK_FAULTS),
        ("sdpa_fwd", "special", ["dead row"]),
        ("sdpa_fwd", "wide", ["no maximum"]),
        ("sdpa_fwd", "cancelling", ["maximum from zero"]),
        ("sdpa_bwd", "ordinary", [*MASK_FAULTS, "no drift"]),
    ],
)
def test_a_subtle_fault_is_outside_even_the_loosest_bounds(op, data, faults):
    checked = flash_problem(op, "BFLOAT16", data)
    checked.values = {edge: values for edge, values in checked.values.items() if edge in ("o", "dq")}
    assert [fault for fault in faults if checked.worst(flash(checked, "BFLOAT16", fault)) < 2] == []


def test_float_attention_may_not_round_its_weights_to_half():
    checked = flash_problem("sdpa_fwd", "FLOAT", "ordinary")
    assert checked.worst(flash(checked, "HALF")) > 1


def test_special_data_needs_padding_or_a_bias():
    assert hard_data_for(attention()) == HARD_DATA[1:]
    assert hard_data_for(attention(more=LENGTHS)) == hard_data_for(attention(ragged=["q"])) == HARD_DATA


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"more": {"k": (3, 3, 7, 8)}}, "whole groups"),
        ({"more": {"k": (3, 2, 7, 9)}}, "k needs dims"),
        ({"more": {"v": (3, 2, 8, 6)}}, "room for 7 keys and v for 8"),
        ({"more": {"o": (3, 4, 5, 8)}}, "o needs dims"),
        ({"more": {"attn_mask": (5, 5)}}, "attn_mask needs dims"),
        ({"more": {"scale": (1,)}, "attn_scale_value": 1.0}, "both as a tensor"),
        ({"more": PAGED, "max_seq_len_kv": 10}, "a sequence has 10"),
        ({"left_bound": 0}, "left_bound must be 1 or more"),
    ],
)
def test_a_malformed_node_is_known(options, message):
    with pytest.raises(Malformed, match=message):
        TrialProblem.prepare(attention(**options))


def test_a_length_that_the_caller_gives_is_checked():
    graph = attention(more=LENGTHS)
    with pytest.raises(Malformed, match="seq_len_kv, as a length, gives 8"):
        TrialProblem.prepare(graph, inputs={graph.inputs[-1].uid: np.full((3, 1, 1, 1), 8)})


@pytest.mark.parametrize(
    "options",
    [
        {"dropout_probability": 0.5},
        {"alibi_mask": True},
        {"padding_mask": True},
        {"dtype": "FP8_E4M3"},
        {"more": {"seq_len_q": (3, 1, 1, 1)}},
        {"more": PAGED, "ragged": ["page_table_k"]},
        {"more": {"descale_q": (1,)}},
        {"sizes": (1, 2**15 + 1, 2**15, 1, 1)},
    ],
    ids=str,
)
def test_what_is_not_settled_is_uncovered(options):
    assert "does not cover attention with" in TrialProblem.prepare(attention(**options)).uncovered


@pytest.mark.parametrize("op", ["sdpa_fwd", "sdpa_bwd"])
def test_generated_ragged_graphs_get_a_result(op):
    graphs, random = space.Space(space.one_node(op), space.Setting(), Constants(), malformed=False), Random(0)
    pinned = {f"{edge}.present": False for edge in OPS[op].inputs | OPS[op].outputs if edge.startswith(UNCOVERED_EDGES)}
    pinned |= {"graph.dtype": "HALF", "graph.ragged": True}
    cases = [case for _ in range(30) if (case := graphs.make(pinned, random)) and case.elements < 20_000]
    typed = [case.graph for case in cases if all(tensor.element_bytes for tensor in case.graph.tensors.values())]
    assert sum(not TrialProblem.prepare(graph, data="special").uncovered for graph in typed) > 10


def test_every_shared_attention_graph_has_a_result(shared_data):
    graphs = [Graph.load(path) for path in (shared_data / "graphs").glob("*sdpa*.json")]
    assert {graph.nodes[0].op for graph in graphs} == {"sdpa_fwd", "sdpa_bwd"}
    for checked in map(Checked, graphs):
        assert all(checked.bounds[name].mean() < 0.1 * abs(values).mean() for name, values in checked.values.items())
