"""Tries kernels in a child process, so that a fault, a crash or a hang is an outcome and not the end."""

import math
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from ingestor.backends import Device, DeviceError, find_device
from ingestor.backends.child import Child, Lost
from ingestor.recipe import Recipe
from ingestor.reference.evaluation import Array
from ingestor.trial import Harness, Outcome, Timing, TrialProblem
from umd.files.errors import UkdError
from umd.graph import Graph

# For all but launches: starting, laying a problem out, compiling.
_SETUP_SECONDS = 300
_LEAST_SECONDS = 10
# Operations and bytes a second that even a poor kernel reaches.
_SLOWEST_CPU_RATE = 2e7
_SLOWEST_GPU_RATE = 1e10


class Worker:
    """A child process that tries kernels on a device, for one thread at a time.

    Give it a problem with `load`, then any number of recipes with `attempt`. A launch may take `timeout` seconds.
    The default is 10, and more for a large problem.
    """

    def __init__(self, device: str | None = None, *, timeout: float | None = None) -> None:
        self._device = device
        self._timeout = timeout
        self._problem: TrialProblem | Path | None = None
        # The time limit for the problem that the child holds, and None while it holds none.
        self._limit: float | None = None
        self._child = Child(__name__)
        self._is_killed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def load(self, problem: TrialProblem | Path) -> None:
        """Sets the problem, or the file that `TrialProblem.save` wrote. A restart reads that file again."""
        self._problem, self._limit = problem, None
        self._ready()

    def attempt(
        self,
        recipe: Recipe,
        *,
        timed: bool = False,
        best_us: float | None = None,
        in_place: bool = True,
        timeout: float | None = None,
    ) -> Outcome:
        """Checks the kernel as `Harness.check` does, within any shorter `timeout`. If asked, times one that passes."""
        limit = min(self._ready(), timeout or math.inf)
        try:
            try:
                self._call(_SETUP_SECONDS, "plan", recipe)
            except Lost:
                raise
            except UkdError as error:
                return Outcome("refused", str(error))
            outcome: Outcome = self._call(limit, "check", in_place)
            if outcome.status == "out_of_bounds":
                # The write may have reached the expected values too.
                self._limit = None
            if outcome and timed:
                return replace(outcome, timing=self._call(limit + _LEAST_SECONDS, "time", best_us))
            return outcome
        except Lost as lost:
            return Outcome(lost.status, lost.cause)
        except DeviceError as error:
            self._recover()
            return Outcome("fault", str(error))

    def outputs(self) -> dict[int, Array]:
        """What the last attempt wrote, by uid and in logical shape."""
        found: dict[int, Array] = self._call(_SETUP_SECONDS, "outputs")
        return found

    def kill(self) -> None:
        """Kills the worker for good. An attempt that is under way ends as a crash. Safe to call from any thread."""
        self._is_killed = True
        self._child.kill()

    def close(self) -> None:
        self._child.close()

    def _ready(self) -> float:
        if self._problem is None:
            raise UkdError("the worker has no problem to try kernels on; call load first")
        if self._child.is_closed:
            self._child, self._limit = Child(__name__), None
        if self._is_killed:
            self._child.kill()
        if self._limit is None:
            default = self._call(_SETUP_SECONDS, "load", self._device, self._problem)
            self._limit = self._timeout or float(default)
        return self._limit

    def _recover(self) -> None:
        """Ends the process if its device no longer works, as after most GPU faults."""
        self._limit = None
        try:
            self._call(_LEAST_SECONDS, "synchronize")
        except DeviceError:
            self.close()

    def _call(self, seconds: float, method: str, *arguments: object) -> Any:
        return self._child.call(seconds, _answer, method, *arguments)


class _Session:
    """The calls that a worker answers."""

    device: Device
    harness: Harness
    recipe: Recipe

    def load(self, device: str | None, problem: TrialProblem | Path) -> float:
        # The last problem's memory is needed for this one.
        vars(self).clear()
        self.device = find_device(device)
        self.harness = Harness(TrialProblem.load(problem) if isinstance(problem, Path) else problem, self.device)
        return _default_timeout(self.harness.problem.graph, self.device)

    def plan(self, recipe: Recipe) -> None:
        self.recipe = self.harness.plan(recipe).recipe

    def check(self, in_place: bool) -> Outcome:
        return self.harness.check(self.recipe, in_place=in_place)

    def time(self, best_us: float | None) -> Timing:
        return self.harness.time(self.recipe, best_us=best_us)

    def outputs(self) -> dict[int, Array]:
        return self.harness.outputs()

    def synchronize(self) -> None:
        self.device.synchronize()


def _default_timeout(graph: Graph, device: Device) -> float:
    spanned = sum(tensor.span for tensor in (*graph.inputs, *graph.outputs))
    # Where the work is unknown, allow a hundred operations on each element.
    work = spanned + (100 * spanned if graph.flops is None else graph.flops)
    return _LEAST_SECONDS + work / (_SLOWEST_CPU_RATE if device.name == "cpu" else _SLOWEST_GPU_RATE)


_session = _Session()


def _answer(method: str, *arguments: object) -> Any:
    return getattr(_session, method)(*arguments)
