import shutil

import numpy as np
import pytest
from msgspec.structs import replace

from ingestor import Launches, Library, native
from ingestor.recipe import Launch, Pointer, RuntimeScalar, Scalar
from ingestor.selection import natives
from tests.ingestor.authoring import names, negation
from tests.ingestor.selection.test_selection import with_tensor
from umd import GraphBuilder, UkdError

CONVOLUTION = """
extern "C" __global__ void ConvFwd(const HIP_PLUGIN_CONV_TYPE* x, const HIP_PLUGIN_CONV_TYPE* w,
                                   HIP_PLUGIN_CONV_TYPE* y, int n, int c, int h, int width, int k, int r, int s) {
    const int p = h - r + 1, q = width - s + 1, out = blockIdx.x * HIP_PLUGIN_CONV_BLOCK_SIZE + threadIdx.x;
    if (out >= n * k * p * q) return;
    float sum = 0;
    for (int tap = 0; tap < c * r * s; ++tap) {
        const int row = out / q % p + tap / s % r, column = out % q + tap % s;
        sum += x[((out / (k * p * q) * c + tap / (r * s)) * h + row) * width + column]
             * w[out / (p * q) % k * c * r * s + tap];
    }
    y[out] = sum;
}
"""


def test_hipdnns_declarative_convolution_runs_with_its_two_symbols(shared_data, tmp_path):
    folder = shutil.copytree(shared_data / "descriptor-sets" / "conv_fwd_declarative", tmp_path / "set")
    folder.chmod(0o755)
    (folder / "kernels").mkdir()
    (folder / "kernels" / "ConvFwd.cpp").write_text(CONVOLUTION)
    builder = GraphBuilder("convolution")
    builder.output(builder.conv(builder.tensor("x", (2, 3, 5, 6)), builder.tensor("w", (4, 3, 2, 3))), "y")
    graph, library = builder.build(), Library(folder, builtin=False)
    assert "is not registered" in library.select(graph).declined[0].reason

    native("hipkernel.conv_fwd.kernel_match")(lambda problem: problem["$x.dtype"] == problem.kernel["dtype"])
    native("hipkernel.conv_fwd.score")(lambda problem: problem.kernel["block_size"])
    assert names(library.select(graph)) == ["conv_fwd_declarative.f32_block256", "conv_fwd_declarative.f32_block64"]
    random = np.random.default_rng(0)
    x, w = (random.integers(-4, 5, dims).astype(np.float32) for dims in ((2, 3, 5, 6), (4, 3, 2, 3)))
    y = np.empty((2, 4, 4, 4), np.float32)
    library.plan(graph).execute({"x": x, "w": w, "y": y})
    windows = np.lib.stride_tricks.sliding_window_view(x, (2, 3), axis=(2, 3))
    np.testing.assert_array_equal(y, np.einsum("ncpqrs,kcrs->nkpq", windows, w))


def test_criteria_and_formulas_read_what_a_native_graph_match_binds(engine):
    @native("test.match")
    def match(graph, device):
        (x,), (y,) = graph.inputs, graph.outputs
        return {"x": x, "y": y, "neg": graph.nodes[0], "problem.rows": x.dims[0]} if x.rank == 2 else None

    engine.ued["graph_match"] = {"native": "test.match"}
    del engine.umd["nodes"]
    engine.clauses.append({"==": ["$problem.rows", 4]})
    assert engine.reasons(negation((4,))) == 'the native graph match "test.match" said no'
    assert "$problem.rows = 5" in engine.reasons(negation((5, 6)))
    x, y = np.ones((4, 6), np.float32), np.empty((4, 6), np.float32)
    engine.library().plan(negation()).execute({"x": x, "y": y})
    np.testing.assert_array_equal(y, -x)


def test_a_graph_matcher_runs_once_and_a_kernel_matcher_for_each_kernel(engine):
    calls = []
    native("test.graph")(lambda problem: calls.append(dict(problem.kernel)) or problem["$x.rank"] == 2)
    native("test.kernel")(lambda problem: problem["$kernel.block"] > 64)
    for scope in ("graph", "kernel"):
        engine.kdp["matchers"].append(engine.add("umd", scope, scope=scope, match_symbol=f"test.{scope}")["id"])
    assert (engine.selected(), calls) == (["b256"], [{}])
    assert engine.reasons() == 'the native matcher "test.kernel" said no   (b64)'
    assert engine.reasons(negation((4,))) == 'the native matcher "test.graph" said no'


