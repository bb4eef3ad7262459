"""Plans on a real GPU: other libraries' arrays, streams, graph capture, threads and faults."""

import gc
import pickle
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from ingestor.backends import DeviceError
from ingestor.runtime.arrays import ArrayError
from ingestor.runtime.launches import LaunchError
from ingestor.runtime.plan import MAX_STREAM_WORKSPACES, Plan
from tests.ingestor.backends.dialect import Dialect
from tests.ingestor.backends.launching import run, write_source
from tests.ingestor.runtime.plans import SCALE, DlpackOnly, X, Y, scaled, scaling_recipe
from tests.ingestor.runtime.plans_in_pytorch import PlansInPyTorch
from tests.ingestor.runtime.preparing import adding_engine, addition

COUNT = 1 << 22


@pytest.fixture
def torch(device):
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("needs a PyTorch that is built for this GPU")
    return module


@pytest.fixture
def plan(device):
    return Plan(scaling_recipe(COUNT), device)


def pair(torch, value=1.0):
    return torch.full((1, COUNT), value, device="cuda"), torch.zeros(1, COUNT, device="cuda")


def holds(y, value):
    return (y.cpu().numpy() == scaled(np.ones((1, COUNT), np.float32), value)).all()


class TestDialect(Dialect):
    pass


class TestInPyTorch(PlansInPyTorch):
    pass


def test_the_device_reports_itself_as_pytorch_sees_it(device, torch):
    seen = torch.cuda.get_device_properties(0)
    assert (device.product, device.target.cu_count) == (seen.name, seen.multi_processor_count)
    assert device.target.total_global_mem == seen.total_memory


def test_arrays_on_the_host_are_refused(plan, torch):
    x, y = pair(torch)
    plan.execute({"x": x, "y": y, "scale": 2})
    assert holds(y, 2)
    for on_host in x.cpu(), x.cpu().numpy():
        with pytest.raises(ArrayError, match=f'"x" .* is on cpu; the plan runs on {plan.device.name}'):
            plan.execute({"x": on_host, "y": y, "scale": 2})


def test_cupy_arrays_and_streams(plan):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, y = cupy.ones((1, COUNT), "f"), cupy.zeros((1, COUNT), "f")
        plan.execute({"x": x, "y": y, "scale": 3}, stream=stream, workspace=cupy.empty(COUNT, "f"))
        assert (y.get() == scaled(x.get(), 3)).all()


def test_with_no_stream_given_the_arrays_library_sees_the_result(plan, torch):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        x, y = cupy.ones((1, COUNT), "f"), cupy.zeros((1, COUNT), "f")
        for scale, wrap in enumerate([cupy.asarray, cupy.asarray, DlpackOnly], 2):
            # Work on the default stream would lag behind the copy.
            torch.cuda._sleep(200_000_000)
            plan.execute({"x": wrap(x), "y": wrap(y), "scale": scale})
            assert (y.get() == scaled(x.get(), scale)).all()


@pytest.mark.parametrize("private_calls", [True, False])
def test_work_goes_on_pytorch_s_current_stream(plan, torch, private_calls, monkeypatch):
    if not private_calls:
        monkeypatch.setattr("ingestor.runtime.pytorch.PRIVATE_CALLS", False)
    x, y = pair(torch)
    torch.cuda.synchronize()
    for value in (2, 3):
        with torch.cuda.stream(torch.cuda.Stream()):
            # On any other stream the plan would overtake the fill.
            torch.cuda._sleep(50_000_000)
            x.fill_(value)
            plan.execute({"x": x, "y": y, "scale": 1})
            assert holds(y, value)


def test_a_captured_graph_outlives_its_plan(device, torch, monkeypatch):
    monkeypatch.setattr("ingestor.backends.device.MAX_LOADED_KERNELS", 1)
    (x, y), graph = pair(torch), torch.cuda.CUDAGraph()
    doomed = Plan(scaling_recipe(tag=2), device), device.allocate(1 << 20)
    with torch.cuda.graph(graph):
        # Compiling, loading, allocating and freeing must all leave the capture alone.
        Plan(scaling_recipe(COUNT, tag=1), device).execute({"x": x, "y": y, "scale": 2})
        del doomed
    Plan(scaling_recipe(), device)
    gc.collect()
    assert not y.any()
    x.fill_(4)
    graph.replay()
    assert holds(y, 8)


def test_a_capture_s_workspace_goes_with_its_graph(plan, torch, monkeypatch):
    (x, y), allocate, workspaces = pair(torch), plan.device.allocate, []

    def watched(nbytes):
        workspaces.append(weakref.ref(memory := allocate(nbytes)))
        return memory

    monkeypatch.setattr(plan.device, "allocate", watched)
    graphs = []
    for scale in range(8):
        del graphs[1:]
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            plan.execute({"x": x, "y": y, "scale": scale + 1})
        graphs[-1].replay()
        assert holds(y, scale + 1)
    # The driver tells of a graph's end a little later.
    time.sleep(0.2)
    allocate(1)
    assert [each() is not None for each in workspaces] == [True, *[False] * 6, True]
    graphs[0].replay()
    assert holds(y, 1)


