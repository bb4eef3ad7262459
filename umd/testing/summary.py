"""A small graph in a few lines."""

from umd.expr import show
from umd.graph import OPS, Graph, Node, Tensor
from umd.graph.tensor import DEFAULT_ALIGNMENT


def summary(graph: Graph) -> list[str]:
    """The lines that describe a graph. They leave out whatever has its usual value."""
    return [*(_node(node, graph) for node in graph.nodes), *map(_tensor, graph.tensors.values())]


def _node(node: Node, graph: Graph) -> str:
    inputs, outputs = ([graph.tensors[uid].name for uid in side.values()] for side in (node.inputs, node.outputs))
    defaults = OPS[node.op].defaults
    settings = [f"{name}={show(value)}" for name, value in node.attributes.items() if value != defaults.get(name)]
    if node.compute_data_type != "FLOAT":
        settings.append(f"compute_data_type={show(node.compute_data_type)}")
    return f"{', '.join(outputs)} = {node.op}({', '.join(inputs + settings)})"


def _tensor(tensor: Tensor) -> str:
    flags = [name for name in ("virtual", "ragged", "is_runtime_pass_by_value") if getattr(tensor, name)]
    if tensor.alignment != DEFAULT_ALIGNMENT:
        flags.append(f"alignment {tensor.alignment}")
    if tensor.value is not None:
        flags.append(f"constant {tensor.value_f32}")
    return ", ".join([f"{tensor.name}: {tensor.dtype} {list(tensor.dims)}", f"strides {list(tensor.strides)}", *flags])
