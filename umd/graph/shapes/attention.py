"""The rule of scaled dot-product attention, forward and backward. Dims are batch, heads, sequence and depth."""

import math

from umd.files.errors import GraphError
from umd.graph.layout import Ints
from umd.graph.shapes.common import Attributes, EdgeDims, broadcast, can_broadcast, require_dims, rule

ROW_STATISTICS = ("stats", "max", "sum_exp")
# The edges that have a row for each query, and those that have one for each key. Only these may be ragged.
SIDES = {"q": ("q", "o", "do", "dq", *ROW_STATISTICS), "kv": ("k", "v", "dk", "dv")}
# A bit of a block mask stands for this many queries and this many keys.
MASK_BLOCK = 128


def key_extent(inputs: EdgeDims, attributes: Attributes) -> int:
    """The most keys that a sequence may have. The third axis of a paged tensor is only one page long."""
    extents = {edge: inputs[edge][2] * inputs.get(f"page_table_{edge}", (1, 1, 1))[2] for edge in "kv"}
    dense = [extent for edge, extent in extents.items() if f"page_table_{edge}" not in inputs]
    stated = attributes.get("max_seq_len_kv")
    keys: int = dense[0] if dense else min(extents.values()) if stated is None else stated
    if not 0 <= keys <= min(extents.values()) or len(set(dense)) > 1:
        raise GraphError(f"k has room for {extents['k']} keys and v for {extents['v']}, but a sequence has {keys}")
    return keys


def edge_dims(q: Ints, k: Ints, v: Ints, keys: int) -> dict[str, Ints]:
    """The usual dims of the edges that follow from these."""
    batch, heads, queries, _ = q
    return {
        "q": q,
        "k": k,
        "v": v,
        "dq": q,
        "dk": k,
        "dv": v,
        "sink_token": (1, heads, 1, 1),
        **dict.fromkeys(("o", "do"), (batch, heads, queries, v[3])),
        **dict.fromkeys(ROW_STATISTICS, (batch, heads, queries, 1)),
        **dict.fromkeys(("attn_mask", "dropout_mask", "rng_dump"), (batch, heads, queries, keys)),
        **dict.fromkeys(("seq_len_q", "seq_len_kv"), (batch, 1, 1, 1)),
        **dict.fromkeys(("cu_seq_len_q", "cu_seq_len_kv"), (batch + 1, 1, 1, 1)),
        "block_mask": (batch, heads, -(-queries // MASK_BLOCK), -(-keys // (8 * MASK_BLOCK))),
    }


@rule("sdpa_fwd", "sdpa_bwd")
def attention(inputs: EdgeDims, attributes: Attributes, declared: EdgeDims) -> EdgeDims:
    _check_operands(inputs)
    _check_attributes(inputs, attributes)
    usual = edge_dims(inputs["q"], inputs["k"], inputs["v"], key_extent(inputs, attributes))
    edges = {**inputs, **declared}
    for edge, dims in edges.items():
        wanted = usual.get(edge, dims)
        if edge in ("attn_mask", "dropout_mask"):
            wanted = dims if can_broadcast(dims, wanted) and broadcast(dims, wanted) == wanted else wanted
        elif edge == "scale" or "seq_len" in edge:
            wanted = usual.get(edge, (1,))
            wanted = dims if math.prod(dims) == math.prod(wanted) else wanted
        elif edge in ROW_STATISTICS and len(dims) == 3:
            wanted = wanted[:3]
        elif edge == "dbias":
            if "attn_mask" not in inputs:
                raise GraphError("dbias needs attn_mask")
            wanted = inputs["attn_mask"]
        require_dims(edges, edge, wanted)
    return declared


def _check_operands(inputs: EdgeDims) -> None:
    q, k, v = (inputs[edge] for edge in "qkv")
    if not len(q) == len(k) == len(v) == 4:
        raise GraphError(f"q {list(q)}, k {list(k)} and v {list(v)} need 4 axes each")
    for edge, (outer, heads, rows, depth) in (("k", k), ("v", v)):
        if not heads or q[1] % heads:
            raise GraphError(f"the {q[1]} heads of q do not form whole groups for the {heads} of {edge}")
        if (table := inputs.get(f"page_table_{edge}")) is not None:
            require_dims(inputs, f"page_table_{edge}", (q[0], 1, *(table[2:3] or (1,)), 1))
            if not (outer and rows and {"seq_len_kv", "cu_seq_len_kv"} & inputs.keys()):
                raise GraphError(f"a paged {edge} needs a page that is not empty, and seq_len_kv")
        require_dims(inputs, edge, (outer if table else q[0], heads, rows, q[3] if edge == "k" else depth))


def _check_attributes(inputs: EdgeDims, attributes: Attributes) -> None:
    if "scale" in inputs and attributes["attn_scale_value"] is not None:
        raise GraphError("the scale is given both as a tensor and as attn_scale_value")
    for name, least in (("left_bound", 1), ("right_bound", 0)):
        if attributes[name] not in (None, -1) and attributes[name] < least:
            raise GraphError(f"{name} must be {least} or more, or -1 for no bound; found {attributes[name]}")
