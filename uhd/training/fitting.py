"""From a matrix of features to the smallest model that is as good, judged on problems that it has not seen."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np

from uhd.models.forest import Floats, Forest, Indices, Mask, Tree
from uhd.training.boosting import grow
from uhd.training.contests import contests
from uhd.training.log_trees import logarithm_as_trees
from uhd.training.objective import merit, ranking_gradient

FOLDS = 5

_SIZES = (5, 10, 15, 20, 30, 40, 60, 80, 100, 125, 150, 200, 250, 300, 400, 500, 650, 800, 1000, 1500, 2000)
_PILOT_ROUNDS = 60
# A model is as good as the best if its loss is within this share of that one's, or this much above it.
_AS_GOOD_SHARE, _AS_GOOD_MARGIN = 0.03, 1e-4
# Larger tables are judged on fewer folds.
_MOST_ROWS_IN_ALL_FOLDS = 400_000

# Takes the rows that were scored, and their scores.
Loss = Callable[[Indices, Floats], float]


class Fitted(NamedTuple):
    """A fitted model. `features` are the matrix's columns that the trees read, in the trees' numbering."""

    features: Indices
    trees: list[Tree]
    gains: Floats
    # How many trees were not grown, but stand for the formula.
    given: int

    def predict(self, rows: Floats, trees: slice = slice(None)) -> Floats:
        return Forest(self.trees[trees], len(self.features)).predict(rows[:, self.features])


@dataclass(frozen=True)
class FittingJob:
    """The data and settings of one model. `cost` is each feature's share of a ranking's time for features.

    With `problem`, the target is each row's efficiency, and the model ranks the rows of a problem.
    `formula` is the column, if any, that holds a formula's scores. Boosting starts from their logarithm.
    `relaxations` has what each row's kernel needs to have allowed.
    """

    rows: Floats
    target: Floats
    problem: Indices | None
    cost: Floats
    most_trees: int
    leaves: int
    seed: int
    formula: int | None = None
    relaxations: Sequence[frozenset[str]] | None = None

    def run(self, fold: Indices, is_reserved: Mask, loss: Loss) -> tuple[Fitted, Floats]:
        """The model of all folds, and held-out scores: of the reserved rows if there are any, else of the folds."""
        trees, scores = self._cross_validate(fold, loss)
        model = self.fit(fold >= 0, trees)
        if is_reserved.any():
            scores = np.full(len(fold), np.nan)
            scores[is_reserved] = model.predict(self.rows[is_reserved])
        return model, scores

    def fit(self, rows: Mask, trees: int) -> Fitted:
        """A model of these rows, over the features that a short first fit found worth their cost."""
        first_fit = self.grow(rows, np.arange(self.rows.shape[1]), _PILOT_ROUNDS)
        by_worth = np.argsort(-first_fit.gains / self.cost, kind="stable")
        is_kept = (self.cost[by_worth].cumsum() <= 1) & (first_fit.gains[by_worth] > 0)
        is_kept[0] = True
        return self.grow(rows, np.sort(by_worth[is_kept | (by_worth == self.formula)]), trees)

    def _cross_validate(self, fold: Indices, loss: Loss) -> tuple[int, Floats]:
        """The fewest trees that are as good, and each row's score with that many from the model that did not see it."""
        sizes = [*(size for size in _SIZES if size < self.most_trees), self.most_trees]
        scores = np.full((len(sizes), len(fold)), np.nan)

        def score_fold(number: int) -> None:
            model, unseen = self.fit((fold != number) & (fold >= 0), self.most_trees), self.rows[fold == number]
            ends = [model.given + size for size in sizes]
            steps = [model.predict(unseen, trees) for trees in map(slice, [0, *ends], ends)]
            scores[:, fold == number] = np.cumsum(steps, axis=0)

        numbers = np.unique(fold[fold >= 0])[: max(1, _MOST_ROWS_IN_ALL_FOLDS // len(fold))]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(score_fold, numbers))
        scored = np.flatnonzero(np.isin(fold, numbers))
        losses = np.array([loss(scored, each[scored]) for each in scores])
        chosen = (losses <= losses.min() * (1 + _AS_GOOD_SHARE) + _AS_GOOD_MARGIN).argmax()
        return sizes[chosen], scores[chosen]

    def grow(self, rows: Mask, features: Indices, trees: int) -> Fitted:
        matrix, target, gradient = self.rows[np.ix_(rows, features)], self.target[rows], None
        if self.problem is None:
            # A speed grows no faster than the flops, whatever a few problems of nearly one size suggest.
            given, start = self._start(matrix, features, target, np.zeros(len(target), np.intp), (0, 1))
            target = target - start
        else:
            problem, relaxations = self.problem[rows], self.relaxations and list(compress(self.relaxations, rows))
            given, start = self._start(matrix, features, merit(target), problem, (-np.inf, np.inf))
            gradient = ranking_gradient(contests(target, problem, relaxations), start, self.seed)
        grown = grow(matrix, target, gradient, trees, self.leaves, self.seed)
        return Fitted(features, given + grown.trees, grown.gains, len(given))

    def _start(
        self, matrix: Floats, features: Indices, target: Floats, problem: Indices, limits: tuple[float, float]
    ) -> tuple[list[Tree], Floats]:
        """The trees that stand for the formula, if there is one, and their score for each row."""
        if self.formula is None:
            return [], np.zeros(len(target))
        position = int(features.searchsorted(self.formula))
        trees = logarithm_as_trees(position, matrix[:, position], target, problem, limits)
        return trees, Forest(trees, len(features)).predict(matrix)


def folds(group: Indices, takes_part: Mask, seed: int) -> Indices:
    """Each row's fold, or -1 if it takes no part. The rows of a group share one."""
    groups, group_of = np.unique(group[takes_part], return_inverse=True)
    fold = np.full(len(group), -1)
    fold_of_group = np.random.default_rng(seed).permutation(len(groups)) % FOLDS
    fold[takes_part] = fold_of_group[group_of]
    return fold
