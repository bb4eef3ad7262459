"""Ordering the kernels of one engine that apply to a graph, by the first of its heuristics that can."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from ingestor.backends.targets import Target
from ingestor.bounded import remember
from ingestor.loading.engine import Engine
from ingestor.loading.files import Entry
from ingestor.loading.kernel import Kernel
from ingestor.loading.pack import Pack
from ingestor.selection import natives
from uhd.errors import ModelError
from uhd.models.format import Dependency, StaticOrder, TrainedAgainst, Uhd
from uhd.models.heuristic import Heuristic
from umd.expr import Binding, Checker, Metadata
from umd.expr.tree import GRAPH_SLOT
from umd.files.diagnostics import Diagnostic, counted
from umd.files.errors import UkdError
from umd.lazy import lazy

Kept = TypeVar("Kept")

_SORT, _PREDICT = "sort_kernel_catalog", "predict_engine"
_MOST_CATALOGS = 256
_MOST_CAUSES = 6

_log = logging.getLogger("ukd")


class PackMatch(NamedTuple):
    """The kernels of one pack that apply, by priority and id. `alive` is their bitset, a key to cache them by."""

    pack: Pack
    binding: Binding
    alive: int
    kernels: tuple[Kernel, ...]


class Ranking(NamedTuple):
    """The order of an engine's kernels, as positions in the matches' kernels laid end to end, the best first.

    `raw` is by position. `fallbacks` says which heuristics were passed over, or left some kernels to the next.
    """

    matches: Sequence[PackMatch]
    order: Sequence[int]
    by: Heuristic | None = None
    raw: Sequence[float] | None = None
    fallbacks: tuple[str, ...] = ()

    @property
    def heuristic(self) -> str | None:
        """The name of the UHD that ranked, if one did."""
        return self.by.uhd.name if self.by else None

    @property
    def notes(self) -> list[str]:
        """The notes for `--explain`: the heuristics that were passed over, and whether the model had to extrapolate."""
        by = self.by
        found = [by.outside_training(match.pack.checker, match.binding) for match in self.matches if by]
        outside = ", ".join(islice(dict.fromkeys(cause for causes in found for cause in causes), _MOST_CAUSES))
        notes = list(self.fallbacks)
        if outside:
            notes.append(f"the problem is outside the training range: {outside}")
        return notes

    def score(self, position: int) -> float | None:
        return self.by.score(self.raw[position]) if self.by and self.raw else None


class _Checkers:
    """The checkers of some packs. Each is asked for only when it is reached, since that may read its pack."""

    def __init__(self, packs: Sequence[Pack]) -> None:
        self._packs = packs

    def __iter__(self) -> Iterator[Checker]:
        return (pack.checker for pack in self._packs)


class Ranker:
    """The heuristics of one engine, with what they have worked out for the sets of kernels that they ranked last."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.chain = cache(self._listed_for)
        self._by_kernels: dict[tuple[Any, ...], Any] = {}
        self._orders: dict[tuple[Any, ...], Sequence[int]] = {}
        self._logged: set[Heuristic] = set()

    @lazy
    def revisions(self) -> TrainedAgainst:
        engine = self._engine
        matchers = {umd.descriptor.id: umd for pack in engine.sound_packs for umd in pack.matchers}
        umds = [_dependency(matchers[id]) for id in sorted(matchers)]
        return TrainedAgainst(ued=_dependency(engine.ued), kmd=_dependency(engine.kmd), umd=umds)

    def rank(self, matches: Sequence[PackMatch], target: Target) -> Ranking:
        if len(matches) == 1 and len(matches[0].kernels) == 1:
            return Ranking(matches, (0,))
        return self._first_to_rank(self.chain(_SORT, target.arch), matches, target.arch)

    def estimate(self, matches: Sequence[PackMatch], target: Target) -> float | None:
        """The engine's best TFLOPS, by `predict_engine`, which is asked about one kernel of each set of relaxations."""
        firsts = {match.pack.relaxations: match for match in reversed(matches)}
        speeds = [self._tflops(_PREDICT, [match], 0, target.arch) for match in firsts.values()]
        return max(filter(None, speeds), default=None)

    def top_speed(self, ranking: Ranking, target: Target) -> float | None:
        """The top kernel's TFLOPS by a calibrated score, or failing that the engine's estimate."""
        speed = self._tflops(_SORT, ranking.matches, ranking.order[0], target.arch)
        return self.estimate(ranking.matches, target) if speed is None else speed

    def check(self, faults: list[Diagnostic]) -> None:
        """Loads every heuristic of the engine, and reports what is wrong with each."""
        for heuristic in self._heuristics.values():
            faults += heuristic.check()
        for _, entry in self._engine.heuristics.get(_PREDICT, ()):
            if not entry.descriptor.score.calibrated:
                cause = 'an estimate orders engines only if its "score" has a "metric" and is "calibrated"'
                faults.append((entry.place / "score").report("warning", cause))

    @lazy
    def _heuristics(self) -> dict[Any, Heuristic]:
        engine, packs = self._engine, _Checkers(self._engine.sound_packs)
        return {
            entry.descriptor.id: heuristic_of(entry, packs, self.revisions, engine.trusted)
            for listed in engine.heuristics.values()
            for _, entry in listed
        }

    def _listed_for(self, role: str, arch: str) -> list[Heuristic]:
        ids = dict.fromkeys(entry.descriptor.id for entry in self._engine.heuristics_for(role, arch))
        chain = [self._heuristics[id] for id in ids]
        if role != _PREDICT:
            return chain
        # An estimate is the speed of the best kernel that it was trained on. One that has seen more packs goes first.
        seen = {each: _matchers(each.uhd.trained_against) & _matchers(self.revisions) for each in chain}
        return sorted(chain, key=lambda each: any(set() < seen[each] < others for others in seen.values()))

    def _first_to_rank(self, chain: Sequence[Heuristic], matches: Sequence[PackMatch], arch: str) -> Ranking:
        fallbacks: tuple[str, ...] = ()
        for heuristic in chain:
            if listed := heuristic.uhd.static_order:
                order = self._static_order(matches, arch, heuristic if listed.order else None)
                return Ranking(matches, order, heuristic, None, fallbacks)
            try:
                scores, skipped_for = self._joined_scores(heuristic, matches, arch)
                order, raw = heuristic.rank(scores, self._static_order(matches, arch))
            except ModelError as error:
                fallbacks += (self._pass_over(heuristic, str(error)),)
                continue
            ranking = Ranking(matches, order, heuristic, raw, fallbacks)
            if skipped_for:
                following = self._first_to_rank(chain[chain.index(heuristic) + 1 :], matches, arch)
                return self._merged(ranking, following, skipped_for, arch)
            return ranking
        return Ranking(matches, self._static_order(matches, arch), None, None, fallbacks)

    def _joined_scores(
        self, by: Heuristic, matches: Sequence[PackMatch], arch: str
    ) -> tuple[list[Any], tuple[str, ...]]:
        """What the packs' scorers give, end to end, and why any kernels were skipped."""
        scores: list[Any] = []
        skipped_for: tuple[str, ...] = ()
        for match in matches:
            try:
                scorer, causes = self._kept(by.scorer_of_known, match, arch)
                scores += scorer(match.binding)
            except ModelError as error:
                if not by.may_skip_kernels:
                    raise
                scores += [by.uhd.worst_score] * len(match.kernels)
                causes = (str(error),)
            skipped_for += causes
        return scores, skipped_for

    def _merged(self, own: Ranking, following: Ranking, causes: tuple[str, ...], arch: str) -> Ranking:
        """A model's order of the kernels that it knows, with the others placed by the ranking that follows it.

        The two have no common scale. So a skipped kernel keeps its place in the following ranking, and the known
        kernels fill the other places in the model's order. Kernels that training demoted stay last either way.
        """
        model, raw = own.by, own.raw
        assert model and raw
        demotions = [key for match in own.matches for key in self._kept(model.demotions, match, arch)]
        places = sorted(following.order, key=demotions.__getitem__)
        is_skipped = list(map(math.isinf, raw))
        if all(is_skipped):
            fallbacks = (*own.fallbacks, self._pass_over(model, causes[0]), *following.fallbacks)
            return following._replace(order=places, fallbacks=fallbacks)
        known = iter(own.order)
        order = [position if is_skipped[position] else next(known) for position in places]
        placer = f'"{following.heuristic}"' if following.by else "the order by priority and id"
        why = "; ".join(islice(dict.fromkeys(causes), _MOST_CAUSES))
        note = f'{placer} places {counted(sum(is_skipped), "kernel")} that "{own.heuristic}" cannot score: {why}'
        return own._replace(order=order, fallbacks=(*own.fallbacks, note, *following.fallbacks))

    def _tflops(self, role: str, matches: Sequence[PackMatch], position: int, arch: str) -> float | None:
        chain = [each for each in self.chain(role, arch) if each.uhd.score.calibrated]
        if not chain:
            return None
        match, kernel = kernel_at(matches, position)
        # No bitset is negative, so this key is the kernel's alone.
        ranking = self._first_to_rank(chain, [PackMatch(match.pack, match.binding, ~kernel.id.int, (kernel,))], arch)
        if not (ranking.by and ranking.raw):
            return None
        return ranking.by.tflops(ranking.raw[0], match.binding[GRAPH_SLOT].flops)

    def _kept(self, make: Callable[[Checker, Sequence[Metadata]], Kept], match: PackMatch, arch: str) -> Kept:
        """What a method of a heuristic makes of a match's kernels. It is kept for the next graph that they fit."""
        key = make, match.pack, arch, match.alive
        found: Kept | None = self._by_kernels.get(key)
        if found is None:
            found = make(match.pack.checker, [kernel.metadata for kernel in match.kernels])
            remember(self._by_kernels, key, found, _MOST_CATALOGS)
        return found

    def _static_order(self, matches: Sequence[PackMatch], arch: str, by: Heuristic | None = None) -> Sequence[int]:
        if len(matches) == 1 and not by:
            return range(len(matches[0].kernels))
        key = (by, arch, *[(match.pack, match.alive) for match in matches])
        if order := self._orders.get(key):
            return order
        standing = (by.uhd.static_order if by else None) or StaticOrder()
        keys = standing.keys([(kernel.id, kernel.priority) for match in matches for kernel in match.kernels])
        return remember(self._orders, key, tuple(sorted(range(len(keys)), key=keys.__getitem__)), _MOST_CATALOGS)

    def _pass_over(self, heuristic: Heuristic, why: str) -> str:
        cause = f'"{heuristic.uhd.name}" is passed over: {why}'
        if heuristic not in self._logged:
            self._logged.add(heuristic)
            message = f"{heuristic.place.document.file}: error: for {self._engine.name}, {cause}"
            _log.error("%s", "".join(filter(str.isprintable, message)))
        return cause


