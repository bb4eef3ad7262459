"""Problems of a mixture of experts."""

from umd.graph.shapes.experts import ROUTING
from umd.testing.choices import ALWAYS, OFTEN
from umd.testing.generators.common import given_dims
from umd.testing.sketch import Shapes, Sketch, generator


@generator("moe_grouped_matmul", "moe_grouped_matmul_bwd")
def grouped_matmul(node: Sketch) -> Shapes:
    token, weight = (given_dims(node, edge, least_rank=3, most_rank=3) for edge in ("token", "weight"))
    _, rows, depth = token or (1, node.size("rows"), weight[1] if weight else node.size("k"))
    experts, _, width = weight or (node.count("experts", (1, 2, 3, 4, 8)), depth, node.size("n"))
    node.indices.update(("first_token_offset", *ROUTING["SCATTER"]))
    shapes = {"token": (1, rows, depth), "first_token_offset": (experts, 1, 1)}
    if node.op.opcode == "moe_grouped_matmul_bwd":
        return shapes | {"doutput": (1, rows, width), "dweight": (experts, depth, width)}
    mode = node.attribute("mode", odds=ALWAYS)
    routed = node.size("routed") if mode == "GATHER" and rows else rows
    node.require("top_k", min(max(node.attribute("top_k", odds=ALWAYS), 1), experts) if mode == "SCATTER" else 0)
    shapes["first_token_offset"] = (experts * node.count("batch", (1, 2, 3), odds=OFTEN), 1, 1)
    shapes |= dict.fromkeys(ROUTING[mode], (1, routed, 1))
    return shapes | {"weight": (experts, depth, width), "output": (1, routed, width)}
