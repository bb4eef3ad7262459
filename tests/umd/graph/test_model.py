import math
import pickle
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from tests.umd.graph.samples import conv_bias_relu, every_op
from umd.files.errors import GraphError
from umd.graph import OPS, Graph, GraphBuilder


def with_tensor(graph, uid, /, **changes):
    return structs.replace(graph, tensors=graph.tensors | {uid: structs.replace(graph.tensors[uid], **changes)})


def one_node(op, dims, **attributes):
    builder = GraphBuilder()
    tensors = {edge: builder.tensor(edge, shape) for edge, shape in dims.items()}
    inputs = {edge: tensor for edge, tensor in tensors.items() if edge in OPS[op].inputs}
    builder.node(op, inputs, {edge: tensors[edge] for edge in tensors.keys() - inputs.keys()}, **attributes)
    return builder.build()


def test_inputs_and_outputs_are_what_a_caller_handles():
    builder = GraphBuilder()
    offsets = builder.tensor("offsets", (3,), "INT32")
    x = builder.tensor("x", (4,), ragged_offset_tensor_uid=offsets.uid)
    scale = builder.tensor("scale", (1,), is_runtime_pass_by_value=True)
    builder.tensor("unused", (4,))
    middle = builder.output(builder.add(x, builder.constant("one", 1)), "middle")
    builder.output(builder.relu(builder.pointwise("mul", middle, scale)), "y")
    graph = builder.build()
    assert [tensor.name for tensor in graph.inputs] == ["offsets", "x", "scale"]
    assert [tensor.name for tensor in graph.outputs] == ["middle", "y"]


def test_nodes_may_come_in_any_order():
    graph = conv_bias_relu()
    backwards = Graph(graph.name, graph.tensors, graph.nodes[::-1])
    assert backwards.nodes == graph.nodes[::-1]
    assert backwards.ordered_nodes == graph.nodes


def test_the_key_ignores_the_order_of_tensors_and_nothing_else():
    graph = conv_bias_relu()
    assert structs.replace(graph, tensors=dict(reversed(graph.tensors.items()))).key == graph.key
    variants = [
        graph,
        with_tensor(graph, 0, strides=(1000, 1, 72, 8)),
        with_tensor(graph, 0, alignment=2),
        with_tensor(graph, 0, name="renamed"),
        structs.replace(graph, preferred_engine_id=0),
        *(graph.with_attribute(2, "relu_lower_clip", clip) for clip in (0.0, -0.0, math.nan)),
    ]
    assert len(set(variants)) == len(variants)
    assert all(Graph.from_bytes(variant.to_bytes()) == variant for variant in variants)


def test_with_attribute_checks_the_value_and_leaves_the_original():
    graph = conv_bias_relu()
    changed = graph.with_attribute(2, "relu_lower_clip_slope", 0.1)
    assert changed.nodes[2].attributes["relu_lower_clip_slope"] == 0.10000000149011612
    assert graph == conv_bias_relu()
    with pytest.raises(GraphError, match='did you mean "relu_upper_clip"'):
        graph.with_attribute(2, "relu_uper_clip", 1)
    with pytest.raises(GraphError, match="expected a number"):
        graph.with_attribute(2, "relu_upper_clip", "6")


def test_a_graph_survives_pickling():
    graph = every_op(0)
    copy = pickle.loads(pickle.dumps(graph))
    assert (copy == graph, copy != graph, copy != every_op(1)) == (True, False, True)


@pytest.mark.parametrize(
    ("changes", "stamp", "floor"),
    [
        ({}, None, (1, 0)),
        ({}, (1, 10, 3), (1, 10)),
        ({}, (0, 9, 0), (1, 0)),
        ({"is_runtime_pass_by_value": True}, (1, 1, 0), (1, 2)),
        ({"ragged_offset_tensor_uid": 0}, None, (1, 3)),
        ({"alignment": 32, "is_runtime_pass_by_value": True}, None, (1, 3)),
        ({"ragged_offset_multiplier": 2, "alignment": 4}, None, (1, 4)),
        ({"ragged_offset_multiplier": 2}, (2, 0, 0), (2, 0)),
    ],
)
def test_version_floor(changes, stamp, floor):
    graph = with_tensor(conv_bias_relu(), 1, **changes)
    assert structs.replace(graph, min_required_engine_api_version=stamp).version_floor == floor


