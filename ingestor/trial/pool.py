"""The pool that runs kernels which may die: the cores compile and prepare ahead, and the devices check and time."""

import math
import shutil
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Generic, NamedTuple, TypeVar
from uuid import UUID

from ingestor.backends import Target, find_device
from ingestor.backends.child import Child, Lost, Result, usable_cores
from ingestor.backends.targets import CPU
from ingestor.recipe import Launch, Recipe
from ingestor.reference.inputs import HARD_DATA, Data
from ingestor.runtime.launches import compile_launch
from ingestor.trial import Outcome, TrialProblem
from ingestor.trial.comparing import HardData, compare
from ingestor.trial.fingerprints import DeviceKind
from ingestor.trial.imports import run_imports
from ingestor.trial.worker import SETUP_SECONDS, Worker
from umd.files.errors import UkdError
from umd.graph import Graph
from umd.lazy import lazy

_REFERENCE_SECONDS = 3600
# What a problem takes for each of its elements: in memory while it is prepared, and then on disk.
_MEMORY_BYTES, _DISK_BYTES = 48, 8
# Timing goes before this work. Each process has one core, so BLAS must not start a thread for every core.
_IN_THE_BACKGROUND = """import os
os.nice(5)
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")"""

Process = TypeVar("Process", bound=Child)


class Job(NamedTuple):
    """Recipes to measure on one graph, the likeliest winner first."""

    recipes: dict[int, Recipe]
    best_us: float | None = None
    # What their code is made of, for a pool on another machine.
    files: frozenset[Path] = frozenset()
    # The recipes that have a time already, and are tried only if a reference covers the graph.
    unverified: frozenset[int] = frozenset()
    # The kinds of hard data that each recipe is held to.
    held: HardData = {}  # noqa: RUF012
    # Python files to run before a reference is computed.
    imports: tuple[Path, ...] = ()
    # The id of each recipe's kernel, since names need not be unique.
    ids: Mapping[int, UUID] = {}


