"""Shows that attention_fwd.umd.json accepts just what this Python check does. Run it with python or pytest.

Change any line of either one, and the assertion prints a small graph on which they part.
"""

from pathlib import Path

from umd import Matcher
from umd.testing import assert_agrees

MATCHER = Path(__file__).with_name("attention_fwd.umd.json")
KERNELS = [{"head_dim": 64, "block_kv": 128}, {"head_dim": 128, "block_kv": 64}]
BHSD, BSHD = (0, 1, 2, 3), (0, 2, 1, 3)


def is_applicable(graph, kernel):
    """What the kernel's author would write without descriptors."""
    if len(graph.nodes) != 1 or graph.nodes[0].op != "sdpa_fwd":
        return False
    (node,) = graph.nodes
    tensors = {edge: graph.tensors[uid] for edge, uid in (node.inputs | node.outputs).items()}
    q, k, v, o, bias, stats = map(tensors.get, ("q", "k", "v", "o", "attn_mask", "stats"))
    if q.rank != 4 or k.rank != 4:
        return False
    (batch, heads, queries, dim), (_, kv_heads, keys, _) = q.dims, k.dims
    flags = node.attributes

    types_fit = q.dtype in ("HALF", "BFLOAT16") and q.dtype == k.dtype == v.dtype == o.dtype
    dims_fit = k.dims == v.dims == (batch, kv_heads, keys, dim) and o.dims == q.dims
    layouts_fit = all(tensor.has_layout(BHSD) or tensor.has_layout(BSHD) for tensor in (q, k))
    bias_fits = bias is None or (
        (bias.dtype, bias.rank) == (q.dtype, 4)
        and all(size in (1, full) for size, full in zip(bias.dims, (batch, heads, queries, keys), strict=True))
    )
    stats_fit = stats is None or (
        (stats.dtype, stats.dims) == ("FLOAT", (batch, heads, queries, 1)) and stats.has_layout(BHSD)
    )
    return (
        (types_fit and dims_fit and layouts_fit and bias_fits and stats_fit)
        and node.compute_data_type == "FLOAT"
        and (kv_heads > 0 and heads % kv_heads == 0)
        and (v.strides, o.strides) == (k.strides, q.strides)
        and max(q.span, k.span) < 2**31
        and not (flags["dropout_probability"] or flags["alibi_mask"] or flags["padding_mask"])
        and (flags["left_bound"], flags["right_bound"]) == (None, None)
        and (queries == keys or not (flags["causal_mask"] or flags["causal_mask_bottom_right"]))
        and dim == kernel["head_dim"]
        and keys % kernel["block_kv"] == 0
    )


def test_the_matcher_equals_the_check_that_it_replaces():
    assert_agrees(Matcher.load(MATCHER), is_applicable, kernels=KERNELS)


if __name__ == "__main__":
    test_the_matcher_equals_the_check_that_it_replaces()
    print("The matcher and the predicate agree.")
