"""A UDD's "starts_early" reaches the recipe, and the cpu back end runs such a kernel like any other."""

import numpy as np
import pytest

from tests.ingestor.authoring import Authored, negation


@pytest.mark.parametrize("stated", [{}, {"starts_early": True}])
def test_a_launch_starts_early_only_if_it_says_so(tmp_path, stated):
    engine = Authored(tmp_path)
    engine.udd |= stated
    plan = engine.library().plan(negation((4, 8)), device="cpu")
    assert [launch.starts_early for launch in plan.recipe.launches] == [bool(stated)]
    x, y = np.ones((2, 4, 8), np.float32)
    plan.execute({"x": x, "y": y})
    assert (y == -1).all()
