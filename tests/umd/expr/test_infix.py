"""Infix: the JsonLogic that it stands for, where its faults are marked, and its limits."""

import json
import math
from itertools import product
from random import Random

import pytest

from tests.umd.expr.generating import FORMS, Writer, random_binding, random_kernel
from tests.umd.matching.writing import conv_relu, descriptor, faults, matcher, messages, nested, node
from umd import GraphBuilder, Matcher
from umd.expr import BOOL, INT, NOWHERE, Checker, Interpreter, expand, explain, infix
from umd.expr.tokens import MAX_BRACKETS, MAX_LENGTH
from umd.expr.tree import walk
from umd.files.diagnostics import Document, Place
from umd.matching.scope import Scope

pytestmark = pytest.mark.filterwarnings("error")

GRAPH = conv_relu()
A, B, D = {"var": "a"}, {"var": "b"}, {"var": "d"}
DEEP = "the expression is deeper than the limit of 64"
TOO_MANY = "the expressions hold more than the limit of 20,000 values"

# fmt: off
MEANINGS = {
    "3 <= $x.rank <= 5 and $x.dtype in ['FLOAT', \"HALF\"]":
        {"and": [{"<=": [3, "$x.rank", 5]}, {"in": ["$x.dtype", ["FLOAT", "HALF"]]}]},
    "1 < $a <= 3": {"and": [{"<": [1, "$a"]}, {"<=": ["$a", 3]}]},
    "$a != $b != $c": {"and": [{"!=": ["$a", "$b"]}, {"!=": ["$b", "$c"]}]},
    "$a == $b == $c == 1": {"==": ["$a", "$b", "$c", 1]},
    "not $a not in (1, 2)": {"!": [{"!": [{"in": ["$a", [1, 2]]}]}]},
    "$a + $b + $c": {"+": ["$a", "$b", "$c"]},
    "($a + $b) + $c": {"+": [{"+": ["$a", "$b"]}, "$c"]},
    "$a // 2 % 3 - -1": {"-": [{"%": [{"floor_div": ["$a", 2]}, 3]}, -1]},
    "-2 ** 0x10 / 1_000": {"/": [{"-": [{"pow": [2, 16]}]}, 1000]},
    "[-(3), -inf, true, False, .5, 1e3]": [{"-": [3]}, -math.inf, True, False, 0.5, 1000.0],
    "1 if $a else 2 if $b else 3": {"if": ["$a", 1, "$b", 2, 3]},
    "$x.dims[-1] * $x.dims[$i]": {"*": ["$x.dims[-1]", {"at": ["$x.dims", "$i"]}]},
    "$x.dims[2:] == $x.dims[:-1]": {"==": [{"slice": ["$x.dims", 2]}, {"slice": ["$x.dims", 0, -1]}]},
    "$graph.nodes[0].in.lambda": "$graph.nodes[0].in.lambda",
    "['$x', '= 1', 'é\\n\\'\\u00e9 # $']": ["$$x", "$= 1", "é\n'é # $"],
    "shape($x, [n, 'in', _, $rest])": {"shape": ["$x", ["n", "in", "_", "$rest"]]},
    "product($x.dims)\n\t+ $let.f($x, 2)": {"+": [{"*": ["$x.dims"]}, {"$let.f": ["$x", 2]}]},
    "all($x.dims, $_ > $_i)": {"all": ["$x.dims", {">": ["$_", "$_i"]}]},
    "any(d.packed for d in [$x])": {"some": [["$x"], {"var": "d.packed"}, "d"]},
    "[a * b for a, b in zip($p, $q)]": {"map": [{"zip": ["$p", "$q"]}, {"*": [A, B]}, ["a", "b"]]},
    "sum(d for d in $p if d > 1)": {"+": [{"map": ["$p", {"if": [{">": [D, 1]}, D, 0]}, "d"]}]},
    "none(a == b for a in $p for b in $q)": {"none": ["$p", {"some": ["$q", {"==": [A, B]}, "b"]}, "a"]},
}
# The criteria, the characters that are marked, and the start of the message.
FAULTS = [
    ("$x.rank == 4 and $x.dtype == 'FLOAT16'", "'FLOAT16'", '"FLOAT16" is not a data type'),
    ("because($x.packed, \"ée\u0301\\\\😀\") and $x.paked", "$x.paked", '$x has no field "paked"'),
    ("$x.dtype == HALF", "HALF", '"HALF" is neither a loop\'s variable nor a parameter; a reference starts with $'),
    ("all(dim > 0 for dims in $x.dims)", "dim", '"dim" is neither a loop\'s variable nor a parameter; did you mean'),
    ("all(t.paked for t in [$x, $w][0:])", "$x", "expected Int in an IntArray"),
    ("all(d.rank > 0 for d in $x.dims)", "d.rank", 'Int has no field "rank"'),
    ("all(a for a, b in $x.dims)", "a, b", "expected one name for each element"),
    ("all(True for a, a in enumerate($x.dims))", "a, a", '"a" cannot name a variable'),
    ("all(True for a in zip($x.dims, $w.dims))", "a", "the loop needs a list of 2 names"),
    ("all(True for a, b in zip([$x], $w.dims))", "zip([$x], $w.dims)", "beside a list of anything but Ints"),
    ("zip($x.dims) == [1]", "zip($x.dims)", '"zip" stands only as what a loop runs over'),
    ("[d for d in $x.dims if d > 1] == [2]", "d > 1", 'only all, any, none, sum and product take an "if" filter'),
    ("1 < $x.rank <= $x.dims", "$x.dims", 'expected a number for "<="'),
    ("True and (1 + $x.rank)", "1 + $x.rank", 'expected Bool for "and", but 1 + $x.rank is Int'),
    ("divisble(4, 2)", "divisble", '"divisble" is not an operator; did you mean "divisible"?'),
    ("__import__('os')", "__import__", '"__import__" is not an operator'),
    ("because(True, $x.dtype)", "$x.dtype", 'the second argument of "because" is a text'),
    ("$x.packed && True", "&&", '"&&" has no meaning here; write "and"'),
    ("$x.rank = 4", "=", '"=" has no meaning here; write "=="'),
    ("$x.rank ≤ 4", "≤", '"≤" has no meaning here'),
    ("1if True else 2", "1if", '"1if" is not a number'),
    ("$mask is None", "$mask is None", '"is" has no meaning here'),
    ("($x).packed", ".packed", "a field follows a reference or a name directly"),
    ("$x.dims[::2] == [1]", "2", "a slice has no step"),
    ("$x.dtype == f'{1}'", "f'{1}'", "\"f'{1}'\" is not one name"),
    ("$x.dtype == 'HALF", "'", "the string is never closed"),
    ("True and * 2", "*", "not an expression: invalid syntax"),
    ("min(1, (2", "(", "not an expression: '(' was never closed"),
    ("$let.f($x, 1)", "$let.f($x, 1)", "$let.f is called with (t), found 2 arguments"),
    ("$let.f", "$let.f", "$let.f is called with (t), found 0 arguments"),
]
HOLDING = [
    "all(t.dtype == $x.dtype for t in [$w, $y])",
    "all(not_present(t) or t.packed for t in [$x, $mask]) and any(t.packed for t in [$mask, $x])",
    "none(n.compute_data_type == 'INT8' for n in [$conv, $relu])",
    "all([$x, $w], $_.rank == 4 and $_.dims[$_i] in [2, 8])",
    "[t.dims[i] for i, t in enumerate([$x, $w])] == [2, 8]",
    "all(t.dims[0] == n for t, n in zip([$x, $w, $y], [2, 24]))",
    "all(value_or_default(t, 'HALF') == $x.dtype for t in [$kernel.a, $kernel.b])",
    "any($x.dtype == name for name in ['FLOAT', 'HALF'])",
    "[sum(a * b for b in $conv.stride) for a in $x.dims] == [6, 24, 15, 18]",
    "[i + a * b for i, (a, b) in enumerate(zip($x.dims, $conv.stride))] == [2, 17]",
    "all(a == b or a % b != 0 or b == 2 for a in $x.dims for b in $x.dims)",
    "all(d % 2 == 0 for d in $x.dims if d != 5) and product(d for d in $x.dims if d < 6) == 10",
    "not any(d > 8 for d in $x.dims) and none($x.dims, $_ == 7) and not any(True for d in $x.dims[9:])",
    "$x.dims[-3:-1] == [8, 5] and $x.dims[1:99] == $x.dims[1:] and len($x.dims[3:1]) == 0",
    "-7 % 3 == -1 and -7 // 2 == -4 and 2 ** -1 == 0.5",
    "$x.dtype == $w.dtype == 'HALF' == $y.dtype",
    "$y.n == 2 and $w.c == 8 and all(shape(t, [n, c, _, _]) for t in [$w, $y])",
    "$acc.q == 3 and $let.is_image($acc)",
    "[$let.scaled($conv.stride, d) for d in $x.dims] == [6, 24, 15, 18]",
    "$let.scaled($x.dims, $let.scaled([1], 2)) == 42",
    "range($x.rank) == [0, 1, 2, 3] and [$x.dims[i] for i in range(-2, 0)] == [5, 6]",
    "all(t.dtype in $let.floats for t in $let.io) and 'INT8' not in $let.floats",
    "$let.all_are([$x, $w], $let.floats) and not $let.all_are($let.io, ['FLOAT'])",
    "[t.dims[i] for i, t in enumerate($let.io)] == [2, 24]",
    "$y.batch == 2 and all(shape(t, [batch, _, _, _]) for t in $let.io)",
    "$let.larger.dims[0] == 24 and $let.all_are([$let.larger], ['HALF'])",
]
# fmt: on
LETS = {"is_image(t)": "= shape(t, [n, k, p, q])", "scaled(items, by)": "= sum(d * by for d in items)"}
LETS |= {"io": ["$x", "$y"], "floats": "= ['FLOAT', 'HALF']", "larger": "= $x if $x.numel > $w.numel else $w"}
LETS |= {"all_are(tensors, types)": "= all(t.dtype in types for t in tensors)"}


