"""The imitation's own test kernels give the same results on the AMD GPU that it imitates."""

import numpy as np
import pytest

from ingestor.backends import find_device
from ingestor.recipe import Source
from tests.ingestor.backends.launching import run
from tests.ingestor.backends.test_imitation import BUILTINS, NUMBERS
from tests.ingestor.backends.test_matrix import NAMES, SOURCE, registers


@pytest.fixture
def both(gpu):
    """Runs a kernel on the GPU and on its imitation, and gives the two results for each array."""
    if gpu.target.backend != "hip":
        pytest.skip("needs a GPU of AMD's")
    devices = gpu, find_device(gpu.target.arch)
    return lambda *arguments, **shape: list(zip(*(run(each, *arguments, **shape) for each in devices), strict=True))


def test_lanes_exchange_alike(both):
    ((real, imitated),) = both(Source(BUILTINS, "lanes"), np.zeros((13, 96), np.uint64), block=(96, 1, 1))
    np.testing.assert_array_equal(real, imitated)


def test_the_builtins_on_numbers_agree(both):
    numbers, bits = both(Source(BUILTINS, "numbers"), *NUMBERS)
    np.testing.assert_array_max_ulp(*numbers, 1)
    np.testing.assert_array_equal(*bits)


@pytest.mark.parametrize("name", NAMES)
def test_a_matrix_instruction_puts_each_element_in_the_same_place(gpu, both, name):
    """The numbers are small and whole, so that the order of the sums does not matter."""
    lanes = gpu.target.warp_size
    element = "bf16" if "bf16" in name else "f16" if "f16" in name else "f32"
    sums = name.split("_")[1]
    a, b, c = np.random.default_rng(0).integers(-9, 9, (3, lanes, 16))
    if name.endswith("w32"):
        a[16:32], b[16:32] = a[:16], b[:16]
    as_it_is = np.moveaxis(np.indices(a.shape), 0, 2)
    operands = registers(a, as_it_is, element), registers(b, as_it_is, element), registers(c, as_it_is, sums)
    *_, (real, imitated) = both(SOURCE, np.int32([NAMES.index(name)]), *operands, block=(lanes, 1, 1))
    # The halves that take no sum may be left as anything.
    kept = slice(1, None, 2) if sums == "f16" else slice(None)
    np.testing.assert_array_equal(real[:, kept], imitated[:, kept])
    if (real == operands[2]).all():
        pytest.skip(f"{gpu.target.arch} does not have this instruction")
