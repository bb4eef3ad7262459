"""The hip back end: HIPRTC and the HIP runtime, through hip-python."""

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from ingestor.archs import without_features
from ingestor.backends import hiprtc
from ingestor.backends.binary import Binary
from ingestor.backends.code_object import describe_code
from ingestor.backends.compiler import Rejected, run_compiler
from ingestor.backends.device import Dim3, Enqueue, LoadedKernel
from ingestor.backends.errors import CompileError, DeviceError
from ingestor.backends.gpu import GpuDevice, GpuKernel
from ingestor.backends.program import MAIN, Program
from ingestor.backends.targets import Target, make_target

# Where HIP's name for a call is not CUDA's.
_NAMES = {
    "CtxSynchronize": "DeviceSynchronize",
    "EventCreate": "EventCreateWithFlags",
    "GraphInstantiate": "GraphInstantiateWithFlags",
    "MemAlloc": "Malloc",
    "MemFree": "Free",
    "StreamCreate": "StreamCreateWithFlags",
}


def compiler_identity() -> str:
    return f"HIPRTC {_release().libraries}"


def options(target: Target) -> list[str]:
    return [f"--offload-arch={target.arch}", "-std=c++17", "-O3"]


def build(program: Program, target: Target) -> Binary:
    known = [arch for arch in _release().archs if "generic" not in arch]
    if without_features(target.arch) not in known:
        raise CompileError(f"this HIPRTC does not know {target.arch}; it knows {', '.join(known)}")
    # LLVM keeps some options for as long as its process lives, and no other kernel must get them.
    reuse = not program.flags
    flags = [*options(target), *program.flags]
    code = run_compiler("HIPRTC", hiprtc.compile_program, program, flags, prologue=hiprtc.PROLOGUE, reuse=reuse)
    try:
        return describe_code(code, program.entry)
    except CompileError as error:
        raise Rejected(f"{MAIN}: error" if "no kernel" in str(error) else str(error)) from None


@cache
def _release() -> hiprtc.Release:
    try:
        return run_compiler("HIPRTC", hiprtc.release, prologue=hiprtc.PROLOGUE)
    except Rejected as error:
        raise CompileError(f"HIPRTC does not start: {error}") from None


@cache
def _runtime() -> Any:
    try:
        hip = import_module("rocm.bindings.hip")
        status, _ = hip.hipGetDeviceCount()
    except ImportError:
        raise DeviceError(f"the hip back end {hiprtc.NEEDS_BINDINGS}") from None
    except RuntimeError as error:
        cause = hiprtc.loader_message(error)
        raise DeviceError(f"the hip back end {hiprtc.NEEDS_ROCM} and LD_LIBRARY_PATH ({cause})") from None
    if status:
        hip.hipGetLastError()
        raise DeviceError(f"the hip back end found no GPU that it can use ({status.name})")
    return hip


