"""The cuda back end: NVRTC and the CUDA driver, through cuda-bindings."""

import ctypes
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

from ingestor.backends.binary import Binary, recorded_parameters
from ingestor.backends.compiler import Rejected, run_compiler, run_rtc
from ingestor.backends.device import TENSOR_MAP_BYTES, Dim3, Enqueue
from ingestor.backends.errors import CompileError, DeviceError
from ingestor.backends.gpu import GpuDevice, GpuKernel
from ingestor.backends.program import MAIN, Program
from ingestor.backends.targets import Target, make_target
from ingestor.recipe import MapLayout
from umd.files.errors import install_hint

# NVRTC's spelling of the flags that GCC and Clang share. It always optimises, so it has no -O.
_SPELLINGS = {
    "-ffast-math": ["--use_fast_math"],
    "-ffp-contract=fast": ["--fmad=true"],
    "-ffp-contract=off": ["--fmad=false"],
    **{f"-O{level}": [] for level in "123"},
}
# A block that takes less shared memory than this is over too soon for crowding to matter.
_HEAVY_SHARED_BYTES = 16 << 10
_INSTALL = install_hint("cuda")


def compiler_identity() -> str:
    return f"NVRTC {_nvrtc().nvrtcVersion()[1:]}"


def options(target: Target) -> list[str]:
    # Hopper's own instructions need the suffix, and a cubin is for one arch in any case.
    arch = "sm_90a" if target.arch == "sm_90" else target.arch
    # NVRTC's own cache would start the driver, and would leave out the report of registers.
    return [f"--gpu-architecture={arch}", "--std=c++17", "--no-cache", "--ptxas-options=-v", "-default-device"]


def build(program: Program, target: Target) -> Binary:
    return run_compiler("NVRTC", _build, program, target)


def _build(program: Program, target: Target) -> Binary:
    nvrtc = _nvrtc()
    known = [f"sm_{number}" for number in nvrtc.nvrtcGetSupportedArchs()[1]]
    if target.arch not in known:
        raise CompileError(f"this NVRTC does not know {target.arch}; it knows {', '.join(known)}")
    own = [spelt for flag in program.flags for spelt in _SPELLINGS.get(flag, [flag])]
    status, printed, code = run_rtc(nvrtc, "nvrtc", program, [*options(target), *own], "CUBIN")
    log = printed.decode(errors="replace")
    if status:
        raise Rejected(re.sub(r"(?m)^ptxas +info.*\n?", "", log) or status.name)
    report = re.search(rf"properties for {program.entry}\n\D*(\d+) bytes stack.*\n.*Used (\d+) registers(.*)", log)
    if report is None:
        raise Rejected(f"{MAIN}: error: no such entry point")
    shared = re.search(r"(\d+) bytes smem", report[3])
    return Binary(
        entry=program.entry,
        code=code,
        parameters=recorded_parameters(code),
        shared_mem_bytes=int(shared[1]) if shared else 0,
        registers=int(report[2]),
        scratch_bytes=int(report[1]),
    )


def awaits_launches(binary: Binary) -> bool:
    """Whether the kernel calls ukd.h's wait for earlier launches, on an arch that has one."""
    return b"ukd_awaits_launches" in binary.code


@cache
def _nvrtc() -> Any:
    try:
        nvrtc = import_module("cuda.bindings.nvrtc")
        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError):
        raise CompileError(f"compiling for NVIDIA GPUs needs NVRTC; {_INSTALL}") from None
    return nvrtc


@cache
def _driver() -> Any:
    try:
        driver = import_module("cuda.bindings.driver")
        (status,) = driver.cuInit(0)
    except ImportError:
        raise DeviceError(f"the cuda back end needs cuda-bindings; {_INSTALL}") from None
    except RuntimeError:
        raise DeviceError("the cuda back end needs an NVIDIA GPU and its driver; install the driver") from None
    if status:
        raise DeviceError(f"the cuda back end found no GPU that it can use ({status.name})")
    return driver


