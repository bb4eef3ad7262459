"""A kernel's own compiler flags, and which of them it may pass.

The cache key covers a flag's text, and not a file that it names. So no flag may hold a path, compilers that are
given flags run in an empty folder, and the flags that find or write files by other means are refused by name.
"""

import re

from ingestor.backends.errors import CompileError
from ingestor.backends.targets import BACKENDS
from ingestor.recipe import SAFE_TEXT_RULE, Source, is_safe_text
from umd.files.diagnostics import quoted

MAX_FLAGS = 256
MAX_FLAG_LENGTH = 1000

# Few kernels have flags, so these are compiled on first use.
_DEFINE = r"(?as)-[DU][A-Za-z_]\w*(?:=(.*))?"
_OPTION = r"(?a)(?!.*\.\.)--?[A-Za-z][\w+=,.-]*"
# Search paths, outputs, other stages of a build, and other programs.
_FILE_OPTION = (
    r"-(?:[IBLTMFox].*|l(?!ineinfo$).*|[cESe]|i(?:quote|system|macros|framework|with|prefix|sysroot|vfs).*|W[alp],.*|X(?!ptxas).*)"
    r"|.*(?:include|plugin|profile|coverage|module|dump|temps|output|specs|config|sysroot|wrapper|prefix|toolchain"
    r"|use-ld|syntax-only|time-trace|opt-info|optimization-record|(?:ignore|black|allow)list|pch|--cache"
    r"|[=-](?:file|path|dir|directory)\b).*"
)
_ARCH_OPTION = r"--?(?:arch|offload-arch|gpu-architecture|target)\b.*"


def flag_fault(flag: str) -> str | None:
    """The reason why a kernel may not pass the flag, if there is one."""
    if len(flag) > MAX_FLAG_LENGTH:
        return f"a flag may have at most {MAX_FLAG_LENGTH} characters"
    if define := re.fullmatch(_DEFINE, flag):
        return None if is_safe_text(define[1] or "") else f"in the flag {quoted(flag)}, {SAFE_TEXT_RULE}"
    if not re.fullmatch(_OPTION, flag):
        return f'the flag {quoted(flag)} is not one option of the form "-name" or "-name=value", with no space or path'
    # A warning's name, as in -Wno-missing-include-dirs, does nothing to files.
    if re.fullmatch(_FILE_OPTION, flag) and not re.fullmatch(r"-W[\w=+-]+", flag):
        return f"the flag {quoted(flag)} would read or write files that the cache of binaries does not cover"
    if re.fullmatch(_ARCH_OPTION, flag):
        return f"the flag {quoted(flag)} would change the arch, which is the device's"
    return None


def flags_for(source: Source, backend: str) -> tuple[str, ...]:
    """The source's flags that apply on a back end, in order. Raises for a fault in any of its flags."""
    if not isinstance(source.flags, tuple | list) or len(source.flags) > MAX_FLAGS:
        raise CompileError(f"{source.path}: flags must be a tuple of at most {MAX_FLAGS}")
    chosen = []
    for item in source.flags:
        match (backend, item) if isinstance(item, str) else item:
            case (str(wanted), str(flag)) if wanted in BACKENDS:
                if fault := flag_fault(flag):
                    raise CompileError(f"{source.path}: {fault}")
                if wanted == backend:
                    chosen.append(flag)
            case _:
                raise CompileError(f"{source.path}: {item!r:.80} is not a flag, or a pair of a back end and a flag")
    return tuple(chosen)
