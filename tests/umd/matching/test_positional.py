"""References by position, whose values must be those that hipDNN gives its heuristics, and those of ragged tensors."""

from itertools import product

import pytest
from msgspec.structs import replace

from tests.umd.matching.writing import conv_relu, matcher, node
from umd import DescriptorError, Graph, GraphBuilder
from umd.expr import Interpreter, compile_expression, lower_values
from umd.graph import ENUMS, OPS
from umd.matching.scope import Scope
from umd.testing import assert_agrees

ATTENTION = {"q": (2, 3, 5, 8), "k": (2, 3, 7, 8), "v": (2, 3, 7, 4), "o": (2, 3, 5, 4)}


def value_of(written, graph):
    expr = compile_expression(written, Scope())
    (lowered,), interpreted = lower_values([expr])([graph], {}), Interpreter([graph], {})(expr)
    assert (lowered, type(lowered)) == (interpreted, type(interpreted))
    return lowered


def one_node(op, dims, dtype="HALF", **attributes):
    builder, sides = GraphBuilder(dtype=dtype), ({}, {})
    for edge, shape in sorted(dims.items()):
        is_vector = isinstance(shape, list)
        tensors = [builder.tensor(edge, each) for each in (shape if is_vector else [shape])]
        sides[edge in OPS[op].outputs][edge] = tensors if is_vector else tensors[0]
    builder.node(op, *sides, **attributes)
    return builder.build()


def attention(dims=(), **options):
    return one_node("sdpa_fwd", ATTENTION | dict(dims), **options)


def ragged():
    builder = GraphBuilder()
    offsets = builder.tensor("offsets", (3,), "INT32")
    x = builder.tensor("x", (2, 8), ragged_offset_tensor_uid=offsets.uid, ragged_offset_multiplier=8)
    builder.output(builder.pointwise("NEG", x), "y")
    return builder.build()


CONV = conv_relu()
MASKED = attention({"attn_mask": (1, 1, 5, 7), "scale": (1,)}, diagonal_alignment="BOTTOM_RIGHT", attn_scale_value=0.5)
CUMULATIVE = attention({"cu_seq_len_q": (3,)})
CUSTOM = one_node("custom_op", {"inputs": [(2,), (3,)], "outputs": [(4,)]})
UNKNOWN_OP = replace(CONV, nodes=(CONV.nodes[0], replace(CONV.nodes[1], op="unknown")))
OVERRIDDEN = replace(CONV, is_override_shape_enabled=True)
VALUES = [
    (CONV, {
        "nodes[0].x.dims[1]": 8, "nodes[0].x.dims[-1]": 6, "nodes[0].x.strides[2]": 48, "nodes[0].x.numel": 480,
        "nodes[0].x.rank": 4, "nodes[0].x.data_type": 2, "nodes[0].x.dtype": "HALF", "nodes[0].y.virtual": True,
        "nodes[0].type": 5, "nodes[1].type": 2, "nodes[0].compute_data_type": 1, "nodes[0].stride[1]": 2,
        "nodes[0].conv_mode": 2, "nodes[1].operation": 34, "nodes[0].flops": 103680, "nodes[1].flops": 720,
        "nodes[0].data_dependent": False, "nodes[1].in_1.present": False, "tensor_count": 4, "tensors[1].numel": 1728,
        "tensors[2].virtual": True, "tensors[3].data_type": 2, "flops_by_type.PointwiseAttributes": 720,
        "flops_by_type.SdpaAttributes": 0,
        **dict.fromkeys(("nodes[2].type", "nodes[0].q.rank", "nodes[0].x.dims[4]", "nodes[1].stride[0]"), None),
        **dict.fromkeys(("nodes[1].relu_lower_clip", "nodes[0].has_attention_mask", "tensors[4].rank"), None),
        **dict.fromkeys(("nodes[0].operation", "nodes[0].x.ragged_offset.rank"), None),
    }),
    (attention(), {"nodes[0].has_attention_mask": False, "nodes[0].has_variable_lengths": False}),
    (MASKED, {
        "nodes[0].has_attention_mask": True, "nodes[0].diagonal_alignment": 1, "nodes[0].attn_scale_value": 0.5,
        "nodes[0].scale.numel": 1, "nodes[0].scale": None, "nodes[0].flops": None, "flops_by_type.SdpaAttributes": None,
    }),
    (attention({"seq_len_kv": (2,)}), {"nodes[0].has_variable_lengths": True, "nodes[0].data_dependent": True}),
    (CUMULATIVE, dict.fromkeys(("nodes[0].has_variable_lengths", "nodes[0].flops", "tensor_count"), None)),
    (CUSTOM, {"nodes[0].input[1].dims[0]": 3, "nodes[0].outputs[0].numel": 4, "nodes[0].input[2].rank": None}),
    (one_node("reduction", {"in": (4,), "out": (1,)}, mode="AMAX"), {"nodes[0].mode": 5, "nodes[0].in.numel": 4}),
    (
        one_node("block_scale_quantize", dict.fromkeys(("x", "y", "scale"), (4,)), block_size=32),
        {"nodes[0].block_size": 32, "nodes[0].block_size[0]": None},
    ),
    (one_node("matmul", dict.fromkeys("abc", (2, 2)), "INT8"), {"nodes[0].flops": None}),
    (ragged(), {
        "nodes[0].in_0.ragged_offset.dims[0]": 3, "nodes[0].in_0.ragged_offset_multiplier": 8,
        "nodes[0].data_dependent": True, "nodes[0].flops": None, "tensors[0].rank": None, "tensor_count": None,
    }),
    (UNKNOWN_OP, {"nodes[0].type": 5, "nodes[1].type": None, "tensor_count": None}),
    (OVERRIDDEN, {"nodes[1].flops": 720, "flops_by_type.PointwiseAttributes": None}),
]  # fmt: skip


