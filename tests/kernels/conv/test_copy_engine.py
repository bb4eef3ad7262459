"""The kernel that Hopper's copy engine feeds, on the cpu back end and through NVRTC."""

import pytest

from ingestor.backends import find_device, find_target
from ingestor.runtime.launches import compile_launch
from tests.conftest import EXHAUSTIVE
from tests.kernels.conv.cases import LAST, Case, assert_right
from tests.kernels.conv.copy_engine import *  # noqa: F403
from tests.kernels.conv.copy_engine import TMA_CASES, tma_kernels

# What chooses each case's kernel, so that together they reach every path. The GPU's tests take every kernel.
TURNS = {
    "many tiles": {"tile_m": 96},
    "many steps": {"occupancy": 3},
    "many rows": {"slices": 2},
    "3x3": {"tile_m": 64, "split_to": 1},
}


@pytest.fixture
def device():
    return find_device("cpu")


@pytest.mark.parametrize("name", TMA_CASES)
def test_kernels_are_right(device, name):
    offered = tma_kernels(TMA_CASES[name], device)
    chosen = next(each for each in offered if TURNS.get(name, {}).items() <= each.metadata.items())
    for candidate in offered if EXHAUSTIVE else [chosen]:
        assert_right(candidate, device)


@pytest.mark.parametrize(
    "case",
    [
        Case((1, 16, 5, 5), (16, 16, 1, 1), "HALF", LAST, alignment=8),
        Case((1, 12, 5, 5), (16, 12, 1, 1), "HALF", LAST),
        Case((1, 16, 5, 5), (12, 16, 1, 1), "HALF", LAST),
        Case((1, 16, 5, 5), (16, 8, 1, 1), "HALF", LAST),
        Case((1, 16, 5, 5), (16, 16, 1, 1), "HALF"),
        Case((2, 16, 5, 5), (16, 16, 1, 1), "HALF", (0, 1, 80, 16), LAST, LAST),
        Case((1, 16, 20, 20), (16, 16, 1, 1), "HALF", LAST, conv={"stride": 9}),
        Case((1, 16, 5, 5), (16, 16, 1, 1), "HALF", LAST, conv={"padding": 129}),
    ],
)
def test_what_the_engine_cannot_load_is_left_to_other_kernels(device, case):
    assert not tma_kernels(case, device)


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.parametrize("name", ["many steps", "many rows"])
def test_it_compiles_for_sm_90_without_spills(device, name):
    launch = tma_kernels(TMA_CASES[name], device)[0].recipe().launches[0]
    assert compile_launch(launch, find_target("sm_90")).scratch_bytes == 0
