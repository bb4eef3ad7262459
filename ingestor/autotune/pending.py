"""What is left to measure on one kind of device, and in which order."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, zip_longest

from ingestor.autotune.station import Job
from ingestor.autotune.table import Row, Table, mark, measured, problem_of, time_us
from ingestor.autotune.training import table_row
from ingestor.loading.engine import Engine
from ingestor.problems.reading import Benchmark
from ingestor.recipe import Recipe
from ingestor.selection.catalog import Candidate, Selection, Sieves
from ingestor.selection.filtering import Query
from ingestor.trial import Outcome
from ingestor.trial.fingerprints import Fingerprints, Rig
from umd.files.errors import UkdError

_UNBUILDABLE = "unbuildable"


class Task:
    """One problem. `wanted` has the candidates that are to be measured, and `waiting` those with no outcome yet."""

    def __init__(self, benchmark: Benchmark, selection: Selection, agenda: "Agenda") -> None:
        self.name, self.graph = benchmark
        self.problem = problem_of(self.graph)
        self.engines = tuple(sorted(catalog.engine.name for catalog in selection.catalogs))
        self.wanted = dict(enumerate(selection.candidates))
        self.waiting = set(self.wanted)
        self.best_us: float | None = None
        self.losses = 0
        self._agenda = agenda
        self._names = Counter((candidate.engine, candidate.kernel) for candidate in selection.candidates)
        self._fingerprints: dict[int, str] = {}

    def reuse(self, rows: dict[str, Row], retry_failed: bool) -> None:
        """Takes the rows that still hold out of `rows`, which are by kernel id, and renews their features."""
        for key, candidate in list(self.wanted.items()):
            row = rows.get(str(candidate.id))
            if row is None or row["fingerprint"] != self._build(key)[1]:
                continue
            mark(rows.pop(str(candidate.id)), is_current=True)
            for name in [name for name in row if "." in name]:
                del row[name]
            row |= {"benchmark": self.name, **self._described(candidate)}
            if time := time_us(row):
                self.best_us = min(time, self.best_us or time)
            if time or not retry_failed:
                del self.wanted[key]
                self.waiting.remove(key)

    def job(self) -> tuple[Job, dict[int, Outcome]]:
        """Also gives the outcomes of the candidates that have no recipe."""
        built = {key: self._build(key)[0] for key in sorted(self.waiting)}
        recipes = {key: recipe for key, recipe in built.items() if isinstance(recipe, Recipe)}
        sources = {launch.code.path for recipe in recipes.values() for launch in recipe.launches}
        files = frozenset(file for source in sources for file in self._agenda.fingerprint.files[source])
        refusals = {key: outcome for key, outcome in built.items() if isinstance(outcome, Outcome)}
        return Job(recipes, self.best_us, files), refusals

    def row(self, key: int, outcome: Outcome) -> Row:
        """The fingerprint follows all that was measured, so a row that is cut short is never reused."""
        candidate = self.wanted[key]
        return {
            "benchmark": self.name,
            "device": self._agenda.rig.product,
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
        built: Recipe | Outcome
        try:
            built = self.wanted[key].recipe()
            self._fingerprints[key] = self._agenda.fingerprint(built)
        except UkdError as error:
            built, self._fingerprints[key] = Outcome("refused", str(error)), _UNBUILDABLE
        return built, self._fingerprints[key]


class Agenda:
    """Making one also marks the table's stale rows. `declined` has the problems that no kernel applies to."""

    def __init__(
        self, rig: Rig, engines: Sequence[Engine], benchmarks: Iterable[Benchmark], table: Table, retry_failed: bool
    ) -> None:
        self.rig, self.fingerprint = rig, Fingerprints(rig)
        self._sieves = Sieves(engines, rig.target.arch)
        self._rows: dict[str, dict[str, Row]] = defaultdict(dict)
        names = {engine.name for engine in engines}
        for row in table.rows.values():
            if row["device"] == rig.product and row["engine"] in names:
                self._rows[row["problem"]][row["kernel_id"]] = row
        given = {problem_of(benchmark.graph): benchmark for benchmark in benchmarks}
        for benchmark in table.stored(given):
            self._task(benchmark, retry_failed)
        tasks = [self._task(benchmark, retry_failed) for benchmark in given.values()]
        self.declined = [task.name for task in tasks if not task.engines]
        self.finished = sum(not task.waiting for task in tasks if task.engines)
        # Where the outputs are empty, nothing is launched.
        self.tasks = list(_fairly(t for t in tasks if t.waiting and any(y.numel for y in t.graph.outputs)))

    def _task(self, benchmark: Benchmark, retry_failed: bool) -> Task:
        selection = self._sieves.select(Query(benchmark.graph, self.rig.target, {}, None), None, "estimate")
        task = Task(benchmark, selection, self)
        rows = self._rows.pop(task.problem, {})
        task.reuse(rows, retry_failed)
        for row in rows.values():
            row["benchmark"] = task.name
            mark(row, is_current=False)
        return task


def _fairly(tasks: Iterable[Task]) -> Iterator[Task]:
    """Engines take turns, each with its problems in the order of their hashes: any start of that is a fair sample."""
    by_engines = defaultdict(list)
    for task in sorted(tasks, key=lambda task: task.problem):
        by_engines[task.engines].append(task)
    return filter(None, chain.from_iterable(zip_longest(*by_engines.values())))
