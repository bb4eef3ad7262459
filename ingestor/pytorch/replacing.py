"""Putting the operator `torch.ops.ukd.region` in the place of a region's nodes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import getitem

import torch
from torch.fx import Node

from ingestor.pytorch.choosing import KernelChooser
from ingestor.pytorch.editing import SIZE, Editor, value_of
from ingestor.pytorch.launching import REGION, Taken, register
from ingestor.pytorch.offers import Offer, form_of
from ingestor.pytorch.views import replay
from ingestor.selection.catalog import Candidate
from umd.graph.layout import Ints

aten = torch.ops.aten


def replace(editor: Editor, offer: Offer, chooser: KernelChooser, kernel: Candidate, is_frozen: bool) -> Taken:
    offers, (steps, exits, members, unread) = offer.source, offer.source.candidate
    fakes = [*map(value_of, offers.results)]
    dtypes, shapes = tuple(fake.dtype for fake in fakes), tuple((tuple(fake.shape), fake.stride()) for fake in fakes)
    winner = ([form.dims for form in offer.forms], kernel.id) if chooser.settings.measure else None
    results = None if offers.is_dynamic else shapes
    taken = Taken(offers.program, chooser, offer.channels_last, offer.orders, dtypes, results, winner, {})
    key, taken = register(taken, [*map(value_of, offers.inputs)])

    last = max(member for member in members if member.target is not getitem)
    call, inputs = partial(editor.call, last), list(offers.inputs)
    weights = [step.args[1] for step in steps if step.target is aten.convolution.default and is_frozen]
    for place, (node, form) in enumerate(zip(offers.inputs, offer.forms, strict=False)):
        if node in weights and form != form_of(node):
            # Inductor would change the layout at each call. In the graph, freezing does it once.
            inputs[place] = _dense_copy(call, node, form.order)
    region = call(REGION, inputs, key)
    for index, (replaced, _, views, bias) in enumerate(exits):
        result = replay(editor, last, call(getitem, region, index), views)
        replaced.replace_all_uses_with(result if bias is None else call(aten.add.Tensor, result, bias))
    for node in unread:
        fake = value_of(node)
        node.replace_all_uses_with(call(aten.full.default, list(fake.shape), 0, dtype=fake.dtype, device=fake.device))
    editor.settle([*members, *_move_sizes(call, members, last, call(getitem, region, 0))])
    return taken


def _move_sizes(call: Callable[..., Node], members: Sequence[Node], last: Node, result: Node) -> Iterator[Node]:
    """Reads symbolic sizes from the region's result, and not from the values inside it. Gives the reads it replaced.

    A size that is needed sooner keeps its node in the graph. Inductor knows the size, and never computes that node.
    """
    axes = {str(size): axis for axis, size in enumerate(value_of(result).shape)}
    for read in [user for member in members for user in member.users if user.target is SIZE]:
        if (axis := axes.get(str(value_of(read)))) is not None and all(user > last for user in read.users):
            read.replace_all_uses_with(call(SIZE, result, axis))
            yield read


def _dense_copy(call: Callable[..., Node], node: Node, order: Ints) -> Node:
    dense = call(aten.clone.default, call(aten.permute.default, node, order), memory_format=torch.contiguous_format)
    return call(aten.permute.default, dense, [*map(order.index, range(len(order)))])