@pytest.mark.parametrize("text", MEANINGS)
def test_infix_stands_for_its_json_logic(text):
    assert json.dumps(expand(f"= {text}")) == json.dumps(MEANINGS[text])


@pytest.mark.parametrize("text", HOLDING)
def test_both_forms_hold_and_their_negation_does_not(text):
    plain_lets = {name: expand(written) for name, written in LETS.items()}
    short, plain = matcher(f"= {text}", let=LETS), matcher(expand(f"= {text}"), let=plain_lets)
    assert [clause.key for clause in short.clauses] == [clause.key for clause in plain.clauses]
    assert short.match(GRAPH)
    assert not matcher(f"= not ({text})", let=LETS).match(GRAPH).decline.is_unknown


@pytest.mark.parametrize(
    "criteria",
    [
        {"in": ["$x.dtype", "= ['HALF']"]},
        {"==": [{"+": "= [1, 2]"}, "= 1 + 2"]},
        {"all": ["= [$x, $w]", "= t.rank == 4", "t"]},
        {"all": ["= zip($x.dims, $x.dims)", "= a == b", ["a", "b"]]},
        {"==": ["$= 1", "= '= 1'"]},
    ],
)
def test_infix_stands_inside_json_logic(criteria):
    assert matcher(criteria).match(GRAPH)
    assert matcher(expand(criteria)).match(GRAPH)


