"""Tails on a GPU."""

from tests.kernels.conv.tails import *  # noqa: F403
