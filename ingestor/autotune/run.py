"""Handing out the pending problems to the stations, and recording what comes back."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue

from ingestor.autotune.pending import PendingMeasurements, PendingProblem
from ingestor.autotune.station import Job, Station, StationLost
from ingestor.autotune.table import TimingTable
from ingestor.trial import Outcome
from umd.files.errors import UkdError

_MOST_LOSSES = 3
_TICK_SECONDS = 0.5
# In this last part of the budget no problem is begun, so that those under way can be finished.
_CLOSING_SHARE, _MOST_CLOSING_SECONDS = 0.05, 3

# An outcome, or the end of the job with its error if it had one.
Event = tuple[Station, PendingProblem, tuple[int, Outcome] | BaseException | None]


class Run:
    """The measuring part of one command.

    All state belongs to the thread that calls `execute`. Each job has a thread, which only waits and reports.
    """

    def __init__(self, stations: Sequence[Station], pending: Sequence[PendingMeasurements], table: TimingTable) -> None:
        self._stations, self._table = stations, table
        self._pending = {each.device_kind.product: each for each in pending}
        self._lost: dict[str, deque[PendingProblem]] = {product: deque() for product in self._pending}
        self._events: SimpleQueue[Event] = SimpleQueue()
        self._busy = Counter[Station]()
        # The problems that are prepared and not finished, and those of them that have an outcome.
        self._open: set[PendingProblem] = set()
        self._begun: set[PendingProblem] = set()
        self._problems_prepared = self._kernels_prepared = 0
        self.problems_measured = self.kernels_measured = self.kernels_failed = 0
        # Why a problem could not be tried, by its name.
        self.skipped: dict[str, str] = {}

    @property
    def problems_left(self) -> int:
        return self._unprepared() + sum(bool(problem.waiting) for problem in self._open)

    @property
    def kernels_left(self) -> int:
        """An estimate, which takes the problems that are not prepared to be like the others."""
        expected = self._unprepared() * self._kernels_prepared // max(self._problems_prepared, 1)
        return expected + sum(len(problem.waiting) for problem in self._open)

    def execute(self, deadline: float, on_progress: Callable[["Run"], None]) -> None:
        """Returns when all is measured, or by the deadline, which is on the clock of `time.monotonic`."""
        closing = deadline - min(_CLOSING_SHARE * (deadline - time.monotonic()), _MOST_CLOSING_SECONDS)
        while (now := time.monotonic()) < (deadline if self._begun else closing):
            # One at a time, so that results are recorded while a large cluster is filled.
            has_advanced = now < closing and self._advance()
            if not (has_advanced or self._busy.total()):
                break
            with suppress(Empty):
                station, problem, event = self._events.get(
                    timeout=0 if has_advanced else min(deadline - now, _TICK_SECONDS)
                )
                if not isinstance(event, tuple):
                    self._end(station, problem, event)
                elif problem in self._begun or time.monotonic() < closing:
                    self._begun.add(problem)
                    self._record(problem, *event)
            on_progress(self)

    def _unprepared(self) -> int:
        return sum(pending.unprepared for pending in self._pending.values())

    def _advance(self) -> bool:
        """Prepares one problem for the least busy station, and starts it. False if no station can take one."""
        free = [
            each
            for each in self._stations
            if self._busy[each] < each.slots and self._has_work(each.device_kind.product)
        ]
        if not free:
            return False
        station = min(free, key=lambda each: self._busy[each] / max(each.slots, 1))
        if problem := self._next_problem(station.device_kind.product):
            job, refusals = problem.job()
            for key, outcome in refusals.items():
                self._record(problem, key, outcome)
            self._busy[station] += 1
            threading.Thread(target=self._attend, args=(station, problem, job), daemon=True).start()
        return True

    def _has_work(self, product: str) -> bool:
        return bool(self._lost[product] or self._pending[product])

    def _next_problem(self, product: str) -> PendingProblem | None:
        if self._lost[product]:
            return self._lost[product].popleft()
        self._problems_prepared += 1
        if problem := self._pending[product].prepare_next():
            self._kernels_prepared += len(problem.waiting)
            self._open.add(problem)
        return problem

    def _attend(self, station: Station, problem: PendingProblem, job: Job) -> None:
        try:
            for result in station.measure(job) if job.recipes else ():
                self._events.put((station, problem, result))
        except BaseException as error:
            self._events.put((station, problem, error))
        else:
            self._events.put((station, problem, None))

    def _record(self, problem: PendingProblem, key: int, outcome: Outcome) -> None:
        self._table.store(problem.graph, problem.problem)
        self._table.add(problem.row(key, outcome))
        self.kernels_failed += not outcome
        # A kernel that is timed again has a second outcome.
        self.kernels_measured += key in problem.waiting or key in problem.unverified
        problem.waiting.discard(key)
        problem.unverified.discard(key)
        if not (problem.waiting or problem.is_measured):
            problem.is_measured = True
            self.problems_measured += 1

    def _end(self, station: Station, problem: PendingProblem, error: BaseException | None) -> None:
        self._busy[station] -= 1
        self._begun.discard(problem)
        problem.losses += isinstance(error, StationLost)
        if isinstance(error, StationLost) and problem.losses < _MOST_LOSSES:
            self._lost[station.device_kind.product].append(problem)
        elif isinstance(error, UkdError | OSError | MemoryError):
            self.skipped[problem.name] = str(error) or "out of memory"
            self._open.remove(problem)
        elif error:
            raise error
        elif not problem.waiting:
            self._open.remove(problem)
