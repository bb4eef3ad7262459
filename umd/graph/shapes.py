"""The rules of each op: what makes a node well formed, and the dims of its outputs.

A rule takes the dims of each input by edge, and the node's attributes. It gives the dims of each output by edge, or
raises a `GraphError` that says what is contradictory. The parts of the rules are public too, for callers that have
no node yet, and for generators, which must also give dims to a malformed one.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from umd.files.errors import GraphError
from umd.graph.layout import Ints

EdgeDims = Mapping[str, Ints]
Attributes = Mapping[str, Any]

# A convolution's attributes that have a value for each spatial axis, and the least that each may be.
WINDOW = {"pre_padding": 0, "post_padding": 0, "stride": 1, "dilation": 1}
_TWO_OPERANDS = ("ADD", "SUB", "MUL", "DIV", "MIN_OP", "MAX_OP", "CMP_", "LOGICAL_AND", "LOGICAL_OR")


def broadcast(*shapes: Ints) -> Ints:
    """The dims that these broadcast to, as in NumPy. Where they clash, the first size other than 1 is taken."""
    dims = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis in range(-len(shape), 0):
            if dims[axis] == 1:
                dims[axis] = shape[axis]
    return tuple(dims)


def can_broadcast(*shapes: Ints) -> bool:
    dims = broadcast(*shapes)
    return all(shape[axis] in (1, dims[axis]) for shape in shapes for axis in range(-len(shape), 0))


def pointwise_operands(operation: str) -> tuple[str, ...]:
    """The input edges that a pointwise operation takes."""
    if operation.startswith(_TWO_OPERANDS) or operation.endswith("_BWD"):
        return ("in_0", "in_1")
    return ("in_0", "in_1", "in_2") if operation == "BINARY_SELECT" else ("in_0",)


def pointwise(inputs: EdgeDims, attributes: Attributes) -> EdgeDims:
    edges = pointwise_operands(attributes["operation"])
    if inputs.keys() != set(edges):
        raise GraphError(f"{attributes['operation']} takes {' and '.join(edges)}, found {', '.join(inputs)}")
    if not can_broadcast(*inputs.values()):
        raise GraphError("cannot broadcast dims " + " and ".join(str(list(inputs[edge])) for edge in edges))
    return {"out_0": broadcast(*inputs.values())}


def product_dims(a: Ints, b: Ints) -> Ints:
    """The dims of a matrix product. As in NumPy, a vector operand leaves out its M or its N."""
    columns = b[-1:] if len(b) > 1 else ()
    return (*broadcast(a[:-2], b[:-2]), *a[-2:-1], *columns)


def matmul(inputs: EdgeDims, attributes: Attributes) -> EdgeDims:
    a, b = inputs["a"], inputs["b"]
    if not (a and b and a[-1] == b[-2:][0] and can_broadcast(a[:-2], b[:-2])):
        raise GraphError(f"cannot multiply dims {list(a)} and {list(b)}: they must broadcast and end in M, K and K, N")
    return {"c": product_dims(a, b)}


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


def convolution_fwd(inputs: EdgeDims, attributes: Attributes) -> EdgeDims:
    x, w = inputs["x"], inputs["w"]
    convolution_groups(x, w)
    for name, least in WINDOW.items():
        found = list(attributes[name] or ())
        if len(found) != len(x) - 2 or min(found) < least:
            raise GraphError(f"{name} needs {len(x) - 2} values of {least} or more, found {found}")
    if attributes["conv_mode"] == "UNSET":
        raise GraphError("conv_mode is not set")
    # A graph may hold an empty result, though the builder makes none.
    extents = output_extents(x[2:], w[2:], *(attributes[name] for name in WINDOW), least=0)
    return {"y": (x[0], w[0], *extents)}


RULES = {"convolution_fwd": convolution_fwd, "matmul": matmul, "pointwise": pointwise}
