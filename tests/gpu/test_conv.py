"""Every convolution kernel on a GPU. To look for bad accesses and races as well:

compute-sanitizer --tool memcheck python -m pytest tests/gpu/test_conv.py -k once
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat

import pytest

from ingestor.runtime.launches import compile_launch
from tests.kernels.conv.cases import (
    CASES,
    FAR_CASES,
    NVIDIA_FAMILIES,
    assert_right,
    kernel_ids,
    one_of_each_family,
    share_out,
)
from tests.kernels.conv.like_any_device import *  # noqa: F403
from tests.kernels.conv.like_any_device import LIBRARY


def test_each_kernel_once(gpu):
    pairs = share_out(LIBRARY, gpu.name, turns=0)
    reached = {candidate.id for _, candidate in pairs}
    hopper = {"winograd", *NVIDIA_FAMILIES} if gpu.target.arch == "sm_90" else set()
    assert reached >= kernel_ids(LIBRARY, {"direct", "depthwise", "gemm", *hopper})
    for _, candidate in pairs:
        assert_right(candidate, gpu)


@pytest.mark.parametrize("name", CASES)
def test_every_kernel_is_right_and_repeats_itself(gpu, compilers, name):
    candidates = LIBRARY.select(CASES[name].graph(), device=gpu.name).candidates
    launches = [launch for candidate in candidates for launch in candidate.recipe().launches]
    list(compilers.map(compile_launch, launches, repeat(gpu.target)))
    for candidate in candidates:
        assert assert_right(candidate, gpu).tobytes() == assert_right(candidate, gpu).tobytes(), candidate.kernel


@pytest.mark.parametrize("case", [case for case, _ in FAR_CASES])
def test_offsets_past_32_bits(gpu, case):
    for candidate in one_of_each_family(LIBRARY, case.graph(), gpu.name).values():
        assert_right(candidate, gpu)


@pytest.fixture(scope="module")
def compilers():
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        yield pool
