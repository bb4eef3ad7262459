import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

from ingestor import Library
from ingestor.backends import find_device
from ingestor.trial import Harness, TrialProblem
from ingestor.trial.archive import read_inputs
from tests.kernels.elementwise.cases import add_graph, operand, relu_graph
from umd.files.errors import UkdError
from umd.graph import Graph, GraphBuilder

REPOSITORY = Path(__file__).parents[3]
RELU = relu_graph(operand((2, 3, 2, 2), "BFLOAT16", layout="nhwc"))


@pytest.fixture
def run(ukd, tmp_path):
    def run(graph, *arguments):
        graph.save(tmp_path / "graph.json")
        return ukd("run", tmp_path / "graph.json", *arguments)

    return run


def test_given_inputs_and_a_knob_give_outputs_in_logical_shape(run, tmp_path):
    x = np.arange(-12, 12).reshape(2, 3, 2, 2)
    np.savez_compressed(tmp_path / "in.npz", x=x)
    files = ("--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out")
    status, printed = run(RELU, *files, "--knob", "negative_slope=0.5", "--json")
    report = json.loads(printed)
    assert status == 0
    assert report.items() >= {"engine": "ukd:relu", "device": "cpu", "verified": True, "max_error": 0}.items()
    assert report["time_us"] > 0
    with np.load(tmp_path / "out") as outputs:
        assert list(outputs) == ["1"]
        np.testing.assert_array_equal(outputs["1"], np.maximum(x, x / 2).astype(np.float32), strict=True)


def test_a_kernel_by_name(run):
    last = Library().select(RELU).candidates[-1].kernel
    status, printed = run(RELU, "--kernel", last, "--seed", 3, "--special-values")
    assert status == 0
    assert f"ukd:relu / {last}\n" in printed
    assert "result  verified" in printed
    assert "data    special\n" in printed

    status, printed = run(RELU, "--kernel", last[1:])
    assert status == 2
    assert f'did you mean "{last}"' in printed
    dense = Library().select(RELU).best.kernel
    status, printed = run(relu_graph(operand((4,), strides=(2,))), "--kernel", dense)
    assert status == 1
    assert "does not apply to this graph:\n  ukd:relu / dense: " in printed


def test_a_declined_graph(run):
    status, printed = run(relu_graph(operand((4,), "DOUBLE")), "--json")
    report = json.loads(printed)
    assert (status, report["kernel"], report["verified"], report["status"]) == (1, None, False, "declined")
    assert "DOUBLE" in report["message"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device", "gfx94z"], "is not cpu, hip"),
        (["--timeout", "0"], "--timeout must be above 0"),
        (["--inputs", "no such file.npz"], "no such file.npz: No such file"),
        (["--engine", "ukd:rellu"], 'did you mean "ukd:relu"'),
    ],
)
def test_unusable_options(run, arguments, message):
    status, printed = run(RELU, *arguments)
    assert status == 2
    assert message in printed


@pytest.fixture
def altered_relu(tmp_path):
    """A copy of the built-in engine, with another kernel body or a change to its matcher."""

    def alter(body, old="", new=""):
        folder = shutil.copytree(REPOSITORY / "descriptors" / "relu", tmp_path / "engine")
        for path in folder.glob("*.json"):
            text = path.read_text().replace('"embedded_source", "source_file": "kernels/', '"hip", "source": "')
            path.write_text(text.replace("entry_point", "entry").replace(old, new))
        (folder / "relu.hip").write_text(
            'extern "C" __global__ void relu(float* x, float* y, long long count, float slope) {\n'
            f"for (int i = 0; i < count; ++i) {body}; }}"
        )
        return "-d", folder, "--no-builtin"

    return alter


@pytest.mark.parametrize(
    ("body", "code", "message"),
    [
        ("y[i] = x[i]", 1, "FAILED (wrong): "),
        ("*(volatile int*)(count * 8) = 0", 1, "FAILED ("),
        ("while (count) *(volatile float*)y = 0", 1, "FAILED (hang): did not finish in 1 s"),
        ("y[i] = z", 2, "relu.hip:2:"),
    ],
)
def test_a_bad_kernel_gives_a_message(run, altered_relu, body, code, message):
    status, printed = run(relu_graph(operand((16,))), *altered_relu(body), "--timeout", 1)
    assert status == code
    assert message in printed


