"""Calls HIPRTC in a process of its own: a JSON request on stdin, and the answer on stdout.

HIPRTC brings a whole LLVM with it, which aborts on some faults, and needs a newer C++ library than the one
that NumPy may have loaded. This file imports nothing from ukd, so that it starts quickly.
"""

import ctypes
import json
import os
import sys
from importlib import import_module
from pathlib import Path

# Exit statuses. The cause is on stderr.
REJECTED, MISSING_BINDINGS, MISSING_ROCM = 10, 11, 12


def describe() -> bytes:
    """The compiler's version and the archs that it knows. HIPRTC crashes on any other."""
    import_module("rocm.bindings.hiprtc").hiprtcVersion()
    comgr = ctypes.CDLL(os.fsdecode(import_module("rocm.bindings.util.paths").get_library_path("amd_comgr")))
    count, name = ctypes.c_size_t(), ctypes.c_char_p()
    comgr.amd_comgr_get_isa_count(ctypes.byref(count))
    archs = []
    for index in range(count.value):
        comgr.amd_comgr_get_isa_name(ctypes.c_size_t(index), ctypes.byref(name))
        archs.append((name.value or b"").decode().partition("--")[2])
    # hiprtcVersion() is the same in every release. The libraries' real names are not.
    mapped = {Path(line.split(maxsplit=5)[-1]) for line in Path("/proc/self/maps").read_text().splitlines()}
    libraries = [path for path in mapped if path.name.startswith(("libhiprtc", "libamd_comgr", "libLLVM"))]
    version = sorted(f"{path.name} {path.stat().st_size}" for path in libraries)
    return json.dumps({"version": version, "archs": archs}).encode()


def compile_program(name: str, main: str, headers: dict[str, str], options: list[str]) -> bytes:
    hiprtc = import_module("rocm.bindings.hiprtc")
    names, texts = [key.encode() for key in headers], [text.encode() for text in headers.values()]
    _, program = hiprtc.hiprtcCreateProgram(main.encode(), name.encode(), len(names), texts, names)
    (status,) = hiprtc.hiprtcCompileProgram(program, len(options), [option.encode() for option in options])
    what = "ProgramLog" if status else "Code"
    output = bytearray(getattr(hiprtc, f"hiprtcGet{what}Size")(program)[1])
    if output:
        getattr(hiprtc, f"hiprtcGet{what}")(program, output)
    if status:
        sys.stderr.buffer.write(output.rstrip(b"\0") or status.name.encode())
        sys.exit(REJECTED)
    return bytes(output)


if __name__ == "__main__":
    # LLVM may print, so only the answer goes to the real stdout.
    answer = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    request = json.load(sys.stdin)
    try:
        with answer:
            answer.write(compile_program(**request) if request else describe())
    except ImportError:
        sys.exit(MISSING_BINDINGS)
    except (OSError, RuntimeError) as error:
        print(error, file=sys.stderr)
        sys.exit(MISSING_ROCM)
