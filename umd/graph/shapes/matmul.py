"""The rule of matrix multiplication."""

from umd.files.errors import GraphError
from umd.graph.layout import Ints
from umd.graph.shapes.common import Attributes, EdgeDims, broadcast, can_broadcast, rule


def product_dims(a: Ints, b: Ints) -> Ints:
    """The dims of a matrix product. As in NumPy, a vector operand leaves out its M or its N."""
    columns = b[-1:] if len(b) > 1 else ()
    return (*broadcast(a[:-2], b[:-2]), *a[-2:-1], *columns)


@rule("matmul")
def matmul(inputs: EdgeDims, attributes: Attributes, declared: EdgeDims) -> EdgeDims:
    a, b = inputs["a"], inputs["b"]
    if not (a and b and a[-1] == b[-2:][0] and can_broadcast(a[:-2], b[:-2])):
        raise GraphError(f"cannot multiply dims {list(a)} and {list(b)}: they must broadcast and end in M, K and K, N")
    return {"c": product_dims(a, b)}
