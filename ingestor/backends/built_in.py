"""Where the built-in kernels are installed."""

from functools import cache
from importlib import import_module
from pathlib import Path


@cache
def built_in_files() -> dict[str, Path]:
    """The built-in kernels' sources and headers, by file name. No two of their folders have a file of one name."""
    folder = Path(next(iter(import_module("ingestor.kernels").__path__))).resolve()
    return {path.name: path for path in sorted(folder.glob("*/*.h*"))}
