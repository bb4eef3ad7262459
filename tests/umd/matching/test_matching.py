"""Patterns, gates, declines and the Python calls."""

import numpy as np
import pytest

from tests.umd.matching.writing import CONV, conv_relu, matcher, node
from umd import GraphBuilder, UkdError

ADD = node("add", "pointwise", {"in_0": "$acc", "in_1": "$bias?"}, {"out_0": "$sum"})
ACTIVATION = node("act", "pointwise", {"in_0": "$sum"}, {"out_0": "$y"})


def fused(*operations, bias_first=False, **options):
    builder = GraphBuilder()
    result = builder.conv(builder.tensor("x", (1, 2, 3, 3), **options), builder.tensor("w", (4, 2, 1, 1)))
    for operation in operations:
        operands = [result] if operation == "RELU_FWD" else [result, builder.tensor("bias", (1, 4, 1, 1))]
        result = builder.pointwise(operation, *(operands[::-1] if bias_first else operands))
    builder.output(result, "y")
    return builder.build()


@pytest.mark.parametrize("op", ["sdpa_fwd", "sdpa"])
def test_an_op_has_either_spelling(op):
    assert matcher(nodes=[node("attention", op)]).pattern.steps[0].opcodes == {"sdpa_fwd"}


def test_one_of_offers_what_its_members_share():
    either = node("conv", {"one_of": ["convolution_bwd_data", "convolution_fwd"]}, {"w": "$w"})
    assert matcher({"==": ["$conv.stride", [1, 1]]}, [either]).match(fused())["$w"].name == "w"


def test_any_matches_edges_by_membership():
    anything = node("next", "any", {"first": "$other", "second": "$acc"}, {"result": "$y"})
    match = matcher({"!=": ["$other", "$acc"]}, [CONV, anything]).match(fused("SUB"))
    assert (match["$other"].name, match["$y"].name, match["$next.compute_data_type"]) == ("bias", "y", "FLOAT")
    assert not matcher(nodes=[CONV, anything]).match(fused())


def test_two_variables_may_hold_one_tensor_and_one_variable_only_one():
    builder = GraphBuilder()
    x = builder.tensor("x", (4,))
    builder.output(builder.pointwise("MUL", x, x))
    square, product = ([node("mul", "pointwise", {"in_0": "$a", "in_1": second})] for second in ("$a?", "$b?"))
    assert matcher(nodes=square).match(builder.build()) and matcher(nodes=product).match(builder.build())
    assert not matcher(nodes=square).match(fused("MUL"))


def test_two_pattern_nodes_never_match_one_graph_node():
    pair = matcher(nodes=[node("a", "pointwise"), node("b", "pointwise")])
    assert not pair.match(fused("ADD"))
    assert pair.match(fused("ADD", "ADD"))


def test_a_pattern_lies_inside_a_larger_graph_unless_the_count_is_pinned():
    assert matcher(nodes=[CONV]).match(fused("ADD"))
    assert not matcher({"==": ["$graph.node_count", 1]}, [CONV]).match(fused("ADD"))


def test_the_first_assignment_that_satisfies_the_criteria_is_bound():
    binary = matcher({"present": "$b"}, [node("op", "pointwise", {"in_1": "$b?"})])
    assert binary.match(fused("RELU_FWD", "SUB", "DIV"))["$op.operation"] == "SUB"


@pytest.mark.parametrize("operation", ["ADD", "MUL", "MIN_OP", "MAX_OP", "SUB", "DIV"])
def test_operands_commute_where_the_operation_does(operation):
    assert bool(matcher(nodes=[CONV, ADD]).match(fused(operation, bias_first=True))) == (
        operation not in ("SUB", "DIV")
    )


@pytest.mark.parametrize("operations", [(), ("ADD",), ("RELU_FWD",), ("ADD", "RELU_FWD")], ids=str)
def test_optional_nodes_cover_a_convolution_with_or_without_the_rest(operations):
    criteria = [
        {"or": [{"not_present": "$add"}, {"==": ["$add.operation", "ADD"]}]},
        {"or": [{"not_present": "$act"}, {"==": ["$act.operation", "RELU_FWD"]}]},
    ]
    nodes = [CONV, ADD | {"optional": True}, ACTIVATION | {"optional": True}]
    match = matcher({"and": criteria}, nodes).match(fused(*operations))
    assert match["$y"].name == "y"
    assert match["$bias.present"] == (match["$sum"] is not match["$acc"]) == ("ADD" in operations)
    assert match["$act.operation"] == ("RELU_FWD" if "RELU_FWD" in operations else None)


def test_a_skipped_node_before_the_first_passes_its_first_operand():
    before = node("pre", "pointwise", {"in_1": "$w?", "in_0": "$raw"}, {"out_0": "$x"}, optional=True)
    assert matcher(nodes=[CONV, before]).match(fused())["$raw"].name == "x"


