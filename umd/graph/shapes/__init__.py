"""The rules of each op: what makes a node well formed, and the dims of its outputs.

Each family of ops has a module. The parts of its rules are public too, for callers that have no node yet, and for
generators, which must also give dims to a malformed one.
"""

from importlib import import_module
from pkgutil import iter_modules

from umd.graph.shapes.common import RULES
from umd.graph.shapes.convolution import output_extent

__all__ = ["RULES", "output_extent"]

# Importing a family's module registers its ops.
for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
