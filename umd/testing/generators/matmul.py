"""Problems of matrix multiplication."""

from umd.graph.shapes.matmul import product_dims
from umd.testing.generators.common import MOST_AXES, broadcast_from, given_dims
from umd.testing.sketch import Shapes, Sketch, generator


@generator("matmul")
def matmul(node: Sketch) -> Shapes:
    a, b = given_dims(node, "a", least_rank=2), given_dims(node, "b", least_rank=2)
    settled = a or b
    batch = settled[:-2] if settled else node.sizes("batch", node.count("rank", (2, 3, 3, 4), most=MOST_AXES) - 2)
    depth = a[-1] if a else (b[-2] if b else node.size("k"))
    a = a or (*broadcast_from(node, "a", batch), node.size("m"), depth)
    b = b or (*broadcast_from(node, "b", batch), depth, node.size("n"))
    return {"a": a, "b": b, "c": product_dims(a, b)}