def test_a_plan_builder_gives_the_launches(engine):
    @native("test.dispatch")
    def build(problem, sources):
        arguments = Pointer("x", problem["$x.uid"]), Pointer("y", problem["$y.uid"]), Scalar("count", "i32", 6)
        block = problem.kernel["block"], 1, 1
        return Launches((Launch(sources[""], (1, 1, 1), block, 0, arguments),), workspace_bytes=block[0])

    engine.udd = engine.descriptor("udd", dispatch_symbol="test.dispatch")
    assert engine.selected(max_workspace=100) == ["b64"]
    x, y = np.ones(6, np.float32), np.empty(6, np.float32)
    engine.library().plan(negation((6,))).execute({"x": x, "y": y})
    np.testing.assert_array_equal(y, -x)


def test_a_failure_in_native_code_names_the_symbol(engine):
    native("test.broken")(lambda problem: 1 / 0)
    engine.kdp["matchers"].append(engine.add("umd", "broken", match_symbol="test.broken")["id"])
    with pytest.raises(UkdError, match=r'the native symbol "test\.broken" failed: ZeroDivisionError'):
        engine.selected()


def test_a_package_registers_symbols_as_entry_points(engine, tmp_path, monkeypatch, request):
    (info := tmp_path / "site" / "plugin-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[ukd.natives]\ntest.large = ukd_test_plugin:large\n")
    (info.parent / "ukd_test_plugin.py").write_text("def large(problem):\n    return problem.kernel['block'] > 64\n")
    monkeypatch.syspath_prepend(info.parent)
    natives._entry_points.cache_clear()
    request.addfinalizer(natives._entry_points.cache_clear)
    engine.kdp["matchers"].append(engine.add("umd", "large", match_symbol="test.large")["id"])
    assert engine.selected() == ["b256"]


def test_python_in_a_descriptor_folder_is_never_run(engine, ukd, tmp_path, monkeypatch):
    engine.kdp["matchers"].append(engine.add("umd", "sly", match_symbol="sly:match")["id"])
    (engine.write() / "sly.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nmatch = bool")
    monkeypatch.chdir(engine.folder)
    negation().save("graph.json")
    assert (ukd("check", ".")[0], ukd("select", "graph.json", "-d", ".")[0]) == (0, 1)
    assert not (tmp_path / "ran").exists()


def as_plan_builder(engine, **changes):
    """Replaces the engine's formulas by a plan builder that makes the same launch."""

    @native("test.same")
    def build(problem, sources):
        count, block = problem["$y.numel"], problem.kernel["block"]
        arguments = Pointer("x", problem["$x.uid"]), Pointer("y", problem["$y.uid"]), Scalar("count", "i32", count)
        launch = Launch(sources[""], (np.int64(-(-count // block)), 1, 1), (block, 1, 1), 0, arguments)
        return Launches((replace(launch, **changes),))

    engine.udd = engine.descriptor("udd", dispatch_symbol="test.same")


@pytest.mark.parametrize(
    ("graph", "block", "cause"),
    [
        (with_tensor(negation(), "x", virtual=True), 64, "is virtual"),
        (negation(strides=(-6, 1)), 64, "has a negative stride"),
        (with_tensor(negation((1,)), "x", value_type="Float32Value", value=1.0), 64, "no memory to point to"),
        (negation(y_strides=(1, 1)), 64, "overlap"),
        (negation(), 2048, "block.x is 2048"),
        (negation((2**31,)), 64, '"count" is 2147483648, which does not fit i32'),
        (negation((2**40,)), 64, "grid.x is 17179869184"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_plan_builder_is_declined_as_formulas_are(engine, graph, block, cause):
    engine.kernels[:] = [engine.kernel("only", block=block)]
    (by_formulas,) = engine.library().select(graph, "sm_90").declined
    as_plan_builder(engine)
    selection = engine.library().select(graph, "sm_90")
    assert not selection
    assert [each.decline.detail for each in selection.declined] == [by_formulas.decline.detail]
    assert cause in by_formulas.reason


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"arguments": ()}, "no launch takes it"),
        ({"arguments": (Pointer("x", 77),)}, "uid 77, which no tensor has"),
        ({"arguments": (RuntimeScalar("x", "f32", negation().inputs[0].uid),)}, "is not passed by value"),
        ({"shared_mem_bytes": 1 << 20}, "shared_mem_bytes is 1048576"),
        ({"grid": (1.5, 1, 1)}, "grid.x is unknown"),
        ({"grid": (None, 1, 1)}, "grid.x is unknown"),
        ({"block": (64, 64, 1)}, "threads in a block is 4096"),
    ],
)
def test_a_plan_builders_own_faults_are_declined(engine, changes, cause):
    as_plan_builder(engine, **changes)
    assert not engine.selected(device="sm_90")
    assert cause in engine.reasons(device="sm_90")


def test_a_malformed_launch_names_its_plan_builder(engine):
    as_plan_builder(engine, grid=(1,))
    with pytest.raises(UkdError, match=r'the plan builder "test\.same" must make each launch'):
        engine.selected()
