"""Up to each limit things work, and past it they are refused or declined. None of this may take long."""

import json

import pytest

from tests.umd.matching.writing import HEADER, conv_relu, descriptor, faults, matcher, messages, nested, node
from umd import DescriptorError, GraphBuilder, Matcher
from umd.expr import lower_rows
from umd.expr.checker import MAX_DEPTH
from umd.expr.fault_log import MAX_NODES
from umd.files import jsonc
from umd.files.diagnostics import MAX_FAULTS

pytestmark = pytest.mark.filterwarnings("error")

GRAPH = conv_relu()
TOO_DEEP = "the expression, with the `let` names it reads, is deeper than the limit of 64"
TOO_MANY = "the expressions hold more than the limit of 20,000 values"
TOO_COSTLY = "this could take more than the limit of 1,000,000 steps; nest fewer loops"
CAPPED = "the search stopped at its limit of 100,000 steps"

# Each keeps the value of what it wraps.
WRAPPERS = {
    "!!": ("$x.packed", lambda inner: {"!!": inner}),
    "and": ("$x.packed", lambda inner: {"and": [True, inner]}),
    "or": ("$x.packed", lambda inner: {"or": ["$mask.packed", inner]}),
    "==": ("$x.packed", lambda inner: {"==": [inner, "$x.packed"]}),
    "!=": ("$x.packed", lambda inner: {"!=": [inner, "$x.virtual"]}),
    "condition": ("$x.packed", lambda inner: {"if": [*["$x.virtual", False] * 5, inner, True, "$mask.packed"]}),
    "sum": ("$x.rank", lambda inner: {"+": [inner, *[0] * 5]}),
    "max": ("$x.rank", lambda inner: {"max": [inner, "$x.rank"]}),
    "%": ("$x.rank", lambda inner: {"%": [inner, 9]}),
    "default": ("$x.rank", lambda inner: {"value_or_default": ["$mask.rank", inner]}),
}


def under(frames, call):
    return under(frames - 1, call) if frames else call()


@pytest.mark.parametrize("name", WRAPPERS)
def test_the_deepest_expression_runs_and_is_explained_with_stack_to_spare(name):
    leaf, wrap = WRAPPERS[name]
    deepest = nested(MAX_DEPTH - 3, wrap, leaf)
    assert under(150, lambda: matcher({"==": [deepest, leaf]}).match(GRAPH))
    assert "is false" in under(150, lambda: matcher({"!=": [deepest, leaf]}).match(GRAPH).reason)
    assert messages(descriptor({"==": [wrap(deepest), leaf]})) == [TOO_DEEP]


def chain(length, step, first="$x.rank"):
    return {"a0": first} | {f"a{index + 1}": step(f"$let.a{index}") for index in range(length)}


@pytest.mark.parametrize("order", [1, -1])
def test_a_long_chain_of_lets_is_too_deep(order):
    lets = dict(list(chain(1000, lambda last: last).items())[::order])
    assert set(messages(descriptor(let=lets))) == {TOO_DEEP}


def test_a_diamond_of_lets_is_not_expanded():
    compiled = matcher({"==": ["$let.a28", "$kernel.a"]}, let=chain(28, lambda last: {"+": [last, last]}))
    match = compiled.match(GRAPH, {"a": 2**30})
    assert match and compiled.symbols
    assert lower_rows(compiled.clauses)(match.binding, [{"a": 1}]) == [(False,)]
    assert compiled.match(GRAPH, {"a": 1}).reason.endswith(f"$let.a28 = {2**30}, $kernel.a = 1")


def test_comparisons_of_open_types_do_not_double():
    criteria = nested(15, lambda inner: {"in": [{"if": [inner, "$kernel.a", "$kernel.b"]}, ["$kernel.a"] * 4]}, True)
    assert matcher(criteria).match(GRAPH, {"a": 1})


def test_a_long_if_is_a_table():
    table = [part for size in range(500) for part in ({"==": ["$x.numel", size]}, -size)]
    assert matcher({"==": [{"if": [*table, 0]}, -480]}).match(GRAPH)


@pytest.mark.parametrize(
    "number",
    [
        {"*": ["$x.numel", *[2**62] * 4000]},
        {"*": [["$x.numel", *[2**62] * 4000]]},
        nested(20, lambda inner: {"pow": [inner, 64]}, "$x.numel"),
        nested(20, lambda inner: {"pow": [9, inner]}, "$x.numel"),
    ],
    ids=["product", "reduction", "bases", "exponents"],
)
def test_huge_numbers_are_unknown(number):
    decline = matcher({">": [number, 0]}).match(GRAPH).decline
    assert decline.is_unknown
    assert len(decline.detail) < 500


