"""The rules of the grouped matrix products of a mixture of experts. Each group of rows has one expert's weights."""

from umd.files.errors import GraphError
from umd.graph.shapes.common import Attributes, EdgeDims, require_dims, rule

# The edges that each mode routes its rows by.
ROUTING = {"NONE": (), "GATHER": ("token_index",), "SCATTER": ("token_index", "token_ks")}


@rule("moe_grouped_matmul")
def forward(inputs: EdgeDims, attributes: Attributes, declared: EdgeDims) -> EdgeDims:
    groups, rows, depth = _common_sizes(inputs)
    (experts, _, width), mode = inputs["weight"], attributes["mode"]
    require_dims(inputs, "weight", (experts, depth, width))
    if not experts or groups % experts:
        raise GraphError(f"{groups} groups are no whole number for each of {experts} experts")
    if missing := [edge for edge in ROUTING[mode] if edge not in inputs]:
        raise GraphError(f"the mode {mode} needs {' and '.join(missing)}")
    routed = inputs["token_index"][1] if mode == "GATHER" else rows
    for edge in ROUTING[mode]:
        require_dims(inputs, edge, (1, routed, 1))
    if routed and not rows:
        raise GraphError("there is no token to gather")
    if mode == "SCATTER" and not 1 <= attributes["top_k"] <= experts:
        raise GraphError(f"top_k must be from 1 to {experts}, found {attributes['top_k']}")
    return {"output": (1, routed, width)}


@rule("moe_grouped_matmul_bwd")
def backward(inputs: EdgeDims, attributes: Attributes, declared: EdgeDims) -> EdgeDims:
    experts, rows, depth = _common_sizes(inputs)
    require_dims(inputs, "doutput", (1, rows, inputs["doutput"][2]))
    return {"dweight": (experts, depth, inputs["doutput"][2])}


def _common_sizes(inputs: EdgeDims) -> tuple[int, int, int]:
    """The numbers of groups and of tokens, and a token's depth."""
    if any(len(dims) != 3 for dims in inputs.values()):
        raise GraphError("every operand needs 3 axes")
    groups, (_, rows, depth) = inputs["first_token_offset"][0], inputs["token"]
    require_dims(inputs, "first_token_offset", (max(groups, 1), 1, 1))
    require_dims(inputs, "token", (1, rows, depth))
    return groups, rows, depth
