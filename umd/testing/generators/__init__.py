"""Well-formed problems of the ops that ukd knows, in a module for each family, and a guess for the others."""

from importlib import import_module
from pkgutil import iter_modules

from umd.testing.generators.common import MOST_AXES, from_registry

__all__ = ["MOST_AXES", "from_registry"]

# Importing a family's module registers its ops.
for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