class HipDevice(GpuDevice):
    # hipGraphUpload only checks its arguments.
    CAN_UPLOAD_GRAPHS = False

    def __init__(self, ordinal: int) -> None:
        self.name = f"hip:{ordinal}"
        self._ordinal = ordinal
        self._hip = hip = _runtime()
        self.RELAXED_CAPTURE = hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed
        self.MAX_THREADS_ATTRIBUTE = hip.hipFunction_attribute.HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
        self._library = hiprtc.load_library("amdhip64")
        properties = self.call("GetDeviceProperties", ordinal)
        # An older runtime does not have this attribute.
        chip_id = None
        with suppress(DeviceError):
            chip_id = self.call("DeviceGetAttribute", hip.hipDeviceAttribute_t.hipDeviceAttributePciChipId, ordinal)
        target = make_target(
            "hip",
            properties.gcnArchName,
            cu_count=properties.multiProcessorCount,
            warp_size=properties.warpSize,
            lds_size=properties.sharedMemPerBlock,
            total_global_mem=properties.totalGlobalMem,
            memory_bus_width=properties.memoryBusWidth,
            memory_clock_rate=properties.memoryClockRate,
            pci_chip_id=None if chip_id is None else chip_id & 0xFFFF,
        )
        super().__init__(self.name, properties.name, target)

    def call(self, name: str, *arguments: Any) -> Any:
        name = "hip" + _NAMES.get(name, name)
        if name == "hipThreadExchangeStreamCaptureMode":
            # hip-python takes this call's one argument for an output, and so cannot set the mode.
            mode = ctypes.c_int(arguments[0])
            status = self._hip.hipError_t(self._library.hipThreadExchangeStreamCaptureMode(ctypes.byref(mode)))
            outputs = [mode.value]
        else:
            status, *outputs = getattr(self._hip, name)(*arguments)
        if status:
            # The thread keeps a failure until it is read, and the next library to look would take it for its own.
            self._hip.hipGetLastError()
            meaning = self._hip.hipGetErrorString(status)[1]
            raise DeviceError(f"{self.name}: {name} failed: {meaning} ({status.name})")
        return outputs[0] if len(outputs) == 1 else outputs

    @contextmanager
    def current(self) -> Iterator[None]:
        previous = self.call("GetDevice")
        self.call("SetDevice", self._ordinal)
        try:
            yield
        finally:
            with suppress(DeviceError):
                self.call("SetDevice", previous)

    def capture_id(self, stream: int) -> int | None:
        # When this call fails, hip-python raises over the status that it left unset.
        capturing, capture = ctypes.c_int(), ctypes.c_ulonglong()
        if self._library.hipStreamGetCaptureInfo(ctypes.c_void_p(stream), *map(ctypes.byref, (capturing, capture))):
            self._hip.hipGetLastError()
            return None
        return capture.value if capturing.value else None

    def call_at_graph_end(self, stream: int, function: int, argument: int) -> None:
        # hip-python takes a destructor only as an object of its own.
        hip, pointer, out = self._library, ctypes.c_void_p, ctypes.byref
        capturing, graph, token = ctypes.c_int(), pointer(), pointer()
        if status := (
            hip.hipStreamGetCaptureInfo_v2(pointer(stream), out(capturing), None, out(graph), None, None)
            or hip.hipUserObjectCreate(out(token), pointer(argument), pointer(function), 1, self.NO_DESTRUCTOR_SYNC)
            or hip.hipGraphRetainUserObject(graph, token, 1, self.MOVE_TO_GRAPH)
        ):
            self._hip.hipGetLastError()
            raise DeviceError(
                f"{self.name}: cannot tie memory to a captured graph ({self._hip.hipError_t(status).name})"
            )

    def launcher(self, kernel: GpuKernel, grid: Dim3, block: Dim3, shared: int, arguments: int) -> Enqueue:
        shape = (kernel.function, *grid, *block, shared)

        def launch(stream: int) -> None:
            if self._hip.hipGetDevice()[1] == self._ordinal:
                self.call("ModuleLaunchKernel", *shape, stream, arguments, None)
            else:
                with self.current():
                    self.call("ModuleLaunchKernel", *shape, stream, arguments, None)

        return launch

    def _load(self, binary: Binary) -> LoadedKernel:
        # PyTorch's wheels bring their own. Another runtime knows none of its streams, and would race with its work.
        runtimes = sorted(set(re.findall(rb"/.*/libamdhip64\.so.*", Path("/proc/self/maps").read_bytes())))
        if len(runtimes) > 1:
            raise DeviceError(
                f"this process has loaded several HIP runtimes ({os.fsdecode(b', '.join(runtimes))}); "
                "set ROCM_PATH to the folder whose lib/ holds the one that your arrays' library uses"
            )
        return super()._load(binary)


def device_count() -> int:
    return int(_runtime().hipGetDeviceCount()[1])


open_device = HipDevice
