"""The rules of convolutions."""

from collections.abc import Mapping, Sequence

from umd.files.errors import GraphError
from umd.graph.layout import Ints
from umd.graph.shapes.common import Attributes, EdgeDims, require_dims, rule

# A convolution's attributes that have a value for each spatial axis, and the least that each may be.
WINDOW = {"pre_padding": 0, "post_padding": 0, "stride": 1, "dilation": 1}


def convolution_groups(x: Ints, w: Ints) -> int:
    """The number of groups, which follows from the dims. Raises a `GraphError` if x and w do not go together."""
    if len(x) < 3 or len(w) != len(x):
        raise GraphError(f"x {list(x)} and w {list(w)} need one rank, of 3 or more")
    groups = x[1] // w[1] if w[1] else 1
    if groups == 0 or groups * w[1] != x[1] or w[0] % groups:
        raise GraphError(f"the channels of x {list(x)} and w {list(w)} do not form whole groups")
    return groups


def output_extent(size: int, taps: int, pre: int, post: int, stride: int, dilation: int) -> int:
    """A convolution's result along one axis. It is below 1 if the filter does not fit."""
    return (size + pre + post - dilation * (taps - 1) - 1) // stride + 1


def output_extents(sizes: Ints, taps: Ints, *window: Sequence[int], least: int = 1) -> Ints:
    """A convolution's result along each spatial axis, given the attributes in `WINDOW`. None may be below `least`."""
    extents = tuple(map(output_extent, sizes, taps, *window))
    if 0 in taps or min(extents) < least:
        raise GraphError(f"the filter is empty, or larger than the padded input: {list(taps)} over {list(sizes)}")
    return extents


def per_axis(attributes: Attributes, minima: Mapping[str, int], axes: int) -> list[Ints]:
    """These attributes, each of which needs a value for every spatial axis, and none below its minimum."""
    for name, least in minima.items():
        found = list(attributes[name] or ())
        if len(found) != axes or min(found) < least:
            raise GraphError(f"{name} needs {axes} values of {least} or more, found {found}")
    return [attributes[name] for name in minima]


def _convolved_dims(x: Ints, w: Ints, attributes: Attributes) -> Ints:
    convolution_groups(x, w)
    window = per_axis(attributes, WINDOW, len(x) - 2)
    if attributes["conv_mode"] == "UNSET":
        raise GraphError("conv_mode is not set")
    # A graph may hold an empty result, though the builder makes none.
    return (x[0], w[0], *output_extents(x[2:], w[2:], *window, least=0))


@rule("convolution_fwd")
def convolution_fwd(inputs: EdgeDims, attributes: Attributes, declared: EdgeDims) -> EdgeDims:
    return {"y": _convolved_dims(inputs["x"], inputs["w"], attributes)}


@rule("convolution_bwd_data", "convolution_bwd_filter")
def convolution_bwd(inputs: EdgeDims, attributes: Attributes, declared: EdgeDims) -> EdgeDims:
    """The rule of both gradients. Several results may fit, so the declared one stands if its forward pass gives dy."""
    x, w = (declared["dx"], inputs["w"]) if "dx" in declared else (inputs["x"], declared["dw"])
    require_dims(inputs, "dy", _convolved_dims(x, w, attributes))
    return declared
