from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from umd.files.errors import GraphError
from umd.graph import shapes
from umd.testing import graphs

SMALL_DIMS = [dims for rank in range(4) for dims in product((0, 1, 2), repeat=rank)]


@pytest.mark.parametrize(
    ("op", "edges", "function"), [("matmul", ("a", "b"), np.matmul), ("pointwise", ("in_0", "in_1"), np.add)]
)
def test_a_rule_agrees_with_numpy(op, edges, function):
    for pair in product(SMALL_DIMS, repeat=2):
        inputs = dict(zip(edges, pair, strict=True))
        try:
            result = function(*map(np.zeros, pair))
        except ValueError:
            with pytest.raises(GraphError):
                shapes.RULES[op](inputs, {"operation": "ADD"}, {})
        else:
            assert list(shapes.RULES[op](inputs, {"operation": "ADD"}, {}).values()) == [result.shape]


def test_a_convolution_s_extent_counts_the_places_where_the_filter_fits():
    for size, taps, pre, post, stride, dilation in product(range(6), (1, 2, 3), (0, 2), (0, 1), (1, 2, 3), (1, 2)):
        places = [start for start in range(-pre, size + post, stride) if start + dilation * (taps - 1) < size + post]
        assert max(shapes.output_extent(size, taps, pre, post, stride, dilation), 0) == len(places)


@pytest.mark.parametrize("op", shapes.RULES)
@settings(max_examples=20)
@given(data=st.data())
def test_generated_nodes_follow_the_rule_of_their_op(op, data):
    graph = data.draw(graphs(op))
    node = graph.nodes[0]
    inputs = {edge: graph.tensors[uid].dims for edge, uid in node.inputs.items()}
    outputs = {edge: graph.tensors[uid].dims for edge, uid in node.outputs.items()}
    assert shapes.RULES[op](inputs, node.attributes, outputs) == outputs
