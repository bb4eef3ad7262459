"""Tries kernels in a child process, so that a fault, a crash or a hang is an outcome and not the end."""

import os
import pickle
import resource
import select
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

from msgspec.structs import replace

from ingestor.backends import Device, DeviceError, find_device
from ingestor.recipe import Recipe
from ingestor.reference.evaluation import Array
from ingestor.trial import Bench, Outcome, Problem, Timing
from umd.errors import UkdError
from umd.graph import Graph

# For all but launches: starting, laying a problem out, compiling.
_SETUP_SECONDS = 300
_LEAST_SECONDS = 10
# Operations and bytes a second that even a poor kernel reaches.
_SLOWEST_CPU_RATE = 2e7
_SLOWEST_GPU_RATE = 1e10


class _Lost(DeviceError):
    """The child is gone."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(f"the worker process {outcome.message}")
        self.outcome = outcome


class Worker:
    """Give it a problem with `load`, then any number of recipes with `attempt`. For one thread at a time.

    A launch may take `timeout` seconds. The default is 10, and more for a large problem.
    """

    def __init__(self, device: str | None = None, *, timeout: float | None = None) -> None:
        self._device = device
        self._timeout = timeout
        self._problem: Problem | Path | None = None
        # The time limit for the problem that the child holds, and None while it holds none.
        self._limit: float | None = None
        self._child: subprocess.Popen[bytes] | None = _start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def load(self, problem: Problem | Path) -> None:
        """A path is one that `Problem.save` wrote. It is read again after a restart, so keep it until then."""
        self._problem, self._limit = problem, None
        self._ready()

    def attempt(
        self, recipe: Recipe, *, timed: bool = False, best_us: float | None = None, in_place: bool = True
    ) -> Outcome:
        """Checks the kernel as `Bench.check` does and, on request, times it if it passes."""
        limit = self._ready()
        try:
            try:
                self._call(_SETUP_SECONDS, "plan", recipe)
            except _Lost:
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
        except _Lost as lost:
            return lost.outcome
        except DeviceError as error:
            self._recover()
            return Outcome("fault", str(error))

    def outputs(self) -> dict[int, Array]:
        """What the last attempt wrote, by uid and in logical shape."""
        found: dict[int, Array] = self._call(_SETUP_SECONDS, "outputs")
        return found

    def close(self) -> None:
        child, self._child, self._limit = self._child, None, None
        if child:
            with suppress(BrokenPipeError), child:
                child.kill()

    def _ready(self) -> float:
        if self._problem is None:
            raise UkdError("the worker has no problem to try kernels on; call load first")
        if self._limit is None:
            self._child = self._child or _start()
            default = self._call(_SETUP_SECONDS, "load", self._device, self._problem)
            self._limit = self._timeout or float(default)
        return self._limit

    def _recover(self) -> None:
        """After most GPU faults every later call fails, and only a new process helps."""
        self._limit = None
        try:
            self._call(_LEAST_SECONDS, "synchronize")
        except DeviceError:
            self.close()

    def _call(self, seconds: float, method: str, *arguments: object) -> Any:
        child = self._child
        if not (child and child.stdin and child.stdout):
            raise DeviceError("the worker process has ended")
        try:
            _send(child.stdin, (method, arguments))
            replies = select.poll()
            replies.register(child.stdout, select.POLLIN)
            if not replies.poll(min(seconds * 1000, 2**31 - 1)):
                raise _Lost(Outcome("hang", f"did not finish in {seconds:.3g} s"))
            result = pickle.load(child.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            with suppress(subprocess.TimeoutExpired):
                child.wait(_LEAST_SECONDS)
            self.close()
            raise _Lost(Outcome("crash", _cause_of_death(child.returncode))) from None
        except BaseException:
            # Its reply would be taken for the answer to the next call.
            self.close()
            raise
        if isinstance(result, Exception):
            raise result
        return result


def _start() -> subprocess.Popen[bytes]:
    """Not multiprocessing: forking is unsafe once a GPU is open, and spawning runs the caller's script again."""
    program = "import sys; sys.path[:] = sys.argv[2:]; from ingestor.worker import _serve; _serve(int(sys.argv[1]))"
    command = [sys.executable, "-c", program, str(os.getpid()), *sys.path]
    # In a session of its own, Ctrl-C reaches only the parent.
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)


def _send(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def _cause_of_death(status: int) -> str:
    return f"crashed: {signal.strsignal(-status)}" if status < 0 else f"exited with status {status}"


class _Child:
    """The calls that a worker answers."""

    device: Device
    bench: Bench
    recipe: Recipe

    def load(self, device: str | None, problem: Problem | Path) -> float:
        # The last problem's memory is needed for this one.
        vars(self).clear()
        self.device = find_device(device)
        self.bench = Bench(Problem.load(problem) if isinstance(problem, Path) else problem, self.device)
        return _default_timeout(self.bench.problem.graph, self.device)

    def plan(self, recipe: Recipe) -> None:
        self.recipe = self.bench.plan(recipe).recipe

    def check(self, in_place: bool) -> Outcome:
        return self.bench.check(self.recipe, in_place=in_place)

    def time(self, best_us: float | None) -> Timing:
        return self.bench.time(self.recipe, best_us=best_us)

    def outputs(self) -> dict[int, Array]:
        return self.bench.outputs()

    def synchronize(self) -> None:
        self.device.synchronize()


def _default_timeout(graph: Graph, device: Device) -> float:
    spanned = sum(tensor.span for tensor in (*graph.inputs, *graph.outputs))
    # Where the work is unknown, allow a hundred operations on each element.
    work = spanned + (100 * spanned if graph.flops is None else graph.flops)
    return _LEAST_SECONDS + work / (_SLOWEST_CPU_RATE if device.name == "cpu" else _SLOWEST_GPU_RATE)


def _serve(parent: int) -> None:
    threading.Thread(target=_follow, args=[parent], daemon=True).start()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    replies = os.fdopen(os.dup(1), "wb")
    # A kernel's printf must not land among the replies.
    os.dup2(2, 1)
    child = _Child()
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            method, arguments = pickle.load(sys.stdin.buffer)
            try:
                result = getattr(child, method)(*arguments)
            except (UkdError, OSError, MemoryError) as error:
                result = error
            _send(replies, result)
    os._exit(0)


def _follow(parent: int) -> None:
    """Ends this process with its parent, even in the middle of a kernel that never returns."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)
