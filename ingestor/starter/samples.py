"""A small, well-formed graph for each op, from the op's generator."""

from itertools import cycle
from typing import Any

from msgspec.structs import replace

from umd import Graph, GraphBuilder
from umd.graph.registry import require_op
from umd.testing.choices import SIZES, Constants
from umd.testing.space import Setting, Space, one_node

# Left to itself, a generator makes one of everything. These are more usual, by the name of the choice.
_USUAL = {
    **dict.fromkeys(("window", "heads", "kv_heads", "experts", "sequences"), 2),
    "rank": 4,
    "taps": 3,
    "block_size": 32,
    "conv_mode": "CROSS_CORRELATION",
}


def sample_graph(op_name: str) -> Graph:
    op = require_op(op_name)
    if op.opcode == "custom_op":
        return _custom_graph()
    space = Space(one_node(op.opcode), Setting(), Constants(), malformed=False)
    values: dict[str, Any] = {}
    # One choice brings others with it, as a rank does its sizes, so they are settled one at a time.
    sizes = cycle((2, 8, 16, 32, 24, 12))
    while True:
        case = space.make(values)
        assert case, "a generator's usual choices give a graph"
        for name, choice in case.choices.items():
            usual = _USUAL.get(name.partition(".")[2].rstrip("0123456789"))
            if name not in values and (usual or choice.options is SIZES):
                values[name] = usual or next(sizes)
                break
        else:
            return replace(case.graph, name=op.opcode)


def _custom_graph() -> Graph:
    builder = GraphBuilder("custom_op")
    x, y = (builder.tensor(name, (8, 32)) for name in "xy")
    builder.node("custom_op", {"inputs": [x]}, {"outputs": [y]}, custom_op_id="sample")
    return builder.build()
