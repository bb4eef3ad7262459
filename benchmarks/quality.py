"""Selection quality of `ukd train` with default settings, beside LightGBM's defaults on log time.

Takes timing tables as arguments. Without any, it reads MIOpen's MI300 timings from the shared data.
"""

import sys
import tempfile
import time
from pathlib import Path

import lightgbm
import numpy as np

from benchmarks.measure import SHARED_DATA, print_table
from uhd.timings.table import numbered, read_timings
from uhd.training.fitting import folds
from uhd.training.quality import Quality, picks
from uhd.training.train import train


def plain_lightgbm(timings):
    """The table's own columns, with text as categories, on five folds of whole problems."""
    is_text = [any(isinstance(cell, str) for cell in column) for column in timings.columns.values()]
    columns = [
        numbered(cells) if text else cells for cells, text in zip(timings.columns.values(), is_text, strict=True)
    ]
    rows, has_choice = np.array(columns, np.float64).T, (np.bincount(timings.problem) > 1)[timings.problem]
    fold, scores = folds(timings.problem, has_choice, seed=0), np.zeros(len(timings))
    for number in np.unique(fold[has_choice]):
        seen, categories = has_choice & (fold != number), np.flatnonzero(is_text).tolist()
        data = lightgbm.Dataset(rows[seen], np.log(timings.milliseconds[seen]), categorical_feature=categories)
        booster = lightgbm.train({"verbose": -1, "num_threads": 1}, data)
        scores[fold == number] = -booster.predict(rows[fold == number], num_threads=1)
    chosen = picks(timings.problem, scores)
    return Quality.of(timings.efficiency[chosen[has_choice[chosen]]])


def main():
    tables = [Path(name) for name in sys.argv[1:]] or [SHARED_DATA / "mi300_conv.csv.gz"]
    if not tables[0].exists():
        print(f"Selection quality is skipped: there is no {tables[0]}")
        return
    started = time.perf_counter()
    timings = read_timings(tables)
    with tempfile.TemporaryDirectory() as folder:
        report = train(timings, Path(folder))
    seconds = time.perf_counter() - started
    report.quality["LightGBM's defaults on log time"] = plain_lightgbm(timings)
    header, *rows = report.quality_table()
    print_table(
        f"Selection quality on {report.held_out:,} problems ({report.trees} trees, {seconds:.0f} s)", header, rows
    )


if __name__ == "__main__":
    main()
