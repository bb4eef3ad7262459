"""Which of a pack's kernels apply to a graph. Kernels are bits of an integer, in the pack's order."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import lru_cache, partial
from itertools import tee
from typing import Any

from ingestor.backends.targets import Target
from ingestor.loading import archs
from ingestor.loading.kernel import Kernel
from ingestor.loading.pack import Pack
from ingestor.selection import natives
from ingestor.selection.bitsets import BitsetFilter, bitset, bitset_filter, class_numbers, members
from ingestor.selection.plan_builders import unfit_launches
from ingestor.selection.specialising import built_natively
from umd.expr import Binding, Expr, lower_predicate, lower_rows
from umd.expr.lowering import Predicate
from umd.expr.tree import GRAPH_SLOT, SYMBOLS_SLOT
from umd.graph import Graph
from umd.lazy import lazy
from umd.matching.search import Search


class Query:
    """One graph on one target. It keeps the work that packs with the same pattern or matcher can share."""

    def __init__(
        self,
        graph: Graph,
        target: Target,
        knobs: Mapping[str, Any],
        max_workspace: int | None,
        allow: frozenset[str] = frozenset(),
    ) -> None:
        self.graph, self.target, self.knobs, self.max_workspace, self.allow = graph, target, knobs, max_workspace, allow
        self.shared: dict[Any, Any] = {}

    def not_allowed(self, pack: Pack) -> list[str]:
        """The pack's relaxations that the caller has neither allowed nor named as the value of a knob."""
        return sorted(name for name in pack.relaxations - self.allow if name not in self.knobs.values())


