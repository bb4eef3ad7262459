"""Where kernels are compiled and tried: every core compiles, and a few workers share the device."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from ingestor.backends import Device, DeviceError, Target
from ingestor.child import Child
from ingestor.launches import compile_launch
from ingestor.recipe import Launch, Recipe
from ingestor.trial import Outcome, Problem
from ingestor.worker import Worker
from umd.errors import UkdError

# Ample for a small graph.
HASTY_SECONDS = 1.5

_COMPILE_SECONDS = 300
_GPU_WORKERS = 2

Result = TypeVar("Result")


class Lab:
    """`workers` is how many processes use the device. While there are fewer than `jobs`, others compile ahead."""

    def __init__(self, device: Device, jobs: int, timeout: float | None = None, workers: int | None = None) -> None:
        self.device, self.jobs = device, jobs
        self.workers = workers = workers or (jobs if device.name == "cpu" else min(jobs, _GPU_WORKERS))
        self._compiles_ahead = workers < jobs
        self._pool = ThreadPoolExecutor(jobs + self._compiles_ahead * workers)
        self._searcher = ThreadPoolExecutor(1)
        self._compilers: dict[int, Child] = {}
        self._workers = [Worker(device.name, timeout=timeout) for _ in range(workers)]
        self._idle: SimpleQueue[Worker] = SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(self, problem: Problem, recipe: Recipe, timeout: float | None = None) -> Future[Outcome]:
        """The future raises `DeviceError` if the problem cannot be laid out."""
        return _submit(self._pool, self._try, problem, recipe, timeout)

    def in_turn(self, search: Callable[[], Result]) -> Result:
        """Runs one search at a time, so that the threads which serve the workers seldom wait for the interpreter."""
        return _submit(self._searcher, search).result()

    def close(self) -> None:
        """Whoever waits for a trial, or submits another, gets `CancelledError`."""
        self._is_closed = True
        for pool in (self._searcher, self._pool):
            pool.shutdown(wait=False, cancel_futures=True)
        for process in self._processes():
            process.kill()
        self._pool.shutdown()
        for process in self._processes():
            process.close()

    def _processes(self) -> list[Worker | Child]:
        return [*self._workers, *self._compilers.values()]

    def _try(self, problem: Problem, recipe: Recipe, timeout: float | None) -> Outcome:
        if self._compiles_ahead:
            self._compile(recipe)
        worker = self._idle.get()
        try:
            self._check_open()
            try:
                worker.load(problem)
            except DeviceError:
                worker.close()
                raise
            outcome = worker.attempt(recipe, timeout=timeout)
            if outcome.status == "out_of_bounds":
                # What else it wrote to must not be blamed on the next kernel.
                worker.close()
            return outcome
        finally:
            self._idle.put(worker)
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


def _submit(pool: ThreadPoolExecutor, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
    try:
        return pool.submit(function, *arguments)
    except RuntimeError:  # it has been shut down
        raise CancelledError from None


def _compile(launches: Sequence[Launch], target: Target) -> None:
    for launch in launches:
        compile_launch(launch, target)
