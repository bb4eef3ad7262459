"""Tries kernels in a child process, so that a fault, a crash or a hang is an outcome and not the end."""

import math
import signal
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ingestor.backends import Device, DeviceError, find_device
from ingestor.backends.child import Child, Lost, Result
from ingestor.backends.compiler import assume_unchanging_files, why_not_compilable
from ingestor.backends.imitation import imitated
from ingestor.recipe import CodeObject, Recipe, Source
from ingestor.reference.evaluation import Array
from ingestor.runtime.launches import compile_launch
from ingestor.trial import Harness, Outcome, Timing, TrialProblem
from umd.files.errors import UkdError
from umd.graph import Graph

# For all but launches: starting, laying a problem out, compiling.
SETUP_SECONDS = 300
_LEAST_SECONDS = 10
_SMALL_ELEMENTS = 1 << 18
# On cpu a launch is limited in processor time. One that sleeps is ended after this many times as long by the clock.
_BUSY_MACHINE_FACTOR = 30
_MOST_TIMER_SECONDS = 1e8
# Operations and bytes a second that even a poor kernel reaches.
_SLOWEST_CPU_RATE = 2e7
_SLOWEST_GPU_RATE = 1e10


class Worker(Child):
    """A child process that tries kernels on a device, for one thread at a time.

    Give it a problem with `load`, then any number of recipes with `attempt`. A launch may take `timeout` seconds.
    The default is 10, and more for a large problem. On cpu that is processor time, so a busy machine causes no hang.
    After a crash, a hang, a fault or a stray write the process is replaced,
    so that the next kernel is not blamed for the damage.
    """

    _problem: TrialProblem | Path
    _seconds: float
    _is_on_cpu: bool

    def __init__(self, device: str | None = None, *, timeout: float | None = None) -> None:
        super().__init__(__name__)
        self._device, self._timeout = device, timeout
        self._is_damaged = False
        # The code that this process has run on the processor, and so has at hand.
        self._has_run: set[Source | CodeObject] = set()
        self.start()

    def load(self, problem: TrialProblem | Path) -> None:
        """Sets the problem, or the file that `TrialProblem.save` wrote. A restart reads that file again."""
        if self._is_damaged:
            self.stop()
            self._has_run.clear()
        # A load that fails may leave the device unusable too.
        self._problem, self._is_damaged = problem, True
        default, self._is_on_cpu = self.call(SETUP_SECONDS, _load, self._device, problem)
        self._seconds, self._is_damaged = self._timeout or default, False

    def check(self, problem: TrialProblem, recipe: Recipe, timeout: float | None = None) -> Outcome:
        """As `load` and then `attempt`. Where laying out and compiling take no time, it all goes in one call."""
        codes = [launch.code for launch in recipe.launches]
        is_small = sum(tensor.span for tensor in problem.graph.tensors.values()) <= _SMALL_ELEMENTS
        if codes and is_small and not (self._is_damaged or self._timeout) and self._has_run.issuperset(codes):
            unsent, self._problem = None if problem is self._problem else problem, problem
            self._seconds = _default_timeout(problem.graph, is_on_cpu=True)
            seconds = min(self._seconds, timeout or math.inf)
            outcome = self._guarded(partial(self._launch, seconds, _all_steps, self._device, unsent, recipe))
            if not _was_killed(outcome):
                return outcome
        self.load(problem)
        if (outcome := self.attempt(recipe, timeout=timeout)) and self._is_on_cpu:
            self._has_run.update(codes)
        return outcome

    def attempt(self, recipe: Recipe, **options: Any) -> Outcome:
        """As `attempt_once`, but with a second try if the process was killed, which no kernel can do."""
        outcome = self.attempt_once(recipe, **options)
        return self.attempt_once(recipe, **options) if _was_killed(outcome) else outcome

    def attempt_once(
        self,
        recipe: Recipe,
        *,
        timed: bool = False,
        best_us: float | None = None,
        in_place: bool = True,
        timeout: float | None = None,
    ) -> Outcome:
        """Checks the kernel as `Harness.check` does, within any shorter `timeout`. If asked, times one that passes."""
        if self._is_damaged:
            self.load(self._problem)
        seconds = min(self._seconds, timeout or math.inf)

        def steps() -> Outcome:
            if refusal := self.call(SETUP_SECONDS, _plan, recipe):
                return Outcome("refused", refusal)
            outcome: Outcome = self._launch(seconds, _check, in_place)
            if outcome and timed:
                outcome = replace(outcome, timing=self._launch(seconds + _LEAST_SECONDS, _time, best_us))
            return outcome

        return self._guarded(steps)

    def outputs(self) -> dict[int, Array]:
        """What the last attempt wrote, by uid and in logical shape."""
        return self.call(SETUP_SECONDS, _outputs)

    def _guarded(self, steps: Callable[[], Outcome]) -> Outcome:
        try:
            outcome = steps()
        except Lost as lost:
            outcome = Outcome(lost.status, lost.cause)
        except DeviceError as error:
            outcome = Outcome("fault", str(error))
        self._is_damaged = outcome.status in ("crash", "hang", "fault", "out_of_bounds")
        return outcome

    def _launch(self, seconds: float, function: Callable[..., Any], *arguments: object) -> Any:
        if not self._is_on_cpu:
            return self.call(seconds, function, *arguments)
        try:
            return self.call(seconds * _BUSY_MACHINE_FACTOR, _within, seconds, function, *arguments)
        except Lost as lost:
            if lost.cause.endswith(f": {signal.strsignal(signal.SIGPROF)}"):
                raise Lost("hang", f"did not finish in {seconds:.3g} s") from None
            raise