@pytest.mark.parametrize("test", ["has_layout($x, 'contiguous')", "$x.stride_order == 'contiguous'", "$let.plain($x)"])
def test_contiguous_holds_at_any_rank(test):
    def accepts(dims, strides):
        builder = GraphBuilder()
        builder.output(builder.relu(builder.tensor("x", dims, strides=strides)))
        return bool(subject.match(builder.build()))

    lets = {"plain(t)": "= has_layout(t, 'contiguous')"}
    subject = matcher(f"= {test}", [node("n", "pointwise", {"in_0": "$x"})], let=lets)
    assert [accepts((5,), (1,)), accepts((2, 3, 4), (12, 4, 1)), accepts((2, 3), (1, 2))] == [True, True, False]


def test_a_matcher_without_a_pattern_may_loop_over_what_its_pack_binds():
    criteria = "= all(t.packed for t in [$q, $k]) and all([$q], has_layout($_, 'nhwc')) and $let.of_the_pack($q)"
    assert Matcher.from_json({**descriptor(criteria), "nodes": None}).symbols == {"$q.packed", "$k.packed", "$q"}


def test_a_matcher_without_a_pattern_may_loop_over_a_list_in_its_own_let_or_its_pack_s():
    criteria = "= all(t.packed for t in $let.own) and all(t.rank == 4 for t in $let.other) and 'HALF' in $let.types"
    assert "$k.packed" in Matcher.from_json({**descriptor(criteria, let={"own": ["$q", "$k"]}), "nodes": None}).symbols


def test_range_is_python_s_or_else_unknown():
    (expr,) = matcher(let={"r": "= range($kernel.a, $kernel.b)"}).lets.values()
    for a, b in product([-(2**63), -200, -65, -64, -3, 0, 2, 64, 65, 200, 2**63 - 1], repeat=2):
        expected = tuple(range(a, b)) if a >= -64 and b <= 64 else None
        assert Interpreter([], {"a": a, "b": b})(expr) == expected


