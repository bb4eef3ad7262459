"""Our HIP driver and the real hip-python, over amdhip64.cpp. This shows nothing about AMD hardware.

hip-python loads its library once for a process, so test_hip.py runs this file in a process of its own.
"""

import _ctypes
import ctypes
import gc
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from msgspec.structs import replace
from rocm.bindings import hip

from ingestor.backends import DeviceError, find_device, find_target
from ingestor.backends.compiler import compile_source
from ingestor.recipe import CodeObject
from ingestor.runtime.arrays import ArrayError
from ingestor.runtime.plan import Plan
from tests.ingestor.runtime.plans import SCALE, X, Y, scaling_recipe

LAYOUTS = {"stage": ["Q", "Q", "i", "I", "f"], "finish": ["Q", "Q", "Q", "3i", "i", "q"]}
ON_LAUNCH = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint), ctypes.c_size_t, ctypes.POINTER(ctypes.c_void_p)
)
ADDRESSES = {X: 0x1000, Y: 0x2000, SCALE: 1.5}
LAUNCH_FAILURE = 719


@pytest.fixture(scope="module", autouse=True)
def runtime(tmp_path_factory):
    library = tmp_path_factory.mktemp("rocm") / "lib" / "libamdhip64.so"
    library.parent.mkdir()
    subprocess.run(["c++", "-shared", "-fPIC", Path(__file__).with_name("amdhip64.cpp"), "-o", library], check=True)
    loaded = ctypes.CDLL(library)
    facts = {"multiProcessorCount": 304, "warpSize": 64, "sharedMemPerBlock": 65536, "totalGlobalMem": 192 << 30}
    properties = hip.hipDeviceProp_t(**facts, memoryBusWidth=8192, memoryClockRate=1_300_000)
    data = bytearray(ctypes.string_at(int(properties), properties.c_sizeof()))
    # The bindings cannot set text. These are the offsets of name and gcnArchName in hipDeviceProp_tR0600.
    for offset, text in (0, b"Stand-in"), (1160, b"gfx942:sramecc+:xnack-"):
        data[offset : offset + len(text)] = text
    ctypes.memmove((ctypes.c_char * len(data)).in_dll(loaded, "properties"), bytes(data), len(data))
    ctypes.c_size_t.in_dll(loaded, "properties_bytes").value = len(data)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROCM_PATH", os.fspath(library.parents[1]))
        find_device("hip:0"), find_device("hip:1")
    return loaded


@pytest.fixture(autouse=True)
def no_failure_is_left_for_the_next_library(runtime):
    yield
    assert runtime.hipGetLastError() == 0


@pytest.fixture
def launches(runtime):
    """What reached the runtime. A launch on stream 666 fails."""
    seen = []

    @ON_LAUNCH
    def record(name, shape, stream, arguments):
        layouts = enumerate(LAYOUTS[name.decode()])
        values = [struct.unpack(form, ctypes.string_at(arguments[i], struct.calcsize(form))) for i, form in layouts]
        seen.append((name.decode(), shape[:7], stream, sum(values, ())))
        return LAUNCH_FAILURE if stream == 666 else 0

    ctypes.c_void_p.in_dll(runtime, "on_launch").value = ctypes.cast(record, ctypes.c_void_p).value
    yield seen


class OnDevice:
    """Presents host memory as a ROCm array, as DLPack would."""

    def __init__(self, ordinal):
        self.array, self.ordinal = np.zeros((1, 8), np.float32), ordinal

    def __dlpack_device__(self):
        return 10, self.ordinal

    def __dlpack__(self, stream):
        capsule = self.array.__dlpack__()
        get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        (ctypes.c_int32 * 2).from_address(tensor + 8)[:] = self.__dlpack_device__()
        return capsule


def test_a_live_device_reports_its_own_figures():
    device = find_device("hip")
    assert (device.name, device.product, device.target.arch) == ("hip:0", "Stand-in", "gfx942:sramecc+:xnack-")
    assert (device.target.cu_count, device.target.lds_size) == (304, 65536)
    assert find_target("hip:1").peak_memory_bandwidth == 2 * 1.3e9 * 1024
    assert (device.target.pci_chip_id, find_target("hip:1").pci_chip_id) == (0x74A2, None)
    with pytest.raises(DeviceError, match="no hip:2; this machine has 2"):
        find_device("hip:2")


def test_a_failure_that_is_ignored_is_cleared_too(runtime):
    device = find_device("hip")
    for ignoring in (lambda: device.capture_id(666)), (lambda: device.release("MemFree", 8)), (lambda: type(device)(1)):
        ignoring()
        assert runtime.hipGetLastError() == 0


@pytest.mark.parametrize(
    ("variables", "assigned", "expected"),
    [({}, 1, "hip:1"), ({"HIP": "5,3"}, "3", "hip:1"), ({"ROCR": "1,0"}, "1", "hip:0"), ({"HIP": "5,3"}, "1", None)],
)
def test_an_actor_that_sees_every_gpu_takes_the_one_that_ray_gave_it(monkeypatch, variables, assigned, expected):
    monkeypatch.setitem(sys.modules, "ray", Mock())
    from ingestor.autotune import cluster

    monkeypatch.setattr(cluster.ray, "get_gpu_ids", lambda: [assigned], raising=False)
    monkeypatch.setattr("ingestor.backends.GPU_DRIVER_FILES", {"hip": (os.devnull,)})
    for name in "HIP", "CUDA", "ROCR":
        monkeypatch.setenv(f"{name}_VISIBLE_DEVICES", variables.get(name, ""))
    if expected:
        assert cluster.assigned_gpu().name == expected
    else:
        with pytest.raises(DeviceError, match="the GPU 1, and the actor sees only 5,3"):
            cluster.assigned_gpu()


