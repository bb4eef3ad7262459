"""What each reference and operator gives, from the interpreter and from lowered code alike."""

import json
import math

import pytest
from msgspec.structs import replace

from tests.umd.matching.writing import LOADER_HEADER, conv_relu, matcher, node
from umd import GraphBuilder, Matcher
from umd.expr import INT, Interpreter, compile_expression, lower_values
from umd.expr.tree import FIRST_PATTERN_SLOT, SYMBOLS_SLOT
from umd.graph import OPS
from umd.matching.device import DeviceFacts
from umd.matching.scope import NodeVariable, Scope, Variable

GRAPH = conv_relu()
DEVICE = DeviceFacts(arch="gfx942:sramecc+:xnack-", cu_count=304, warp_size=64, peak_memory_bandwidth=5.3e12)
MAX, MIN = 2**63 - 1, -(2**63)
KERNEL = {"zero": 0, "one": 1, "seven": 7, "minus_7": -7, "max": MAX, "min": MIN, "half": 0.5, "huge": 1e308}
KERNEL |= {"tenth": 0.1, "next": 0.10000001}
KERNEL |= {"name": "abc", "dollar": "$x", "flag": True, "null": None, "array": (1, 2)}
TRUE, FALSE, UNKNOWN = "$x.packed", "$x.virtual", "$mask.packed"
INFINITY = "$relu.relu_upper_clip"

