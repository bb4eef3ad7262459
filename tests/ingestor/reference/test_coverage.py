"""Which graphs get a result, which have none, and which the reference leaves open."""

import math
from random import Random

import numpy as np
import pytest

from ingestor.reference import Malformed, Uncovered, expected
from ingestor.trial import TrialProblem
from tests.ingestor.reference.checking import one_node
from umd.graph import ENUMS, Graph, GraphBuilder
from umd.graph.registry import require_op
from umd.graph.shapes import RULES
from umd.graph.shapes.norms import NORMS
from umd.testing import space
from umd.testing.choices import Chooser, Constants
from umd.testing.sketch import Sketch

X, CHANNELS = (2, 3, 4), (1, 3, 1)
WINDOW = {"pre_padding": [1], "post_padding": [1], "stride": [2]}
CONV = {**WINDOW, "dilation": [1], "conv_mode": "CONVOLUTION"}
POOL = {**WINDOW, "window": [2], "resample_mode": "MAXPOOL"}
OPS = [*NORMS, "reduction", "resample_fwd", "resample_bwd", "block_scale_quantize", "block_scale_dequantize"]
OPS += ["gdn", "kda", "moe_grouped_matmul", "moe_grouped_matmul_bwd"]


def evaluate(op, edges, attributes, **given):
    graph = one_node(op, edges, **attributes)
    inputs = {tensor.uid: given.get(tensor.name, 1) for tensor in graph.inputs}
    return [result.values.ravel().tolist() for result in expected(graph, inputs).values()]


@pytest.mark.parametrize(
    ("op", "edges", "attributes", "message"),
    [
        ("convolution_bwd_data", {"dy": (2, 3, 2), "w": (3, 3, 2), "dx": X}, CONV, r"dy needs dims \[2, 3, 3\]"),
        ("convolution_bwd_filter", {"dy": (2, 3, 3), "dw": (3, 2, 2), "x": X}, CONV, "whole groups"),
        ("batchnorm", {"x y": X, "scale bias": (3,), "epsilon": 1.0}, {}, r"scale needs dims \[1, 3, 1\]"),
        ("batchnorm", {"x y": X, "scale bias epsilon": CHANNELS}, {}, "epsilon must be one number"),
        ("batchnorm_bwd", {"x dy dx": X, "scale dscale dbias mean": CHANNELS}, {}, "all of mean, inv_variance"),
        ("layernorm", {"x y": X, "scale bias": (4,), "epsilon": 1.0}, {"normalized_dim_count": 2}, "scale needs"),
        ("layernorm", {"x y": X, "scale bias": (4,), "epsilon": 1.0, "mean": (2, 1)}, {}, "mean needs"),
        ("rms_norm", {"x y": X, "scale": CHANNELS, "epsilon": 1.0}, {}, "cannot normalize"),
        ("rms_norm", {"x y scale": X, "epsilon": 1.0}, {}, r"scale needs dims \[1, 3, 4\]"),
        ("reduction", {"in": X, "out": (2, 3)}, {"mode": "ADD"}, "cannot reduce"),
        ("reduction", {"in": X, "out": CHANNELS}, {}, "mode is not set"),
        ("resample_fwd", {"x y": X}, POOL, r"gives dims \[2, 3, 3\]"),
        ("resample_bwd", {"dx": X, "dy": (2, 3, 3)}, POOL, "needs the index"),
        ("block_scale_quantize", {"x y scale": X}, {"block_size": 1, "axis": 3}, "no axis 3"),
        ("block_scale_dequantize", {"x y scale": X}, {"block_size": [3]}, r"scale needs dims \[2, 3, 2\]"),
        ("pointwise", {"in_0 out_0": X}, {"operation": "GEN_INDEX", "axis_tensor_uid": 3}, "no axis 3"),
    ],
)
def test_a_node_with_no_right_result(op, edges, attributes, message):
    with pytest.raises(Malformed, match=message):
        evaluate(op, edges, attributes)


