"""What is refused at load, and in which words."""

import json

import pytest

from tests.umd.matching.writing import CONV, HEADER, LOADER_HEADER, RELU, descriptor, faults, matcher, messages, node
from umd import Matcher

WHOLE = 'in a file without "schema", stride_order can only be compared whole, with a literal; add "schema"'
NOT_A_REFERENCE = 'is not a reference such as "$x.dims[0]"; write "$$" for a literal dollar'
NOT_HALF = '"FLOAT16" is not a data type; did you mean "HALF"?'


def shape(*names, tensor="$x"):
    return {"shape": [tensor, list(names)]}


# fmt: off
CRITERIA = [
    ("$x.rank", "expected Bool, but $x.rank is Int"),
    ({"+": ["$x.rank", 1]}, "expected Bool, but $x.rank + 1 is Int"),
    (None, 'null is not a value; test for one with "present" or "not_present"'),
    ({}, 'an operation is an object with one key, found none; join several with "and"'),
    ({"!": True, "!!": True}, 'an operation is an object with one key, found "!", "!!"; join several with "and"'),
    ({"var": "x.packed"}, '"var" is not used here; write the reference as a string, such as "$x.dtype"'),
    ({"divisble": [4, 2]}, '"divisble" is not an operator; did you mean "divisible"?'),
    ({"narrowed": [4, 2]}, '"narrowed" is not an operator'),
    ({"and": [True]}, '"and" takes 2 or more arguments, found 1'),
    ({"!": [True, True]}, '"!" takes 1 argument, found 2'),
    ({"<": [1, 2, 3, 4]}, '"<" takes 2 or 3 arguments, found 4'),
    ({">": [3, 2, 1]}, '">" takes 2 arguments, found 3'),
    ({"if": [True]}, '"if" takes 3 or more arguments, found 1'),
    ({"if": [True] * 4}, '"if" takes conditions and values in pairs, then an else value; found 4 arguments'),
    ({"if": [1, True, True]}, 'expected Bool for "if", but 1 is Int'),
    ({"if": [True, True, 1]}, 'the values of "if" share one type, and this is Int after Bool'),
    ({"value_or_default": ["$mask.packed", 0]},
     'the values of "value_or_default" share one type, and this is Int after Bool'),
    ({"!": 0}, 'expected Bool for "!", but 0 is Int'),
    ({"<": ["$x.packed", 1]}, 'expected a number for "<", but $x.packed is Bool'),
    ({"divisible": [{"/": [4, 2]}, 2]}, 'expected Int for "divisible", but 4 / 2 is Float'),
    ({"==": ["$x.packed", 1]}, '"==" cannot compare Bool with Int'),
    ({"==": ["$x.dims", "nchw"]}, '"==" cannot compare IntArray with a string'),
    ({"==": ["$x.dtype", "$relu.operation"]}, '"==" cannot compare DataType with PointwiseMode'),
    ({"==": ["$x.value_f32", "$x.stride_order"]}, '"==" cannot compare Float with IntArray'),
    ({"==": ["$conv", "$x"]}, 'expected a value or Tensor for "==", but $conv is a node'),
    ({"in": ["$x.rank", [4, "5"]]}, '"in" cannot compare Int with a string'),
    ({"in": ["$x.rank", 4]}, 'expected IntArray for "in", but 4 is Int'),
    ({"==": ["$x.dims", [1, 2.5]]}, "expected Int in an IntArray, but 2.5 is Float"),
    ({"all": ["$x.dims", "$_"]}, 'expected Bool for "all", but $_ is Int'),
    ({"==": ["$_i", 0]}, '$_i has a meaning only inside a loop that does not name its variables'),
    ({"present": 1}, '"present" takes references, such as "$bias"'),
    ({"<": [2**63, 0]}, "the number does not fit 64 bits"),
    ({"<": [float("nan"), 0]}, "NaN equals nothing, so it cannot be a literal"),
    ("$", f'"$" {NOT_A_REFERENCE}'),
    ("$mask?", f'"$mask?" {NOT_A_REFERENCE}'),
    ("$x.packed\n", f'"$x.packed\\n" {NOT_A_REFERENCE}'),
    ("$q.virtual", "$q is not bound by the pattern; its tensors are $x, $w, $acc, $mask, $other, $y"),
    ("$accu.virtual", '$accu is not bound by the pattern; did you mean "$acc"?'),
    ("$x.paked", '$x has no field "paked"; did you mean "packed"?'),
    ("$x.packed.really", 'Bool has no field "really"'),
    ("$x.rank[0]", "only an IntArray can be indexed, and this is Int"),
    ("$kernel.tile[0]", "only an IntArray can be indexed, and this is a scalar"),
    ({"all": ["$kernel.tile", True]}, 'expected IntArray for "all", but $kernel.tile is a scalar'),
    ("$kernel", "$kernel is not a value by itself"),
    ("$x.present", "$x is always bound; `present` is a field of an optional binding only"),
    ("$relu.present", 'a node has no `present` field; write {"present": "$relu"}'),
    ("$relu.operation.present", "$relu.operation is always set; `present` is a field of an optional attribute only"),
    ("$conv.strides", '$conv has no attribute "strides"; did you mean "stride"?'),
    ("$graph.nodes_count", '$graph has no field "nodes_count"; did you mean "node_count"?'),
    ("$device.warp", '$device has no field "warp"; did you mean "warp_size"?'),
    ("$let.missing", '$let has no name "missing"'),
    ({"==": ["$x.dtype", "FLOAT16"]}, NOT_HALF),
    ({"!=": ["FLOAT16", "$conv.compute_data_type"]}, NOT_HALF),
    ({"in": ["$x.dtype", ["FLOAT", "FLOAT16"]]}, NOT_HALF),
    ({"in": ["FLOAT16", ["$x.dtype", "$y.dtype"]]}, NOT_HALF),
    ({"==": ["$x.dtype", {"if": ["$x.packed", "FLOAT16", "FLOAT"]}]}, NOT_HALF),
    ({"==": [{"value_or_default": ["$mask.dtype", "FLOAT16"]}, "HALF"]}, NOT_HALF),
    ({"!=": [{"if": ["$x.packed", "$x.dtype", "HALF"]}, "FLOAT16"]}, NOT_HALF),
    ({"==": [{"if": ["$x.packed", "FLOAT16", "$x.dtype"]}, "FLOAT"]}, NOT_HALF),
    ({"in": [{"if": ["$x.packed", {"if": [True, "$x.dtype", "FLOAT16"]}, "HALF"]}, ["FLOAT"]]}, NOT_HALF),
    ({"==": [{"value_or_default": ["$kernel.type", "FLOAT16"]}, "$x.dtype"]}, NOT_HALF),
    ({"==": [{"value_or_default": ["$kernel.type", "$x.dtype"]}, "FLOAT16"]}, NOT_HALF),
    ({"==": [{"if": [True, "$x.stride_order", [0, 1]]}, "NHWC"]}, '"NHWC" is not a layout; did you mean "nhwc"?'),
    ({"has_layout": ["$x", {"if": [True, "$w.stride_order", [1, 2]]}]},
     "an axis order holds each of 0 to 1 once, and [1, 2] does not"),
    ({"==": ["$relu.operation", "add"]}, '"add" is not a PointwiseMode; did you mean "ADD"?'),
    (shape("n", "n"), 'the name "n" is repeated'),
    (shape("n", "rank"), '"rank" is already a field of every tensor'),
    (shape("$rest", "n"), 'the capture "$rest" must come last'),
    (shape("n", "$w"), 'the capture "$w" has a name that is taken'),
    (shape("n", 3), 'expected a list of names, found ["n", 3]'),
    (shape("n", tensor="$x.dims"), 'expected Tensor for "shape", but $x.dims is IntArray'),
    (shape("n", tensor={"if": [True, "$x", "$y"]}), '"shape" names the axes of a pattern\'s variable, such as "$x"'),
    ({"or": [shape("n", "c"), shape("c")]}, '"c" already names axis 1 of $x'),
    ({"and": [shape("$rest"), shape("$rest", tensor="$y")]}, '"$rest" already names axis 0 of $x'),
    ({"and": [shape("cols"), {"==": ["$x.col", 1]}]}, '$x has no field "col"; did you mean "cols"?'),
    ({"==": ["$x.stride_order", "NHWC"]}, '"NHWC" is not a layout; did you mean "nhwc"?'),
    ({"==": ["$x.stride_order", [0, 1, 1]]}, "an axis order holds each of 0 to 2 once, and [0, 1, 1] does not"),
    ({"has_layout": ["$x", [1, 2]]}, "an axis order holds each of 0 to 1 once, and [1, 2] does not"),
    ({"has_layout": ["$x", 4]}, "expected IntArray or a layout's name, but 4 is Int"),
    *((test, '"contiguous" takes its rank from one reference, as in has_layout($x, "contiguous")') for test in [
        {"in": ["contiguous", ["$x.stride_order", "$w.stride_order"]]},
        {"has_layout": [{"if": [True, "$x", "$w"]}, "contiguous"]},
        {"has_layout": ["$x", {"if": [True, "$w.stride_order", "contiguous"]}]},
    ]),
    ({"and": [{"in": ["$x.stride_order", ["nhwc"]]}, shape("n", "c", "w")]},
     '"nhwc" has rank 4, but `shape` gives the tensor rank 3'),
]
LETS = [
    ({"a": "$let.a"}, "`let` names form a cycle: a -> a"),
    ({"a": "$let.b", "b": {"!": "$let.c"}, "c": "$let.b"}, "`let` names form a cycle: b -> c -> b"),
    ({"unread": {"!": 1}}, 'expected Bool for "!", but 1 is Int'),
    ({"a": {"all": ["$x.dims", "$let.b"]}, "b": {">": ["$_", 0]}},
     '$_ has a meaning only inside a loop that does not name its variables'),
    ({"type": "FLOAT16", "fits": {"==": ["$x.dtype", "$let.type"]}}, NOT_HALF),
    ({"type": "$x.dtype", "fits": {"==": ["$let.type", "FLOAT16"]}}, NOT_HALF),
    ({"type": {"if": [True, "$x.dtype", "FLOAT16"]}, "fits": {"==": ["$let.type", "HALF"]}}, NOT_HALF),
    ({"a b": 1}, 'expected a name of letters, digits and underscores, or one with up to 16 parameters, '
                 'such as "f(a, b)", found "a b"'),
]
PATTERNS = [
    ([], "expected at least 1 entry, found 0"),
    ([CONV | {"kind": "tensor"}], 'expected "op" or "tail", found "tensor"'),
    ([{"id": "conv", "op": "matmul"}], '"kind" is required'),
    ([CONV | {"optinal": False}], 'unknown key "optinal"; did you mean "optional"?'),
    ([CONV | {"op": 3}], "expected a string or an object, found 3"),
    ([CONV | {"op": "convolution_f"}], '"convolution_f" is not an op; did you mean "convolution_fwd"?'),
    ([CONV | {"op": {"one_of": ["convolution_fwd", "zzz"]}}], '"zzz" is not an op; `ukd ops` lists them'),
    ([CONV | {"op": {"one_of": []}}], "expected at least 1 entry, found 0"),
    ([node("a", {"one_of": ["matmul", "convolution_fwd"]}, {"x": "$x"})],
     'convolution_fwd or matmul has no operand "x"; it has none'),
    ([node("a", "any")], 'the first node cannot be "any"; the search starts from its op'),
    ([CONV, node("a", "any", {"in": "$acc?"})], 'the edges of "any" are matched by membership; write "$acc"'),
    ([node("a", "matmul", {"c": "$c"})], 'matmul has no operand "c"; it has a, b'),
    ([node("a", "pointwise", {}, {"out": "$y"})], 'pointwise has no result "out"; did you mean "out_0"?'),
    ([node("a", "pointwise", {"in_1": "$b"})], 'the edge "in_1" is optional; write "$b?"'),
    ([node("a", "pointwise", {"in_0": "$b?"})], 'the edge "in_0" is required; write "$b"'),
    ([node("a", "pointwise", {"in_0": "b"})], 'expected a variable such as "$x", found "b"'),
    ([CONV, RELU | {"results": {"out_0": "$acc"}}], '$acc is already a result of "conv"'),
    ([CONV, RELU | {"id": "conv"}], 'the node id "conv" is repeated'),
    ([CONV | {"id": "x"}], '"x" names both a node and a variable'),
    ([CONV | {"id": "graph"}], '"graph" is reserved, and cannot name a node or a variable'),
    *(([node("a", "matmul", {"a": f"${name}"})], f'"{name}" is reserved, and cannot name a node or a variable')
      for name in ("kernel", "device", "let", "_")),
    ([CONV | {"optional": True}], "the first node cannot be optional"),
    ([CONV, node("mm", "matmul", {"a": "$a"}, {"c": "$c"}, optional=True)],
     "an optional node needs an operand and a result, one of them shared with an earlier node"),
]
MEMBERS = [
    ({"schema": "hipdnn.umd/v2"}, 'expected "hipdnn.umd/v1", found "hipdnn.umd/v2"'),
    ({"schema": "hipdnn.udd/v1"}, 'expected "hipdnn.umd/v1", found "hipdnn.udd/v1"'),
    ({"id": "conv"}, 'expected a UUID, found "conv"'),
    ({"name": 3}, "expected a string, found 3"),
    *(({key: text}, f'expected a string "major.minor", found {json.dumps(text)}')
      for key in ("version", "sdk_version", "revision") for text in ("1", "1.0.0", "+1.0", "1.0\n")),
    *(({key: 1.0}, 'expected a string "major.minor", found 1.0') for key in ("version", "sdk_version", "revision")),
    *(({"version": text}, f"version {text} is not supported; the newest is 1.0") for text in ("1.1", "2.0", "0.9")),
    *(({"sdk_version": text}, f"sdk_version {text} is not supported; the newest is 1.6")
      for text in ("1.7", "1.10", "2.0", "0.4")),
    ({"allow_override_shape": "yes"}, 'expected true or false, found "yes"'),
    ({"lets": {}}, 'unknown key "lets"; did you mean "let"?'),
    ({"match_symbol": "f"}, 'a matcher has exactly one of "criteria" and "match_symbol"'),
    ({"scope": "graph"}, '"scope" belongs to the form without "schema"; remove it'),
]
LOADER_FORM = [
    ({}, 'a matcher has exactly one of "criteria" and "match_symbol"'),
    ({"criteria": True, "scope": "node"}, 'expected "graph" or "kernel", found "node"'),
    ({"criteria": True, "scope": None},
     'a matcher needs "scope", as in the form of hipDNN\'s loader, or "schema": "hipdnn.umd/v1"'),
    ({"criteria": True, "nodes": [CONV]}, 'a pattern needs "schema": "hipdnn.umd/v1"'),
    ({"criteria": "$let.a", "let": {"a": "$kernel.fast"}}, '"scope" is "graph", but the criteria read $kernel.fast'),
    ({"criteria": {"and": []}}, '"and" takes 1 or more arguments, found 0'),
    ({"criteria": {"==": ["$x.stride_order[0]", 3]}}, WHOLE),
    ({"criteria": {"in": [3, "$x.stride_order"]}}, WHOLE),
    ({"criteria": {"all": ["$x.stride_order", True]}}, WHOLE),
    ({"criteria": {"==": ["$x.stride_order", [3, "$x.rank", 1, 0]]}}, WHOLE),
    ({"criteria": shape("$x")}, 'the capture "$x" has a name that is taken'),
]
# fmt: on

