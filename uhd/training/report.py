"""What training found."""

import numpy as np
from msgspec import Struct, field

from uhd.models.forest import Indices
from uhd.timings.table import Timings
from uhd.training.quality import Quality, picks
from umd.files.diagnostics import counted

_WORST_PICKS = 20


class Pick(Struct, frozen=True):
    benchmark: str
    device: str
    chosen: str
    best: str
    chosen_ms: float
    best_ms: float
    efficiency: float


class EstimateQuality(Struct, frozen=True):
    """The errors of an engine estimate, as shares of the best speed, on held-out problems."""

    trees: int
    median_error: float
    percentile_95_error: float


class TrainingReport(Struct, kw_only=True):
    """The result of training. `quality` is on the `held_out` problems, for the model and each other ranking.

    On `screened` problems only the likely winners were timed. Those are judged on only if it `is_optimistic`.
    """

    name: str
    arch: str
    problems: int
    held_out: int
    screened: int
    is_optimistic: bool
    kernels: int
    rows: int
    left_out: dict[str, int]
    unknown_columns: list[str]
    ranked_last: list[str]
    unverified: list[str]
    trees: int
    quality: dict[str, Quality]
    estimate: EstimateQuality | None
    worst_picks: list[Pick]
    importance: dict[str, float]
    never_win: list[str]
    files: list[str] = field(default_factory=list)

    def summary(self) -> str:
        return (
            f"{self.rows:,} timings of {self.kernels:,} kernels on {self.problems:,} problems gave "
            f"{self.trees} trees over {len(self.importance)} features. "
            f"Best time / chosen time, on {self.held_out:,} problems held out of training:"
        )

    def quality_table(self) -> list[list[str]]:
        """The header, then a row for each ranking."""
        return [
            ["ranking", "geometric mean", "5th percentile", "worst", "mean slowdown", "top-1"],
            *(
                [
                    name.replace("_", " "),
                    *(f"{ratio:.3f}" for ratio in (each.geometric_mean, each.percentile_5, each.worst)),
                    *(f"{share:.1%}" for share in (each.mean_slowdown, each.top1)),
                ]
                for name, each in self.quality.items()
            ),
        ]

    def notes(self) -> list[str]:
        notes = [f"Left out {counted(count, 'row')}: {why}." for why, count in self.left_out.items()]
        if self.is_optimistic:
            notes.append("These figures are too good: no held-out problem had every kernel timed. Use --time-all.")
        elif self.screened:
            problems = counted(self.screened, "problem")
            notes.append(f"Only the likely winners were timed on {problems}, which the figures therefore leave out.")
        if self.ranked_last:
            notes.append(f"These kernels failed, so the model ranks them last: {', '.join(self.ranked_last)}.")
        if self.unverified:
            names = ", ".join(self.unverified)
            notes.append(f"These kernels were never verified, so the model ranks them after those that were: {names}.")
        if self.unknown_columns:
            notes.append(
                f"{self.name} has no such references, so these are not used: {', '.join(self.unknown_columns)}."
            )
        if self.quality["model"].geometric_mean < self.quality["static_order"].geometric_mean:
            notes.append("The model picks worse than a fixed order would. Time more problems before you use it.")
        if self.estimate is None:
            return [*notes, "There is no engine estimate, as too few problems have graph.flops."]
        return [
            *notes,
            f"The engine estimate is within {self.estimate.median_error:.0%} on half of the problems, "
            f"and within {self.estimate.percentile_95_error:.0%} on 19 in 20.",
        ]


def worst_picks(timings: Timings, chosen: Indices) -> list[Pick]:
    best_rows, efficiency = picks(timings.problem, timings.efficiency), timings.efficiency
    worst = chosen[np.argsort(efficiency[chosen], kind="stable")[:_WORST_PICKS]]
    return [
        Pick(
            benchmark=timings.benchmark[row],
            device=timings.device[row],
            chosen=timings.kernel[row],
            best=timings.kernel[best],
            chosen_ms=float(timings.milliseconds[row]),
            best_ms=float(timings.milliseconds[best]),
            efficiency=float(efficiency[row]),
        )
        for row, best in zip(worst, best_rows[timings.problem[worst]], strict=True)
        if efficiency[row] < 1
    ]