def _was_killed(outcome: Outcome) -> bool:
    return outcome.message.endswith(f": {signal.strsignal(signal.SIGKILL)}")


class _Session:
    """What a worker's process keeps between calls."""

    harness: Harness
    recipe: Recipe
    scratch_bytes: int


_session = _Session()


def _load(name: str | None, problem: TrialProblem | Path) -> tuple[float, bool]:
    """Lays the problem out. Gives its default time limit, and whether kernels run on the processor."""
    # The last problem's memory is needed for this one.
    vars(_session).clear()
    assume_unchanging_files()
    problem, device = TrialProblem.load(problem) if isinstance(problem, Path) else problem, find_device(name)
    _session.harness = Harness(problem, device)
    return _default_timeout(problem.graph, device.host == "cpu"), device.host == "cpu"


def _plan(recipe: Recipe) -> str | None:
    """Compiles and loads the kernel. Gives the reason if that fails."""
    try:
        _session.scratch_bytes = _compile_for_real_target(recipe, _session.harness.device)
        _session.recipe = _session.harness.plan(recipe).recipe
    except UkdError as error:
        return str(error)
    return None


def _check(in_place: bool) -> Outcome:
    return replace(_session.harness.check(_session.recipe, in_place=in_place), scratch_bytes=_session.scratch_bytes)


def _all_steps(name: str | None, problem: TrialProblem | None, recipe: Recipe) -> Outcome:
    if problem:
        _load(name, problem)
    return Outcome("refused", refusal) if (refusal := _plan(recipe)) else _check(in_place=True)


def _time(best_us: float | None) -> Timing:
    return _session.harness.time(_session.recipe, best_us=best_us)


def _outputs() -> dict[int, Array]:
    return _session.harness.outputs()


def _compile_for_real_target(recipe: Recipe, device: Device) -> int:
    """Holds an imitation's kernel to the real compiler, where that is installed. Gives its most scratch memory."""
    real = imitated(device.target)
    if real is None or why_not_compilable(real):
        return 0
    return max((compile_launch(launch, real).scratch_bytes or 0 for launch in recipe.launches), default=0)


def _default_timeout(graph: Graph, is_on_cpu: bool) -> float:
    spanned = sum(tensor.span for tensor in (*graph.inputs, *graph.outputs))
    # Where the work is unknown, allow a hundred operations on each element.
    work = spanned + (100 * spanned if graph.flops is None else graph.flops)
    return _LEAST_SECONDS + work / (_SLOWEST_CPU_RATE if is_on_cpu else _SLOWEST_GPU_RATE)


def _within(seconds: float, function: Callable[..., Result], *arguments: object) -> Result:
    """Calls the function, unless that takes more processor time than `seconds`. Then SIGPROF ends the process."""
    signal.setitimer(signal.ITIMER_PROF, min(seconds, _MOST_TIMER_SECONDS))
    try:
        return function(*arguments)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
