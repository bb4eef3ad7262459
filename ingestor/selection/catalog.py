"""The kernels that apply to a graph, best first."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple
from uuid import UUID

from ingestor.loading import archs
from ingestor.loading.engine import Engine
from ingestor.loading.kernel import Kernel
from ingestor.loading.pack import Pack
from ingestor.recipe import Recipe
from ingestor.selection.filtering import KernelFilter, Query
from ingestor.selection.ranking import PackMatch, Ranker, Ranking, kernel_at
from ingestor.selection.sharing import dependence_of, rebound, uids_in_order
from ingestor.selection.specialising import make_recipe
from umd.files.errors import UkdError
from umd.graph import Graph
from umd.lazy import lazy

if TYPE_CHECKING:
    from ingestor.selection.declines import Declined

EngineOrder = Literal["estimate", "score"]


class NoKernelError(UkdError):
    """Nothing applies to the graph. The message says why each pack declined."""


class Knob(NamedTuple):
    """What a caller may set for this graph: one of `values`, or for a run-time knob a number in `range`."""

    default: Any
    values: tuple[Any, ...] = ()
    range: tuple[float, float] | None = None


class Candidate:
    """One kernel, bound to the graph."""

    def __init__(self, catalog: "Catalog", match: PackMatch, kernel: Kernel, score: float | None) -> None:
        self.catalog, self.match, self.definition, self.score = catalog, match, kernel, score

    def __repr__(self) -> str:
        return f"<{self.kernel} of {self.engine}>"

    @property
    def engine(self) -> str:
        return self.catalog.engine.name

    @property
    def kernel(self) -> str:
        return self.definition.name

    @property
    def id(self) -> UUID:
        return self.definition.id

    @property
    def metadata(self) -> Mapping[str, Any]:
        return MappingProxyType(self.definition.metadata)

    @property
    def relaxations(self) -> frozenset[str]:
        return self.match.pack.relaxations

    @property
    def workspace_bytes(self) -> int:
        if self.catalog.query.graph.writes_nothing:
            return 0
        return self.catalog.index[self.match.pack].workspace_bytes(self.match.binding, [self.definition])[0]

    def recipe(self) -> Recipe:
        return make_recipe(self.match.pack, self.match.binding, self.definition)


class Catalog:
    """The kernels of one engine that apply. They are ranked when first asked for, and then filtered by the knobs.

    `earlier` is the catalog of a graph that the engine cannot tell from this one. Its ranking is used again.
    """

    def __init__(
        self,
        engine: Engine,
        matches: list[PackMatch],
        index: "PackIndex",
        query: Query,
        earlier: "Catalog | None" = None,
    ) -> None:
        self.engine, self.matches, self.index, self.query, self._earlier = engine, matches, index, query, earlier
        self._tflops: dict[EngineOrder, float | None] = earlier._tflops if earlier else {}

    @lazy
    def ranking(self) -> Ranking:
        if self._earlier:
            return self._earlier.ranking._replace(matches=self.matches)
        return self.index.ranker(self.engine).rank(self.matches, self.query.target)

    def tflops(self, order: EngineOrder) -> float | None:
        """The speed by which engines are ordered, if a heuristic gives one."""
        if order not in self._tflops:
            ranker, target = self.index.ranker(self.engine), self.query.target
            if order == "score":
                self._tflops[order] = ranker.top_speed(self.ranking, target)
            else:
                self._tflops[order] = ranker.estimate(self.matches, target)
        return self._tflops[order]

    @lazy
    def unfiltered(self) -> list[Candidate]:
        return list(map(self._candidate, self.ranking.order))

    @lazy
    def candidates(self) -> list[Candidate]:
        return [candidate for candidate in self.unfiltered if self._admits(candidate.definition)]

    @lazy
    def best(self) -> Candidate | None:
        if self.query.knobs:
            return self.candidates[0] if self.candidates else None
        return self._candidate(self.ranking.order[0])

    @lazy
    def knobs(self) -> dict[str, Knob]:
        # A default is what the caller gets with no knob set, so it is not from a pack that only a knob let in.
        allowed = (each for each in self.unfiltered if each.relaxations <= self.query.allow)
        top, knobs = next(allowed, self.unfiltered[0]), {}
        for name in self.engine.field_knobs:
            values = {candidate.metadata[name] for candidate in self.unfiltered if name in candidate.metadata}
            knobs[name] = Knob(top.metadata.get(name), tuple(sorted(values)))
        for name, (slot, attribute) in top.match.pack.knob_targets.items():
            if node := top.match.binding[slot]:
                knobs[name] = Knob(node.attributes[attribute], range=self.engine.runtime_knobs[name].range)
        return knobs

    def _admits(self, kernel: Kernel) -> bool:
        settings = self.query.knobs.items()
        return all(
            name in self.engine.runtime_knobs or _same(kernel.metadata.get(name), value) for name, value in settings
        )

    def _candidate(self, position: int) -> Candidate:
        match, kernel = kernel_at(self.matches, position)
        return Candidate(self, match, kernel, self.ranking.score(position))


class Selection:
    """The kernels that apply to a graph; falsy if none does. `catalogs` has one for each engine, in order."""

    def __init__(self, query: Query, catalogs: list[Catalog], index: "PackIndex") -> None:
        self.graph, self.target = query.graph, query.target
        self.catalogs = [catalog for catalog in catalogs if catalog.best] if query.knobs else catalogs
        self.query, self._unfiltered, self._index = query, catalogs, index

    def __bool__(self) -> bool:
        return bool(self.catalogs)

    def __repr__(self) -> str:
        return f"<selection of {len(self.candidates)} kernels>"

    @lazy
    def best(self) -> Candidate:
        """The first candidate. Raises NoKernelError when there is none."""
        if self.catalogs and (best := self.catalogs[0].best):
            return best
        from ingestor.selection.declines import briefly

        nearest = briefly(self.declined)
        reasons = "".join(f"\n  {each.name}: {each.reason}" for each in nearest[:20]) or " no engine is loaded"
        raise NoKernelError(f"no kernel applies to this graph on {self.target.arch}:{reasons}")

    @lazy
    def candidates(self) -> Sequence[Candidate]:
        return tuple(candidate for catalog in self.catalogs for candidate in catalog.candidates)

    @property
    def knobs(self) -> Mapping[str, Knob]:
        """The knobs of the leading engine."""
        return MappingProxyType(self.catalogs[0].knobs if self.catalogs else {})

    @lazy
    def declined(self) -> "Sequence[Declined]":
        """Why each other pack, or group of kernels, does not apply. It is worked out only when asked for."""
        from ingestor.selection.declines import explain_declines, knob_decline

        declined = list(explain_declines(self.query, self._index.engines, self._index))
        for catalog in self._unfiltered if self.query.knobs else ():
            admitted = set(catalog.candidates)
            if left_out := tuple(each.definition for each in catalog.unfiltered if each not in admitted):
                choices = {name: knob.values for name, knob in catalog.knobs.items()}
                declined.append(knob_decline(catalog.engine, self.query.knobs, choices, left_out))
        return tuple(declined)


class PackIndex(dict[Pack, KernelFilter]):
    """The packs of some engines on one arch, indexed by the op at the root of their patterns."""

    def __init__(self, engines: Sequence[Engine], arch: str) -> None:
        self.engines, self._arch = engines, arch
        self.ranker: Callable[[Engine], Ranker] = cache(Ranker)
        self._dependence = cache(dependence_of)
        self._by_opcode: dict[str | None, dict[Engine, None]] = {}
        self._packs = {
            engine: [pack for pack in engine.packs if archs.closeness(pack.kdp.descriptor.arch, arch)]
            for engine in engines
        }
        for engine, packs in self._packs.items():
            for pack in packs:
                for opcode in (pack.pattern.steps[0].opcodes or ()) if pack.pattern.steps else (None,):
                    self._by_opcode.setdefault(opcode, {})[engine] = None

    def __missing__(self, pack: Pack) -> KernelFilter:
        return self.setdefault(pack, KernelFilter(pack, self._arch))

    def select(
        self, query: Query, preferred: str | int | None, order: EngineOrder, earlier: Selection | None = None
    ) -> Selection:
        """Selects for a query. `earlier` is the selection for an equal one whose graph has the same structure key."""
        engines = dict(self._by_opcode.get(None, ()))
        for node in query.graph.nodes:
            engines.update(self._by_opcode.get(node.op, ()))
        catalogs = []
        for engine in engines:
            if query.knobs and not query.knobs.keys() <= set(engine.knob_names):
                continue
            if earlier is not None and self._cannot_tell_apart(engine, query, earlier.graph):
                catalogs += [
                    Catalog(engine, rebound(known.matches, earlier.graph, query.graph), self, query, known)
                    for known in earlier._unfiltered
                    if known.engine is engine
                ]
            elif matches := self._matches(engine, query):
                catalogs.append(Catalog(engine, matches, self, query))
        query.shared = {}
        if len(catalogs) > 1:
            preferred = query.graph.preferred_engine_id if preferred is None else preferred
            catalogs.sort(key=lambda catalog: _precedence(catalog, preferred, order))
        return Selection(query, catalogs, self)

    def _matches(self, engine: Engine, query: Query) -> list[PackMatch]:
        matches = []
        for pack in self._packs[engine]:
            if pack.relaxations and query.not_allowed(pack):
                continue
            verdict = self[pack].apply(query)
            if verdict.alive:
                matches.append(PackMatch(pack, verdict.binding, verdict.alive, self[pack].kernels(verdict.alive)))
        return matches

    def _cannot_tell_apart(self, engine: Engine, query: Query, earlier: Graph) -> bool:
        if not query.knobs.keys().isdisjoint(engine.runtime_knobs):
            # The earlier bindings are then to a changed copy of its graph.
            return False
        dependence = self._dependence(engine)
        return dependence == "structure" or (
            dependence == "uids" and uids_in_order(query.graph) == uids_in_order(earlier)
        )


def _precedence(catalog: Catalog, preferred: str | int | None, order: EngineOrder) -> tuple[Any, ...]:
    engine, tflops = catalog.engine, catalog.tflops(order)
    return preferred not in (engine.name, engine.id), engine.ued.root.rank, tflops is None, -(tflops or 0), engine.name


def _same(value: Any, setting: Any) -> bool:
    """Whether a kernel's value is the knob's setting. Python takes True for 1, and a knob does not."""
    return bool(value == setting) and isinstance(value, bool) == isinstance(setting, bool)