def _may_read_past(layout: MapLayout, arch: str) -> bool:
    """Whether a map needs its bit 85 cleared, which CUTLASS and Triton do too.

    On Blackwell that bit promises 128 KiB of memory, and some drivers set it for smaller tensors, which then fault.
    """
    steps = zip(layout.dims, (layout.element_bytes, *layout.strides), strict=True)
    nbytes = layout.element_bytes + sum((size - 1) * stride for size, stride in steps)
    return 100 <= int(arch.removeprefix("sm_")) < 130 and nbytes < 128 << 10


class CudaDevice(GpuDevice):
    """An NVIDIA GPU. It works in the primary context, as PyTorch and the CUDA runtime do."""

    def __init__(self, ordinal: int) -> None:
        self.name = f"cuda:{ordinal}"
        self._driver = driver = _driver()
        self.RELAXED_CAPTURE = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self.MAX_THREADS_ATTRIBUTE = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
        self._handle = self.call("DeviceGet", ordinal)
        # Making a context takes time and memory, which selecting a kernel has no need to spend.
        self._context = cache(lambda: self.call("DevicePrimaryCtxRetain", self._handle))
        # The vendor's id is the low half. An older driver does not have this attribute.
        pci_attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_GPU_PCI_DEVICE_ID
        failed, pci_ids = driver.cuDeviceGetAttribute(pci_attribute, self._handle)
        target = make_target(
            "cuda",
            f"sm_{self._attribute('COMPUTE_CAPABILITY_MAJOR')}{self._attribute('COMPUTE_CAPABILITY_MINOR')}",
            cu_count=self._attribute("MULTIPROCESSOR_COUNT"),
            warp_size=self._attribute("WARP_SIZE"),
            lds_size=self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            total_global_mem=self.call("DeviceTotalMem", self._handle),
            memory_bus_width=self._attribute("GLOBAL_MEMORY_BUS_WIDTH"),
            memory_clock_rate=self._attribute("MEMORY_CLOCK_RATE"),
            pci_chip_id=None if failed else pci_ids >> 16 & 0xFFFF,
        )
        product = self.call("DeviceGetName", 256, self._handle).partition(b"\0")[0].decode()
        super().__init__(self.name, product, target)

    def call(self, name: str, *arguments: object) -> Any:
        status, *outputs = getattr(self._driver, f"cu{name}")(*arguments)
        if status:
            meaning = self._driver.cuGetErrorString(status)[1] or b"unknown error"
            raise DeviceError(f"{self.name}: cu{name} failed: {meaning.decode()} ({status.name})")
        return outputs[0] if len(outputs) == 1 else outputs

    @contextmanager
    def current(self) -> Iterator[None]:
        self.call("CtxPushCurrent", self._context())
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent()

    def capture_id(self, stream: int) -> int | None:
        failed, capturing = self._driver.cuStreamIsCapturing(stream)
        return int(self.call("StreamGetCaptureInfo", stream)[1]) if capturing and not failed else None

    def map_encoder(self, layout: MapLayout, to: int) -> Callable[[int], None]:
        driver, encoded = self._driver, self._driver.CUtensorMap(_ptr=to)
        kind = "TFLOAT32" if layout.round_to_tf32 else f"UINT{8 * layout.element_bytes}"
        dims, strides = ([*map(driver.cuuint64_t, each)] for each in (layout.dims, layout.strides))
        box, steps = ([*map(driver.cuuint32_t, each)] for each in (layout.box, layout.steps))
        with self.current():
            # The address is a placeholder.
            first = self.call(
                "TensorMapEncodeIm2col" if layout.im2col else "TensorMapEncodeTiled",
                getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}"),
                *(len(dims), 256, dims, strides),
                *([[*layout.lower_corner], [*layout.upper_corner], *layout.box] if layout.im2col else [box]),
                steps,
                driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                driver.CUtensorMapSwizzle((0, 32, 64, 128).index(layout.swizzle)),
                driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        ctypes.memmove(to, first.getPtr(), TENSOR_MAP_BYTES)
        if _may_read_past(layout, self.target.arch):
            ctypes.c_uint64.from_address(to + 8).value &= ~(1 << 21)
        replace_address = driver.cuTensorMapReplaceAddress

        def encode(address: int) -> None:
            if replace_address(encoded, address)[0]:
                with self.current():
                    self.call("TensorMapReplaceAddress", encoded, address)

        return encode

    def call_at_graph_end(self, stream: int, function: int, argument: int) -> None:
        with self.beside_captures():
            graph = self.call("StreamGetCaptureInfo", stream)[2]
            token = self.call("UserObjectCreate", argument, function, 1, self.NO_DESTRUCTOR_SYNC)
            self.call("GraphRetainUserObject", graph, token, 1, self.MOVE_TO_GRAPH)

    def launcher(self, kernel: GpuKernel, grid: Dim3, block: Dim3, shared: int, arguments: int) -> Enqueue:
        if shared:
            # Past 48 KiB a kernel must ask. Plans share the function, so each asks for all that there is.
            attribute = self._driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            dynamic_bytes = (self.target.lds_size or 0) - kernel.binary.shared_mem_bytes
            with self.beside_captures():
                self.call("FuncSetAttribute", kernel.function, attribute, dynamic_bytes)
        config, function = self._config(grid, block, shared), kernel.function
        launch_kernel, last_stream = self._driver.cuLaunchKernelEx, None

        def launch(stream: int) -> None:
            nonlocal last_stream
            if stream != last_stream:
                config.hStream = last_stream = stream
            # The context is nearly always current already. The driver refuses the launch when it is not.
            if launch_kernel(config, function, arguments, 0)[0]:
                with self.current():
                    self.call("LaunchKernelEx", config, function, arguments, 0)

        return launch

    def early_launcher(self, kernel: GpuKernel, grid: Dim3, block: Dim3, shared: int, arguments: int) -> Enqueue:
        """Uses programmatic dependent launch, which came with sm_90, and which graphs capture since CUDA 12.3."""
        in_turn = self.launcher(kernel, grid, block, shared, arguments)
        if not awaits_launches(kernel.binary) or self.call("DriverGetVersion") < 12030:
            return in_turn
        driver, function, timed_streams = self._driver, kernel.function, self.timed_streams
        early = driver.CUlaunchAttribute()
        config = self._config(grid, block, self._uncrowded(kernel, math.prod(grid), shared))
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [early], 1
        launch_kernel, last_stream = driver.cuLaunchKernelEx, None

        def launch(stream: int) -> None:
            nonlocal last_stream
            if stream != last_stream:
                config.hStream = last_stream = stream
            # The ordinary launch also deals with a context that is not current, and reports any other error.
            if stream in timed_streams or launch_kernel(config, function, arguments, 0)[0]:
                in_turn(stream)

        return launch

    def _uncrowded(self, kernel: GpuKernel, blocks: int, shared: int) -> int:
        """Dynamic shared memory, padded so that no multiprocessor has room for more than its share of the blocks.

        Blocks that start early go wherever there is room first, and two on one multiprocessor take twice as long.
        """
        if shared < _HEAVY_SHARED_BYTES:
            return shared
        names = (f"CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_{side}" for side in ("WIDTH", "HEIGHT", "DEPTH"))
        sides = (getattr(self._driver.CUfunction_attribute, name) for name in names)
        cluster = math.prod(self.call("FuncGetAttribute", side, kernel.function) or 1 for side in sides)
        # Larger clusters than pairs do not fit evenly, and leave some multiprocessors out.
        share = math.ceil(blocks / (self._attribute("MULTIPROCESSOR_COUNT") * (1 if cluster <= 2 else 7 / 8)))
        padded = self._attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR") // (share + 1)
        return max(shared, padded - kernel.binary.shared_mem_bytes)

    def _config(self, grid: Dim3, block: Dim3, shared: int) -> Any:
        """A launch's shape, which the bindings then need not convert at each call."""
        config = self._driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = block
        config.sharedMemBytes = shared
        return config

    def _attribute(self, name: str) -> int:
        attribute = getattr(self._driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.call("DeviceGetAttribute", attribute, self._handle))


def device_count() -> int:
    return int(_driver().cuDeviceGetCount()[1])


open_device = CudaDevice
