"""umd.testing: the strategies, and the assertion that a matcher equals a predicate."""

import pytest
from hypothesis import find, given, settings
from hypothesis import strategies as st

from examples import attention_agrees
from ingestor.trial import TrialProblem
from umd import Graph, Matcher, UkdError
from umd.expr import Interpreter
from umd.graph import OPS
from umd.matching.search import Search
from umd.testing import accepted, assert_agrees, graphs, near_misses

ATTENTION = Matcher.load(attention_agrees.MATCHER)
KERNEL = {"head_dim": 128, "block_kv": 64}


def matcher_of(*clauses):
    node = {"kind": "op", "id": "mm", "op": "matmul", "operands": {"a": "$a", "b": "$b"}, "results": {"c": "$c"}}
    header = {"schema": "hipdnn.umd/v1", "id": "3f1c2a9e-7b44-4d0a-9c55-0e6a8d1b2c73", "name": "matmul"}
    return header | {"nodes": [node], "criteria": {"and": [{"==": ["$graph.node_count", 1]}, *clauses]}}


TILED = Matcher.from_json(matcher_of({"==": ["$a.dtype", "HALF"]}, {"divisible": ["$a.dims[-1]", 64]}))
INFIX = Matcher.from_json(
    matcher_of(
        "= because(all($let.is_tiled(t) for t in [$a, $b]) and $a.rank == $b.rank == 3, 'whole tiles')",
        "= any(d == 37 for d in $c.dims[:-2]) and none(p < q for p, q in zip($a.dims[1:], $b.dims[1:]))",
        "= all(any(d == e for e in $b.dims) for d in $a.dims[:1]) and has_layout($c, 'contiguous')",
    )
    | {"let": {"is_tiled(t)": "= t.dtype == 'HALF' and t.dims[-1] % 24 == 0 < t.numel"}}
)


def result_of(graph):
    return graph.tensors[graph.nodes[0].outputs["c"]]


def is_tiled(graph, tile=64, dtypes=("HALF",)):
    if len(graph.nodes) != 1:
        return False
    a = graph.tensors[graph.nodes[0].inputs["a"]]
    return a.dtype in dtypes and a.rank > 0 and a.dims[-1] % tile == 0


@pytest.mark.parametrize("op", OPS)
@settings(max_examples=3)
@given(data=st.data())
def test_every_op_has_graphs_that_survive_both_file_forms(op, data):
    graph = data.draw(graphs(op))
    assert [node.op for node in graph.nodes][:1] == [op]
    assert Graph.from_json(graph.to_json()) == graph == Graph.from_bytes(graph.to_bytes())


@settings(max_examples=100)
@given(graphs("convolution_fwd", "matmul", "pointwise", max_elements=5000))
def test_graphs_are_well_formed(graph):
    assert sum(tensor.numel for tensor in graph.tensors.values()) <= 5000
    if all(tensor.element_bytes for tensor in graph.tensors.values()):
        TrialProblem.prepare(graph)


@settings(max_examples=3)
@given(accepted(INFIX), near_misses(INFIX))
def test_the_search_sees_through_loops_and_parameters(graph, miss):
    assert INFIX.match(graph)
    assert 37 in result_of(graph).dims
    assert not INFIX.match(miss)


@settings(max_examples=20)
@given(accepted(ATTENTION, KERNEL))
def test_a_narrow_matcher_accepts_its_graphs(graph):
    assert ATTENTION.match(graph, KERNEL)


@settings(max_examples=20)
@given(near_misses(TILED))
def test_a_near_miss_fails_one_clause(graph):
    binding = next(iter(Search(TILED.pattern, graph, None)))
    assert [bool(Interpreter(binding)(clause)) for clause in TILED.clauses].count(False) == 1


@settings(max_examples=1)
@given(data=st.data())
def test_sizes_that_are_tied_to_each_other_are_solved_for(data):
    operands = {"operands": {"x": "$x", "w": "$w"}, "results": {"y": "$y"}}
    stem = matcher_of(
        {"==": ["$conv.stride", [2, 2]]},
        {"==": ["$conv.pre_padding", [3, 3]]},
        {"==": ["$w.dims", [64, 3, 7, 7]]},
        {"==": ["$y.dims[2]", 112]},
        {"==": ["$x.dims[2]", "$x.dims[3]"]},
        {"has_layout": ["$x", "nhwc"]},
    ) | {"nodes": [{"kind": "op", "id": "conv", "op": "convolution_fwd", **operands}]}
    matcher = Matcher.from_json(stem)
    assert matcher.match(data.draw(accepted(matcher)))["$y.dims[2]"] == 112


def test_hypothesis_shrinks_an_accepted_graph():
    graph = find(accepted(TILED), lambda graph: graph.outputs[0].numel > 1, settings=settings(max_examples=20))
    assert sum(tensor.numel for tensor in graph.tensors.values()) <= 2 * 64 + 64 + 2


def test_a_strategy_says_what_stops_it():
    with pytest.raises(UkdError, match=r"reads \$kernel.block_kv"):
        accepted(ATTENTION, {"head_dim": 128})
    with pytest.raises(UkdError, match="is not an op"):
        graphs("matmull")


def test_the_attention_example_agrees():
    assert_agrees(ATTENTION, attention_agrees.is_applicable, kernels=attention_agrees.KERNELS, graphs=400)


@pytest.mark.parametrize(
    ("predicate", "message"),
    [
        (lambda graph: is_tiled(graph, tile=32), r"declines .*= 32\) and the predicate accepts"),
        (lambda graph: is_tiled(graph, tile=128), "accepts and the predicate declines"),
        (lambda graph: is_tiled(graph, dtypes=("HALF", "FP8_E5M2")), "FP8_E5M2"),
        (lambda graph: is_tiled(graph) and result_of(graph).dims[-1:] != (777,), "777"),
        (lambda graph: is_tiled(graph) and 1 / result_of(graph).numel, "raises ZeroDivisionError"),
    ],
    ids=["looser", "stricter", "another type", "one value", "raises"],
)
def test_a_predicate_that_differs_is_caught(predicate, message):
    with pytest.raises(AssertionError, match=message):
        assert_agrees(TILED, predicate)


@pytest.mark.parametrize("count", [0, 3])
def test_a_short_search_still_tries_an_accepted_graph(count):
    with pytest.raises(AssertionError, match="accepts and the predicate declines"):
        assert_agrees(TILED, lambda graph: False, graphs=count)


def test_two_rules_that_accept_nothing_do_not_agree(monkeypatch):
    monkeypatch.setattr("umd.testing.explorer.PERSISTENT", 2)
    impossible = Matcher.from_json(matcher_of({"==": ["$a.rank", 2]}, {"==": ["$a.rank", 3]}))
    with pytest.raises(AssertionError, match="no graph was found that the matcher accepts"):
        assert_agrees(impossible, lambda graph: False)
