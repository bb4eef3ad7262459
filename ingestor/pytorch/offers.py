"""A candidate region in one layout, as the graph that the library is asked about."""

from collections.abc import Iterator
from copy import copy
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch.fx import Node

from ingestor.pytorch.editing import Editor, value_of
from ingestor.pytorch.forms import AS_IT_IS, CHANNELS_LAST, CONTIGUOUS, Form
from ingestor.pytorch.heads import BATCH_NORM
from ingestor.pytorch.internals import example_size
from ingestor.pytorch.mappings import MAPPERS, main_op, main_ops, translate
from ingestor.pytorch.mappings.norms import WITH_INVERSE_VARIANCE
from ingestor.pytorch.program import AtenCall, AtenProgram
from ingestor.pytorch.regions import Subgraph
from ingestor.pytorch.views import is_view
from umd.files.errors import GraphError
from umd.graph import Graph
from umd.graph.layout import Ints, channels_last
from umd.lazy import lazy

aten = torch.ops.aten

# These ops have a batch axis, then channels, then space.
_SPATIAL = ("convolution", "pool", "batch_norm")
# Inductor writes its own kernels for these, and computes the pointwise ops before them on the way in.
_FUSED = (None, "pointwise", "reduction", "layernorm", "rms_norm", "batchnorm", "batchnorm_inference_variance_ext")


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

    @property
    def needs_pass(self) -> bool:
        """Whether Inductor would launch a kernel just for the ops after the first, having nothing to fuse them into."""
        return len(self.graph.nodes) > 1 and not _feeds_only_fused_ops(self.source.candidate.exits[0].replaced)


class Offers:
    """A candidate's graph in each layout, the best first. Each is made when it is first asked for."""

    def __init__(self, candidate: Subgraph, prefers_channels_last: bool) -> None:
        self.candidate, self._prefers_channels_last = candidate, prefers_channels_last
        self.results = [each.result for each in candidate.exits]
        self.program, self.inputs = AtenProgram.of(candidate.steps, self.results)
        self.main_ops = main_ops(candidate.steps)
        fakes = [*map(value_of, (*self.inputs, *self.results))]
        self.is_dynamic = not all(isinstance(size, int) for fake in fakes for size in (*fake.shape, *fake.stride()))
        self._free_size: int | None = None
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

    def at_size(self, free_size: int) -> Self:
        """The same region, in a call where every free size is this."""
        other = self._copy()
        other._free_size = free_size
        return other

    def with_inverse_variance(self, editor: Editor) -> Iterator[Self]:
        """The same region with hipDNN's other form of any batch norm. The graph then takes the square roots."""
        other, calls = self._copy(), list(self.program.calls)
        for number, (step, (op, args, _)) in enumerate(zip(self.candidate.steps, self.program.calls, strict=True)):
            if op is BATCH_NORM and args[4].call is None and len(editor.users(step.args[4])) == 1:
                call, variance = partial(editor.call, step), step.args[4]
                wide = call(
                    aten._to_copy.default, variance, dtype=torch.promote_types(value_of(variance).dtype, torch.float32)
                )
                other.inputs[args[4].index] = call(aten.rsqrt.default, call(aten.add.Tensor, wide, args[6]))
                calls[number] = AtenCall(WITH_INVERSE_VARIANCE, args[:5], {})
        if other.inputs != self.inputs:
            other.program = self.program._replace(calls=tuple(calls))
            other.main_ops = [op.removesuffix("_variance_ext") for op in self.main_ops]
            yield other

    def _copy(self) -> Self:
        other = copy(self)
        vars(other).pop("_layouts", None)
        other.inputs, other.fault, other._made = list(self.inputs), None, {}
        return other

    @lazy
    def _layouts(self) -> list[tuple[list[Form], bool]]:
        sized = partial(form_of, free_size=self._free_size)
        forms = [*map(sized, self.inputs), *map(_dense, map(sized, self.results))]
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


def form_of(node: Node, free_size: int | None = None) -> Form:
    """The node's form in the call that is being compiled."""
    fake = value_of(node)
    dims, strides = ([example_size(each, free_size) or 0 for each in sizes] for sizes in (fake.shape, fake.stride()))
    return Form.make(fake.dtype, dims, strides)


def _feeds_only_fused_ops(node: Node) -> bool:
    return all(
        _feeds_only_fused_ops(user) if is_view(user) else user.target in MAPPERS and main_op(user) in _FUSED
        for user in node.users
    )


def _dense(form: Form) -> Form:
    return form.dense(form.order)


def _is_plainly_channels_last(form: Form) -> bool:
    rank = len(form.dims)
    return not form.is_broadcast and form.follows(channels_last(rank)) and not form.follows(tuple(range(rank)))


def _order(form: Form, is_last: bool) -> Ints | None:
    return None if form.is_broadcast else form.usual_order(is_last) or form.order
