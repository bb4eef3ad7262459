"""A 25-clause rule on bound values, beside two JsonLogic engines, and what the rest of a match costs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import datalogic_py
from json_logic import jsonLogic

from benchmarks.measure import print_table, side_by_side
from umd import Graph, GraphBuilder, Match, Matcher
from umd.expr import lower_predicate
from umd.matching.search import Search

NODES = [
    {"id": "conv", "op": "convolution_fwd", "operands": {"x": "$x", "w": "$w"}, "results": {"y": "$acc"}},
    {"id": "add", "op": "pointwise", "operands": {"in_0": "$acc", "in_1": "$bias?"}, "results": {"out_0": "$sum"}},
    {"id": "relu", "op": "pointwise", "operands": {"in_0": "$sum"}, "results": {"out_0": "$y"}},
]
# Only operators that all three have.
CLAUSES = [
    {"==": ["$graph.node_count", 3]},
    {"==": ["$conv.conv_mode", "CROSS_CORRELATION"]},
    {"==": ["$conv.compute_data_type", "FLOAT"]},
    {"==": ["$add.operation", "ADD"]},
    {"==": ["$relu.operation", "RELU_FWD"]},
    "$acc.virtual",
    "$sum.virtual",
    {"!": "$y.virtual"},
    {"==": ["$x.rank", 4]},
    {"in": ["$x.dtype", ["HALF", "BFLOAT16"]]},
    {"==": ["$w.dtype", "$x.dtype"]},
    {"==": ["$y.dtype", "$x.dtype"]},
    {"or": [{"==": ["$bias.dtype", "FLOAT"]}, {"==": ["$bias.dtype", "$x.dtype"]}]},
    "$x.packed",
    "$w.packed",
    "$y.packed",
    {"==": ["$x.strides[1]", 1]},
    {"==": ["$w.dims[1]", "$x.dims[1]"]},
    {"==": ["$bias.dims[1]", "$y.dims[1]"]},
    {"<=": [1, "$w.dims[2]", 7]},
    {"<=": ["$conv.stride[0]", 2]},
    {"==": ["$conv.dilation[0]", 1]},
    {"<": [{"*": ["$x.dims[0]", "$x.strides[0]"]}, 2**31]},
    {"==": [{"%": ["$x.dims[1]", 8]}, 0]},
    {"==": [{"%": ["$y.dims[1]", "$kernel.tile_k"]}, 0]},
]
DESCRIPTOR = {
    "schema": "hipdnn.umd/v1",
    "id": "0c7e5b1d-92a4-4f6e-8d35-7ab1c4e09f28",
    "name": "convolution, bias and ReLU",
    "nodes": [{"kind": "op", **node} for node in NODES],
    "criteria": {"and": CLAUSES},
}
KERNEL = {"tile_k": 32}


def fused_layer(dtype: str) -> Graph:
    builder = GraphBuilder(dtype=dtype)
    x = builder.tensor("x", (32, 64, 56, 56), layout="nhwc")
    w = builder.tensor("w", (64, 64, 3, 3), layout="nhwc")
    builder.output(builder.relu(builder.add(builder.conv(x, w, padding=1), builder.tensor("bias", (1, 64, 1, 1)))))
    return builder.build()


def for_json_logic(written: Any, match: Match, data: dict[str, Any]) -> Any:
    """The rule as the peers run it fastest: over a flat dict that holds just the values it reads."""
    if isinstance(written, dict):
        return {op: for_json_logic(arguments, match, data) for op, arguments in written.items()}
    if isinstance(written, list):
        return [for_json_logic(each, match, data) for each in written]
    if not str(written).startswith("$"):
        return written
    name = written[1:].replace(".", "_").replace("[", "_").replace("]", "")
    data[name] = match[written]
    return {"var": name}


def compare(title: str, matcher: Matcher, graph: Graph, expected: bool) -> None:
    match, data = Matcher.from_json(DESCRIPTOR | {"criteria": True}).match(graph, KERNEL), {}
    rule = for_json_logic(DESCRIPTOR["criteria"], match, data)
    engine = datalogic_py.Engine()
    compiled, session = engine.compile(rule), engine.session()
    contenders: dict[str, Callable[[], object]] = {
        "ukd": partial(matcher.predicate, match.binding, KERNEL),
        "json-logic-qubit": partial(jsonLogic, rule, data),
        "datalogic-py, a dict": partial(compiled.evaluate, data),
        "datalogic-py, a dict in a session": partial(session.evaluate, compiled, data),
        "datalogic-py, data parsed beforehand": partial(session.evaluate_bool, compiled, datalogic_py.DataHandle(data)),
    }
    assert all(call() is expected for call in contenders.values())
    times = side_by_side(contenders, rounds=15)
    rows = [(name, time, time / times["ukd"]) for name, time in times.items()]
    print_table(title, ("Evaluator", "µs", "Times ukd's"), rows)


def main() -> None:
    matcher, graph = Matcher.from_json(DESCRIPTOR), fused_layer("HALF")
    compare(f"{len(CLAUSES)} clauses on bound values, accepted", matcher, graph, True)
    compare("The same, declined by the tenth clause", matcher, fused_layer("FLOAT"), False)
    stages = {
        "Find the 3-node pattern": lambda: next(iter(Search(matcher.pattern, graph, None))),
        "`Matcher.match`: gates, pattern and criteria": partial(matcher.match, graph, KERNEL),
        "Once: read and check the descriptor": partial(Matcher.from_json, DESCRIPTOR),
        "Once: lower the criteria": partial(lower_predicate, matcher.clauses),
    }
    print_table("The rest of a match", ("Stage", "µs"), side_by_side(stages).items())


if __name__ == "__main__":
    main()