def test_the_other_results_of_a_skipped_node_are_absent():
    operands, results = {"q": "$acc", "k": "$k", "v": "$v"}, {"o": "$o", "stats": "$stats?"}
    nodes = [CONV, node("sdpa", "sdpa", operands, results, optional=True), node("use", "any", {"in": "$stats"})]
    assert not matcher(nodes=nodes).match(fused("RELU_FWD"))


def test_a_vector_of_tensors_is_bound_by_index():
    builder = GraphBuilder()
    a, b, c = (builder.tensor(name, (4,)) for name in "abc")
    builder.node("custom_op", {"inputs": [a, b]}, {"outputs": [c]})
    match = matcher(nodes=[node("op", "custom_op", {"inputs[1]": "$b?", "inputs[2]": "$none?"})]).match(builder.build())
    assert (match["$b"], match["$none"]) == (b, None)


@pytest.mark.parametrize(("sdk_version", "accepts"), [(None, False), ("1.2", False), ("1.3", True), ("1.4", True)])
def test_a_graph_above_the_sdk_version_is_declined(sdk_version, accepts):
    match = matcher(nodes=[CONV], **{"sdk_version": sdk_version} if sdk_version else {}).match(fused(alignment=4))
    reason = f"the graph needs sdk_version 1.3, and the matcher states {sdk_version or '1.0'}"
    assert match.reason == (None if accepts else reason)


def test_a_graph_that_may_hold_what_is_not_read_is_declined_whatever_the_matcher_states():
    subject = matcher(sdk_version="1.6")
    assert subject.match(conv_relu(min_required_engine_api_version=(1, 4, 0)))
    reason = subject.match(conv_relu(min_required_engine_api_version=(1, 5, 0))).reason
    assert reason == "the graph needs sdk_version 1.5, and ukd reads graphs up to 1.4"


def test_override_shape_must_be_allowed():
    graph = conv_relu(is_override_shape_enabled=True)
    assert matcher(allow_override_shape=True).match(graph)
    assert "lacks allow_override_shape" in matcher().match(graph).reason


LETS = {"area": {"*": ["$x.dims[2]", "$x.dims[3]"]}, "small": {"and": [True, {"<": ["$let.area", 9]}]}}

# fmt: off
DECLINES = [
    (False, "False is false"),
    ("$x.virtual", "$x.virtual is false"),
    ({"!": "$mask.packed"}, "not $mask.packed is unknown   $mask.packed = unknown"),
    ({"and": [True, {"==": ["$x.dtype", "FLOAT"]}, False]}, '$x.dtype == "FLOAT" is false   $x.dtype = "HALF"'),
    ({"divisible": ["$y.dims[1]", "$kernel.tile"]},
     "divisible($y.dims[1], $kernel.tile) is false   $y.dims[1] = 24, $kernel.tile = 64"),
    ({"==": ["$kernel.tile", "$kernel.name"]},
     '$kernel.tile == $kernel.name is unknown   $kernel.tile = 64, $kernel.name = "64"'),
    ({"<": [{"*": [{"+": ["$x.rank", 1]}, 2]}, {"-": [9, {"-": [2, 1]}]}]},
     "($x.rank + 1) * 2 < 9 - (2 - 1) is false   $x.rank = 4"),
    ({"==": ["$x.stride_order", "nchw"]}, '$x.stride_order == "nchw" is false   $x.stride_order = [0, 2, 3, 1]'),
    ({"in": ["$x.stride_order", ["nchw", "bshd"]]},
     '$x.stride_order in ["nchw", "bshd"] is false   $x.stride_order = [0, 2, 3, 1]'),
    ({"has_layout": ["$w", "nhwc"]},
     'has_layout($w, "nhwc") is false   $w.dims = [24, 8, 3, 3], $w.strides = [72, 9, 3, 1]'),
    ({"shape": ["$x", ["n", "c", "w"]]}, "shape($x, [n, c, w]) is false   $x.rank = 4"),
    ({"all": ["$conv.stride", {"==": ["$_", 1]}]}, "all($conv.stride, $_ == 1) is false   $conv.stride = [1, 2]"),
    ({"<": [{"*": "$w.dims"}, 9]}, "product($w.dims) < 9 is false   $w.dims = [24, 8, 3, 3]"),
    ({"present": ["$x", "$mask"]}, 'present($x, $mask) is false   $x = tensor "x", $mask = unknown'),
    ("$let.small", "$let.area < 9 is false (in $let.small)   $let.area = 30"),
    ({"or": ["$x.virtual", "$x.ragged"]}, "$x.virtual or $x.ragged is false   $x.virtual = false, $x.ragged = false"),
    ({"or": [{"not_present": "$w"}, {"and": ["$w.packed", {">": ["$w.rank", 4]}]}]},
     "$w.rank > 4 is false   $w.rank = 4"),
]
MISSES = [
    ([node("mm", "matmul")], 'the node "mm" needs matmul, and the graph has convolution_fwd, pointwise'),
    ([CONV, node("again", "convolution_fwd")], 'no further node of the graph fits "again" (convolution_fwd)'),
    ([CONV, node("act", "pointwise", {"in_0": "$x"})],
     'as "act", node "pointwise_1" has tensor "y_of_0" on its edge in_0, but $x is tensor "x"'),
    ([CONV, node("act", "pointwise", {"in_1": "$acc?"})],
     'as "act", node "pointwise_1" has no tensor on its edge in_1, but $acc is tensor "y_of_0"'),
]
# fmt: on


