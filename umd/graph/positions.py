"""The parts of a graph under the names by which hipDNN's heuristics read them, such as "nodes[0].q"."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from umd.graph.flops import node_flops
from umd.graph.registry import OPS
from umd.graph.structure import GraphStructure, Node
from umd.graph.tensor import Tensor

# hipDNN lists a node's tensors in the order of its op's table, but for these ops, where these edges come first.
_LISTED_FIRST = {
    "pointwise": ("in_0", "out_0"),
    "batchnorm": (
        *("x", "scale", "bias", "epsilon", "y", "mean", "inv_variance", "prev_running_mean", "prev_running_variance"),
        *("momentum", "next_running_mean", "next_running_variance"),
    ),
    "batchnorm_bwd": ("dy", "x", "scale", "dx", "dscale", "dbias"),
}
# The edges whose contents decide how much work a node does.
DECIDING = {"seq_len_q", "seq_len_kv", "page_table_k", "page_table_v", "block_mask", "first_token_offset"}
# The edges that are newer than hipDNN's rules for listing tensors and counting work.
UNSETTLED = {"cu_seq_len_q", "cu_seq_len_kv"}
# hipDNN counts the work of attention only if it has no other edges than these.
PLAIN_ATTENTION = {
    *("q", "k", "v", "o", "do", "dq", "dk", "dv", "scale", "seed", "offset"),
    *("stats", "max", "sum_exp", "rng_dump", "amax_s", "amax_o"),
}
_FLOPS_NAMES = [f"flops_by_type.{op.table}" for op in OPS.values()]
ATTENTION = ("sdpa_fwd", "sdpa_bwd")
PRODUCTS = ("matmul", "convolution_fwd", "convolution_bwd_data", "convolution_bwd_filter")
NOT_FLOATS = {"UNSET", "BOOLEAN", "UINT8", "INT4", "INT8", "INT32", "INT64"}


def by_position(graph: GraphStructure) -> dict[str, Any]:
    """Nodes, tensors and counts. One that hipDNN would not give is left out, or is None."""
    found: dict[str, Any] = {}
    listed: dict[int, Tensor] = {}
    is_order_known = True
    by_type: dict[str, int | None] = dict.fromkeys(OPS, 0)
    for index, node in enumerate(graph.nodes):
        found[name := f"nodes[{index}]"] = node
        if node.op not in OPS:
            is_order_known = False
            continue
        edges = {edge: graph.tensors[uid] for edge, uid in _edges_in_order(node)}
        found |= {f"{name}.{edge}": tensor for edge, tensor in edges.items()}
        listed |= {tensor.uid: tensor for tensor in edges.values()}
        is_ragged, is_settled = any(tensor.ragged for tensor in edges.values()), UNSETTLED.isdisjoint(edges)
        is_order_known &= is_settled and not is_ragged
        is_dependent = is_ragged or not DECIDING.isdisjoint(edges)
        found[f"{name}.data_dependent"] = is_dependent or (False if is_settled else None)
        flops = (node_flops(node, graph.tensors) or None) if not is_dependent and _is_counted(node, edges) else None
        found[f"{name}.flops"], total = flops, by_type[node.op]
        by_type[node.op] = None if flops is None or total is None else total + flops
    if is_order_known:
        found |= {f"tensors[{index}]": tensor for index, tensor in enumerate(listed.values())}
        found["tensor_count"] = len(listed)
    if not graph.is_override_shape_enabled:
        found |= zip(_FLOPS_NAMES, by_type.values(), strict=True)
    return found


def _edges_in_order(node: Node) -> list[tuple[str, int]]:
    ranks = edge_ranks(node.op)
    # The elements of a vector of uids are in their order already, and the sort keeps it.
    return sorted((node.inputs | node.outputs).items(), key=lambda edge: ranks[edge[0].partition("[")[0]])


@cache
def edge_ranks(opcode: str) -> dict[str, int]:
    edges = OPS[opcode].inputs | OPS[opcode].outputs
    names = dict.fromkeys([*_LISTED_FIRST.get(opcode, ()), *sorted(edges, key=lambda name: edges[name].slot)])
    return {name: rank for rank, name in enumerate(names)}


def _is_counted(node: Node, edges: Mapping[str, Tensor]) -> bool:
    """Whether hipDNN has a count for the node. Its models were trained with a default wherever it has none."""
    if node.op in PRODUCTS:
        return NOT_FLOATS.isdisjoint(tensor.dtype for tensor in edges.values())
    if node.op not in ATTENTION:
        return True
    if not all(name in edges and edges[name].rank == 4 and edges[name].dtype not in NOT_FLOATS for name in "qkvo"):
        return False
    q, k, v, read = edges["q"], edges["k"], edges["v"], node.attributes.__getitem__
    is_causal = read("causal_mask") or read("right_bound") == 0
    is_bottom_right = read("causal_mask_bottom_right") or (is_causal and read("diagonal_alignment") == "BOTTOM_RIGHT")
    return (
        edges.keys() <= PLAIN_ATTENTION
        and not any(map(read, ("padding_mask", "alibi_mask", "dropout_probability")))
        and (read("left_bound") is None or read("left_bound") < 0)
        and read("right_bound") in (None, 0, -1)
        and k.dims[1] == v.dims[1]
        and not (is_bottom_right and q.dims[2] > k.dims[2])
    )