# fmt: off
REFERENCES = [
    ("$x.uid", 0), ("$x.rank", 4), ("$x.dims", (2, 8, 5, 6)), ("$x.dims[1]", 8), ("$x.dims[-1]", 6),
    ("$x.strides", (240, 1, 48, 8)), ("$x.strides[-4]", 240), ("$x.dtype", "HALF"), ("$x.stride_order", (0, 2, 3, 1)),
    ("$x.packed", True), ("$x.virtual", False), ("$acc.virtual", True), ("$x.is_runtime_pass_by_value", False),
    ("$x.numel", 480), ("$x.span", 480), ("$x.element_bytes", 2), ("$x.alignment", 16), ("$x.ragged", False),
    ("$mask.present", False), ("$conv.stride", (1, 2)), ("$conv.stride[1]", 2), ("$conv.compute_data_type", "FLOAT"),
    ("$relu.operation", "RELU_FWD"), (INFINITY, math.inf), ("$relu.relu_upper_clip.present", True),
    ("$relu.relu_lower_clip.present", False), ("$graph.node_count", 2), ("$graph.is_override_shape_enabled", False),
    ("$graph.flops", 2 * 720 * 72 + 720), ("$graph.logical_bytes", 2 * (480 + 1728 + 720)),
    ("$graph.arithmetic_intensity", 104400 / 5856), ("$device.cu_count", 304), ("$device.multi_processor_count", 304),
    ("$device.peak_memory_bandwidth", 5.3e12), ("$device.arch", "gfx942"), ("$kernel.name", "abc"),
    ("$$x", "$x"), ({"==": ["$kernel.dollar", "$$x"]}, True),
    ("$mask.rank", None), ("$mask.dims[0]", None), ("$x.dims[4]", None), ("$x.dims[-5]", None), ("$x.value_f32", None),
    ("$relu.relu_lower_clip", None), ("$kernel.unset", None), ("$device.lds_size", None),
]
OPERATIONS = [
    ({"!": TRUE}, False), ({"!": [FALSE]}, True), ({"!!": TRUE}, True),
    ({"==": ["$x.rank", 4.0]}, True), ({"!=": ["$x.dims", "$y.dims"]}, True), ({"==": ["$x", "$w"]}, False),
    ({"==": ["$kernel.max", 2.0**63]}, False), ({"==": ["$kernel.flag", TRUE]}, True),
    ({"<": [3, "$x.rank", 5]}, True), ({"<": [4, "$x.rank", 5]}, False), ({"<=": [4, "$x.rank", 4]}, True),
    ({">": ["$x.rank", 3.5]}, True), ({">=": ["$x.rank", 5]}, False),
    ({"in": ["$x.dtype", ["FLOAT", "HALF"]]}, True), ({"in": [5, "$x.dims"]}, True), ({"in": ["$x.rank", []]}, False),
    ({"in": ["$x.rank", [1, "$w.rank"]]}, True), ({"in": ["$conv.stride", [[1, 1], [1, 2]]]}, True),
    ({"all": ["$x.dims", {">": ["$_", 1]}]}, True), ({"all": ["$x.dims", {"<": ["$_i", 3]}]}, False),
    ({"all": [[], FALSE]}, True), ({"map": ["$x.dims", {"*": ["$_", "$_i"]}]}, (0, 8, 10, 18)),
    ({"map": ["$conv.stride", {"+": ["$_", {"+": {"map": [["$_", 10], "$_"]}}]}]}, (12, 14)),
    ({"at": ["$x.dims", {"-": "$kernel.one"}]}, 6), (["$x.rank", 1], (4, 1)),
    ({"+": ["$x.rank", 1, 2]}, 7), ({"+": ["$x.rank", 0.5]}, 4.5), ({"+": "$x.dims"}, 21), ({"+": "$x.rank"}, 4),
    ({"*": "$x.dims"}, 480), ({"+": [[]]}, 0), ({"*": [[]]}, 1), ({"min": "$x.dims"}, 2), ({"max": ["$x.dims"]}, 8),
    ({"min": ["$x.rank", 9.5]}, 4.0), ({"max": [1, "$x.rank", 2]}, 4), ({"-": "$x.rank"}, -4),
    ({"-": ["$x.rank", 6]}, -2), ({"/": ["$x.rank", 2]}, 2.0), ({"/": ["$kernel.seven", 2]}, 3.5),
    ({"%": ["$kernel.seven", 3]}, 1), ({"%": ["$kernel.minus_7", 3]}, -1), ({"%": ["$kernel.seven", -3]}, 1),
    ({"%": ["$kernel.minus_7", -3]}, -1), ({"%": ["$kernel.min", -1]}, 0),
    ({"==": [{"%": ["$kernel.minus_7", 7]}, 0]}, True), ({"==": [{"%": ["$kernel.minus_7", 2]}, 0]}, False),
    ({"==": [{"%": [0, "$kernel.zero"]}, 0]}, None),
    ({"ceil_div": ["$kernel.seven", 2]}, 4), ({"ceil_div": ["$kernel.minus_7", 2]}, -3),
    ({"ceil_div": ["$kernel.max", 2]}, 2**62), ({"floor_div": ["$kernel.minus_7", 2]}, -4),
    ({"gcd": ["$x.dims[1]", -12]}, 4), ({"divisible": ["$x.dims[1]", 4]}, True),
    ({"divisible": ["$x.dims[1]", "$kernel.seven"]}, False), ({"divisible": ["$kernel.zero", 0]}, False),
    ({"divisible": [8, "$kernel.zero"]}, False), ({"abs": "$kernel.minus_7"}, 7), ({"pow": ["$x.rank", 3]}, 64),
    ({"pow": ["$x.rank", -1]}, 0.25), ({"pow": ["$x.rank", 0.5]}, 2.0), ({"pow": ["$kernel.one", MAX]}, 1),
    ({"log2": "$x.rank"}, 2.0), ({"rsqrt": "$x.rank"}, 0.5), ({"rank": "$x"}, 4), ({"shape": ["$x", 2]}, 5),
    ({"if": [FALSE, 1, TRUE, 2, 3]}, 2), ({"if": [FALSE, 1.5, 3]}, 3.0), ({"rank": {"if": [TRUE, "$x", "$mask"]}}, 4),
    ({"present": ["$x", "$conv"]}, True), ({"present": ["$x", "$mask"]}, False), ({"present": "$x.dims[9]"}, False),
    ({"not_present": ["$mask", "$other"]}, True), ({"not_present": ["$x", "$mask"]}, False),
    ({"value_or_default": ["$mask.rank", 9]}, 9), ({"value_or_default": ["$x.rank", 9]}, 4),
    ({"value_or_default": [FALSE, True]}, False), ({"value_or_default": [{"/": [1, "$kernel.zero"]}, 2]}, 2.0),
    ({"has_layout": ["$x", "nhwc"]}, True), ({"has_layout": ["$x", [0, 1, 2, 3]]}, False),
    ({"has_layout": ["$x", "ndhwc"]}, False), ({"has_layout": ["$x", "$x.dims"]}, False),
    ({"has_layout": ["$w", {"map": ["$w.dims", "$_i"]}]}, True),
]
UNKNOWNS = [
    ({"and": [UNKNOWN, FALSE]}, False), ({"and": [FALSE, UNKNOWN]}, False), ({"and": [TRUE, UNKNOWN, TRUE]}, None),
    ({"or": [UNKNOWN, TRUE]}, True), ({"or": [TRUE, UNKNOWN]}, True), ({"or": [FALSE, UNKNOWN, FALSE]}, None),
    ({"!": UNKNOWN}, None), ({"!!": UNKNOWN}, None), ({"!=": ["$mask.dtype", "HALF"]}, None),
    ({"<": ["$mask.rank", 5]}, None), ({"==": ["$mask.dtype", "$other.dtype"]}, None),
    ({"==": ["$mask", "$other"]}, None), ({"<": [9, "$x.rank", "$mask.rank"]}, None),
    ({"or": [{"not_present": "$mask"}, {"==": ["$mask.dtype", "HALF"]}]}, True),
    ({"in": [4, ["$x.rank", "$mask.rank"]]}, None), ({"*": [0, "$mask.rank"]}, None),
    ({"divisible": ["$mask.rank", "$kernel.zero"]}, None), ({"all": ["$mask.dims", True]}, None),
    ({"all": ["$x.dims", {"<": [{"at": ["$conv.stride", "$_i"]}, 0]}]}, None),
    ({"if": [UNKNOWN, 1, 1]}, None), ({"if": [TRUE, 1, UNKNOWN, "$mask.rank", "$mask.rank"]}, 1),
    ({"if": [FALSE, "$mask.rank", 2]}, 2), ({"value_or_default": ["$mask.rank", "$other.rank"]}, None),
    *(({op: [1, "$kernel.zero"]}, None) for op in ("/", "%", "ceil_div", "floor_div")),
    *(({op: value}, None) for op in ("log2", "rsqrt") for value in ("$kernel.zero", "$kernel.minus_7")),
    ({"+": ["$kernel.max", 0]}, MAX), ({"+": ["$kernel.max", 1]}, None), ({"-": ["$kernel.min", 1]}, None),
    ({"-": "$kernel.min"}, None), ({"abs": "$kernel.min"}, None), ({"floor_div": ["$kernel.min", -1]}, None),
    ({"gcd": ["$kernel.min", 0]}, None), ({"*": [["$kernel.max", 2]]}, None), ({"*": ["$kernel.huge", 10]}, None),
    ({"pow": ["$x.rank", 32]}, None), ({"pow": [-2, {"*": ["$kernel.seven", 9]}]}, MIN),
    ({"pow": ["$kernel.max", MAX]}, None), ({"pow": ["$kernel.huge", 2]}, None),
    ({"pow": ["$kernel.minus_7", 0.5]}, None), ({"pow": ["$kernel.zero", -1]}, None), ({"min": [[]]}, None),
    ({">": [INFINITY, 3e38]}, True), ({"min": [INFINITY, 6]}, 6.0), ({"+": [INFINITY, 1]}, None),
    # Alone, a $kernel field has the type that it turns out to have, and is never coerced.
    ({"==": ["$kernel.flag", 1]}, None), ({"!=": ["$kernel.name", 1]}, None), ({"!": "$kernel.zero"}, None),
    ({"==": ["$kernel.flag", "$kernel.one"]}, None), ({"!=": ["$kernel.half", "$kernel.one"]}, True),
    ({"in": ["$kernel.one", ["$kernel.flag", 1]]}, None), ({"in": ["$kernel.one", ["$kernel.one"]]}, True),
    ({"%": ["$kernel.half", 2]}, None), ({"+": ["$kernel.flag", 1]}, None),
    ({"==": ["$kernel.null", "$kernel.null"]}, None), ({"present": "$kernel.null"}, False),
]
LITERALS = [
    ({"==": ["$relu.relu_lower_clip_slope", 0.1]}, True), ({"<": [0.1, "$relu.relu_lower_clip_slope"]}, False),
    ({"in": ["$relu.relu_lower_clip_slope", [0.1, 0.2]]}, True), ({"==": [INFINITY, 1e39]}, True),
    ({"==": [{"value_or_default": ["$relu.relu_lower_clip", 0.1]}, 0.1]}, True),
    ({"==": ["$relu.relu_lower_clip_slope", "$let.tenth"]}, True),
    ({"==": ["$relu.relu_lower_clip_slope", {"if": [TRUE, 0.1, 0.2]}]}, True),
    ({"==": ["$relu.relu_lower_clip_slope", "$kernel.next"]}, False),
    ({"<": [{"abs": "$relu.relu_lower_clip_slope"}, "$kernel.next"]}, True),
    ({"==": ["$relu.relu_lower_clip_slope", "$kernel.name"]}, None),
    ({"if": [FALSE, "$relu.relu_lower_clip_slope", 0.1]}, 0.1), ({"if": [FALSE, "$x.dtype", "none"]}, "none"),
    ({"==": [{"if": [TRUE, "$x.stride_order", [0, 1, 2, 3]]}, "nhwc"]}, True),
    ({"==": [{"if": [FALSE, "$x.stride_order", "nchw"]}, "$w.stride_order"]}, True),
    ({"==": ["$x.stride_order", "nhwc"]}, True), ({"!=": ["nchw", "$x.stride_order"]}, True),
    ({"==": ["$x.stride_order", [0, 2, 3, 1]]}, True), ({"in": ["$x.stride_order", ["bshd", "ndhwc"]]}, False),
    ({"in": ["bhsd", ["$x.stride_order", "$w.stride_order"]]}, True), ({"==": ["$x.stride_order", "$let.last"]}, True),
    ({"==": ["$x.stride_order", {"if": [FALSE, "ncdhw", "nhwc"]}]}, True),
    ({"and": [{"shape": ["$w", ["k", "c", "r", "s"]]}, {"==": ["$w.stride_order", "contiguous"]}]}, True),
]
SLOPE = "$relu.relu_lower_clip_slope"
# Each is the slope, which is 0.1 in 32 bits, or else 0.1 where the slope could have been.
SLOPES = [
    SLOPE, "$let.slope", {"abs": SLOPE}, {"-": {"-": SLOPE}}, {"max": [SLOPE, 0]}, {"min": [1, "$let.slope"]},
    {"max": [0.1, {"-": SLOPE}]}, {"if": [TRUE, SLOPE, 0]}, {"if": [FALSE, SLOPE, "$kernel.tenth"]},
    {"value_or_default": ["$kernel.unset", SLOPE]}, {"value_or_default": ["$relu.elu_alpha", "$kernel.tenth"]},
]
TENTHS = [
    0.1, "$kernel.tenth", "$let.field", {"/": [1, 10]}, {"abs": -0.1}, {"min": ["$kernel.tenth", 1]},
    {"if": [TRUE, "$kernel.tenth", 0]}, {"value_or_default": ["$kernel.unset", 0.1]},
]
# A value, the names that `shape` gives the axes of $x, and the result.
SHAPES = [
    ("$x.c", ["n", "c", "_", "_"], 8), ("$x.c", ["n", "c", "_"], None), ("$spatial", ["n", "c", "$spatial"], (5, 6)),
    ("$spatial[-1]", ["n", "$spatial"], 6), ("$rest", ["_", "_", "_", "_", "$rest"], ()),
    ("$x.n", ["n", "_", "_", "_", "_", "$rest"], None), ({"+": "$all"}, ["$all"], 21),
]
# fmt: on


