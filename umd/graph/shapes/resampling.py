"""The rules of resampling, which is max or average pooling."""

from umd.files.errors import GraphError
from umd.graph.layout import Ints
from umd.graph.shapes.common import Attributes, EdgeDims, require_dims, rule
from umd.graph.shapes.convolution import output_extents, per_axis

# The attributes that have a value for each spatial axis, and the least that each may be.
POOL = {"window": 1, "pre_padding": 0, "post_padding": 0, "stride": 1}


def pooled_dims(x: Ints, attributes: Attributes) -> Ints:
    if len(x) < 3:
        raise GraphError(f"dims {list(x)} need a rank of 3 or more")
    if attributes["resample_mode"] == "NOT_SET":
        raise GraphError("resample_mode is not set")
    axes = len(x) - 2
    return (*x[:2], *output_extents(x[2:], *per_axis(attributes, POOL, axes), (1,) * axes, least=0))


@rule("resample_fwd")
def resample_fwd(inputs: EdgeDims, attributes: Attributes, declared: EdgeDims) -> EdgeDims:
    return dict.fromkeys(declared, pooled_dims(inputs["x"], attributes))


@rule("resample_bwd")
def resample_bwd(inputs: EdgeDims, attributes: Attributes, declared: EdgeDims) -> EdgeDims:
    y = pooled_dims(declared["dx"], attributes)
    for edge in inputs:
        require_dims(inputs, edge, y)
    if attributes["resample_mode"] == "MAXPOOL" and "index" not in inputs:
        raise GraphError("max pooling needs the index that the forward pass gave")
    return declared