def test_prepared_memory_serves_other_streams_and_outlives_its_plan_in_a_graph(device, torch, tmp_path):
    whole = adding_engine(tmp_path).library().plan(addition(COUNT), device.name)
    (x, y), w, graph = pair(torch), torch.zeros(1, COUNT, device="cuda"), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        plan = whole.with_constants({"w": w.fill_(2)})
    plan.execute({"x": x, "w": w, "y": y})
    assert (y == 3).all()
    with torch.cuda.graph(graph):
        assert whole.with_constants({"w": w}) is whole
        plan.execute({"x": x, "w": w, "y": y})
    del plan
    gc.collect()
    reused = [device.allocate(4 * COUNT) for _ in range(2)]
    for memory in reused:
        device.fill(memory.address, 0xFF, memory.nbytes)
    x.fill_(5)
    graph.replay()
    assert (y == 7).all()
    pickle.loads(pickle.dumps(whole)).execute({"x": x, "w": x, "y": y})
    assert (y == 10).all()


def test_graphs_of_one_plan_replay_side_by_side(plan, torch):
    jobs = [(*pair(torch, value), torch.cuda.CUDAGraph(), torch.cuda.Stream()) for value in (1.0, 2.0, 3.0)]
    for x, y, graph, _ in jobs:
        with torch.cuda.graph(graph):
            plan.execute({"x": x, "y": y, "scale": 1})
    for _, _, graph, stream in jobs * 20:
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    assert all(holds(y, value) for value, (_, y, _, _) in enumerate(jobs, 1))


@pytest.mark.parametrize("threads", [4, MAX_STREAM_WORKSPACES + 4])
@pytest.mark.parametrize("own_streams", [False, True])
def test_threads_share_a_plan(plan, torch, threads, own_streams):
    def work(job):
        value, (x, y), stream = job
        for scale in range(10):
            plan.execute({"x": x, "y": y, "scale": scale}, stream=stream)
        return value, y

    jobs = [(t, pair(torch, float(t)), torch.cuda.Stream() if own_streams else None) for t in range(threads)]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(threads) as pool:
        results = list(pool.map(work, jobs))
    torch.cuda.synchronize()
    assert all(holds(y, value * 9) for value, y in results)


def test_a_launch_finds_its_context_and_leaves_the_caller_s(plan, torch):
    if plan.device.target.backend != "cuda":
        pytest.skip("only CUDA has contexts")
    from cuda.bindings import driver

    x, y = pair(torch)
    _, other = driver.cuCtxCreate(None, 0, 0)
    try:
        plan.execute({"x": x, "y": y, "scale": 7}, stream=0)
        assert int(driver.cuCtxGetCurrent()[1]) == int(other)
    finally:
        driver.cuCtxDestroy(other)
    assert holds(y, 7)


def test_time_runs_once_when_asked_to_and_survives_an_error(device, torch):
    plan, (x, staged) = Plan(scaling_recipe(COUNT, in_place=True), device), pair(torch)
    addresses = {X: x.data_ptr(), Y: x.data_ptr(), SCALE: 2}

    def refuse(stream):
        raise DeviceError("refused")

    with pytest.raises(DeviceError, match="refused"):
        device.time(refuse, 2)
    assert device.time(lambda stream: plan.launch(addresses, staged.data_ptr(), stream), 1) > 0
    assert holds(x, 2)


def test_a_plan_runs_on_the_device_s_own_memory_and_is_timed(device):
    """This needs no library of arrays."""
    plan, x = Plan(scaling_recipe(COUNT), device), np.arange(COUNT, dtype=np.float32).reshape(1, COUNT) % 1000
    given, result, workspace = (device.allocate(size) for size in (x.nbytes, x.nbytes, plan.workspace_bytes))
    device.upload(given.address, x)
    addresses = {X: given.address, Y: result.address, SCALE: 2}
    for repeats in 1, 10:
        device.fill(result.address, 0, x.nbytes)
        assert device.time(lambda stream: plan.launch(addresses, workspace.address, stream), repeats) > 0
        device.download(result.address, y := np.empty_like(x))
        assert (y == scaled(x, 2)).all()


def test_a_block_past_the_launch_bounds_is_refused(device, tmp_path):
    source = write_source(tmp_path, 'extern "C" __global__ void __launch_bounds__(64) kernel() {}')
    with pytest.raises(LaunchError, match="128 threads in a block, and can have 64"):
        run(device, source, block=(128, 1, 1))


def test_a_kernel_that_faults_is_one_clean_error(device, tmp_path):
    source = write_source(tmp_path, 'extern "C" __global__ void kernel(int* p) { __trap(); }')
    if device.target.backend != "cuda":
        pytest.skip("HIP ends the process on a fault")
    script = f"""
import numpy, pathlib
from ingestor.backends import DeviceError, find_device
from ingestor.recipe import Source
from tests.ingestor.backends.launching import run
try:
    run(find_device("cuda"), Source(pathlib.Path({str(source.path)!r}), "kernel"), numpy.zeros(1))
except DeviceError as error:
    print(error)
"""
    root = Path(__file__).parents[2]
    child = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert child.stdout.startswith("cuda:0: ") and (child.returncode, child.stderr) == (0, "")
