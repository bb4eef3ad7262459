"""How the quality of a model grows with the share of kernels timed, by replaying the stored tables. Needs no GPU.

python -m benchmarks.screening [--folds 5]

Each fold of the problems is held out in turn. The others are tuned as `ukd autotune` would, or with a fixed margin,
or by timing all on fewer problems. The model is judged against the best of all kernels, timed or not.
"""

import argparse
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.measure import print_table
from ingestor import Library
from ingestor.autotune.training import engine_info
from uhd.timings.table import read_timings
from uhd.training import screening
from uhd.training.fitting import FOLDS, FittingJob, folds
from uhd.training.quality import Quality, picks
from uhd.training.train import RANKER_LEAVES, groups, inputs_of

ENGINE = "ukd:conv_fwd"
# With 16 cores, a problem's timings come in after this many more problems were begun.
UNDER_WAY = 18
TREES = 150


def screened(problems, entrants, timings, margin=None):
    """The rows that autotune would time. `problems` has the rows of each, in the order of their turns."""
    screen, timed, under_way = screening.Screen(), [], []
    for rows in problems:
        if screen.is_due:
            forecast = screening.fit(screen.lessons())
            screen.forecast = forecast if margin is None else forecast._replace(margin=margin)
        is_whole = screen.forecast is None or screening.is_sampled(timings.benchmark[rows[0]])
        kept = rows if is_whole else rows[~np.array(screen.losers([entrants[row] for row in rows]))]
        timed += kept.tolist()
        under_way.append(([entrants[row] for row in kept], timings.milliseconds[kept], is_whole))
        if len(under_way) > UNDER_WAY:
            screen.learn(*under_way.pop(0))
    return timed


def first(share, problems, *_):
    return np.concatenate(problems[: round(share * len(problems))])


POLICIES = {
    "Every kernel": partial(first, 1),
    "Every kernel, on half of the problems": partial(first, 0.5),
    "Every kernel, on a quarter of them": partial(first, 0.25),
    "What `autotune` times": screened,
    "The same, with a margin of 0": partial(screened, margin=0),
    "The same, with a margin of 0.3": partial(screened, margin=0.3),
}


def replay(timings, engine, fold_count):
    formula, relaxations = engine.formula(timings, "sm_90"), engine.relaxations(timings)
    inputs, fold = inputs_of(timings, engine, formula), folds(groups(timings), np.ones(len(timings), bool), seed=0)
    cells = [dict(zip(timings.columns, row, strict=True)) for row in zip(*timings.columns.values(), strict=True)]
    entrants = list(map(screening.Entrant, timings.kernel, relaxations, cells, formula[1]))
    problems = np.split(np.arange(len(timings)), timings.starts[1:])
    problems = [problems[number] for number in np.random.default_rng(0).permutation(len(problems))]
    shares, efficiencies = defaultdict(list), defaultdict(list)
    for number in range(fold_count):
        unseen = np.flatnonzero(fold == number)
        for name, policy in POLICIES.items():
            is_timed = np.zeros(len(timings), bool)
            is_timed[policy([rows for rows in problems if fold[rows[0]] != number], entrants, timings)] = True
            # The gradient measures each row against the best of those that were timed.
            settings = (inputs.cost, TREES, RANKER_LEAVES, 0, inputs.formula, relaxations)
            model = FittingJob(inputs.matrix, timings.efficiency, timings.problem, *settings).fit(is_timed, TREES)
            chosen = unseen[picks(timings.problem[unseen], model.predict(inputs.matrix[unseen]))]
            efficiencies[name] += timings.efficiency[chosen].tolist()
            shares[name].append(is_timed[fold != number].mean())
    return {name: (np.mean(shares[name]), Quality.of(np.array(efficiencies[name]))) for name in POLICIES}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folds", type=int, choices=range(1, FOLDS + 1), default=FOLDS)
    fold_count, engine = parser.parse_args().folds, engine_info(Library().engine(ENGINE))
    timings = engine.with_lets(read_timings(sorted(Path(__file__).with_name("timings").glob("tuning_*")), ENGINE))
    rows = [
        [name, f"{share:.0%}", *(f"{each:.3f}" for each in (found.geometric_mean, found.percentile_5, found.worst))]
        for name, (share, found) in replay(timings, engine, fold_count).items()
    ]
    header = ["timed", "share of timings", "geometric mean", "5th percentile", "worst"]
    print_table("Best time / chosen time, on held-out problems", header, rows)


if __name__ == "__main__":
    main()