CASES = [
    *((descriptor(criteria), message) for criteria, message in CRITERIA),
    *((descriptor(let=lets), message) for lets, message in LETS),
    *((descriptor(nodes=nodes), message) for nodes, message in PATTERNS),
    *((descriptor(**members), message) for members, message in MEMBERS),
    *((LOADER_HEADER | members, message) for members, message in LOADER_FORM),
    ({"schema": HEADER["schema"], "id": HEADER["id"], "criteria": True}, '"name" is required'),
    ({"schema": HEADER["schema"], "name": "", "criteria": True}, '"id" is required'),
    (descriptor("$conv.stride", [CONV | {"op": "zzz"}]), '"zzz" is not an op; `ukd ops` lists them'),
]


@pytest.mark.parametrize(("source", "message"), CASES, ids=[message for _, message in CASES])
def test_one_fault_gives_one_message(source, message):
    assert messages(source) == [message]


@pytest.mark.parametrize("members", [{"version": "01.00"}, {"sdk_version": "1.04"}, {"revision": "7.12"}])
def test_versions_are_compared_as_numbers(members):
    assert matcher(**members).diagnostics == []


def test_one_of_offers_only_the_attributes_that_its_members_share():
    nodes = [node("op", {"one_of": ["convolution_fwd", "pointwise"]})]
    assert messages(descriptor("$op.stride", nodes)) == ['$op has no attribute "stride"; it has compute_data_type']


