"""`measure=k`, in `Library.plan` and `torch.compile`: the fastest of a few candidates, remembered on disk."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from ingestor.backends import Device
from ingestor.backends.cache import DiskCache
from ingestor.recipe import Pointer, Recipe, RuntimeScalar, Sides
from ingestor.selection.catalog import Candidate
from ingestor.selection.sharing import structure_key, uids_in_order
from ingestor.trial.fingerprints import DeviceKind, Fingerprints
from umd.files.errors import UkdError

_WINNERS = DiskCache("winners", max_bytes=4 << 20)


def fastest(candidates: Sequence[Candidate], count: int, device: Device) -> Candidate:
    """The fastest of the first `count` candidates that gives the right result.

    A winner is stored under the graph's structure and all the kernels that took part. So equal layers share one, and
    a change to any kernel, or to which of them apply, is a miss.
    """
    if not isinstance(count, int) or isinstance(count, bool) or count < 1:
        raise UkdError(f"measure is how many kernels to time, and cannot be {count!r:.60}")
    recipes = [candidate.recipe() for candidate in candidates[:count]]
    if not recipes[0].launches:
        return candidates[0]
    fingerprint = Fingerprints(DeviceKind.of(device))
    names = ["+".join((fingerprint(_renumbered(recipe)), *sorted(recipe.relaxations))) for recipe in recipes]
    key = " ".join((structure_key(recipes[0].graph).hex(), device.product, *sorted(set(names))))
    if (remembered := (_WINNERS.get(key) or b"").decode()) in names:
        return candidates[names.index(remembered)]
    # Of kernels that are the same, only the best ranked takes part.
    distinct = {rank: recipes[rank] for rank in map(names.index, names)}
    winner, uncovered = _measure(distinct, device)
    if uncovered:
        warnings.warn(f"the times are not used, since no result was checked: {uncovered}", stacklevel=3)
    else:
        _WINNERS.put(key, names[winner].encode())
    return candidates[winner]


def _renumbered(recipe: Recipe) -> Recipe:
    """The recipe with each uid in its arguments replaced by its place in the graph, as in `structure_key`."""
    places: dict[int | None, int] = {uid: place for place, uid in enumerate(uids_in_order(recipe.graph))}

    def renumbered(each: Any) -> Any:
        if isinstance(each, Sides):
            return replace(each, parts=tuple(map(renumbered, each.parts)))
        return replace(each, uid=places.get(each.uid)) if isinstance(each, Pointer | RuntimeScalar) else each

    launches = [replace(launch, arguments=tuple(map(renumbered, launch.arguments))) for launch in recipe.launches]
    return replace(recipe, launches=tuple(launches))


def _measure(recipes: dict[int, Recipe], device: Device) -> tuple[int, str | None]:
    """The rank of the fastest recipe that is right, and why no reference covers the graph, if none does.

    It must be right on its hard data too. With no reference, the fastest may be a wrong one, so the best
    ranked that ran is taken.
    """
    from ingestor.trial import TrialProblem
    from ingestor.trial.comparing import compare
    from ingestor.trial.pool import WorkerPool
    from ingestor.trial.relaxations import held_to

    graph = recipes[0].graph
    held = {rank: held_to(graph, recipe.relaxations) for rank, recipe in recipes.items()}
    relaxations = {name for recipe in recipes.values() for name in recipe.relaxations}
    with WorkerPool([device.name]) as pool:
        builds = {rank: pool.compile(recipe) for rank, recipe in recipes.items()}
        # References are computed in this process, where the caller has registered its own.
        problem = TrialProblem.prepare(graph, relaxations=relaxations)
        with pool.worker(problem) as worker:
            built = {rank: build.result() for rank, build in builds.items()}
            outcomes = dict(
                compare(worker, built, held, partial(TrialProblem.if_covered, graph, relaxations=relaxations))
            )
    times = {index: outcome.timing.time_us for index, outcome in outcomes.items() if outcome.timing}
    if not times:
        reasons = "".join(f"\n  {recipes[i].kernel}: {each.status}: {each.message}" for i, each in outcomes.items())
        raise UkdError(f"every kernel that was measured failed:{reasons}")
    winner = min(times) if problem.uncovered else min(times, key=times.__getitem__)
    return winner, problem.uncovered
