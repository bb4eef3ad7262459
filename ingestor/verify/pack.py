"""One pack's verification: find graphs, run those that are least like the others, and shrink what fails."""

import math
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from functools import lru_cache, partial
from itertools import count, islice, takewhile
from random import Random
from typing import NamedTuple, TypeVar

from ingestor.backends import DeviceError
from ingestor.loading.kernel import Kernel
from ingestor.locks import fork_safe_lock
from ingestor.recipe import CodeObject, Recipe, Source
from ingestor.reference import Malformed
from ingestor.reference.evaluation import BrokenReference
from ingestor.reference.inputs import Data
from ingestor.trial import Outcome, TrialProblem
from ingestor.trial.pool import WorkerPool
from ingestor.trial.relaxations import held_to
from ingestor.verify.finding import GraphFinder
from ingestor.verify.novelty import Trial, TrialQueue
from ingestor.verify.options import HASTY_SECONDS, Options
from ingestor.verify.report import TOO_SLOW, PackReport
from ingestor.verify.rule import PackRule
from ingestor.verify.shrinking import FailureShrinker
from ingestor.verify.sizes import size_limits
from umd.files.errors import UkdError
from umd.graph import Graph
from umd.testing.space import Case

# At an effort of 1. A round aims at some graphs, runs those that need no compiling, and compiles for the best other.
_ROUNDS, _AIMS_IN_A_ROUND = 60, 24
_KERNELS_FOR_A_GRAPH = 8
_RECENT_PROBLEMS = 6
# How many more graphs a kernel gets when nothing that it computed could be compared.
_LAST_TRIES = 8
# The search for missed kernels is given up after this many in a row for which it finds nothing.
_MOST_MISSES = 24

# The reference for one of the largest graphs takes gigabytes, so packs take turns at them.
_largest_graphs = fork_safe_lock()

Found = TypeVar("Found")


class _RunningTrial(NamedTuple):
    """A trial that is under way on `data`. If it passes, it goes on to each kind of data in `later`."""

    trial: Trial
    recipe: Recipe
    data: Data
    later: tuple[Data, ...]
    # Whether the graph is larger than the kernel needs, so that a slow run is cut short.
    is_optional: bool
    future: Future[Outcome]