def kernel_at(matches: Sequence[PackMatch], position: int) -> tuple[PackMatch, Kernel]:
    """A kernel and the match that has it. `position` counts through the matches' kernels laid end to end."""
    for match in matches:
        if position < len(match.kernels):
            break
        position -= len(match.kernels)
    return match, match.kernels[position]


def heuristic_of(
    entry: Entry[Uhd], packs: Iterable[Checker], revisions: TrainedAgainst | None = None, trusted: bool = False
) -> Heuristic:
    uhd = entry.descriptor
    native = partial(_native_score, uhd.native.symbol) if uhd.native else None
    return Heuristic(uhd, entry.place, packs, revisions, native=native, trusted=trusted)


def _native_score(symbol: str, pack: Checker, binding: Binding, kernel: Metadata) -> object:
    if not natives.is_registered(symbol):
        raise ModelError(f'the native symbol "{symbol}" is not registered')
    try:
        return natives.call(symbol, natives.Problem(pack, binding, kernel))
    except UkdError as error:
        raise ModelError(str(error)) from error


def _matchers(revisions: TrainedAgainst | None) -> set[Any]:
    return {each.id for each in (revisions and revisions.umd) or ()}


def _dependency(entry: Entry[Any]) -> Dependency:
    return Dependency(id=entry.descriptor.id, revision=entry.descriptor.revision)