def test_work_and_bytes_of_a_fused_convolution():
    graph = conv_bias_relu()
    outputs = 2 * 4 * 9 * 9
    assert graph.flops == outputs * (2 * 8 * 3 * 3 + 1 + 1)
    assert graph.logical_bytes == 2 * (2 * 8 * 9 * 9 + 4 * 8 * 3 * 3 + 4 + outputs)
    assert graph.arithmetic_intensity == graph.flops / graph.logical_bytes
    assert with_tensor(graph, 2, dtype="INT4", dims=(1, 3, 1, 1)).logical_bytes == graph.logical_bytes - 8 + 2
    assert with_tensor(graph, 2, dtype="UNSET").arithmetic_intensity is None


ATTENTION = {"q": (2, 3, 5, 8), "k": (2, 1, 7, 8), "v": (2, 1, 7, 4), "o": (2, 3, 5, 4)}
GRADIENTS = {"do": (2, 3, 5, 4), "stats": (2, 3, 5), "dq": (2, 3, 5, 8), "dk": (2, 1, 7, 8), "dv": (2, 1, 7, 4)}


@pytest.mark.parametrize(
    ("op", "dims", "flops"),
    [
        ("matmul", {"a": (6, 2, 3), "b": (1, 3, 5), "c": (6, 2, 5)}, 2 * 60 * 3),
        ("convolution_fwd", {"x": (1, 6, 5), "w": (4, 3, 2), "y": (1, 4, 4)}, 2 * 16 * 6),
        ("convolution_fwd", {"x": (1, 6, 5), "w": (0, 3, 2), "y": (1, 0, 4)}, 0),
        ("convolution_bwd_data", {"dx": (1, 6, 5), "w": (4, 3, 2), "dy": (1, 4, 4)}, 2 * 16 * 6),
        ("convolution_bwd_filter", {"x": (1, 6, 5), "dw": (4, 3, 2), "dy": (1, 4, 4)}, 2 * 16 * 6),
        ("sdpa_fwd", ATTENTION, 2 * 6 * 35 * 12),
        ("sdpa_fwd", ATTENTION | {"page_table_k": (2, 1, 10, 1)}, 2 * 6 * 350 * 12),
        ("sdpa_bwd", ATTENTION | GRADIENTS, 5 * 6 * 35 * 12),
        ("matmul", {"a": (), "b": (), "c": ()}, None),
        ("reduction", {"in": (4,), "out": (1,)}, 4),
        ("rms_norm", dict.fromkeys(("x", "scale", "epsilon", "y"), (2, 5)), 3 * 10),
        ("moe_grouped_matmul_bwd", dict.fromkeys(("doutput", "token", "first_token_offset", "dweight"), (2,)), None),
    ],
)
def test_flops(op, dims, flops):
    assert one_node(op, dims).flops == flops


@pytest.mark.parametrize("op", [op for op in OPS.values() if op.flops], ids=lambda op: op.opcode)
def test_every_flops_formula_in_the_registry_gives_a_count(op):
    dims = {name: (2, 2, 2, 2) for name, edge in (op.inputs | op.outputs).items() if not edge.optional}
    assert one_node(op.opcode, dims).flops > 0


CAUSAL = st.sampled_from([None, "", "_bottom_right"])
BOUNDS = st.sampled_from([None, -1, 0, 1, 2, 3, 5, 8, 2**63 - 1])


@settings(max_examples=300)
@given(st.integers(0, 7), st.integers(0, 7), BOUNDS, BOUNDS, CAUSAL, st.booleans())
def test_attention_counts_the_pairs_that_its_mask_keeps(queries, keys, left, right, causal, aligned_right):
    attributes = {"left_bound": left, "right_bound": right, "diagonal_alignment": int(aligned_right)}
    if causal is not None:
        attributes["causal_mask" + causal] = True
        right = 0 if right in (None, -1) else right
    shift = keys - queries if aligned_right or causal else 0
    kept = sum(
        (left in (None, -1) or key > query + shift - left) and (right in (None, -1) or key <= query + shift + right)
        for query in range(queries)
        for key in range(keys)
    )
    dims = {"q": (1, 1, queries, 1), "k": (1, 1, keys, 1), "v": (1, 1, keys, 1), "o": (1, 1, queries, 1)}
    assert one_node("sdpa_fwd", dims, **attributes).flops == 4 * kept


def test_reading_a_graph_imports_nothing_heavy():
    script = "import sys, umd.graph; print({'numpy', 'flatbuffers'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"


def test_the_class_names_in_stored_pickles_still_resolve():
    graph = conv_bias_relu()
    stored = {"model\nGraph": graph, "model\nNode": graph.nodes[0], "tensor\nTensor": graph.tensors[0]}
    for name, instance in stored.items():
        assert pickle.loads(f"cumd.graph.{name}\n.".encode()) is type(instance)
