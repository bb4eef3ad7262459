"""Problems of quantizing and dequantizing by blocks."""

from umd.graph.shapes.block_scale import block_dims, scale_dims
from umd.testing.choices import OFTEN, SOMETIMES
from umd.testing.generators.common import MOST_AXES, given_dims
from umd.testing.sketch import Shapes, Sketch, generator


@generator("block_scale_quantize", "block_scale_dequantize")
def block_scale(node: Sketch) -> Shapes:
    given = given_dims(node, "x", least_rank=1)
    rank = len(given) if given else node.count("rank", (1, 2, 2, 3, 3, 4), most=MOST_AXES)
    size = node.count("block_size", (1, 2, 16, 32, 32, 32, 128), topic="block_size")
    later_axes = node.count("later_axes", (0, 1, 2), odds=OFTEN, most=rank - 1, topic="axis")
    is_quantize = "axis" in node.op.attributes
    if is_quantize:
        is_named = later_axes or node.pick("names_axis", (False, True))
        node.attributes |= {"block_size": size, "axis": rank - 1 - later_axes if is_named else None}
    else:
        others = (node.count(f"block{axis}", (1, 2, 32), odds=SOMETIMES) for axis in range(later_axes))
        node.attributes["block_size"] = (size, *others)
    block = block_dims((1,) * rank, node.attributes)

    x = given or node.sizes("dim", rank)
    # hipDNN's frontend quantizes whole blocks only.
    if not given and (is_quantize or not node.pick("short_block", (False, True), odds=SOMETIMES)):
        x = tuple(blocks * extent for blocks, extent in zip(scale_dims(x, block), block, strict=True))
    if node.defect("no_block", [1], "block_size"):
        node.attributes["block_size"] = 0 if is_quantize else (0,)
    node.dtypes |= {"y" if is_quantize else "x": "FP8_E4M3", "scale": "FP8_E8M0"}
    return {"x": x, "y": x, "scale": scale_dims(x, block)}