class WorkerPool(AbstractContextManager["WorkerPool"]):
    """A worker for each of `devices`, which are of one kind, and a process for each core to work ahead of them.

    Any thread may call it. A launch may take `timeout` seconds, and `measure` keeps its references under `scratch`.
    Leaving the `with` block, as Ctrl-C does, kills every process. Whoever still waits then gets `CancelledError`.
    """

    def __init__(
        self,
        devices: Sequence[str],
        cores: int | None = None,
        scratch: Path | None = None,
        timeout: float | None = None,
    ) -> None:
        self.device, self.workers, self.cores = find_device(devices[0]), len(devices), cores or usable_cores()
        # It takes this many threads in `measure` to keep every process busy.
        self.slots = self.cores + 2 * self.workers
        # With a worker for each core, none is left to compile ahead of a check.
        self._compiles_checks_ahead = self.workers < self.cores
        self._scratch = scratch
        memory, disk = (CPU.total_global_mem or 0) / 3, shutil.disk_usage(scratch).free / 2 if scratch else math.inf
        self._elements = _Allowance(min(memory / _MEMORY_BYTES, disk / _DISK_BYTES))
        # For each use of a kernel, the end of the one job that tries it on hard data.
        self._hard_checks: dict[Hashable, threading.Event] = {}

        workers = [Worker(device, timeout=timeout) for device in devices]
        compilers = [Child(__name__, _IN_THE_BACKGROUND) for _ in range(self.cores)]
        self._processes = [*workers, *compilers]
        self._idle_workers, self._idle_compilers = _Idle(workers), _Idle(compilers)
        # Each serves in order, so that problems are ready one after another and little is wasted by a stop.
        self._ahead = ThreadPoolExecutor(self.cores)
        self._checks = ThreadPoolExecutor(self.workers + self.cores if self._compiles_checks_ahead else self.workers)
        self._searches = ThreadPoolExecutor(1)
        self._submitting = threading.Lock()

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for threads in (self._ahead, self._checks, self._searches):
            threads.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.close()

    @lazy
    def device_kind(self) -> DeviceKind:
        return DeviceKind.of(self.device)

    def compile(self, recipe: Recipe, target: Target | None = None) -> Future[Recipe | Outcome]:
        """Compiles a recipe into the disk cache, where a worker finds it. Gives the recipe, or why it is refused.

        `target` is for compiling for something other than the pool's devices.
        """
        return _submit(self._ahead, self._compile, recipe, target or self.device.target)

    @contextmanager
    def worker(self, problem: TrialProblem | Path) -> Iterator[Worker]:
        """Lends a worker that holds the problem, once one is free."""
        with self._idle_workers.taken() as worker:
            worker.load(problem)
            yield worker

    def check(self, problem: TrialProblem, recipe: Recipe, timeout: float | None = None) -> Future[Outcome]:
        """Queues a check. The future raises `DeviceError` if the problem cannot be laid out."""
        return _submit(self._checks, self._check, problem, recipe, timeout)

    def in_turn(self, search: Callable[[], Result]) -> Result:
        """Runs one search at a time, so that the threads which serve the workers seldom wait for the interpreter."""
        return _submit(self._searches, search).result()

    def measure(self, job: Job) -> Iterator[tuple[int, Outcome]]:
        """Each recipe's outcome, as `compare` gives it. Raises if the problem as a whole cannot be tried.

        A kernel meets hard data in one job for each of its uses. No job says `verified` of it until that one has ended,
        so a run that is stopped leaves no result that was half checked.
        """
        ended = threading.Event()
        uses = {key: _use(job, key) for key in job.recipes if job.held.get(key)}
        checks = {key: self._hard_checks.setdefault(use, ended) for key, use in uses.items()}
        held = {key: job.held[key] for key, check in checks.items() if check is ended}

        def is_checked(key: int) -> bool:
            return key not in checks or (checks[key].is_set() and self._hard_checks.get(uses[key]) is checks[key])

        kept_back: dict[int, Outcome] = {}
        judged: set[int] = set()
        try:
            seen = set()
            for key, outcome in self._measure(job, held):
                if outcome.status == "verified":  # Only then does it go on to hard data.
                    seen.add(key)
                kept_back[key] = outcome
                if outcome.status != "verified" or is_checked(key):
                    yield key, kept_back.pop(key)
            judged = seen
        finally:
            # What this job could not check is left to another.
            for use in {uses[key] for key in held.keys() - judged}:
                del self._hard_checks[use]
            ended.set()
        for key in kept_back:
            checks[key].wait()
        yield from ((key, outcome) for key, outcome in kept_back.items() if is_checked(key))
        if again := {key: job.recipes[key] for key in kept_back if not is_checked(key)}:
            yield from self.measure(job._replace(recipes=again))

    def _measure(self, job: Job, held: HardData) -> Iterator[tuple[int, Outcome]]:
        graph = next(iter(job.recipes.values())).graph
        kinds = [data for data in HARD_DATA if any(data in each for each in held.values())]
        elements = sum(tensor.numel for tensor in (*graph.inputs, *graph.outputs))
        with self._elements.taken(elements * (1 + len(kinds))), ExitStack() as cleanup:
            scratch = TemporaryDirectory(prefix="ukd-", dir=self._scratch, ignore_cleanup_errors=True)
            folder = Path(cleanup.enter_context(scratch)).absolute()
            prepare = partial(_submit, self._ahead, self._call, _REFERENCE_SECONDS, _prepare, graph, folder)
            with self._submitting:
                relaxations = {name for recipe in job.recipes.values() for name in recipe.relaxations}
                ordinary = prepare("ordinary", job.imports, relaxations)
                builds = {key: self.compile(recipe) for key, recipe in job.recipes.items()}
                hard = {data: prepare(data, job.imports, relaxations) for data in kinds}
            for future in (*builds.values(), *hard.values()):
                cleanup.callback(future.cancel)
            passed_over = () if ordinary.result() else job.unverified
            # All is ready before a device is taken, so that the kernels are timed back to back while it is warm.
            built = {key: build.result() for key, build in builds.items() if key not in passed_over}
            problems = {data: future.result() for data, future in hard.items()}
            if built:
                with self.worker(folder / "ordinary") as worker:
                    yield from compare(worker, built, held, problems.get, job.best_us)

    def _check(self, problem: TrialProblem, recipe: Recipe, timeout: float | None) -> Outcome:
        if self._compiles_checks_ahead and isinstance(refusal := self.compile(recipe).result(), Outcome):
            return refusal
        with self._idle_workers.taken() as worker:
            return worker.check(problem, recipe, timeout)

    def _compile(self, recipe: Recipe, target: Target) -> Recipe | Outcome:
        try:
            self._call(SETUP_SECONDS, _compile_launches, recipe.launches, target)
        except Lost as lost:
            return Outcome("refused", f"the compiler {lost.cause}")
        except UkdError as error:
            return Outcome("refused", str(error))
        return recipe

    def _call(self, seconds: float, function: Callable[..., Result], *arguments: object) -> Result:
        with self._idle_compilers.taken() as compiler:
            return compiler.call(seconds, function, *arguments)


class _Idle(Generic[Process]):
    """The processes that no thread is using. The last one back is the first out, so that few need to start."""

    def __init__(self, processes: Sequence[Process]) -> None:
        self._processes, self._free = list(processes), threading.Semaphore(len(processes))

    @contextmanager
    def taken(self) -> Iterator[Process]:
        with self._free:
            process = self._processes.pop()
            try:
                yield process
            finally:
                self._processes.append(process)


class _Allowance:
    """A total that threads take parts of, in turn, while they fit. One that can never fit gets in alone."""

    def __init__(self, total: float) -> None:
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


def _use(job: Job, key: int) -> Hashable:
    """The kernel, with the ops and types of the graph, and the kinds of hard data that the graph has a place for."""
    recipe = job.recipes[key]
    ops = tuple((node.op, node.attributes.get("operation")) for node in recipe.graph.ordered_nodes)
    types = frozenset(tensor.dtype for tensor in recipe.graph.inputs)
    return recipe.engine, recipe.kernel, job.ids.get(key), ops, types, frozenset(job.held[key])


def _submit(threads: ThreadPoolExecutor, function: Callable[..., Result], *arguments: object) -> Future[Result]:
    try:
        return threads.submit(function, *arguments)
    except RuntimeError:  # The pool is closed.
        raise CancelledError from None


def _compile_launches(launches: Sequence[Launch], target: Target) -> None:
    for launch in launches:
        compile_launch(launch, target)


_run_imports_once = cache(run_imports)


def _prepare(graph: Graph, folder: Path, data: Data, imports: tuple[Path, ...], relaxations: set[str]) -> Path | None:
    """Saves the graph's inputs and expected outputs. Gives the path if a reference covers it."""
    _run_imports_once(imports)
    problem = TrialProblem.prepare(graph, data=data, relaxations=relaxations)
    problem.save(folder / data)
    return None if problem.uncovered else folder / data
