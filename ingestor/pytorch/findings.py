"""What the pass over one graph tells the user: the entries of the report, and the graphs that `dump` saves."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import getitem, itemgetter
from pathlib import Path

from torch import fx

from ingestor.pytorch.choosing import KernelChooser
from ingestor.pytorch.engines import have_root
from ingestor.pytorch.mappings import ELEMENTWISE
from ingestor.pytorch.offers import Offer, Offers
from ingestor.pytorch.reporting import Region, record
from ingestor.pytorch.views import is_view
from ingestor.selection.catalog import Candidate
from ingestor.trial.fingerprints import graph_id
from umd.graph import Graph


class Findings:
    def __init__(self, graph: fx.Graph, dump: str | None) -> None:
        self._places = {node: place for place, node in enumerate(graph.nodes)}
        self._folder = None if dump is None else Path(dump)
        self._regions: list[tuple[int, Region]] = []
        self._covered: set[fx.Node] = set()

    def place(self, node: fx.Node, beside: fx.Node) -> None:
        self._places[node] = self._places[beside]

    def covers(self, node: fx.Node) -> bool:
        """Whether the node is a pointwise op that an entry names already, or that the pass itself has added."""
        return node.target in ELEMENTWISE and (node in self._covered or node not in self._places)

    def taken(self, offer: Offer, kernel: Candidate, reason: str) -> Region:
        return self._add(
            offer.source.candidate.members, offer.graph, partial(str, reason), kernel.engine, kernel.kernel
        )

    def slower(self, offer: Offer, reason: str) -> None:
        self._add(offer.source.candidate.members, offer.graph, partial(str, reason))

    def unfit(self, node: fx.Node) -> None:
        if node.target not in ELEMENTWISE:
            reason = "an operand is empty, is not floating-point, or has a size or a setting that is not known"
            self._add([node], None, partial(str, reason))

    def unwanted(self, anchor: fx.Node, regions: Sequence[Offers], chooser: KernelChooser) -> None:
        """Notes the largest of some regions that no engine accepts. The reasons are worked out when they are read."""
        offers = [offer for each in regions if (offer := next(iter(each), None))]
        if not offers:
            if regions and anchor.target not in ELEMENTWISE:
                self._add(regions[-1].candidate.members, None, partial(str, regions[-1].fault))
        elif anchor not in self._covered:
            largest, smallest = offers[0], offers[-1]
            reason: Callable[[], str] = partial(_why_declined, chooser, largest.graph, smallest.graph)
            is_pointwise = all(step.target in ELEMENTWISE for step in largest.source.candidate.steps)
            ops = {*largest.source.main_ops, *(op.removesuffix("_variance_ext") for op in largest.source.main_ops)}
            if is_pointwise and not any(have_root(chooser.authored, op) for op in ops):
                reason = partial(str, "Inductor fuses pointwise ops, and no engine of yours has these")
            self._add(largest.source.candidate.members, largest.graph, reason)

    def dump(self, regions: Sequence[Offers], accepted: Offer | None) -> None:
        """Saves each region down to the one that was accepted, in the layout that was accepted or else the best."""
        if self._folder is None:
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        for offers in regions:
            is_last = accepted is not None and accepted.source.candidate is offers.candidate
            if offer := accepted if is_last else next(iter(offers), None):
                offer.graph.save(self._folder / _file_name(offer.graph))
            if is_last:
                break

    def publish(self) -> None:
        for _, region in sorted(self._regions, key=itemgetter(0)):
            record(region)

    def _add(self, members: Sequence[fx.Node], graph: Graph | None, reason: Callable[[], str], *kernel: str) -> Region:
        ops = [
            each.target.overloadpacket.__name__ for each in members if each.target is not getitem and not is_view(each)
        ]
        region = Region(ops, graph, reason, *kernel)
        if self._folder and graph:
            region.file = self._folder / _file_name(graph)
        self._covered.update(members)
        self._regions.append((self._places.get(members[0], len(self._places)), region))
        return region


def _file_name(graph: Graph) -> str:
    return f"{graph.ordered_nodes[0].op}-{len(graph.nodes)}-{graph_id(graph)[:12]}.json"


def _why_declined(chooser: KernelChooser, largest: Graph, smallest: Graph) -> str:
    whole, least = chooser.why_declined(largest), chooser.why_declined(smallest)
    return whole if whole == least else f"{whole}. For the first op alone: {least}"
