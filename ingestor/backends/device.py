"""What every back end's driver offers."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from ingestor.backends.errors import DeviceError
from ingestor.backends.targets import Target
from ingestor.bounded import remember
from ingestor.locks import fork_safe_lock

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from ingestor.backends.binary import Binary
    from ingestor.recipe import MapLayout

MAX_LOADED_KERNELS = 256
TENSOR_MAP_BYTES = 128

Dim3 = tuple[int, int, int]
# Enqueues work on the stream whose handle it is given; 0 is the default stream.
Enqueue = Callable[[int], None]


class Memory:
    """Device memory, aligned to 256 bytes and freed with this object."""

    def __init__(self, address: int, nbytes: int, free: Callable[[], object]) -> None:
        self.address = address
        self.nbytes = nbytes
        release_with(self, free)


class LoadedKernel(ABC):
    """A binary loaded on a device, and unloaded with this object."""

    max_threads_per_block: int | None = None

    @abstractmethod
    def launcher(self, grid: Dim3, block: Dim3, shared_mem_bytes: int, arguments: int) -> Enqueue:
        """A function that enqueues one launch.

        `arguments` is the address of an array of pointers to the values, which each launch reads anew. The caller
        keeps that array and this kernel alive.
        """

    def early_launcher(self, grid: Dim3, block: Dim3, shared_mem_bytes: int, arguments: int) -> Enqueue:
        """A `launcher` for a kernel that waits for earlier launches by itself. Only some devices make use of that."""
        return self.launcher(grid, block, shared_mem_bytes, arguments)


class Device(ABC):
    """A device that runs kernels. Copies and fills are ordered with the default stream."""

    def __init__(self, name: str, product: str, target: Target) -> None:
        self.name = name
        self.product = product
        self.target = target
        # The device that does the work and holds the arrays. An imitation's is the cpu.
        self.host = "cpu" if target.backend == "cpu" else name
        self.is_imitation = self.host != name
        self.label = f"the CPU's imitation of {name}" if self.is_imitation else name
        self._loaded: dict[str, LoadedKernel] = {}
        self._loading = fork_safe_lock()

    def __repr__(self) -> str:
        return f"<Device {self.name}: {self.product}>"

    def load(self, binary: Binary) -> LoadedKernel:
        """Loads a binary. The kernels used last stay loaded; any other stays for as long as somebody holds it."""
        with self._loading:
            kernel = self._loaded.get(binary.key) or self._load(binary)
            return remember(self._loaded, binary.key, kernel, MAX_LOADED_KERNELS)

    def upload(self, address: int, array: NDArray[Any]) -> None:
        """Copies the elements in C order."""
        packed = array if array.flags.c_contiguous else array.copy()
        if packed.nbytes:
            self._upload(address, packed.ctypes.data, packed.nbytes)

    def download(self, address: int, array: NDArray[Any]) -> None:
        if not (array.flags.c_contiguous and array.flags.writeable):
            raise DeviceError(f"{self.name}: can only download into a writable, contiguous array")
        if array.nbytes:
            self._download(array.ctypes.data, address, array.nbytes)

    def current(self) -> AbstractContextManager[None]:
        """Makes this the thread's device, and then restores the caller's. Outside it, a launch may take two tries."""
        return nullcontext()

    def finding_races(self, seed: int) -> AbstractContextManager[None]:
        """Where the device can, this thread's launches run in an order that the seed picks, and raise for a race."""
        return nullcontext()

    def capture_id(self, stream: int) -> int | None:
        """Identifies the graph that the stream is being captured into, if it is."""
        return None

    def map_encoder(self, layout: MapLayout, to: int) -> Callable[[int], None]:
        """A function that writes the map of the tensor at an address. `to` is host memory that is aligned to 64."""
        raise DeviceError(f"{self.name} has no tensor maps; give the pack an arch of sm_90 or cpu")

    def kept_by_capture(self, stream: int, capture: int) -> dict[Any, Any]:
        """A dict that lives for as long as the graph that is being captured can be replayed."""
        return {}

    def finish(self, stream: int) -> None:  # noqa: B027
        """Waits for one stream, and leaves the captures of others alone."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Memory: ...

    @abstractmethod
    def fill(self, address: int, byte: int, nbytes: int) -> None: ...

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for every stream, and raises if a kernel faulted."""

    @abstractmethod
    def time(self, enqueue: Enqueue, repeats: int) -> float:
        """Microseconds for one of `repeats` calls in a row. With `repeats=1` the work runs exactly once."""

    @abstractmethod
    def _load(self, binary: Binary) -> LoadedKernel: ...

    @abstractmethod
    def _upload(self, dst: int, src: int, nbytes: int) -> None: ...

    @abstractmethod
    def _download(self, dst: int, src: int, nbytes: int) -> None: ...


def release_with(owner: object, release: Callable[[], object]) -> None:
    # At exit the driver may be gone already, and the system takes everything back.
    weakref.finalize(owner, release).atexit = False
