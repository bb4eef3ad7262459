"""`ukd autotune`"""

import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ingestor.cli.common import (
    NO,
    PATH,
    json_option,
    library_options,
    open_library,
    say,
    say_json,
)
from ingestor.cli.train import say_report
from umd.diagnostics import quoted
from umd.errors import UkdError

if TYPE_CHECKING:
    from ingestor.autotune.tuning import Summary

INTERRUPTED = 130

_MOST_SHOWN = 10


@click.command()
@click.argument(
    "problems",
    nargs=-1,
    required=True,
    metavar="PROBLEMS...",
    help="Graphs, folders of them, shape tables, or MIOpenDriver commands.",
)
@click.option("--output", "-o", required=True, type=PATH, metavar="DIR", help="For the table, models and reports.")
@click.option("--engine", multiple=True, metavar="NAME", help="Tune only this engine. Default: all that apply.")
@click.option("--budget", type=float, metavar="SECONDS", help="Stop measuring by then, and train on what there is.")
@click.option("--no-train", is_flag=True, help="Only measure.")
@click.option("--retry-failed", is_flag=True, help="Try the kernels that failed again.")
@click.option("--dtype", multiple=True, metavar="TYPE", help="For table rows that name none. Default: float.")
@click.option("--layout", multiple=True, metavar="NAME", help="For table rows that name none. Default: nchw.")
@click.option(
    "--hold-out",
    multiple=True,
    metavar="PATTERN",
    help="Never train on benchmarks that match, and report on them alone.",
)
@click.option("--seed", default=0, type=click.IntRange(0, 2**31 - 1), metavar="N", help="Of the training.")
@click.option(
    "--device", multiple=True, metavar="NAME", help="cpu, hip:N or cuda:N; may be repeated. Default: every GPU, or cpu."
)
@click.option(
    "--jobs", "-j", type=click.IntRange(1, 1024), metavar="N", help="Processes that compile. Default: every core."
)
@click.option(
    "--timeout",
    type=float,
    metavar="SECONDS",
    help="When a kernel counts as hung. Default: 10, more for a large graph.",
)
@click.option("--ray", metavar="ADDRESS", help="Measure on this Ray cluster.")
@library_options
@json_option
def command(
    problems: Sequence[str],
    output: Path,
    engine: Sequence[str],
    budget: float | None,
    no_train: bool,
    retry_failed: bool,
    dtype: Sequence[str],
    layout: Sequence[str],
    hold_out: Sequence[str],
    seed: int,
    device: Sequence[str],
    jobs: int | None,
    timeout: float | None,
    ray: str | None,
    roots: Sequence[Path],
    no_builtin: bool,
    as_json: bool,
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
    for pattern in hold_out:
        if not matching([benchmark.name for benchmark in found.benchmarks.values()], pattern):
            raise UkdError(f"no benchmark matches {quoted(pattern)}")
    library = open_library(roots, no_builtin)
    engines = list(dict.fromkeys(map(library.engine, engine))) or library.engines

    with Folder(output) as folder:
        table = Table(folder)
        with open_stations(device, ray, jobs, timeout, folder.scratch) as stations, Display(deadline) as display:
            benchmarks = list(found.benchmarks.values())
            summary = measure(stations, engines, benchmarks, table, deadline, retry_failed, display)
        table.save()
        if not (no_train or summary.interrupted):
            train_engines(engines, table, folder, summary, seed, hold_out)
        summary.backups = list(map(str, folder.backups))
    if as_json:
        say_json(summary)
    else:
        _render(summary, bool(table.rows))
    if summary.interrupted:
        sys.exit(INTERRUPTED)
    if not (summary.reports or (no_train and summary.measured + summary.reused)):
        sys.exit(NO)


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
