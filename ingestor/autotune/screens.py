"""Decides what not to time on one kind of device. Models are fitted in a child process, and nothing waits for one."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from uuid import UUID

from ingestor.autotune.table import KEEPS_FAILING, SURE_TO_LOSE, Row, is_failure, is_unverified, time_us
from ingestor.autotune.training import table_row
from ingestor.backends.child import Child
from ingestor.selection.catalog import Candidate
from uhd.errors import ModelError
from uhd.training import screening
from uhd.training.screening import Entrant, Forecast, Screen
from umd.files.errors import UkdError

_FIT_SECONDS = 600
# Each of these costs a new worker. A kernel is given up after so many, if most of its tries end that way.
_DAMAGING = ("crash", "hang", "fault", "out_of_bounds")
_MOST_DAMAGE = 3


class Screens:
    """A screen for each engine. `error` says why a model could not be fitted, after which no other is tried."""

    def __init__(self, allow_unverified: bool) -> None:
        self.error: str | None = None
        self._allow_unverified = allow_unverified
        self._screens: dict[str, Screen] = defaultdict(Screen)
        self._fits: dict[str, Future[Forecast]] = {}
        self._child, self._thread = Child(screening.__name__), ThreadPoolExecutor(1)
        self._failed: set[UUID] = set()
        self._tries, self._damage = Counter[UUID](), Counter[UUID]()

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._child.close()

    def learn(self, rows: Mapping[Candidate, Row], is_whole: bool) -> None:
        """Takes the rows of the kernels that were tried on one problem."""
        timed: dict[str, dict[Candidate, float]] = defaultdict(dict)
        for candidate, row in rows.items():
            self._tries[candidate.id] += 1
            self._damage[candidate.id] += row["validation"].startswith(_DAMAGING)
            if is_failure(row):
                self._failed.add(candidate.id)
            elif (time := time_us(row)) and (self._allow_unverified or not is_unverified(row)):
                timed[candidate.engine][candidate] = time
        for engine, times in timed.items():
            entrants = [_entrant(candidate, rows[candidate]) for candidate in times]
            self._screens[engine].learn(entrants, list(times.values()), is_whole)

    def given_up(self, candidates: Mapping[int, Candidate]) -> dict[int, str]:
        return {
            key: KEEPS_FAILING
            for key, each in candidates.items()
            if self._damage[each.id] >= max(_MOST_DAMAGE, self._tries[each.id] / 2)
        }

    def losers(self, candidates: Mapping[int, Candidate]) -> dict[int, str] | None:
        """Those of a problem's candidates that are sure to lose, or None if none of their engines has a model yet."""
        found: dict[int, str] | None = None
        for engine in {each.engine for each in candidates.values()}:
            if (screen := self._refreshed(engine)).forecast:
                own = {
                    key: _entrant(each, table_row(each)) for key, each in candidates.items() if each.engine == engine
                }
                verdicts = zip(own, screen.losers(list(own.values()), self._failed), strict=True)
                found = (found or {}) | {key: SURE_TO_LOSE for key, loses in verdicts if loses}
        return found

    def _refreshed(self, engine: str) -> Screen:
        screen = self._screens[engine]
        if screen.is_due and engine not in self._fits and not self.error:
            self._fits[engine] = self._thread.submit(self._child.call, _FIT_SECONDS, screening.fit, screen.lessons())
        if engine in self._fits and self._fits[engine].done():
            try:
                screen.forecast = self._fits.pop(engine).result()
            except (UkdError, OSError, MemoryError) as error:
                self.error = str(error) or "out of memory"
        return screen


def _entrant(candidate: Candidate, cells: Row) -> Entrant:
    catalog, match, score = candidate.catalog, candidate.match, None
    chain = catalog.index.ranker(catalog.engine).chain("sort_kernel_catalog", catalog.query.target.arch)
    if formula := next((each for each in chain if each.uhd.formula), None):
        with suppress(ModelError):
            (score,) = formula.scorer(match.pack.checker, [candidate.definition.metadata])(match.binding)
    return Entrant(candidate.id, candidate.relaxations, cells, score)
