"""`torch.compile(model, backend="ukd")`: regions of the model run on engines, and Inductor compiles the rest."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ingestor.pytorch.reporting import Region, Report, report

__all__ = ["Region", "Report", "backend", "report"]


def backend(
    module: Any, example_inputs: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Any:
    """What `torch.compile` calls for each graph."""
    # Inductor takes seconds to import.
    from ingestor.pytorch.compiling import compile_graph

    return compile_graph(module, example_inputs, mode, options or {})


def _reset() -> None:
    report(clear=True)
    if internals := sys.modules.get("ingestor.pytorch.internals"):
        internals.reset_inductor()


# torch.compiler.reset() calls this.
backend.reset = _reset  # type: ignore[attr-defined]
