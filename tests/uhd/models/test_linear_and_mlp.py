"""The files of these tests are written by flatc."""

import math
import random
from contextlib import suppress

import numpy as np
import pytest

from tests.uhd.models.ranked import Ranked
from uhd.errors import ModelError
from uhd.models.linear_model import LinearModel
from uhd.models.mlp_model import MlpModel

pytestmark = pytest.mark.filterwarnings("error")

# The features are a size, a block and a family.
TERM = {"feature": 0, "mean": 4, "scale": 2, "lo": -1, "hi": 3}
CONFIG = {"key": [64, 0], "coefficients": [1, 0.5, 0], "floor": 0.75}
LINEAR = {
    "num_features": 3,
    "key_features": [1, 2],
    "family_features": [2],
    "basis": [TERM, {"feature": 0, "transform": 1, "hi": 9}],
    "configs": [CONFIG],
    "families": [{"key": [0], "coefficients": [10, 0, 1]}],
    "global": {"coefficients": [100, 1, 0]},
}
HIDDEN = {"inputs": 3, "outputs": 2, "weights": [1, 2, 50, -1, 0.5, 50], "biases": [0, 1]}
LAST = {"inputs": 2, "outputs": 1, "weights": [3, -2], "biases": [0.25]}
MLP = {
    "num_features": 3,
    "metric": "time",
    "inputs": [{"feature": 1, "mean": 1, "scale": 2}, {"feature": 0}],
    "missing_flags": [2],
    "networks": [
        {"layers": [HIDDEN, LAST]},
        {"layers": [{"inputs": 3, "outputs": 1, "weights": [-1, 0, 7], "biases": [0]}]},
    ],
    "target_mean": 1,
    "target_scale": 0.5,
}
ROOTS = {LinearModel: ("LinearModel", "HLIN"), MlpModel: ("MlpModel", "HMLP")}
BASES = {LinearModel: LINEAR, MlpModel: MLP}
LOG_TIME = {"metric": "time", "calibrated": True, "transform": "log"}


@pytest.fixture
def written(flatc):
    return lambda kind, **changes: flatc(BASES[kind] | changes, *ROOTS[kind])


def by_hand(size, block):
    a, b = (math.log(1 + block) - 1) / 2, math.copysign(math.log(1 + abs(size)), size)
    first, second = (x / (1 + math.exp(-x)) for x in (a + 2 * b, -a + 0.5 * b + 1))
    return 1 + 0.5 * ((3 * first - 2 * second + 0.25) - a) / 2


def test_a_linear_model_scores_by_config_then_family_then_its_global_entry(written):
    expected = {
        (6, 64, 0): 1.5,
        (8, 64, -0.0): 2,
        (1e9, 64, 0): 2.5,
        (0, 64, 0): 0.75,
        (7, 128, 0): 10 + math.log(8),
        (-5, 128, 0): 10,
        (-5, 64, 1): 99,
        (math.inf, 64, 1): 103,
    }
    scores = LinearModel(written(LinearModel)).predict(np.array(list(expected)))
    assert scores.tolist() == pytest.approx(list(expected.values()))


def test_a_linear_model_needs_only_its_global_entry(flatc):
    model = LinearModel(flatc({"num_features": 1, "global": {"coefficients": [2]}}, *ROOTS[LinearModel]))
    assert model.predict(np.zeros((2, 1))).tolist() == [2, 2]


def test_an_mlp_model_averages_its_networks(written):
    model, rows = MlpModel(written(MlpModel)), [(24, 64), (-3, 0), (0, 1e9)]
    scores = model.predict(np.array([[*row, 5] for row in rows]))
    assert scores.tolist() == pytest.approx([by_hand(*row) for row in rows], rel=1e-5)
    with pytest.raises(ModelError, match="infinite"):
        model.predict(np.array([[np.inf, 0, 0]]))


