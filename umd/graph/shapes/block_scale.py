"""The rules of quantizing and dequantizing with one scale for each block of elements."""

from umd.files.errors import GraphError
from umd.graph.layout import Ints
from umd.graph.shapes.common import Attributes, EdgeDims, require_dims, rule


def block_dims(x: Ints, attributes: Attributes) -> Ints:
    """A block's extent on each axis. Quantizing names one axis, and dequantizing lists sizes for the last axes."""
    sizes = attributes["block_size"]
    if "axis" in attributes:
        axis = len(x) - 1 if attributes["axis"] is None else attributes["axis"]
        if not 0 <= axis < len(x):
            raise GraphError(f"x {list(x)} has no axis {axis}")
        sizes = (sizes, *(1 for _ in x[axis + 1 :]))
    if not sizes or len(sizes) > len(x) or min(sizes) < 1:
        raise GraphError(f"cannot divide x {list(x)} into blocks of {attributes['block_size']}")
    return (*(1 for _ in x[len(sizes) :]), *sizes)


def scale_dims(x: Ints, block: Ints) -> Ints:
    """The number of blocks on each axis. The last block may be short."""
    return tuple(-(-size // extent) for size, extent in zip(x, block, strict=True))


@rule("block_scale_quantize")
def quantize(inputs: EdgeDims, attributes: Attributes, declared: EdgeDims) -> EdgeDims:
    x = inputs["x"]
    return {"y": x, "scale": scale_dims(x, block_dims(x, attributes))}


@rule("block_scale_dequantize")
def dequantize(inputs: EdgeDims, attributes: Attributes, declared: EdgeDims) -> EdgeDims:
    x = inputs["x"]
    require_dims(inputs, "scale", scale_dims(x, block_dims(x, attributes)))
    return {"y": x}
