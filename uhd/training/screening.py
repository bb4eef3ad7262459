"""Which kernels are not worth timing, by a rough model of the timings so far that knows how far off it can be."""

import hashlib
from collections import Counter, deque
from collections.abc import Collection, Hashable, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from uhd.models.forest import Floats, Forest, Indices, Mask
from uhd.training.contests import allowances, contests
from uhd.training.fitting import FittingJob

# One problem in so many has every kernel timed. Those correct the model, and are what a report can be honest about.
SAMPLE_ONE_IN = 10

_FEWEST_WHOLE_PROBLEMS = 24
_MOST_PROBLEMS = 4000
# A kernel is timed until the model has seen it so often.
_FEWEST_TIMINGS = 12
# The model is fitted again when this share of the problems is new to it.
_NEW_SHARE = 0.2
_TREES, _LEAVES, _FOLDS = 40, 31, 3
# How far behind the leader's a score may be. The least one is taken at which the best timed kernel
# is on average within `_LOSS` of the best, on problems that the model has not seen.
_MARGINS = (0.1, 0.125, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.7, 1, np.inf)
_LOSS = 0.003
_ABSENT = -1


class Entrant(NamedTuple):
    """A kernel on one problem. `cells` are its row of a timing table, and `formula` is the engine's own score."""

    kernel: Hashable
    relaxations: frozenset[str]
    cells: Mapping[str, object]
    formula: float | None


class Lesson(NamedTuple):
    """The timed kernels of one problem. It `is_whole` if no forecast had a say in which those were."""

    kernels: list[Hashable]
    relaxations: list[frozenset[str]]
    rows: Floats
    efficiency: Floats
    is_whole: bool


class Forecast(NamedTuple):
    """A fitted model, the kernels that it has seen often enough, and how far behind a kernel is sure to lose."""

    forest: Forest
    known: frozenset[Hashable]
    margin: float
    needs_formula: bool


class Screen:
    """What one engine's timings on one kind of device have taught.

    Fitting takes a second or two, so the owner does it aside: `forecast = fit(screen.lessons())`, whenever `is_due`.
    """

    def __init__(self) -> None:
        self.forecast: Forecast | None = None
        self._lessons: deque[Lesson] = deque(maxlen=_MOST_PROBLEMS)
        self._whole = self._new = 0
        # Each feature's place in a row. The formula's score comes first.
        self._columns: dict[Hashable, int] = {"formula": 0}

    @property
    def is_due(self) -> bool:
        return self._whole >= _FEWEST_WHOLE_PROBLEMS and self._new >= _NEW_SHARE * len(self._lessons)

    def learn(self, entrants: Sequence[Entrant], times: Sequence[float], is_whole: bool) -> None:
        if len(entrants) > 1:
            kernels, relaxations = [each.kernel for each in entrants], [each.relaxations for each in entrants]
            efficiency = min(times) / np.array(times)
            self._lessons.append(Lesson(kernels, relaxations, self._rows(entrants), efficiency, is_whole))
            self._whole += is_whole
            self._new += 1

    def lessons(self) -> list[Lesson]:
        self._new = 0
        return list(self._lessons)

    def losers(self, entrants: Sequence[Entrant], failed: Collection[Hashable] = ()) -> list[bool]:
        """Whether each of a problem's kernels is sure to lose. None counts as losing to one that has `failed`."""
        if not (forecast := self.forecast):
            return [False] * len(entrants)
        rows = self._rows(entrants)
        scores = forecast.forest.predict(rows[:, : forecast.forest.feature_count])
        is_known = np.array([each.kernel in forecast.known for each in entrants])
        is_known &= (rows[:, 0] > 0) | (not forecast.needs_formula)
        may_lead = is_known & [each.kernel not in failed for each in entrants]
        lags = _lags(scores, [each.relaxations for each in entrants], may_lead)
        return list(map(bool, is_known & (lags > forecast.margin)))

    def _rows(self, entrants: Sequence[Entrant]) -> Floats:
        columns, found = self._columns, []
        for entrant in entrants:
            numbers = {0: entrant.formula or _ABSENT}
            for name, cell in entrant.cells.items():
                if "." not in name or cell is None:
                    continue
                for index, item in enumerate(cell if isinstance(cell, tuple | list) else (cell,)):
                    if isinstance(item, str):
                        numbers[columns.setdefault((name, item), len(columns))] = 1
                    elif isinstance(item, int | float):
                        numbers[columns.setdefault((name, index), len(columns))] = item
            found.append(numbers)
        rows = np.full((len(found), len(columns)), float(_ABSENT))
        for row, numbers in zip(rows, found, strict=True):
            row[list(numbers)] = list(numbers.values())
        rows[~np.isfinite(rows)] = _ABSENT
        return rows


