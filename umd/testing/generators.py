"""Well-formed problems of the ops that ukd knows, and a guess for the others."""

import math
from collections.abc import Sequence
from itertools import zip_longest

from umd.testing.choices import OFTEN, SOMETIMES
from umd.testing.sketch import Dims, Shapes, Sketch, generator

MOST_AXES = 12

_TWO_OPERANDS = ("ADD", "SUB", "MUL", "DIV", "MIN_OP", "MAX_OP", "CMP_", "LOGICAL_AND", "LOGICAL_OR")
_WINDOW = {
    "pre_padding": (0, 1, 1, 2, 3),
    "post_padding": (0, 1, 2),
    "stride": (1, 2, 2, 3),
    "dilation": (1, 2, 3, 2, 3, 100),
}
_ROW_STATISTICS = ("stats", "max", "sum_exp")


def from_registry(node: Sketch) -> Shapes:
    """Shapes for an op with no generator: all the same, until the search finds what else the criteria want."""
    edges = {**node.op.inputs, **node.op.outputs}
    dims = next(filter(None, map(node.given, edges)), None) or _any_dims(node)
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
    count = 3 if mode == "BINARY_SELECT" else 2 if mode.startswith(_TWO_OPERANDS) or mode.endswith("_BWD") else 1
    edges = [f"in_{index}" for index in range(count)]
    full = next(filter(None, map(node.given, edges)), None) or _any_dims(node)
    operands = {edge: node.given(edge) or ((1,) if node.is_number(edge) else full) for edge in edges}
    for edge in edges if count > 1 else ():
        if operands[edge] is full and not node.given(edge):
            operands[edge] = _broadcast_from(node, edge, full)
    return {**operands, "out_0": _broadcast(*operands.values())}


@generator("matmul")
def matmul(node: Sketch) -> Shapes:
    a, b = ((dims if dims and len(dims) > 1 else None) for dims in map(node.given, "ab"))
    settled = a or b
    batch = settled[:-2] if settled else node.sizes("batch", node.count("rank", (2, 3, 3, 4), most=MOST_AXES) - 2)
    depth = a[-1] if a else b[-2] if b else node.size("k")
    a = a or (*_broadcast_from(node, "a", batch), node.size("m"), depth)
    b = b or (*_broadcast_from(node, "b", batch), depth, node.size("n"))
    return {"a": a, "b": b, "c": (*_broadcast(a[:-2], b[:-2]), a[-2], b[-1])}


@generator("convolution_fwd", "convolution_bwd_data", "convolution_bwd_filter")
def convolution(node: Sketch) -> Shapes:
    given = dims if (dims := node.given("x")) and len(dims) > 2 else None
    axes = len(given) - 2 if given else node.count("rank", (3, 4, 4, 4, 4, 5, 6), most=MOST_AXES) - 2
    groups = node.count("groups", (1, 2, 3, 4, 8, 17), odds=OFTEN)
    if given:
        groups = math.gcd(groups, given[1] or 1)
    is_depthwise = node.pick("depthwise", (False, True), odds=SOMETIMES)
    channels = given[1] // groups if given else 1 if is_depthwise else node.size("channels")
    groups = groups if channels else 1
    batch = given[0] if given else node.size("batch")
    filters = groups * node.size("filters") + node.defect("spare_filters", [1])

    extents, taps, results = zip(*(_window(node, axis, given) for axis in range(axes)), strict=True)
    padding = zip(extents, node.attributes["pre_padding"], node.attributes["post_padding"], strict=True)
    node.scratch = batch * groups * channels * math.prod(map(sum, padding))
    if node.defect("no_axes", [1]):
        axes, extents, taps, results = 0, (), (), ()
    for name, options in _WINDOW.items():
        length = axes + node.defect(f"{name}.length", (-1, 1), name)
        node.attributes[name] = (*node.attributes[name], options[0])[: max(length, 0)]
    x = (batch, groups * channels + node.defect("spare_channels", [1]), *extents)
    w, y = (filters, channels, *taps), (batch, filters, *results)
    shapes = {"x": x, "w": w, "y": y, "dx": x, "dw": w, "dy": y}
    return {edge: shapes[edge] for edge in (*node.op.inputs, *node.op.outputs)}


def _window(node: Sketch, axis: int, given: Dims | None) -> tuple[int, int, int]:
    """The extents of the input, the filter and the result along one axis, whose attributes it appends."""
    found: list[int] = []
    for name, options in _WINDOW.items():
        if name == "post_padding" and not node.pick("uneven", (False, True)):
            value = max(found[0], 0)
        else:
            odds = SOMETIMES if name == "dilation" else OFTEN
            value = node.count(f"{name}{axis}", options, odds=odds, topic=name)
        too_low = node.defect(f"{name}{axis}.too_low", (1, 2), name)
        found.append(options[0] - too_low if too_low else value)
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
    return extent, taps, max((extent + pre + post - dilation * (taps - 1) - 1) // (stride or 1) + 1, 0)


@generator("sdpa_fwd", "sdpa_bwd")
def attention(node: Sketch) -> Shapes:
    given_q, given_k = ((dims if dims and len(dims) == 4 else None) for dims in map(node.given, "qk"))
    kv_heads = given_k[1] if given_k else node.count("kv_heads", (1, 2, 3, 4, 8))
    batch, heads, queries, depth = given_q or (
        node.size("batch"),
        kv_heads * node.count("heads_each", (1, 2, 3, 4), odds=OFTEN),
        node.size("queries"),
        node.size("depth"),
    )
    kv_heads = 0 if node.defect("no_kv_heads", [1]) else math.gcd(kv_heads, heads)
    keys = given_k[2] if given_k else node.size("keys") if node.pick("cross", (False, True)) else queries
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


def _any_dims(node: Sketch) -> Dims:
    return node.sizes("dim", node.count("rank", (1, 2, 2, 3, 4, 4, 4, 5, 6, 0), most=MOST_AXES))


def _broadcast_from(node: Sketch, edge: str, full: Dims) -> Dims:
    """Dims that broadcast to `full`."""
    per_channel = len(full) > 2 and node.pick(f"{edge}.per_channel", (False, True), odds=SOMETIMES)
    dims = tuple(
        1
        if node.pick(f"{edge}.broadcast{axis}", (False, True), odds=SOMETIMES) or (per_channel and axis != 1)
        else size
        for axis, size in enumerate(full)
    )
    return dims[node.count(f"{edge}.missing_axes", (0, 1, 2), odds=SOMETIMES) :] or dims[-1:]


def _broadcast(*shapes: Sequence[int]) -> Dims:
    axes = zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in axes)[::-1]
