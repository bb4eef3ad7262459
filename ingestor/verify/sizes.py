"""How large a trial may be."""

from typing import NamedTuple

from ingestor.backends import Target
from ingestor.backends.targets import CPU
from umd.graph import Graph
from umd.testing.distance import Gap, all_of, to_at_most
from umd.testing.space import Case

# This many outputs fill a block of most kernels.
BULK = 2048


def widest_span(graph: Graph) -> int:
    return max((tensor.span for tensor in graph.tensors.values() if not tensor.virtual), default=0)


def output_elements(graph: Graph) -> int:
    return sum(tensor.numel for tensor in graph.outputs)


class SizeLimit(NamedTuple):
    """The most that a graph may have of each. `span_bytes` counts the gaps of views too."""

    elements: int
    flops: int
    span_bytes: int

    def to_fit(self, case: Case) -> Gap:
        tensors = (tensor for tensor in case.graph.tensors.values() if not tensor.virtual)
        span_bytes = sum(tensor.span * (tensor.element_bytes or 1) for tensor in tensors)
        return all_of(
            [
                to_at_most(case.elements, self.elements, ["size"]),
                to_at_most(case.graph.flops or 0, self.flops, ["size"]),
                to_at_most(span_bytes, self.span_bytes, ["size", "layout", "dtype"]),
            ]
        )


class SizeLimits(NamedTuple):
    """The limits for most trials, for the few large ones, and for a kernel that accepts nothing smaller."""

    usual: SizeLimit
    large: SizeLimit
    largest: SizeLimit


def size_limits(target: Target, far: bool | None, workers: int) -> SizeLimits:
    """The limits on a device that `workers` processes share. With `far`, large graphs may have offsets past 32 bits."""
    is_cpu = target.backend == "cpu"
    reaches_far = not is_cpu if far is None else far
    span_bytes = (
        min(((CPU if is_cpu else target).total_global_mem or 0) // (2 * workers), 9 << 30) if reaches_far else 0
    )
    return SizeLimits(
        SizeLimit(1 << 17, 1 << 23, 1 << 22) if is_cpu else SizeLimit(1 << 20, 1 << 28, 1 << 25),
        SizeLimit(1 << 23, 1 << 28 if is_cpu else 1 << 31, max(span_bytes, 1 << 27)),
        SizeLimit(1 << 26, 1 << 32 if is_cpu else 1 << 37, max(span_bytes, 1 << 30)),
    )
