"""How hard to look, and for what."""

from collections.abc import Collection
from typing import NamedTuple

from ingestor.reference.inputs import Data
from ingestor.trial import TrialProblem
from umd.graph import Graph

# The time limit for a launch that need not be waited for. It is ample for a small graph.
HASTY_SECONDS = 1.5


class Options(NamedTuple):
    """A search's settings. With a `budget` in seconds it goes on until then, or until a given `effort` is spent."""

    seed: int = 0
    effort: float | None = None
    budget: float | None = None
    far: bool | None = None
    shrink: bool = True
    # A pack is left alone after this many.
    most_failures: int = 3

    def problem(self, graph: Graph, data: Data = "ordinary", relaxations: Collection[str] = ()) -> TrialProblem:
        return TrialProblem.prepare(graph, seed=self.seed, data=data, relaxations=relaxations)
