"""Searches for a graph that a pack accepts and its kernel gets wrong."""

from ingestor.verify.options import Options
from ingestor.verify.report import Counterexample, PackReport, VerifyReport
from ingestor.verify.run import verify

__all__ = ["Counterexample", "Options", "PackReport", "VerifyReport", "verify"]
