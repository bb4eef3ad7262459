"""Tries kernels on one problem: are they right, do they keep to their own memory, and how fast are they."""

from ingestor.trial.harness import Harness
from ingestor.trial.outcome import Outcome, Timing
from ingestor.trial.problem import TrialProblem

__all__ = ["Harness", "Outcome", "Timing", "TrialProblem"]
