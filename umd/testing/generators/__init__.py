"""Well-formed problems of the ops that ukd knows, in a module for each family, and a guess for the others."""

from umd.testing.generators import (  # noqa: F401  (they register their ops)
    attention,
    block_scale,
    convolution,
    delta_rule,
    experts,
    matmul,
    norms,
    pointwise,
    reduction,
    resampling,
)
from umd.testing.generators.common import MOST_AXES, from_registry

__all__ = ["MOST_AXES", "from_registry"]