@pytest.mark.parametrize(
    ("criteria", "message"),
    [
        ("len($let.io) == 2", 'expected IntArray for "len", but $let.io is a list for a loop or for `in`'),
        ("$x.dtype in $let.types", '"FLOAT16" is not a data type'),
        ("$let.first.rnk == 4", '$let.first has no field "rnk"; did you mean "rank"?'),
    ],
)
def test_what_a_let_holds_is_checked_where_it_is_used(criteria, message):
    (found,) = messages(descriptor(f"= {criteria}", let={"io": ["$x", "$y"], "types": ["FLOAT16"], "first": "$x"}))
    assert found.startswith(message)


@pytest.mark.parametrize("is_ascii", [True, False])
@pytest.mark.parametrize(("text", "marked", "message"), FAULTS)
def test_a_fault_is_marked_at_its_column(text, marked, message, is_ascii):
    source = descriptor(f"= {text}", let={"f(t)": True})
    fault = faults(json.dumps(source, indent=1, ensure_ascii=is_ascii))[0]
    line, marker = fault.excerpt.split("\n")
    assert fault.message.startswith(message)
    assert fault.path == "criteria"
    line = line.replace("😀", "..").replace("\u0301", "")  # They take two cells of a terminal, and none.
    assert line[marker.index("^") : len(marker)] == json.dumps(marked, ensure_ascii=is_ascii)[1:-1]


def test_a_fault_in_a_body_is_reported_once_even_if_nothing_calls_it():
    assert messages(descriptor("= all($x.paked for t in [$x, $w])", let={"f(t)": "= t.dims[0] + $y.rnk"})) == [
        '$x has no field "paked"; did you mean "packed"?',
        '$y has no field "rnk"; did you mean "rank"?',
    ]


@pytest.mark.parametrize(
    ("text", "at", "detail"),
    [
        ("$x.packed and $x.rank // 2 == 3 and False", "$x.rank", "$x.rank // 2 == 3 is false   $x.rank = 4"),
        ("0 < $x.rank <= 3", "$x.rank", "$x.rank <= 3 is false   $x.rank = 4"),
        ("4 == $x.rank == 3", "$x.rank", "$x.rank == 3 is false   $x.rank = 4"),
        ("all(t.dims[0] == 2 for t in [$x, $w])", "t.dims", "$w.dims[0] == 2 is false   $w.dims[0] = 24"),
        ("all(d < 2 for d in $conv.stride)", "all",
         "all(d < 2 for d in $conv.stride) is false   $conv.stride = [1, 2]"),
        ("$let.small($w)", "t.numel", "$w.numel < 9 is false (in $let.small($w))   $w.numel = 1728"),
        ("$let.first($w) < 9", "$let.first", "$let.first($w) < 9 is false   $let.first($w) = 24, $w = tensor \"w\""),
        ("$let.total($let.all) < 9", "$let.total",
         '$let.total($let.all) < 9 is unknown   $let.total($let.all) = unknown, $w = tensor "w", $mask = unknown'),
        ("because($x.packed and $w.rank < 4, 'no\\n2D')", "$w.rank", "no\\n2D: $w.rank < 4 is false   $w.rank = 4"),
        ("not_present($y) or because(False, 'no y')", "False", "no y: False is false"),
    ],
)  # fmt: skip
def test_a_decline_points_to_its_clause(text, at, detail):
    lets = {"small(t)": "= t.numel < 9", "first(t)": "= t.dims[0]"}
    lets |= {"all": ["$w", "$mask"], "total(tensors)": "= sum(t.numel for t in tensors)"}
    source = json.dumps(descriptor(f"= {text}", let=lets))
    decline = Matcher.from_json(source).match(GRAPH).decline
    assert (decline.where, decline.detail) == (f"<matcher>:1:{source.index(at) + 1}", detail)


