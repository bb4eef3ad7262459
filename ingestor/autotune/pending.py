"""What is left to measure on one kind of device, and in which order."""

import hashlib
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from ingestor.autotune.table import Row, TimingTable, is_unverified, mark, measured, problem_of, time_us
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
from umd.files.errors import UkdError
from umd.graph import Graph

_UNBUILDABLE = "unbuildable"


class Request(NamedTuple):
    """What the user asked to have measured. `imports` are Python files that register references."""

    engines: Sequence[Engine]
    benchmarks: Sequence[Benchmark]
    allow: frozenset[str]
    retry_failed: bool
    imports: tuple[Path, ...]


class PendingProblem:
    """One problem and its candidates, which go by their rank.

    `waiting` has those that need an outcome. `unverified` has those that need one only if a reference now covers it.
    """

    def __init__(
        self, name: str, graph: Graph, candidates: Sequence[Candidate], pending: "PendingMeasurements"
    ) -> None:
        self.name, self.graph, self.problem = name, graph, problem_of(graph)
        self.waiting = {key for key, each in enumerate(candidates) if each.relaxations <= pending.request.allow}
        self.unverified: set[int] = set()
        self.is_declined = not self.waiting
        self.is_measured = False
        self.losses = 0
        self._candidates, self._pending = candidates, pending
        self._best_us: float | None = None
        self._names = Counter((candidate.engine, candidate.kernel) for candidate in candidates)
        self._fingerprints: dict[int, str] = {}

    def reuse(self, rows: dict[str, Row]) -> None:
        """Renews the features of the rows that still hold, and marks the others stale. `rows` are by kernel id."""
        current = {
            str(candidate.id): key
            for key, candidate in enumerate(self._candidates)
            if (old := rows.get(str(candidate.id))) and old["fingerprint"] == self._build(key)[1]
        }
        for kernel_id, row in rows.items():
            row["benchmark"] = self.name
            mark(row, is_current=kernel_id in current)
        for kernel_id, key in current.items():
            row = rows[kernel_id]
            for name in [name for name in row if "." in name]:
                del row[name]
            row |= self._described(self._candidates[key])
            time = time_us(row)
            if key not in self.waiting or (not time and self._pending.request.retry_failed):
                continue
            self.waiting.remove(key)
            if is_unverified(row):
                self.unverified.add(key)
            elif time:
                self._best_us = min(time, self._best_us or time)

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
        return {
            "benchmark": self.name,
            "device": self._pending.device_kind.product,
            "engine": candidate.engine,
            "kernel": candidate.kernel,
            "problem": self.problem,
            "kernel_id": str(candidate.id),
            **measured(outcome),
            "fingerprint": self._fingerprints[key],
            **self._described(candidate),
        }

    def _described(self, candidate: Candidate) -> Row:
        row = {"workspace_bytes": candidate.workspace_bytes, **table_row(candidate)}
        # Training tells kernels apart by this column.
        return row | {"kernel": str(candidate.id)} if self._names[candidate.engine, candidate.kernel] > 1 else row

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
        self._table = table
        self._index = PackIndex(request.engines, device_kind.target.arch)
        # Kernels that are not allowed are selected too, to tell whether their rows still hold.
        packs = [pack for engine in request.engines for pack in engine.packs]
        self._relaxations = frozenset(name for pack in packs for name in pack.relaxations)
        # The rows that have not been checked against the kernels yet, by problem and kernel id.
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

    @property
    def unprepared(self) -> int:
        return len(self._new) + len(self._known)

    def __bool__(self) -> bool:
        return bool(self.lost or self.unprepared or self._rows)

    def prepare_next(self) -> PendingProblem | None:
        """The next problem, or None if that one needs nothing."""
        return self._prepare(self._new.popleft()) if self._new else self._prepare_known()

    def check_remaining_rows(self) -> int:
        """Marks the stale rows of the problems that were not reached. Returns how many of those lack a row."""
        unfinished = 0
        while self._known or self._rows:
            problem = self._prepare_known()
            unfinished += bool(problem and problem.waiting)
        return unfinished

    def _prepare_known(self) -> PendingProblem | None:
        if self._known:
            return self._prepare(self._known.popleft())
        # This one is from an earlier run. Its rows are trained on, so they are checked, but none is added.
        file, rows = self._rows.popitem()
        if (graph := self._table.stored(file)) is None:
            return None
        problem = self._selected(next(iter(rows.values()))["benchmark"], graph)
        problem.reuse(rows)
        problem.waiting.clear()
        return problem if problem.unverified else None

    def _prepare(self, benchmark: Benchmark) -> PendingProblem | None:
        problem = self._selected(benchmark.name, benchmark.graph)
        # A row of a shape table may have the graph of another row, or of a file.
        if problem.problem in self._prepared:
            return None
        self._prepared.add(problem.problem)
        problem.reuse(self._rows.pop(problem.problem, {}))
        if problem.is_declined:
            self.declined.append(problem.name)
        elif not problem.waiting:
            self.reused += 1
        # Where the outputs are empty, nothing is launched.
        launches = any(y.numel for y in problem.graph.outputs)
        return problem if launches and (problem.waiting or problem.unverified) else None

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
