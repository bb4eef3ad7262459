"""The exported plugin on a GPU. On NVIDIA's, a stand-in forwards its HIP calls to CUDA and NVRTC."""

import ctypes
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from ingestor import Library
from ingestor.export import HANDWRITTEN
from ingestor.trial.harness import Harness
from ingestor.trial.problem import TrialProblem
from tests.ingestor.export.building import build_plugin, build_stand_in, export
from tests.ingestor.export.hipdnn import Plugin
from tests.kernels.conv.cases import CASES, assert_right
from umd import GraphBuilder

LIBRARY = Library()


@pytest.fixture(scope="module")
def plugin(gpu, tmp_path_factory):
    if not shutil.which("cmake"):
        pytest.skip("cmake is not installed")
    folder = tmp_path_factory.mktemp("plugin")
    libraries = hip_over_cuda(folder) if gpu.target.backend == "cuda" else {}
    # A small cache, so that kernels are unloaded while others run.
    return Plugin(build_plugin(export(LIBRARY, folder / "out"), UKD_CACHED_KERNELS=2, **libraries))


def hip_over_cuda(folder):
    if not (nvcc := shutil.which("nvcc")):
        pytest.skip("needs the CUDA toolkit")
    toolkit = Path(nvcc).resolve().parents[1]
    libraries = toolkit / "lib64"
    flags = (
        f"-I{HANDWRITTEN}",
        f"-I{toolkit}/include",
        f"-L{libraries}",
        f"-L{libraries}/stubs",
        f"-Wl,-rpath,{libraries}",
    )
    cuda = build_stand_in("hip_over_cuda", folder, *flags, "-lcuda", "-lnvrtc")
    return {"UKD_HIP_LIBRARY": cuda, "UKD_HIPRTC_LIBRARY": cuda}


@pytest.fixture
def handle(plugin):
    with plugin.handle() as handle:
        yield handle


def run_through(handle, candidate, gpu, knobs=()):
    """Checks the plugin's result against the reference, between guard bands, in a graph capture and in place."""
    recipe = candidate.recipe()
    harness = Harness(TrialProblem.prepare(recipe.graph), gpu)
    by_value = [tensor.uid for tensor in recipe.graph.inputs if tensor.is_runtime_pass_by_value]
    # The harness makes room for the workspace when it loads a recipe. From then on the plugin launches.
    harness.plan(recipe)
    with handle.context(recipe.engine, recipe.graph, knobs) as context:
        assert context.workspace_bytes == recipe.workspace_bytes
        streams = []

        def launch(arguments, workspace, stream):
            floats = {uid: ctypes.c_float(arguments[uid]) for uid in by_value}
            streams.append(stream)
            handle.set_stream(stream)
            context.execute(arguments | {uid: ctypes.addressof(value) for uid, value in floats.items()}, workspace)
            handle.set_stream(None)

        harness.plan = lambda _: SimpleNamespace(launch=launch)
        outcome = harness.check(recipe)
    assert streams and outcome.status == "verified", f"{candidate.kernel}: {outcome.message}"
    return harness.outputs()[recipe.graph.outputs[0].uid]


# No kernel with a tensor map, which HIP lacks, applies to these.
@pytest.mark.parametrize("name", ["3x3", "3x3 last", "1x1", "views", "half stem last", "bfloat16 3x3", "depthwise"])
def test_fused_convolutions_are_right_in_every_family(handle, gpu, name):
    graph = CASES[name].graph()
    assert handle.applicable(graph) == ["ukd:conv_fwd"]
    families = LIBRARY.select(graph, gpu.name, allow=["winograd"]).knobs["family"].values
    for knobs in [{}, *({"family": family} for family in families)]:
        best = LIBRARY.select(graph, gpu.name, knobs).best
        assert run_through(handle, best, gpu, knobs).tobytes() == assert_right(best, gpu).tobytes()


def test_a_pass_by_value_tensor_and_work_in_place(handle, gpu):
    builder = GraphBuilder()
    number = builder.tensor("number", (1,), is_runtime_pass_by_value=True)
    builder.output(builder.add(builder.tensor("x", (3, 1000)), number), "y")
    best = LIBRARY.select(builder.build(), gpu.name).best
    assert best.recipe().in_place
    run_through(handle, best, gpu)
