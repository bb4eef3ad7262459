"""Tails on the cpu back end, and through the real compilers."""

from functools import reduce

import pytest

from ingestor.backends import find_device, find_target
from ingestor.runtime.launches import compile_launch
from tests.kernels.conv.tails import *  # noqa: F403
from tests.kernels.conv.tails import LIBRARY, TAILS, batch_norm, with_tail
from umd.matching.tails import MAX_TAIL_STEPS


@pytest.fixture
def device():
    return find_device("cpu")


@pytest.mark.parametrize(("compiler", "arch"), [("nvrtc", "sm_90"), ("nvrtc", "sm_75"), ("hiprtc", "gfx942")])
def test_a_tail_stays_in_registers(request, compiler, arch):
    request.getfixturevalue(compiler)
    for name in ("residual block", "odd sides"):
        for launch in LIBRARY.select(TAILS[name], arch).best.recipe().launches:
            assert compile_launch(launch, find_target(arch)).scratch_bytes == 0


@pytest.mark.usefixtures("nvrtc")
def test_the_longest_tail_compiles():
    """Its 200 values would never finish if the compiler's work doubled with each."""
    graph = with_tail(lambda builder, y: reduce(lambda x, _: batch_norm(builder, x), range(MAX_TAIL_STEPS), y))
    (launch,) = LIBRARY.select(graph, "sm_90", {"family": "direct"}).best.recipe().launches
    assert compile_launch(launch, find_target("sm_90")).registers


def outputs_of_a_thread(candidate):
    return candidate.metadata["part_m"] * candidate.metadata["part_n"] // candidate.metadata["slices"]


@pytest.mark.usefixtures("hiprtc")
def test_a_long_tail_compiles_for_amd():
    (launch,) = LIBRARY.select(TAILS["long"], "gfx942", {"family": "direct"}).best.recipe().launches
    assert compile_launch(launch, find_target("gfx942")).registers


@pytest.mark.usefixtures("nvrtc")
def test_a_long_tail_is_not_repeated_for_each_output():
    def code_bytes(steps):
        graph = with_tail(
            lambda builder, y: reduce(lambda x, _: builder.pointwise("ERF", x), range(steps), y),
            x=(8, 16, 32, 32),
            w=(128, 16, 1, 1),
        )
        candidates = LIBRARY.select(graph, "sm_90", {"family": "gemm", "split_to": 0}).candidates
        (launch,) = max(candidates, key=lambda each: (outputs_of_a_thread(each), each.kernel)).recipe().launches
        return len(compile_launch(launch, find_target("sm_90")).code)

    assert code_bytes(MAX_TAIL_STEPS) < 2 * code_bytes(1)