def network(*layers):
    return {"networks": [{"layers": list(layers)}]}


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        (LinearModel, {"basis": [TERM, TERM | {"feature": 3}]}, "basis term reads a feature outside the 3"),
        (LinearModel, {"basis": [TERM, TERM | {"transform": 2}]}, "unknown transform 2"),
        (LinearModel, {"basis": [TERM, TERM | {"mean": "nan"}]}, "mean of a basis term is not finite"),
        (LinearModel, {"basis": [TERM, TERM | {"scale": 0}]}, "positive scale"),
        (LinearModel, {"basis": [TERM, TERM | {"lo": 4}]}, "at most its hi"),
        (LinearModel, {"basis": [TERM]}, "needs 2 coefficients"),
        (LinearModel, {"key_features": [1, -1]}, "config reads a feature outside"),
        (LinearModel, {"key_features": [1]}, "one number for each of its 1"),
        (LinearModel, {"key_features": [1] * 4097}, "limit is 4,096"),
        (LinearModel, {"family_features": []}, "no features to tell them apart"),
        (LinearModel, {"configs": [CONFIG, CONFIG]}, "repeats the key"),
        (LinearModel, {"configs": [CONFIG | {"floor": "inf"}]}, "floor of an entry is not finite"),
        (LinearModel, {"global": {"coefficients": [0, 0, "inf"]}}, "coefficient is not finite"),
        (LinearModel, {"global": None}, "no global entry"),
        (MlpModel, {"inputs": [], "missing_flags": []}, "0 inputs"),
        (MlpModel, {"missing_flags": [0] * 511}, "513 inputs"),
        (MlpModel, {"missing_flags": [3]}, "flag reads a feature outside"),
        (MlpModel, {"num_features": 1}, "input reads a feature outside"),
        (MlpModel, {"target_scale": 0}, "not positive"),
        (MlpModel, {"target_mean": "inf"}, "not finite"),
        (MlpModel, {"networks": []}, "no network"),
        (MlpModel, network(), "one output"),
        (MlpModel, network(HIDDEN), "one output"),
        (MlpModel, network(LAST), "takes 2 inputs, but is given 3"),
        (MlpModel, network(*[HIDDEN] * 9), "limit is 8"),
        (MlpModel, network(HIDDEN | {"outputs": 513}), "513 outputs"),
        (MlpModel, network(HIDDEN, LAST | {"weights": [1]}), "needs 2 weights"),
        (MlpModel, network(HIDDEN, LAST | {"biases": ["nan"]}), "bias is not finite"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_faulty_model_is_refused(written, kind, changes, cause):
    with pytest.raises(ModelError, match=cause):
        kind(written(kind, **changes))


@pytest.mark.parametrize("kind", ROOTS)
def test_a_damaged_file_is_refused_or_scores_every_row(written, kind):
    chance, data, scored = random.Random(0), written(kind), 0
    for _ in range(500):
        damaged = bytearray(data[: chance.choice([len(data)] * 9 + [chance.randrange(1, len(data))])])
        for _ in range(chance.randint(1, 3)):
            damaged[chance.randrange(len(damaged))] = chance.choice([0, 1, 127, 128, 255, chance.randrange(256)])
        with suppress(ModelError):
            if (model := kind(bytes(damaged))).feature_count == 3:
                assert model.predict(np.array([[6.0, 64, 0], [-1, 0, 1]])).shape == (2,)
                scored += 1
    assert 25 < scored < 475


@pytest.fixture
def ranked_by(written, tmp_path):
    def make(adapter, kind, **members):
        engine, signature = Ranked(tmp_path / "engine"), ["$x.numel", "$kernel.block", {"-": ["$x.rank", 2]}]
        engine.rank_by_file(adapter, signature, lambda _, contract: written(kind, features_hash=contract), **members)
        return engine

    return make


def test_a_linear_model_ranks_the_least_slowdown_first(ranked_by):
    engine = ranked_by("linear_data", LinearModel, objective="min")
    of_family = pytest.approx(10 + math.log(25))
    assert engine.scores() == [("b64", 2.5), ("b128", of_family), ("b256", of_family)]
    assert engine.faults() == []


def test_an_mlp_model_gives_its_metric(ranked_by):
    engine = ranked_by("mlp_data", MlpModel, score=LOG_TIME)
    times = {f"b{block}": pytest.approx(math.exp(by_hand(24, block)), rel=1e-5) for block in (64, 128, 256)}
    assert dict(engine.scores()) == times
    assert engine.faults() == []


@pytest.mark.parametrize(
    ("adapter", "kind", "members", "cause"),
    [
        ("linear_data", LinearModel, {}, 'needs "objective": "min"'),
        ("linear_data", LinearModel, {"objective": "min", "score": LOG_TIME}, 'has no "metric"'),
        ("linear_data", MlpModel, {"objective": "min"}, "identifier is not HLIN"),
        ("mlp_data", MlpModel, {"score": {"metric": "time"}}, '"transform": "log"'),
        ("mlp_data", MlpModel, {"score": LOG_TIME | {"metric": "tflops"}}, 'predicts "time", but'),
    ],
)
def test_a_uhd_that_would_misread_the_scores_is_refused(ranked_by, adapter, kind, members, cause):
    assert any(cause in fault for fault in ranked_by(adapter, kind, **members).faults())
