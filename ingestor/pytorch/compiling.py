"""The back end that `torch.compile` calls for each graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from ingestor.pytorch import fused_layers, internals
from ingestor.pytorch.engines import have_room, load_engines
from ingestor.pytorch.mappings import MAPPERS
from ingestor.pytorch.partition import Partition
from ingestor.pytorch.reporting import report
from ingestor.pytorch.settings import Settings

# How many of a region's top kernels mode="max-autotune" times.
MAX_AUTOTUNE_KERNELS = 6


def backend(
    module: Any, example_inputs: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Any:
    settings, others = Settings.split(options or {})
    # torch.compile refuses a mode beside options, so the options may name one.
    mode = others.pop("mode", mode)
    inductor = internals.inductor_options(mode, others)
    if "measure" not in (options or {}) and internals.inductor_option(inductor, "max_autotune"):
        settings = msgspec.structs.replace(settings, measure=MAX_AUTOTUNE_KERNELS)
    engines = load_engines(settings)
    engines.library.checked_relaxations(settings.allow)
    has_use_for_parts = any(have_room(engines.authored, [op]) for op in fused_layers.PARTS)
    opened = fused_layers.DECOMPOSITIONS if has_use_for_parts else {}

    def rewrite(graph: Any) -> bool:
        return Partition(graph, engines, settings).run()

    return internals.compile_with_inductor(module, example_inputs, inductor, MAPPERS, opened, rewrite)


def _reset() -> None:
    report(clear=True)
    internals.reset_inductor()


# torch.compiler.reset() calls this.
backend.reset = _reset  # type: ignore[attr-defined]
