"""Handing out the agendas' problems to the stations, and recording what comes back."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue

from ingestor.autotune.agenda import Agenda, Task
from ingestor.autotune.station import Job, Station, StationLost
from ingestor.autotune.table import Table
from ingestor.trial import Outcome
from umd.files.errors import UkdError

_MOST_LOSSES = 3
_TICK_SECONDS = 0.5
# In this last part of the budget no problem is begun, so that those under way can be finished.
_CLOSING_SHARE, _MOST_CLOSING_SECONDS = 0.05, 3

# An outcome, or the end of the job with its error if it had one.
Event = tuple[Station, Task, tuple[int, Outcome] | BaseException | None]


class Run:
    """All state belongs to the thread that calls `execute`. Each job has a thread, which only waits and reports."""

    def __init__(self, stations: Sequence[Station], agendas: Sequence[Agenda], table: Table) -> None:
        self._stations, self._table = stations, table
        self._queues = {agenda.rig.product: deque(agenda.tasks) for agenda in agendas}
        self._events: SimpleQueue[Event] = SimpleQueue()
        self._busy = Counter[Station]()
        self._begun: set[Task] = set()
        tasks = [task for agenda in agendas for task in agenda.tasks]
        self.problems_left = len(tasks)
        self.kernels_left = sum(len(task.waiting) for task in tasks)
        self.problems_measured = self.kernels_measured = self.kernels_failed = 0
        # Why a problem could not be tried, by its name.
        self.skipped: dict[str, str] = {}

    def execute(self, deadline: float, on_progress: Callable[["Run"], None]) -> None:
        """Returns when all is measured, or by the deadline, which is on the clock of `time.monotonic`."""
        closing = deadline - min(_CLOSING_SHARE * (deadline - time.monotonic()), _MOST_CLOSING_SECONDS)
        while (now := time.monotonic()) < (deadline if self._begun else closing):
            # One at a time, so that results are recorded while a large cluster is filled.
            has_dispatched = now < closing and self._dispatch()
            if not (has_dispatched or self._busy.total()):
                break
            with suppress(Empty):
                station, task, event = self._events.get(
                    timeout=0 if has_dispatched else min(deadline - now, _TICK_SECONDS)
                )
                if not isinstance(event, tuple):
                    self._end(station, task, event)
                elif task in self._begun or time.monotonic() < closing:
                    self._begun.add(task)
                    self._record(task, *event)
            on_progress(self)

    def _dispatch(self) -> bool:
        free = [each for each in self._stations if self._busy[each] < each.slots and self._queues[each.rig.product]]
        if not free:
            return False
        station = min(free, key=lambda each: self._busy[each] / max(each.slots, 1))
        task = self._queues[station.rig.product].popleft()
        job, refusals = task.job()
        for key, outcome in refusals.items():
            self._record(task, key, outcome)
        self._busy[station] += 1
        threading.Thread(target=self._attend, args=(station, task, job), daemon=True).start()
        return True

    def _attend(self, station: Station, task: Task, job: Job) -> None:
        try:
            for result in station.measure(job) if job.recipes else ():
                self._events.put((station, task, result))
        except BaseException as error:
            self._events.put((station, task, error))
        else:
            self._events.put((station, task, None))

    def _record(self, task: Task, key: int, outcome: Outcome) -> None:
        self._table.store(task.graph, task.problem)
        self._table.add(task.row(key, outcome))
        self.kernels_failed += not outcome
        if key in task.waiting:
            task.waiting.remove(key)
            self.kernels_measured += 1
            self.kernels_left -= 1

    def _end(self, station: Station, task: Task, error: BaseException | None) -> None:
        self._busy[station] -= 1
        self._begun.discard(task)
        task.losses += isinstance(error, StationLost)
        if isinstance(error, StationLost) and task.losses < _MOST_LOSSES:
            self._queues[station.rig.product].appendleft(task)
        elif isinstance(error, UkdError | OSError | MemoryError):
            self.skipped[task.name] = str(error) or "out of memory"
            self.problems_left -= 1
            self.kernels_left -= len(task.waiting)
        elif error:
            raise error
        elif not task.waiting:
            self.problems_left -= 1
            self.problems_measured += 1
