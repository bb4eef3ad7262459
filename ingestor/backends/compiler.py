"""From a source and a target to a binary, through the cache on disk."""

from __future__ import annotations

import hashlib
import re
from importlib import import_module
from typing import TYPE_CHECKING, Protocol, cast

import msgspec

from ingestor.backends.binary import Binary
from ingestor.backends.cache import DiskCache
from ingestor.backends.errors import CompileError
from ingestor.backends.program import MAIN, Program, assemble
from ingestor.backends.targets import Target

if TYPE_CHECKING:
    from ingestor.recipe import Source

MAX_LOG_LINES = 40
MAX_LOG_COLUMNS = 1000

_BINARIES = DiskCache("binaries", max_bytes=2 << 30)


class Compiler(Protocol):
    """What each back end's module offers."""

    def compiler_identity(self) -> str: ...

    def options(self, target: Target) -> list[str]: ...

    def build(self, program: Program, target: Target) -> Binary:
        """Raises `Rejected` for a fault in the source."""


class Rejected(CompileError):
    """Carries a compiler's log."""


def source_key(source: Source, target: Target) -> str:
    """Changes with the source, its headers, its defines, the options, the compiler and the arch."""
    return _prepare(source, target)[2]


def compile_source(source: Source, target: Target) -> Binary:
    compiler, program, key = _prepare(source, target)
    if cached := _BINARIES.get(key):
        return msgspec.msgpack.decode(cached, type=Binary)
    try:
        binary = msgspec.structs.replace(compiler.build(program, target), key=key)
    except Rejected as rejected:
        reason = _explain(str(rejected), program)
        raise CompileError(f"{source.path} does not compile for {target.arch}:{reason}") from None
    _BINARIES.put(key, msgspec.msgpack.encode(binary))
    return binary


def _prepare(source: Source, target: Target) -> tuple[Compiler, Program, str]:
    compiler = cast(Compiler, import_module(f"ingestor.backends.{target.backend}"))
    program = assemble(source, f"{target.backend}.h")
    covered = (
        Binary.__struct_fields__,
        compiler.compiler_identity(),
        compiler.options(target),
        program.main,
        program.headers,
    )
    return compiler, program, hashlib.sha256(msgspec.msgpack.encode(covered)).hexdigest()


def _explain(log: str, program: Program) -> str:
    lines = [
        line[:MAX_LOG_COLUMNS]
        for line in log.splitlines()
        if line.strip()
        and not re.match(rf"(In file included| +) from \S*{MAIN}|[0-9]+ .*errors? (detected|generated)", line)
    ]
    first_error = next((line for line in lines if re.search(r"\berror\b", line)), "")
    # Only the last line of the main file can be at fault, and it names the entry point.
    if MAIN in first_error:
        return f' it defines no `extern "C" __global__ void {program.entry}(...)`'
    if len(lines) > MAX_LOG_LINES:
        lines[MAX_LOG_LINES:] = [f"... and {len(lines) - MAX_LOG_LINES} more lines"]
    defines = [f"{name}={value}" for name, value in re.findall(r"(?m)^#define (\w+) (.*)", program.main)]
    shown = program.with_real_paths("\n".join(lines))
    return f"\n{shown}\nIts defines: {'; '.join(defines) or 'none'}"