class PackVerifier:
    """Fills in one pack's report, and stops searching at `deadline`."""

    def __init__(self, rule: PackRule, pool: WorkerPool, options: Options, report: PackReport, deadline: float) -> None:
        self._rule, self._pool, self._options, self._report, self._deadline = rule, pool, options, report, deadline
        self._finder = GraphFinder(rule, size_limits(pool.device.target, options.far, pool.workers), options.seed)
        self._queue = TrialQueue()
        self._accepted: set[bytes] = set()
        self._started = dict.fromkeys(rule.kernels, 0)
        self._failed: set[Kernel] = set()
        # The kernels that get no more time than `HASTY_SECONDS` on a graph that is larger than they need.
        self._waited_for: set[Kernel] = set()
        self._compiled: set[Source | CodeObject] = set()
        self._pending: deque[_RunningTrial] = deque()
        # The kernels that share a graph are tried one after another.
        self._recent_problem = lru_cache(_RECENT_PROBLEMS)(options.problem)
        # The pool serves in order, so this is also the pack's share of it.
        self._window = pool.cores + min(len(rule.kernels), 3 * pool.cores)

    def run(self) -> None:
        options = self._options
        self._reach_each_kernel()
        if self._finder.explorer.pool:
            self._try_edges(options.effort or (math.inf if options.budget else 1))
        if time.monotonic() > self._deadline:
            for run in self._pending:
                run.future.cancel()
        self._collect(0)
        self._reach_missed_kernels()
        if not self._accepted and not self._is_over:
            self._report.why_idle = self._why_nothing_is_accepted()

    @property
    def _has_failed(self) -> bool:
        return len(self._report.failures) >= self._options.most_failures or len(self._failed) == len(self._started)

    @property
    def _is_over(self) -> bool:
        return self._has_failed or time.monotonic() > self._deadline

    def _unverified(self) -> list[int]:
        """The indices of the kernels that are meant for the device, and have neither passed nor failed."""
        return [index for index, kernel in enumerate(self._rule.kernels) if self._is_unverified(kernel)]

    def _is_unverified(self, kernel: Kernel) -> bool:
        return kernel.id in self._report.kernels and kernel.id not in self._report.passed and kernel not in self._failed

    def _reach_each_kernel(self) -> None:
        order, finder = self._unverified(), self._finder
        Random(self._options.seed).shuffle(order)
        for first in range(0, len(order), _AIMS_IN_A_ROUND):
            if self._is_over or (first and not finder.explorer.pool):
                break
            for case in self._search(map(finder.for_kernel, order[first : first + _AIMS_IN_A_ROUND])):
                self._count(case)
                self._start(Trial.of(self._rule, case, self._rule.kernel_of(case)))

    def _reach_missed_kernels(self) -> None:
        misses = 0
        for index in self._unverified():
            if self._is_over or misses == _MOST_MISSES:
                break
            misses = 0 if self._reach_missed_kernel(index) else misses + 1

    def _reach_missed_kernel(self, index: int) -> bool:
        """Runs the kernel on further graphs until it passes or fails. Gives whether it did."""
        kernel = self._rule.kernels[index]
        tried: set[bytes] = set()
        while self._is_unverified(kernel) and len(tried) < _LAST_TRIES and not self._is_over:
            case = self._pool.in_turn(partial(self._finder.for_missed_kernel, index, tried))
            self._report.generated = self._finder.explorer.tried
            if case is None:
                break
            tried.add(case.graph.key)
            self._count(case)
            with _largest_graphs:
                self._start(Trial.of(self._rule, case, kernel))
                self._collect(0)
            if self._finder.is_large(case):
                break
        return not self._is_unverified(kernel)

    def _try_edges(self, effort: float) -> None:
        ready = (self._sort(case) if case else None for case in self._finder.edges())
        tiled = (self._sort(case) if case else None for case in self._finder.tiled_axes())
        # Against the clock, one core's search has to keep all the others compiling.
        picks = max(self._pool.cores // 2, 1) if self._options.budget else 1
        for round in count():
            if round >= effort * _ROUNDS or self._is_over:
                break
            for trials in [*self._search(islice(tiled, 1)), *self._search(ready)]:
                for trial in trials:
                    self._start(trial)
            for _ in range(picks):
                while (best := self._queue.take()) and not self._start(best):
                    pass

    def _search(self, aims: Iterator[Found | None]) -> list[Found]:
        """What one round of aims finds."""
        in_time = takewhile(lambda _: time.monotonic() < self._deadline, islice(aims, _AIMS_IN_A_ROUND))
        found = self._pool.in_turn(lambda: list(filter(None, in_time)))
        self._report.generated = self._finder.explorer.tried
        return found

    def _count(self, case: Case) -> bool:
        """Counts the graph, and gives whether it is a new one."""
        known = len(self._accepted)
        self._accepted.add(case.graph.key)
        self._report.accepted = len(self._accepted)
        return len(self._accepted) > known

    def _sort(self, case: Case) -> list[Trial]:
        """Gives the trials that cost next to nothing, and queues the others."""
        if not self._count(case):
            return []
        if case.is_empty or case.defects:
            # What is wrong with these shows without a kernel, and is found before anything is compiled.
            try:
                self._options.problem(case.graph)
            except UkdError:
                return [Trial(case, self._rule.kernel_of(case))]
            if case.is_empty:
                return []
        own, rule = self._rule.kernel_of(case), self._rule
        others = self._others(case.graph, own)
        if self._finder.is_large(case):
            for kernel in [own, *others][:_KERNELS_FOR_A_GRAPH]:
                self._queue.add(Trial.of(rule, case, kernel))
            return []
        is_ready = self._is_compiled(case.graph, own)
        ready, waiting = ([own], []) if is_ready else ([], [own])
        for kernel in others[: _KERNELS_FOR_A_GRAPH - 1 if is_ready else 1]:
            (ready if is_ready and self._is_compiled(case.graph, kernel) else waiting).append(kernel)
        for kernel in waiting[:2]:
            self._queue.add(Trial.of(rule, case, kernel))
        return [Trial.of(rule, case, kernel) for kernel in ready]

    def _others(self, graph: Graph, own: Kernel) -> list[Kernel]:
        """The other kernels that apply: first those that the graph takes to a new edge, and then the least tried."""
        rule, binding = self._rule, self._rule.binding(graph)
        others = sorted((each for each in rule.applicable(graph) if each is not own), key=self._started.__getitem__)
        return sorted(
            others[: 4 * _KERNELS_FOR_A_GRAPH],
            key=lambda each: -self._queue.unseen(rule.conditions_met(binding, each.metadata)),
        )

    def _is_compiled(self, graph: Graph, kernel: Kernel) -> bool:
        try:
            return all(launch.code in self._compiled for launch in self._rule.recipe(graph, kernel).launches)
        except UkdError:  # Starting the trial reports it.
            return False

    def _start(self, trial: Trial) -> bool:
        """Starts the trial on ordinary data. Gives False if there turns out to be nothing to run."""
        case, kernel = trial.case, trial.kernel
        if self._is_over or kernel in self._failed or not (problem := self._problem(trial, "ordinary")):
            return False
        if problem.uncovered and any(tensor.ragged for tensor in case.graph.tensors.values()):
            # Only a reference knows which offsets keep a sound kernel in bounds.
            self._report.unchecked[problem.uncovered] += 1
            return False
        try:
            recipe = self._rule.recipe(case.graph, kernel)
        except UkdError as error:
            if all(code.path for code in kernel.code.values()):
                self._found_failure(case, kernel, Outcome("refused", str(error)), "ordinary")
            else:
                self._report.unchecked[str(error)] += 1
            return False
        if self._pool.device.is_imitation and any(isinstance(each.code, CodeObject) for each in recipe.launches):
            self._report.unchecked["an imitation runs source, and not a code object"] += 1
            return False
        # On cpu, a tile that is nearly all padding can make a large graph take minutes.
        is_optional = self._pool.device.host == "cpu" and not self._options.far and self._finder.is_outsize(case)
        self._submit(trial, recipe, problem, ("ordinary", *self._hard_data(trial, recipe)), is_optional)
        self._started[kernel] += 1
        self._queue.record(trial)
        self._compiled.update(launch.code for launch in recipe.launches)
        self._collect(self._window)
        return True

    def _hard_data(self, trial: Trial, recipe: Recipe) -> tuple[Data, ...]:
        """Every kind for a kernel's first trial and for a new binary, and otherwise one kind in turn."""
        kinds = held_to(trial.case.graph, self._report.relaxations)
        turn = self._started[trial.kernel]
        is_new = any(launch.code not in self._compiled for launch in recipe.launches)
        if not kinds or not turn or (is_new and not self._finder.is_outsize(trial.case)):
            return kinds
        return (kinds[turn % len(kinds)],)

    def _problem(self, trial: Trial, data: Data) -> TrialProblem | None:
        """The trial's problem. Where there is none, the report says why."""
        try:
            prepare = self._options.problem if self._finder.is_large(trial.case) else self._recent_problem
            return prepare(trial.case.graph, data, self._rule.pack.relaxations)
        except (Malformed, BrokenReference) as error:
            self._report.failures.append(self._shrinker(data).of_reference(trial.case, trial.kernel, error))
            # It is no one kernel's fault, and each of the others would show it again.
            self._failed.update(self._rule.kernels)
        except UkdError as error:
            self._report.unchecked[str(error)] += 1
        return None

    def _submit(
        self, trial: Trial, recipe: Recipe, problem: TrialProblem, data: tuple[Data, ...], is_optional: bool
    ) -> None:
        future = self._pool.check(problem, recipe, HASTY_SECONDS if is_optional else None)
        self._pending.append(_RunningTrial(trial, recipe, data[0], data[1:], is_optional, future))

    def _collect(self, leaving: int) -> None:
        """Takes in outcomes until only so many runs are under way."""
        report = self._report
        while len(self._pending) > leaving:
            run = self._pending.popleft()
            case, kernel = run.trial.case, run.trial.kernel
            if run.future.cancelled() or ((self._is_over or kernel in self._failed) and run.future.cancel()):
                continue
            try:
                outcome = run.future.result()
            except DeviceError as error:
                report.unchecked[str(error)] += 1
                continue
            except UkdError as error:
                outcome = Outcome("refused", str(error))
            report.runs[kernel.name] += 1
            if outcome.scratch_bytes > report.scratch_bytes.get(kernel.name, 0):
                report.scratch_bytes[kernel.name] = outcome.scratch_bytes
            if outcome.status == "verified":
                report.verified += 1
                self._go_on(run)
            elif outcome.status == "unverified":
                report.unchecked[outcome.message] += 1
            elif outcome.status == "hang" and run.is_optional:
                self._wait_for(run)
            elif kernel not in self._failed and not self._has_failed:
                self._found_failure(case, kernel, outcome, run.data)

    def _wait_for(self, run: _RunningTrial) -> None:
        """Repeats a slow run with the full time limit, to tell it from a hang. A kernel gets that once."""
        trial = run.trial
        if self._is_over or trial.kernel in self._waited_for:
            self._report.unchecked[TOO_SLOW] += 1
        elif trial.kernel not in self._failed and (problem := self._problem(trial, run.data)):
            self._waited_for.add(trial.kernel)
            later = () if trial.kernel.id in self._report.passed else run.later
            self._submit(trial, run.recipe, problem, (run.data, *later), is_optional=False)

    def _go_on(self, run: _RunningTrial) -> None:
        """Starts the next kind of data, for which the binary is now ready. After the last, the kernel has passed."""
        for index, data in enumerate(run.later):
            if self._is_over or run.trial.kernel in self._failed or not (problem := self._problem(run.trial, data)):
                return
            if not problem.uncovered:
                self._submit(run.trial, run.recipe, problem, run.later[index:], run.is_optional)
                return
            self._report.unchecked[f"on hard data, {problem.uncovered}"] += 1
        self._report.passed.add(run.trial.kernel.id)

    def _found_failure(self, case: Case, kernel: Kernel, outcome: Outcome, data: Data) -> None:
        shrinker = self._shrinker(data)
        failure = shrinker.of_failure(case, kernel, outcome, self._finder.is_outsize)
        if failure is None:
            self._report.unchecked[TOO_SLOW] += 1
            self._waited_for.update(self._rule.kernels)
            return
        self._report.failures.append(failure)
        self._failed.add(kernel)
        others = [other for other in self._rule.applicable(failure.graph) if other not in self._failed]
        for other, found in shrinker.outcomes(failure, others[: 2 * _KERNELS_FOR_A_GRAPH]).items():
            self._report.runs[other.name] += 1
            if not found:
                failure.also.append(other.name)
                self._failed.add(other)

    def _shrinker(self, data: Data) -> FailureShrinker:
        return FailureShrinker(self._rule, self._pool, self._options, self._deadline, data)

    def _why_nothing_is_accepted(self) -> str:
        nearest = self._finder.explorer.nearest
        reason = nearest and self._rule.why_declined(nearest[0])
        if nearest and not reason:
            return "it accepted only graphs that are empty, malformed or too large to try"
        return f"no graph was found that it accepts; the nearest was declined at {reason}"
