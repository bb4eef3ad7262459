import random

import numpy as np

from uhd.training.contests import contests
from uhd.training.screening import Entrant, Screen, fit

EXACT, TF32, WINOGRAD = frozenset(), frozenset({"tf32"}), frozenset({"winograd"})


def test_allowing_less_is_a_contest_of_its_own_only_where_another_kernel_wins():
    efficiency, problem = np.array([1, 0.5, 0.25, 0.2, 0.5, 1]), np.array([0, 0, 0, 0, 1, 1])
    rows, number, within = contests(efficiency, problem, [TF32, WINOGRAD, EXACT, EXACT, TF32, EXACT])
    found = [dict(zip(rows[number == each], within[number == each], strict=True)) for each in np.unique(number)]
    assert found == [{0: 1, 1: 0.5, 2: 0.25, 3: 0.2}, {4: 0.5, 5: 1}, {1: 1, 2: 0.5, 3: 0.4}, {2: 1, 3: 0.8}]


def entrants(size):
    return [Entrant(tile, EXACT, {"x.dims": (size, 3), "kernel.tile": tile}, None) for tile in range(6)]


def taught(time):
    screen = Screen()
    for size in range(40):
        screen.learn(entrants(size), [time(tile) for tile in range(6)], is_whole=True)
    screen.forecast = fit(screen.lessons())
    return screen


def test_a_screen_is_sure_only_of_what_it_can_predict():
    chance = random.Random(0)
    assert taught(lambda tile: 1 + tile).losers(entrants(7)) == [False] * 2 + [True] * 4
    guessing = taught(lambda tile: chance.uniform(1, 4))
    assert np.mean([guessing.losers(entrants(size)) for size in range(40, 50)]) < 0.2


def test_no_kernel_loses_to_one_that_failed():
    assert taught(lambda tile: 1 + tile).losers(entrants(7), failed={0, 1})[:4] == [False] * 4
