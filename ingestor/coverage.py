"""Which of some problems a library serves on a target, and why it misses the rest. Nothing is compiled."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator
from functools import cache
from itertools import islice, takewhile
from typing import NamedTuple

from msgspec import Struct

from ingestor.backends import find_target
from ingestor.library import Library
from ingestor.loading.kernel import Kernel
from ingestor.loading.pack import Pack, main_ops
from ingestor.problems.reading import Benchmark
from ingestor.selection.catalog import PackIndex, Selection
from ingestor.selection.declines import pack_declines
from ingestor.selection.filtering import Query
from ingestor.selection.ranking import kernel_at
from uhd.models.format import StaticOrder
from umd.expr import Binding, Decline, Expr, Interpreter, explain, lower_predicate
from umd.expr.lowering import Predicate

# What differs between problems in the cause of one decline: names in quotes, lists and numbers.
_VALUE = re.compile(r'((?:tensor|node) "[^"]*"(?: \(uid \d+\))?|\[[^\]]*\]|(?<![\w.])-?\d+(?:[.,]\d+)*\b)')
# The steps at which a pack may decline, those nearest to serving first. None is the step of its kernels.
_STEPS = (None, "tensors", "pattern", "graph", "pack")
_MOST_ASSIGNMENTS = 16


class Share(Struct):
    """On how many problems an engine or a pack has a kernel that applies, and on how many it has the best."""

    name: str
    served: int
    chosen: int
    built_in: bool
    packs: "list[Share]" = []


class Reason(Struct):
    """A clause or a condition that declines some problems. `pack` and `detail` are those of the example."""

    reason: str
    count: int
    where: str
    example: str
    pack: str
    detail: str


class UnusedKernel(Struct):
    """A kernel for the target that is never the best. `applies` says whether it is ever a candidate."""

    engine: str
    pack: str
    kernel: str
    applies: bool


class Tie(Struct):
    """Problems on which only an id or a name puts the first of two packs before the second."""

    packs: tuple[str, str]
    problems: list[str]


class Coverage(Struct):
    """What a library serves of some problems. The counts of `declined` add up to those that it does not."""

    target: str
    problems: int
    served: int
    declined: list[Reason]
    engines: list[Share]
    never_chosen: list[UnusedKernel]
    ties: list[Tie]


def coverage(library: Library, benchmarks: Collection[Benchmark], allow: Collection[str] = ()) -> Coverage:
    target, allowed = find_target(library.device), library.checked_relaxations(allow)
    index = PackIndex(library.engines, target.arch)
    tally, declines = _CoverageCounter(), _Declines(index)
    for benchmark in benchmarks:
        query = Query(benchmark.graph, target, {}, None, allowed)
        if selection := index.select(query, None, "estimate"):
            tally.add(benchmark.name, selection)
        else:
            declines.add(str(benchmark.file or benchmark.name), query)
    return Coverage(
        target.arch,
        len(benchmarks),
        tally.chosen.total(),
        declines.reasons(),
        list(tally.shares(index)),
        list(tally.unused(index)),
        sorted(map(Tie, tally.ties, tally.ties.values()), key=lambda tie: -len(tie.problems)),
    )


class _CoverageCounter:
    """What the selections for the served problems had."""

    def __init__(self) -> None:
        self.chosen = Counter[tuple[Pack, Kernel]]()
        self.ties: dict[tuple[str, str], list[str]] = {}
        self._served = Counter[object]()
        # The bitset of each pack's kernels that have applied.
        self._applied = Counter[Pack]()

    def add(self, name: str, selection: Selection) -> None:
        for catalog in selection.catalogs:
            self._served[catalog.engine] += 1
            for match in catalog.matches:
                self._served[match.pack] += 1
                self._applied[match.pack] |= match.alive
        best = selection.best
        self.chosen[best.match.pack, best.definition] += 1
        if tied := _tied_pack(selection):
            self.ties.setdefault((_name(best.match.pack), _name(tied)), []).append(name)

    def shares(self, index: PackIndex) -> Iterator[Share]:
        chosen = Counter(pack for pack, _ in self.chosen.elements())
        for engine in sorted(index.engines, key=lambda engine: -self._served[engine]):
            packs = [
                Share(pack.name, self._served[pack], chosen[pack], pack.kdp.root.is_built_in) for pack in engine.packs
            ]
            built_in = engine.ued.root.is_built_in
            yield Share(engine.name, self._served[engine], sum(pack.chosen for pack in packs), built_in, packs)

    def unused(self, index: PackIndex) -> Iterator[UnusedKernel]:
        for engine in index.engines:
            for pack in engine.packs:
                applied = set(index[pack].kernels(self._applied[pack]))
                for kernel in index[pack].kernels(index[pack].for_arch):
                    if (pack, kernel) not in self.chosen:
                        yield UnusedKernel(engine.name, pack.name, kernel.name, kernel in applied)


def _tied_pack(selection: Selection) -> Pack | None:
    """Another pack whose kernel would be the best with another id, or in an engine with another name."""
    first, *others = selection.catalogs
    best, ranking = selection.best, first.ranking
    if len(first.matches) > 1:
        listed = (ranking.by and ranking.by.uhd.static_order) or StaticOrder()
        same_score = takewhile(lambda position: ranking.score(position) == best.score, ranking.order)
        # A kernel with no score among some that have one was placed by another heuristic.
        for position in () if ranking.raw and best.score is None else same_score:
            match, kernel = kernel_at(first.matches, position)
            ours, theirs = listed.keys([(each.id, each.priority) for each in (best.definition, kernel)])
            if ours[:-1] != theirs[:-1]:
                break
            if match.pack is not best.match.pack:
                return match.pack
    if others and selection.graph.preferred_engine_id != first.engine.id:
        one, other = ((each.engine.ued.root.rank, each.tflops("estimate")) for each in (first, others[0]))
        if one == other and others[0].best:
            return others[0].best.match.pack
    return None


class _NearestDecline(NamedTuple):
    """How a pack declines. `distance` has the step, and then how many clauses fail. `failure` is the first of those."""

    distance: tuple[float, ...]
    pack: Pack
    failure: tuple[Expr, Binding] | None = None


class _Declines:
    """One reason for each problem, which is that of the pack that comes nearest to serving it."""

    def __init__(self, index: PackIndex) -> None:
        self._index = index
        self._packs = [pack for engine in index.engines for pack in engine.packs]
        self._clauses = cache(_lowered_clauses)
        # By its place and its wording, each reason and the parts of its text that all its problems share.
        self._found: dict[tuple[str, ...], tuple[Reason, list[str]]] = {}

    def add(self, name: str, query: Query) -> None:
        pack, decline = self._decline(query)
        if decline.clause:
            parts = [Decline(decline.cause, "", decline.clause, (), decline.because).detail]
        else:
            parts = _VALUE.split(decline.cause)
        new = Reason("", 0, decline.where, name, pack, decline.detail), parts
        reason, shared = self._found.setdefault((decline.where, *parts[::2]), new)
        reason.count += 1
        shared[:] = [old if old == part else "..." for old, part in zip(shared, parts, strict=True)]

    def reasons(self) -> list[Reason]:
        for reason, shared in self._found.values():
            reason.reason = "".join(shared)
        return sorted((reason for reason, _ in self._found.values()), key=lambda reason: -reason.count)

    def _decline(self, query: Query) -> tuple[str, Decline]:
        ops = dict.fromkeys(node.op for node in query.graph.nodes)
        if not (packs := [pack for pack in self._packs if pack.is_for(ops)]):
            return "", Decline(f"no pack is for {' or '.join(main_ops(ops)) or 'a graph with no nodes'}")
        misses = [self._miss(pack, query) for pack in packs]
        _, pack, failure = min(misses, key=lambda miss: miss.distance)
        if failure:
            return _name(pack), explain(failure[0], Interpreter(failure[1]))
        # Where kernels decline for several reasons, the last is that of those which got furthest.
        *_, (decline, _kernels) = pack_declines(self._index[pack], query)
        return _name(pack), decline

    def _miss(self, pack: Pack, query: Query) -> _NearestDecline:
        kernel_filter = self._index[pack]
        verdict = kernel_filter.apply(query)
        step = _STEPS.index(verdict.failed)
        if verdict.failed != "pattern":
            return _NearestDecline((step, not verdict.alive), pack)
        if (key := (_NearestDecline, pack.pattern, pack.engine)) not in query.shared:
            assignments = kernel_filter.assignments(query, kernel_filter.search(query))
            query.shared[key] = list(islice(assignments, _MOST_ASSIGNMENTS))
        # Compiled clauses find the failures in a small part of the time that `pack_declines` takes.
        misses = [_NearestDecline((step, math.inf, -len(pack.pattern.steps)), pack)]
        for binding in query.shared[key]:
            failed = [clause for clause, holds in self._clauses(pack) if not holds(binding, {})]
            misses.append(_NearestDecline((step, len(failed)), pack, (failed[0], binding) if failed else None))
        return min(misses, key=lambda miss: miss.distance)


def _lowered_clauses(pack: Pack) -> list[tuple[Expr, Predicate]]:
    return [(each, pack.engine.lowered(lower_predicate, [each])) for each in pack.clauses if not each.kernel_fields]


def _name(pack: Pack) -> str:
    return f"{pack.engine.name} / {pack.name}"
