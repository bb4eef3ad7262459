"""`Library.plan(measure=k)`: the fastest of a few candidates, remembered on disk."""

import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

from ingestor.backends import Device
from ingestor.backends.cache import DiskCache
from ingestor.recipe import Recipe
from ingestor.selection.catalog import Candidate
from ingestor.trial.fingerprints import DeviceKind, Fingerprints, graph_id
from umd.files.errors import UkdError

_WINNERS = DiskCache("winners", max_bytes=4 << 20)


class _Unverified(Exception):
    """No reference covers the graph, so the fastest kernel may be a wrong one. `first` is the best ranked that ran."""

    def __init__(self, reason: str, first: Recipe) -> None:
        super().__init__(reason)
        self.first = first


def fastest(candidates: Sequence[Candidate], count: int, device: Device) -> Recipe:
    """The fastest of the first `count` candidates that gives the right result.

    A winner is stored under all who took part, so a change to any of them, or to who applies, is a miss.
    """
    if not isinstance(count, int) or isinstance(count, bool) or count < 1:
        raise UkdError(f"measure is how many kernels to time, and cannot be {count!r:.60}")
    recipes = [candidate.recipe() for candidate in candidates[:count]]
    if not recipes[0].launches:
        return recipes[0]
    fingerprint = Fingerprints(DeviceKind.of(device))
    entrants: dict[str, Recipe] = {}
    for recipe in recipes:
        entrants.setdefault(fingerprint(recipe), recipe)
    key = " ".join(("verified", graph_id(recipes[0].graph), device.product, *sorted(entrants)))
    if winner := entrants.get((_WINNERS.get(key) or b"").decode()):
        return winner
    try:
        winner = _measure(list(entrants.values()), device)
    except _Unverified as unverified:
        warnings.warn(f"the times are not used, since no result was checked: {unverified}", stacklevel=3)
        return unverified.first
    _WINNERS.put(key, fingerprint(winner).encode())
    return winner


def _measure(recipes: list[Recipe], device: Device) -> Recipe:
    from ingestor.backends.child import usable_cores
    from ingestor.trial import Outcome, TrialProblem
    from ingestor.trial.comparing import measure_recipes
    from ingestor.trial.pool import COMPILE_SECONDS, ChildPool, compile_ahead
    from ingestor.trial.worker import Worker

    def build(recipe: Recipe) -> None:
        # The worker reports it.
        with suppress(UkdError):
            children.own_child().call(COMPILE_SECONDS, compile_ahead, recipe.launches, device.target)

    def attempt(recipe: Recipe, best_us: float | None) -> Outcome:
        return worker.attempt(recipe, timed=True, best_us=best_us, in_place=False)

    with Worker(device.name) as worker:
        with closing(ChildPool()) as children, ThreadPoolExecutor(usable_cores()) as pool:
            try:
                builds = pool.map(build, recipes)
                problem = TrialProblem.prepare(recipes[0].graph)
                worker.load(problem)
                list(builds)
            finally:
                # After Ctrl-C the pool would otherwise wait for every compile.
                pool.shutdown(wait=False, cancel_futures=True)
                children.kill()
        outcomes = dict(measure_recipes(attempt, dict(enumerate(recipes))))
    times = {index: outcome.timing.time_us for index, outcome in outcomes.items() if outcome.timing}
    if not times:
        reasons = "".join(f"\n  {recipes[i].kernel}: {each.status}: {each.message}" for i, each in outcomes.items())
        raise UkdError(f"every kernel that was measured failed:{reasons}")
    if problem.uncovered:
        raise _Unverified(problem.uncovered, recipes[min(times)])
    return recipes[min(times, key=times.__getitem__)]
