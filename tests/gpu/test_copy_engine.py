"""The kernel that Hopper's copy engine feeds, on problems that are large enough for every variant."""

import pytest

from tests.kernels.conv.cases import LAST, SAME, TMA_FAMILIES, Case, assert_right, kernel_ids
from tests.kernels.conv.copy_engine import *  # noqa: F403
from tests.kernels.conv.copy_engine import LIBRARY, TMA_CASES, tma_kernels

CASES = TMA_CASES | {
    "large 1x1": Case((8, 24, 45, 47), (160, 24, 1, 1), "BFLOAT16", LAST, bias="full"),
    "large 3x3": Case((5, 208, 27, 29), (360, 208, 3, 3), "HALF", LAST, conv=SAME),
    "large float": Case((8, 72, 43, 47), (160, 72, 2, 3), layout=LAST, conv=SAME, bias="full"),
    "long float": Case((1, 520, 7, 7), (64, 520, 1, 1), layout=LAST),
}


@pytest.fixture
def device(gpu):
    if gpu.target.arch != "sm_90":
        pytest.skip("needs sm_90")
    return gpu


def test_every_kernel_has_a_turn(device):
    reached = {each.id for case in CASES.values() for each in tma_kernels(case, device)}
    assert reached == kernel_ids(LIBRARY, TMA_FAMILIES)


@pytest.mark.parametrize("name", CASES)
def test_every_kernel_is_right_and_repeats_itself(device, name):
    for candidate in tma_kernels(CASES[name], device):
        assert assert_right(candidate, device).tobytes() == assert_right(candidate, device).tobytes(), candidate.kernel