def value_of(written, **lets):
    compiled = matcher(let={"value": written, "tenth": 0.1, "last": "nhwc", **lets})
    match = compiled.match(GRAPH, KERNEL, DEVICE)
    (lowered,) = lower_values([compiled.lets["value"]])(match.binding, KERNEL)
    assert repr(lowered) == repr(match["$let.value"])
    return lowered


@pytest.mark.parametrize(("written", "expected"), REFERENCES + OPERATIONS + UNKNOWNS + LITERALS, ids=json.dumps)
def test_value(written, expected):
    assert repr(value_of(written)) == repr(expected)
    if expected is None or isinstance(expected, bool):
        as_criteria = written if isinstance(expected, bool) else {"==": [written, written]}
        verdict = matcher(as_criteria, let={"tenth": 0.1, "last": "nhwc"}).match(GRAPH, KERNEL, DEVICE)
        assert bool(verdict) is bool(expected)


@pytest.mark.parametrize("slope", SLOPES, ids=json.dumps)
def test_a_comparison_with_a_32_bit_float_is_made_in_32_bits(slope):
    for tenth in TENTHS:
        holds = [{op: [slope, tenth]} for op in ("==", "<=", ">=")] + [{"<=": [tenth, slope, tenth]}]
        holds += [{"!": {op: [tenth, slope]}} for op in ("!=", "<", ">")]
        holds += [{"in": [slope, [0.5, tenth]]}, {"in": [tenth, [0.5, slope]]}]
        assert value_of({"and": holds}, slope=SLOPE, field="$kernel.tenth") is True, tenth


