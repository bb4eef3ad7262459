"""What captured graphs refer to. It is kept until the driver has destroyed the graph and all that replay it."""

import ctypes
from collections.abc import Callable
from typing import Any

from ingestor.locks import fork_safe_lock

_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p
_SEMAPHORE_BYTES = 64


class Captures:
    """The graphs of one device.

    The driver tells of a graph's end on a thread of its own, which must not call the driver, and which could wait for
    ever for the interpreter's lock. So it only posts a semaphore, and `sweep` looks at those.
    """

    def __init__(self) -> None:
        self._live: dict[int, tuple[ctypes.c_void_p, dict[Any, Any]]] = {}
        self._lock = fork_safe_lock()

    def kept_by(self, capture: int, on_end: Callable[[int, int], None]) -> dict[Any, Any]:
        """The dict of a capture. `on_end` has the driver call a C function with a pointer when the graph ends."""
        if capture not in self._live:
            self.sweep()
        with self._lock:
            if capture not in self._live:
                # Python does not own this memory, since a graph may end after the interpreter has.
                ended = ctypes.c_void_p(address := _libc.malloc(_SEMAPHORE_BYTES))
                _libc.sem_init(ended, 0, 0)
                on_end(ctypes.c_void_p.from_buffer(_libc.sem_post).value or 0, address)
                self._live[capture] = ended, {}
            return self._live[capture][1]

    def sweep(self) -> None:
        """Releases what the graphs that have ended kept."""
        with self._lock:
            over = [capture for capture, (ended, _) in self._live.items() if not _libc.sem_trywait(ended)]
            released = list(map(self._live.pop, over))
        for ended, _ in released:
            _libc.free(ended)
