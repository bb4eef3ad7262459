"""A named target runs on the CPU with its own waves, builtins, macros and limits."""

import re
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from ingestor import Library
from ingestor.backends import CompileError, DeviceError, find_device, find_target
from ingestor.backends.compiler import compile_source
from ingestor.recipe import Source
from ingestor.runtime.launches import LaunchError
from tests.ingestor.backends.launching import run, write_source
from umd import GraphBuilder

BUILTINS = Path(__file__).with_name("builtins.hip")
PAIRS = np.float16([2, 3, 5, 7]).view(np.uint32)
NUMBERS = np.float32([4, 4, 3, -130, 9, 100]), np.uint32([*PAIRS, 0x07040300, 0x0B0A0908, 0xFF0D0C01])


def source_of(folder, body):
    return write_source(folder, f'extern "C" __global__ void kernel(int* p) {{\n{body}\n}}')


def run_body(arch, folder, body, shared=0):
    return run(find_device(arch), source_of(folder, body), np.zeros(64, np.int32), block=(64, 1, 1), shared=shared)[0]


@pytest.mark.parametrize(("arch", "size"), [("gfx942", 64), ("gfx1100", 32)])
def test_lanes_exchange_within_their_wave(arch, size):
    def expected(t):
        lane, first = t % size, t - t % size
        wave = range(first, min(first + size, 96))
        permuted = first + (t + 40) % size
        return [
            *(size, lane, 7 + (lane + 1) // 2, 101 + first),
            sum(1 << each - first for each in wave if each % 2),
            *(1 if 40 in wave else 2, 103 + first, 100 + first, 100 + permuted if permuted in wave else 0),
            *(100 + ((t & ~1 | 2) ^ 16), 100 + (t ^ 3)),
            *([105 + first, sum(1 << each - first for each in wave if each % 8 > 4)] if t % 8 > 4 else [0, 0]),
        ]

    with (device := find_device(arch)).finding_races(0):
        (out,) = run(device, Source(BUILTINS, "lanes"), np.zeros((13, 96), np.uint64), block=(96, 1, 1))
    assert out.T.tolist() == [expected(t) for t in range(96)]


def test_the_builtins_on_numbers():
    x, bits = run(find_device("gfx942"), Source(BUILTINS, "numbers"), *NUMBERS)
    assert x.tolist() == [0.25, 0.5, 8, 0, 6, 131]
    assert bits[2:].tolist() == [0x7744B300, 0x00FFFF00, 0xFFFF0011]


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100"])
def test_the_real_compiler_has_those_builtins_and_the_same_macros(hiprtc, arch):
    targets = find_target(arch), find_device(arch).target
    real, imitated = (re.search(rb"macros: .*?;", compile_source(Source(BUILTINS, "macros"), t).code) for t in targets)
    assert real[0] == imitated[0]


def test_an_nvidia_target_has_its_macros_and_the_defines_of_its_back_end(tmp_path):
    source = source_of(tmp_path, "p[0] = __CUDA_ARCH__, p[1] = OWN, p[2] = __shfl_sync(~0u, warpSize, 0);")
    source = replace(source, flags=(("cuda", "-DOWN=5"), ("cuda", "--maxrregcount=64"), ("hip", "-DOWN=6")))
    assert run(find_device("sm_80"), source, np.zeros(3, np.int32))[0].tolist() == [800, 5, 32]


@pytest.mark.parametrize(
    ("arch", "body", "message"),
    [
        (
            "gfx942",
            "*p = __builtin_amdgcn_s_memtime();",
            "2:.* __builtin_amdgcn_s_memtime does not exist on gfx942, or",
        ),
        ("gfx1100", "__builtin_amdgcn_mfma_f32_16x16x4f32(1, 1, 1, 0, 0, 0);", "x4f32 does not exist on gfx1100"),
        ("gfx1201", "__builtin_amdgcn_wmma_f32_16x16x16_f16_w32(1, 1, 1);", "f16_w32 does not exist on gfx1201"),
        ("gfx942", "__syncwarp();", "__syncwarp does not exist on gfx942"),
        ("gfx942", "__builtin_amdgcn_mfma_f32_16x16x16f16(1, 1, 1, 0, 0, 0);", "A or B is not a vector of the size"),
        ("gfx942", 'asm volatile("s_waitcnt lgkmcnt(0)");', "inline assembly is not imitated"),
    ],
)
def test_what_is_not_imitated_is_named(tmp_path, arch, body, message):
    with pytest.raises(CompileError, match=f"(?s)does not compile for the imitation of {arch}:.*{message}"):
        run_body(arch, tmp_path, body)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("if (threadIdx.x % 2) *p = __shfl(1, 1);\n*p = __shfl(2, 0);", "where branches join again is not imitated"),
        ("*p = __builtin_amdgcn_readlane(1, threadIdx.x);", "2: the lanes of a wave ask readlane for different"),
        (
            "float __attribute__((vector_size(16))) c = {}; __builtin_amdgcn_mfma_f32_16x16x4f32(1, 1, c, 0, 0, 1);",
            "2: an MFMA whose last three arguments are not 0",
        ),
    ],
)
def test_what_cannot_be_imitated_is_an_error_and_not_a_guess(tmp_path, body, message):
    with pytest.raises(DeviceError, match=message):
        run_body("gfx942", tmp_path, body)


def test_shared_memory_is_the_target_s(tmp_path):
    assert run_body("gfx950", tmp_path, "*p = 1;", shared=65540)[0] == 1
    with pytest.raises(LaunchError, match="gfx942 has 65536"):
        run_body("gfx942", tmp_path, "*p = 1;", shared=65540)


def test_a_plan_runs_on_host_arrays_says_what_it_is_and_is_never_measured():
    builder = GraphBuilder()
    builder.output(builder.relu(builder.tensor("x", (4,))), "y")
    library, y = Library(device="gfx90a:xnack-"), np.empty(4, np.float32)
    plan = library.plan(builder.build())
    plan.execute({"x": np.float32([-1, 2, -3, 4]), "y": y})
    assert y.tolist() == [0, 2, 0, 4]
    assert repr(plan).endswith("on the CPU's imitation of gfx90a:xnack->")
    with pytest.raises(DeviceError, match="only imitated here"):
        library.plan(builder.build(), measure=2)
