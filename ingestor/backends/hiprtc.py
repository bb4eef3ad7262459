"""The calls to HIPRTC. They are made in a child process, since its LLVM aborts on some faults."""

import ctypes
import os
import re
import tempfile
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from msgspec import Struct

from ingestor.backends.child import capture_output
from ingestor.backends.compiler import Rejected, run_rtc
from ingestor.backends.errors import CompileError
from ingestor.backends.program import Program
from umd.files.errors import install_hint

NEEDS_BINDINGS = f"needs hip-python; {install_hint('hip')}"
NEEDS_ROCM = (
    "needs ROCm (6.3 is the tested release); "
    "install it (conda-forge's hip-runtime-amd is enough to compile) and set ROCM_PATH"
)
# HIPRTC may need a newer C++ library than the one that ukd's other dependencies would load, so it loads first.
# `_bindings` reports a failure.
PROLOGUE = """from contextlib import suppress
with suppress(Exception):
    from rocm.bindings import hiprtc
    hiprtc.hiprtcVersion()"""


class Release(Struct, frozen=True):
    """A release of HIPRTC: its libraries' names and sizes, and the archs that it knows. It crashes on any other."""

    libraries: list[str]
    archs: list[str]


def release() -> Release:
    _bindings()
    comgr = load_library("amd_comgr")
    count, name = ctypes.c_size_t(), ctypes.c_char_p()
    comgr.amd_comgr_get_isa_count(ctypes.byref(count))
    archs = []
    for index in range(count.value):
        comgr.amd_comgr_get_isa_name(ctypes.c_size_t(index), ctypes.byref(name))
        archs.append((name.value or b"").decode().partition("--")[2])
    # hiprtcVersion() is the same in every release. The libraries' real names are not.
    mapped = {Path(line.split(maxsplit=5)[-1]) for line in Path("/proc/self/maps").read_text().splitlines()}
    libraries = [path for path in mapped if path.name.startswith(("libhiprtc", "libamd_comgr", "libLLVM"))]
    return Release(sorted(f"{path.name} {path.stat().st_size}" for path in libraries), archs)


def compile_program(program: Program, options: list[str]) -> bytes:
    status, log, code = run_rtc(_bindings(), "hiprtc", program, options, "Code")
    if status:
        # The log names HIPRTC's temporary copies, and where a path starts is plain only if it has no spaces.
        log = log.replace(tempfile.gettempdirb() + b"/", b"/")
        raise Rejected(log.decode(errors="replace") or status.name)
    return code


@cache
def load_library(name: str) -> ctypes.CDLL:
    """One of ROCm's libraries, from where hip-python finds its own."""
    return ctypes.CDLL(os.fsdecode(import_module("rocm.bindings.util.paths").get_library_path(name)))


def loader_message(failure: Exception) -> str:
    """The dynamic loader's words, which hip-python quotes as bytes."""
    return re.sub(r"failed to dlopen .*: b'(.*)'", r"\1", str(failure).strip())


def _bindings() -> Any:
    capture_output()
    try:
        hiprtc = import_module("rocm.bindings.hiprtc")
        hiprtc.hiprtcVersion()
        # HIPRTC opens comgr by a versioned name that PyTorch's wheels lack, and then crashes unless it is loaded.
        load_library("amd_comgr")
    except ImportError:
        raise CompileError(f"compiling for AMD GPUs {NEEDS_BINDINGS}") from None
    except (OSError, RuntimeError) as error:
        raise CompileError(f"compiling for AMD GPUs {NEEDS_ROCM} ({loader_message(error)})") from None
    return hiprtc
