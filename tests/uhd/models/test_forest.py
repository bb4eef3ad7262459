"""The tree evaluator against LightGBM's, bit for bit."""

from functools import cache

import lightgbm
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from uhd.errors import TrainingError
from uhd.models.forest import Scorer
from uhd.models.tree_model import TreeModel, write_trees
from uhd.training.boosting import trees_of

FEATURES = 6
# LightGBM reads a magnitude up to this as zero, which the model file cannot say.
ZERO = float(np.float32(1e-35))


@cache
def trained(leaves):
    random = np.random.default_rng(leaves)
    rows = random.normal(size=(1500, FEATURES)) * 10.0 ** np.arange(-3, 3)
    rows[:, 4] = rows[:, 4].round()
    target = np.sin(rows / rows.std(axis=0) * 2).sum(axis=1) if leaves > 1 else np.full(len(rows), 0.3)
    options = {"num_leaves": max(leaves, 2), "min_data_in_leaf": 1, "num_threads": 1, "verbose": -1}
    booster = lightgbm.train(options, lightgbm.Dataset(rows, target), 20)
    trees = trees_of(booster)
    assert max(len(tree.left) for tree in trees) == 2 * leaves - 1
    return booster, trees, TreeModel(write_trees(trees, FEATURES, "")).forest


def values_of(trees, feature):
    thresholds = np.concatenate(
        [[1.0], *(tree.threshold[(tree.feature == feature) & (tree.left >= 0)] for tree in trees)]
    )
    near = np.concatenate([thresholds, np.nextafter(thresholds, np.inf), np.nextafter(thresholds, -np.inf)])
    values = st.sampled_from(near.tolist()) | st.floats(allow_nan=False)
    return values.map(lambda value: value if abs(value) > ZERO else 0.0)


@pytest.mark.parametrize("leaves", [1, 2, 31, 63, 64, 65, 200])
def test_scores_equal_lightgbms_however_the_features_are_split(leaves):
    booster, trees, forest = trained(leaves)
    row = st.tuples(*(values_of(trees, feature) for feature in range(FEATURES)))

    @settings(max_examples=30)
    @given(st.lists(row, min_size=1, max_size=6), st.lists(st.integers(0, 2), min_size=FEATURES, max_size=FEATURES))
    def check(rows, roles):
        problem, kernel, both = (
            [feature for feature in range(FEATURES) if roles[feature] == role] for role in range(3)
        )
        rows = np.array(rows)
        rows[:, problem] = rows[0, problem]
        catalog = Scorer(forest, kernel, rows[:, kernel], problem, both)
        scores = catalog.score(rows[0, problem].tolist(), rows[:, both] if both else None)
        assert scores.tobytes() == booster.predict(rows, num_threads=1).tobytes()

    check()


@pytest.mark.parametrize("count", [1, 409, 410, 2049])
def test_blocks_of_any_width_add_the_trees_in_order(count):
    booster, _, forest = trained(200)
    rows = np.random.default_rng(0).normal(size=(count, FEATURES)) * 10.0 ** np.arange(-3, 3)
    expected = booster.predict(rows, num_threads=1)
    assert np.array_equal(forest.predict(rows), expected)
    assert np.array_equal(Scorer(forest, range(3), rows[:, :3], (), range(3, 6)).score((), rows[:, 3:]), expected)


def test_categorical_splits_are_refused_rather_than_changed():
    rows = np.arange(400.0)[:, None] % 8
    data = lightgbm.Dataset(rows, rows[:, 0] % 3, categorical_feature=[0])
    booster = lightgbm.train({"verbose": -1, "num_threads": 1, "min_data_per_group": 1}, data, 1)
    with pytest.raises(TrainingError, match="categorical"):
        trees_of(booster)
