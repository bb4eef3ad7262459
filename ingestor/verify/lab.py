"""Where kernels are compiled and tried: every core compiles, and a few workers share the device."""

import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from queue import LifoQueue
from typing import Self

from ingestor.backends import Device, DeviceError, Target
from ingestor.child import Child
from ingestor.launches import compile_launch
from ingestor.recipe import Launch, Recipe
from ingestor.trial import Outcome, Problem
from ingestor.worker import Worker
from umd.errors import UkdError

_COMPILE_SECONDS = 300
_GPU_WORKERS = 2
_HASTY_SECONDS = 1


class Lab:
    """`workers` is how many processes use the device. While there are fewer than `jobs`, others compile ahead."""

    def __init__(self, device: Device, jobs: int, timeout: float | None = None, workers: int | None = None) -> None:
        self.device, self.jobs = device, jobs
        workers = workers or (jobs if device.name == "cpu" else min(jobs, _GPU_WORKERS))
        self._compiles_ahead = workers < jobs
        self._pool = ThreadPoolExecutor(jobs + self._compiles_ahead * workers)
        self._compilers: dict[int, Child] = {}
        self._started: list[Worker] = []
        self._is_closed = False
        self._usual = _Crew(workers, timeout)
        self._hasty = _Crew(1, min(timeout or _HASTY_SECONDS, _HASTY_SECONDS))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(self, problem: Problem, recipe: Recipe, *, hasty: bool = False) -> Future[Outcome]:
        """The future raises `DeviceError` if the problem cannot be laid out. A `hasty` trial soon counts as hung."""
        try:
            return self._pool.submit(self._try, problem, recipe, self._hasty if hasty else self._usual)
        except RuntimeError:
            raise CancelledError from None

    def close(self) -> None:
        """Whoever waits for a trial, or submits another, gets `CancelledError`."""
        self._is_closed = True
        self._pool.shutdown(wait=False, cancel_futures=True)
        for process in self._processes():
            process.kill()
        self._pool.shutdown()
        for process in self._processes():
            process.close()

    def _processes(self) -> list[Worker | Child]:
        return [*self._started, *self._compilers.values()]

    def _try(self, problem: Problem, recipe: Recipe, crew: "_Crew") -> Outcome:
        if self._compiles_ahead:
            self._compile(recipe)
        worker = crew.get()
        try:
            self._check_open()
            if worker is None:
                worker = Worker(self.device.name, timeout=crew.timeout)
                self._started.append(worker)
            try:
                worker.load(problem)
            except DeviceError:
                worker.close()
                raise
            outcome = worker.attempt(recipe)
            if outcome.status == "out_of_bounds":
                # What else it wrote to must not be blamed on the next kernel.
                worker.close()
            return outcome
        finally:
            crew.put(worker)
            self._check_open()

    def _compile(self, recipe: Recipe) -> None:
        """The worker then finds the binaries in the cache on disk, or meets the same error."""
        self._check_open()
        compiler = self._compilers.get(threading.get_ident())
        if compiler is None or compiler.is_closed:
            compiler = self._compilers[threading.get_ident()] = Child(__name__, {"OPENBLAS_NUM_THREADS": "1"})
        with suppress(UkdError):
            compiler.call(_COMPILE_SECONDS, _compile, recipe.launches, self.device.target)

    def _check_open(self) -> None:
        if self._is_closed:
            raise CancelledError


class _Crew(LifoQueue[Worker | None]):
    """Idle workers, with None for each that has not been needed yet."""

    def __init__(self, size: int, timeout: float | None) -> None:
        super().__init__()
        self.timeout = timeout
        for _ in range(size):
            self.put(None)


def _compile(launches: Sequence[Launch], target: Target) -> None:
    for launch in launches:
        compile_launch(launch, target)
