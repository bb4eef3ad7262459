"""What the CUDA and HIP drivers have in common, which is nearly all but the spelling of their calls."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from ingestor.backends.captures import Captures
from ingestor.backends.device import Device, Dim3, Enqueue, LoadedKernel, Memory, release_with
from ingestor.backends.errors import DeviceError

if TYPE_CHECKING:
    from ingestor.backends.binary import Binary
    from ingestor.backends.targets import Target


class GpuDevice(Device):
    # The bindings' own constants.
    RELAXED_CAPTURE: Any
    MAX_THREADS_ATTRIBUTE: Any
    NON_BLOCKING_STREAM = 1
    # The flags of a user object whose destructor nothing waits for, and of handing a reference over to a graph.
    NO_DESTRUCTOR_SYNC = MOVE_TO_GRAPH = 1
    CAN_UPLOAD_GRAPHS = True

    def __init__(self, name: str, product: str, target: Target) -> None:
        super().__init__(name, product, target)
        self._captures = Captures()

    @abstractmethod
    def call(self, name: str, *arguments: object) -> Any:
        """Calls the driver by CUDA's name for the function, less its prefix. Gives the outputs, or raises."""

    @abstractmethod
    def launcher(self, kernel: GpuKernel, grid: Dim3, block: Dim3, shared: int, arguments: int) -> Enqueue: ...

    def early_launcher(self, kernel: GpuKernel, grid: Dim3, block: Dim3, shared: int, arguments: int) -> Enqueue:
        return self.launcher(kernel, grid, block, shared, arguments)

    @cached_property
    def timed_streams(self) -> set[int]:
        """The streams that `time` is using. Nothing starts early on them, or a kernel would overlap its own repeats."""
        return set()

    @abstractmethod
    def call_at_graph_end(self, stream: int, function: int, argument: int) -> None:
        """Gives the graph that the stream is being captured into a user object, whose destructor is a C function."""

    def kept_by_capture(self, stream: int, capture: int) -> dict[Any, Any]:
        return self._captures.kept_by(capture, partial(self.call_at_graph_end, stream))

    def finish(self, stream: int) -> None:
        with self.beside_captures():
            self.call("StreamSynchronize", stream)

    def allocate(self, nbytes: int) -> Memory:
        if not 0 <= nbytes < 2**63:
            raise DeviceError(f"{self.name}: out of memory allocating {nbytes} bytes")
        self._captures.sweep()
        with self.beside_captures():
            address = int(self.call("MemAlloc", max(nbytes, 1)))
        return Memory(address, nbytes, lambda: self.release("MemFree", address))

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        with self.current():
            self.call("MemsetD8", address, byte, nbytes)

    def synchronize(self) -> None:
        with self.current():
            self.call("CtxSynchronize")

    def time(self, enqueue: Enqueue, repeats: int) -> float:
        """Replays the calls as a graph, so that the host's pace does not count."""
        self.synchronize()
        with self.current(), ExitStack() as cleanup:

            def owned(handle: Any, destroy: str) -> Any:
                cleanup.callback(self.release, destroy, handle)
                return handle

            stream = owned(self.call("StreamCreate", self.NON_BLOCKING_STREAM), "StreamDestroy")
            self.timed_streams.add(int(stream))
            cleanup.callback(self.timed_streams.discard, int(stream))
            start, stop = (owned(self.call("EventCreate", 0), "EventDestroy") for _ in range(2))
            timed = enqueue
            # A graph's first replay also sets it up. Where nothing else can, a single call is timed as it is.
            if repeats > 1 or self.CAN_UPLOAD_GRAPHS:
                self.call("StreamBeginCapture", stream, self.RELAXED_CAPTURE)
                try:
                    for _ in range(repeats):
                        enqueue(int(stream))
                finally:
                    graph = owned(self.call("StreamEndCapture", stream), "GraphDestroy")
                replay = owned(self.call("GraphInstantiate", graph, 0), "GraphExecDestroy")
                # A first replay warms up, and keeps the device busy while the host sends the second.
                self.call("GraphLaunch" if repeats > 1 else "GraphUpload", replay, stream)
                timed = partial(self.call, "GraphLaunch", replay)
            self.call("EventRecord", start, stream)
            timed(int(stream))
            self.call("EventRecord", stop, stream)
            self.call("EventSynchronize", stop)
            return float(self.call("EventElapsedTime", start, stop)) * 1e3 / repeats

    @contextmanager
    def beside_captures(self) -> Iterator[None]:
        """Lets this thread allocate, load and free without ending a graph capture that is under way."""
        with self.current():
            mode = self.call("ThreadExchangeStreamCaptureMode", self.RELAXED_CAPTURE)
            try:
                yield
            finally:
                self.call("ThreadExchangeStreamCaptureMode", mode)

    def release(self, name: str, handle: object) -> None:
        # After a kernel has faulted every call fails, and the fault is reported where it is first met.
        with suppress(DeviceError), self.beside_captures():
            self.call(name, handle)

    def unload(self, module: object) -> None:
        # Unloading does not wait for the module's launches. Freeing does, and unlike synchronizing it ends no capture.
        with suppress(DeviceError), self.beside_captures():
            self.call("MemFree", self.call("MemAlloc", 1))
            self.call("ModuleUnload", module)

    def _load(self, binary: Binary) -> LoadedKernel:
        with self.beside_captures():
            return GpuKernel(self, binary)

    def _upload(self, dst: int, src: int, nbytes: int) -> None:
        with self.current():
            self.call("MemcpyHtoD", dst, src, nbytes)

    def _download(self, dst: int, src: int, nbytes: int) -> None:
        with self.current():
            self.call("MemcpyDtoH", dst, src, nbytes)


class GpuKernel(LoadedKernel):
    def __init__(self, device: GpuDevice, binary: Binary) -> None:
        module = device.call("ModuleLoadData", binary.code)
        release_with(self, lambda: device.unload(module))
        self.function = device.call("ModuleGetFunction", module, binary.entry.encode())
        self.max_threads_per_block = device.call("FuncGetAttribute", device.MAX_THREADS_ATTRIBUTE, self.function)
        # HIP may read the image again, when it first needs a function.
        self.binary = binary
        self._device = device

    def launcher(self, grid: Dim3, block: Dim3, shared_mem_bytes: int, arguments: int) -> Enqueue:
        return self._device.launcher(self, grid, block, shared_mem_bytes, arguments)

    def early_launcher(self, grid: Dim3, block: Dim3, shared_mem_bytes: int, arguments: int) -> Enqueue:
        return self._device.early_launcher(self, grid, block, shared_mem_bytes, arguments)
