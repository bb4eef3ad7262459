"""What came of trying a kernel."""

from typing import Literal

from msgspec import Struct

Status = Literal[
    "verified",
    "unverified",  # nothing amiss, but the reference does not cover the graph
    "wrong",
    "unwritten",
    "out_of_bounds",
    "input_changed",
    "race",  # on shared memory
    "refused",  # it did not compile or load
    "fault",
    "crash",
    "hang",
]


class Timing(Struct, frozen=True):
    """Microseconds for one execution, over `iterations` of them. `time_us` is the median."""

    time_us: float
    min_us: float
    stddev_us: float = 0.0
    iterations: int = 1
    # Far slower than the best, so launched only once.
    cut_off: bool = False


class Outcome(Struct, frozen=True):
    """The result of one trial. It is falsy when the kernel failed, so an `unverified` one is truthy."""

    status: Status
    message: str = ""
    timing: Timing | None = None
    # On an imitation, the most scratch memory that the real compiler gives a thread: spills and local arrays.
    scratch_bytes: int = 0

    def __bool__(self) -> bool:
        return self.status in ("verified", "unverified")
