"""What every device must do alike. A test module subclasses `Dialect` and gives it a `device` fixture."""

import math
from pathlib import Path

import numpy as np
import pytest

from ingestor.backends import DeviceError
from ingestor.recipe import Source
from ingestor.runtime.arrays import numpy_dtype
from tests.ingestor.backends.launching import run, write_source

DIALECT = Path(__file__).with_suffix(".hip")
REAL_HIP, OWN_NAMES = (Source(DIALECT.with_stem(name), "kernel") for name in ("real_hip", "own_names"))


def failed_checks(device):
    """The lines of real_hip.hip whose checks fail. Every lane must get to the last one."""
    _, lines = run(device, REAL_HIP, np.float32([1]), np.full((32, 64), -1, np.int32), block=(32, 1, 1))
    return set(lines[:, : REAL_HIP.path.read_text().count("    CHECK(")].ravel().tolist()) - {0}


class Dialect:
    def test_real_hip_gives_the_right_values(self, device):
        assert failed_checks(device) == set()

    def test_a_source_s_own_declarations_win_and_keep_their_lines(self, device):
        assert run(device, OWN_NAMES, np.zeros(12, np.int32))[0].tolist() == [*range(1, 12), 28]

    def test_each_thread_of_a_3d_launch_runs_once(self, device):
        zeros = np.zeros(24 * 30, np.int32)
        (out,) = run(device, Source(DIALECT, "indices"), zeros, grid=(2, 3, 4), block=(5, 3, 2))
        assert out.tolist() == list(range(24 * 30))

    def test_static_shared_memory_and_barriers(self, device):
        values = np.arange(3 * 1024, dtype=np.float32).reshape(3, 1024)
        (out,) = run(device, Source(DIALECT, "sums"), values, grid=(3, 1, 1), block=(1024, 1, 1))
        assert (out == values.sum(axis=1, keepdims=True)).all()

    def test_all_of_the_dynamic_shared_memory_can_be_used(self, device):
        nbytes = device.target.lds_size
        values = np.arange(nbytes // 4, dtype=np.float32).reshape(-1, 4)
        count = np.array([len(values)], np.int32)
        out, _ = run(device, Source(DIALECT, "reverse"), values, count, block=(96, 1, 1), shared=nbytes)
        assert (out == values[::-1]).all()

    def test_shuffles_and_votes(self, device):
        (out,) = run(device, Source(DIALECT, "shuffles"), np.zeros((64, 6), np.int64), block=(64, 1, 1))
        width = device.target.warp_size
        for t, row in enumerate(out.tolist()):
            votes = sum(1 << lane for lane in range(width) if (t - t % width + lane) % 3 == 0)
            up, down = t - 2 if t % 16 >= 2 else t, t + 5 if t % 32 < 27 else t
            assert row == [t // 8 * 8 + 3, up, down, t ^ 1, np.uint64(votes).astype(np.int64), 40]

    def test_parts_of_a_warp_shuffle_on_their_own(self, device):
        if device.target.backend == "hip":
            pytest.skip("HIPRTC has no shuffles with masks")
        (out,) = run(device, Source(DIALECT, "halves_of_a_warp"), np.zeros(32, np.int32), block=(32, 1, 1))
        assert out.tolist() == [3105] * 16 + [531] * 16

    def test_atomics(self, device):
        zeros = np.zeros(5, np.uint32), np.zeros(1, np.float32)
        whole, real = run(device, Source(DIALECT, "atomics"), *zeros, grid=(3, 1, 1), block=(100, 1, 1))
        assert (whole.tolist(), real[0]) == ([600, 99, 255, 1, 1], 150)

    @pytest.mark.parametrize("name", ["HALF", "BFLOAT16"])
    def test_conversions_of_every_value_and_every_tie(self, device, name):
        dtype = numpy_dtype(name)
        narrow = np.arange(1 << 16, dtype=np.uint16).view(dtype)
        with np.errstate(all="ignore"):
            exact = narrow.astype(np.float32)
            ties = (exact / np.float64(2) + np.roll(exact, -1) / np.float64(2)).astype(np.float32)
            wide = np.concatenate([exact, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
            # The edges of overflow, and NaNs that rounding could turn into numbers.
            wide[-4:] = 65519.996, 65520, 3.4e38, 1e-30
            wide.view(np.uint32)[-6:-4] = 0x7F800001, 0xFFFFFFFF
            expected = wide.astype(dtype).astype(np.float32)
            arrays = wide, np.zeros(wide.shape, dtype), narrow, np.zeros_like(exact)
            source = Source(DIALECT, f"convert_{name}")
            _, narrowed, _, widened = run(device, source, *arrays, grid=(256, 1, 1), block=(256, 1, 1))
            for got, want in (narrowed.astype(np.float32), expected), (widened, exact):
                assert ((got.view(np.uint32) == want.view(np.uint32)) | np.isnan(got) & np.isnan(want)).all()

    def test_hip_s_own_16_bit_types(self, device):
        arrays = np.array([1.5], np.float16), np.array([2], numpy_dtype("BFLOAT16"))
        assert [float(out[0]) for out in run(device, Source(DIALECT, "hip_types"), *arrays)] == [3.5, 3]

    def test_defines_arrive_exactly(self, device, tmp_path):
        reals = [0.1, float(np.float32(0.1)), -0.0, 5e-324, 1e300, math.inf, -math.inf, math.nan]
        source = write_source(
            tmp_path,
            """#include "ukd.h"
            extern "C" __global__ void kernel(double* real, ukd::i64* whole) {
                constexpr double reals[] = {R0, R1, R2, R3, R4, R5, R6, R7, -INFINITY, NAN};
                constexpr ukd::i64 wholes[] = {LIST, N, YES, 1-MINUS, sizeof(ukd::T), sizeof(R1), sizeof(value)};
                for (int i = 0; i < 10; ++i) real[i] = reals[i];
                for (int i = 0; i < 9; ++i) whole[i] = wholes[i];
            }""",
            **{f"R{i}": real for i, real in enumerate(reals)},
            LIST=(3, -4, 2**40),
            N=-(2**63),
            YES=True,
            MINUS=-2,
            T="HALF",
            value="unsigned char",
        )
        real, whole = run(device, source, np.zeros(10), np.zeros(9, np.int64))
        assert list(map(repr, real.tolist())) == [*map(repr, reals), "-inf", "nan"]
        assert whole.tolist() == [3, -4, 2**40, -(2**63), 1, 3, 2, 4, 1]

    def test_memory_is_filled_and_read(self, device):
        first = device.allocate(12)
        device.upload(first.address, np.arange(12, dtype=np.uint8)[::-1])
        device.fill(first.address + 1, 200, 2)
        device.synchronize()
        device.download(first.address, out := np.zeros(5, np.uint8))
        assert out.tolist() == [11, 200, 200, 8, 7]
        assert first.address % 256 == 0 and device.allocate(0).nbytes == 0

    @pytest.mark.parametrize("nbytes", [2**60, 2**70])
    def test_too_much_memory_is_an_error(self, device, nbytes):
        with pytest.raises(DeviceError, match="out of memory"):
            device.allocate(nbytes)
