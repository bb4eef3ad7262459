"""The graphs that a pack accepts, in the order in which they are worth finding."""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import partial
from itertools import cycle, islice
from random import Random

from ingestor.loading.kernel import Kernel
from ingestor.verify.rule import PackRule
from ingestor.verify.sizes import BULK, SizeLimit, SizeLimits, output_elements, widest_span
from umd.expr import Expr
from umd.testing.choices import SIZES, Choice
from umd.testing.distance import Gap, Miss, all_of
from umd.testing.explorer import PATIENT, Explorer
from umd.testing.space import Case
from umd.testing.tensors import FAR

_LONG_AXES = (2049, 4099, 65537, 65537, 2**20 + 1)
# Each is a few tiles of most kernels, and part of another.
_TILED_AXES = (75, 75, 139, 277)
_AIMS_FOR_EACH_LARGE = 20
_BLIND_SAMPLES = 20_000
# How many fruitless steps the search for a kernel's graph takes.
_PATIENCE = 60


class GraphFinder:
    """A search for graphs: one for each kernel, and then those at the edges of what the pack accepts."""

    def __init__(self, rule: PackRule, limits: SizeLimits, seed: int) -> None:
        self._rule = rule
        self._usual, self._large, self._largest = limits
        self.explorer = Explorer(rule, rule.space, Random(seed), self._to_fit)
        self._seed = seed
        # The limit within which each kernel's graph was found.
        self._limits: dict[Kernel, SizeLimit] = {}

    def for_kernel(self, index: int) -> Case | None:
        """A well-formed graph on which the kernel has something to do."""
        explorer = self.explorer
        # The first graph is the hardest to find, and shows the way to the rest.
        attempts = 12 if not explorer.tried else 6 if explorer.pool else 2
        if self._rule.pack.symbols and not explorer.tried:
            explorer.sampled(self._to_work, _BLIND_SAMPLES)
        return explorer.keep(self._within([self._usual, self._large], index, attempts))

    def for_missed_kernel(self, index: int, tried: Container[bytes]) -> Case | None:
        """Another graph for the kernel, from a search that goes up to the largest size.

        `tried` has the keys of the graphs that will not do.
        """
        return self._within([self._usual, self._large, self._largest], index, 6, tried)

    def _within(
        self, limits: Sequence[SizeLimit], index: int, attempts: int, tried: Container[bytes] = ()
    ) -> Case | None:
        """A graph for the kernel, within the first of the limits that has one."""
        kernel = self._rule.kernels[index]
        for limit in limits:
            self._limits[kernel] = limit
            case = self.explorer.reach(self._to_work, attempts, {"kernel": index}, _PATIENCE)
            if case and case.graph.key not in tried:
                return case
        del self._limits[kernel]
        return None

    def edges(self) -> Iterator[Case | None]:
        """An endless supply of graphs at the edges, with None for each aim that was missed."""
        edges = self.explorer.edges()
        for aim in cycle([self._long_axis, self._unmet_condition, self._long_axis, self.far]):
            for case in islice(edges, _AIMS_FOR_EACH_LARGE - 1):
                yield case
                if case and self.explorer.random.randrange(3) == 0 and (grown := self._grown(case)):
                    yield grown
            yield aim()

    def tiled_axes(self) -> Iterator[Case | None]:
        """An endless supply of graphs of the usual size, in which each axis in turn is several tiles long.

        A loop inside a kernel shows in no formula, and few other graphs take it round more than once.
        """
        random, turns = Random(self._seed), Counter[str]()
        explorer = Explorer(self._rule, self._rule.space, random, self._to_fit)
        while True:
            like = random.choice(self.explorer.pool)
            names = [choice.name for choice in like.choices.values() if choice.options is SIZES]
            if name := min(names, key=turns.__getitem__, default=None):
                turns[name] += 1
            yield explorer.mend(like, {name: random.choice(_TILED_AXES)}, self._to_work, PATIENT) if name else None

    def far(self) -> Case | None:
        """A small view whose offsets pass 32 bits."""
        if self._large.span_bytes <= min(FAR):
            return None
        # Wide elements seldom fit.
        for narrow in ({"graph.dtype": "HALF"}, {}) * 2:
            case = self._pinned(lambda choice: choice.name.endswith(".far"), FAR, narrow)
            if case and widest_span(case.graph) > min(FAR):
                return case
        return None

    def is_large(self, case: Case) -> bool:
        return bool(self._usual.to_fit(case))

    def is_outsize(self, case: Case) -> bool:
        """Whether the graph is larger than its kernel needs."""
        return bool(self._to_fit(case))

    def _to_fit(self, case: Case) -> Gap:
        return self._limits.get(self._rule.kernel_of(case), self._usual).to_fit(case)

    def _to_work(self, case: Case) -> Gap:
        empty = [choice for choice in case.choices.values() if choice.topic == "size" and choice.value == 0]
        idle = Gap(0.5, (Miss(["size"], [choice.owner for choice in empty], 0, 2),)) if case.is_empty else Gap()
        return all_of([self.explorer.to_rule(case), self._to_fit(case), idle, Gap(len(case.defects), (Miss(),))])

    def _to_accept_large(self, case: Case, condition: Expr | None = None) -> Gap:
        return all_of([self._rule.to_accept(case, condition), self._large.to_fit(case)])

    def _grown(self, case: Case) -> Case | None:
        """The same edge, in a graph that fills several blocks: a fast path may serve only whole ones."""
        sizes = [choice for choice in case.choices.values() if choice.options is SIZES]
        if case.defects or not sizes or not 0 < (count := output_elements(case.graph)) < BULK:
            return None
        choice = self.explorer.random.choice(sizes)
        pin = {choice.name: choice.value * (2 * BULK // count | 1)}
        return self.explorer.mend(case, pin, self._to_work, 0)

    def _long_axis(self) -> Case | None:
        return self._pinned(lambda choice: choice.options is SIZES, _LONG_AXES)

    def _pinned(
        self, is_wanted: Callable[[Choice], bool], values: Sequence[int], also: Mapping[str, str] = {}
    ) -> Case | None:
        random = self.explorer.random
        like = random.choice(self.explorer.pool)
        names = [choice.name for choice in like.choices.values() if is_wanted(choice)]
        pin = {random.choice(names): random.choice(values)} if names else {}
        return self.explorer.mend(like, {**pin, **also}, self._to_accept_large, PATIENT)

    def _unmet_condition(self) -> Case | None:
        explorer = self.explorer
        unmet: list[Expr | None] = [
            each for index, each in enumerate(self._rule.conditions) if index not in explorer.met
        ]
        goal = partial(self._to_accept_large, condition=explorer.random.choice(unmet or [None]))
        return explorer.reach(goal, 1)
