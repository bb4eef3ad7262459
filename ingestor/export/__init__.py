"""Descriptors as a C++ project: a selection library, `ukd-select`, and an engine plugin for hipDNN."""

from pathlib import Path

# The files that every exported project starts with.
HANDWRITTEN = Path(__file__).parent / "cpp"
