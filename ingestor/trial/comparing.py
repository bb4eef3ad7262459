"""Checking and timing the candidates for one problem, fairly."""

from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from ingestor.recipe import Recipe
from ingestor.reference.inputs import HARD_DATA, Data
from ingestor.trial import Outcome, Timing, TrialProblem
from ingestor.trial.worker import Worker

# A recipe, or what stands for one.
Entry = TypeVar("Entry")
# Gives the problem with a kind of data, or its file. Gives None where no reference covers that data.
ProblemSource = Callable[[Data], TrialProblem | Path | None]
# The kinds of hard data that each recipe must get right.
HardData = Mapping[int, Collection[Data]]

# Two timings agree within this many standard deviations, or this share.
_DEVIATIONS = 3
_SHARE = 0.02


def compare(
    worker: Worker,
    built: Mapping[int, Recipe | Outcome],
    held: HardData,
    hard_problems: ProblemSource,
    best_us: float | None = None,
) -> Iterator[tuple[int, Outcome]]:
    """Checks and times recipes on the worker's problem, and then checks those in `held` on their hard data.

    `built` has each recipe, or its refusal. A later outcome for one replaces the earlier.
    """

    def attempt(entry: Recipe | Outcome, best_us: float | None) -> Outcome:
        if isinstance(entry, Outcome):
            return entry
        return worker.attempt(entry, timed=True, best_us=best_us, in_place=False)

    statuses = {}
    for key, outcome in measure_recipes(attempt, built, best_us):
        statuses[key] = outcome.status
        yield key, outcome
    recipes = {key: entry for key, entry in built.items() if key in held and isinstance(entry, Recipe)}
    right = {key: recipe for key, recipe in recipes.items() if statuses[key] == "verified"}
    for _, key, outcome in check_on_hard_data(worker, right, held, hard_problems):
        if not outcome:
            yield key, outcome


def check_on_hard_data(
    worker: Worker, recipes: Mapping[int, Recipe], held: HardData, problems: ProblemSource
) -> Iterator[tuple[Data, int, Outcome]]:
    """Checks recipes of one graph on each kind of hard data. A recipe is left out once it has failed."""
    left = dict(recipes)
    for data in HARD_DATA:
        due = {key: recipe for key, recipe in left.items() if data in held[key]}
        if not due or not (problem := problems(data)):
            continue
        worker.load(problem)
        for key, recipe in due.items():
            if not (outcome := worker.attempt(recipe)):
                del left[key]
                outcome = replace(outcome, message=f"on {data} data, {outcome.message}")
            yield data, key, outcome


def measure_recipes(
    attempt: Callable[[Entry, float | None], Outcome], recipes: Mapping[int, Entry], best_us: float | None = None
) -> Iterator[tuple[int, Outcome]]:
    """Checks and times recipes, the likeliest winner first. A later outcome for one replaces the earlier.

    `attempt` takes a recipe and the best time so far, in microseconds.
    A device that was idle is slow at first. So the earliest kernels are timed again at the end, until one is no faster.
    """
    repeatable: dict[int, Timing] = {}
    for key, recipe in recipes.items():
        outcome = attempt(recipe, best_us)
        yield key, outcome
        if timing := outcome.timing:
            best_us = min(timing.time_us, best_us or timing.time_us)
            if timing.iterations > 1:
                repeatable[key] = timing
    for key, before in repeatable.items():
        outcome = attempt(recipes[key], None)
        if outcome.timing and not _is_faster(outcome.timing, before):
            return
        yield key, outcome


def _is_faster(now: Timing, before: Timing) -> bool:
    return before.time_us - now.time_us > max(_DEVIATIONS * now.stddev_us, _SHARE * now.time_us)
