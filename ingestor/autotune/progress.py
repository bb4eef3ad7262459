"""How far a run has come, on stderr: a bar on a terminal, and a line now and then in a log."""

import time
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from ingestor.autotune.run import Run

_LOG_SECONDS = 10


class Display:
    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._console = Console(stderr=True, highlight=False)
        self._bar = Progress(
            BarColumn(20),
            TextColumn("{task.description}"),
            console=self._console,
            transient=True,
            disable=not self._console.is_interactive,
        )
        self._task = self._bar.add_task("starting", total=None)
        self._started = self._logged = time.monotonic()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_interactive:
            self._bar.stop()

    def __call__(self, run: Run) -> None:
        now, done = time.monotonic(), run.kernels_measured
        line = (
            f"{run.problems_measured:,} of {run.problems_measured + run.problems_left:,} problems, "
            f"{done:,} of {done + run.kernels_left:,} kernels"
        )
        if run.kernels_failed:
            line += f", {run.kernels_failed:,} failed"
        if run.skipped:
            line += f", {len(run.skipped):,} problems skipped"
        if done:
            seconds = min((now - self._started) * run.kernels_left / done, max(self._deadline - now, 0))
            line += f", {timedelta(seconds=round(seconds))} left"
        self._bar.update(self._task, description=line, completed=done, total=done + run.kernels_left)
        if not self._console.is_interactive and now > self._logged + _LOG_SECONDS:
            self._console.out(line)
            self._logged = now
