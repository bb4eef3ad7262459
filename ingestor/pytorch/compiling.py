"""Compiling one graph: its options, its engines, and Inductor with the pass that takes regions."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from ingestor.pytorch import fused_layers, internals
from ingestor.pytorch.engines import have_room, load_engines
from ingestor.pytorch.mappings import MAPPERS
from ingestor.pytorch.partition import Partition
from ingestor.pytorch.settings import Settings

# How many of a region's top kernels mode="max-autotune" times.
MAX_AUTOTUNE_KERNELS = 6


def compile_graph(module: Any, example_inputs: Sequence[Any], mode: str | None, options: Mapping[str, Any]) -> Any:
    settings, others = Settings.split(options)
    # torch.compile refuses a mode beside options, so the options may name one.
    mode = others.pop("mode", mode)
    inductor = internals.inductor_options(mode, others)
    if "measure" not in options and internals.inductor_option(inductor, "max_autotune"):
        settings = msgspec.structs.replace(settings, measure=MAX_AUTOTUNE_KERNELS)
    engines = load_engines(settings)
    engines.library.checked_relaxations(settings.allow)
    # A dump is how an author finds the parts to write a first engine for.
    has_use_for_parts = settings.dump is not None or any(have_room(engines.authored, [op]) for op in fused_layers.PARTS)
    opened = fused_layers.DECOMPOSITIONS if has_use_for_parts else {}

    def rewrite(graph: Any) -> bool:
        return Partition(graph, engines, settings).run()

    return internals.compile_with_inductor(module, example_inputs, inductor, MAPPERS, opened, rewrite)
