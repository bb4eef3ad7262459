from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ingestor.cli.common import PATH, json_option, library_options, open_library, say, say_json, say_table
from umd.files.errors import UkdError

if TYPE_CHECKING:
    from ingestor.library import Library
    from ingestor.loading.engine import Engine
    from uhd.models.format import Uhd
    from uhd.training.report import TrainingReport
    from umd.files.diagnostics import Place

hold_out_option = click.option(
    "--hold-out",
    multiple=True,
    metavar="PATTERN",
    help="Never train on benchmarks that match, and report on them alone.",
)
training_seed_option = click.option(
    "--seed",
    default=0,
    type=click.IntRange(0, 2**31 - 1),
    metavar="N",
    help="Equal tables and seeds give equal files.",
)
allow_unverified_option = click.option(
    "--allow-unverified", is_flag=True, help="Also learn from timings whose results no reference checked."
)


@click.command()
@click.argument(
    "tables", nargs=-1, required=True, type=PATH, metavar="TABLE...", help="Timing tables: CSV, plain or gzipped."
)
@click.option("--output", "-o", required=True, type=PATH, metavar="DIR", help="Where the model and its report go.")
@click.option("--engine", metavar="NAME", help="The engine to attach the model to. Default: the only one in -d.")
@click.option("--arch", metavar="ARCH", help="The arch to attach it for. Default: the table's.")
@hold_out_option
@click.option("--compare", multiple=True, type=PATH, metavar="UHD", help="Report on this heuristic too.")
@click.option(
    "--max-trees", default=500, type=click.IntRange(1, 5000), metavar="N", help="The model has at most this many trees."
)
@training_seed_option
@allow_unverified_option
@library_options
@json_option
def command(
    tables: Sequence[Path],
    output: Path,
    engine: str | None,
    arch: str | None,
    hold_out: Sequence[str],
    compare: Sequence[Path],
    max_trees: int,
    seed: int,
    allow_unverified: bool,
    roots: Sequence[Path],
    no_builtin: bool,
    as_json: bool,
) -> None:
    """Train a model that ranks kernels, from timing tables."""
    from ingestor.autotune.training import engine_info
    from uhd.timings.table import read_timings
    from uhd.training.train import train

    timings = read_timings(tables, engine)
    found = _find_engine(open_library(roots, no_builtin), engine, timings.engine)
    report = train(
        timings,
        output,
        engine_info(found) if found else None,
        arch=arch,
        seed=seed,
        most_trees=max_trees,
        hold_out=hold_out,
        compare=[_read_uhd(path) for path in compare],
        allow_unverified=allow_unverified,
    )
    if as_json:
        say_json(report)
    else:
        say_report(report)


def say_report(report: "TrainingReport") -> None:
    header, *rows = report.quality_table()
    say(f"{report.summary()}\n")
    say_table(header, rows)
    say("\n" + "\n".join([*report.notes(), *(f"Wrote {file}" for file in report.files)]))


def _find_engine(library: "Library", name: str | None, in_table: str) -> "Engine | None":
    """The one that is named, or that the table names, or else the only one in the caller's own roots."""
    if name or any(engine.name == in_table for engine in library.engines):
        return library.engine(name or in_table)
    own = [engine for engine in library.engines if engine.ued.root.rank < len(library.roots)]
    if library.roots and len(own) != 1:
        names = ", ".join(engine.name for engine in own or library.engines) or "none is loaded"
        raise UkdError(f"choose the engine with --engine: {names}")
    return own[0] if own else None


def _read_uhd(path: Path) -> "tuple[Uhd, Place]":
    from uhd.models.format import Uhd
    from umd.files import documents
    from umd.files.diagnostics import DescriptorError, Diagnostic, Place, has_errors

    document, faults = documents.read(path), list[Diagnostic]()
    uhd = documents.decode(documents.parse(document), Uhd, Place(document), faults)
    if uhd is None or has_errors(faults):
        raise DescriptorError(faults)
    return uhd, Place(document)