class KernelFilter:
    """A pack on one arch. Everything is lowered on first use."""

    def __init__(self, pack: Pack, arch: str) -> None:
        self.pack = pack
        superseded = pack.engine.superseded_on(arch)
        fits = {entries: archs.closeness(entries, arch) for entries in {kernel.arch for kernel in pack.kernels}}
        self.for_arch = self.bits(lambda kernel: bool(fits[kernel.arch]) and kernel not in superseded)
        self.with_code = self.bits(lambda kernel: bool(kernel.code))
        self.kernels: Callable[[int], tuple[Kernel, ...]] = lru_cache(maxsize=256)(partial(members, pack.kernels))
        self._class_numbers: dict[frozenset[str], list[int]] = {}
        self._filters: dict[bool, BitsetFilter] = {}

    def bits(self, holds: Callable[[Kernel], bool]) -> int:
        return bitset(map(holds, self.pack.kernels))

    def apply(self, query: Query) -> tuple[Binding, int] | None:
        """The binding, and the bitset of the kernels that can be launched on it, if there are any."""
        pack, alive = self.pack, self.for_arch & self.with_code
        if (
            not alive
            or not pack.graph_conditions.hold([query.graph], {})
            or not all(map(natives.is_registered, pack.symbols))
        ):
            return None
        if pack.relaxations and query.not_allowed(pack):
            return None
        binding = self.bind(query)
        if binding is None:
            return None
        alive = self._filter(not query.graph.writes_nothing)(binding, alive)
        if not alive or not self._takes_tensors(binding, {}):
            return None
        if pack.symbols or query.max_workspace is not None:
            refused = self.refusals(query, binding, self.kernels(alive))
            if refused:
                alive &= ~self.bits(refused.__contains__)
        return (binding, alive) if alive else None

    def refusals(self, query: Query, binding: Binding, kernels: Sequence[Kernel]) -> dict[Kernel, str]:
        """The cause for each kernel that a native matcher, its plan builder's launches or the workspace cap refuses."""
        causes = {}
        is_built_natively = self.pack.udd.descriptor.dispatch_symbol and not query.graph.writes_nothing
        for kernel in kernels if self.pack.symbols else ():
            if symbol := self.native_refusal(binding, kernel):
                causes[kernel] = f'the native matcher "{symbol}" said no'
            elif is_built_natively and (cause := unfit_launches(self.pack, binding, kernel)):
                causes[kernel] = cause
        if query.max_workspace is not None and not query.graph.writes_nothing:
            accepted = [kernel for kernel in kernels if kernel not in causes]
            for kernel, size in zip(accepted, self.workspace_bytes(binding, accepted), strict=True):
                if size > query.max_workspace:
                    causes[kernel] = f"it needs {size:,} bytes of workspace, and the cap is {query.max_workspace:,}"
        return causes

    def bind(self, query: Query) -> Binding | None:
        """The first assignment that covers the graph and satisfies every clause that does not read `$kernel`."""
        if 0 < len(self.pack.pattern.steps) < len(query.graph.nodes):
            return None
        shared, key = query.shared, (self.pack.pattern, self.pack.engine)
        if key not in shared:
            # Each copy of a tee starts from the first assignment, and the search runs only as far as any has read.
            (shared[key],) = tee(self.assignments(query, self.search(query)), 1)
        bindings: Iterator[Binding] = copy(shared[key])
        for binding in bindings:
            for predicate in self._predicates:
                verdict = predicate, id(binding)
                if verdict not in shared:
                    shared[verdict] = predicate(binding, {})
                if not shared[verdict]:
                    break
            else:
                if not self.pack.native_matchers or not self.native_refusal(binding, None):
                    return binding
        return None

    def search(self, query: Query) -> Search:
        pack = self.pack
        return Search(pack.pattern, query.graph, query.target, whole=bool(pack.pattern.steps), criteria_cost=pack.cost)

    def assignments(self, query: Query, search: Search) -> Iterator[Binding]:
        symbols = self.native_symbols(query)
        if symbols is None:
            return
        for binding in search:
            binding[SYMBOLS_SLOT] = symbols
            if not query.knobs or self._set_knobs(binding, query.knobs):
                yield binding

    def native_symbols(self, query: Query) -> Mapping[str, Any] | None:
        """The names that the engine's native graph match binds, or None if it declines."""
        if not (symbol := self.pack.native_graph_match):
            return {}
        if symbol not in query.shared:
            bound = natives.call(symbol, query.graph, query.target)
            if not isinstance(bound, Mapping):
                bound = {} if bound else None
            query.shared[symbol] = bound
        return query.shared[symbol]  # type: ignore[no-any-return]

    def native_refusal(self, binding: Binding, kernel: Kernel | None) -> str | None:
        """The first native matcher of that scope, graph or kernel, to say no."""
        for umd in self.pack.native_matchers:
            if (umd.scope == "graph") == (kernel is None):
                problem = natives.Problem(self.pack.checker, binding, kernel.metadata if kernel else None)
                if not natives.call(str(umd.match_symbol), problem):
                    return umd.match_symbol
        return None

    def workspace_bytes(self, binding: Binding, kernels: Sequence[Kernel]) -> list[int]:
        pack = self.pack
        if pack.udd.descriptor.dispatch_symbol:
            return [built_natively(pack, binding, kernel).workspace_bytes for kernel in kernels]
        sizes = pack.engine.lowered(lower_rows, [pack.dispatch.workspace_bytes])
        return [size for (size,) in sizes(binding, [kernel.metadata for kernel in kernels])]

    def class_numbers(self, fields: frozenset[str]) -> list[int]:
        """A number for each kernel, which is the same for kernels that agree in the fields."""
        if fields not in self._class_numbers:
            self._class_numbers[fields] = class_numbers([kernel.metadata for kernel in self.pack.kernels], fields)
        return self._class_numbers[fields]

    @lazy
    def _predicates(self) -> list[Predicate]:
        by_matcher = ([each for each in clauses if not each.kernel_fields] for clauses in self.pack.clauses_by_matcher)
        return [self.pack.engine.lowered(lower_predicate, clauses) for clauses in by_matcher if clauses]

    @lazy
    def _takes_tensors(self) -> Predicate:
        return self.pack.engine.lowered(lower_predicate, self.pack.tensor_conditions.tests)

    def _filter(self, launches: bool) -> BitsetFilter:
        if launches not in self._filters:
            limits = self.pack.dispatch.limits.tests if launches else []
            groups = [
                group
                for clauses in ([each for each in self.pack.clauses if each.kernel_fields], limits)
                for group in sorted(_by_fields(clauses), key=lambda group: len(group[0].kernel_fields))
            ]
            self._filters[launches] = bitset_filter(groups, [kernel.metadata for kernel in self.pack.kernels])
        return self._filters[launches]

    def _set_knobs(self, binding: Binding, knobs: Mapping[str, Any]) -> bool:
        """Replaces the attributes that run-time knobs set. False if the node of one was skipped."""
        for name in knobs.keys() & self.pack.knob_targets.keys():
            slot, attribute = self.pack.knob_targets[name]
            if binding[slot] is None:
                return False
            index = next(index for index, node in enumerate(binding[GRAPH_SLOT].nodes) if node is binding[slot])
            binding[GRAPH_SLOT] = binding[GRAPH_SLOT].with_attribute(index, attribute, knobs[name])
            binding[slot] = binding[GRAPH_SLOT].nodes[index]
        return True


def _by_fields(clauses: Iterable[Expr]) -> Iterable[list[Expr]]:
    groups: dict[frozenset[str], list[Expr]] = {}
    for clause in clauses:
        groups.setdefault(clause.kernel_fields, []).append(clause)
    return groups.values()
