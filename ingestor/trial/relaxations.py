"""The kinds of hard data that a pack's relaxations excuse it from."""

from collections.abc import Collection

from ingestor.reference.inputs import HARD_DATA, Data, hard_data_for
from umd.graph import Graph

# Any other name excuses nothing.
_EXCUSES: dict[str, tuple[Data, ...]] = {
    "finite": ("special",),
    "narrow": ("masked", "wide", "cancelling"),
    "winograd": ("masked", "wide", "cancelling"),
}


def excused_from(relaxations: Collection[str]) -> tuple[Data, ...]:
    return tuple(data for data in HARD_DATA if any(data in _EXCUSES.get(name, ()) for name in relaxations))


def held_to(graph: Graph, relaxations: Collection[str]) -> tuple[Data, ...]:
    """The kinds of hard data on which a kernel with these relaxations must get the graph right."""
    excused = excused_from(relaxations)
    return tuple(data for data in hard_data_for(graph) if data not in excused)
