import json
import math
import re
from functools import reduce
from operator import getitem

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.umd.graph.samples import conv_bias_relu, document, every_op
from umd.files.errors import GraphError
from umd.graph import Graph
from umd.graph.structure import MAX_NODES

GONE = object()


def edited(path, value):
    graph = document()
    holder = reduce(getitem, path[:-1], graph)
    if value is GONE:
        del holder[path[-1]]
    else:
        holder[path[-1]] = value
    return graph


def paths(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield (*path, key)
        yield from paths(child, (*path, key))


def test_hipdnn_graphs_load_and_survive_both_forms(shared_data):
    files = sorted((shared_data / "graphs").glob("*.json"))
    assert files
    for file in files:
        graph = Graph.load(file)
        assert graph.outputs
        assert Graph.from_bytes(graph.to_bytes()) == graph == Graph.from_json(graph.to_json())


def test_nodes_are_written_as_hipdnn_writes_them(shared_data):
    file = next((shared_data / "graphs").glob("conv_bias_relu__*.json"))
    assert json.loads(Graph.load(file).to_json())["nodes"] == json.loads(file.read_text())["nodes"]


@pytest.mark.parametrize(("seed", "chance"), [(0, 0), (1, 0.5), (2, 0.5), (3, 1)])
def test_every_op_survives_json(seed, chance):
    graph = every_op(seed, chance)
    assert Graph.from_json(graph.to_json()) == graph


def test_enums_are_written_in_hipdnns_spelling():
    graph = every_op(0)
    index = {node.op: index for index, node in enumerate(graph.nodes)}
    graph = graph.with_attribute(index["reduction"], "mode", "MIN")
    for op in ("layernorm", "rms_norm"):
        graph = graph.with_attribute(index[op], "forward_phase", "training")
    nodes = json.loads(graph.to_json())["nodes"]
    assert graph.nodes[index["reduction"]].attributes["mode"] == "MIN_OP"
    assert nodes[index["reduction"]]["mode"] == "min"
    assert [nodes[index[op]]["forward_phase"] for op in ("layernorm", "rms_norm")] == [2, "TRAINING"]


def test_an_infinite_clip_is_written_as_plain_json():
    graph = conv_bias_relu().with_attribute(2, "relu_lower_clip", -math.inf)
    assert Graph.from_json(json.loads(graph.to_json(), parse_constant=pytest.fail)) == graph


@pytest.mark.parametrize("group", [None, "inputs", "outputs", "parameters", "attributes"])
def test_fields_may_sit_in_any_group(group):
    graph = document()
    for node in graph["nodes"]:
        fields = node.pop("inputs") | node.pop("outputs") | node.pop("parameters", {})
        fields = {key: value for key, value in fields.items() if value is not None}
        node |= {group: fields} if group else fields
    assert Graph.from_json(graph) == conv_bias_relu()


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (("tensors", 0, "data_type"), "unset"),
        (("tensors", 3, "data_type"), "UNSET"),
        (("tensors", 0, "data_type"), "Half"),
        (("tensors", 0, "dims", 0), 2.0),
        (("tensors", 0, "virtual"), GONE),
        (("tensors", 0, "value_type"), "NONE"),
        (("nodes", 0, "compute_data_type"), "unset"),
        (("nodes", 2, "inputs", "relu_upper_clip"), 6.00000001),
        (("nodes", 2, "inputs", "a_field_of_next_year"), False),
        (("_comment",), "mine"),
    ],
)
def test_other_spellings_give_the_same_graph(path, value):
    assert Graph.from_json(edited(path, value)) == conv_bias_relu()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_files_as_editors_save_them(encoding):
    text = " // mine\n" + conv_bias_relu().to_json()
    assert Graph.from_bytes(text.replace("\n", "\r\n").encode(encoding)) == conv_bias_relu()


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("nodes",), GONE, 'not a hipDNN graph: it has no list of "nodes"'),
        (("nodes",), [{}] * (MAX_NODES + 1), f"the limit is {MAX_NODES}"),
        (("id",), "nonsense", "id: expected a UUID"),
        (("name",), "\ud800", "name: expected a string of Unicode text"),
        (("min_required_engine_api_version",), {"major": -1}, "version: expected an integer from 0 to 4294967295"),
        (("tensors", 1, "uid"), GONE, 'tensors[1] ("w"): "uid" is missing'),
        (("tensors", 1, "uid"), 0, 'tensor "w" (uid 0) repeats the uid of tensor "x" (uid 0)'),
        (("tensors", 1, "uid"), 2**63, "uid: expected an integer from"),
        (("tensors", 1, "uid"), 9, 'node 0 ("convolution_fwd_0"): w is uid 1, which no tensor has'),
        (("tensors", 1, "dims"), [4, 8], 'tensor "w" (uid 1) has 2 dims but 4 strides'),
        (("tensors", 1, "dims"), [1] * 65, "has 65 dims; the limit is 64"),
        (("tensors", 1, "dims", 2), -3, 'tensor "w" (uid 1) has a negative dim'),
        (("tensors", 1, "dims", 2), True, "dims: expected an integer, found True"),
        (("tensors", 1, "dims", 2), 2.5, "dims: expected an integer, found 2.5"),
        (("tensors", 1, "data_type"), "float16", '"float16" is not a DataType; did you mean "HALF"?'),
        (("tensors", 1, "virtual"), "false", "virtual: expected true or false"),
        (("tensors", 1, "alignment"), 0, "has an alignment of 0"),
        (("tensors", 1, "ragged_offset_tensor_uid"), 9, "ragged offsets in uid 9, which no tensor has"),
        (("tensors", 1, "value"), 1, '"value" needs a "value_type"'),
        (("tensors", 1, "value_type"), "Float32Value", '"value" is missing'),
        (("tensors", 1, "value_type"), "float", "value_type: expected one of Float32Value"),
        (("nodes", 0, "type"), "ConvolutionFwd", 'did you mean "ConvolutionFwdAttributes"'),
        (("nodes", 0, "type"), "convolution_fwd", 'did you mean "ConvolutionFwdAttributes"'),
        (("nodes", 0, "inputs", "x_tensor_uid"), None, 'node 0 ("convolution_fwd_0"): "x_tensor_uid" is missing'),
        (("nodes", 0, "stride"), [2, 2], '"stride" is given twice, with different values'),
        (("nodes", 2, "inputs", "operation"), "swoosh", '"swoosh" is not a PointwiseMode'),
        (("nodes", 2, "inputs"), {"in_0_tensor_uid": 4, "relu_uper_clip": 6}, 'did you mean "relu_upper_clip"'),
        (("nodes", 2, "outputs", "out_0_tensor_uid"), 3, "(uid 3) has two producers: y of node 0"),
        (("nodes", 2, "inputs", "in_0_tensor_uid"), 5, 'cycle: node 2 ("pointwise_2") -> node 2'),
        (("nodes", 0, "inputs", "x_tensor_uid"), 5, "the graph has a cycle: node 0"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and value.isascii() else "",
)
def test_faults_are_named(path, value, message):
    with pytest.raises(GraphError, match=re.escape(message)):
        Graph.from_json(edited(path, value))


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "line 1: not JSON"), (b'{\n"a": 1,\n"a": 2}', "line 3: the key"), (b"[]", "expected a JSON object")],
)
def test_errors_name_the_file(tmp_path, content, message):
    file = tmp_path / "bad.json"
    file.write_bytes(content)
    with pytest.raises(GraphError, match=re.escape(f"{file}: {message}")):
        Graph.load(file)


def test_an_op_that_is_newer_than_ukd_loads_with_no_edges_and_cannot_be_written():
    graph = Graph.from_json(edited(("nodes", 0, "type"), "ConvolutionFftAttributes"))
    node = graph.nodes[0]
    assert (node.op, node.inputs, node.outputs) == ("unknown op ConvolutionFftAttributes", {}, {})
    assert [node.op for node in graph.nodes[1:]] == ["pointwise", "pointwise"]
    for write in (graph.to_json, graph.to_bytes):
        with pytest.raises(GraphError, match="an op that this version of ukd does not know"):
            write()


JUNK = [GONE, None, True, -1, 0, 3, 10**400, 1.5, math.inf, math.nan, "", "add", [], [[]], [None], {}, {"major": []}]


@settings(max_examples=300)
@given(st.sampled_from(list(paths(document()))), st.sampled_from(JUNK))
def test_an_edited_graph_is_refused_or_sound(path, junk):
    try:
        graph = Graph.from_json(edited(path, junk))
    except GraphError:
        return
    if (path[-1], junk) != ("type", "add"):  # which loads as an op that ukd does not know
        assert Graph.from_bytes(graph.to_bytes()) == graph
