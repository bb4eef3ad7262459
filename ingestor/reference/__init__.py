"""What a graph should compute: float64 values from NumPy, and how far a float32 kernel may be from them."""

from ingestor.reference import (  # noqa: F401  (they register their ops)
    attention,
    attention_inputs,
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
from ingestor.reference.evaluation import FLOAT32_ROUNDING, Estimate, Malformed, Uncovered, expected, reference

__all__ = ["FLOAT32_ROUNDING", "Estimate", "Malformed", "Uncovered", "expected", "reference"]