def test_memory_is_copied_and_freed(runtime):
    device, before = find_device("hip"), runtime.live_objects()
    first = device.allocate(8)
    device.upload(first.address, np.arange(8, dtype=np.uint8))
    device.fill(first.address + 1, 200, 2)
    device.download(first.address, out := np.zeros(4, np.uint8))
    assert out.tolist() == [0, 200, 200, 3]
    del first
    assert runtime.live_objects() == before
    with pytest.raises(DeviceError, match=r"hip:0: hipMalloc failed: out of memory \(hipErrorOutOfMemory\)"):
        device.allocate(2**60)


@pytest.mark.parametrize("name", ["hip:0", "hip:1"])
def test_launches_arrive_in_order_on_their_own_device(launches, name):
    Plan(scaling_recipe(100, stride=3), find_device(name)).launch(ADDRESSES, 0x3000, 0x7F00_0000_0040)
    shape = [2, 1, 1, 64, 1, 1, 0]
    assert launches == [
        ("stage", shape, 0x7F00_0000_0040, (0x3000, 0x1000, 3, 100, 1.5)),
        ("finish", shape, 0x7F00_0000_0040, (0x2000, 0x3000, 0, 0, 10, -20, 3, 100)),
    ]
    assert hip.hipGetDevice()[1] == 0


def test_a_failed_launch_is_an_error_and_the_next_is_not_made(launches):
    with pytest.raises(DeviceError, match=r"hipModuleLaunchKernel failed: it went wrong \(hipErrorLaunchFailure\)"):
        Plan(scaling_recipe(), find_device("hip")).launch(ADDRESSES, 0, 666)
    assert len(launches) == 1


@pytest.mark.parametrize("repeats", [1, 5])
def test_time_counts_one_call_and_leaves_nothing_behind(runtime, launches, repeats):
    plan = Plan(scaling_recipe(), find_device("hip"))
    before = runtime.live_objects()
    assert plan.device.time(lambda stream: plan.launch(ADDRESSES, 0, stream), repeats) == 500
    assert runtime.live_objects() == before


def test_each_stream_and_each_capture_has_its_own_workspace(launches):
    plan = Plan(scaling_recipe(), find_device("hip:1"))
    buffers = {"x": OnDevice(1), "y": OnDevice(1), "scale": 1}
    for stream in 0, 16, 0:
        plan.execute(buffers, stream=stream)
    for _ in range(2):
        hip.hipStreamBeginCapture(16, hip.hipStreamCaptureMode.hipStreamCaptureModeGlobal)
        plan.execute(buffers, stream=16)
        hip.hipStreamEndCapture(16)
    workspaces = [values[0] for name, _, _, values in launches if name == "stage"]
    assert workspaces[0] == workspaces[2] and len(set(workspaces)) == 4
    with pytest.raises(ArrayError, match="is on hip:0; the plan runs on hip:1"):
        plan.execute(buffers | {"x": OnDevice(0)})


def test_a_capture_s_workspace_goes_with_its_graph(runtime, launches):
    plan, graphs = Plan(scaling_recipe(), find_device("hip")), []
    plan.device.allocate(1)
    gc.collect()
    before = runtime.live_objects()
    for _ in range(3):
        hip.hipStreamBeginCapture(16, hip.hipStreamCaptureMode.hipStreamCaptureModeGlobal)
        plan.execute({"x": OnDevice(0), "y": OnDevice(0), "scale": 1}, stream=16)
        graphs.append(hip.hipStreamEndCapture(16)[1])
    while graphs:
        plan.device.allocate(1)
        assert runtime.live_objects() == before + 2 * len(graphs)
        hip.hipGraphDestroy(graphs.pop())
    plan.device.allocate(1)
    assert runtime.live_objects() == before


def test_a_code_object_is_loaded_launched_and_unloaded(runtime, launches, tmp_path, monkeypatch):
    monkeypatch.setattr("ingestor.backends.device.MAX_LOADED_KERNELS", 0)
    recipe, device = scaling_recipe(), find_device("hip")
    (tmp_path / "k.hsaco").write_bytes(compile_source(recipe.launches[0].code, device.target).code)
    launch = replace(recipe.launches[0], code=CodeObject(tmp_path / "k.hsaco", "stage"), shared_mem_bytes=512)
    plan = Plan(replace(recipe, launches=(launch,)), device)
    plan.launch(ADDRESSES, 0x3000)
    assert launches == [("stage", [1, 1, 1, 64, 1, 1, 512], 0, (0x3000, 0x1000, 1, 8, 1.5))]
    gc.collect()
    before = runtime.live_objects()
    del plan
    assert runtime.live_objects() == before - 1


def test_a_second_runtime_in_the_process_is_refused(runtime, tmp_path):
    second = ctypes.CDLL(shutil.copy(runtime._name, tmp_path))
    binary = compile_source(scaling_recipe().launches[0].code, find_target("hip"))
    with pytest.raises(DeviceError, match=f"several HIP runtimes .*{tmp_path}.*set ROCM_PATH"):
        find_device("hip").load(replace(binary, key="not loaded yet"))
    _ctypes.dlclose(second._handle)
