"""Handing out the pending problems to the pools, and recording what comes back."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Protocol

from ingestor.autotune.pending import PendingMeasurements, PendingProblem
from ingestor.autotune.table import TimingTable
from ingestor.trial import Outcome
from ingestor.trial.fingerprints import DeviceKind
from ingestor.trial.pool import Job
from umd.files.errors import UkdError

_MOST_LOSSES = 3
_TICK_SECONDS = 0.5
# In this last part of the budget no problem is begun, so that those under way can be finished.
_CLOSING_SHARE, _MOST_CLOSING_SECONDS = 0.05, 3


class Pool(Protocol):
    """A `WorkerPool`, here or on a cluster. `measure` raises `CancelledError` for a job that may be tried again."""

    slots: int

    @property
    def device_kind(self) -> DeviceKind: ...

    def measure(self, job: Job) -> Iterator[tuple[int, Outcome]]: ...


# An outcome, or the end of the job with its error if it had one.
Event = tuple[Pool, PendingProblem, tuple[int, Outcome] | BaseException | None]


class Scheduler:
    """The scheduler of one command's jobs. Pools of one kind of device share what is `pending`.

    All state belongs to the thread that calls `execute`. Each job has a thread, which only waits and reports.
    """

    def __init__(self, pending: Mapping[Pool, PendingMeasurements], table: TimingTable) -> None:
        self._pending, self._table = pending, table
        self._events: SimpleQueue[Event] = SimpleQueue()
        self._busy = Counter[Pool]()
        # The problems that are prepared and not finished, and those of them that have an outcome.
        self._open: set[PendingProblem] = set()
        self._begun: set[PendingProblem] = set()
        self._problems_prepared = self._kernels_prepared = 0
        self.problems_measured = self.kernels_measured = self.kernels_failed = self.kernels_untimed = 0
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

    def execute(self, deadline: float, on_progress: Callable[["Scheduler"], None]) -> None:
        """Measures until all is done or the deadline comes, which is on the clock of `time.monotonic`."""
        closing = deadline - min(_CLOSING_SHARE * (deadline - time.monotonic()), _MOST_CLOSING_SECONDS)
        while (now := time.monotonic()) < (last_moment := deadline if self._begun else closing):
            # One at a time, so that results are recorded while a large cluster is filled.
            has_advanced = now < closing and self._advance()
            if not (has_advanced or self._busy.total()):
                break
            if not has_advanced and self._events.empty():
                has_advanced = any(pending.check_ahead() for pending in self._pending.values())
            with suppress(Empty):
                seconds = min(last_moment - now, _TICK_SECONDS)
                pool, problem, event = self._events.get(timeout=0 if has_advanced else seconds)
                if not isinstance(event, tuple):
                    self._end(pool, problem, event)
                elif problem in self._begun or time.monotonic() < closing or not event[1]:
                    self._begun.add(problem)
                    self._record(problem, *event)
            on_progress(self)

    def _unprepared(self) -> int:
        return sum(pending.unprepared for pending in set(self._pending.values()))

    def _advance(self) -> bool:
        """Prepares one problem for the least busy pool, and starts it. False if no pool can take one."""
        free = [pool for pool, pending in self._pending.items() if pending and self._busy[pool] < pool.slots]
        if not free:
            return False
        pool = min(free, key=lambda each: self._busy[each] / max(each.slots, 1))
        if problem := self._next_problem(self._pending[pool]):
            job, refusals = problem.job()
            for key, outcome in refusals.items():
                self._record(problem, key, outcome)
            self._busy[pool] += 1
            threading.Thread(target=self._attend, args=(pool, problem, job), daemon=True).start()
        return True

    def _next_problem(self, pending: PendingMeasurements) -> PendingProblem | None:
        if pending.lost:
            return pending.lost.popleft()
        self._problems_prepared += 1
        if problem := pending.prepare_next():
            problem.screen()
            self._kernels_prepared += len(problem.waiting)
            self._open.add(problem)
        return problem

    def _attend(self, pool: Pool, problem: PendingProblem, job: Job) -> None:
        try:
            for result in pool.measure(job) if job.recipes else ():
                self._events.put((pool, problem, result))
        except BaseException as error:
            self._events.put((pool, problem, error))
        else:
            self._events.put((pool, problem, None))

    def _record(self, problem: PendingProblem, key: int, outcome: Outcome) -> None:
        self._table.store(problem.graph, problem.problem)
        self._table.add(problem.row(key, outcome))
        self.kernels_failed += not outcome
        # A kernel that is timed again has a second outcome.
        self.kernels_measured += key in problem.waiting or key in problem.unverified
        problem.waiting.discard(key)
        problem.unverified.discard(key)
        self._finish_if_measured(problem)

    def _finish_if_measured(self, problem: PendingProblem) -> None:
        if not (problem.waiting or problem.is_measured):
            problem.is_measured = True
            self.problems_measured += 1
            # These come last, so that a problem which is cut short is screened anew, and its leaders are timed.
            for row in problem.untimed_rows():
                self._table.add(row)
            self.kernels_untimed += len(problem.left_out)

    def _end(self, pool: Pool, problem: PendingProblem, error: BaseException | None) -> None:
        self._busy[pool] -= 1
        self._begun.discard(problem)
        problem.losses += isinstance(error, CancelledError)
        if isinstance(error, CancelledError) and problem.losses < _MOST_LOSSES:
            self._pending[pool].lost.append(problem)
        elif isinstance(error, CancelledError | UkdError | OSError | MemoryError):
            self.skipped[problem.name] = str(error) or "out of memory"
            self._open.remove(problem)
        elif error:
            raise error
        elif not problem.waiting:
            if problem.left_out:
                self._table.store(problem.graph, problem.problem)
                self._finish_if_measured(problem)
            problem.teach()
            self._open.remove(problem)