def test_nan_is_tried_on_request(run, altered_relu):
    arguments = relu_graph(operand((16,))), *altered_relu("y[i] = fmaxf(x[i], 0)")
    status, printed = run(*arguments)
    assert status == 0
    assert "data    ordinary, masked, wide, cancelling\n" in printed
    status, printed = run(*arguments, "--special-values")
    assert status == 1
    assert "FAILED (wrong)" in printed


def test_an_op_without_a_reference_is_unverified(run, altered_relu):
    builder = GraphBuilder()
    builder.output(builder.pointwise("GEN_INDEX", builder.tensor("x", (16,))))
    status, printed = run(builder.build(), *altered_relu("y[i] = x[i]", "RELU_FWD", "GEN_INDEX"))
    assert status == 1
    assert "unverified: the reference does not cover pointwise GEN_INDEX" in printed


def test_a_matcher_that_accepts_nonsense_is_a_failure(run, altered_relu):
    builder = GraphBuilder()
    x, y = builder.tensor("x", (2, 3)), builder.tensor("y", (3, 2))
    builder.node("pointwise", {"in_0": x}, {"out_0": y}, operation="RELU_FWD")
    status, printed = run(builder.build(), *altered_relu("", "$x.dims == $y.dims", "$x.rank == $y.rank"))
    assert status == 1
    assert "accepts a graph that has no right result" in printed


SUM = add_graph(operand((2,)), operand((2,)))


def test_inputs_by_uid_or_name(tmp_path):
    np.savez(tmp_path / "in.npz", **{"0": [1, 2], "a": [1.0, 2.0], "b": np.array([3, 4], ">f8"), "y": [0]})
    assert {uid: x.tolist() for uid, x in read_inputs(tmp_path / "in.npz", SUM).items()} == {0: [1, 2], 1: [3, 4]}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": [1, 2]}, r'"arr_0" is not the uid or the name of an input; the graph takes tensor "a" \(uid 0\)'),
        ({"a": [1, 2, 3]}, r'"a" has dims \[2\], but its array has \[3\]'),
        ({"a": [1, 2], "0": [1, 3]}, "given twice"),
        ({"a": np.zeros(10**6)}, "far larger"),
        ({"a": np.array([None, 1])}, "not an .npz file of numbers"),
    ],
)
def test_unusable_arrays(tmp_path, arrays, message):
    np.savez_compressed(tmp_path / "in.npz", **arrays)
    with pytest.raises(UkdError, match=f"in.npz: .*{message}"):
        read_inputs(tmp_path / "in.npz", SUM)


def test_a_damaged_archive_is_read_right_or_refused(tmp_path):
    path = tmp_path / "in.npz"
    np.savez_compressed(path, a=[1, 2])
    with zipfile.ZipFile(path) as archive:
        member = archive.read("a.npy")
    good, refusals = path.read_bytes(), 0
    for place in range(len(good) + 70):
        if place < len(good):
            path.write_bytes(good[:place] + bytes([good[place] ^ 0x5C]) + good[place + 1 :])
        else:
            with zipfile.ZipFile(path, "w") as archive:
                archive.writestr("a.npy", member[: place - len(good)] + b"(" + member[place - len(good) + 1 :])
        try:
            assert [x.tolist() for x in read_inputs(path, SUM).values()] == [[1, 2]]
        except UkdError:
            refusals += 1
    assert refusals > 100


def test_hipdnns_activation_graphs_verify(shared_data, ukd):
    library, cpu = Library(), find_device("cpu")
    paths = [path for path in sorted((shared_data / "graphs").glob("activation__*")) if "sigmoid" not in path.name]
    assert len(paths) == 5
    for graph in map(Graph.load, paths):
        assert Harness(TrialProblem.prepare(graph), cpu).check(library.select(graph).best.recipe()).status == "verified"
    for name in ("sample_add", "sample_conv_fwd"):
        status, printed = ukd("run", shared_data / "graphs" / f"{name}.json", "--data", "ordinary", "--json")
        assert (status, json.loads(printed)["verified"]) == (0, True)


def test_hipdnns_other_graphs_are_declined_with_a_reason(shared_data, ukd):
    served = ("conv_fwd", "conv_bias", "conv3d", "relu", "leaky", "add")
    others = [path for path in (shared_data / "graphs").iterdir() if not any(word in path.name for word in served)]
    assert len(others) > 10
    for path in others:
        status, printed = ukd("run", path)
        assert status == 1, path.name
        assert printed.startswith("no kernel applies to this graph on cpu:\n  ukd:")
