"""Tries kernels on one problem: are they right, do they keep to their own memory, and how fast are they."""

from ingestor.trial.bench import Bench
from ingestor.trial.outcome import Outcome, Timing
from ingestor.trial.problem import Problem

__all__ = ["Bench", "Outcome", "Problem", "Timing"]
