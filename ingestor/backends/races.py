"""How the cpu back end has a kernel report its accesses to shared memory. support/cpu_races.h judges them."""

import re
import subprocess
import sys
from pathlib import Path

from ingestor.backends.compiler import scratch_folder
from ingestor.backends.program import MAIN, SUPPORT, Program

_WRAPPED = "-Wl,--wrap=memcpy,--wrap=memmove,--wrap=memset"
_SHARED = ["-DUKD_WATCHED", "-fsanitize=thread", "-g1", "-fno-builtin-memcpy", "-fno-builtin-memset", _WRAPPED]
# GCC would otherwise move a read out of a loop, and so out of the condition that guards it.
_GCC = ["--param=tsan-instrument-func-entry-exit=0", "-fno-tree-loop-im"]
# Clang would otherwise merge the accesses of two branches, which then have no line.
_CLANG = ["-mllvm", "-tsan-instrument-func-entry-exit=0", "-mllvm", "-enable-tail-merge=false"]
_PLACE = re.compile(r"<([+-][0-9]+)>")


def watching_options(is_clang: bool) -> list[str]:
    return [*_SHARED, *(_CLANG if is_clang else _GCC)] if sys.platform == "linux" else []


def options_for(program: Program, is_clang: bool) -> list[str]:
    """The options that watch the program. One with no shared memory needs none, and runs faster without."""
    text = "".join(text for alias, text in program.headers.items() if program.paths[alias].parent != SUPPORT)
    if "__shared__" not in text:
        return []
    has_atomics = "__atomic_" in text or "__sync_" in text
    return [*watching_options(is_clang), *(["-DUKD_WATCHED_ATOMICS"] if has_atomics else [])]


def with_source_lines(fault: str, code: bytes, module_offset: int) -> str:
    """The fault with a file and a line for each place in the code, which it gives as a distance from the module."""
    if not _PLACE.search(fault):
        return fault
    with scratch_folder() as folder:
        (library := folder / "kernel.so").write_bytes(code)
        # A place is where a call returns to, so the call is just before it.
        return _PLACE.sub(lambda place: _lines(library, module_offset + int(place[1]) - 1), fault)


def _lines(library: Path, address: int) -> str:
    """The line of an address, and the lines that it was inlined into. Gives nothing where addr2line is missing."""
    command = ["addr2line", "--inlines", "--basenames", "--exe", str(library), hex(address)]
    try:
        printed = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace").stdout
    except OSError:
        return ""
    own = {MAIN, *(path.name for path in SUPPORT.iterdir())}
    found = re.findall(r"(?m)^(?:ukd[0-9]+_)?(\S+):([1-9][0-9]*)", printed)
    lines = dict.fromkeys(f"{file}:{line}" for file, line in found if file not in own)
    return f" at {' from '.join(lines)}" if lines else ""
