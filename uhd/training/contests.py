"""Which rows compete. A caller who allows fewer relaxations chooses among fewer of a problem's kernels."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from uhd.models.forest import Floats, Indices, Mask


class Contests(NamedTuple):
    """Entries, with those of one contest adjacent. A row may enter several."""

    rows: Indices
    number: Indices
    efficiency: Floats


def contests(efficiency: Floats, problem: Indices, relaxations: Sequence[frozenset[str]] | None = None) -> Contests:
    """A contest among all the rows of each problem, and one more wherever allowing less gives another winner."""
    winners: list[Floats] = []
    parts = []
    for is_allowed in allowances(relaxations) if relaxations is not None else [np.ones(len(problem), bool)]:
        best = np.zeros(problem.max() + 1)
        np.maximum.at(best, problem[is_allowed], efficiency[is_allowed])
        is_new = np.all([best > 0, *(best != earlier for earlier in winners)], axis=0)
        rows = np.flatnonzero(is_allowed & is_new[problem])
        parts.append((rows, problem[rows] + len(winners) * len(best), efficiency[rows] / best[problem[rows]]))
        winners.append(best)
    rows, number, within = map(np.concatenate, zip(*parts, strict=True))
    return Contests(rows, np.unique(number, return_inverse=True)[1], within)


def allowances(relaxations: Sequence[frozenset[str]]) -> Iterator[Mask]:
    """The rows that a caller gets by allowing everything, what any one row needs, or nothing. The most come first."""
    needs = set(relaxations)
    for allowed in sorted({frozenset[str]().union(*needs), *needs}, key=lambda each: (-len(each), sorted(each))):
        yield np.array([own <= allowed for own in relaxations], bool)
