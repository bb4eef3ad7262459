"""Every kernel on the cpu back end, and through the real compilers."""

from operator import attrgetter

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from ingestor.backends import find_device, find_target
from ingestor.reference import expected
from ingestor.runtime.launches import compile_launch
from ingestor.runtime.plan import Plan
from tests.conftest import EXHAUSTIVE
from tests.kernels.conv.cases import (
    CASES,
    FAR_CASES,
    NVIDIA_FAMILIES,
    PORTABLE_FAMILIES,
    Case,
    assert_right,
    kernel_ids,
    one_of_each_family,
    share_out,
)
from tests.kernels.conv.like_any_device import *  # noqa: F403
from tests.kernels.conv.like_any_device import LIBRARY

AMD = ("gfx942", "gfx1100", "gfx90a", "gfx1201")
PAIRS = share_out(LIBRARY, "cpu", turns=99) if EXHAUSTIVE else share_out(LIBRARY, "cpu", turns=1, most_families=3)


@pytest.fixture
def device():
    return find_device("cpu")


def test_every_kernel_and_every_case_has_a_turn():
    assert {candidate.id for _, candidate in PAIRS} == kernel_ids(LIBRARY, {*PORTABLE_FAMILIES, *NVIDIA_FAMILIES})
    assert {name for name, _ in PAIRS} == set(CASES)


@pytest.mark.parametrize("name", CASES)
def test_kernels_are_right(device, name):
    for case, candidate in PAIRS:
        if case == name:
            assert_right(candidate, device)


@pytest.mark.parametrize(
    ("arch", "case", "families"), [*(("cpu", *each) for each in FAR_CASES), ("gfx942", FAR_CASES[0][0], {"mfma"})]
)
def test_offsets_past_32_bits(arch, case, families):
    """Without the harness, which would poison gigabytes of gaps. Pages that nothing touches take no memory."""
    graph, random = case.graph(), np.random.default_rng(0)
    arrays = {
        tensor.uid: as_strided(np.zeros(tensor.span, np.float16), tensor.dims, [2 * step for step in tensor.strides])
        for tensor in (*graph.inputs, *graph.outputs)
    }
    for tensor in graph.inputs:
        arrays[tensor.uid][...] = random.normal(size=tensor.dims)
    ((uid, (values, bound)),) = expected(graph, arrays).items()
    candidates = one_of_each_family(LIBRARY, graph, arch)
    for family in families:
        arrays[uid][...] = np.nan
        Plan(candidates[family].recipe(), find_device(arch)).execute(arrays)
        assert (abs(arrays[uid] - values) <= bound).all(), family


@pytest.mark.usefixtures("hiprtc")
@pytest.mark.parametrize("arch", AMD)
def test_portable_kernels_compile_for_amd(arch):
    """`compile_launch` also checks the arguments, and the shared memory against the device's."""
    offered = [candidate for _, candidate in share_out(LIBRARY, arch, turns=0)]
    for family in PORTABLE_FAMILIES:
        kernels = sorted((each for each in offered if each.metadata["family"] == family), key=attrgetter("kernel"))
        # The archs take their turns from different parts of the family.
        turn = kernels[len(kernels) * AMD.index(arch) // len(AMD)]
        for candidate in kernels if EXHAUSTIVE else [turn]:
            for launch in candidate.recipe().launches:
                assert compile_launch(launch, find_target(arch)).scratch_bytes == 0, candidate.kernel


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.parametrize(
    ("arch", "case", "family"),
    [
        ("sm_75", "half 3x3 last", "gemm"),
        ("sm_80", "bfloat16 3x3", "mma"),
        ("sm_80", "3x3 last", "mma_tf32"),
        ("sm_90", "bfloat16 3x3", "wgmma"),
        ("sm_90", "half 3x3 last", "band"),
        ("sm_90", "long sum last", "sliced_tf32"),
        ("sm_80", "half short sum last", "streamed"),
        ("sm_90", "3x3", "winograd"),
    ],
)
def test_kernels_compile_for_nvidia(arch, case, family):
    for launch in one_of_each_family(LIBRARY, CASES[case].graph(), arch)[family].recipe().launches:
        assert compile_launch(launch, find_target(arch)).scratch_bytes == 0


@pytest.mark.usefixtures("nvrtc")
def test_a_3d_filter_that_crashes_nvrtc_when_it_is_unrolled_whole_compiles():
    case = Case(
        (1, 256, 4, 14, 14), (512, 256, 3, 3, 3), layout="channels_last", conv={"padding": 1}, bias=None, relu=None
    )
    (launch,) = one_of_each_family(LIBRARY, case.graph(), "sm_90")["direct"].recipe().launches
    assert compile_launch(launch, find_target("sm_90")).registers
