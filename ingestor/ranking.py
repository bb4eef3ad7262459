"""Ordering the kernels of one engine that apply to a graph."""

from collections.abc import Sequence
from typing import NamedTuple

from ingestor.backends.targets import Target
from ingestor.loading.engine import Engine
from ingestor.loading.kernel import Kernel
from ingestor.loading.pack import Pack
from umd.diagnostics import Diagnostic
from umd.expr import Binding


class Offer(NamedTuple):
    """The kernels of one pack that apply, by priority and id. `alive` is their bitset, a key to cache them by."""

    pack: Pack
    binding: Binding
    alive: int
    kernels: tuple[Kernel, ...]


class Ranking(NamedTuple):
    """`order` holds positions in the offers' kernels laid end to end, the best first. `scores` is by position.

    `heuristic` names the UHD that ranked, if one did. `notes` are for `--explain`: fallbacks and extrapolation.
    """

    order: Sequence[int]
    scores: Sequence[float] | None = None
    heuristic: str | None = None
    notes: tuple[str, ...] = ()
    # The top kernel's calibrated TFLOPS, by which engines can be ordered.
    tflops: float | None = None


class Ranker:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def rank(self, offers: Sequence[Offer], target: Target) -> Ranking:
        kernels = [kernel for offer in offers for kernel in offer.kernels]
        return Ranking(sorted(range(len(kernels)), key=lambda position: kernels[position].standing))

    def estimate(self, offers: Sequence[Offer], target: Target) -> float | None:
        """The engine's best TFLOPS, by `predict_engine`."""
        return None

    def check(self, faults: list[Diagnostic]) -> None:
        """Loads every heuristic of the engine, and reports what is wrong with each."""
