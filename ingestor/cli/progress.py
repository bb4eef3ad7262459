"""How far a long command has come, on stderr: a bar on a terminal, and a line now and then in a log."""

import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_LOG_SECONDS = 10


class Display:
    """A progress line, shown for the length of a `with` block."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False)
        self._bar = Progress(BarColumn(20), TextColumn("{task.description}"), console=self._console, transient=True)
        self._task = self._bar.add_task("starting", total=None)
        self._started = self._logged = time.monotonic()

    def __enter__(self) -> Self:
        if self._console.is_interactive:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_interactive:
            self._bar.stop()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def show(self, line: str, done: int | None = None, total: int | None = None) -> None:
        self._bar.update(self._task, description=line, completed=done, total=total)
        if not self._console.is_interactive and time.monotonic() > self._logged + _LOG_SECONDS:
            self._console.out(line)
            self._logged = time.monotonic()
