"""The rule of reduction, whose axes are those on which the declared result has size 1."""

from umd.files.errors import GraphError
from umd.graph.shapes.common import Attributes, EdgeDims, rule


@rule("reduction")
def reduction(inputs: EdgeDims, attributes: Attributes, declared: EdgeDims) -> EdgeDims:
    x, y = inputs["in"], declared["out"]
    if attributes["mode"] == "NOT_SET":
        raise GraphError("mode is not set")
    if len(x) != len(y) or any(kept not in (1, size) for size, kept in zip(x, y, strict=True)):
        raise GraphError(f"cannot reduce dims {list(x)} to {list(y)}: each axis must keep its size or have size 1")
    return {"out": y}
