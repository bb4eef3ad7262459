"""Processes that work ahead of a device, compiling kernels and preparing problems."""

import os
import threading
from collections.abc import Sequence

from ingestor.backends import Target
from ingestor.backends.child import Child
from ingestor.recipe import Launch
from ingestor.runtime.launches import compile_launch

COMPILE_SECONDS = 300
# Each process has one core, so BLAS must not start a thread for every core.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class Crew:
    """A child for each thread of a pool. `niceness` lowers their priority."""

    def __init__(self, niceness: int = 0) -> None:
        self._niceness = niceness
        self._children: dict[int, Child] = {}

    def own_child(self) -> Child:
        """The calling thread's, which is replaced once it is lost."""
        child = self._children.get(threading.get_ident())
        if child is None or child.is_closed:
            child = self._children[threading.get_ident()] = Child(__name__, _ONE_THREAD)
            os.setpriority(os.PRIO_PROCESS, child.pid, os.getpriority(os.PRIO_PROCESS, 0) + self._niceness)
        return child

    def kill(self) -> None:
        """For any thread."""
        for child in list(self._children.values()):
            child.kill()

    def close(self) -> None:
        for child in self._children.values():
            child.close()


def compile_ahead(launches: Sequence[Launch], target: Target) -> None:
    """A worker then finds the binaries in the cache on disk."""
    for launch in launches:
        compile_launch(launch, target)