def is_sampled(problem: str) -> bool:
    """Whether every kernel is timed on the problem. It depends on nothing else, so every run agrees."""
    return int.from_bytes(hashlib.sha256(problem.encode()).digest()[-4:]) % SAMPLE_ONE_IN == 0


def fit(lessons: Sequence[Lesson]) -> Forecast:
    width = max(each.rows.shape[1] for each in lessons)
    rows = np.concatenate(
        [np.pad(each.rows, ((0, 0), (0, width - each.rows.shape[1])), constant_values=_ABSENT) for each in lessons]
    )
    problem = np.repeat(np.arange(len(lessons)), [len(each.kernels) for each in lessons])
    efficiency = np.concatenate([each.efficiency for each in lessons])
    relaxations = [own for each in lessons for own in each.relaxations]
    kernels = [kernel for each in lessons for kernel in each.kernels]
    known = frozenset(kernel for kernel, count in Counter(kernels).items() if count >= _FEWEST_TIMINGS)
    needs_formula = bool(rows[:, 0].min() > 0)
    job = FittingJob(
        rows, efficiency, problem, np.ones(width), _TREES, _LEAVES, 0, 0 if needs_formula else None, relaxations
    )

    def forest(seen: Mask) -> Forest:
        return Forest(job.grow(seen, np.arange(width), _TREES).trees, width)

    is_whole = np.array([each.is_whole for each in lessons])
    fold = np.where(is_whole, is_whole.cumsum() % _FOLDS, -1)[problem]
    scores = np.zeros(len(rows))
    for number in np.unique(fold[fold >= 0]):
        scores[fold == number] = forest(fold != number).predict(rows[fold == number])
    whole, is_known = fold >= 0, np.array([kernel in known for kernel in kernels])
    margin = _margin(scores[whole], efficiency[whole], problem[whole], [*compress(relaxations, whole)], is_known[whole])
    return Forecast(forest(problem >= 0), known, margin, needs_formula)


def _margin(
    scores: Floats, efficiency: Floats, problem: Indices, relaxations: Sequence[frozenset[str]], is_known: Mask
) -> float:
    if not len(problem):
        return np.inf
    lags = np.zeros(len(problem))
    for rows in np.split(np.arange(len(problem)), np.flatnonzero(np.diff(problem)) + 1):
        lags[rows] = _lags(scores[rows], [relaxations[row] for row in rows], is_known[rows]) * is_known[rows]
    entries = contests(efficiency, problem, relaxations)
    starts = np.flatnonzero(np.diff(entries.number, prepend=-1))
    bests = (np.maximum.reduceat(entries.efficiency * (lags[entries.rows] <= each), starts) for each in _MARGINS)
    return next(margin for margin, best in zip(_MARGINS, bests, strict=True) if -np.log(best).mean() <= _LOSS)


def _lags(scores: Floats, relaxations: Sequence[frozenset[str]], may_lead: Mask) -> Floats:
    """How far each kernel is behind, for the caller who suits it best. The runner-up counts as level."""
    lags = np.full(len(scores), np.inf)
    for is_allowed in allowances(relaxations):
        leaders = np.sort(scores[is_allowed & may_lead])[-2:]
        behind = np.where(scores >= leaders[0], 0, leaders[-1] - scores) if len(leaders) else 0 * scores
        lags[is_allowed] = np.minimum(lags, behind)[is_allowed]
    return lags
