"""Checking and timing the candidates for one problem, fairly."""

from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from ingestor.trial import Outcome, Timing

# A recipe, or what will give one.
Entry = TypeVar("Entry")

# Two timings agree within this many standard deviations, or this share.
_DEVIATIONS = 3
_SHARE = 0.02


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
