"""What boosting aims at when it learns to rank the kernels of each problem."""

from collections.abc import Callable

import numpy as np

from uhd.models.forest import Floats
from uhd.training.contests import Contests

# From the scores so far, to each row's gradient and curvature.
Gradient = Callable[[Floats, object], tuple[Floats, Floats]]

_LOG_SHARE = 0.05
# How quickly a row's weight falls as its kernel drops behind the leader.
_FOCUS = 3
_WEIGHT_PER_SLOWDOWN, _MOST_SLOWDOWN = 0.005, 1e4
_NOISE = 1e-4


def merit(efficiency: Floats) -> Floats:
    """The target. Efficiency tells the contenders apart, and a little of its logarithm tells slow from ruinous."""
    logs: Floats = np.log(efficiency.clip(1 / _MOST_SLOWDOWN))
    return efficiency + _LOG_SHARE * logs


def ranking_gradient(entries: Contests, start: Floats, seed: int) -> Gradient:
    """Weighted least squares on differences within a contest. Scores add to `start`."""
    rows, contest, efficiency = entries
    target, random = merit(efficiency), np.random.default_rng(seed)
    starts = np.flatnonzero(np.diff(contest, prepend=-1))
    risk = _WEIGHT_PER_SLOWDOWN / efficiency.clip(1 / _MOST_SLOWDOWN)

    def gradient(grown: Floats, _: object) -> tuple[Floats, Floats]:
        scores = (start + grown)[rows]
        lag = np.minimum(np.maximum.reduceat(scores, starts)[contest] - scores, 1 - target)
        weight, error = np.exp(-_FOCUS * lag) + risk, scores - target
        error -= (np.bincount(contest, weight * error) / np.bincount(contest, weight))[contest]
        # A feature of the problem gains exactly nothing at the root, and LightGBM would then drop it for the whole
        # tree. Two kernels that win equally often offer no first split either. A trace of noise cures both.
        slope = weight * (error + random.normal(0, _NOISE, len(error)))
        return np.bincount(rows, slope, len(start)), np.bincount(rows, weight, len(start))  # type: ignore[return-value]

    return gradient
