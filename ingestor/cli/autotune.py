"""`ukd autotune`"""

import math
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ingestor.cli.common import NO, Json, NoBuiltin, Roots, open_library, say, say_json
from ingestor.cli.train import say_report
from umd.diagnostics import quoted
from umd.errors import UkdError

if TYPE_CHECKING:
    from ingestor.autotune.tuning import Summary

INTERRUPTED = 130

_MOST_SHOWN = 10


def command(
    problems: Annotated[
        list[str],
        typer.Argument(metavar="PROBLEMS", help="Graphs, folders of them, shape tables, or MIOpenDriver commands."),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="For the table, models and reports.")],
    engine: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Tune only this engine. Default: all that apply.")
    ] = None,
    budget: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Stop measuring by then, and train on what there is.")
    ] = None,
    no_train: Annotated[bool, typer.Option("--no-train", help="Only measure.")] = False,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Try the kernels that failed again.")] = False,
    dtype: Annotated[
        list[str] | None, typer.Option(metavar="TYPE", help="For table rows that name none. Default: float.")
    ] = None,
    layout: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="For table rows that name none. Default: nchw.")
    ] = None,
    hold_out: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Never train on benchmarks that match, and report on them alone."),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", min=0, max=2**31 - 1, help="Of the training.")] = 0,
    device: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="cpu, hip:N or cuda:N; may be repeated. Default: every GPU, or cpu."),
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option("--jobs", "-j", metavar="N", min=1, max=1024, help="Processes that compile. Default: every core."),
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="When a kernel counts as hung. Default: 10, more for a large graph."),
    ] = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Measure on this Ray cluster.")] = None,
    roots: Roots = None,
    no_builtin: NoBuiltin = False,
    as_json: Json = False,
) -> None:
    """Time every kernel on some problems, and train a drop-in heuristic. Run it again to resume."""
    deadline = time.monotonic() + (math.inf if budget is None else budget)
    from fnmatch import filter as matching

    from ingestor.autotune.folder import Folder
    from ingestor.autotune.problems import Problems
    from ingestor.autotune.progress import Display
    from ingestor.autotune.table import Table
    from ingestor.autotune.tuning import measure, open_stations, train_engines

    for name, seconds in (("--budget", budget), ("--timeout", timeout)):
        if seconds is not None and not seconds > 0:
            raise UkdError(f"{name} must be above 0, not {seconds:g}")
    found = Problems(problems, dtype or ["float"], layout or ["nchw"], avoid=output)
    for reason, count in found.skipped.items():
        say(f"Passed over {_many(count, 'command')}: {reason}.", to_stderr=True)
    for pattern in hold_out or ():
        if not matching([benchmark.name for benchmark in found.benchmarks.values()], pattern):
            raise UkdError(f"no benchmark matches {quoted(pattern)}")
    library = open_library(roots, no_builtin)
    engines = list(dict.fromkeys(map(library.engine, engine or ()))) or library.engines

    with Folder(output) as folder:
        table = Table(folder)
        with open_stations(device or [], ray, jobs, timeout, folder.scratch) as stations, Display(deadline) as display:
            benchmarks = list(found.benchmarks.values())
            summary = measure(stations, engines, benchmarks, table, deadline, retry_failed, display)
        table.save()
        if not (no_train or summary.interrupted):
            train_engines(engines, table, folder, summary, seed, hold_out or ())
        summary.backups = list(map(str, folder.backups))
    if as_json:
        say_json(summary)
    else:
        _render(summary, bool(table.rows))
    if summary.interrupted:
        raise typer.Exit(INTERRUPTED)
    if not (summary.reports or (no_train and summary.measured + summary.reused)):
        raise typer.Exit(NO)


def _render(summary: "Summary", has_table: bool) -> None:
    before = f"; {_many(summary.reused, 'problem')} had been measured before" * bool(summary.reused)
    say(f"Measured {_many(summary.kernels_measured, 'kernel')} on {_many(summary.measured, 'problem')}{before}.")
    if summary.left:
        say(f"Stopped with {_many(summary.left, 'problem')} left. The same command goes on from here.")
    if summary.unverified:
        say(f"The reference does not cover {_many(summary.unverified, 'problem')}, so their results are unchecked.")
    _say_some("No kernel applies to these problems, and `ukd select` says why:", summary.declined)
    _say_some("These problems could not be tried:", [f"{name}: {why}" for name, why in summary.skipped.items()])
    _say_some(
        "These kernels failed. They are left out of training, but can be chosen until they are fixed or removed:",
        [
            f"{each.engine} / {each.kernel}, on {_many(each.problems, 'problem')}, such as {each.graph}"
            f"\n    {each.reason}"
            for each in summary.failures
        ],
    )
    if has_table:
        say(f"Wrote {summary.table}")
    for report in summary.reports:
        say(f"\n{report.name} on {report.arch}")
        say_report(report)
    for name, why in summary.untrained.items():
        say(f"\n{name} has no model: {why}")
    for backup in summary.backups:
        say(f"A file that you had made or changed was in the way, and is kept as {backup}")


def _say_some(heading: str, lines: list[str]) -> None:
    if lines:
        rest = [f"and {len(lines) - _MOST_SHOWN:,} more; --json lists all"] * (len(lines) > _MOST_SHOWN)
        say("\n  ".join([heading, *lines[:_MOST_SHOWN], *rest]))


def _many(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
