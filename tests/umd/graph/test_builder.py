import numpy as np
import pytest

from tests.umd.graph.samples import conv_bias_relu
from umd.files.errors import GraphError
from umd.graph import Graph, GraphBuilder
from umd.graph.layout import LAYOUTS


def test_a_fused_convolution_gets_its_dims_layout_and_types():
    graph = conv_bias_relu()
    results = [graph.tensors[uid] for node in graph.nodes for uid in node.outputs.values()]
    assert [(t.dtype, t.virtual) for t in results] == [("FLOAT", True), ("FLOAT", True), ("HALF", False)]
    assert {(t.dims, t.strides) for t in results} == {((2, 4, 9, 9), (324, 1, 36, 4))}
    assert [node.attributes.get("operation") for node in graph.nodes] == [None, "ADD", "RELU_FWD"]


@pytest.mark.parametrize(
    ("x", "w", "options", "y"),
    [
        ((1, 3, 224, 224), (64, 3, 7, 7), {"padding": 3, "stride": 2}, (1, 64, 112, 112)),
        ((1, 1, 3), (1, 1, 2), {"post_padding": 1}, (1, 1, 3)),
        ((2, 6, 9, 9, 9), (4, 3, 3, 3, 3), {"dilation": (1, 2, 4)}, (2, 4, 7, 5, 1)),
        ((2, 32, 0, 5), (32, 32, 2, 2), {"padding": 1}, (2, 32, 1, 6)),
        (np.array([1, 2, 8, 8]), (2, 1, 3, 3), {"stride": np.array([1, 2]), "padding": np.int64(1)}, (1, 2, 8, 4)),
    ],
)
def test_convolution_dims(x, w, options, y):
    builder = GraphBuilder()
    assert builder.output(builder.conv(builder.tensor("x", x), builder.tensor("w", w), **options)).dims == y
    assert Graph.from_json(builder.build().to_json()) == builder.build()


def test_broadcasting_follows_the_layout_of_the_full_operand():
    builder = GraphBuilder()
    total = builder.add(builder.tensor("bias", (3, 1, 1)), builder.tensor("x", (2, 3, 4, 5), layout="channels_last"))
    assert (total.dims, total.stride_order) == ((2, 3, 4, 5), LAYOUTS["nhwc"])
    assert builder.output(total, layout="nchw").strides == (60, 20, 5, 1)
    assert builder.add(builder.tensor("a", (0, 1)), builder.tensor("b", (1, 2))).dims == (0, 2)
    assert builder.matmul(builder.tensor("a", (7, 1, 2, 3)), builder.tensor("b", (4, 3, 5))).dims == (7, 4, 2, 5)


@pytest.mark.parametrize("dtype", ["HALF", "half", "float16", np.float16, np.dtype("float16")])
def test_a_type_may_be_an_array_s(dtype):
    assert GraphBuilder(dtype=dtype).tensor("x", (1,)).dtype == GraphBuilder().tensor("x", (1,), dtype).dtype == "HALF"


@pytest.mark.parametrize("dtype", [np.complex64, np.dtype("float16").newbyteorder(), float])
def test_an_array_type_that_graphs_lack_is_refused(dtype):
    with pytest.raises(GraphError, match="expected a DataType"):
        GraphBuilder(dtype=dtype)


def test_new_uids_avoid_chosen_ones():
    builder = GraphBuilder()
    assert [builder.tensor("t", (1,), uid=uid).uid for uid in (1, None, None)] == [1, 0, 2]


def test_a_vector_of_uids_becomes_numbered_edges():
    builder = GraphBuilder()
    a, b, c = (builder.tensor(name, (1,)) for name in "abc")
    node = builder.node("custom_op", {"inputs": [b, a]}, {"outputs": [c]}, custom_op_id="mine")
    assert (node.inputs, node.outputs) == ({"inputs[0]": 1, "inputs[1]": 0}, {"outputs[0]": 2})


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda b, x: b.tensor("t", (1,), "fp16"), 'did you mean "HALF"'),
        (lambda b, x: b.tensor("t", (1, 2), layout="nhwc"), "not an order of 2 axes"),
        (lambda b, x: b.tensor("t", (1, 2), layout="contigous"), 'did you mean "contiguous"'),
        (lambda b, x: b.tensor("t", (1,), aligment=4), 'did you mean "alignment"'),
        (lambda b, x: b.tensor("t", (1,), uid=x.uid), 'repeats the uid of tensor "x"'),
        (lambda b, x: b.constant("c", 0.5, "FP8_E4M3"), "expected an integer"),
        (lambda b, x: b.constant("c", 1, "INT4"), "cannot hold a constant"),
        (lambda b, x: b.conv(x, b.tensor("w", (4, 4, 3))), "one rank"),
        (lambda b, x: b.conv(x, b.tensor("w", (4, 3, 3, 3))), "whole groups"),
        (lambda b, x: b.conv(x, b.tensor("w", (3, 2, 3, 3))), "whole groups"),
        (lambda b, x: b.conv(x, b.tensor("w", (4, 4, 6, 3))), "larger than the padded input"),
        (lambda b, x: b.conv(x, x, stride=0), "stride must be"),
        (lambda b, x: b.conv(x, x, padding=(1, 1, 1)), "padding must be one integer or 2"),
        (lambda b, x: b.add(x, b.tensor("b", (4,))), r"do not broadcast: x is \[1, 4, 5, 5\], b is \[4\]"),
        (lambda b, x: b.pointwise("relu", x), 'did you mean "RELU_FWD"'),
        (lambda b, x: b.matmul(x, b.tensor("b", (4, 5))), "M, K and K, N"),
        (lambda b, x: b.node("matmull", {}, {}), 'did you mean "matmul"'),
        (lambda b, x: b.node("matmul", {"a": x}, {"c": x}), '"b" needs a tensor'),
        (lambda b, x: b.node("matmul", {"c": x}, {}), 'matmul has no input "c"'),
        (lambda b, x: (b.relu(x), b.build()), r"call output\(\)"),
        (lambda b, x: b.relu(GraphBuilder().tensor("other", (9,))), 'tensor "other" .* is not from this builder'),
    ],
)
def test_mistakes_are_named(step, message):
    builder = GraphBuilder()
    with pytest.raises(GraphError, match=message):
        step(builder, builder.tensor("x", (1, 4, 5, 5)))
