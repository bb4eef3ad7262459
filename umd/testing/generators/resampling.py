"""Problems of pooling, forward and backward."""

import math

from umd.graph.shapes.convolution import output_extent
from umd.graph.shapes.resampling import POOL
from umd.testing.choices import OFTEN
from umd.testing.generators.common import MOST_AXES, given_dims
from umd.testing.sketch import Dims, Shapes, Sketch, generator


@generator("resample_fwd", "resample_bwd")
def pooling(node: Sketch) -> Shapes:
    is_forward = node.op.opcode == "resample_fwd"
    given = given_dims(node, "x" if is_forward else "dy", least_rank=3)
    rank = len(given) if given else node.count("rank", (3, 4, 4, 4, 5), most=MOST_AXES)
    dims = given or node.sizes("dim", rank)
    windows = [_window(node, axis, dims, is_forward, bool(given)) for axis in range(2, rank)]
    extents, results = zip(*windows, strict=True)
    x, y = (*dims[:2], *extents), (*dims[:2], *results)
    node.scratch = math.prod(y) * math.prod(map(abs, node.attributes["window"]))
    for name, least in POOL.items():
        length = rank - 2 + node.defect(f"{name}.length", (-1, 1), name)
        node.attributes[name] = (*node.attributes[name], least)[:length]

    shapes = {"x": x, "y": y} if is_forward else {"dx": x, "dy": y}
    if node.attribute("resample_mode") == "MAXPOOL" and (not is_forward or node.has("index")):
        shapes["index"], node.dtypes["index"] = y, "INT32"
        if is_forward:
            node.attributes["generate_index"] = True
    return shapes


def _window(node: Sketch, axis: int, dims: Dims, is_forward: bool, is_given: bool) -> tuple[int, int]:
    """The extents of the input and the result along one axis, whose attributes it appends.

    `dims` are those of the input going forward, and of the result going backward.
    """
    size = dims[axis]
    window = node.count(f"window{axis}", (1, 2, 2, 3, 3, 5, 7), topic="window")
    stride = node.count(f"stride{axis}", (1, 2, 2, 3), odds=OFTEN, topic="stride")
    # Padding is narrower than the window, so that no window holds padding alone.
    pre = post = node.count(f"pre_padding{axis}", (0, 1, 1, 2), odds=OFTEN, most=window - 1, topic="pre_padding")
    if node.pick("uneven", (False, True)):
        post = node.count(f"post_padding{axis}", (0, 1, 2), odds=OFTEN, most=window - 1, topic="post_padding")
    if not is_forward:
        spare = node.count(f"spare{axis}", (0, 1, 2), odds=OFTEN, most=stride - 1)
        padded = (size - 1) * stride + window + spare
        if padded <= pre + post:
            pre = post = 0
        if padded < 0:
            window, padded = window - padded, 0
        size = padded - pre - post
    elif is_given:
        window = min(window, max(size + pre + post, 1))
    else:
        size = max(size, window - pre - post + bool(size) - 1)
    for name, value in zip(POOL, (window, pre, post, stride), strict=True):
        too_low = node.defect(f"{name}{axis}.too_low", (1, 2), name)
        node.attributes[name] = (*node.attributes.get(name, ()), POOL[name] - too_low if too_low else value)
    return size, max(output_extent(size, window, pre, post, stride, 1), 0)
