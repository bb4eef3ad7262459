"""Tails on the cpu back end, and through the real compilers."""

import pytest

from ingestor.backends import find_device, find_target
from ingestor.runtime.launches import compile_launch
from tests.kernels.conv.tails import *  # noqa: F403
from tests.kernels.conv.tails import LIBRARY, TAILS


@pytest.fixture
def device():
    return find_device("cpu")


@pytest.mark.parametrize(("compiler", "arch"), [("nvrtc", "sm_90"), ("nvrtc", "sm_75"), ("hiprtc", "gfx942")])
def test_a_tail_stays_in_registers(request, compiler, arch):
    request.getfixturevalue(compiler)
    for name in ("residual block", "odd sides"):
        for launch in LIBRARY.select(TAILS[name], arch).best.recipe().launches:
            assert compile_launch(launch, find_target(arch)).scratch_bytes == 0
