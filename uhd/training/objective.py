"""What boosting aims at when it learns to rank the kernels of each problem."""

from collections.abc import Callable

import numpy as np

from uhd.models.forest import Floats, Indices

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


def ranking_gradient(efficiency: Floats, problem: Indices, start: Floats, seed: int) -> Gradient:
    """Weighted least squares on differences within a problem, whose rows are adjacent. Scores add to `start`."""
    target, random = merit(efficiency), np.random.default_rng(seed)
    _, starts, problem = np.unique(problem, return_index=True, return_inverse=True)
    risk = _WEIGHT_PER_SLOWDOWN / efficiency.clip(1 / _MOST_SLOWDOWN)

    def gradient(grown: Floats, _: object) -> tuple[Floats, Floats]:
        scores = start + grown
        lag = np.minimum(np.maximum.reduceat(scores, starts)[problem] - scores, 1 - target)
        weight, error = np.exp(-_FOCUS * lag) + risk, scores - target
        error -= (np.bincount(problem, weight * error) / np.bincount(problem, weight))[problem]
        # A feature of the problem gains exactly nothing at the root, and LightGBM would then drop it for the whole
        # tree. Two kernels that win equally often offer no first split either. A trace of noise cures both.
        return weight * (error + random.normal(0, _NOISE, len(error))), weight

    return gradient
