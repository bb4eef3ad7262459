"""Searches for a graph that a pack accepts and its kernel gets wrong."""

from ingestor.verify.options import Options
from ingestor.verify.report import Failure, PackReport, Report
from ingestor.verify.run import verify

__all__ = ["Failure", "Options", "PackReport", "Report", "verify"]
