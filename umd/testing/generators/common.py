"""The parts that generators share, and the guess for an op that has none."""

import math
from collections.abc import Iterable

from umd.testing.choices import SOMETIMES
from umd.testing.sketch import Dims, Shapes, Sketch

MOST_AXES = 12


def from_registry(node: Sketch) -> Shapes:
    """Shapes for an op with no generator: all the same, until the search finds what else the criteria want."""
    edges = {**node.op.inputs, **node.op.outputs}
    dims = common_dims(node, edges)
    return {
        name: (1,) if name in node.op.inputs and node.is_number(name) else dims
        for name, edge in edges.items()
        if not edge.vector and (not edge.optional or node.has(name))
    }


def given_dims(node: Sketch, edge: str, least_rank: int, most_rank: float = math.inf) -> Dims | None:
    """The dims that an earlier node has settled, if the op can use their rank."""
    dims = node.given(edge)
    return dims if dims and least_rank <= len(dims) <= most_rank else None


def common_dims(node: Sketch, edges: Iterable[str]) -> Dims:
    """The dims of the first edge that an earlier node has settled, or else any dims."""
    for edge in edges:
        if dims := node.given(edge):
            return dims
    return node.sizes("dim", node.count("rank", (1, 2, 2, 3, 4, 4, 4, 5, 6, 0), most=MOST_AXES))


def broadcast_from(node: Sketch, edge: str, full: Dims) -> Dims:
    """Dims that broadcast to `full`."""
    per_channel = len(full) > 2 and node.pick(f"{edge}.per_channel", (False, True), odds=SOMETIMES)
    shrinks = [node.pick(f"{edge}.broadcast{axis}", (False, True), odds=SOMETIMES) for axis in range(len(full))]
    dims = tuple(1 if shrinks[axis] or (per_channel and axis != 1) else size for axis, size in enumerate(full))
    return dims[node.count(f"{edge}.missing_axes", (0, 1, 2), odds=SOMETIMES) :] or dims[-1:]
