"""One pack's verification: find graphs, run the most telling, and shrink what fails."""

import math
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from itertools import count, islice, takewhile
from random import Random
from typing import TypeVar

from ingestor.backends import DeviceError
from ingestor.loading.kernel import Kernel
from ingestor.recipe import CodeObject, Source
from ingestor.reference import Malformed
from ingestor.trial import Outcome
from ingestor.verify.aiming import Aimer
from ingestor.verify.lab import HASTY_SECONDS, Lab
from ingestor.verify.novelty import Shortlist, Trial
from ingestor.verify.options import Options
from ingestor.verify.report import PackReport
from ingestor.verify.rule import PackRule
from ingestor.verify.sizes import rooms
from ingestor.verify.witness import Witness
from umd.files.errors import UkdError
from umd.graph import Graph
from umd.testing.space import Case

# At an effort of 1. A round aims at some graphs, runs those that need no compiling, and compiles for the best other.
_ROUNDS, _AIMS_IN_A_ROUND = 60, 24
_KERNELS_AT_FULL_EFFORT = 200
_KERNELS_FOR_A_GRAPH = 8
_TOO_SLOW = "a large graph took too long on this device"

Found = TypeVar("Found")


class Hunt:
    def __init__(self, rule: PackRule, lab: Lab, options: Options, report: PackReport, deadline: float) -> None:
        self._rule, self._lab, self._options, self._report, self._deadline = rule, lab, options, report, deadline
        self._aimer = Aimer(rule, *rooms(lab.device.target, options.far, lab.workers), options.seed)
        self._shortlist = Shortlist()
        self._accepted: set[bytes] = set()
        self._started = dict.fromkeys(rule.kernels, 0)
        self._failed: set[Kernel] = set()
        self._compiled: set[Source | CodeObject] = set()
        self._pending: deque[tuple[Trial, bool, Future[Outcome]]] = deque()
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
            for *_, future in self._pending:
                future.cancel()
        self._collect(0)

    @property
    def _has_failed(self) -> bool:
        return len(self._report.failures) >= self._options.most_failures or len(self._failed) == len(self._started)

    @property
    def _is_over(self) -> bool:
        return self._has_failed or time.monotonic() > self._deadline

    def _reach_each_kernel(self, effort: float) -> None:
        kernels, aimer = self._rule.kernels, self._aimer
        order = Random(self._options.seed).sample(range(len(kernels)), len(kernels))
        del order[math.ceil(min(effort * _KERNELS_AT_FULL_EFFORT, len(kernels))) :]
        for first in range(0, len(order), _AIMS_IN_A_ROUND):
            if self._is_over or (first and not aimer.explorer.pool):
                break
            for case in self._search(map(aimer.for_kernel, order[first:])):
                self._count(case)
                self._start(Trial.of(self._rule, case, self._rule.kernel_of(case)))

    def _try_edges(self, effort: float) -> None:
        ready = (self._sort(case) if case else None for case in self._aimer.edges())
        # Against the clock, one core's search has to keep all the others compiling.
        picks = max(self._lab.jobs // 2, 1) if self._options.budget else 1
        for round in count():
            if round >= effort * _ROUNDS or self._is_over:
                break
            for trials in self._search(ready):
                for trial in trials:
                    self._start(trial)
            for _ in range(picks):
                while (best := self._shortlist.take()) and not self._start(best):
                    pass

    def _search(self, aims: Iterator[Found | None]) -> list[Found]:
        """What one round of aims finds."""
        in_time = takewhile(lambda _: time.monotonic() < self._deadline, islice(aims, _AIMS_IN_A_ROUND))
        found = self._lab.in_turn(lambda: list(filter(None, in_time)))
        self._report.generated = self._aimer.explorer.tried
        return found

    def _count(self, case: Case) -> bool:
        """Whether the graph is a new one."""
        known = len(self._accepted)
        self._accepted.add(case.graph.key)
        self._report.accepted = len(self._accepted)
        return len(self._accepted) > known

    def _sort(self, case: Case) -> list[Trial]:
        """Gives the trials that cost next to nothing, and puts others on the shortlist."""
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
        if self._aimer.is_large(case):
            for kernel in [own, *others][:_KERNELS_FOR_A_GRAPH]:
                self._shortlist.add(Trial.of(rule, case, kernel))
            return []
        is_ready = self._is_compiled(case.graph, own)
        ready, waiting = ([own], []) if is_ready else ([], [own])
        for kernel in others[: _KERNELS_FOR_A_GRAPH - 1 if is_ready else 1]:
            (ready if is_ready and self._is_compiled(case.graph, kernel) else waiting).append(kernel)
        for kernel in waiting[:2]:
            self._shortlist.add(Trial.of(rule, case, kernel))
        return [Trial.of(rule, case, kernel) for kernel in ready]

    def _others(self, graph: Graph, own: Kernel) -> list[Kernel]:
        """First those that the graph takes to an edge which no run has reached, and then the least tried."""
        rule, binding = self._rule, self._rule.binding(graph)
        others = sorted((each for each in rule.applicable(graph) if each is not own), key=self._started.__getitem__)
        return sorted(
            others[: 4 * _KERNELS_FOR_A_GRAPH],
            key=lambda each: -self._shortlist.unseen(rule.conditions_met(binding, each.metadata)),
        )

    def _is_compiled(self, graph: Graph, kernel: Kernel) -> bool:
        return all(launch.code in self._compiled for launch in self._rule.recipe(graph, kernel).launches)

    def _start(self, trial: Trial) -> bool:
        """False if there turns out to be nothing to run."""
        case, kernel = trial.case, trial.kernel
        if self._is_over or kernel in self._failed:
            return False
        try:
            recipe = self._rule.recipe(case.graph, kernel)
            problem = self._options.problem(case.graph)
        except Malformed as error:
            self._found_malformed(case, kernel, str(error))
            return False
        except UkdError as error:
            self._report.unchecked[str(error)] += 1
            return False
        if problem.uncovered and case.defects and not self._options.strict:
            # It may well be malformed, and no reference can say.
            return False
        # On cpu, a tile that is nearly all padding can make a large graph take minutes.
        is_optional = self._lab.device.name == "cpu" and not self._options.far and self._aimer.is_outsize(case)
        future = self._lab.submit(problem, recipe, HASTY_SECONDS if is_optional else None)
        self._started[kernel] += 1
        self._shortlist.record(trial)
        self._compiled.update(launch.code for launch in recipe.launches)
        self._pending.append((trial, is_optional, future))
        self._collect(self._window)
        return True

    def _collect(self, leaving: int) -> None:
        report = self._report
        while len(self._pending) > leaving:
            (case, kernel, *_), is_optional, future = self._pending.popleft()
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
            elif outcome.status == "hang" and is_optional:
                report.unchecked[_TOO_SLOW] += 1
            elif not outcome and kernel not in self._failed and not self._has_failed:
                self._found_failure(case, kernel, outcome)

    def _found_malformed(self, case: Case, kernel: Kernel, cause: str) -> None:
        if self._options.strict:
            self._report.failures.append(self._witness().of_malformed(case, kernel, cause))
            self._failed.update(self._rule.kernels)
        elif not self._report.malformed:
            self._report.malformed = self._witness().of_malformed(case, kernel, cause)

    def _found_failure(self, case: Case, kernel: Kernel, outcome: Outcome) -> None:
        witness = self._witness()
        failure = witness.of_failure(case, kernel, outcome)
        if failure is None:
            self._report.unchecked[_TOO_SLOW] += 1
            return
        self._report.failures.append(failure)
        self._failed.add(kernel)
        others = [other for other in self._rule.applicable(failure.graph) if other not in self._failed]
        for other, found in witness.outcomes(failure, others[: 2 * _KERNELS_FOR_A_GRAPH]).items():
            self._report.runs[other.name] += 1
            if not found:
                failure.also.append(other.name)
                self._failed.add(other)

    def _witness(self) -> Witness:
        return Witness(self._rule, self._lab, self._options, self._deadline)

    def _why_nothing_is_accepted(self) -> str:
        nearest = self._aimer.explorer.nearest
        reason = nearest and self._rule.why_declined(nearest[0])
        if nearest and not reason:
            return "it accepted only graphs that are empty, malformed or too large to try"
        return f"no graph was found that it accepts; the nearest was declined at {reason}"
