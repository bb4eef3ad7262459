"""Locks that a forked process finds free, although another thread of its parent held them."""

import os
import threading
from weakref import WeakSet

_locks: WeakSet[threading.Lock] = WeakSet()


def fork_safe_lock() -> threading.Lock:
    """A plain lock. What it guards must stay usable if its holder vanishes midway, as it does in a fork."""
    lock = threading.Lock()
    _locks.add(lock)
    return lock


def _free_all() -> None:
    for lock in _locks:
        # As `logging` does. `release` would miss a lock that a waiting thread has just been handed.
        lock._at_fork_reinit()  # type: ignore[attr-defined]


os.register_at_fork(after_in_child=_free_all)