def loops(depth, body):
    return nested(depth, lambda inner: {"all": ["$x.dims", inner]}, body)


def test_sugar_costs_what_its_author_wrote():
    assert matcher(loops(3, {"!=": ["$_", 0]})).match(GRAPH)


def test_loops_nest_three_deep():
    assert matcher(loops(3, {"!!": "$x.packed"})).match(GRAPH)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"criteria": loops(4, True)}, "loops over IntArrays are nested deeper than the limit of 3"),
        ({"criteria": loops(3, {"and": [True] * 4})}, TOO_COSTLY),
        ({"criteria": loops(2, {"in": ["$_", [0] * 4000]})}, TOO_COSTLY),
        ({"let": {"a": loops(3, True), "b": loops(3, False), "c": loops(3, True), "d": loops(3, True)}}, TOO_COSTLY),
        ({"criteria": {"all": [[0] * 65, True]}}, '"all" takes a list of at most 64 elements'),
        ({"criteria": {"and": [True] * 4097}}, '"and" takes 2 to 4096 arguments, found 4097'),
        ({"criteria": {"in": [1, [0] * (MAX_NODES + 9)]}}, TOO_MANY),
        ({"criteria": {"shape": ["$x", ["_"] * 65]}}, "a tensor has at most 64 axes, and there are 65 names"),
        ({"let": {f"a{index}": 1 for index in range(1025)}}, "expected at most 1024 entries, found 1025"),
        ({"nodes": [node(f"n{index}", "matmul") for index in range(33)]}, "expected at most 32 entries, found 33"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_past_a_limit_is_refused(members, message):
    assert messages(descriptor(**members)) == [message]


@pytest.mark.parametrize("opening", ["[", '["]",', "[ // ]\n"])
@pytest.mark.parametrize("depth", [jsonc.MAX_DEPTH, 600, 100_000])
def test_deep_json_is_refused(opening, depth):
    text = f'{{"_": 0, "criteria": {opening * depth}0{"]" * depth}}}'
    assert messages(text) == ["values are nested deeper than the limit of 200"]


def test_brackets_in_a_string_are_not_nesting():
    assert matcher(name="[" * 300 + "]" * 300).match(GRAPH)


def test_a_huge_file_is_refused(tmp_path):
    with (file := tmp_path / "huge.umd.json").open("wb") as stream:
        stream.truncate(4 * jsonc.MAX_BYTES)
    with pytest.raises(DescriptorError, match="larger than the limit of 64 MiB"):
        Matcher.load(file)


def test_checking_stops_after_many_faults():
    found = faults(descriptor({"and": [f"$let.name{index}" for index in range(4000)]}))
    assert len(found) == MAX_FAULTS + 1
    assert found[-1].message == "checking stopped after 200 faults"
    assert len(faults(json.dumps(HEADER | {f"k{index}": 0 for index in range(4000)}))) <= MAX_FAULTS + 1
    assert len(faults(descriptor(nodes=[0] * 20_000))) == MAX_FAULTS


def relus(count):
    builder = GraphBuilder()
    builder.output(nested(count, builder.relu, builder.tensor("x", (1,))))
    return builder.build()


def test_a_search_that_hits_its_cap_declines_and_says_so():
    unconnected = [node(f"n{index}", "pointwise") for index in range(12)]
    assert matcher(False, unconnected).match(relus(14)).decline.detail == CAPPED


def test_costly_criteria_use_up_the_search_sooner():
    criteria = {"and": [loops(3, {"!!": "$x.packed"}), False]}
    assert matcher(criteria, [node("n", "pointwise", {"in_0": "$x"})]).match(relus(14)).decline.detail == CAPPED


def test_the_longest_pattern_is_found_at_the_end_of_a_long_graph():
    nodes = [node(f"n{index}", "pointwise", {"in_0": f"$t{index}"}, {"out_0": f"$t{index + 1}"}) for index in range(32)]
    assert matcher({"!": "$t32.virtual"}, nodes).match(relus(300))["$n0"].name == "pointwise_268"


def test_the_widest_pattern_does_not_exhaust_the_stack():
    edges = [{f"edge{edge}": f"$t{index}_{edge}" for edge in range(64)} for index in range(31)]
    nodes = [node("first", "pointwise"), *(node(f"n{index}", "any", each) for index, each in enumerate(edges))]
    assert matcher(True, nodes).match(relus(32))
    assert matcher(False, nodes).match(relus(32)).decline.detail == CAPPED
