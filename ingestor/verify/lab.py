"""Where kernels are compiled and tried: every core compiles, and a few workers share the device."""

from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from ingestor.backends import Device, DeviceError
from ingestor.recipe import Recipe
from ingestor.trial import Outcome, TrialProblem
from ingestor.trial.pool import COMPILE_SECONDS, ChildPool, compile_ahead
from ingestor.trial.worker import Worker
from umd.files.errors import UkdError

# Ample for a small graph.
HASTY_SECONDS = 1.5

_GPU_WORKERS = 2

Result = TypeVar("Result")


class Lab:
    """The processes that compile and try kernels.

    `workers` is how many use the device. While there are fewer than `jobs`, others compile ahead.
    """

    def __init__(self, device: Device, jobs: int, timeout: float | None = None, workers: int | None = None) -> None:
        self.device, self.jobs = device, jobs
        self.workers = workers = workers or (jobs if device.name == "cpu" else min(jobs, _GPU_WORKERS))
        self._compiles_ahead = workers < jobs
        self._pool = ThreadPoolExecutor(jobs + workers if self._compiles_ahead else jobs)
        self._searcher = ThreadPoolExecutor(1)
        self._children = ChildPool()
        self._workers = [Worker(device.name, timeout=timeout) for _ in range(workers)]
        self._idle: SimpleQueue[Worker] = SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(self, problem: TrialProblem, recipe: Recipe, timeout: float | None = None) -> Future[Outcome]:
        """Queues a trial. The future raises `DeviceError` if the problem cannot be laid out."""
        return _submit(self._pool, self._try, problem, recipe, timeout)

    def in_turn(self, search: Callable[[], Result]) -> Result:
        """Runs one search at a time, so that the threads which serve the workers seldom wait for the interpreter."""
        return _submit(self._searcher, search).result()

    def close(self) -> None:
        """Ends every process. Whoever waits for a trial, or submits another, gets `CancelledError`."""
        self._is_closed = True
        processes: list[Worker | ChildPool] = [*self._workers, self._children]
        for pool in (self._searcher, self._pool):
            pool.shutdown(wait=False, cancel_futures=True)
        for process in processes:
            process.kill()
        self._pool.shutdown()
        for process in processes:
            process.close()

    def _try(self, problem: TrialProblem, recipe: Recipe, timeout: float | None) -> Outcome:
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
        """Compiles ahead. If that fails, the worker meets the same error."""
        self._check_open()
        with suppress(UkdError):
            self._children.own_child().call(COMPILE_SECONDS, compile_ahead, recipe.launches, self.device.target)

    def _check_open(self) -> None:
        if self._is_closed:
            raise CancelledError


def _submit(pool: ThreadPoolExecutor, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
    try:
        return pool.submit(function, *arguments)
    except RuntimeError:  # it has been shut down
        raise CancelledError from None
