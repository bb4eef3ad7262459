"""The cpu back end runs the dialect, and reports what a GPU would hang on, fault on or get wrong by chance."""

import re
import sys

import numpy as np
import pytest

from ingestor.backends import DeviceError, find_device
from ingestor.recipe import Source
from tests.ingestor.backends.dialect import DIALECT, Dialect
from tests.ingestor.backends.launching import run, write_source


@pytest.fixture
def device():
    return find_device("cpu")


class TestDialect(Dialect):
    pass


def run_body(device, folder, body, shared=0):
    text = f'#include "ukd.h"\nextern "C" __global__ void kernel(float* p) {{\n{body}\n}}'
    return run(device, write_source(folder, text), np.zeros(64, np.float32), block=(64, 1, 1), shared=shared)[0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("if (threadIdx.x > 9) __syncthreads();", "kernel.hip:3: only some threads of the block reach this"),
        ("if (threadIdx.x) __syncthreads();\nelse __syncthreads();", "3: other threads of the block wait at a"),
        ("if (threadIdx.x % 2) __syncwarp();\n__syncthreads();", "3: only some threads of the warp reach"),
        ("__syncwarp(1);", "3: the mask leaves out the calling thread, in thread (1, 0, 0) of block (0, 0, 0)"),
        ("*(float4*)(p + threadIdx.x) = float4{};", "kernel.hip:3: misaligned address, in thread (1, 0, 0)"),
        ("auto v = *(ukd::Pack<ukd::HALF, 4>*)(p + 1); *p = v[0].bits;", "kernel.hip:3: misaligned address"),
        ("extern __shared__ float s[]; s[threadIdx.x] = 1;", "past the end of its dynamic shared memory"),
        ("__syncthreads(); if (threadIdx.x == 7) __trap();", "3: the kernel trapped, in thread (7, 0, 0)"),
    ],
)
def test_a_fault_is_an_error_and_the_device_works_on(device, tmp_path, body, message):
    if "misaligned" in message and run_body(device, tmp_path, "#ifdef __clang__\n*p = 1;\n#endif")[0]:
        pytest.skip("Clang does not check the alignment of a struct that is copied whole")
    with pytest.raises(DeviceError, match=re.escape(message)):
        run_body(device, tmp_path, body, shared=63 * 4)
    (out,) = run(device, Source(DIALECT, "sums"), np.ones(1024, np.float32), block=(1024, 1, 1))
    assert (out == 1024).all()


@pytest.mark.skipif(sys.platform != "linux", reason="static shared memory is found through ELF's headers")
def test_shared_memory_starts_as_nan(device, tmp_path):
    body = "__shared__ float a[2]; extern __shared__ float b[]; a[0] = p[9]; p[0] = a[int(p[9]) + 1]; p[1] = b[0];"
    assert np.isnan(run_body(device, tmp_path, body, shared=4)[:2]).all()


def test_dynamic_shared_memory_is_one_array_however_it_is_declared(device, tmp_path):
    text = """extern __shared__ float flat[];
    template <class T> __device__ T corner() { extern __shared__ T rows[][4]; return rows[1][3]; }
    extern "C" __global__ void kernel(float* p) { flat[7] = 5; *p = corner<float>(); }"""
    assert run(device, write_source(tmp_path, text), np.zeros(1, np.float32), shared=32)[0][0] == 5


def test_a_missing_barrier_between_warps_shows(device, tmp_path):
    body = """__shared__ float s[64];
        __syncthreads();
        s[threadIdx.x] = __shfl_xor(1.0f, 1);
        __syncwarp();
        p[threadIdx.x] = s[63 - threadIdx.x];"""
    assert np.isnan(run_body(device, tmp_path, body)[:32]).all()


def test_a_warp_goes_on_without_threads_that_returned(device, tmp_path):
    out = run_body(device, tmp_path, "if (threadIdx.x >= 36) return; p[threadIdx.x] = __popcll(__ballot(1));")
    assert out.tolist() == [32] * 32 + [4] * 4 + [0] * 28


def test_time_runs_the_work_as_often_as_asked(device):
    streams = []
    assert device.time(streams.append, 3) > 0
    assert streams == [0, 0, 0]


def test_dynamic_shared_memory_is_found_past_many_declarations_that_never_end(device, tmp_path):
    unfinished = "#if 0\n" + "extern __shared__ float\n" * 40_000 + ";" + "extern __shared__ " + "x" * 99_999 + ";"
    body = unfinished + "\n#endif\nextern __shared__ float s[]; s[threadIdx.x] = 5; p[threadIdx.x] = s[threadIdx.x];"
    assert (run_body(device, tmp_path, body, shared=64 * 4) == 5).all()
