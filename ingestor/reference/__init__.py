"""What a graph should compute: float64 values from NumPy, and how far a float32 kernel may be from them."""

from importlib import import_module
from pkgutil import iter_modules

from ingestor.reference.evaluation import FLOAT32_ROUNDING, Estimate, Malformed, Uncovered, expected, reference

__all__ = ["FLOAT32_ROUNDING", "Estimate", "Malformed", "Uncovered", "expected", "reference"]

# Importing a family's module registers its ops.
for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