@pytest.mark.parametrize(("written", "names", "expected"), SHAPES, ids=json.dumps)
def test_shape_names_axes_anywhere_in_the_descriptor(written, names, expected):
    assert value_of(written, later={"shape": ["$x", names]}) == expected


def test_shape_names_belong_to_one_tensor():
    shapes = [{"shape": [tensor, ["n", "c", "h", "w"]]} for tensor in ("$x", "$y")]
    match = matcher({"and": shapes}).match(GRAPH)
    assert (match["$x.c"], match["$y.c"]) == (8, 24)


def test_a_name_is_known_if_any_of_its_shapes_fits():
    either = {"or": [{"shape": ["$x", ["n", "c", "w"]]}, {"shape": ["$x", ["n", "c", "h", "_"]]}]}
    match = matcher(either).match(GRAPH)
    assert (match["$x.c"], match["$x.h"], match["$x.w"]) == (8, 5, None)


def test_lets_use_each_other_in_any_order():
    assert value_of({"+": ["$let.b[1]", 1]}, b={"map": ["$x.dims", {"*": ["$_", "$let.a"]}]}, a="$x.rank") == 33


def test_a_let_is_computed_once():
    reads = []

    class Counting(dict):
        def __getitem__(self, name):
            reads.append(name)
            return 3

    twice = {"and": [{">": ["$let.a", 1]}, {"all": ["$x.dims", {"<": ["$let.a", 9]}]}]}
    counted = matcher(twice, let={"a": {"+": ["$kernel.a", 1]}})
    assert counted.predicate(counted.match(GRAPH, {"a": 3}).binding, Counting(a=3))
    assert reads == ["a"]


