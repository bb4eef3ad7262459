"""From a source and a target to a binary, through the cache on disk."""

from __future__ import annotations

import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from importlib import import_module
from itertools import takewhile
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

import msgspec

from ingestor.backends.binary import Binary
from ingestor.backends.cache import DiskCache
from ingestor.backends.errors import CompileError
from ingestor.backends.imitation import imitated, real_defines
from ingestor.backends.program import MAIN, SUPPORT, Program, assemble
from ingestor.backends.targets import Target
from ingestor.bounded import remember
from ingestor.recipe import Source

Result = TypeVar("Result")

MAX_COMPILE_SECONDS = 600
MAX_LOG_LINES = 40
MAX_LOG_COLUMNS = 1000

_BINARIES = DiskCache("binaries", max_bytes=2 << 30)
_RECENT_BINARIES = 64
_recent: dict[tuple[str, Target], Binary] | None = None


class Compiler(Protocol):
    """What each back end's module offers."""

    def compiler_identity(self) -> str: ...

    def options(self, target: Target) -> list[str]: ...

    def build(self, program: Program, target: Target) -> Binary:
        """Compiles the program with its flags. Raises `Rejected` for a fault in the source."""


class Rejected(CompileError):
    """A compiler's refusal of a program. The message is its log."""


def source_key(source: Source, target: Target) -> str:
    """The cache key. It covers the source, its headers, defines and flags, the options, the compiler and the arch."""
    return _prepare(source, target)[2]


def assume_unchanging_files() -> None:
    """Lets this process use a source's binary again without reading its files. It is for a worker of one run."""
    global _recent
    _recent = _recent or {}


def compile_source(source: Source, target: Target) -> Binary:
    if _recent is None:
        return _compile_source(source, target)
    # Sources are equal if one defines 1 and the other 1.0, and their text is not.
    key = repr(source), target
    return remember(_recent, key, _recent.get(key) or _compile_source(source, target), _RECENT_BINARIES)


def _compile_source(source: Source, target: Target) -> Binary:
    compiler, program, key = _prepare(source, target)
    if cached := _BINARIES.get(key):
        return msgspec.msgpack.decode(cached, type=Binary)
    try:
        binary = msgspec.structs.replace(compiler.build(program, target), key=key)
    except Rejected as rejected:
        reason = _explain(str(rejected), program)
        name = f"the imitation of {target.arch}" if imitated(target) else target.arch
        raise CompileError(f"{source.path} does not compile for {name}:{reason}") from None
    _BINARIES.put(key, msgspec.msgpack.encode(binary))
    return binary


@cache
def why_not_compilable(target: Target) -> str | None:
    """The reason why nothing can be compiled for the target here, if there is one."""
    try:
        compile_source(Source(SUPPORT / "empty.h", "ukd_no_kernel"), target)
    except CompileError as error:
        return str(error).partition("; it knows")[0]
    return None


def run_compiler(name: str, function: Callable[..., Result], *arguments: object, **options: Any) -> Result:
    """Calls a compiler in a child process, so that it may crash or be stopped and leave nothing behind."""
    # A plan whose binaries are in the cache starts no process.
    from ingestor.backends.child import Lost, call_apart

    try:
        return call_apart(MAX_COMPILE_SECONDS, function, *arguments, **options)
    except Lost as lost:
        raise Rejected(f"{name} {lost.cause}\n{lost.output}".strip()) from None


def run_rtc(rtc: Any, prefix: str, program: Program, flags: list[str], output: str) -> tuple[Any, bytes, bytes]:
    """Compiles with NVRTC or HIPRTC, whose calls differ in `prefix`. Gives the status, the log and any `output`."""

    def call(name: str, *arguments: object) -> Any:
        return getattr(rtc, prefix + name)(*arguments)

    def fetch(what: str) -> bytes:
        if found := bytearray(call(f"Get{what}Size", handle)[1]):
            call(f"Get{what}", handle, found)
        return bytes(found)

    names, texts = [*map(str.encode, program.headers)], [*map(str.encode, program.headers.values())]
    _, handle = call("CreateProgram", program.main.encode(), MAIN.encode(), len(names), texts, names)
    try:
        with _confined(program):
            (status,) = call("CompileProgram", handle, len(flags), [*map(str.encode, flags)])
        return status, fetch("ProgramLog").rstrip(b"\0"), b"" if status else fetch(output)
    finally:
        call("DestroyProgram", handle.createRef() if prefix == "hiprtc" else handle)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix="ukd-") as folder:
            yield Path(folder)
    except OSError as error:
        raise CompileError(f"cannot build or load a kernel in the temporary folder: {error}; set TMPDIR") from None


@contextmanager
def _confined(program: Program) -> Iterator[None]:
    """Moves a child process to a folder where neither an `#include` nor a flag finds a file that the key lacks."""
    # Its own folder may have been removed, and so may have no name to return by.
    previous = os.open(os.curdir, getattr(os, "O_PATH", os.O_RDONLY))
    try:
        # Only flags can write, and without them NVRTC must work where there is no temporary folder.
        with scratch_folder() if program.flags else nullcontext(Path(os.sep)) as folder:
            os.chdir(folder)
            yield
    finally:
        os.fchdir(previous)
        os.close(previous)


def _prepare(source: Source, target: Target) -> tuple[Compiler, Program, str]:
    compiler = cast(Compiler, import_module(f"ingestor.backends.{target.backend}"))
    program = assemble(source, target.backend)
    if defines := real_defines(source, target):
        program = msgspec.structs.replace(program, flags=(*program.flags, *defines))
    covered = (
        Binary.__struct_fields__,
        compiler.compiler_identity(),
        [*compiler.options(target), *program.flags],
        program.main,
        program.headers,
    )
    return compiler, program, hashlib.sha256(msgspec.msgpack.encode(covered)).hexdigest()


def _first_fault(lines: list[str], first_error: str) -> list[str]:
    """The first error's line, and those that follow it up to the next error."""
    notes = takewhile(lambda line: not re.search(r"\berror\b", line), lines[lines.index(first_error) + 1 :])
    return [first_error, *notes]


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
    if re.search(r"redefinition|already been (defined|declared)|invalid redeclaration", first_error):
        # The error and its notes name both definitions.
        clash = program.with_real_paths("\n".join(_first_fault(lines, first_error)))
        for copy, original in program.rival_headers():
            if str(copy) in clash and str(original) in clash:
                return f" {copy} is a changed copy of ukd's own {copy.name}, which is included too; remove the copy"
    if len(lines) > MAX_LOG_LINES:
        lines[MAX_LOG_LINES:] = [f"... and {len(lines) - MAX_LOG_LINES} more lines"]
    defines = [f"{name}={value}" for name, value in re.findall(r"(?m)^#define (\w+) (.*)", program.main)]
    shown = program.with_real_paths("\n".join(lines))
    flags = f"\nIts flags: {' '.join(program.flags)}" if program.flags else ""
    return f"\n{shown}\nIts defines: {'; '.join(defines) or 'none'}{flags}"
