"""The cpu back end: the system's C++ compiler, and a runtime that plays a GPU's threads on fibers."""

import _ctypes
import ctypes
import hashlib
import mmap
import os
import platform
import re
import shlex
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache, partial
from pathlib import Path

from msgspec.structs import replace

from ingestor.backends import races
from ingestor.backends.binary import Binary, recorded_parameters
from ingestor.backends.clangisms import has_vector_attributes, without_clangisms
from ingestor.backends.compiler import Rejected, compile_source, run_compiler, scratch_folder
from ingestor.backends.device import Device, Dim3, Enqueue, LoadedKernel, Memory, release_with
from ingestor.backends.errors import CompileError, DeviceError, RaceError
from ingestor.backends.imitation import explained, imitated, predefined_macros, with_imitated_builtins
from ingestor.backends.program import MAIN, SUPPORT, Program, is_built_in
from ingestor.backends.targets import CPU, Target
from ingestor.locks import fork_safe_lock
from ingestor.recipe import MapLayout, Source

_OPTIONS = [
    *("-std=c++17", "-O1", "-march=native", "-pipe", "-shared", "-fPIC", "-fvisibility=hidden", "-w"),
    *("-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics", "-fno-strict-aliasing", "-fno-math-errno"),
    # A GPU faults on a misaligned access. support/cpu.h holds the handler.
    *("-fsanitize=alignment", "-fno-sanitize-recover=alignment"),
    # The file's other kernels must cost neither time nor shared memory.
    *("-fwhole-program", "-ffunction-sections", "-fdata-sections"),
]
if sys.platform == "linux":
    # The process has the C library already, and linking it again would take as long as a small compile.
    _OPTIONS += ["-nostdlib", "-Wl,--gc-sections", "-fstack-clash-protection"]
# No macro can turn this declaration into a pointer to the launch's memory.
_DYNAMIC_SHARED = re.compile(
    r"\b(?:extern\s+__shared__|__shared__\s+extern)\b((?:(?!__shared__)[^;])*?)\b(\w+)\s*\[\s*\]([^;]*)"
)

_MOST_SPARE_BYTES = 8 << 20

# Kernels keep their state in globals, so one runs at a time, as on a single stream.
_running = fork_safe_lock()
# What shuffles the order of threads. With zero they go in order, and races are not looked for.
_seed = ContextVar("seed", default=0)


def compiler_identity() -> str:
    command = _compiler()
    return repr((command, hashlib.sha256(_macros(*command).encode()).hexdigest(), races.watching_options(_is_clang())))


def options(target: Target) -> list[str]:
    # The GPUs' compilers cannot use the system's headers.
    return [*_OPTIONS, *predefined_macros(target), *(["-nostdinc"] if imitated(target) else [])]


def build(program: Program, target: Target) -> Binary:
    command = [*_compiler(), *options(target), *races.options_for(program, _is_clang())]
    users = [] if _is_clang() else [alias for alias, path in program.paths.items() if not is_built_in(path)]
    respelt = {alias: without_clangisms(program.headers[alias]) for alias in users}
    program = replace(program, headers=program.headers | respelt)
    may_drop_vectors = any(map(has_vector_attributes, respelt.values()))
    return run_compiler("the C++ compiler", _build, program, target, command, may_drop_vectors)


def _build(program: Program, target: Target, command: list[str], may_drop_vectors: bool) -> Binary:
    with scratch_folder() as folder:
        for name, text in {MAIN: program.main, **program.headers}.items():
            portable = _DYNAMIC_SHARED.sub(r"\1 (*const \2)\3 = ukd_cpu::DynamicShared()", text)
            (folder / name).write_text(with_imitated_builtins(portable), encoding="utf-8")
        if may_drop_vectors:
            _refuse_dropped_vectors([*command, *program.flags], folder)
        # libgcc has the conversions of 16-bit numbers that the processor lacks.
        libraries = ["-lgcc"] if sys.platform == "linux" and "hip_native16.h" in program.main else []
        finished = _run(*command, MAIN, "-o", "kernel.so", *program.flags, *libraries, cwd=folder)
        if finished.returncode:
            raise Rejected(
                explained(finished.stderr, target) or f"the compiler ended with status {finished.returncode}"
            )
        code = (folder / "kernel.so").read_bytes()
        try:
            library = ctypes.CDLL(str(folder / "kernel.so"))
        except OSError as error:
            raise Rejected(str(error).removeprefix(f"{folder}/kernel.so: ")) from None
    shared_mem_bytes = library.ukd_static_shared_bytes()
    _ctypes.dlclose(library._handle)
    parameters = recorded_parameters(code)
    return Binary(entry=program.entry, code=code, parameters=parameters, shared_mem_bytes=shared_mem_bytes)


def _refuse_dropped_vectors(command: list[str], folder: Path) -> None:
    """GCC only warns when it makes a scalar of a vector type, and the compile itself shows no warnings."""
    log = _run(*(word for word in command if word != "-w"), "-fsyntax-only", MAIN, cwd=folder).stderr
    if found := re.search(r"(?m)^(.*): warning: (?:ignoring attributes applied to|.*vector_\w+' .*ignored)", log):
        raise Rejected(f"{found[1]}: error: GCC would make a scalar of this vector type; write it as a plain typedef")


def _compiler() -> list[str]:
    try:
        command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    except ValueError as error:
        raise CompileError(f"CXX is not a command: {error}") from None
    # It runs in another folder.
    return [str(Path(command[0]).absolute()) if "/" in command[0] else command[0], *command[1:]]


