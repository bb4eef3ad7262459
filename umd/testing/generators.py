"""Well-formed problems of the ops that ukd knows, and a guess for the others."""

import math
from collections.abc import Iterable

from umd.graph.shapes import WINDOW, broadcast, output_extent, pointwise_operands, product_dims
from umd.testing.choices import OFTEN, SOMETIMES
from umd.testing.sketch import Dims, Shapes, Sketch, generator

MOST_AXES = 12

# The values to try for each attribute of a window. The first is the simplest.
_WINDOW_OPTIONS = {
    "pre_padding": (0, 1, 1, 2, 3),
    "post_padding": (0, 1, 2),
    "stride": (1, 2, 2, 3),
    "dilation": (1, 2, 3, 2, 3, 100),
}
_ROW_STATISTICS = ("stats", "max", "sum_exp")


def from_registry(node: Sketch) -> Shapes:
    """Shapes for an op with no generator: all the same, until the search finds what else the criteria want."""
    edges = {**node.op.inputs, **node.op.outputs}
    dims = _common_dims(node, edges)
    return {
        name: (1,) if name in node.op.inputs and node.is_number(name) else dims
        for name, edge in edges.items()
        if not edge.vector and (not edge.optional or node.has(name))
    }


@generator("pointwise")
def pointwise(node: Sketch) -> Shapes:
    mode = node.attribute("operation")
    for name in node.op.attributes:
        if mode.endswith("_FWD") and name.startswith(mode.removesuffix("FWD").lower()):
            node.attribute(name, odds=OFTEN)
    edges = pointwise_operands(mode)
    full = _common_dims(node, edges)
    operands = {edge: node.given(edge) or ((1,) if node.is_number(edge) else full) for edge in edges}
    for edge in edges:
        if len(edges) > 1 and operands[edge] is full and not node.given(edge):
            operands[edge] = _broadcast_from(node, edge, full)
    return {**operands, "out_0": broadcast(*operands.values())}


@generator("matmul")
def matmul(node: Sketch) -> Shapes:
    a, b = _given(node, "a", least_rank=2), _given(node, "b", least_rank=2)
    settled = a or b
    batch = settled[:-2] if settled else node.sizes("batch", node.count("rank", (2, 3, 3, 4), most=MOST_AXES) - 2)
    depth = a[-1] if a else (b[-2] if b else node.size("k"))
    a = a or (*_broadcast_from(node, "a", batch), node.size("m"), depth)
    b = b or (*_broadcast_from(node, "b", batch), depth, node.size("n"))
    return {"a": a, "b": b, "c": product_dims(a, b)}


@generator("convolution_fwd", "convolution_bwd_data", "convolution_bwd_filter")
def convolution(node: Sketch) -> Shapes:
    given = _given(node, "x", least_rank=3)
    axes = len(given) - 2 if given else node.count("rank", (3, 4, 4, 4, 4, 5, 6), most=MOST_AXES) - 2
    groups = node.count("groups", (1, 2, 3, 4, 8, 17), odds=OFTEN)
    is_depthwise = node.pick("depthwise", (False, True), odds=SOMETIMES)
    if given:
        groups = math.gcd(groups, given[1] or 1)
        channels, batch = given[1] // groups, given[0]
    else:
        channels, batch = 1 if is_depthwise else node.size("channels"), node.size("batch")
    groups = groups if channels else 1
    filters = groups * node.size("filters") + node.defect("spare_filters", [1])

    extents, taps, results = zip(*(_window(node, axis, given) for axis in range(axes)), strict=True)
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


def _window(node: Sketch, axis: int, given: Dims | None) -> tuple[int, int, int]:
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
    else:
        extent = node.size(f"extent{axis}")
        # An empty input may give an empty result. Any other grows until the filter fits.
        extent = max(extent, dilation * (taps - 1) - pre - post + bool(extent))
    return extent, taps, max(output_extent(extent, taps, pre, post, stride or 1, dilation), 0)


@generator("sdpa_fwd", "sdpa_bwd")
def attention(node: Sketch) -> Shapes:
    given_q, given_k = (_given(node, edge, least_rank=4, most_rank=4) for edge in ("q", "k"))
    kv_heads = given_k[1] if given_k else node.count("kv_heads", (1, 2, 3, 4, 8))
    batch, heads, queries, depth = given_q or (
        node.size("batch"),
        kv_heads * node.count("heads_each", (1, 2, 3, 4), odds=OFTEN),
        node.size("queries"),
        node.size("depth"),
    )
    kv_heads = 0 if node.defect("no_kv_heads", [1]) else math.gcd(kv_heads, heads)
    keys = given_k[2] if given_k else (node.size("keys") if node.pick("cross", (False, True)) else queries)
    value_depth = node.size("value_depth") if node.pick("own_depth", (False, True), odds=SOMETIMES) else depth
    shapes: dict[str, Dims] = {
        **dict.fromkeys(("q", "dq"), (batch, heads, queries, depth)),
        **dict.fromkeys(("k", "dk"), (batch, kv_heads, keys, depth)),
        **dict.fromkeys(("v", "dv"), (batch, kv_heads, keys, value_depth)),
        **dict.fromkeys(("o", "do"), (batch, heads, queries, value_depth)),
        **dict.fromkeys(_ROW_STATISTICS, (batch, heads, queries, 1)),
        **dict.fromkeys(("attn_mask", "dbias", "dropout_mask", "rng_dump"), (batch, heads, queries, keys)),
        **dict.fromkeys(("seq_len_q", "seq_len_kv"), (batch, 1, 1, 1)),
    }
    node.dtypes |= dict.fromkeys(_ROW_STATISTICS, "FLOAT") | dict.fromkeys(("seq_len_q", "seq_len_kv"), "INT32")
    node.scratch = batch * heads * queries * keys
    edges = {**node.op.inputs, **node.op.outputs}
    found = {name: shapes.get(name, (1, 1, 1, 1)) for name in edges if not edges[name].optional or node.has(name)}
    if "attn_mask" in found:
        found["attn_mask"] = _broadcast_from(node, "attn_mask", found["attn_mask"])
    return found


def _given(node: Sketch, edge: str, least_rank: int, most_rank: float = math.inf) -> Dims | None:
    """The dims that an earlier node has settled, if the op can use their rank."""
    dims = node.given(edge)
    return dims if dims and least_rank <= len(dims) <= most_rank else None


def _common_dims(node: Sketch, edges: Iterable[str]) -> Dims:
    """The dims of the first edge that an earlier node has settled, or else any dims."""
    for edge in edges:
        if dims := node.given(edge):
            return dims
    return node.sizes("dim", node.count("rank", (1, 2, 2, 3, 4, 4, 4, 5, 6, 0), most=MOST_AXES))


def _broadcast_from(node: Sketch, edge: str, full: Dims) -> Dims:
    """Dims that broadcast to `full`."""
    per_channel = len(full) > 2 and node.pick(f"{edge}.per_channel", (False, True), odds=SOMETIMES)
    shrinks = [node.pick(f"{edge}.broadcast{axis}", (False, True), odds=SOMETIMES) for axis in range(len(full))]
    dims = tuple(1 if shrinks[axis] or (per_channel and axis != 1) else size for axis, size in enumerate(full))
    return dims[node.count(f"{edge}.missing_axes", (0, 1, 2), odds=SOMETIMES) :] or dims[-1:]
