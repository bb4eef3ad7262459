"""The pass over a traced graph that hands regions to engines."""

from collections.abc import Iterator, Sequence
from functools import partial
from operator import getitem
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, Node

from ingestor.pytorch.choosing import Chooser, Times
from ingestor.pytorch.editing import Editor, value_of
from ingestor.pytorch.engines import Engines, have_room
from ingestor.pytorch.heads import heads
from ingestor.pytorch.internals import guarded_setting, inductor_puts_channels_last, is_freezing
from ingestor.pytorch.launching import REGION, Taken, register
from ingestor.pytorch.mappings import ELEMENTWISE, MAPPERS, main_op
from ingestor.pytorch.measuring import measure
from ingestor.pytorch.offers import Offer, Offers, form_of
from ingestor.pytorch.regions import can_be_step, candidates
from ingestor.pytorch.reporting import Region, record
from ingestor.pytorch.settings import Settings
from ingestor.pytorch.views import is_view, replay
from ingestor.selection.catalog import Candidate, Catalog
from ingestor.trial.fingerprints import graph_id

aten = torch.ops.aten

# PyTorch's older flags set these too.
_TF32_FLAGS = {"convolution": "backends.cudnn.conv.fp32_precision", "matmul": "backends.cuda.matmul.fp32_precision"}


