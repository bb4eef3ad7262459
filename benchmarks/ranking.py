"""Scoring a catalog with a tree model: ours beside LightGBM and lleaves, each on one thread.

Every contender starts from feature values. The peers are handed their matrix ready made.
"""

import hashlib

import lightgbm
import lleaves
import numpy as np

from benchmarks.measure import print_table, side_by_side
from ingestor.backends.cache import cache_folder
from uhd.models.forest import Scorer
from uhd.models.tree_model import TreeModel, write_trees
from uhd.training.boosting import trees_of

PROBLEM, KERNEL, MIXED = range(16), range(16, 24), range(24, 28)
ONE_THREAD = {"num_threads": 1, "verbose": -1}


def table(problems, kernels, with_mixed):
    """Each row's problem and kernel, then how full the kernel's tiles are."""
    fill = problems[:, :4] / (np.ceil(problems[:, :4] / kernels[:, :4]) * kernels[:, :4])
    return np.hstack([problems, kernels, fill] if with_mixed else [problems, kernels])


def draw(random, count):
    problems = np.round(2 ** random.uniform(0, 11, (count, len(PROBLEM))))
    return problems, 2.0 ** random.integers(2, 9, (count, len(KERNEL)))


def trained(random, trees, with_mixed):
    problems, kernels = draw(random, 20_000)
    waste = np.log(table(problems, kernels, True)[:, MIXED]).sum(axis=1)
    misfit = np.abs(np.log2(problems[:, :8] * problems[:, 8:]) / 2 - np.log2(kernels)).sum(axis=1)
    rows = lightgbm.Dataset(table(problems, kernels, with_mixed), waste - misfit / 2)
    return lightgbm.train({"num_leaves": 63, **ONE_THREAD}, rows, trees)


def compiled(booster):
    """lleaves takes a minute over 500 trees, so its code is kept for the next run."""
    text = booster.model_to_string()
    path = cache_folder() / "benchmarks" / hashlib.sha256(text.encode()).hexdigest()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    model = lleaves.Model(str(path))
    model.compile(cache=str(path.with_suffix(".o")))
    return model


def time_scorers(booster, native, forest, problems, kernels, with_mixed):
    """Microseconds for each query. Problems take turns, as they do in use: a repeated one is never ranked again."""
    tables = [table(problem[None].repeat(len(kernels), 0), kernels, with_mixed) for problem in problems]
    queries = [(tuple(rows[0, PROBLEM].tolist()), rows[:, MIXED] if with_mixed else None) for rows in tables]
    scorer = Scorer(forest, KERNEL, kernels, PROBLEM, MIXED if with_mixed else ())
    contenders = {
        "ours": lambda: [scorer.score(*query) for query in queries],
        "LightGBM": lambda: [booster.predict(rows, **ONE_THREAD) for rows in tables],
        "lleaves": lambda: [native.predict(rows, n_jobs=1) for rows in tables],
    }
    assert np.array_equal(contenders["ours"](), contenders["LightGBM"]())
    return [time / len(problems) for time in side_by_side(contenders).values()]


def main():
    random, scoring, loading = np.random.default_rng(0), [], []
    for with_mixed in (False, True):
        for trees in (100, 500):
            booster = trained(np.random.default_rng(trees), trees, with_mixed)
            native, data = compiled(booster), write_trees(trees_of(booster), booster.num_feature(), "")
            for count in (16, 256, 2048):
                problems, kernels = draw(random, max(4, 2048 // count))[0], draw(random, count)[1]
                ours, *peers = time_scorers(booster, native, TreeModel(data).forest, problems, kernels, with_mixed)
                mixed = len(MIXED) if with_mixed else 0
                scoring.append([mixed, trees, count, ours, *peers, *(peer / ours for peer in peers)])
            if with_mixed:
                text = booster.model_to_string()
                loads = {"ours": lambda d=data: TreeModel(d), "LightGBM": lambda t=text: lightgbm.Booster(model_str=t)}
                loading.append([trees, len(data) // 1024, *(time / 1000 for time in side_by_side(loads).values())])
    header = ["mixed features", "trees", "candidates", "ours", "LightGBM", "lleaves", "x LightGBM", "x lleaves"]
    print_table("Scoring a catalog with trees of 63 leaves (µs)", header, scoring)
    print_table("Loading a model (ms)", ["trees", "KiB", "ours", "LightGBM"], loading)


if __name__ == "__main__":
    main()
