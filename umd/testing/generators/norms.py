"""Problems of batch, layer and RMS normalization, forward and backward."""

from umd.graph.shapes.norms import ACTIVATIONS, NORMS, PARAMETERS, RUNNING, SAVED, SCALARS, collapsed, norm_axes
from umd.testing.choices import SOMETIMES
from umd.testing.generators.common import MOST_AXES, given_dims
from umd.testing.sketch import Dims, Shapes, Sketch, generator


@generator(*NORMS)
def norm(node: Sketch) -> Shapes:
    op = node.op.opcode
    x = given_dims(node, "x", least_rank=2) or given_dims(node, "dy", least_rank=2)
    x = x or node.sizes("dim", node.count("rank", (2, 2, 3, 4, 4, 5), most=MOST_AXES))
    count = node.count("normalized", (1, 1, 1, 2, 3), most=len(x) - 1 if op.startswith("rms_norm") else len(x))
    if "normalized_dim_count" in node.op.attributes:
        node.attributes["normalized_dim_count"] = count
    axes = norm_axes(op, {"x": x, "scale": collapsed(x, range(len(x) - count))}, node.attributes)
    parameter, statistic = collapsed(x, axes.shared), collapsed(x, axes.normalized)
    if op.startswith("layernorm"):
        if node.pick("short_scale", (False, True)):
            parameter = x[-count:]
        if node.pick("short_statistics", (False, True), odds=SOMETIMES):
            statistic = x[:-count] or (1,)

    shapes: dict[str, Dims] = {}
    for edge in _edges(node):
        if edge in SCALARS:
            node.is_number(edge)
            shapes[edge] = (1,)
        else:
            shapes[edge] = x if edge in ACTIVATIONS else (parameter if edge in PARAMETERS else statistic)
        if edge not in ACTIVATIONS and (edge not in PARAMETERS or op.startswith("batchnorm")):
            node.dtypes[edge] = "FLOAT"
    return shapes


def _edges(node: Sketch) -> list[str]:
    """The edges that the node has. Some optional ones come together or not at all."""
    edges = {name: edge for name, edge in (node.op.inputs | node.op.outputs).items() if not edge.vector}
    leaders = dict.fromkeys((*RUNNING, "momentum"), RUNNING[0])
    if "dy" in edges:
        leaders |= dict.fromkeys(SAVED, SAVED[0])
    # Statistics that are not saved cannot be computed without an epsilon.
    needed = () if node.op.opcode != "layernorm_bwd" or node.has("mean") else ("epsilon",)
    optional = {name for name, edge in edges.items() if edge.optional and name not in needed}
    return [name for name in edges if name not in optional or node.has(leaders.get(name, name))]
