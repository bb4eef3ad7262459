"""A UDD's "starts_early" reaches the recipe, and the cpu back end runs such a kernel like any other."""

import numpy as np
import pytest

from ingestor.backends import find_target
from ingestor.backends.compiler import compile_source
from ingestor.backends.cuda import awaits_launches
from tests.ingestor.authoring import Authored, negation
from tests.ingestor.backends.launching import write_source


@pytest.mark.parametrize("stated", [{}, {"starts_early": True}])
def test_a_launch_starts_early_only_if_it_says_so(tmp_path, stated):
    engine = Authored(tmp_path)
    engine.udd |= stated
    plan = engine.library().plan(negation((4, 8)), device="cpu")
    assert [launch.starts_early for launch in plan.recipe.launches] == [bool(stated)]
    x, y = np.ones((2, 4, 8), np.float32)
    plan.execute({"x": x, "y": y})
    assert (y == -1).all()


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.parametrize(("arch", "calls"), [("sm_90", True), ("sm_90", False), ("sm_80", True)])
def test_only_a_kernel_that_really_waits_may_start_early(tmp_path, arch, calls):
    text = f'#include "ukd.h"\nextern "C" __global__ void kernel() {{ {"ukd::await_earlier_launches();" * calls} }}'
    binary = compile_source(write_source(tmp_path, text), find_target(arch))
    assert awaits_launches(binary) == (calls and arch == "sm_90")
