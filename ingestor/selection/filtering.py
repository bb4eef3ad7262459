"""Which of a pack's kernels apply to a graph. Kernels are bits of an integer, in the pack's order."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import cache, lru_cache, partial
from itertools import tee
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from ingestor.backends.targets import Target
from ingestor.loading import archs
from ingestor.loading.kernel import Kernel
from ingestor.loading.pack import Pack
from ingestor.selection import natives
from ingestor.selection.bitsets import BitsetFilter, KernelClasses, bitset, bitset_filter, members
from ingestor.selection.plan_builders import unfit_launches
from ingestor.selection.sharing import structure_key
from ingestor.selection.specialising import built_natively
from umd.expr import Binding, Expr, lower_predicate, lower_rows
from umd.expr.lowering import Predicate
from umd.expr.tree import FIRST_PATTERN_SLOT, GRAPH_SLOT, SYMBOLS_SLOT, walk
from umd.graph import OPS, Graph
from umd.lazy import lazy
from umd.matching.conditions import Condition
from umd.matching.pattern import Pattern
from umd.matching.search import Search

_KERNELS_IN_A_CLASS = 3


class Query(Struct, eq=False, dict=True):
    """One graph on one target. It keeps the work that packs with the same pattern or matcher can share."""

    graph: Graph
    target: Target
    knobs: Mapping[str, Any]
    max_workspace: int | None
    allow: frozenset[str] = frozenset()
    shared: dict[Any, Any] = {}

    @lazy
    def structure(self) -> bytes:
        return structure_key(self.graph)

    def not_allowed(self, pack: Pack) -> list[str]:
        """The pack's relaxations that the caller has neither allowed nor named as the value of a knob."""
        return sorted(name for name in pack.relaxations - self.allow if name not in self.knobs.values())


class Verdict(Struct, frozen=True):
    """How far a pack got with a graph. `failed` is the step at which the whole pack declined, if it did."""

    failed: Literal["pack", "graph", "pattern", "tensors"] | None
    binding: Binding = []
    # The bitsets of the kernels that pass their clauses and limits, and of those that are not `refused` after that.
    passed: int = 0
    alive: int = 0
    refused: dict[Kernel, str] = {}