def _is_clang() -> bool:
    return "#define __clang__ " in _macros(*_compiler())


@cache
def _macros(*command: str) -> str:
    """The compiler's predefined macros, which give its version, and what `-march=native` means here."""
    finished = _run(*command, "-march=native", "-dM", "-E", "-x", "c++", os.devnull)
    if finished.returncode:
        cause = finished.stderr.strip().partition("\n")[0]
        raise CompileError(f"{shlex.join(command)} does not compile C++ ({cause}); install g++ or set CXX")
    return finished.stdout


def _run(*command: str, cwd: Path | None = None) -> subprocess.CompletedProcess[str]:
    try:
        # The log is searched for English words.
        environment = {**os.environ, "LC_ALL": "C"}
        return subprocess.run(
            command, cwd=cwd, env=environment, capture_output=True, encoding="utf-8", errors="replace"
        )
    except OSError as error:
        raise CompileError(
            f"the cpu back end needs a C++ compiler ({command[0]}: {error.strerror}); "
            "install g++ or clang++, or set CXX"
        ) from None


def _open_library(code: bytes) -> ctypes.CDLL:
    with scratch_folder() as folder:
        (folder / "kernel.so").write_bytes(code)
        return ctypes.CDLL(str(folder / "kernel.so"))


@cache
def _runtime() -> ctypes.CDLL:
    runtime = _open_library(compile_source(Source(SUPPORT / "cpu_runtime.h", "ukd_no_kernel"), CPU).code)
    runtime.ukd_launch.restype = ctypes.c_char_p
    return runtime


def _new_mapping(nbytes: int) -> mmap.mmap:
    try:
        return mmap.mmap(-1, max(nbytes + -nbytes % mmap.PAGESIZE, 1), flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise DeviceError(f"cpu: out of memory allocating {nbytes} bytes") from None


@lru_cache(8)
def _spare_mappings(pages: int) -> deque[mmap.mmap]:
    """Freed memory of this size. The next trial likely needs the same, and new pages cost more than a small check."""
    return deque(maxlen=4)


class CpuKernel(LoadedKernel):
    def __init__(self, binary: Binary, device_name: str) -> None:
        self._device_name = device_name
        library = _open_library(binary.code)
        library.ukd_module.restype = ctypes.c_void_p
        self._module = ctypes.c_void_p(library.ukd_module())
        self._binary = binary
        self._module_offset = library.ukd_module_offset()
        release_with(self, lambda: _ctypes.dlclose(library._handle))

    def launcher(self, grid: Dim3, block: Dim3, shared_mem_bytes: int, arguments: int) -> Enqueue:
        run = _runtime().ukd_launch
        shape = (ctypes.c_uint * 7)(*grid, *block, shared_mem_bytes)

        def launch(stream: int) -> None:
            with _running:
                fault = run(self._module, shape, ctypes.c_void_p(arguments), _seed.get())
            if fault:
                cause = re.sub(r"\S*ukd[0-9]+_", "", fault.decode())
                cause = races.with_source_lines(cause, self._binary.code, self._module_offset)
                raise (RaceError if cause.startswith("a race") else DeviceError)(
                    f"{self._device_name}: {self._binary.entry}: {cause}"
                )

        return launch


class CpuDevice(Device):
    """This machine's processor. Work is done by the time that the call returns, so streams mean nothing."""

    @contextmanager
    def finding_races(self, seed: int) -> Iterator[None]:
        token = _seed.set(1 + seed % (2**31 - 1))
        try:
            yield
        finally:
            _seed.reset(token)

    def map_encoder(self, layout: MapLayout, to: int) -> Callable[[int], None]:
        # tensor_map.h reads the tensor's address, and then that of its layout.
        words = (ctypes.c_int64 * len(layout.words))(*layout.words)
        pointers = (ctypes.c_void_p * 2).from_address(to)

        def encode(address: int) -> None:
            pointers[:] = [address, ctypes.addressof(words)]

        return encode

    def allocate(self, nbytes: int) -> Memory:
        spares = _spare_mappings(-(-nbytes // mmap.PAGESIZE)) if nbytes <= _MOST_SPARE_BYTES else deque(maxlen=0)
        try:
            pages = spares.pop()
        except IndexError:
            pages = _new_mapping(nbytes)
        return Memory(ctypes.addressof(ctypes.c_char.from_buffer(pages)), nbytes, partial(spares.append, pages))

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        ctypes.memset(address, byte, nbytes)

    def _upload(self, dst: int, src: int, nbytes: int) -> None:
        ctypes.memmove(dst, src, nbytes)

    _download = _upload

    def synchronize(self) -> None:
        with _running:
            pass

    def time(self, enqueue: Enqueue, repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            enqueue(0)
        return (time.perf_counter() - start) * 1e6 / repeats

    def _load(self, binary: Binary) -> LoadedKernel:
        return CpuKernel(binary, self.name)


def device_count() -> int:
    return 1


def open_device(ordinal: int) -> Device:
    return CpuDevice("cpu", f"{platform.machine()} processor", CPU)


def open_imitation(target: Target) -> Device:
    """A device with all the figures of the target, whose kernels this back end compiles and runs."""
    return CpuDevice(target.arch, f"imitation of {target.arch} on the CPU", replace(target, backend="cpu"))
