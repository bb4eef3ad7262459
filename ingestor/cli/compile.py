import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from ingestor.backends.binary import Binary
from ingestor.cli.common import (
    NO,
    PATH,
    allow_option,
    device_option,
    engine_option,
    graph_argument,
    json_option,
    knobs_option,
    library_options,
    open_library,
    parse_settings,
    refuse_overwriting,
    say,
    say_json,
    say_table,
)
from ingestor.recipe import Launch, Source
from ingestor.runtime.launches import compile_launch
from ingestor.selection.catalog import NoKernelError
from umd.files.disk import write_atomically
from umd.graph import Graph


@click.command()
@graph_argument
@click.option(
    "--output", "-o", type=PATH, metavar="FILE", help="Write the binary here; a second launch's goes to FILE.2."
)
@knobs_option
@allow_option
@engine_option
@library_options
@device_option
@json_option
def command(
    graph_file: Path,
    output: Path | None,
    knobs: Sequence[str],
    allow: Sequence[str],
    engine: str | None,
    roots: Sequence[Path],
    no_builtin: bool,
    device: str | None,
    as_json: bool,
) -> None:
    """Compile the best kernel for a graph, and show its registers and shared memory. Needs no GPU."""
    library = open_library(roots, no_builtin, device)
    selection = library.select(Graph.load(graph_file), knobs=parse_settings(knobs), engine=engine, allow=allow)
    arch = selection.target.arch
    try:
        recipe = selection.best.recipe()
    except NoKernelError as declined:
        say(declined, to_stderr=True)
        if as_json:
            say_json({"kernel": None, "arch": arch, "file": None})
        sys.exit(NO)
    refuse_overwriting(output, graph_file, *(launch.code.path for launch in recipe.launches))
    binaries = [compile_launch(launch, selection.target) for launch in recipe.launches]
    launches = []
    for number, (launch, binary) in enumerate(zip(recipe.launches, binaries, strict=True), 1):
        file = output if output is None or number == 1 else Path(f"{output}.{number}")
        if file is not None:
            write_atomically(file, binary.code)
        launches.append(_report(launch, binary) | {"file": file})
    if as_json:
        first = output if launches else None
        say_json({"engine": recipe.engine, "kernel": recipe.kernel, "arch": arch, "file": first, "launches": launches})
    elif launches:
        say(f"{recipe.engine} / {recipe.kernel} for {arch}")
        columns = [name for name in launches[0] if name != "defines"]
        say_table(columns, [["-" if each[name] is None else each[name] for name in columns] for each in launches])
    else:
        say(f"{recipe.engine} / {recipe.kernel}: the graph's outputs are empty, so there is nothing to compile")


def _report(launch: Launch, binary: Binary) -> dict[str, Any]:
    return {
        "entry": binary.entry,
        "grid": launch.grid,
        "block": launch.block,
        "registers": binary.registers,
        "shared_mem_bytes": binary.shared_mem_bytes + launch.shared_mem_bytes,
        "scratch_bytes": binary.scratch_bytes,
        "defines": dict(launch.code.defines) if isinstance(launch.code, Source) else {},
    }
