"""Joins training to a loaded engine: what a timing table records of a candidate, and what a model is trained for."""

from functools import lru_cache
from typing import Any

from ingestor.loading.engine import Engine
from ingestor.selection.catalog import Candidate
from ingestor.selection.ranking import Ranker
from uhd.models.format import Uhd
from uhd.timings.columns import Recorder
from uhd.training.engine import EngineInfo, KernelInfo

_recorder = lru_cache(maxsize=256)(Recorder)


def table_row(candidate: Candidate) -> dict[str, Any]:
    """A row of a timing table, except for `benchmark`, `device` and what was measured."""
    pack = candidate.match.pack
    features = _recorder(pack.checker, pack.pattern)(candidate.match.binding, candidate.definition.metadata)
    return {"engine": candidate.engine, "kernel": candidate.kernel, **features}


def engine_info(engine: Engine) -> EngineInfo:
    members = sorted(
        ((kernel, pack) for pack in engine.packs for kernel in pack.kernels), key=lambda each: each[0].static_order_key
    )
    kernels = [
        KernelInfo(kernel.name, kernel.id, kernel.metadata, pack.checker, pack.relaxations) for kernel, pack in members
    ]

    def heuristics(arch: str) -> list[Uhd]:
        return [entry.descriptor for entry in engine.heuristics_for("sort_kernel_catalog", arch)]

    return EngineInfo(engine.name, Ranker(engine).revisions, kernels, heuristics)
