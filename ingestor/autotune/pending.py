"""What is left to measure on one kind of device, and in which order."""

import hashlib
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from ingestor.autotune.screens import Screens
from ingestor.autotune.table import (
    STALE,
    SURE_TO_LOSE,
    Row,
    TimingTable,
    is_untimed,
    is_unverified,
    mark,
    measured,
    problem_of,
    time_us,
    untimed,
)
from ingestor.autotune.training import table_row
from ingestor.loading.engine import Engine
from ingestor.problems.reading import Benchmark
from ingestor.recipe import Recipe
from ingestor.selection.catalog import Candidate, PackIndex
from ingestor.selection.filtering import Query
from ingestor.trial import Outcome
from ingestor.trial.fingerprints import DeviceKind, Fingerprints
from ingestor.trial.pool import Job
from ingestor.trial.relaxations import excused_from, held_to
from uhd.timings.table import SCREENED
from uhd.training.screening import is_sampled
from umd.files.errors import UkdError
from umd.graph import Graph

_UNBUILDABLE = "unbuildable"


class Request(NamedTuple):
    """What the user asked to have measured. `imports` are Python files that register references.

    Every kernel is timed on the benchmarks that match a pattern in `hold_out`, and with `time_all` on all.
    """

    engines: Sequence[Engine]
    benchmarks: Sequence[Benchmark]
    allow: frozenset[str]
    retry_failed: bool
    imports: tuple[Path, ...]
    time_all: bool
    hold_out: Sequence[str]
    allow_unverified: bool


