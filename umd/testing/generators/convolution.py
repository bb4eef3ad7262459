"""Problems of convolution, forward and backward."""

import math

from umd.graph.shapes.convolution import WINDOW, output_extent
from umd.testing.choices import OFTEN, SOMETIMES
from umd.testing.generators.common import MOST_AXES, given_dims
from umd.testing.sketch import Dims, Shapes, Sketch, generator

# The values to try for each attribute of a window. The first is the simplest.
_WINDOW_OPTIONS = {
    "pre_padding": (0, 1, 1, 2, 3),
    "post_padding": (0, 1, 2),
    "stride": (1, 2, 2, 3),
    "dilation": (1, 2, 3, 2, 3, 100),
}


@generator("convolution_fwd", "convolution_bwd_data", "convolution_bwd_filter")
def convolution(node: Sketch) -> Shapes:
    given = given_dims(node, "x", least_rank=3)
    dy = None if given else given_dims(node, "dy", least_rank=3)
    settled = given or dy
    axes = len(settled) - 2 if settled else node.count("rank", (3, 4, 4, 4, 4, 5, 6), most=MOST_AXES) - 2
    groups = node.count("groups", (1, 2, 3, 4, 8, 17), odds=OFTEN)
    is_depthwise = node.pick("depthwise", (False, True), odds=SOMETIMES)
    if given:
        groups = math.gcd(groups, given[1] or 1)
        channels, batch = given[1] // groups, given[0]
    else:
        groups = math.gcd(groups, dy[1] or 1) if dy else groups
        channels, batch = 1 if is_depthwise else node.size("channels"), dy[0] if dy else node.size("batch")
    groups = groups if channels else 1
    filters = (dy[1] if dy else groups * node.size("filters")) + node.defect("spare_filters", [1])

    extents, taps, results = zip(*(_window(node, axis, given, dy) for axis in range(axes)), strict=True)
    padding = zip(extents, node.attributes["pre_padding"], node.attributes["post_padding"], strict=True)
    node.scratch = batch * groups * channels * math.prod(map(sum, padding))
    if node.defect("no_axes", [1]):
        axes, extents, taps, results = 0, (), (), ()
    for name, least in WINDOW.items():
        length = axes + node.defect(f"{name}.length", (-1, 1), name)
        node.attributes[name] = (*node.attributes[name], least)[: max(length, 0)]
    x = (batch, groups * channels + node.defect("spare_channels", [1]), *extents)
    w, y = (filters, channels, *taps), (batch, filters, *results)
    shapes = {"x": x, "w": w, "y": y, "dx": x, "dw": w, "dy": y}
    return {edge: shapes[edge] for edge in (*node.op.inputs, *node.op.outputs)}


def _window(node: Sketch, axis: int, given: Dims | None, dy: Dims | None) -> tuple[int, int, int]:
    """The extents of the input, the filter and the result along one axis, whose attributes it appends."""
    found: list[int] = []
    for name, least in WINDOW.items():
        if name == "post_padding" and not node.pick("uneven", (False, True)):
            value = max(found[0], 0)
        else:
            odds = SOMETIMES if name == "dilation" else OFTEN
            value = node.count(f"{name}{axis}", _WINDOW_OPTIONS[name], odds=odds, topic=name)
        too_low = node.defect(f"{name}{axis}.too_low", (1, 2), name)
        found.append(least - too_low if too_low else value)
        node.attributes[name] = (*node.attributes.get(name, ()), found[-1])
    pre, post, stride, dilation = found
    taps = 0 if node.defect(f"no_taps{axis}", [1]) else node.count(f"taps{axis}", (1, 1, 2, 3, 3, 3, 5, 7, 11))
    if given:
        extent = given[2 + axis]
        taps = min(taps, 1 + max(extent + pre + post - 1, 0) // max(dilation, 1))
    elif dy:
        spare = node.count(f"spare{axis}", (0, 1, 2), odds=OFTEN, most=max(stride - 1, 0))
        extent = (dy[2 + axis] - 1) * stride + spare + dilation * (taps - 1) + 1 - pre - post
        # The filter grows until the input has room for the padding.
        more_taps = max(-((extent - 1) // max(dilation, 1)), 0)
        taps, extent = taps + more_taps, max(extent + more_taps * dilation, 0)
    else:
        extent = node.size(f"extent{axis}")
        # An empty input may give an empty result. Any other grows until the filter fits.
        extent = max(extent, dilation * (taps - 1) - pre - post + bool(extent))
    return extent, taps, max(output_extent(extent, taps, pre, post, stride or 1, dilation), 0)
