import json
import math
from pathlib import Path

import pytest
from msgspec.structs import replace

from ingestor import Library
from ingestor.starter.samples import sample_graph
from umd import Graph, GraphBuilder
from umd.graph import OPS

CONV = Path(__file__).parents[3] / "examples" / "conv_bias_relu.json"
HOSTILE = ['a"b', "*/ }\n#error x\\", "int", "kernel", "X", "x", "", "$x", "= 1", "naïve \u2028\U0001f600", "n" * 5000]

pytestmark = pytest.mark.usefixtures("without_builtin")


@pytest.fixture
def start(ukd, tmp_path):
    """Writes the engine for a graph, and sees that it is sound and matches. Gives its library."""

    def write(graph):
        graph.save(tmp_path / "given.fb")
        folder = tmp_path / "mine"
        status, printed = ukd("new", folder, "--from", tmp_path / "given.fb")
        assert status == 0, printed
        assert ukd("check", "--strict", folder) == (0, "6 files checked: no faults\n")
        library = Library(folder, builtin=False, device="cpu")
        assert len(library.select(graph).candidates) == 2
        return library

    return write


def custom(names=("a",), id="acme.op", rank=2, dtype="FLOAT"):
    builder = GraphBuilder(dtype=dtype)
    inputs = {"inputs": [builder.tensor(name, (2,) * rank) for name in names]}
    builder.node("custom_op", inputs, {"outputs": [builder.tensor("out", (3,))]}, custom_op_id=id)
    return builder.build()


def awkward():
    """Has ragged tensors, numbers of each kind, a tensor on two edges, odd layouts and a second output."""
    builder = GraphBuilder(dtype="HALF")
    offsets = builder.tensor("offsets", (3, 1, 1, 1), "INT32")
    ragged = {"layout": "bshd", "ragged_offset_tensor_uid": offsets.uid, "ragged_offset_multiplier": 16}
    q, o = (builder.tensor(name, (2, 2, 5, 8), **ragged) for name in "qo")
    kv = builder.tensor("kv", (2, 2, 5, 8), strides=(200, 100, 16, 2), alignment=2)
    inputs = {
        "q": q,
        "k": kv,
        "v": kv,
        "scale": builder.tensor("scale", (1,), "FLOAT", is_runtime_pass_by_value=True),
        "seed": builder.constant("seed", 2**60 + 1, "INT64"),
        "attn_mask": builder.tensor("mask", (2, 2, 5, 5), "FP8_E4M3", layout=[3, 0, 2, 1]),
        "dropout_scale": builder.constant("dropout", 1.25, "FLOAT"),
    }
    stats = builder.tensor("stats", (2, 2, 5, 1), "FLOAT")
    builder.node("sdpa_fwd", inputs, {"o": o, "stats": stats}, left_bound=3, dropout_probability=0.1)
    return builder.build(is_override_shape_enabled=True)


@pytest.mark.parametrize("op", OPS)
def test_each_op_has_a_sample_that_its_engine_matches(ukd, tmp_path, op):
    assert ukd("new", tmp_path / "mine", "--op", op)[0] == 0
    assert ukd("check", "--strict", tmp_path / "mine")[0] == 0
    graph = Graph.load(tmp_path / "mine" / "graph.json")
    assert [node.op for node in graph.nodes] == [op]
    assert max(tensor.numel for tensor in graph.outputs) > 1
    assert Library(tmp_path / "mine", builtin=False).select(graph, device="gfx942")


def test_each_of_hipdnns_graphs_gets_an_engine(ukd, tmp_path, shared_data):
    files = sorted((shared_data / "graphs").glob("*.json"))
    assert files
    for file in files:
        assert ukd("new", tmp_path / file.stem, "--from", file)[0] == 0
        library = Library(tmp_path / file.stem, builtin=False)
        assert not library.diagnostics
        assert library.select(Graph.load(file), device="gfx942")


@pytest.mark.parametrize(
    "graph",
    [awkward(), custom(HOSTILE), custom([f"t{index}" for index in range(64)], rank=6)],
    ids=["awkward", "hostile names", "too many parameters"],
)
def test_the_kernel_compiles_with_the_parameters_that_the_launch_passes(start, graph):
    assert start(graph).plan(graph)


def test_only_the_body_is_left_to_write(start, ukd, tmp_path):
    builder = GraphBuilder()
    x = builder.tensor("x", (6, 35), layout=[1, 0])
    builder.output(builder.relu(builder.add(x, builder.constant("shift", 0.25, "FLOAT")), slope=0.1), "y")
    start(builder.build())
    folder = tmp_path / "mine"
    body = """const float sum = x_ptr[i / x_dims[1] * x_strides[0] + i % x_dims[1] * x_strides[1]] + shift_value;
    y_ptr[i / y_dims[1] * y_strides[0] + i % y_dims[1] * y_strides[1]] =
        sum <= 0 ? sum * relu_fwd_relu_lower_clip_slope : sum;"""
    kernel = folder / "mine.hip"
    kernel.write_text(kernel.read_text().replace("// Compute element i of y here.", body))
    status, printed = ukd("run", folder / "graph.json", "-d", folder, "--no-builtin", "--json")
    assert (status, json.loads(printed)["status"]) == (0, "verified")