class PendingProblem:
    """One problem and its candidates, which go by their rank.

    `waiting` has those that need an outcome. `unverified` has those that need one only if a reference now covers it.
    `left_out` says why each of those that `screen` took out of `waiting` is not to be timed.
    """

    def __init__(
        self, name: str, graph: Graph, candidates: Sequence[Candidate], pending: "PendingMeasurements"
    ) -> None:
        self.name, self.graph, self.problem = name, graph, problem_of(graph)
        self.waiting = {key for key, each in enumerate(candidates) if each.relaxations <= pending.request.allow}
        self.unverified: set[int] = set()
        self.left_out: dict[int, str] = {}
        self.is_declined = not self.waiting
        self.is_measured = False
        self.losses = 0
        self._candidates, self._pending = candidates, pending
        self._best_us: float | None = None
        self._names = Counter((candidate.engine, candidate.kernel) for candidate in candidates)
        self._fingerprints: dict[int, str] = {}
        self._allowed = {key: candidates[key] for key in sorted(self.waiting)}
        # The current rows of the kernels that were tried, and the kernels that failed here and are to be tried again.
        self._tried: dict[Candidate, Row] = {}
        self._retried: set[int] = set()
        self._is_screened = False
        request = pending.request
        is_held_out = any(fnmatchcase(name, pattern) for pattern in request.hold_out)
        self._times_all = request.time_all or is_held_out or is_sampled(self.problem)

    def reuse(self, rows: dict[str, Row]) -> None:
        """Renews the features of the rows that still hold, and marks the others stale. `rows` are by kernel id."""
        current = {
            str(candidate.id): key
            for key, candidate in enumerate(self._candidates)
            if (old := rows.get(str(candidate.id))) and old["fingerprint"] == self._build(key)[1]
        }
        # The kernel that others were sure to lose to may have changed or gone.
        has_changed = any(time_us(row) and row["skip_reason"] != STALE for id, row in rows.items() if id not in current)
        for kernel_id, row in rows.items():
            row["benchmark"] = self.name
            mark(row, is_current=kernel_id in current)
        failed = {kernel_id for kernel_id, row in rows.items() if not time_us(row) and not is_untimed(row)}
        self._retried = {key for key, each in self._allowed.items() if str(each.id) in failed}
        request = self._pending.request
        for kernel_id, key in current.items():
            row = rows[kernel_id]
            if is_untimed(row):
                if row["validation"] == SURE_TO_LOSE:
                    is_open = self._times_all or has_changed
                else:
                    is_open = request.time_all or request.retry_failed
                if not is_open:
                    self.waiting.discard(key)
                continue
            for name in [name for name in row if "." in name]:
                del row[name]
            row |= self._described(self._candidates[key])
            # Where the rest are now to be timed, their rows mark the problem until they are.
            row[SCREENED] = bool(row.get(SCREENED)) and not self._times_all
            self._is_screened |= row[SCREENED]
            time = time_us(row)
            if time or not request.retry_failed:
                self._tried[self._candidates[key]] = row
            if key not in self.waiting or (not time and request.retry_failed):
                continue
            self.waiting.remove(key)
            if is_unverified(row):
                self.unverified.add(key)
            elif time:
                self._best_us = min(time, self._best_us or time)

    def screen(self) -> None:
        """Stops waiting for the kernels that are not worth timing."""
        if self._pending.request.time_all:
            return
        screens, open_to_it = self._pending.screens, self.waiting - self._retried
        losers = None if self._times_all or not open_to_it else screens.losers(self._allowed)
        self._is_screened |= losers is not None
        reasons = (losers or {}) | screens.given_up(self._allowed)
        self.left_out = {key: reason for key, reason in reasons.items() if key in open_to_it}
        self.waiting -= self.left_out.keys()

    def teach(self) -> None:
        """Gives the screens what is known of this problem, once all of it is."""
        if not self._pending.request.time_all:
            self._pending.screens.learn(self._tried, is_whole=not self._is_screened)

    def job(self) -> tuple[Job, dict[int, Outcome]]:
        """The job for a pool, and the outcomes of the candidates that have no recipe."""
        built = {key: self._build(key)[0] for key in sorted(self.waiting | self.unverified)}
        recipes = {key: recipe for key, recipe in built.items() if isinstance(recipe, Recipe)}
        sources = {launch.code.path for recipe in recipes.values() for launch in recipe.launches}
        files = frozenset(file for source in sources for file in self._pending.fingerprint.files[source])
        refusals = {key: outcome for key, outcome in built.items() if isinstance(outcome, Outcome)}
        held = {key: held_to(self.graph, self._candidates[key].relaxations) for key in recipes}
        imports, ids = self._pending.request.imports, {key: self._candidates[key].id for key in recipes}
        return Job(recipes, self._best_us, files, frozenset(self.unverified), held, imports, ids), refusals

    def row(self, key: int, outcome: Outcome) -> Row:
        """The row for an outcome. Its fingerprint follows what was measured, so a row cut short is never reused."""
        candidate = self._candidates[key]
        self._tried[candidate] = self._row(key, measured(outcome)) | self._described(candidate)
        return self._tried[candidate]

    def untimed_rows(self) -> list[Row]:
        for key in self.left_out:
            self._build(key)
        return [self._row(key, untimed(reason)) for key, reason in self.left_out.items()]

    def _row(self, key: int, results: Row) -> Row:
        candidate = self._candidates[key]
        return {
            "benchmark": self.name,
            "device": self._pending.device_kind.product,
            "engine": candidate.engine,
            "kernel": self._label(candidate),
            "problem": self.problem,
            "kernel_id": str(candidate.id),
            **results,
            SCREENED: self._is_screened,
            "fingerprint": self._fingerprints[key],
        }

    def _described(self, candidate: Candidate) -> Row:
        return {"workspace_bytes": candidate.workspace_bytes, **table_row(candidate), "kernel": self._label(candidate)}

    def _label(self, candidate: Candidate) -> str:
        """The `kernel` column, by which training tells kernels apart."""
        return str(candidate.id) if self._names[candidate.engine, candidate.kernel] > 1 else candidate.kernel

    def _build(self, key: int) -> tuple[Recipe | Outcome, str]:
        """The candidate's recipe, or why it has none, and its fingerprint."""
        built: Recipe | Outcome
        try:
            built = self._candidates[key].recipe()
            self._pending.prepares |= bool(built.preparing)
            # A row that was excused from some data, or had a wider bound, does not hold once the relaxation has gone.
            excused = *excused_from(built.relaxations), *(built.relaxations & {"tf32"})
            self._fingerprints[key] = "+".join((self._pending.fingerprint(built), *excused))
        except UkdError as error:
            built, self._fingerprints[key] = Outcome("refused", str(error)), _UNBUILDABLE
        return built, self._fingerprints[key]


