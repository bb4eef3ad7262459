"""The four lowerings against the interpreter, both against JsonLogic, and what must never change a verdict."""

import json
from contextlib import suppress
from pathlib import Path
from random import Random

import pytest
from hypothesis import given, note
from hypothesis import strategies as st
from json_logic import jsonLogic
from msgspec.structs import replace

from tests.umd.expr.generating import FORMS, PRESENCE, Writer, random_binding, random_kernel
from umd import DescriptorError, Graph, Matcher, UkdError
from umd.expr import (
    BOOL,
    INT,
    STRING,
    Interpreter,
    compile_expression,
    explain,
    lower_filter,
    lower_predicate,
    lower_rows,
    lower_values,
)
from umd.expr.core import CORE
from umd.expr.operators import OPERATORS
from umd.expr.tree import DEVICE_SLOT, walk
from umd.files import jsonc
from umd.matching.scope import Scope

pytestmark = pytest.mark.filterwarnings("error")

EXAMPLES = Path(__file__).parents[3] / "examples"
randoms = st.integers(0, 2**64).map(Random)


def test_every_operator_is_generated():
    assert {form[0] for forms in FORMS.values() for form in forms} | {"if", *PRESENCE} == {*OPERATORS, None}


def test_the_checker_builds_every_core_operation_and_no_node_holds_code():
    writer = Writer(Random(0))
    written = [writer.expression(kind, 3) for kind in [*FORMS] * 60]
    exprs = [*writer.compiled(written), compile_expression(["$native"], Scope(is_open=True))]
    nodes = list(walk([*exprs, compile_expression("$device.arch", Scope())]))
    assert {node.op for node in nodes} == CORE
    assert json.dumps([node.value for node in nodes])


@given(randoms)
def test_lowered_values_and_rows_equal_the_interpreter(random):
    writer = Writer(random)
    written = [writer.expression(kind, random.randrange(1, 4)) for kind in [*FORMS, "bool", "int"]]
    note(json.dumps([writer.lets, written]))
    exprs = writer.compiled(written)
    values, rows = lower_values(exprs), lower_rows(exprs)
    for _ in range(4):
        binding, kernels = random_binding(random), [random_kernel(random) for _ in range(3)]
        expected = [tuple(map(Interpreter(binding, kernel), exprs)) for kernel in kernels]
        assert repr([values(binding, kernel) for kernel in kernels]) == repr(rows(binding, kernels)) == repr(expected)
        for expr, value in zip(exprs, expected[0], strict=True):
            assert value is None or type(value) in expr.type


def classes_of(kernels, clauses):
    fields = sorted({field for clause in clauses for field in clause.kernel_fields})
    keys = [repr([kernel.get(field) for field in fields]) for kernel in kernels]
    others = [sum(1 << bit for bit, other in enumerate(keys) if other != key) for key in keys]
    return list(zip(kernels, others, strict=True))


@given(randoms)
def test_lowered_predicates_and_filters_equal_the_interpreter(random):
    writer = Writer(random)
    written = [writer.clause() for _ in range(4)]
    note(json.dumps([writer.lets, written]))
    a, b, c, d = writer.compiled(written, BOOL)
    for groups in [[a]], [[b]], [[c, d]], [[b], [], [d, a]]:
        clauses = [clause for group in groups for clause in group]
        predicate, keep = lower_predicate(clauses), lower_filter(groups)
        for _ in range(4):
            binding, kernels = random_binding(random), [random_kernel(random) for _ in range(4)]
            expected = [all(map(Interpreter(binding, kernel), clauses)) for kernel in kernels]
            assert [predicate(binding, kernel) for kernel in kernels] == expected
            alive, classes = random.randrange(16), [classes_of(kernels, group) for group in groups]
            assert keep(binding, classes, alive) == alive & sum(kept << bit for bit, kept in enumerate(expected))


@given(randoms)
def test_any_clause_that_is_not_true_can_be_explained(random):
    writer = Writer(random)
    evaluate = Interpreter(random_binding(random), random_kernel(random))
    for clause in writer.compiled([writer.clause() for _ in range(4)], BOOL):
        if not evaluate(clause):
            decline = explain(clause, evaluate)
            assert decline.is_unknown == (evaluate(clause) is None)
            assert not any(word in decline.clause for word in ("narrowed", "slot", "open_", "bounded", "reduce_"))


@given(randoms)
def test_making_a_value_unknown_never_turns_a_decline_into_an_accept(random):
    """Stronger: whatever is still known is unchanged."""
    writer = Writer(random, omitted=PRESENCE)
    values = lower_values(writer.compiled([writer.clause() for _ in range(4)], BOOL))
    for _ in range(4):
        binding, kernel = random_binding(random), random_kernel(random)
        before = values(binding, kernel)
        *head, op, x, b = binding
        fewer_attributes = replace(op, attributes=op.attributes | {random.choice(list(op.attributes)): None})
        weakened = [
            ([*head, op, x, None], kernel),
            ([*head, fewer_attributes, x, b], kernel),
            ([None if slot == DEVICE_SLOT else each for slot, each in enumerate(binding)], kernel),
            *((binding, {name: kernel[name] for name in kernel if name != unset}) for unset in kernel),
        ]
        for arguments in weakened:
            assert all(new is None or new is old for new, old in zip(values(*arguments), before, strict=True))


