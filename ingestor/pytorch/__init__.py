"""`torch.compile(model, backend="ukd")`: regions of the model run on engines, and Inductor compiles the rest."""

from ingestor.pytorch.compiling import backend
from ingestor.pytorch.reporting import Region, Report, report

__all__ = ["Region", "Report", "backend", "report"]