def test_the_criteria_decline_a_graph_that_differs_in_anything(start):
    graph = Graph.load(CONV)
    library = start(graph)
    others = [graph.with_attribute(0, "dilation", (2, 1)), graph.with_attribute(2, "relu_upper_clip", 6)]
    others.append(replace(graph, nodes=(replace(graph.nodes[0], compute_data_type="HALF"), *graph.nodes[1:])))
    for uid, tensor in graph.tensors.items():
        changes = [{"dtype": "INT8"}, {"dims": (*tensor.dims[:3], 7)}, {"virtual": not tensor.virtual}]
        if not tensor.virtual:
            changes.append({"strides": tuple(2 * stride for stride in tensor.strides)})
        others += [replace(graph, tensors=graph.tensors | {uid: replace(tensor, **each)}) for each in changes]
    assert not any(map(library.select, others))


def linear(m, k, n, other_k=None, bias_rows=1):
    builder = GraphBuilder()
    product = builder.matmul(builder.tensor("a", (m, k)), builder.tensor("b", (k, n)))
    builder.output(builder.add(product, builder.tensor("bias", (bias_rows, n))), "y")
    graph = builder.build()
    return replace(graph, tensors={uid: _with_k(each, other_k) for uid, each in graph.tensors.items()})


def _with_k(tensor, k):
    return replace(tensor, dims=(k, tensor.dims[1])) if k and tensor.name == "b" else tensor


def test_deleting_a_size_frees_it_and_keeps_the_dims_in_step(start, tmp_path):
    start(linear(8, 8, 24))
    file = tmp_path / "mine" / "mine.umd.json"
    text = file.read_text()
    file.write_text(text.replace('"= $a.dims[0] == 8",', "").replace('"= $a.dims[1] == 8",', ""))
    library = Library(file.parent, builtin=False, device="cpu")
    assert library.select(linear(3, 50, 24))
    assert not any(map(library.select, [linear(3, 50, 25), linear(3, 50, 24, 49), linear(3, 50, 24, bias_rows=3)]))


@pytest.mark.parametrize("id", ["$x", "$$", "= 1 + 1", "it's \\ \"\n\u2028\U0001f600", "", "z" * 5000], ids=len)
def test_the_id_of_a_custom_op_stays_text(start, id):
    assert not start(custom(id=id)).select(custom(id=f"{id}x"))


@pytest.mark.parametrize("clip", [0.1, -1e-45, 3.4028234e38, math.inf, -math.inf])
def test_a_float_attribute_is_pinned_exactly(start, clip):
    graph = sample_graph("pointwise").with_attribute(0, "relu_upper_clip", clip)
    assert not start(graph).select(graph.with_attribute(0, "relu_upper_clip", 0.10000001))


@pytest.mark.parametrize("dims", [(), (0, 3), (1,)])
def test_a_tensor_may_have_no_axis_or_no_element(start, dims):
    builder = GraphBuilder()
    builder.output(builder.relu(builder.tensor("x", dims)), "y")
    start(builder.build())


def chain(length, strides=(1,)):
    builder = GraphBuilder()
    x = builder.tensor("x", (4,), strides=strides)
    for _ in range(length):
        x = builder.add(builder.tensor("term", (4,)), x)
    builder.output(x, "y")
    return builder.build()


def test_a_graph_may_have_as_many_nodes_as_a_pattern(start):
    start(chain(32))


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        (chain(33), "a pattern has 1 to 32 nodes, and the graph has 33"),
        (chain(1, (-1,)), "has a negative stride"),
        (replace(chain(1), min_required_engine_api_version=(1, 5, 0)), "needs sdk_version 1.5"),
    ],
)
def test_a_graph_that_no_pack_can_serve_is_refused_and_nothing_is_written(ukd, tmp_path, graph, cause):
    graph.save(file := tmp_path / "given.json")
    status, printed = ukd("new", tmp_path / "mine", "--from", file)
    assert (status, list(tmp_path.iterdir())) == (2, [file])
    assert printed.startswith(f"error: {file}: ")
    assert cause in printed


def test_bad_options_are_refused(ukd, tmp_path):
    assert 'did you mean "matmul"' in ukd("new", tmp_path / "mine", "--op", "matmull")[1]
    assert ukd("new", tmp_path / "mine", "--op", "matmul", "--from", CONV)[0] == 2
    assert ukd("new", tmp_path / "mine", "--from", tmp_path / "missing.json")[0] == 2
    assert not list(tmp_path.iterdir())
