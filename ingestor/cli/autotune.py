import math
import sys
import time
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ingestor.cli.common import (
    NO,
    PATH,
    above_zero,
    allow_option,
    dtype_option,
    import_option,
    jobs_option,
    json_option,
    layout_option,
    library_options,
    open_library,
    problems_argument,
    say,
    say_json,
    say_list,
    timeout_option,
)
from ingestor.cli.train import allow_unverified_option, hold_out_option, say_report, training_seed_option
from umd.files.diagnostics import counted, quoted
from umd.files.errors import UkdError

if TYPE_CHECKING:
    from ingestor.autotune.scheduler import Scheduler
    from ingestor.autotune.tuning import Summary
    from ingestor.cli.progress import Display

INTERRUPTED = 130


@click.command()
@problems_argument
@click.option("--output", "-o", required=True, type=PATH, metavar="DIR", help="For the table, models and reports.")
@click.option("--engine", multiple=True, metavar="NAME", help="Tune only this engine. Default: all that apply.")
@click.option("--budget", type=float, callback=above_zero, metavar="SECONDS", help="Stop measuring by then, and train.")
@click.option("--no-train", is_flag=True, help="Only measure.")
@click.option("--time-all", is_flag=True, help="Also time the kernels that are sure to lose.")
@click.option("--retry-failed", is_flag=True, help="Try the kernels that failed again.")
@dtype_option
@layout_option
@allow_option
@import_option
@allow_unverified_option
@hold_out_option
@training_seed_option
@click.option(
    "--device", multiple=True, metavar="NAME", help="cpu, hip:N or cuda:N; may be repeated. Default: every GPU, or cpu."
)
@jobs_option
@timeout_option
@click.option("--ray", metavar="ADDRESS", help="Measure on this Ray cluster.")
@library_options
@json_option
def command(
    problems: Sequence[str],
    output: Path,
    engine: Sequence[str],
    budget: float | None,
    no_train: bool,
    time_all: bool,
    retry_failed: bool,
    dtype: Sequence[str],
    layout: Sequence[str],
    allow: Sequence[str],
    imports: Sequence[Path],
    allow_unverified: bool,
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
    """Time kernels on some problems, and train a drop-in heuristic. Run it again to resume."""
    deadline = time.monotonic() + (math.inf if budget is None else budget)
    from fnmatch import filter as matching

    from ingestor.autotune.folder import Folder
    from ingestor.autotune.pending import Request
    from ingestor.autotune.table import TimingTable
    from ingestor.autotune.tuning import TrainingOptions, measure, open_pools, train_engines
    from ingestor.cli.progress import Display
    from ingestor.problems.reading import Problems
    from ingestor.trial.imports import run_imports

    found = Problems(problems, dtype or ["float"], layout or ["nchw"], avoid=output)
    for note in found.notes():
        say(note, to_stderr=True)
    benchmarks = list(found.benchmarks.values())
    for pattern in hold_out:
        if not matching([benchmark.name for benchmark in benchmarks], pattern):
            raise UkdError(f"no benchmark matches {quoted(pattern)}")
    run_imports(imports)
    library = open_library(roots, no_builtin)
    engines = list(dict.fromkeys(map(library.engine, engine))) or library.engines
    files = tuple(file.resolve() for file in imports)
    relaxations = library.checked_relaxations(allow)
    request = Request(engines, benchmarks, relaxations, retry_failed, files, time_all, hold_out, allow_unverified)

    with Folder(output) as folder:
        table = TimingTable(folder)
        with open_pools(device, ray, jobs, timeout, folder.scratch) as pools, Display() as display:
            summary = measure(pools, request, table, deadline, partial(show_progress, display, deadline))
        table.save()
        if not (no_train or summary.interrupted):
            train_engines(engines, table, folder, summary, TrainingOptions(seed, hold_out, allow_unverified))
        summary.backups = list(map(str, folder.backups))
    if as_json:
        say_json(summary)
    else:
        _render(summary, bool(table.rows))
    if summary.interrupted:
        sys.exit(INTERRUPTED)
    has_result = summary.measured + summary.reused if no_train else summary.reports
    if not has_result or summary.failures or summary.skipped or (summary.unverified and not allow_unverified):
        sys.exit(NO)


def show_progress(display: "Display", deadline: float, scheduler: "Scheduler") -> None:
    done, total = scheduler.kernels_measured, scheduler.kernels_measured + scheduler.kernels_left
    problems = f"{scheduler.problems_measured:,} of {scheduler.problems_measured + scheduler.problems_left:,} problems"
    line = f"{problems}, {done:,} of {total:,} kernels"
    if scheduler.kernels_failed:
        line += f", {scheduler.kernels_failed:,} failed"
    if scheduler.skipped:
        line += f", {counted(len(scheduler.skipped), 'problem')} skipped"
    if done:
        seconds = min(display.seconds * scheduler.kernels_left / done, max(deadline - time.monotonic(), 0))
        line += f", {timedelta(seconds=round(seconds))} left"
    display.show(line, done, total)


def _render(summary: "Summary", has_table: bool) -> None:
    before = f"; {counted(summary.reused, 'problem')} had been measured before" if summary.reused else ""
    say(f"Measured {counted(summary.kernels_measured, 'kernel')} on {counted(summary.measured, 'problem')}{before}.")
    if summary.includes_preparation:
        say("The times include the launches that prepare weights, which a caller with constant weights runs only once.")
    if summary.kernels_untimed:
        left_out = counted(summary.kernels_untimed, "kernel")
        say(f"Neither timed nor checked {left_out} that would lose or kept failing. --time-all tries those too.")
    if summary.unscreened:
        say(f"More kernels were timed than is needed, since no model could be fitted: {summary.unscreened}")
    if summary.left:
        say(f"Stopped with {counted(summary.left, 'problem')} left. The same command goes on from here.")
        if not (summary.measured or summary.interrupted):
            say("The --budget was too short to finish a problem.")
    if summary.unverified:
        say(f"The results of {counted(summary.unverified, 'problem')} are unchecked. Give a reference with --import.")
    say_list("No kernel applies to these problems, and `ukd coverage` says why:", summary.declined)
    say_list("These problems could not be tried:", [f"{name}: {why}" for name, why in summary.skipped.items()])
    say_list(
        "These kernels failed. Fix them, or tighten their matchers:",
        [
            f"{each.engine} / {each.kernel}, on {counted(each.problems, 'problem')}, such as {each.graph}"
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
    say_list("An earlier model does not know of the failed or unchecked results, and is set aside:", summary.retired)
    for backup in summary.backups:
        say(f"A file that you had made or changed was in the way, and is kept as {backup}")
