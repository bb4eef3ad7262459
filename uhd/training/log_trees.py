"""A multiple of a feature's logarithm, as trees. It lets boosting start from a formula's scores."""

import numpy as np

from uhd.models.forest import Floats, Indices, Tree
from uhd.models.tree_model import from_splits

_TREES = 12
_LEAVES = 63
# How far past the values that were seen the steps go on.
_REACH = 8


def logarithm_as_trees(
    feature: int, values: Floats, target: Floats, problem: Indices, limits: tuple[float, float]
) -> list[Tree]:
    """Trees that sum to the multiple, within limits, that best explains how the target differs in each problem.

    The trees' steps are staggered, so that their sum has steps of a few percent.
    """
    logs = np.log(values)
    spread = logs - (np.bincount(problem, logs) / np.bincount(problem).clip(1))[problem]
    slope = np.clip((spread * target).sum() / ((spread * spread).sum() + 1e-6), *limits)
    ends = np.linspace(logs.min() - np.log(_REACH), logs.max() + np.log(_REACH), _TREES * _LEAVES)
    step, left, right = np.array(_splits(0, _LEAVES, 0)).T
    return [
        from_splits(np.full(len(step), feature), np.exp(own[step]), left, right, slope * (own - logs.mean()) / _TREES)
        for own in ends.reshape(_LEAVES, _TREES).T
    ]


def _splits(first: int, end: int, index: int) -> list[tuple[int, int, int]]:
    """A balanced tree over a range of leaves, numbered from `index`: each split's last left leaf, and children."""
    if end - first == 1:
        return []
    middle = (first + end) // 2
    low, high = _splits(first, middle, index + 1), _splits(middle, end, index + middle - first)
    return [(middle - 1, index + 1 if low else ~first, index + middle - first if high else ~middle), *low, *high]