# fmt: off
SHARED_FORMS = {
    "bool": [
        *((op, "bool", "bool", "bool") for op in ("and", "or", "if")), ("!", "bool"), ("!!", "bool"),
        *((op, kind, kind) for op in ("==", "!=") for kind in ("bool", "int", "string")),
        *((op, "int", "int") for op in ("<", "<=", ">", ">=")), *((op, "int", "int", "int") for op in ("<", "<=")),
        ("<", "ratio", "int"), ("in", "int", "list"),
    ],
    "int": [
        *((op, "int", "int") for op in ("+", "-", "*", "min", "max")), ("+", "int", "int", "int"), ("-", "int"),
        ("%", "positive", "positive"), ("if", "bool", "int", "bool", "int", "int"),
    ],
    "ratio": [("/", "int", "positive")],
}
SHARED_LEAVES = {
    "bool": [True, False, "$flag"], "int": [-3, 0, 2, "$a", "$b"], "positive": [1, 3, "$size"], "ratio": [0.5],
    "string": ["HALF", "$type"], "list": [[0, 1, 2]],
}
# fmt: on


def shared_rule(random, kind, depth):
    """The same rule in our language and in JsonLogic. Their `%` differs on negative numbers."""
    if not depth or kind not in SHARED_FORMS:
        leaf = random.choice(SHARED_LEAVES[kind])
        return leaf, {"var": leaf[1:]} if str(leaf).startswith("$") else leaf
    op, *parameters = random.choice(SHARED_FORMS[kind])
    ours, theirs = zip(*(shared_rule(random, each, depth - 1) for each in parameters), strict=True)
    return {op: list(ours)}, {op: list(theirs)}


@given(
    randoms, st.integers(-9, 9), st.integers(-9, 9), st.integers(1, 9), st.booleans(), st.sampled_from(["HALF", "X"])
)
def test_both_equal_json_logic_where_nothing_is_unknown(random, a, b, size, flag, type):
    scope = Scope(symbols={"a": INT, "b": INT, "size": INT, "flag": BOOL, "type": STRING})
    data = {"a": a, "b": b, "size": size, "flag": flag, "type": type}
    for kind in SHARED_FORMS:
        ours, theirs = shared_rule(random, kind, 3)
        expr, binding = compile_expression(ours, scope), [None, None, data]
        assert lower_values([expr])(binding, {})[0] == Interpreter(binding)(expr) == jsonLogic(theirs, data), ours


ATTENTION = (EXAMPLES / "attention_fwd.umd.json").read_bytes()
GRAPH = Graph.load(EXAMPLES / "attention_fwd.json")
ODD_VALUES = [None, True, -1, 2**64, 1e308, "", "$", "$$", "$_", "$let", "$sdpa", "$q?", "any", "nhwc", [], {}, [[]]]


def loads_or_is_refused(path):
    with suppress(UkdError):
        match = Matcher.load(path).match(GRAPH, {"head_dim": 128, "block_kv": 64})
        assert match.bindings if match else match.reason


def members_of(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from members_of(value[key])


@given(randoms)
def test_a_mutated_descriptor_raises_only_our_own_errors(tmp_path_factory, random):
    source = jsonc.parse(ATTENTION)
    source["criteria"]["and"] = random.sample(source["criteria"]["and"], 6) + source["criteria"]["and"][1:3]
    for _ in range(random.randrange(1, 4)):
        (owner, key), (other, other_key) = random.choices(list(members_of(source)), k=2)
        value = owner.pop(key)
        if isinstance(owner, dict) and random.random() < 0.3:
            owner[random.choice([*OPERATORS, str(other_key)])] = value
        elif random.random() < 0.9:
            value = json.loads(json.dumps(random.choice([random.choice(ODD_VALUES), other, [value]])))
            owner.insert(key, value) if isinstance(owner, list) else owner.update({key: value})
    (file := tmp_path_factory.getbasetemp() / "mutated.umd.json").write_text(json.dumps(source))
    loads_or_is_refused(file)


@given(
    st.integers(0, len(ATTENTION)), st.integers(0, 9), st.binary(max_size=3) | st.text('{}[]",:/*\\u$').map(str.encode)
)
def test_mutated_text_raises_only_our_own_errors(tmp_path_factory, start, length, inserted):
    file = tmp_path_factory.getbasetemp() / "mutated.umd.json"
    file.write_bytes(ATTENTION[:start] + inserted + ATTENTION[start + length :])
    loads_or_is_refused(file)


def test_a_faulty_expression_raises_our_error():
    with pytest.raises(DescriptorError, match=r'\$sise is not known; did you mean "\$size"'):
        compile_expression("$sise", Scope(symbols={"size": INT}))
