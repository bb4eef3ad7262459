import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ingestor.cli.common import PATH, library_options, say
from umd.files.diagnostics import DescriptorError, counted, errors_in
from umd.files.errors import UkdError

if TYPE_CHECKING:
    from ingestor.loading.engine import Engine


@click.command()
@click.argument("folders", nargs=-1, type=PATH, metavar="[DIR]...", help="Default: the built-in engines.")
@click.option("--output", "-o", required=True, type=PATH, metavar="OUT", help="The folder of the project.")
@click.option("--engine", "names", multiple=True, metavar="NAME", help="Export only this engine; may be repeated.")
@library_options
def command(
    folders: Sequence[Path], output: Path, names: Sequence[str], roots: Sequence[Path], no_builtin: bool
) -> None:
    """Write engines as a C++ project: a hipDNN plugin, and a selection library."""
    from ingestor.export.project import export
    from ingestor.library import Library

    library = Library(*folders, *roots, builtin=not no_builtin)
    # What a fault quarantined would be missing from the plugin.
    if errors := errors_in(library.diagnostics):
        raise DescriptorError(errors)
    if names:
        engines = list(dict.fromkeys(map(library.engine, names)))
    elif folders:
        engines = [engine for engine in library.engines if min(_ranks(engine)) < len(folders)]
    elif no_builtin:
        engines = list(library.engines)
    else:
        engines = [engine for engine in library.engines if engine.ued.root.is_built_in]
    if not engines:
        raise UkdError(f"there is no engine to export in {', '.join(map(str, folders)) or 'the library'}")
    warnings = [fault for fault in library.diagnostics if fault.severity == "warning"] + export(engines, output)
    for fault in warnings:
        say(fault, to_stderr=True)
    for engine in engines:
        kernels = sum(bool(kernel.code) for pack in engine.packs for kernel in pack.kernels)
        say(f"{engine.name}: {counted(len(engine.packs), 'pack')}, {counted(kernels, 'kernel')}")
    source, build = shlex.quote(str(output)), shlex.quote(str(output / "build"))
    say(f"Wrote {output}. Build it with: cmake -S {source} -B {build} && cmake --build {build} -j")


def _ranks(engine: "Engine") -> set[int]:
    """The ranks of the folders that hold the engine, or add a pack or a heuristic to it."""
    heuristics = [entry for listed in engine.heuristics.values() for _, entry in listed]
    return {
        engine.ued.root.rank,
        *(pack.kdp.root.rank for pack in engine.packs),
        *(each.root.rank for each in heuristics),
    }
