"""Growing trees with LightGBM."""

from typing import Any, NamedTuple

import numpy as np

from uhd.errors import TrainingError
from uhd.models.forest import Floats, Tree
from uhd.models.tree_model import from_splits
from uhd.training.objective import Gradient
from umd.files.errors import install_hint

_SETTINGS: dict[str, Any] = {
    "learning_rate": 0.2,
    # Random thresholds smooth over the noise in timings.
    "extra_trees": True,
    "feature_fraction": 0.7,
    "max_bin": 63,
    "min_data_in_bin": 1,
    "feature_pre_filter": False,
    "use_missing": False,
    # With one build of LightGBM, the trees are always the same. Folds run side by side, each on one thread.
    "num_threads": 1,
    "deterministic": True,
    "force_col_wise": True,
    "verbose": -1,
}
_TRIES_PER_TREE = 10


class Grown(NamedTuple):
    trees: list[Tree]
    gains: Floats


def grow(rows: Floats, target: Floats, gradient: Gradient | None, count: int, leaves: int, seed: int) -> Grown:
    """Boosted trees, with each feature's gain. Without a gradient, they fit `target` by least squares."""
    try:
        import lightgbm
    except ImportError:
        raise TrainingError(f"training needs LightGBM; {install_hint('train')}") from None
    if not np.ptp(rows, axis=0).any():
        return Grown([], np.zeros(rows.shape[1]))
    settings = _SETTINGS | {"num_leaves": leaves, "seed": seed, "min_data_in_leaf": int(np.clip(len(rows) // 50, 1, 5))}
    settings["objective"] = "l2" if gradient is None else "none"
    # Random thresholds never fall below a feature's top bin, so a tile of 64 could not be told from one of 128.
    # Negative ranks stand in for the values, which leaves the empty bin for zero at the top.
    values = [np.unique(column) for column in rows.T]
    ranks = np.array(
        [own.searchsorted(column) - len(own) for own, column in zip(values, rows.T, strict=True)], np.float32
    )
    booster = lightgbm.Booster(settings, lightgbm.Dataset(ranks.T, target, params=settings))
    # A round whose random features and thresholds offer no split adds no tree.
    for _ in range(_TRIES_PER_TREE * count):
        if booster.num_trees() == count:
            break
        booster.update(fobj=gradient)
    return Grown(_on_values(trees_of(booster), values), booster.feature_importance("gain"))


def trees_of(booster: Any) -> list[Tree]:
    """A booster's trees, read from LightGBM's text form, which keeps every digit."""
    sections = booster.model_to_string().partition("end of trees")[0].split("\nTree=")[1:]
    return [_tree(dict(line.split("=") for line in section.splitlines()[1:] if line)) for section in sections]


def _tree(fields: dict[str, str]) -> Tree:
    if fields["num_cat"] != "0" or fields["is_linear"] != "0":
        raise TrainingError("a model file cannot hold categorical splits or linear leaves")
    kinds = {"split_feature": int, "threshold": float, "left_child": int, "right_child": int, "leaf_value": float}
    return from_splits(*(np.array(fields[name].split(), kind) for name, kind in kinds.items()))


def _on_values(trees: list[Tree], values: list[Floats]) -> list[Tree]:
    """Moves each threshold from between two ranks to halfway between their values."""
    joined, ends = np.concatenate(values), np.cumsum([len(own) for own in values])
    middles = joined / 2 + np.roll(joined, -1) / 2
    middles = np.where(middles < np.roll(joined, -1), middles, joined)
    return [
        tree._replace(
            threshold=np.where(tree.left < 0, 0, middles[ends[tree.feature] + np.floor(tree.threshold).astype(int)])
        )
        for tree in trees
    ]
