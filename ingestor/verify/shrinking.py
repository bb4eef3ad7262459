"""From a graph on which a kernel failed to a small one that shows the same."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from itertools import product, starmap

from ingestor.loading.kernel import Kernel
from ingestor.reference import Malformed
from ingestor.reference.evaluation import BrokenReference
from ingestor.reference.inputs import Data
from ingestor.trial import Outcome, TrialProblem
from ingestor.trial.pool import WorkerPool
from ingestor.verify.options import HASTY_SECONDS, Options
from ingestor.verify.report import Counterexample
from ingestor.verify.rule import PackRule
from umd.files.errors import UkdError
from umd.graph import Graph
from umd.testing.shrinking import shrink
from umd.testing.space import Case

_SHRINK_SECONDS, _OVERTIME_SECONDS = 30, 10
_MOST_DOUBTFUL_HANGS = 16


class FailureShrinker:
    """Shrinks a failure on one kind of `data`. It takes a limited time, and only a little of that after `deadline`."""

    def __init__(
        self, rule: PackRule, pool: WorkerPool, options: Options, deadline: float, data: Data = "ordinary"
    ) -> None:
        self._rule, self._pool, self._options, self._data = rule, pool, options, data
        self._last_moment = deadline + _OVERTIME_SECONDS
        self._renew_deadline()

    def _renew_deadline(self) -> None:
        self._deadline = min(time.monotonic() + _SHRINK_SECONDS, self._last_moment)

    def of_reference(self, case: Case, kernel: Kernel, error: Malformed | BrokenReference) -> Counterexample:
        """The failure for a graph on which the reference raised `error`."""
        errors: dict[Graph, UkdError] = {case.graph: error}

        def raises_too(smaller: Case) -> bool:
            try:
                if self._is_worth_trying(smaller.graph, kernel):
                    self._problem(smaller.graph)
            except UkdError as other:
                if type(other) is type(error):
                    errors[smaller.graph] = other
            return smaller.graph in errors

        graph = shrink(self._rule.space, case, raises_too).graph
        if isinstance(error, BrokenReference):
            return Counterexample(kernel.name, graph, "broken_reference", str(errors[graph]), self._data)
        problem = f"accepts a graph that has no right result: {errors[graph]}"
        return Counterexample(kernel.name, graph, "malformed", problem, self._data)

    def of_failure(
        self, case: Case, kernel: Kernel, outcome: Outcome, is_outsize: Callable[[Case], bool]
    ) -> Counterexample | None:
        """The failure for a bad outcome, or None if what looked like a hang may be only the cpu back end being slow."""
        outcomes, is_hung = {case.graph: outcome}, outcome.status == "hang"
        failing, passing = [case], list[Case]()

        def may_be_slow() -> bool:
            """Whether a hang is in doubt. It is not once a like graph of half the size has been quick."""
            is_large_hang = is_hung and self._pool.device.host == "cpu" and is_outsize(failing[-1])
            return is_large_hang and not any(starmap(_is_comparable, product(passing, failing)))

        def fails(smaller: Case) -> bool:
            if may_be_slow() and len(failing) < _MOST_DOUBTFUL_HANGS:
                # The verdict must not depend on how busy the machine is.
                self._renew_deadline()
            # Other choices may give the same graph, and a failure that was seen once stands.
            if smaller.graph not in outcomes:
                outcomes[smaller.graph] = _result(self._submit(smaller.graph, kernel, is_hung))
            found = outcomes[smaller.graph]
            if found.status == "verified":
                passing.append(smaller)
            elif not found and _kind(found) == _kind(outcome):
                failing.append(smaller)
                return True
            return False

        graph = shrink(self._rule.space, case, fails).graph
        if may_be_slow():
            return None
        outcome = outcomes[graph]
        if is_hung and graph != case.graph:
            outcome = _result(self._pool.check(self._problem(graph), self._rule.recipe(graph, kernel)))
        if outcome and self._pool.device.host != "cpu":
            graph, outcome = case.graph, outcomes[case.graph]
        return None if outcome else Counterexample(kernel.name, graph, outcome.status, outcome.message, self._data)

    def outcomes(self, failure: Counterexample, kernels: Iterable[Kernel]) -> dict[Kernel, Outcome]:
        """The outcomes of other kernels on the same graph."""
        futures = {kernel: self._submit(failure.graph, kernel, failure.status == "hang") for kernel in kernels}
        return {kernel: _result(future) for kernel, future in futures.items() if future}

    def _problem(self, graph: Graph) -> TrialProblem:
        return self._options.problem(graph, self._data, self._rule.pack.relaxations)

    def _is_worth_trying(self, graph: Graph, kernel: Kernel) -> bool:
        return self._options.shrink and time.monotonic() < self._deadline and kernel in self._rule.applicable(graph)

    def _submit(self, graph: Graph, kernel: Kernel, is_hasty: bool) -> Future[Outcome] | None:
        if not self._is_worth_trying(graph, kernel):
            return None
        try:
            recipe = self._rule.recipe(graph, kernel)
            return self._pool.check(self._problem(graph), recipe, HASTY_SECONDS if is_hasty else None)
        except UkdError:
            return None


def _result(future: Future[Outcome] | None) -> Outcome:
    try:
        return future.result() if future else Outcome("unverified")
    except UkdError:
        return Outcome("unverified")


def _is_comparable(quick: Case, hung: Case) -> bool:
    """Whether the graphs differ only in their sizes, and the quick one is at least half of the other."""
    first, second = (
        {name: value for name, value in each.values.items() if each.choices[name].topic != "size"}
        for each in (quick, hung)
    )
    is_half = 2 * quick.elements >= hung.elements and 2 * (quick.graph.flops or 0) >= (hung.graph.flops or 0)
    return is_half and first == second


def _kind(outcome: Outcome) -> str:
    """The kind of a failure. One fault may give a wrong value and then a stray write, but hardly a compile error."""
    return outcome.status if outcome.status in ("refused", "hang") else "misbehaved"