@pytest.mark.parametrize("op", [op for op in OPS.values() if op.flops], ids=lambda op: op.opcode)
def test_a_flops_formula_passes_the_checks_that_criteria_do(op):
    """The graph's own reader of these formulas does not check the spelling of enums."""
    scope = Scope(dict.fromkeys(op.inputs | op.outputs, Variable(1, True)), {"node": NodeVariable(0, op.attributes)})
    assert compile_expression(op.flops, scope, lets=op.flops_let).type == INT


def relu_on(dims, strides):
    builder = GraphBuilder()
    builder.output(builder.relu(builder.tensor("x", dims, strides=strides)))
    return matcher(nodes=[node("relu", "pointwise", {"in_0": "$x"})]).match(builder.build())


@pytest.mark.parametrize(
    ("dims", "strides", "packed", "span"),
    [((2, 2, 2), (2, 2, 3), False, 8), ((3, 1, 2), (1, 99, 3), True, 6), ((3, 2), (4, 1), False, 10)],
)
def test_packed_means_dense_in_some_order(dims, strides, packed, span):
    match = relu_on(dims, strides)
    assert (match["$x.packed"], match["$x.span"]) == (packed, span)


def test_sizes_past_64_bits_are_unknown():
    match = relu_on((2**31, 2**31, 1), (2**62, 2**62, 1))
    assert (match["$x.numel"], match["$x.span"], match["$graph.logical_bytes"]) == (2**62, None, None)


