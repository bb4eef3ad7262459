"""One pack's verification: find graphs, run the most telling, and shrink what fails."""

import math
import threading
import time
from collections import deque
from concurrent.futures import Future
from itertools import count, islice
from random import Random
from typing import NamedTuple

from ingestor.backends import DeviceError
from ingestor.loading.kernel import Kernel
from ingestor.recipe import CodeObject, Source
from ingestor.reference import Malformed
from ingestor.trial import Outcome, Problem
from ingestor.verify.aiming import Aimer
from ingestor.verify.lab import Lab
from ingestor.verify.novelty import Shortlist, Trial
from ingestor.verify.report import Failure, PackReport
from ingestor.verify.rule import PackRule
from ingestor.verify.sizes import is_slow, rooms
from umd.errors import UkdError
from umd.graph import Graph
from umd.testing.shrinking import shrink
from umd.testing.space import Case

# At an effort of 1. A round aims at some graphs, runs those that need no compiling, and compiles for the best other.
_ROUNDS, _AIMS_IN_A_ROUND = 60, 20
_KERNELS_AT_FULL_EFFORT = 200
_KERNELS_FOR_A_GRAPH = 8
_MOST_FAILURES = 3
_SHRINK_SECONDS, _OVERTIME_SECONDS = 30, 10

# Only one thread searches at a time, so that those which serve the workers seldom wait for the interpreter.
searching = threading.Lock()


class Options(NamedTuple):
    """With a `budget` in seconds, the search goes on until then, unless an `effort` is given and runs out first."""

    seed: int = 0
    effort: float | None = None
    budget: float | None = None
    strict: bool = False
    special_values: bool = False
    far: bool | None = None
    shrink: bool = True


