"""Problems of the pointwise op."""

from umd.graph.shapes.common import broadcast
from umd.graph.shapes.pointwise import pointwise_operands
from umd.testing.choices import OFTEN
from umd.testing.generators.common import broadcast_from, common_dims
from umd.testing.sketch import Shapes, Sketch, generator


@generator("pointwise")
def pointwise(node: Sketch) -> Shapes:
    mode = node.attribute("operation")
    for name in node.op.attributes:
        if mode.endswith(("_FWD", "_BWD")) and name.startswith(mode[:-3].lower()):
            node.attribute(name, odds=OFTEN)
    edges = pointwise_operands(mode)
    node.dtypes["in_2"] = "BOOLEAN"
    full = common_dims(node, edges)
    operands = {edge: node.given(edge) or ((1,) if node.is_number(edge) else full) for edge in edges}
    for edge in edges:
        if len(edges) > 1 and operands[edge] is full and not node.given(edge):
            operands[edge] = broadcast_from(node, edge, full)
    if mode == "GEN_INDEX":
        rank = len(operands["in_0"])
        axis = node.count("axis", range(max(rank, 1)), most=rank - 1, topic="axis_tensor_uid")
        node.attributes["axis_tensor_uid"] = axis + rank * node.defect("no_axis", [1]) if rank else None
    return {**operands, "out_0": broadcast(*operands.values())}
