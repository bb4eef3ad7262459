"""Problems of attention."""

import math

from umd.testing.choices import OFTEN, SOMETIMES
from umd.testing.generators.common import broadcast_from, given_dims
from umd.testing.sketch import Dims, Shapes, Sketch, generator

_ROW_STATISTICS = ("stats", "max", "sum_exp")


@generator("sdpa_fwd", "sdpa_bwd")
def attention(node: Sketch) -> Shapes:
    given_q, given_k = (given_dims(node, edge, least_rank=4, most_rank=4) for edge in ("q", "k"))
    kv_heads = given_k[1] if given_k else node.count("kv_heads", (1, 2, 3, 4, 8))
    batch, heads, queries, depth = given_q or (
        node.size("batch"),
        kv_heads * node.count("heads_each", (1, 2, 3, 4), odds=OFTEN),
        node.size("queries"),
        node.size("depth"),
    )
    kv_heads = 0 if node.defect("no_kv_heads", [1]) else math.gcd(kv_heads, heads)
    keys = given_k[2] if given_k else (node.size("keys") if node.pick("cross", (False, True)) else queries)
    value_depth = node.size("value_depth") if node.pick("own_depth", (False, True), odds=SOMETIMES) else depth
    shapes: dict[str, Dims] = {
        **dict.fromkeys(("q", "dq"), (batch, heads, queries, depth)),
        **dict.fromkeys(("k", "dk"), (batch, kv_heads, keys, depth)),
        **dict.fromkeys(("v", "dv"), (batch, kv_heads, keys, value_depth)),
        **dict.fromkeys(("o", "do"), (batch, heads, queries, value_depth)),
        **dict.fromkeys(_ROW_STATISTICS, (batch, heads, queries, 1)),
        **dict.fromkeys(("attn_mask", "dbias", "dropout_mask", "rng_dump"), (batch, heads, queries, keys)),
        **dict.fromkeys(("seq_len_q", "seq_len_kv"), (batch, 1, 1, 1)),
    }
    node.dtypes |= dict.fromkeys(_ROW_STATISTICS, "FLOAT") | dict.fromkeys(("seq_len_q", "seq_len_kv"), "INT32")
    node.scratch = batch * heads * queries * keys
    edges = {**node.op.inputs, **node.op.outputs}
    found = {name: shapes.get(name, (1, 1, 1, 1)) for name in edges if not edges[name].optional or node.has(name)}
    if "attn_mask" in found:
        found["attn_mask"] = broadcast_from(node, "attn_mask", found["attn_mask"])
    return found
