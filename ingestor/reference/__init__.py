"""What a graph should compute: float64 values from NumPy, and how far a float32 kernel may be from them."""

from ingestor.reference import convolution, matmul, pointwise  # noqa: F401  (they register their ops)
from ingestor.reference.evaluation import FLOAT32_ROUNDING, Estimate, Malformed, Uncovered, expected, reference

__all__ = ["FLOAT32_ROUNDING", "Estimate", "Malformed", "Uncovered", "expected", "reference"]