class Hunt:
    def __init__(self, rule: PackRule, lab: Lab, options: Options, report: PackReport, deadline: float) -> None:
        self._rule, self._lab, self._options, self._report, self._deadline = rule, lab, options, report, deadline
        self._aimer = Aimer(rule, *rooms(lab.device.target, options.far), options.seed)
        self._shortlist = Shortlist()
        self._accepted: set[bytes] = set()
        self._started = dict.fromkeys(rule.kernels, 0)
        self._failed: set[Kernel] = set()
        self._compiled: set[Source | CodeObject] = set()
        self._pending: deque[tuple[Trial, Future[Outcome]]] = deque()
        # The lab serves in order, so this is also the pack's share of it.
        self._window = lab.jobs + min(len(rule.kernels), 3 * lab.jobs)
        report.runs = {kernel.name: 0 for kernel in rule.kernels}

    def run(self) -> None:
        options = self._options
        effort = options.effort or (math.inf if options.budget else 1)
        self._reach_each_kernel(effort)
        if self._aimer.explorer.pool:
            self._try_edges(effort)
        elif not self._is_over:
            self._report.why_idle = self._why_nothing_is_accepted()
        if time.monotonic() > self._deadline:
            for _, future in self._pending:
                future.cancel()
        self._collect(0)

    @property
    def _is_over(self) -> bool:
        has_failed = len(self._report.failures) >= _MOST_FAILURES or len(self._failed) == len(self._started)
        return has_failed or time.monotonic() > self._deadline

    def _reach_each_kernel(self, effort: float) -> None:
        kernels, misses = self._rule.kernels, 0
        order = Random(self._options.seed).sample(range(len(kernels)), len(kernels))
        for index in order[: math.ceil(min(effort * _KERNELS_AT_FULL_EFFORT, len(kernels)))]:
            if self._is_over or (misses > 8 and not self._aimer.explorer.pool):
                break
            with searching:
                case = self._aimer.for_kernel(index)
            misses += case is None
            self._count(case)
            if case:
                self._start(Trial.of(self._rule, case, kernels[index]))

    def _try_edges(self, effort: float) -> None:
        edges = self._aimer.edges()
        # Against the clock, one core's search has to keep all the others compiling.
        picks = max(self._lab.jobs // 2, 1) if self._options.budget else 1
        for round in count():
            if round >= effort * _ROUNDS or self._is_over:
                break
            with searching:
                ready = [trial for case in islice(edges, _AIMS_IN_A_ROUND) for trial in self._sort(case)]
            for trial in ready:
                self._start(trial)
            for _ in range(picks):
                while (best := self._shortlist.take()) and not self._start(best):
                    pass

    def _count(self, case: Case | None) -> bool:
        """Whether the graph is a new one."""
        known = len(self._accepted)
        self._accepted.update([case.graph.key] if case else [])
        self._report.generated, self._report.accepted = self._aimer.explorer.tried, len(self._accepted)
        return len(self._accepted) > known

    def _sort(self, case: Case | None) -> list[Trial]:
        """Gives the trials that cost next to nothing, and puts others on the shortlist."""
        if not self._count(case) or case is None:
            return []
        if case.is_empty or case.defects:
            # What is wrong with these shows without a kernel, and is found before anything is compiled.
            try:
                self._prepare(case.graph)
            except UkdError:
                return [Trial(case, self._rule.kernel_of(case), frozenset())]
            if case.is_empty:
                return []
        own, rule = self._rule.kernel_of(case), self._rule
        others = sorted(set(rule.applicable(case.graph)) - {own}, key=lambda each: (self._started[each], each.id))
        is_ready = not self._aimer.is_large(case) and self._is_compiled(case.graph, own)
        ready, waiting = ([own], []) if is_ready else ([], [own])
        for kernel in others[: _KERNELS_FOR_A_GRAPH - 1 if is_ready else 1]:
            (ready if is_ready and self._is_compiled(case.graph, kernel) else waiting).append(kernel)
        for kernel in waiting[:2]:
            self._shortlist.add(Trial.of(rule, case, kernel))
        return [Trial.of(rule, case, kernel) for kernel in ready]

    def _is_compiled(self, graph: Graph, kernel: Kernel) -> bool:
        return all(launch.code in self._compiled for launch in self._rule.recipe(graph, kernel).launches)

    def _start(self, trial: Trial) -> bool:
        """False if there turns out to be nothing to run."""
        case, kernel, _ = trial
        if self._is_over or kernel in self._failed:
            return False
        try:
            recipe = self._rule.recipe(case.graph, kernel)
            if self._started[kernel] and is_slow(recipe, self._lab.device.target):
                return False
            problem = self._prepare(case.graph)
        except Malformed as error:
            self._found_malformed(case, kernel, str(error))
            return False
        except UkdError as error:
            self._report.unchecked[str(error)] += 1
            return False
        self._started[kernel] += 1
        self._shortlist.record(trial)
        self._compiled.update(launch.code for launch in recipe.launches)
        self._pending.append((trial, self._lab.submit(problem, recipe)))
        self._collect(self._window)
        return True

    def _prepare(self, graph: Graph) -> Problem:
        return Problem.prepare(graph, seed=self._options.seed, special_values=self._options.special_values)

    def _collect(self, leaving: int) -> None:
        report = self._report
        while len(self._pending) > leaving:
            (case, kernel, _), future = self._pending.popleft()
            if future.cancelled() or ((self._is_over or kernel in self._failed) and future.cancel()):
                continue
            try:
                outcome = future.result()
            except DeviceError as error:
                report.unchecked[str(error)] += 1
                continue
            report.runs[kernel.name] += 1
            report.verified += outcome.status == "verified"
            if outcome.status == "unverified":
                report.unchecked[outcome.message] += 1
            elif not outcome and kernel not in self._failed and len(report.failures) < _MOST_FAILURES:
                self._found_failure(case, kernel, outcome)

    def _found_malformed(self, case: Case, kernel: Kernel, cause: str) -> None:
        report, causes = self._report, {case.graph: cause}
        if report.malformed:
            return

        def is_malformed(smaller: Case) -> bool:
            try:
                if kernel in self._rule.applicable(smaller.graph):
                    self._prepare(smaller.graph)
            except Malformed as error:
                causes[smaller.graph] = str(error)
            except UkdError:
                pass
            return smaller.graph in causes

        graph = shrink(self._rule.space, case, is_malformed).graph
        failure = Failure(kernel.name, graph, "malformed", f"accepts a graph that has no right result: {causes[graph]}")
        if self._options.strict:
            report.failures.append(failure)
            self._failed.update(self._rule.kernels)
        else:
            report.malformed = failure

    def _found_failure(self, case: Case, kernel: Kernel, outcome: Outcome) -> None:
        graph, is_hung = case.graph, outcome.status == "hang"
        outcomes = {graph: outcome}
        deadline = min(time.monotonic() + _SHRINK_SECONDS, self._deadline + _OVERTIME_SECONDS)

        def fails(smaller: Case) -> bool:
            if time.monotonic() > deadline or kernel not in self._rule.applicable(smaller.graph):
                return False
            found = outcomes[smaller.graph] = _result(self._retry(smaller.graph, kernel, is_hung))
            return not found and _kind(found) == _kind(outcome)

        if self._options.shrink:
            graph = shrink(self._rule.space, case, fails).graph
        if is_hung and graph is not case.graph:
            outcomes[graph] = _result(self._retry(graph, kernel))
            if outcomes[graph]:
                self._report.unchecked[f"{kernel.name} is too slow for a large graph on this device"] += 1
                return
        failure = Failure(kernel.name, graph, outcomes[graph].status, outcomes[graph].message)
        self._report.failures.append(failure)
        self._failed.add(kernel)
        if self._options.shrink and time.monotonic() < deadline:
            others = [other for other in self._rule.applicable(graph) if other not in self._failed]
            for other, future in [(each, self._retry(graph, each, is_hung)) for each in others[:_KERNELS_FOR_A_GRAPH]]:
                self._report.runs[other.name] += 1
                if not _result(future):
                    failure.also.append(other.name)
                    self._failed.add(other)

    def _retry(self, graph: Graph, kernel: Kernel, hasty: bool = False) -> Future[Outcome] | None:
        try:
            return self._lab.submit(self._prepare(graph), self._rule.recipe(graph, kernel), hasty=hasty)
        except UkdError:
            return None

    def _why_nothing_is_accepted(self) -> str:
        nearest = self._aimer.explorer.nearest
        reason = nearest and self._rule.why_declined(nearest[0])
        if nearest and not reason:
            return "it accepted only graphs that are empty, malformed or too large to try"
        return f"no graph was found that it accepts; the nearest was declined at {reason}"


def _result(future: Future[Outcome] | None) -> Outcome:
    try:
        return future.result() if future else Outcome("unverified")
    except DeviceError:
        return Outcome("unverified")


def _kind(outcome: Outcome) -> str:
    """One fault may give a wrong value on one graph and a stray write on the next, but hardly a compile error."""
    return outcome.status if outcome.status in ("refused", "hang") else "misbehaved"
