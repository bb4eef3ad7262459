"""A pack on one device, as something that a search can aim at."""

from collections.abc import Iterator
from functools import lru_cache

from ingestor.backends import Target
from ingestor.loading.kernel import Kernel
from ingestor.loading.pack import Pack
from ingestor.recipe import Recipe
from ingestor.selection.declines import pack_declines
from ingestor.selection.filtering import KernelFilter, Query
from ingestor.selection.specialising import make_recipe
from umd.expr import Binding, Expr, Interpreter, references
from umd.expr.tree import DEVICE_SLOT, FIRST_PATTERN_SLOT
from umd.graph import Graph
from umd.testing.choices import Constants
from umd.testing.distance import Gap, GapMeter, Miss, all_of
from umd.testing.rule import Rule
from umd.testing.space import Case, Setting, Space


class PackRule(Rule):
    """A pack's criteria, with selection itself giving the verdicts. A case names one of `kernels`."""

    def __init__(self, pack: Pack, target: Target) -> None:
        self.pack, self._target = pack, target
        self._filter = kernel_filter = KernelFilter(pack, target.arch)
        self.kernels = kernel_filter.kernels(kernel_filter.usable)
        self.is_usable = kernel_filter.is_usable
        self._apply = lru_cache(64)(lambda graph: kernel_filter.apply(self._query(graph)))
        self.recipe = lru_cache(64)(self._recipe)

        codes = {id(code): code for kernel in self.kernels for code in kernel.code.values()}.values()
        defines = [*pack.defines.values(), *(value for code in codes for value in code.defines.values())]
        formulas = [limit.shown[0] for limit in pack.dispatch.limits if limit.shown]
        formulas += [define for define in defines if isinstance(define, Expr)]
        super().__init__(pack.pattern, pack.clauses, pack.graph_conditions, formulas)

        metadata = [kernel.metadata for kernel in self.kernels]
        constants = Constants(self.exprs, [*defines, *(value for fields in metadata for value in fields.values())])
        self.space = Space(pack.pattern, Setting(metadata, target), constants)

    def meant_for_device(self) -> list[Kernel]:
        """The kernels of the device's arch, less those that its facts rule out whatever the graph."""
        tests = [*self.pack.clauses, *self.pack.dispatch.limits.tests]
        tests = list(filter(_is_about_device, tests))
        binding: Binding = [None] * FIRST_PATTERN_SLOT
        binding[DEVICE_SLOT] = self._target
        of_arch = self._filter.kernels(self._filter.for_arch)
        return [kernel for kernel in of_arch if False not in map(Interpreter(binding, kernel.metadata), tests)]

    def kernel_of(self, case: Case) -> Kernel:
        index: int = case.choices["kernel"].value
        return self.kernels[index]

    def applicable(self, graph: Graph) -> tuple[Kernel, ...]:
        return self._filter.kernels(self._apply(graph).alive)

    def binding(self, graph: Graph) -> Binding:
        """The binding of a graph that some kernel applies to."""
        return self._apply(graph).binding

    def _recipe(self, graph: Graph, kernel: Kernel) -> Recipe:
        return make_recipe(self.pack, self.binding(graph), kernel)

    def bindings(self, case: Case) -> Iterator[Binding]:
        query = self._query(case.graph)
        return self._filter.assignments(query, self._filter.search(query))

    def accepted_binding(self, case: Case) -> Binding | None:
        return self.binding(case.graph) if self.kernel_of(case) in self.applicable(case.graph) else None

    def implies(self, other: Rule) -> bool:
        """Never known: a pack launches the first assignment that fits, so fewer clauses may decline more."""
        return False

    def why_declined(self, case: Case) -> str:
        return self.refusal_of(case.graph, self.kernel_of(case))

    def refusal_of(self, graph: Graph, kernel: Kernel | None = None) -> str:
        declines = pack_declines(self._filter, self._query(graph))
        return next((str(decline) for decline, kernels in declines if kernel in kernels or not kernels), "")

    def _refusal(self, case: Case, meter: GapMeter) -> Gap:
        distance, misses = all_of(map(meter.to, self.pack.dispatch.limits.tests))
        # This stays below the distance of any clause. A launch may want a tensor by value, or in memory.
        return Gap(0.5 - 0.25 / (1 + distance), (*misses, Miss(), Miss(["kind"])))

    def _query(self, graph: Graph) -> Query:
        return Query(graph, self._target, {}, None, self.pack.relaxations)


def _is_about_device(test: Expr) -> bool:
    """Whether the test reads the device, and nothing of the graph."""
    roots = {label.partition(".")[0] for label in references([test])}
    return "$device" in roots and roots <= {"$device", "$kernel", "$let"}
