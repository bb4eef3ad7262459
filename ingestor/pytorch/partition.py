"""The pass over a traced graph that hands regions to engines."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import torch
from torch.fx import Graph, Node

from ingestor.loading.engine import Engine
from ingestor.pytorch.choosing import KernelChooser
from ingestor.pytorch.editing import Editor, value_of
from ingestor.pytorch.engines import Engines, have_room
from ingestor.pytorch.findings import Findings
from ingestor.pytorch.heads import SQUARE, heads, split_gradients
from ingestor.pytorch.internals import guarded_setting, inductor_puts_channels_last, is_freezing
from ingestor.pytorch.mappings import ELEMENTWISE, MAPPERS, main_op, main_ops
from ingestor.pytorch.measuring import choose, race
from ingestor.pytorch.offers import Offer, Offers
from ingestor.pytorch.regions import can_be_step, candidates
from ingestor.pytorch.replacing import replace
from ingestor.pytorch.settings import Settings
from ingestor.selection.catalog import Catalog

# Where each kind of device has its `fp32_precision`. PyTorch's older flags set these too.
_TF32_FLAGS = {
    "cuda": {"convolution": "cudnn.conv", "matmul": "cuda.matmul"},
    "cpu": {"convolution": "mkldnn.conv", "matmul": "mkldnn.matmul"},
}
# An author's engine that declines the first shape of a dynamic region is asked again, with these for every free size.
_OTHER_SIZES = (2, 16, 128, 1024)


class Partition:
    """One graph's regions. Authors' engines choose first, so that no built-in kernel takes an op away from them."""

    def __init__(self, graph: Graph, engines: Engines, settings: Settings) -> None:
        self._editor, self._engines, self._settings = Editor(graph), engines, settings
        self._findings = Findings(graph, settings.dump)
        is_training = any(node.meta.get("partitioner_tag") == "is_backward" for node in graph.nodes)
        self._may_put_channels_last = inductor_puts_channels_last(graph, is_training)
        self._is_frozen = is_freezing() and not is_training
        self._choosers: dict[tuple[object, bool], KernelChooser] = {}
        self._gone: set[Node] = set()
        self._has_put_channels_last = False

    def run(self) -> bool:
        """Replaces each region that is taken. Says whether a convolution on a GPU now has its channels last."""
        for anchor in self._anchors() if self._engines.authored else ():
            self._offer_to_authors(anchor)
        for anchor in self._anchors():
            self._offer_to_built_in(anchor)
        self._findings.publish()
        return self._has_put_channels_last

    def _anchors(self) -> Iterator[Node]:
        for node in list(self._editor.graph.nodes):
            if node not in self._gone and node.op == "call_function" and node.target in MAPPERS and main_op(node):
                yield node
                self._editor.settle()

    def _offer_to_authors(self, anchor: Node) -> None:
        engines = self._engines.authored
        is_hopeless = main_op(anchor) == "pointwise" and not have_room(engines, ["pointwise"])
        if (is_hopeless and anchor.target is not SQUARE) or not can_be_step(anchor):
            return
        regions = self._regions(anchor, engines)
        if have_room(engines, ["batchnorm_inference"]):
            regions = [each for offers in regions for each in (offers, *offers.with_inverse_variance(self._editor))]
        others = (offers.at_size(size) for offers in regions if offers.is_dynamic for size in _OTHER_SIZES)
        if found := self._first_accepted(chain(regions, others), engines):
            self._findings.dump(regions, found[0])
            self._consider(*found, reason="it is your engine")
        elif have_room(engines, ["convolution_bwd_data"]) or have_room(engines, ["convolution_bwd_filter"]):
            self._editor.settle()
            for part in split_gradients(self._editor, anchor):
                self._findings.place(part, beside=anchor)
                self._offer_to_authors(part)
                self._editor.settle()

    def _offer_to_built_in(self, anchor: Node) -> None:
        if self._findings.covers(anchor):
            return
        if not can_be_step(anchor):
            self._findings.unfit(anchor)
            return
        chooser = self._chooser([anchor])
        regions = self._regions(anchor, [*chooser.authored, *chooser.built_in])
        # Inductor fuses pointwise ops with their neighbours, which no built-in kernel can.
        found = None if anchor.target in ELEMENTWISE else self._first_accepted(regions, chooser.built_in)
        self._findings.dump(regions, found[0] if found else None)
        if found:
            self._consider(*found, reason='builtin is "always"' if self._settings.builtin == "always" else None)
        else:
            self._findings.unwanted(anchor, regions, chooser)

    def _regions(self, anchor: Node, engines: Sequence[Engine]) -> list[Offers]:
        """The candidates that start at a node, the largest first."""
        found = [
            candidate
            for head in heads(self._editor, anchor, self._is_frozen)
            for candidate in candidates(self._editor, head, lambda steps: have_room(engines, main_ops(steps)))
        ]
        found.sort(key=lambda each: (each.exits[0].bias is not None, -len(each.members)))
        on_gpu = self._chooser([anchor]).device != "cpu"
        return [Offers(each, self._may_put_channels_last and on_gpu) for each in found]

    def _first_accepted(self, regions: Iterable[Offers], engines: Sequence[Engine]) -> tuple[Offer, Catalog] | None:
        for offers in regions:
            for offer in offers if have_room(engines, offers.main_ops) else ():
                if catalog := self._chooser(offers.candidate.steps).catalog(offer.graph, engines):
                    return offer, catalog
        return None

    def _consider(self, offer: Offer, catalog: Catalog, reason: str | None) -> None:
        """Takes a region that an engine accepts. With no `reason` to, the engine must first be shown to be faster."""
        candidate = offer.source.candidate
        chooser = self._chooser(candidate.steps)
        kernel = choose(chooser, catalog)
        if reason is None:
            times = (
                race(chooser, kernel, offer) if self._settings.measure else chooser.estimate(catalog, offer.needs_pass)
            )
            if not times:
                name, arch = catalog.engine.name, catalog.query.target.arch
                self._findings.slower(offer, f'nothing shows that {name} beats Inductor on {arch}; try "max-autotune"')
                return
            reason = f"{times.how} at {times.ours:.1f} µs, against {times.inductor:.1f} µs for Inductor"
            if times.ours >= times.inductor:
                self._findings.slower(offer, reason)
                return
        chooser.start_compiling(kernel.recipe())
        if main_op(candidate.steps[0]) == "convolution_fwd" and chooser.device != "cpu":
            self._has_put_channels_last |= offer.channels_last
        region = self._findings.taken(offer, kernel, reason)
        region.choices = replace(self._editor, offer, chooser, kernel, self._is_frozen).choices
        self._gone.update(candidate.members)

    def _chooser(self, steps: Sequence[Node]) -> KernelChooser:
        tensor = next(each for each in map(value_of, steps[0].all_input_nodes) if isinstance(each, torch.Tensor))
        floats = [step for step in steps if value_of(step.all_input_nodes[0]).dtype == torch.float32]
        owners = _TF32_FLAGS[tensor.device.type].items()
        flags = {
            f"backends.{at}.fp32_precision" for op in main_ops(floats) for name, at in owners if op.startswith(name)
        }
        key = tensor.device, bool(flags) and all(guarded_setting(flag) == "tf32" for flag in sorted(flags))
        if key not in self._choosers:
            self._choosers[key] = KernelChooser(self._engines, self._settings, *key)
        return self._choosers[key]