@pytest.mark.parametrize(("graph", "expected"), VALUES)
def test_values(graph, expected):
    assert repr({name: value_of(f"$graph.{name}", graph) for name in expected}) == repr(expected)


@pytest.mark.parametrize(
    ("op", "edges"),
    [
        ("sdpa_fwd", "q k v o attn_mask scale stats"),
        ("pointwise", "in_0 out_0 in_1 in_2"),
        ("rms_norm", "x scale epsilon y bias inv_rms"),
        ("batchnorm", "x scale bias epsilon y mean inv_variance prev_running_mean momentum next_running_mean"),
        ("batchnorm_bwd", "dy x scale dx dscale dbias mean inv_variance"),
    ],
)
def test_tensors_come_in_hipdnn_s_order_whatever_the_file_s(op, edges):
    graph = one_node(op, {edge: (size,) for size, edge in enumerate(edges.split())})
    unused = replace(graph.tensors[0], uid=99)
    shuffled = replace(graph, tensors={99: unused} | dict(reversed(graph.tensors.items())))
    for each in (graph, Graph.from_bytes(shuffled.to_bytes()), Graph.from_json(shuffled.to_json())):
        assert value_of("$graph.tensor_count", each) == len(graph.tensors)
        sizes = [value_of(f"$graph.tensors[{index}].dims[0]", each) for index in range(len(graph.tensors))]
        assert sizes == list(range(len(graph.tensors)))


def test_attention_is_counted_where_hipdnn_counts_it():
    masks = {"": {}, "top": {"causal_mask": True}, "bottom": {"causal_mask_bottom_right": True}}
    for queries, keys, mask in product((1, 5, 9), (1, 7), masks):
        dims = {"q": (2, 3, queries, 8), "k": (2, 3, keys, 8), "v": (2, 3, keys, 4), "o": (2, 3, queries, 4)}
        reach = {"": keys, "top": 0, "bottom": keys - queries}[mask]
        pairs = sum(key <= query + reach for query, key in product(range(queries), range(keys)))
        expected = None if reach < 0 else 2 * 6 * pairs * 12
        assert value_of("$graph.nodes[0].flops", attention(dims, **masks[mask])) == expected
    for uncounted in ({"left_bound": 2}, {"right_bound": 1}, {"alibi_mask": True}, {"dropout_probability": 0.5}):
        assert value_of("$graph.nodes[0].flops", attention(**uncounted)) is None


def test_ops_that_share_an_attribute_s_name_agree_on_its_numbers():
    numbers = {}
    for attribute in (each for op in OPS.values() for each in op.attributes.values()):
        assert numbers.setdefault(attribute.name, bool(attribute.enum)) == bool(attribute.enum)
        for number, value in enumerate(ENUMS.get(attribute.enum, ())):
            assert numbers.setdefault((attribute.name, value), number) == number


@pytest.mark.parametrize(
    ("reference", "cause"),
    [
        ("$graph.node[0].type", 'did you mean "nodes"'),
        ("$graph.nodes", "needs an index"),
        ("$graph.tensors[-1].rank", "counts from 0"),
        ("$graph.nodes[0].peer_stats.rank", "needs an index"),
        ("$graph.nodes[0].casual_mask", 'did you mean "causal_mask"'),
        ("$graph.nodes[0].q.shape", r'nodes\[0\].q has no field "shape"'),
        ("$graph.nodes[0].q[0]", "only an IntArray can be indexed"),
        ("$graph.nodes[0].flops.total", 'Int has no field "total"'),
        ("$graph.flops_by_type.SdpaAttribute", 'did you mean "SdpaAttributes"'),
        ("$graph.flops_by_type", "not a value by itself"),
    ],
)
def test_a_reference_that_no_graph_could_have_is_refused(reference, cause):
    with pytest.raises(DescriptorError, match=cause):
        compile_expression(reference, Scope())


NEGATION = node("neg", "pointwise", {"in_0": "$x"}, {"out_0": "$y"})


def test_a_decline_shows_the_offsets_of_a_ragged_tensor():
    def match(*clauses):
        return matcher({"and": ["$x.ragged", *clauses]}, [NEGATION], sdk_version="1.4").match(ragged())

    assert match({"==": ["$x.ragged_offset.dtype", "INT32"]}, {"not_present": "$y.ragged_offset"})
    declined = match({"==": ["$x.ragged_offset.numel", "$x.ragged_offset_multiplier"]})
    assert "$x.ragged_offset.numel = 3, $x.ragged_offset_multiplier = 8" in declined.reason


def test_the_search_reaches_both_sides_of_positional_clauses():
    clauses = [
        {"==": ["$graph.node_count", 1]},
        {"==": ["$graph.nodes[0].operation", ENUMS["PointwiseMode"].index("NEG")]},
        {"==": ["$graph.tensors[0].data_type", 3]},
        {"==": ["$graph.nodes[0].in_0.dims[0]", 192]},
    ]
    positional = matcher({"and": clauses}, [NEGATION])

    def is_wanted(graph, sizes=(192,)):
        (first, *others), tensors = graph.nodes, graph.tensors
        x = tensors[first.inputs["in_0"]]
        is_negation = not others and first.attributes["operation"] == "NEG"
        return is_negation and x.dtype == "BFLOAT16" and x.rank > 0 and x.dims[0] in sizes

    assert_agrees(positional, is_wanted)
    with pytest.raises(AssertionError):
        assert_agrees(positional, lambda graph: is_wanted(graph, (192, 193)))