class Partition:
    """One graph's regions."""

    def __init__(self, graph: Graph, engines: Engines, settings: Settings) -> None:
        self._editor, self._engines, self._settings = Editor(graph), engines, settings
        is_training = any(node.meta.get("partitioner_tag") == "is_backward" for node in graph.nodes)
        self._may_put_channels_last = inductor_puts_channels_last(graph, is_training)
        self._is_frozen = is_freezing() and not is_training
        self._choosers: dict[tuple[Any, bool], Chooser] = {}
        self._gone: set[Node] = set()
        self._reported: set[Node] = set()
        self._has_put_channels_last = False

    def run(self) -> bool:
        """Replaces each region that is taken. Says whether a convolution on a GPU now has its channels last."""
        for node in list(self._editor.graph.nodes):
            if node not in self._gone and node.op == "call_function" and node.target in MAPPERS:
                self._start_at(node)
                self._editor.settle()
        return self._has_put_channels_last

    def _start_at(self, anchor: Node) -> None:
        if not can_be_step(anchor):
            if anchor.target not in ELEMENTWISE:
                reason = "an operand is empty, is not floating-point, or has a size or a setting that is not known"
                record(Region(_names([anchor]), None, partial(str, reason)))
            return None
        chooser, is_pointwise = self._chooser([anchor]), anchor.target in ELEMENTWISE
        if main_op(anchor) is None:
            return None
        if is_pointwise and anchor in self._reported and not have_room(chooser.authored, _main_ops([anchor])):
            return None
        regions = self._regions(anchor, chooser)
        # Inductor fuses pointwise ops with their neighbours, which no built-in kernel can.
        for is_authored in (True,) if is_pointwise else (True, False):
            if found := self._first_accepted(regions, is_authored):
                self._dump(regions, found[0])
                return self._consider(*found, is_authored)
        self._dump(regions, None)
        self._explain(anchor, regions)
        return None

    def _regions(self, anchor: Node, chooser: Chooser) -> list[Offers]:
        """The candidates that start at a node, the largest first."""
        engines = [*chooser.authored, *chooser.built_in]

        def may_join(steps: Sequence[Node]) -> bool:
            return have_room(engines, _main_ops(steps))

        found = [
            candidate
            for head in heads(self._editor, anchor, self._is_frozen)
            for candidate in candidates(self._editor, head, may_join)
        ]
        found.sort(key=lambda each: (each.exits[0].bias is not None, -len(each.members)))
        return [Offers(each, self._may_put_channels_last and chooser.device != "cpu") for each in found]

    def _first_accepted(self, regions: Sequence[Offers], is_authored: bool) -> tuple[Offer, Catalog] | None:
        for offers in regions:
            chooser = self._chooser(offers.candidate.steps)
            engines = chooser.authored if is_authored else chooser.built_in
            if have_room(engines, _main_ops(offers.candidate.steps)):
                for offer in offers:
                    if catalog := chooser.catalog(offer.graph, engines):
                        return offer, catalog
        return None

    def _consider(self, offer: Offer, catalog: Catalog, is_authored: bool) -> None:
        """Takes a region that an engine accepts, unless the engine is built in and is not known to be faster."""
        chooser, kernel = self._chooser(offer.source.candidate.steps), catalog.best
        must_win = not is_authored and self._settings.builtin == "faster"
        if self._settings.measure and (must_win or len(catalog.candidates) > 1):
            kernel, measured = measure(chooser, catalog, offer, with_inductor=must_win)
            times: Times | None = measured
        else:
            times = chooser.estimate(catalog) if must_win else None
        if not must_win:
            reason = "it is your engine" if is_authored else 'builtin is "always"'
        elif times:
            reason = f"{times.how} at {times.ours:.1f} µs, against {times.inductor:.1f} µs for Inductor"
        else:
            arch = catalog.query.target.arch
            reason = f'nothing shows that {catalog.engine.name} beats Inductor on {arch}; try mode="max-autotune"'
        if kernel and (not must_win or (times and times.ours < times.inductor)):
            self._take(offer, kernel, reason)
        else:
            self._decline(offer.source, offer, partial(str, reason))

    def _take(self, offer: Offer, kernel: Candidate, reason: str) -> None:
        offers, (steps, exits, members) = offer.source, offer.source.candidate
        chooser, fakes = self._chooser(steps), [*map(value_of, offers.results)]
        chooser.start_compiling(kernel.recipe())
        record(Region(_names(members), offer.graph, partial(str, reason), kernel.engine, kernel.kernel))

        shapes = tuple((tuple(fake.shape), fake.stride()) for fake in fakes)
        is_static = all(isinstance(size, int) for dims, strides in shapes for size in (*dims, *strides))
        dtypes = tuple(fake.dtype for fake in fakes)
        winner = ([form.dims for form in offer.forms], kernel.id) if self._settings.measure else None
        results = shapes if is_static else None
        key = register(Taken(offers.program, chooser, offer.channels_last, offer.orders, dtypes, results, winner))
        last = max(member for member in members if member.target is not getitem)
        call = partial(self._editor.call, last)
        region = call(REGION, [*self._laid_out(offer, last)], key)
        for index, (replaced, _, views, bias) in enumerate(exits):
            result = replay(self._editor, last, call(getitem, region, index), views)
            replaced.replace_all_uses_with(result if bias is None else call(aten.add.Tensor, result, bias))
        self._editor.settle(members)
        self._gone.update(members)
        is_convolution = main_op(steps[0]) == "convolution_fwd"
        self._has_put_channels_last |= is_convolution and offer.channels_last and chooser.device != "cpu"

    def _laid_out(self, offer: Offer, before: Node) -> Iterator[Node]:
        """The inputs. A frozen weight changes its layout in the graph, where that is done once."""
        weights = [step.args[1] for step in offer.source.candidate.steps if step.target is aten.convolution.default]
        for node, form in zip(offer.source.inputs, offer.forms, strict=False):
            if self._is_frozen and node in weights and form != form_of(node):
                order = form.order
                call = partial(self._editor.call, before)
                dense = call(
                    aten.clone.default, call(aten.permute.default, node, order), memory_format=torch.contiguous_format
                )
                node = call(aten.permute.default, dense, [*map(order.index, range(len(order)))])
            yield node

    def _explain(self, anchor: Node, regions: Sequence[Offers]) -> None:
        """Reports a start that nothing accepts: its largest region, and why the smallest was declined."""
        offers = [offer for each in regions if (offer := next(iter(each), None))]
        if not offers:
            if regions and anchor.target not in ELEMENTWISE:
                self._decline(regions[-1], None, partial(str, regions[-1].fault))
        elif anchor not in self._reported:
            chooser, smallest = self._chooser([anchor]), offers[-1].graph
            ops = {node.op for node in offers[0].graph.nodes}
            if ops == {"pointwise"} and not have_room(chooser.authored, ops):
                self._decline(offers[0].source, offers[0], partial(str, "Inductor fuses pointwise ops"))
            else:
                self._decline(offers[0].source, offers[0], partial(_why_declined, chooser, offers[0].graph, smallest))

    def _decline(self, offers: Offers, offer: Offer | None, reason: Any) -> None:
        self._reported.update(offers.candidate.members)
        record(Region(_names(offers.candidate.members), offer.graph if offer else None, reason))

    def _dump(self, regions: Sequence[Offers], accepted: Offer | None) -> None:
        if self._settings.dump is None:
            return
        Path(self._settings.dump).mkdir(parents=True, exist_ok=True)
        for offers in regions:
            is_last = accepted is not None and accepted.source is offers
            if offer := accepted if is_last else next(iter(offers), None):
                name = f"{offer.graph.ordered_nodes[0].op}-{len(offer.graph.nodes)}-{graph_id(offer.graph)[:12]}.json"
                offer.graph.save(Path(self._settings.dump, name))
            if is_last:
                break

    def _chooser(self, steps: Sequence[Node]) -> Chooser:
        tensor = next(each for each in map(value_of, steps[0].all_input_nodes) if isinstance(each, torch.Tensor))
        floats = [step for step in steps if value_of(step.all_input_nodes[0]).dtype == torch.float32]
        flags = {flag for op in _main_ops(floats) for name, flag in _TF32_FLAGS.items() if op.startswith(name)}
        key = tensor.device, bool(flags) and all(guarded_setting(flag) == "tf32" for flag in sorted(flags))
        if key not in self._choosers:
            self._choosers[key] = Chooser(self._engines, self._settings, *key)
        return self._choosers[key]


def _why_declined(chooser: Chooser, largest: Any, smallest: Any) -> str:
    whole, least = chooser.why_declined(largest), chooser.why_declined(smallest)
    return whole if whole == least else f"{whole}. For the first op alone: {least}"


def _main_ops(steps: Sequence[Node]) -> list[str]:
    return [op for step in steps if (op := main_op(step))]


def _names(members: Sequence[Node]) -> list[str]:
    return [each.target.overloadpacket.__name__ for each in members if each.target is not getitem and not is_view(each)]