class KernelFilter:
    """The tests of one pack's kernels on one arch. Everything is lowered on first use."""

    def __init__(self, pack: Pack, arch: str) -> None:
        self.pack = pack
        superseded = pack.engine.superseded_on(arch)
        fits = {entries: archs.closeness(entries, arch) for entries in {kernel.arch for kernel in pack.kernels}}
        self.for_arch = bitset(bool(fits[kernel.arch]) and kernel not in superseded for kernel in pack.kernels)
        self.usable = self.for_arch & bitset(bool(kernel.code) for kernel in pack.kernels)
        self.kernels: Callable[..., tuple[Kernel, ...]] = lru_cache(maxsize=256)(partial(members, pack.kernels))
        self.classes = cache(partial(KernelClasses, [kernel.metadata for kernel in pack.kernels]))
        self._filter = cache(self._lowered_filter)

    @property
    def is_usable(self) -> bool:
        return self.usable != 0 and (not self.pack.symbols or all(map(natives.is_registered, self.pack.symbols)))

    def apply(self, query: Query) -> Verdict:
        """Takes the steps that `Pack` lists. Whether its relaxations are allowed is left to the caller."""
        pack = self.pack
        if not self.is_usable:
            return Verdict("pack")
        if not pack.graph_conditions.hold([query.graph], {}):
            return Verdict("graph")
        binding = self._bind(query)
        if binding is None:
            return Verdict("pattern")
        if not self._takes_tensors(binding, {}):
            return Verdict("tensors", binding)
        passed = self._filter(query.graph.writes_nothing)(binding, self.usable)
        may_refuse = passed and (pack.symbols or query.max_workspace is not None)
        if may_refuse and (refused := self._refusals(query, binding, self.kernels(passed))):
            return Verdict(None, binding, passed, passed & ~bitset(map(refused.__contains__, pack.kernels)), refused)
        return Verdict(None, binding, passed, passed)

    def kernel_tests(self, writes_nothing: bool) -> tuple[list[Expr], list[Condition]]:
        """The clauses and the limits that each kernel must pass."""
        clauses = [clause for clause in self.pack.clauses if clause.kernel_fields]
        return clauses, [] if writes_nothing else self.pack.dispatch.limits

    def _refusals(self, query: Query, binding: Binding, kernels: Sequence[Kernel]) -> dict[Kernel, str]:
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

    def _bind(self, query: Query) -> Binding | None:
        """The first assignment that covers the graph and satisfies every clause that does not read `$kernel`."""
        if 0 < self.pack.pattern.most_nodes < len(query.graph.nodes):
            return None
        shared, key = query.shared, (self.pack.pattern, self.pack.engine)
        if key not in shared:
            # Each copy of a tee starts from the first assignment, and the search runs only as far as any has read.
            (shared[key],) = tee(self.assignments(query, self.search(query)), 1)
        bindings: Iterator[Binding] = copy(shared[key])
        for binding in bindings:
            for predicate, is_settled in self._predicates:
                verdict = predicate, id(binding)
                if verdict not in shared:
                    shared[verdict] = predicate(binding, {})
                if not shared[verdict]:
                    if is_settled and not query.knobs and self._has_one_root(query.graph):
                        return None
                    break
            else:
                if not self.pack.native_matchers or not self.native_refusal(binding, None):
                    return binding
        return None

    def _has_one_root(self, graph: Graph) -> bool:
        """Whether every assignment gives the pattern's first node the same node and tensors."""
        root = self.pack.pattern.steps[0]
        found = [OPS[node.op] for node in graph.nodes if node.op in (root.opcodes or ())]
        return len(found) == 1 and not found[0].commutes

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

    @lazy
    def _predicates(self) -> list[tuple[Predicate, bool]]:
        """Each matcher's test of the graph, and whether the pattern's first node settles all that it reads."""
        by_matcher = ([each for each in clauses if not each.kernel_fields] for clauses in self.pack.clauses_by_matcher)
        lowered = partial(self.pack.engine.lowered, lower_predicate)
        settled = _settled_by_root(self.pack.pattern)
        return [(lowered(each), bool(settled) and _slots_in(each) <= settled) for each in by_matcher if each]

    @lazy
    def _takes_tensors(self) -> Predicate:
        return self.pack.engine.lowered(lower_predicate, self.pack.tensor_conditions.tests)

    def _lowered_filter(self, writes_nothing: bool) -> BitsetFilter:
        clauses, limits = self.kernel_tests(writes_nothing)
        groups = [*_by_fields(clauses), *_by_fields(limit.test for limit in limits)]
        # Where most kernels differ in a group's fields, sharing its `let` values with other groups saves more.
        shared: list[tuple[frozenset[str], list[Expr]]] = []
        fields_of_rest, rest = frozenset[str](), list[Expr]()
        for fields, tests in groups:
            if self.classes(fields).count * _KERNELS_IN_A_CLASS <= len(self.pack.kernels) or not fields:
                shared.append((fields, tests))
            else:
                fields_of_rest, rest = fields_of_rest | fields, rest + tests
        groups = [*shared, (fields_of_rest, rest)] if rest else shared
        return bitset_filter([(tests, self.classes(fields)) for fields, tests in groups])

    def _set_knobs(self, binding: Binding, knobs: Mapping[str, Any]) -> bool:
        """Replaces the attributes that run-time knobs set. False if the node of one was skipped."""
        for name in knobs.keys() & self.pack.knob_targets.keys():
            slot, attribute = self.pack.knob_targets[name]
            if binding[slot] is None:
                return False
            index = next(index for index, node in enumerate(binding[GRAPH_SLOT].nodes) if node is binding[slot])
            binding[GRAPH_SLOT] = binding[GRAPH_SLOT].with_attribute(index, attribute, knobs[name])
            binding[slot] = binding[GRAPH_SLOT].nodes[index]
            if (tail := self.pack.pattern.tail) and tail.taken:
                binding[tail.slot] = replace(binding[tail.slot], graph=binding[GRAPH_SLOT])
        return True


def _settled_by_root(pattern: Pattern) -> set[int]:
    """The slots that are the same in all assignments which agree on the pattern's first node."""
    slots = {root.slot for root in pattern.steps[:1]}
    slots |= {link.slot for root in pattern.steps[:1] for link in root.inputs + root.outputs}
    if (tail := pattern.tail) and tail.taken and slots.issuperset([tail.start, *tail.outside]):
        slots |= {tail.slot, tail.result}
    return slots


def _slots_in(clauses: Sequence[Expr]) -> set[int]:
    return {each.value for each in walk(clauses) if each.op == "slot" and each.value >= FIRST_PATTERN_SLOT}


def _by_fields(clauses: Iterable[Expr]) -> list[tuple[frozenset[str], list[Expr]]]:
    """The clauses, grouped by the kernel's fields that they read. Groups with fewer fields come first."""
    groups: dict[frozenset[str], list[Expr]] = {}
    for clause in clauses:
        groups.setdefault(clause.kernel_fields, []).append(clause)
    return sorted(groups.items(), key=lambda group: len(group[0]))