def test_what_is_printed_parses_back_to_the_same_expression():
    for seed in range(60):
        writer = Writer(random := Random(seed))
        exprs = writer.compiled([writer.expression(kind, random.randrange(1, 4)) for kind in FORMS])
        again = writer.compiled([f"= {infix(expr)}" for expr in exprs])
        assert [(expr.key, infix(expr)) for expr in again] == [(expr.key, infix(expr)) for expr in exprs]
        evaluate = Interpreter(random_binding(random), random_kernel(random))
        if not evaluate(exprs[0]) and not (clause := explain(exprs[0], evaluate).clause).endswith("..."):
            assert evaluate(writer.compiled([f"= {clause}"], BOOL)[0]) is evaluate(exprs[0])


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"criteria": "= True" + " " * MAX_LENGTH}, "the infix is longer than the limit of 4,096 characters"),
        ({"criteria": "= " + "(" * (MAX_BRACKETS + 1)}, "brackets are nested deeper than the limit of 32"),
        *(({"criteria": f"= {part * (4000 // len(part))}1"}, DEEP) for part in ("-", "not ", "1-", "1**")),
        ({"criteria": "= $a" + "[$a]" * 1000}, DEEP),
        ({"criteria": "= all(True" + " for d in $a" * 300 + ")"}, DEEP),
        ({"criteria": "= " + nested(20, "0 < ({}) <= 1".format, "1")}, "the infix stands for more than the limit"),
        ({"criteria": "= " + nested(20, "True == ({}) == True".format, "True")}, TOO_MANY),
        ({"criteria": "= " + nested(20, "all({} for t in [$x, $w])".format, "True")}, TOO_MANY),
        ({"criteria": "= 0 < " + nested(20, "$let.f({})".format, "1"), "let": {"f(a)": "= a + a"}}, TOO_MANY),
        ({"let": {f"f{n}(a)": f"= $let.f{n - 1}(a) + $let.f{n - 1}(a)" if n else 1 for n in range(20)}}, TOO_MANY),
        ({"let": {"l": ["$x", "$let.l"]}, "criteria": "= all(shape(t, [n]) for t in $let.l)"}, "`let` names form"),
        ({"let": {"f(a)": "= $let.f(a + 1)"}}, "`let` names form a cycle: f -> f"),
        ({"criteria": "= all(True for [[[[a]]]] in $a)"}, "a loop has at most 16 names, in lists that nest 3 deep"),
        ({"let": {"f(a, a)": 1}}, '"a" cannot name a variable'),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_past_a_limit_is_refused(members, message):
    (found,) = set(messages(descriptor(**members)))
    assert found.startswith(message)


def test_mutated_infix_raises_only_our_own_errors():
    random, scope, accepted = Random(0), matcher().scope, 0
    sound = [*MEANINGS, *HOLDING, *(text for text, _, _ in FAULTS)]
    odd = [*"()[]{},.:'\"\\$#*-_ \n\0é\ud800", "lambda", " for ", " in ", " if ", "async ", "await ", "yield", "..."]
    for _ in range(1500):
        text, other = random.choices(sound, k=2)
        start, cut = random.randrange(len(text)), random.randrange(len(other))
        middle = random.choice([random.choice(odd), other[cut : cut + random.randrange(12)]])
        text = f"= {text[:start]}{middle}{text[start + random.randrange(3) :]}"
        checker = Checker(Scope(tensors=scope.tensors, nodes=scope.nodes), [])
        checker.declare_lets(LETS, NOWHERE)
        checker.declare_shapes(text)
        expr = checker.check(text, Place(Document("fuzzed", json.dumps([text]).encode())) / 0)
        assert all("^" in fault.excerpt for fault in checker.faults if fault.file == "fuzzed")
        if not checker.faults:
            accepted += 1
            assert checker.check(f"= {infix(expr)}").key == expr.key
            assert all(str(part.place) for part in walk([expr]))
    assert accepted > 10


def test_packs_share_a_let_only_where_it_means_the_same():
    engine, first, second = (Place(Document(name, b"{}")) for name in ("engine", "first", "second"))
    scope = matcher().scope

    def checked(pack, tile, kernel):
        checker = Checker(Scope(tensors=scope.tensors, kernel=kernel), [])
        checker.declare_lets({"own": "= $x.rank + $kernel.n", "top": "= $let.f(1)", "f(a)": "= a + $let.tile"}, engine)
        checker.declare_lets({"tile": tile}, pack)
        return {name: let.args[0] for name, let in checker.lets().items()}, checker.faults

    (one, _), (other, _) = checked(first, 10, {"n": INT}), checked(second, 20, {"n": INT})
    assert one["own"] is other["own"]
    assert [Interpreter([])(lets["top"]) for lets in (one, other)] == [11, 21]
    assert [len(checked(first, 10, {"m": INT})[1]) for _ in range(2)] == [1, 1]