class PendingMeasurements:
    """The problems that one kind of device has yet to measure. Each is prepared only when its turn comes.

    `declined` names those that no kernel applies to, and `reused` counts those that had all their rows.
    `lost` has those whose job was lost, and is to be tried again.
    """

    def __init__(self, device_kind: DeviceKind, request: Request, table: TimingTable) -> None:
        self.device_kind, self.request, self.fingerprint = device_kind, request, Fingerprints(device_kind)
        self.declined: list[str] = []
        self.reused = 0
        # Whether any kernel has launches that prepare.
        self.prepares = False
        self.lost: deque[PendingProblem] = deque()
        self.screens = Screens(request.allow_unverified)
        self._table = table
        self._index = PackIndex(request.engines, device_kind.target.arch)
        # Kernels that are not allowed are selected too, to tell whether their rows still hold.
        self._relaxations = frozenset(name for engine in request.engines for name in engine.relaxations)
        # The rows of earlier runs, by problem and kernel id.
        self._rows: dict[str, dict[str, Row]] = defaultdict(dict)
        names = set()
        for row in table.rows_of(request.engines):
            if row["device"] == device_kind.product:
                self._rows[row["problem"]][row["kernel_id"]] = row
                names.add(row["benchmark"])
        # New problems come first, so that a short budget is not spent on checking old rows.
        self._new = deque(_fairly(each for each in request.benchmarks if each.name not in names))
        self._known = deque(_fairly(each for each in request.benchmarks if each.name in names))
        self._prepared: set[str] = set()
        # The problems whose rows have not been checked against the kernels yet, and those checked ahead of their turn.
        self._unchecked = dict(self._rows)
        self._ready: deque[PendingProblem] = deque()

    @property
    def unprepared(self) -> int:
        return len(self._new) + len(self._known) + sum(bool(each.waiting) for each in self._ready)

    def __bool__(self) -> bool:
        return bool(self.lost or self._new or self._ready or self._known or self._unchecked)

    def prepare_next(self) -> PendingProblem | None:
        """The next problem, or None if that one needs nothing."""
        if self._new:
            return self._prepare(self._new.popleft())
        return self._ready.popleft() if self._ready else self._prepare_known()

    def check_ahead(self) -> bool:
        """Checks the rows of one problem of an earlier run, unless none is left. The screens learn from those."""
        if not (self._known or self._unchecked):
            return False
        if problem := self._prepare_known():
            self._ready.append(problem)
        return True

    def _prepare_known(self) -> PendingProblem | None:
        if self._known:
            return self._prepare(self._known.popleft())
        # This one is from an earlier run. Its rows are trained on, so they are checked, but none is added.
        file, rows = self._unchecked.popitem()
        if (graph := self._table.stored(file)) is None:
            return None
        problem = self._selected(next(iter(rows.values()))["benchmark"], graph)
        problem.reuse(rows)
        problem.waiting.clear()
        if problem.unverified:
            return problem
        problem.teach()
        return None

    def _prepare(self, benchmark: Benchmark) -> PendingProblem | None:
        problem = self._selected(benchmark.name, benchmark.graph)
        # A row of a shape table may have the graph of another row, or of a file.
        if problem.problem in self._prepared:
            return None
        self._prepared.add(problem.problem)
        self._unchecked.pop(problem.problem, None)
        problem.reuse(self._rows.pop(problem.problem, {}))
        if problem.is_declined:
            self.declined.append(problem.name)
        elif not problem.waiting:
            self.reused += 1
        # Where the outputs are empty, nothing is launched.
        launches = any(y.numel for y in problem.graph.outputs)
        if launches and (problem.waiting or problem.unverified):
            return problem
        problem.teach()
        return None

    def _selected(self, name: str, graph: Graph) -> PendingProblem:
        selection = self._index.select(
            Query(graph, self.device_kind.target, {}, None, self._relaxations), None, "estimate"
        )
        return PendingProblem(name, graph, selection.candidates, self)


def _fairly(benchmarks: Iterable[Benchmark]) -> list[Benchmark]:
    """An order of which any start is a fair sample: kinds of graph take turns, each in the order of its hashes."""
    by_kind = defaultdict(list)
    for benchmark in sorted(benchmarks, key=lambda each: hashlib.sha256(each.name.encode()).digest()):
        by_kind[_kind(benchmark)].append(benchmark)
    return [benchmark for turn in zip_longest(*by_kind.values()) for benchmark in turn if benchmark]


def _kind(benchmark: Benchmark) -> Hashable:
    """The first op of a graph, which stands for the engine that will take it."""
    if not isinstance(graph := benchmark.source, Graph):
        return (("convolution_fwd", None),)
    return tuple((node.op, node.attributes.get("operation")) for node in graph.ordered_nodes[:1])
