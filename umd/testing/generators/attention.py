"""Problems of attention."""

import math

from umd.graph.shapes.attention import ROW_STATISTICS, SIDES, edge_dims
from umd.testing.choices import OFTEN, SOMETIMES
from umd.testing.generators.common import broadcast_from, given_dims
from umd.testing.sketch import Dims, Shapes, Sketch, generator

_INDICES = ("seq_len_q", "seq_len_kv", "cu_seq_len_q", "cu_seq_len_kv", "page_table_k", "page_table_v")


@generator("sdpa_fwd", "sdpa_bwd")
def attention(node: Sketch) -> Shapes:
    given_q, given_k, given_v = (given_dims(node, edge, least_rank=4, most_rank=4) for edge in "qkv")
    given_kv = given_k or given_v
    kv_heads = given_kv[1] if given_kv else node.count("kv_heads", (1, 2, 3, 4, 8))
    q = batch, heads, queries, depth = given_q or (
        given_kv[0] if given_kv else node.size("batch"),
        kv_heads * node.count("heads_each", (1, 2, 3, 4), odds=OFTEN),
        node.size("queries"),
        given_k[3] if given_k else node.size("depth"),
    )
    kv_heads = 0 if node.defect("no_kv_heads", [1]) else math.gcd(kv_heads, heads)
    keys = given_kv[2] if given_kv else (node.size("keys") if node.pick("cross", (False, True)) else queries)
    v = given_v or (
        batch,
        1 if node.pick("one_value_head", (False, True), odds=SOMETIMES / 2) else kv_heads,
        keys,
        node.size("value_depth") if node.pick("own_depth", (False, True), odds=SOMETIMES) else depth,
    )

    present = _present_edges(node)
    shapes: dict[str, Dims] = {"k": (batch, kv_heads, keys, depth), "v": v}
    if paged := [edge for edge in "kv" if f"page_table_{edge}" in present]:
        page = node.count("page", (1, 2, 3, 4, 16, 16, 64))
        width = -(-keys // page)
        pages = max(batch * width, 1) + node.count("spare_pages", (0, 1, 3))
        for edge in paged:
            shapes[edge] = (pages, shapes[edge][1], page, shapes[edge][3])
            shapes[f"page_table_{edge}"] = (batch, 1, width, 1)
        if node.attribute("max_seq_len_kv", odds=OFTEN) is not None:
            node.require("max_seq_len_kv", keys)
        elif len(paged) == 2:
            keys = width * page
    shapes |= edge_dims(q, shapes["k"], shapes["v"], keys)
    if "attn_mask" in present:
        shapes["attn_mask"] = shapes["dbias"] = broadcast_from(node, "attn_mask", shapes["attn_mask"])
    if "scale" in present:
        node.is_number("scale")
        node.require("attn_scale_value", None)
    _choose_mask(node)

    node.attribute("attn_scale_value", odds=OFTEN)
    node.dtypes |= dict.fromkeys((*ROW_STATISTICS, "scale", "sink_token"), "FLOAT") | {"block_mask": "UINT8"}
    node.indices.update(_INDICES)
    node.sequences |= {edge: side for side, edges in SIDES.items() for edge in edges if edge not in paged}
    node.scratch = batch * heads * queries * keys
    return {edge: shapes.get(edge, (1, 1, 1, 1)) for edge in present}


def _present_edges(node: Sketch) -> list[str]:
    """The edges that have a tensor. Those that go in pairs follow one decision, as a search changes one at a time."""
    is_paged = is_cumulative = False
    if node.op.opcode == "sdpa_fwd":
        is_paged = node.follows("page_table_v", node.has("page_table_k")) or node.has("page_table_k")
        is_cumulative = node.follows("cu_seq_len_kv", node.has("cu_seq_len_q"))
    settled = {}
    if is_paged and not is_cumulative:
        node.follows("seq_len_q", True)
        settled["seq_len_kv"] = True
    else:
        node.follows("seq_len_kv", node.has("seq_len_q"))
    if not node.has("attn_mask"):
        settled["dbias"] = False
    return node.edges(settled)


def _choose_mask(node: Sketch) -> None:
    node.attribute("causal_mask", odds=OFTEN)
    node.attribute("diagonal_alignment", odds=OFTEN)
    for name, least in (("left_bound", 1), ("right_bound", 0)):
        bound = node.attribute(name, odds=SOMETIMES)
        if bound not in (None, -1) and bound < least:
            node.require(name, least)