@pytest.mark.parametrize(("criteria", "detail"), DECLINES, ids=[detail for _, detail in DECLINES])
def test_a_decline_shows_the_clause_and_its_values(criteria, detail):
    match = matcher(criteria, let=LETS).match(conv_relu(), {"tile": 64, "name": "64"})
    assert match.reason == f"<matcher>:1: {detail}"
    assert match.decline.is_unknown == (" is unknown" in detail)


@pytest.mark.parametrize(("nodes", "detail"), MISSES, ids=[detail for _, detail in MISSES])
def test_a_structural_miss_names_the_node_or_edge(nodes, detail):
    assert matcher(nodes=nodes).match(conv_relu()).decline.detail == detail


def test_a_decline_explains_the_assignment_that_came_nearest():
    criteria = {"and": [{"==": ["$op.operation", "DIV"]}, "$b.virtual"]}
    match = matcher(criteria, [node("op", "pointwise", {"in_1": "$b?"})]).match(fused("SUB", "DIV"))
    assert match.decline.detail == "$b.virtual is false"


def test_a_matcher_publishes_what_it_reads():
    lets = {"tiles": {"ceil_div": ["$y.dims[1]", "$kernel.tile"]}, "unread": "$kernel.other", "type": "HALF"}
    clauses = [{"all": ["$x.dims", {"<": ["$_", "$let.tiles"]}]}, {"in": ["$x.dtype", ["$let.type"]]}]
    compiled = matcher({"and": clauses}, let=lets)
    assert compiled.symbols == {"$x.dims", "$let.tiles", "$y.dims[1]", "$kernel.tile", "$x.dtype", "$let.type"}
    assert compiled.kernel_fields == {"tile"}


def test_a_match_reads_any_reference():
    match = matcher({"shape": ["$x", ["n", "$rest"]]}, let=LETS).match(conv_relu())
    assert (repr(match), match["x.n"], match["$mask.rank"]) == ("<matched>", 2, None)
    assert {"rest": (8, 5, 6), "let.area": 30, "mask.present": False}.items() <= match.bindings.items()
    with pytest.raises(UkdError, match='did you mean "dims"'):
        match["$x.dim"]


def test_a_declined_match_binds_nothing():
    match = matcher("$x.virtual").match(conv_relu())
    assert (repr(match), match.bindings) == ("<declined: <matcher>:1: $x.virtual is false>", {})
    with pytest.raises(UkdError, match="nothing is bound"):
        match["$x.rank"]


def test_numpy_values_in_the_kernel_are_numbers():
    tests = [{"divisible": ["$acc.dims[1]", "$kernel.tile"]}, {"<": ["$kernel.scale", 1]}, "$kernel.fast"]
    kernel = {"tile": np.int32(8), "scale": np.float64(0.5), "fast": np.True_}
    assert matcher({"and": tests}).match(conv_relu(), kernel)["$kernel.tile"] == 8


@pytest.mark.parametrize(
    ("reference", "literal"),
    [("$relu.relu_lower_clip_slope", 0.1), ("$x.stride_order", "nhwc"), ("$x.dtype", "HALF")],
)
def test_a_literal_is_read_alike_through_any_number_of_names(reference, literal):
    lets = {"a": literal, "b": {"if": ["$x.packed", "$let.a", literal]}, "c": "$let.b"}
    assert matcher({"==": [reference, "$let.c"]}, let=lets).match(conv_relu())


def test_a_misspelt_enum_is_refused_behind_names():
    lets = {"a": {"if": ["$x.packed", "FLOAT", "FLOAT16"]}, "b": "$let.a"}
    with pytest.raises(UkdError, match='did you mean "HALF"'):
        matcher({"==": ["$x.dtype", "$let.b"]}, let=lets)


def test_names_that_double_at_each_step_meet_the_limit():
    lets = {f"n{step}": {"if": ["$x.packed", *[f"$let.n{step + 1}"] * 2]} for step in range(25)} | {"n25": "HALF"}
    with pytest.raises(UkdError, match="more than the limit of 20,000 values"):
        matcher({"==": ["$x.dtype", "$let.n0"]}, let=lets)
