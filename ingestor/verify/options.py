"""How hard to look, and for what."""

from typing import NamedTuple

from ingestor.trial import Problem
from umd.graph import Graph


class Options(NamedTuple):
    """With a `budget` in seconds, the search goes on until then, unless an `effort` is given and runs out first."""

    seed: int = 0
    effort: float | None = None
    budget: float | None = None
    strict: bool = False
    special_values: bool = False
    far: bool | None = None
    shrink: bool = True
    # A pack is left alone after this many.
    most_failures: int = 3

    def problem(self, graph: Graph) -> Problem:
        return Problem.prepare(graph, seed=self.seed, special_values=self.special_values)