@pytest.mark.parametrize(
    ("op", "edges", "attributes", "given", "message"),
    [
        ("rms_norm", {"x y scale": (1, 2), "epsilon": -0.5}, {}, {}, "negative variance or epsilon"),
        ("layernorm", {"x y scale bias": (2,), "epsilon": 0.0}, {}, {}, "both at zero"),
        ("layernorm_bwd", {"x dy dx scale dscale dbias": (2,)}, {}, {}, "neither saved statistics nor an epsilon"),
        ("reduction", {"in": (2,), "out": (1,)}, {"mode": "MAX_OP"}, {"in": math.nan}, "over NaN"),
        ("reduction", {"in": (0,), "out": (1,)}, {"mode": "AVG"}, {}, "no elements"),
        ("reduction", {"in": (3,), "out": (1,)}, {"mode": "MUL"}, {"in": [1e30, 1e-30, 1e30]}, "overflows"),
        ("resample_bwd", {"dx": X, "dy index": (2, 3, 3)}, POOL, {"index": 0}, "outside its window"),
        ("pointwise", {"in_0 in_1 out_0": X}, {"operation": "RELU_BWD"}, {"in_1": math.nan}, "NaN or an infinity"),
    ],
)
def test_what_hipdnn_leaves_open(op, edges, attributes, given, message):
    with pytest.raises(Uncovered, match=message):
        evaluate(op, edges, attributes, **given)


@pytest.mark.parametrize(
    ("padding", "results"), [("ZERO_PAD", [[0, -2, 5], [-1, 1, 3]]), ("NEG_INF_PAD", [[-1, -2, 5], [0, 1, 3]])]
)
def test_padding_may_win_a_maximum_and_the_first_of_equals_does(padding, results):
    edges = {"x": (1, 1, 4), "y index": (1, 1, 3)}
    assert evaluate("resample_fwd", edges, POOL | {"padding_mode": padding}, x=[-1, -2, -2, 5]) == results


@pytest.mark.parametrize("op", [*OPS, "convolution_bwd_data", "convolution_bwd_filter"])
def test_generated_graphs_get_a_result(op):
    graphs, random = space.Space(space.one_node(op), space.Setting(), Constants(), malformed=False), Random(0)
    cases = [case for _ in range(20) if (case := graphs.make({"graph.dtype": "HALF"}, random, wildness=0.5))]
    small = [case.graph for case in cases if case.elements < 20_000]
    typed = [graph for graph in small if all(tensor.element_bytes for tensor in graph.tensors.values())]
    assert sum(not TrialProblem.prepare(graph).uncovered for graph in typed) > max(3, 0.7 * len(typed))


@pytest.mark.parametrize(
    ("op", "edge"),
    [
        *[("convolution_bwd_data", "dy"), ("convolution_bwd_filter", "dy"), ("resample_bwd", "dy")],
        *[("sdpa_fwd", "q"), ("sdpa_fwd", "k"), ("sdpa_bwd", "v")],
        *[("resample_fwd", "x"), ("rms_norm", "x"), ("batchnorm_bwd", "dy"), ("block_scale_quantize", "x")],
    ],
)
def test_a_generator_takes_the_dims_that_an_earlier_node_has_settled(op, edge):
    for seed in range(40):
        random = Random(seed)
        given = GraphBuilder().tensor(edge, random.choices((1, 2, 3, 6, 17), k=4))
        sketch = Sketch("node", require_op(op), Chooser({}, Constants(), False, random), {edge: edge}, {edge: given})
        found = space.GENERATORS[op](sketch)
        inputs, outputs = (
            {e: tuple(found[e]) for e in side if e in found} for side in (sketch.op.inputs, sketch.op.outputs)
        )
        assert inputs[edge] == given.dims
        assert RULES[op](inputs, {name: sketch.attribute(name) for name in sketch.op.attributes}, outputs) == outputs


def test_every_pointwise_mode_gets_a_result():
    graphs = space.Space(space.one_node("pointwise"), space.Setting(), Constants(), malformed=False)
    for mode in ENUMS["PointwiseMode"][1:]:
        graph = graphs.make({"node.operation": mode}).graph
        assert graph.nodes[0].attributes["operation"] == mode
        assert TrialProblem.prepare(graph).expected


def test_hipdnns_own_graphs_get_a_result(shared_data):
    graphs = [Graph.load(path) for path in (shared_data / "graphs").glob("*.json")]
    assert len(graphs) > 20
    for graph in graphs:
        problem = TrialProblem.prepare(graph)
        assert problem.expected.keys() == {tensor.uid for tensor in graph.outputs}
        assert all(np.isfinite(part).all() for result in problem.expected.values() for part in result)
