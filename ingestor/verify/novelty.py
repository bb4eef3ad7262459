"""The order of trials. A compile is dear, so the graphs that are least like those already run go first."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import combinations, count
from math import gcd
from typing import Any, NamedTuple

from ingestor.loading.kernel import Kernel
from ingestor.verify.rule import PackRule
from ingestor.verify.sizes import BULK, output_elements, widest_span
from umd.expr.tree import FIRST_PATTERN_SLOT, GRAPH_SLOT
from umd.graph import Node, Tensor
from umd.matching.tails import Tail, kind_of
from umd.testing.space import Case

_MOST_WAITING = 2000
# What a trait is worth, when it is new to the kernel but not to its pack.
_KERNEL_WEIGHT = 0.05
_KIND_WEIGHT = 8


class Trial(NamedTuple):
    """A kernel on a graph, with the traits by which it is told from other trials."""

    case: Case
    kernel: Kernel
    traits: frozenset[Hashable] = frozenset()
    # The traits that count most: the types in memory, empty operands, the operations, and offsets past 32 bits.
    kinds: frozenset[Hashable] = frozenset()

    @classmethod
    def of(cls, rule: PackRule, case: Case, kernel: Kernel) -> "Trial":
        binding = rule.binding(case.graph)
        graph = binding[GRAPH_SLOT]
        bound = binding[FIRST_PATTERN_SLOT:] or [*graph.nodes, *graph.tensors.values()]
        tail = bound.pop() if bound and isinstance(bound[-1], Tail) else None
        far_bits = (widest_span(graph) >> 31).bit_length()
        kinds = frozenset([*_kinds(bound), (kernel, far_bits) if far_bits else None])
        traits = kinds.union(rule.conditions_met(binding, kernel.metadata), _traits(bound))
        traits = traits.union(_of_tail(tail) if tail else ())
        if output_elements(graph) >= BULK:
            traits |= {("in bulk", trait) for trait in traits}
        return cls(case, kernel, traits, kinds)


class TrialQueue:
    """The trials that wait for a compile, the most novel first."""

    def __init__(self) -> None:
        self._seen: Counter[Hashable] = Counter()
        self._seen_by: defaultdict[Kernel, Counter[Hashable]] = defaultdict(Counter)
        self._heap: list[tuple[float, int, Trial]] = []
        self._arrivals = count()

    def add(self, trial: Trial) -> None:
        heapq.heappush(self._heap, (-self._novelty(trial), next(self._arrivals), trial))
        if len(self._heap) > _MOST_WAITING:
            rated = ((-self._novelty(trial), arrival, trial) for _, arrival, trial in self._heap)
            self._heap = heapq.nsmallest(_MOST_WAITING // 2, rated)

    def take(self) -> Trial | None:
        """Takes the most novel trial. Novelty only falls, so one that still leads when rated again is the best."""
        while self._heap:
            rating, arrival, trial = heapq.heappop(self._heap)
            if (current := -self._novelty(trial)) == rating:
                return trial
            heapq.heappush(self._heap, (current, arrival, trial))
        return None

    def record(self, trial: Trial) -> None:
        self._seen.update(trial.traits)
        self._seen_by[trial.kernel].update(trial.traits)

    def unseen(self, traits: Iterable[Hashable]) -> int:
        return sum(trait not in self._seen for trait in traits)

    def _novelty(self, trial: Trial) -> float:
        to_pack = _rarity(trial.traits, self._seen) + _KIND_WEIGHT * _rarity(trial.kinds, self._seen)
        return to_pack + _KERNEL_WEIGHT * _rarity(trial.traits, self._seen_by[trial.kernel])


def _rarity(traits: frozenset[Hashable], seen: Counter[Hashable]) -> int:
    """The worth of the traits. One trial may be too small to show a fault, so the next few still count a little."""
    return sum(256 >> (2 * seen[trait]) for trait in traits)


def _kinds(bound: list[Any]) -> Iterator[Hashable]:
    for slot, item in enumerate(bound):
        if isinstance(item, Node):
            yield slot, item.op, item.attributes.get("operation")
        elif item and not item.virtual:
            yield from ((slot, item.dtype, "in memory"), (slot, "empty", not item.numel))


def _traits(bound: list[Any]) -> Iterator[Hashable]:
    for slot, item in enumerate(bound):
        found = _of_tensor(item) if isinstance(item, Tensor) else _of_node(item) if item else ["absent"]
        yield from ((slot, trait) for trait in found)
    tensors = [(slot, item) for slot, item in enumerate(bound) if isinstance(item, Tensor) and not item.virtual]
    for (left, a), (right, b) in combinations(tensors, 2):
        yield left, right, "types", a.dtype == b.dtype, a.element_bytes == b.element_bytes
        yield left, right, "shapes", a.rank == b.rank, a.dims == b.dims, _order(a) == _order(b), a.uid == b.uid


def _of_tail(tail: Tail) -> Iterator[Hashable]:
    """Steps and side inputs count wherever they stand, since one header serves them all."""
    yield "steps", tail.step_count
    yield from (("step", kind_of(tail.graph.nodes[index])) for index in tail.order)
    for side in tail.sides_in(tail.graph):
        yield from (("side", trait) for trait in _of_tensor(side))
        yield "side", side.dims == tail.start.dims, side.element_bytes, _order(side) == _order(tail.result)


def _of_tensor(tensor: Tensor) -> Iterator[Hashable]:
    yield tensor.dtype
    yield "kind", tensor.virtual, tensor.value is None, tensor.is_runtime_pass_by_value, tensor.ragged
    if tensor.virtual:
        return
    yield "rank", tensor.rank
    yield "size", tensor.numel.bit_length() // 4
    yield "far", (tensor.span >> 31).bit_length()
    if tensor.numel > 1:
        order = _order(tensor)
        yield "layout", tensor.packed, order == sorted(order), tensor.strides[order[-1]] == 1
        yield "innermost", order[-1]
        yield "aligned", gcd(tensor.alignment, 16)
        yield "overlaps", tensor.span < tensor.numel
    for axis, size in enumerate(tensor.dims):
        yield "axis", axis, size < 2, gcd(size, 32)


def _order(tensor: Tensor) -> list[int]:
    return [axis for axis in tensor.stride_order if tensor.dims[axis] > 1]


def _of_node(node: Node) -> Iterator[Hashable]:
    yield node.compute_data_type
    for name, value in node.attributes.items():
        for index, item in enumerate(value if isinstance(value, tuple) else [value]):
            # Negative, 0, 1 or more.
            yield name, index, (item < 0, item == 0, item == 1) if isinstance(item, int | float) else item
