"""What can go wrong with a model or a timing table."""

from umd.files.errors import UkdError


class ModelError(UkdError):
    """A heuristic cannot be loaded, or cannot score these candidates."""


class MissingModel(ModelError):
    """A heuristic's file is not there."""


class TrainingError(UkdError):
    """A timing table cannot be read, or holds too little to train on."""
