"""From a graph on which a kernel failed to a small one that shows the same."""

import time
from collections.abc import Iterable
from concurrent.futures import Future

from ingestor.backends import DeviceError
from ingestor.loading.kernel import Kernel
from ingestor.reference import Malformed
from ingestor.trial import Outcome
from ingestor.verify.lab import HASTY_SECONDS, Lab
from ingestor.verify.options import Options
from ingestor.verify.report import Failure
from ingestor.verify.rule import PackRule
from umd.files.errors import UkdError
from umd.graph import Graph
from umd.testing.shrinking import shrink
from umd.testing.space import Case

_SHRINK_SECONDS, _OVERTIME_SECONDS = 30, 10


class Witness:
    """It takes a limited time, and only a little of that after the hunt's `deadline`."""

    def __init__(self, rule: PackRule, lab: Lab, options: Options, deadline: float) -> None:
        self._rule, self._lab, self._options = rule, lab, options
        self._deadline = min(time.monotonic() + _SHRINK_SECONDS, deadline + _OVERTIME_SECONDS)

    def of_malformed(self, case: Case, kernel: Kernel, cause: str) -> Failure:
        causes = {case.graph: cause}

        def is_malformed(smaller: Case) -> bool:
            try:
                if self._is_worth_trying(smaller.graph, kernel):
                    self._options.problem(smaller.graph)
            except Malformed as error:
                causes[smaller.graph] = str(error)
            except UkdError:
                pass
            return smaller.graph in causes

        graph = shrink(self._rule.space, case, is_malformed).graph
        return Failure(kernel.name, graph, "malformed", f"accepts a graph that has no right result: {causes[graph]}")

    def of_failure(self, case: Case, kernel: Kernel, outcome: Outcome) -> Failure | None:
        """None if what looked like a hang was only the cpu back end being slow."""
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
            outcome = _result(self._lab.submit(self._options.problem(graph), self._rule.recipe(graph, kernel)))
        if outcome and self._lab.device.name != "cpu":
            graph, outcome = case.graph, outcomes[case.graph]
        return None if outcome else Failure(kernel.name, graph, outcome.status, outcome.message)

    def outcomes(self, failure: Failure, kernels: Iterable[Kernel]) -> dict[Kernel, Outcome]:
        """Of other kernels on the same graph."""
        futures = {kernel: self._submit(failure.graph, kernel, failure.status == "hang") for kernel in kernels}
        return {kernel: _result(future) for kernel, future in futures.items() if future}

    def _is_worth_trying(self, graph: Graph, kernel: Kernel) -> bool:
        return self._options.shrink and time.monotonic() < self._deadline and kernel in self._rule.applicable(graph)

    def _submit(self, graph: Graph, kernel: Kernel, is_hasty: bool) -> Future[Outcome] | None:
        if not self._is_worth_trying(graph, kernel):
            return None
        try:
            recipe = self._rule.recipe(graph, kernel)
            return self._lab.submit(self._options.problem(graph), recipe, HASTY_SECONDS if is_hasty else None)
        except UkdError:
            return None


def _result(future: Future[Outcome] | None) -> Outcome:
    try:
        return future.result() if future else Outcome("unverified")
    except DeviceError:
        return Outcome("unverified")


def _kind(outcome: Outcome) -> str:
    """One fault may give a wrong value on one graph and a stray write on the next, but hardly a compile error."""
    return outcome.status if outcome.status in ("refused", "hang") else "misbehaved"
