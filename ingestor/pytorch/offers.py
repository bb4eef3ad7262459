"""A candidate region in one layout, as the graph that the library is asked about."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.fx import Node

from ingestor.pytorch.editing import value_of
from ingestor.pytorch.forms import AS_IT_IS, CHANNELS_LAST, CONTIGUOUS, Form
from ingestor.pytorch.internals import example_size
from ingestor.pytorch.mappings import translate
from ingestor.pytorch.program import Program
from ingestor.pytorch.regions import Candidate
from umd.files.errors import GraphError
from umd.graph import Graph
from umd.graph.layout import Ints, channels_last
from umd.lazy import lazy

# These ops have a batch axis, then channels, then space.
_SPATIAL = ("convolution", "pool", "batch_norm")


class Offer(NamedTuple):
    """`forms` and `orders` are those of the inputs and then the outputs. A broadcast input has no order."""

    source: "Offers"
    forms: list[Form]
    orders: tuple[Ints | None, ...]
    channels_last: bool
    graph: Graph
    places: dict[int, int]

    @property
    def device(self) -> Any:
        return value_of(self.source.results[0]).device


class Offers:
    """A candidate's graph in each layout, the best first. Each is made when it is first asked for."""

    def __init__(self, candidate: Candidate, prefers_channels_last: bool) -> None:
        self.candidate, self._prefers_channels_last = candidate, prefers_channels_last
        self.results = [each.result for each in candidate.exits]
        self.program, self.inputs = Program.of(candidate.steps, self.results)
        # Why there is no graph, once that has been found.
        self.fault: str | None = None
        self._made: dict[int, Offer] = {}

    def __iter__(self) -> Iterator[Offer]:
        for number, (forms, is_last) in enumerate(self._layouts):
            if number not in self._made and not self.fault:
                try:
                    orders = tuple(_order(form, is_last) for form in forms)
                    self._made[number] = Offer(self, forms, orders, is_last, *translate(self.program, forms, is_last))
                except GraphError as error:
                    self.fault = str(error)
            if number in self._made:
                yield self._made[number]

    @lazy
    def _layouts(self) -> list[tuple[list[Form], bool]]:
        forms = [*map(form_of, self.inputs), *(_dense(form_of(each)) for each in self.results)]
        main = next((step for step in self.candidate.steps if any(name in str(step.target) for name in _SPATIAL)), None)
        layouts, rank, has_channels_last = [AS_IT_IS, CONTIGUOUS], 0, False
        if main:
            x = form_of(main.args[0])
            rank = len(x.dims)
            is_ahead = self._prefers_channels_last and rank > 3 and "convolution" in str(main.target)
            layouts.insert(0 if is_ahead else 1, CHANNELS_LAST)
            images = [form for form in forms if len(form.dims) == rank]
            has_channels_last = any(_is_plainly_channels_last(form) for form in images)
        found: list[tuple[list[Form], bool]] = []
        for layout in layouts:
            is_last = layout == CHANNELS_LAST or (layout == AS_IT_IS and has_channels_last)
            if (each := ([form.in_layout(layout, rank) for form in forms], is_last)) not in found:
                found.append(each)
        return found


def form_of(node: Node) -> Form:
    """The node's form in the call that is being compiled."""
    fake = value_of(node)
    dims, strides = ([example_size(each) or 0 for each in sizes] for sizes in (fake.shape, fake.stride()))
    return Form.make(fake.dtype, dims, strides)


def _dense(form: Form) -> Form:
    return form.dense(form.order)


def _is_plainly_channels_last(form: Form) -> bool:
    rank = len(form.dims)
    return not form.is_broadcast and form.follows(channels_last(rank)) and not form.follows(tuple(range(rank)))


def _order(form: Form, is_last: bool) -> Ints | None:
    strides = form.full_strides(is_last)
    usual = [tuple(range(len(strides))), channels_last(len(strides))]
    return None if form.is_broadcast else next(filter(form.follows, usual[::-1] if is_last else usual), form.order)