def test_value_f32_is_the_constant():
    builder = GraphBuilder()
    builder.output(builder.add(builder.tensor("x", (4,)), builder.constant("c", 0.1, "DOUBLE")))
    add = node("add", "pointwise", {"in_0": "$x", "in_1": "$c?"})
    assert matcher({"==": ["$c.value_f32", 0.1]}, [add]).match(builder.build())["$x.dims"] == (4,)


def loader_form(criteria, x):
    """The value of criteria in a file without "schema", where a native graph match has bound $x."""
    compiled = Matcher.from_json({**LOADER_HEADER, "criteria": criteria})
    return compiled.predicate([None, None, {"x": x}], {}), [fault.severity for fault in compiled.diagnostics]


@pytest.mark.parametrize(
    ("layout", "written", "expected"),
    [("nhwc", [3, 0, 2, 1], True), ("nchw", [3, 2, 1, 0], True), ("nchw", [3, 0, 2, 1], False), ("nhwc", "nhwc", True)],
)
def test_a_file_without_schema_ranks_the_strides(layout, written, expected):
    x = conv_relu(layout).tensors[0]
    assert loader_form({"and": [{"==": ["$x.stride_order", written]}]}, x) == (expected, [])
    assert loader_form({"in": ["$x.stride_order", [written]]}, x) == (expected, [])


def test_an_order_in_the_other_convention_is_a_warning():
    assert loader_form({"==": ["$x.stride_order", [0, 2, 3, 1]]}, GRAPH.tensors[0]) == (False, ["warning"])
    (warning,) = matcher({"==": ["$x.stride_order", [3, 2, 1, 0]]}).diagnostics
    assert warning.message == (
        '[3, 2, 1, 0] is "nchw" only in the other convention: a file with "schema" lists axes outermost first; '
        'write "nchw"'
    )
    assert not matcher({"in": ["$x.stride_order", [[2, 1, 0], [1, 0, 2, 3]]]}).diagnostics


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("$x.dims[1]", 8),
        ("$conv.stride[1]", 2),
        ("$tiles.count", 3),
        ("$sizes", (1, 2)),
        ("$x.__class__", None),
        ("$x.has_layout", None),
        ("$x.rank[0]", None),
        ("$missing.rank", None),
    ],
)
def test_an_open_scope_reads_what_native_code_bound(written, expected):
    binding = [None] * FIRST_PATTERN_SLOT
    binding[SYMBOLS_SLOT] = {"x": GRAPH.tensors[0], "conv": GRAPH.nodes[0], "tiles.count": 3, "sizes": [1, 2]}
    expr = compile_expression(written, Scope(is_open=True))
    assert Interpreter(binding)(expr) == lower_values([expr])(binding, {})[0] == expected


def test_a_loop_over_more_than_64_elements_is_unknown():
    scope = Scope({"x": Variable(0)})
    every = lower_values([compile_expression({"all": ["$x.dims", True]}, scope)])
    assert [every([replace(GRAPH.tensors[0], dims=(1,) * size)], {}) for size in (64, 65)] == [(True,), (None,)]


def test_text_is_never_code():
    text = "'\"\\\n); __import__('sys').exit(3) # {a} unknown"
    assert matcher({"==": ["$kernel.unknown", text]}).match(GRAPH, {"unknown": text})
