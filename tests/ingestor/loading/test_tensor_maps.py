"""A UDD's tensor maps: what they copy on the cpu back end, and which of them are declined."""

import ctypes
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from ingestor.backends import DeviceError, find_target
from ingestor.backends.cuda import CudaDevice
from ingestor.recipe import MapLayout
from tests.ingestor.authoring import Authored, negation, pointer

SOURCE = """
#include "tensor_map.h"
extern "C" __global__ void negate(const __grid_constant__ ukd::TensorMap x, float* y) {
    extern __shared__ __align__(128) float tile[];
    ukd::Barrier& full = *reinterpret_cast<ukd::Barrier*>(tile + 32);
    if (threadIdx.x == 0) full.init(1);
    __syncthreads();
    if (threadIdx.x == 63) full.arrive_expecting(128), start_box(tile, x, full, 0, -1, 0, 0);
    full.await(0);
    if (threadIdx.x < 32) y[threadIdx.x] = -tile[threadIdx.x];
}
"""
IM2COL = {"box": [8, 4], "lower_corner": [0, 0], "upper_corner": [0, 0]}


def authored(folder, source=SOURCE, **changes):
    engine = Authored(folder)
    layout = {"dims": [8, 4, 1, 1], "strides": [32, 16, 16], "box": [8, 4, 1, 1], "steps": [1, 1, 1, 1]}
    x = pointer("x") | {"kind": "tensor_map"} | layout | changes
    engine.udd |= {"args_signature": [x, pointer("y")], "shared_mem_bytes": 136}
    engine.source = source
    return engine


def test_a_map_fills_with_zeros_and_follows_its_tensor(tmp_path):
    plan = authored(tmp_path).library().plan(negation((4, 8)), device="cpu")
    y = np.empty((4, 8), np.float32)
    for x in np.arange(64, dtype=np.float32).reshape(2, 4, 8):
        plan.execute({"x": x, "y": y})
        assert y.tolist() == [[0] * 8, *(-x[:3]).tolist()]


def test_a_wait_that_nothing_ends_is_an_error(tmp_path):
    plan = authored(tmp_path, SOURCE.replace("(128), start", "(256), start")).library().plan(negation((4, 8)), "cpu")
    with pytest.raises(DeviceError, match=r"neg.hip:9: no thread is left to end this wait"):
        plan.execute({name: np.zeros((4, 8), np.float32) for name in "xy"})


@pytest.mark.parametrize(
    ("changes", "need"),
    [
        ({"dims": [8, 0, 1, 1]}, "dims from 1"),
        ({"dims": [1] * 6}, "1 to 5 dims"),
        ({"strides": [32, 16]}, "a stride for each"),
        ({"strides": "= [$x.dims[1], 16, 16]"}, "strides that 16 divides"),
        ({"strides": [0, 16, 16]}, "strides above 0"),
        ({"steps": [1, 9, 1, 1]}, "steps from 1 to 8"),
        ({"box": [8, 257, 1, 1]}, "a box of 1 to 256"),
        ({"box": [6, 4, 1, 1]}, "a box whose row has a multiple of 16"),
        ({"box": [16, 4, 1, 1], "swizzle": 32}, "a box whose row has no more bytes"),
        ({"swizzle": 16}, "a swizzle of"),
        (IM2COL | {"box": [8, 1025]}, "a box of 1 to 256 channels"),
        (IM2COL | {"upper_corner": [0]}, "corners with two numbers fewer"),
        (IM2COL | {"lower_corner": [0, -129]}, "corners from -128 to 127"),
    ],
)
def test_a_map_that_the_driver_would_refuse_is_declined(tmp_path, changes, need):
    selection = authored(tmp_path, **changes).library().select(negation((4, 8)), "sm_90")
    assert not selection
    assert f'the tensor map "x" needs {need}' in selection.declined[0].reason


def test_a_tensor_that_may_be_misaligned_is_declined(tmp_path):
    engine = authored(tmp_path)
    engine.umd["sdk_version"] = "1.3"
    assert "needs an alignment" in engine.library().select(negation((4, 8), alignment=8), "sm_90").declined[0].reason


@pytest.mark.parametrize(
    ("arch", "rows", "cleared"), [("sm_90", 2, 0), ("sm_100", 2047, 1), ("sm_100", 2049, 0), ("sm_120", 2, 1)]
)
def test_a_small_map_on_blackwell_does_not_promise_more_memory(arch, rows, cleared):
    driver = pytest.importorskip("cuda.bindings.driver")
    made, kept = ctypes.create_string_buffer(b"\xff" * 128), ctypes.create_string_buffer(128)
    encoded = driver.CUtensorMap(_ptr=ctypes.addressof(made))
    device = SimpleNamespace(_driver=driver, target=find_target(arch), current=nullcontext, call=lambda *_: encoded)
    layout = MapLayout((8, rows), (64,), (8, 1), (1, 1), (), (), 4, 0, False, False)
    CudaDevice.map_encoder(device, layout, ctypes.addressof(kept))
    assert int.from_bytes(kept.raw, "little") == 2**1024 - 1 - (cleared << 85)
