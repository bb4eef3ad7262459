"""How well a ranking picks: the best time on each problem, over the time of the kernel that it put first."""

import numpy as np
from msgspec import Struct

from uhd.errors import ModelError
from uhd.models.forest import Floats, Indices
from uhd.models.format import Uhd
from uhd.models.heuristic import Heuristic
from uhd.timings.columns import symbols_of, table_checker
from uhd.timings.table import Timings, numbered
from umd.files.diagnostics import DescriptorError, Place

_MOST_MOVED = 256


class Quality(Struct, frozen=True):
    """How good some picks are. `mean_slowdown` is 0.02 if they take 2% longer, and `top1` is the share that win."""

    geometric_mean: float
    percentile_5: float
    worst: float
    mean_slowdown: float
    top1: float

    @classmethod
    def of(cls, efficiency: Floats) -> "Quality":
        return cls(
            geometric_mean=float(np.exp(np.log(efficiency).mean())),
            percentile_5=float(np.percentile(efficiency, 5)),
            worst=float(efficiency.min()),
            mean_slowdown=float((1 / efficiency - 1).mean()),
            top1=float((efficiency == 1).mean()),
        )


def picks(problem: Indices, scores: Floats, ties: Floats | None = None) -> Indices:
    """The row with the highest score in each problem. Of equal ones, the highest in `ties`, or the first."""
    order = np.lexsort((-scores, problem) if ties is None else (-ties, -scores, problem))
    return order[np.flatnonzero(np.diff(problem[order], prepend=-1))]


def best_static_order(timings: Timings, rows: Indices) -> Floats:
    """Scores every row by the one order of the kernels that picks best in these rows, as far as a search finds.

    It starts from each kernel's mean loss, and moves each kernel in turn to its best place among the others.
    """
    kernel = numbered(timings.kernel)
    own, loss = kernel[rows], -np.log(timings.efficiency[rows])
    problem = np.unique(timings.problem[rows], return_inverse=True)[1]
    starts, count = np.flatnonzero(np.diff(problem, prepend=-1)), kernel.max() + 1
    seen = np.bincount(own, minlength=count)
    order = np.argsort(np.where(seen, np.bincount(own, loss, count) / seen.clip(1), np.inf), kind="stable")
    for moved in np.tile(order[:_MOST_MOVED], 2):
        others = order[order != moved]
        place = np.argsort(np.append(others, moved))[own]
        # For each problem that the kernel serves, the row that is picked without it.
        place_then_row = place * len(rows) + np.arange(len(rows))
        first_rows = np.minimum.reduceat(place_then_row, starts) % len(rows)
        rival = first_rows[problem[own == moved]]
        saved = np.bincount(place[rival], loss[rival] - loss[own == moved], count)
        # In any place, the kernel replaces every rival from that place on.
        order = np.insert(others, saved[::-1].cumsum()[::-1].argmax(), moved)
    return -np.argsort(order)[kernel].astype(np.float64)


def picks_of(uhd: Uhd, place: Place, timings: Timings, static_scores: Floats) -> Indices:
    """The row that a heuristic puts first on each problem. Where it cannot rank, the static order does."""
    checker = table_checker(timings)
    checker.scope.is_open = True
    heuristic = Heuristic(uhd, place, [checker])
    if uhd.static_order or uhd.native:
        raise DescriptorError([(place / "adapter").error("only a formula or a model file can be run on a table")])
    if faults := heuristic.check():
        raise DescriptorError(faults)
    scorer = heuristic.scorer(checker, [{}])
    chosen = picks(timings.problem, static_scores)
    failures = []
    for problem, rows in enumerate(np.split(np.arange(len(timings)), timings.starts[1:])):
        static_order = np.argsort(-static_scores[rows], kind="stable").tolist()
        try:
            items = [item for row in rows.tolist() for item in scorer([None, None, symbols_of(timings, row)])]
            chosen[problem] = rows[heuristic.rank(items, static_order)[0][0]]
        except ModelError as error:
            failures.append(error)
    if len(failures) == len(chosen):
        raise DescriptorError([place.error(f"it ranks no problem of the table: {failures[0]}")])
    return chosen
