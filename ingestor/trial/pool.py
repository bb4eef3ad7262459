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


class ChildPool:
    """A pool of child processes, one for each thread. `niceness` lowers their priority."""

    def __init__(self, niceness: int = 0) -> None:
        self._niceness = niceness
        self._children: dict[int, Child] = {}
        self._is_killed = False

    def own_child(self) -> Child:
        """The calling thread's child, which is replaced once it is lost."""
        child = self._children.get(threading.get_ident())
        if child is None or child.is_closed:
            child = self._children[threading.get_ident()] = Child(__name__, _ONE_THREAD)
            os.setpriority(os.PRIO_PROCESS, child.pid, os.getpriority(os.PRIO_PROCESS, 0) + self._niceness)
        if self._is_killed:
            child.kill()
        return child

    def kill(self) -> None:
        """Kills every child, and any that is still starting. Safe to call from any thread."""
        self._is_killed = True
        for child in list(self._children.values()):
            child.kill()

    def close(self) -> None:
        for child in self._children.values():
            child.close()


def compile_ahead(launches: Sequence[Launch], target: Target) -> None:
    """Compiles the launches into the cache on disk, where a worker then finds them."""
    for launch in launches:
        compile_launch(launch, target)
