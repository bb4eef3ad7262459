"""One machine's pipeline: its cores compile and prepare references ahead, and its devices only check and time."""

import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import count
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NamedTuple, Protocol

from ingestor.backends import DeviceError, find_device
from ingestor.backends.child import Lost, Result
from ingestor.backends.targets import CPU
from ingestor.recipe import Recipe
from ingestor.trial import Outcome, TrialProblem
from ingestor.trial.comparing import measure_recipes
from ingestor.trial.fingerprints import DeviceKind
from ingestor.trial.imports import run_imports
from ingestor.trial.pool import COMPILE_SECONDS, ChildPool, compile_ahead
from ingestor.trial.worker import Worker
from umd.files.errors import UkdError
from umd.graph import Graph

_REFERENCE_SECONDS = 3600
# What a problem takes for each of its elements: in memory while it is prepared, and then on disk.
_MEMORY_BYTES, _DISK_BYTES = 48, 8


class Job(NamedTuple):
    """Recipes for one graph, the likeliest winner first. `files` are what their code is made of.

    The recipes in `unverified` have a time already, and are tried only if a reference covers the graph.
    `imports` are run before the reference is computed.
    """

    recipes: dict[int, Recipe]
    best_us: float | None = None
    files: frozenset[Path] = frozenset()
    unverified: frozenset[int] = frozenset()
    imports: tuple[Path, ...] = ()


class StationLost(UkdError):
    """The station went away through no fault of the job, which may be tried again."""


class Station(Protocol):
    """Devices of one kind and the cores that serve them. It takes `slots` threads in `measure` to keep it busy."""

    device_kind: DeviceKind
    slots: int

    def measure(self, job: Job) -> Iterator[tuple[int, Outcome]]:
        """Each recipe's outcome, as `measure_recipes` gives it. Raises if the problem as a whole cannot be tried."""

    def close(self) -> None:
        """Stops all work. Any thread that is in `measure` soon raises."""


class LocalStation:
    """A station on this machine. References wait for its devices in a temporary folder under `scratch`."""

    def __init__(self, devices: Sequence[str], cores: int, scratch: Path | None = None, timeout: float | None = None):
        self.device_kind = DeviceKind.of(find_device(devices[0]))
        self.slots = cores + 2 * len(devices)
        self._is_closed = False
        self._scratch = Path(tempfile.mkdtemp(prefix="ukd-", dir=scratch)).absolute()
        self._numbers = count()
        memory, disk = (CPU.total_global_mem or 0) // 3, shutil.disk_usage(self._scratch).free // 2
        self._elements = _Allowance(min(memory // _MEMORY_BYTES, disk // _DISK_BYTES))
        self._workers = [Worker(device, timeout=timeout) for device in devices]
        self._idle: SimpleQueue[Worker] = SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        # It serves in order, so that problems are ready one after another and little is wasted by a stop.
        self._pool = ThreadPoolExecutor(cores)
        self._submitting = threading.Lock()
        # Timing goes first.
        self._children = ChildPool(niceness=5)

    def measure(self, job: Job) -> Iterator[tuple[int, Outcome]]:
        graph = next(iter(job.recipes.values())).graph
        number = next(self._numbers)
        saved = self._scratch / str(number)
        with self._elements.taken(sum(tensor.numel for tensor in (*graph.inputs, *graph.outputs))):
            try:
                with self._submitting:
                    prepared = self._pool.submit(self._help, _REFERENCE_SECONDS, _prepare, graph, saved, job.imports)
                    builds = {key: self._pool.submit(self._build, recipe) for key, recipe in job.recipes.items()}
                if error := prepared.exception():
                    for build in builds.values():
                        build.cancel()
                    raise error
                if not prepared.result():  # still no reference
                    for key in job.unverified & builds.keys():
                        builds.pop(key).cancel()
                if not builds:
                    return
                # Kernels are timed back to back, so that the device stays warm. Only the first problem starts
                # while it is still being built, since a short budget would otherwise end with no result.
                for build in builds.values() if number else ():
                    build.result()
                with self._worker() as worker:
                    worker.load(saved)
                    yield from measure_recipes(partial(self._attempt, worker), builds, job.best_us)
            finally:
                saved.unlink(missing_ok=True)

    def close(self) -> None:
        self._is_closed = True
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._children.kill()
        self._pool.shutdown()
        self._children.close()
        busy = set(self._workers)
        while busy:
            # Again each time, since a worker may have been restarting.
            for worker in busy:
                worker.kill()
            with suppress(Empty):
                worker = self._idle.get(timeout=0.1)
                worker.close()
                busy.discard(worker)
        # Whoever still waits for one wakes, and finds the station closed.
        self._idle.put(self._workers[0])
        shutil.rmtree(self._scratch, ignore_errors=True)

    @contextmanager
    def _worker(self) -> Iterator[Worker]:
        worker = self._idle.get()
        try:
            self._check_open()
            yield worker
        except DeviceError:
            # The next problem gets a new process, in case this one can no longer use the device.
            worker.close()
            raise
        finally:
            self._idle.put(worker)

    def _attempt(self, worker: Worker, build: Future[Recipe | Outcome], best_us: float | None) -> Outcome:
        if isinstance(recipe := build.result(), Outcome):
            self._check_open()
            return recipe
        for _ in range(2):
            self._check_open()
            outcome = worker.attempt(recipe, timed=True, best_us=best_us, in_place=False)
            # No kernel can send that signal, so it deserves another try.
            if not outcome.message.endswith(f": {signal.strsignal(signal.SIGKILL)}"):
                break
        self._check_open()
        return outcome

    def _build(self, recipe: Recipe) -> Recipe | Outcome:
        """Compiles a recipe into the disk cache. Returns it, or else why it cannot be built."""
        try:
            self._help(COMPILE_SECONDS, compile_ahead, recipe.launches, self.device_kind.target)
        except Lost as lost:
            return Outcome("refused", f"the compiler {lost.cause}")
        except UkdError as error:
            return Outcome("refused", str(error))
        return recipe

    def _help(self, seconds: float, function: Callable[..., Result], *arguments: object) -> Result:
        """Calls the function in this thread's own child process."""
        child = self._children.own_child()
        self._check_open()
        return child.call(seconds, function, *arguments)

    def _check_open(self) -> None:
        if self._is_closed:
            raise StationLost("the run has stopped")


class _Allowance:
    """A total that threads take parts of, in turn, while they fit. One that can never fit gets in alone."""

    def __init__(self, total: int) -> None:
        self._total, self._used = total, 0
        self._turn, self._changed = threading.Lock(), threading.Condition()

    @contextmanager
    def taken(self, amount: int) -> Iterator[None]:
        with self._turn, self._changed:
            self._changed.wait_for(lambda: not self._used or self._used + amount <= self._total)
            self._used += amount
        try:
            yield
        finally:
            with self._changed:
                self._used -= amount
                self._changed.notify()


_run_imports_once = cache(run_imports)


def _prepare(graph: Graph, path: Path, imports: tuple[Path, ...]) -> bool:
    """Saves the graph's inputs and expected outputs. Returns whether a reference covers it."""
    _run_imports_once(imports)
    problem = TrialProblem.prepare(graph)
    problem.save(path)
    return not problem.uncovered
