"""From a graph on which a kernel failed to a small one that shows the same."""

import time
from collections.abc import Iterable
from concurrent.futures import Future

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


class FailureShrinker:
    """Shrinks a failure on one kind of `data`. It takes a limited time, and only a little of that after `deadline`."""

    def __init__(
        self, rule: PackRule, pool: WorkerPool, options: Options, deadline: float, data: Data = "ordinary"
    ) -> None:
        self._rule, self._pool, self._options, self._data = rule, pool, options, data
        self._deadline = min(time.monotonic() + _SHRINK_SECONDS, deadline + _OVERTIME_SECONDS)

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

    def of_failure(self, case: Case, kernel: Kernel, outcome: Outcome) -> Counterexample | None:
        """The failure for a bad outcome, or None if what looked like a hang was only the cpu back end being slow."""
        outcomes, is_hung = {case.graph: outcome}, outcome.status == "hang"

        def fails(smaller: Case) -> bool:
            # Other choices may give the same graph, and a failure that was seen once stands.
            if smaller.graph not in outcomes:
                outcomes[smaller.graph] = _result(self._submit(smaller.graph, kernel, is_hung))
            found = outcomes[smaller.graph]
            return not found and _kind(found) == _kind(outcome)

        graph = shrink(self._rule.space, case, fails).graph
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
        return self._options.problem(graph, self._data)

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


def _kind(outcome: Outcome) -> str:
    """One fault may give a wrong value on one graph and a stray write on the next, but hardly a compile error."""
    return outcome.status if outcome.status in ("refused", "hang") else "misbehaved"
