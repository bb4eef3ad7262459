"""The rule of the pointwise op."""

from umd.files.errors import GraphError
from umd.graph.shapes.common import Attributes, EdgeDims, broadcast, can_broadcast, rule

_TWO_OPERANDS = ("ADD", "SUB", "MUL", "DIV", "MIN_OP", "MAX_OP", "CMP_", "LOGICAL_AND", "LOGICAL_OR")


def pointwise_operands(operation: str) -> tuple[str, ...]:
    """The input edges that a pointwise operation takes."""
    if operation.startswith(_TWO_OPERANDS) or operation.endswith("_BWD"):
        return ("in_0", "in_1")
    return ("in_0", "in_1", "in_2") if operation == "BINARY_SELECT" else ("in_0",)


@rule("pointwise")
def pointwise(inputs: EdgeDims, attributes: Attributes, declared: EdgeDims) -> EdgeDims:
    if attributes["operation"] == "UNSET":
        raise GraphError("operation is not set")
    edges = pointwise_operands(attributes["operation"])
    if inputs.keys() != set(edges):
        raise GraphError(f"{attributes['operation']} takes {' and '.join(edges)}, found {', '.join(inputs)}")
    if not can_broadcast(*inputs.values()):
        raise GraphError("cannot broadcast dims " + " and ".join(str(list(inputs[edge])) for edge in edges))
    # Despite its name, this attribute holds the number of an axis.
    axis = attributes["axis_tensor_uid"] if attributes["operation"] == "GEN_INDEX" else None
    if axis is not None and not 0 <= axis < len(inputs["in_0"]):
        raise GraphError(f"dims {list(inputs['in_0'])} have no axis {axis}")
    return {"out_0": broadcast(*inputs.values())}
