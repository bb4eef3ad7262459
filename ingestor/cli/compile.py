import math
import sys
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import click

from ingestor.backends.binary import Binary
from ingestor.backends.occupancy import occupancy
from ingestor.backends.targets import Target
from ingestor.cli.common import (
    NO,
    PATH,
    UNUSABLE_INPUT,
    allow_option,
    device_option,
    engine_option,
    graph_argument,
    jobs_option,
    json_option,
    knobs_option,
    library_options,
    note_forgotten_engine,
    open_library,
    parse_settings,
    refuse_overwriting,
    say,
    say_json,
    say_table,
)
from ingestor.cli.kernel_names import named_candidate, relaxations_of
from ingestor.recipe import Launch, Recipe, Source
from ingestor.runtime.launches import compile_launch
from ingestor.selection.catalog import NoKernelError
from umd.files.disk import write_atomically
from umd.files.errors import UkdError
from umd.graph import Graph

_RESOURCES = ("registers", "shared_mem_bytes", "scratch_bytes", "blocks_per_cu", "occupancy", "limited_by")
_EMPTY = "the graph's outputs are empty, so there is nothing to compile"


@click.command()
@graph_argument
@click.option("--all", "every", is_flag=True, help="Compile every kernel that applies, in parallel.")
@click.option("--kernel", metavar="NAME", help="Compile this kernel, by name or id, whatever its relaxations.")
@click.option(
    "--output", "-o", type=PATH, metavar="FILE", help="Write the binary here; a second launch's goes to FILE.2."
)
@jobs_option
@knobs_option
@allow_option
@engine_option
@library_options
@device_option
@json_option
def command(
    graph_file: Path,
    every: bool,
    kernel: str | None,
    output: Path | None,
    jobs: int | None,
    knobs: Sequence[str],
    allow: Sequence[str],
    engine: str | None,
    roots: Sequence[Path],
    no_builtin: bool,
    device: str | None,
    as_json: bool,
) -> None:
    """Compile the best kernel for a graph, or all, and show registers, shared memory and occupancy. Needs no GPU."""
    if every and (kernel is not None or output):
        raise UkdError(f"--all compiles many kernels, so it cannot go with {'--output' if output else '--kernel'}")
    library = open_library(roots, no_builtin, device)
    note_forgotten_engine(library, graph_file)
    allowed = {*allow, *relaxations_of(kernel, library)}
    selection = library.select(Graph.load(graph_file), knobs=parse_settings(knobs), engine=engine, allow=allowed)
    target = selection.target
    try:
        chosen = selection.best if kernel is None else named_candidate(kernel, selection, library)
    except NoKernelError as declined:
        say(declined, to_stderr=True)
        if as_json:
            say_json(
                {"arch": target.arch, "kernels": []} if every else {"kernel": None, "arch": target.arch, "file": None}
            )
        sys.exit(NO)
    if every:
        _compile_all([candidate.recipe() for candidate in selection.candidates], target, jobs, as_json)
    else:
        _compile_one(chosen.recipe(), target, graph_file, output, as_json)


def _compile_one(recipe: Recipe, target: Target, graph_file: Path, output: Path | None, as_json: bool) -> None:
    refuse_overwriting(output, graph_file, *(launch.code.path for launch in recipe.launches))
    binaries = [compile_launch(launch, target) for launch in recipe.launches]
    launches = []
    for number, (launch, binary) in enumerate(zip(recipe.launches, binaries, strict=True), 1):
        file = output if output is None or number == 1 else Path(f"{output}.{number}")
        if file is not None:
            write_atomically(file, binary.code)
        launches.append(_report(launch, binary, target) | {"file": file})
    if as_json:
        names = {"engine": recipe.engine, "kernel": recipe.kernel, "arch": target.arch}
        say_json(names | {"file": output if launches else None, "launches": launches})
    elif launches:
        say(f"{recipe.engine} / {recipe.kernel} for {target.arch}")
        _say_launches(["entry", "grid", "block", *_RESOURCES, "file"], launches)
    else:
        say(f"{recipe.engine} / {recipe.kernel}: {_EMPTY}")


def _compile_all(recipes: Sequence[Recipe], target: Target, jobs: int | None, as_json: bool) -> None:
    from ingestor.cli.progress import Display
    from ingestor.trial.pool import WorkerPool

    kernels: list[dict[str, Any]] = []
    with WorkerPool(["cpu"], jobs) as pool, Display() as display:
        for recipe, build in [(recipe, pool.compile(recipe, target)) for recipe in recipes]:
            display.show(f"compiled {len(kernels)} of {len(recipes)} kernels", len(kernels), len(recipes))
            error = None if isinstance(built := build.result(), Recipe) else built.message
            # The pool has left the binaries in the cache.
            launches = [_report(each, compile_launch(each, target), target) for each in recipe.launches if not error]
            kernels.append({"engine": recipe.engine, "kernel": recipe.kernel, "error": error, "launches": launches})
    if as_json:
        say_json({"arch": target.arch, "kernels": kernels})
    else:
        _say_kernels(kernels, target)
    if any(each["error"] for each in kernels):
        sys.exit(UNUSABLE_INPUT)


def _say_kernels(kernels: Sequence[dict[str, Any]], target: Target) -> None:
    for engine, own in groupby(kernels, itemgetter("engine")):
        if rows := [launch | {"kernel": each["kernel"]} for each in own for launch in each["launches"]]:
            say(f"{engine} for {target.arch}, the best first")
            _say_launches(["kernel", "entry", *_RESOURCES], rows)
    refused = defaultdict(list)
    for each in kernels:
        if each["error"]:
            refused[each["error"]].append(each["kernel"])
    for error, names in refused.items():
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        say(f"error: {names[0]}{others}: {error}", to_stderr=True)
    if not refused and not any(each["launches"] for each in kernels):
        say(_EMPTY)


def _say_launches(columns: Sequence[str], launches: Sequence[dict[str, Any]]) -> None:
    def cell(launch: dict[str, Any], name: str) -> object:
        return "-" if launch[name] is None else f"{launch[name]:.0%}" if name == "occupancy" else launch[name]

    say_table(columns, [[cell(launch, name) for name in columns] for launch in launches])


def _report(launch: Launch, binary: Binary, target: Target) -> dict[str, Any]:
    shared = binary.shared_mem_bytes + launch.shared_mem_bytes
    blocks, share, limit = occupancy(target.arch, math.prod(launch.block), binary.registers, shared) or [None] * 3
    return {
        "entry": binary.entry,
        "grid": launch.grid,
        "block": launch.block,
        "registers": binary.registers,
        "shared_mem_bytes": shared,
        "scratch_bytes": binary.scratch_bytes,
        "blocks_per_cu": blocks,
        "occupancy": share,
        "limited_by": limit,
        "defines": dict(launch.code.defines) if isinstance(launch.code, Source) else {},
    }