def test_captures_that_name_each_other_do_not_recurse():
    criteria = {"and": [shape("$b", tensor="$a"), shape("$a", tensor="$b")]}
    assert messages(HEADER | {"criteria": criteria})


FAULTY = """{
  "schema": "hipdnn.umd/v1", "id": "5d0c8a52",
  "name": "five faults", "sdk_version": 1.2,
  "nodse": [{"kind": "op", "id": "conv", "op": "convolution_fwd", "operands": {"x": "$x"}}],
  "criteria": {"and": [ // "a comment", [with brackets
    {"==": ["$x.dtype", "FLOAT16"]},
\t{"<": ["$x.rnak", /* six */ 6]},
  ]}
}"""


def test_a_line_that_fits_is_shown_from_its_start():
    (*_, fault) = faults(FAULTY.replace('"$x.rnak"', " " * 75 + '"$x.rnak"'))
    line, marker = fault.excerpt.splitlines()
    assert line.startswith('   7 |  {"<": [')
    assert line.index('"$x.rnak"') == marker.index("^")


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_every_fault_is_reported_at_once_with_its_place(newline):
    found = faults(FAULTY.replace("\n", newline))
    assert [(fault.line, fault.path) for fault in found] == [
        (2, "id"),
        (3, "sdk_version"),
        (4, "nodse"),
        (6, "criteria.and[0].==[1]"),
        (7, "criteria.and[1].<[0]"),
    ]
    assert str(found[3]).splitlines() == [
        f"<matcher>:6: error: {NOT_HALF} (at criteria.and[0].==[1])",
        '   6 |     {"==": ["$x.dtype", "FLOAT16"]},',
        "     |                         ^^^^^^^^^",
    ]


def test_an_excerpt_of_a_long_line_still_marks_the_fault():
    (fault,) = faults(descriptor({"and": [True] * 100 + ["$nothing"] + [True] * 100}))
    shown, marker = fault.excerpt.splitlines()
    assert shown[marker.index("^") : len(marker)] == '"$nothing"'
    assert len(shown) < 120


def test_a_matcher_with_no_pattern_leaves_references_to_its_pack():
    assert Matcher.from_json(HEADER | {"criteria": {"and": ["$x.packed", "$let.fits"]}}).diagnostics == []
