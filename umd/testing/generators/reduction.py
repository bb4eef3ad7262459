"""Problems of reduction."""

from umd.testing.generators.common import MOST_AXES, given_dims
from umd.testing.sketch import Shapes, Sketch, generator


@generator("reduction")
def reduction(node: Sketch) -> Shapes:
    x = given_dims(node, "in", least_rank=1)
    x = x or node.sizes("dim", node.count("rank", (1, 2, 2, 3, 4, 5), most=MOST_AXES))
    # The simplest reduction is over the last axis alone.
    is_reduced = [node.pick(f"other{axis}", (False, True)) != (axis == len(x) - 1) for axis in range(len(x))]
    is_reduced[-1] |= not any(is_reduced)
    return {"in": x, "out": [1 if reduced else size for size, reduced in zip(x, is_reduced, strict=True)]}
