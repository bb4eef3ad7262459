"""A source, its headers and its defines as a closed set of texts: all that a compiler is shown."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Iterable, Iterator
from copy import copy
from functools import cache
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from ingestor.backends.built_in import built_in_files
from ingestor.backends.clangisms import has_designators, refusing_vector_attributes, without_clangisms
from ingestor.backends.dialect import OWN, SUPPLIED_HEADERS, headers_for, with_own_names
from ingestor.backends.errors import CompileError
from ingestor.backends.flags import flags_for
from ingestor.recipe import SAFE_TEXT_RULE, Define, Source, is_safe_text
from umd.files.disk import as_text
from umd.float32 import round_to_float32

SUPPORT = Path(__file__).resolve().parent / "support"
MAIN = "ukd_main.cpp"
MAX_FILE_BYTES = 16 << 20
MAX_FILES = 256

_INCLUDE = re.compile(r'^([ \t]*#[ \t]*include[ \t]*)"([^"\n]+)"', re.MULTILINE)
# Every back end has what these declare, and not every one has the files.
_HIP_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*[<"]hip/hip_(runtime|fp16|bfloat16)\.h[>"]', re.MULTILINE)
_SUPPLIED_INCLUDE = re.compile(rf'^[ \t]*#[ \t]*include[ \t]*[<"](?:{SUPPLIED_HEADERS})[>"]', re.MULTILINE)
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_ALIAS = re.compile(r"(?:[^\s\"'(]*/)?(ukd[0-9]+_[A-Za-z0-9_.]*[A-Za-z0-9_])")


class Program(Struct, frozen=True):
    """What one compile is given. Files go by aliases, so that no compiler or cache key sees where they are kept."""

    entry: str
    main: str
    headers: dict[str, str]
    paths: dict[str, Path]
    flags: tuple[str, ...]

    def with_real_paths(self, log: str) -> str:
        return _ALIAS.sub(lambda found: str(self.paths.get(found[1], found[0])), log).replace(OWN, "")

    def rival_headers(self) -> Iterator[tuple[Path, Path]]:
        """Each of the user's files that is named like a built-in one which is included too, with that one."""
        built_in = {path.name: path for path in self.paths.values() if is_built_in(path)}
        for alias, path in self.paths.items():
            is_exact_copy = _INCLUDE.fullmatch(self.headers[alias].strip())
            if not is_exact_copy and path.name in built_in and not is_built_in(path):
                yield path, built_in[path.name]


def assemble(source: Source, backend: str, later_values: Iterable[str] = ()) -> Program:
    """Gathers a source's texts. The back end's prelude comes first, so that a define may take any name in it.

    `later_values` has the text of defines that the caller adds afterwards, since that may name a type such as `half`.
    """
    if not _IDENTIFIER.fullmatch(source.entry):
        raise CompileError(f"{source.path}: the entry point {source.entry!r} is not a C identifier")
    files = _Files._make(map(copy, _with_prelude(backend)))
    prelude = next(iter(files.paths))
    kernel, flags = files.add(source.path), flags_for(source, backend)
    values = [*(value for _, value in source.defines if isinstance(value, str)), *later_values]
    values += [flag.partition("=")[2] for flag in flags if flag.startswith("-D")]
    lines = [
        *(f'#include "{alias}"' for alias in (prelude, *files.adapt(backend, values))),
        *(define_line(source.path, name, value) for name, value in sorted(dict(source.defines).items())),
        f'#include "{kernel}"',
        f"UKD_ENTRY_POINT({source.entry})\n",
    ]
    if backend == "cuda" and any(has_designators(files.texts[alias]) for alias in files.users()):
        flags = ("--std=c++20", *flags)
    return Program(source.entry, "\n".join(lines), files.texts, files.paths, flags)


def read_bounded(path: Path, limit: int) -> bytes:
    try:
        if not path.is_file():
            raise CompileError(f"{path}: no such file")
        if path.stat().st_size > limit:
            raise CompileError(f"{path}: larger than the limit of {limit >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise CompileError(f"{path}: {error.strerror}") from None


class _Files(NamedTuple):
    aliases: dict[Path, str]
    paths: dict[str, Path]
    texts: dict[str, str]

    def add(self, path: Path) -> str:
        """Reads a file and all that it includes, and gives its alias."""
        path = path.resolve()
        if path in self.aliases:
            return self.aliases[path]
        if len(self.aliases) == MAX_FILES:
            raise CompileError(f"{path}: a kernel may include at most {MAX_FILES} files")
        alias = f"ukd{len(self.aliases)}_" + re.sub(r"[^A-Za-z0-9.]|\.$", "_", path.name[-100:])
        self.aliases[path], self.paths[alias] = alias, path

        def redirect(include: re.Match[str]) -> str:
            beside = path.parent / include[2]
            if found := beside if beside.is_file() else built_in_files().get(include[2]):
                return f'{include[1]}"{self.add(found)}"'
            # It may be switched off; if not, the compiler reports it at the right line.
            return include[0]

        text = self.texts[alias] = _INCLUDE.sub(redirect, _HIP_INCLUDE.sub("", _read_text(path)))
        # `#pragma once` tells files apart by name, so a built-in header and an exact copy of it must become one file.
        for other, other_text in self.texts.items():
            if other != alias and other_text == text and is_built_in(path) != is_built_in(self.paths[other]):
                self.texts[alias] = f'#include "{other}"\n'
                self.aliases[path] = other
                break
        return self.aliases[path]

    def users(self) -> list[str]:
        return [alias for alias, path in self.paths.items() if not is_built_in(path)]

    def adapt(self, backend: str, values: list[str]) -> list[str]:
        """Fits the user's files to the back end, and adds the parts of the dialect that they need. Gives those."""
        if not (users := self.users()):
            return []
        headers = headers_for((*(self.texts[alias] for alias in users), *values), backend)
        for alias in users:
            text = with_own_names(_SUPPLIED_INCLUDE.sub("", self.texts[alias]))
            self.texts[alias] = refusing_vector_attributes(without_clangisms(text)) if backend == "cuda" else text
        return [self.add(SUPPORT / header) for header in headers]


@cache
def _with_prelude(backend: str) -> _Files:
    """The files that every program starts with. They are read once, since each trial of a kernel assembles it."""
    files = _Files({}, {}, {})
    files.add(SUPPORT / f"{backend}.h")
    return files


def is_built_in(path: Path) -> bool:
    return path.parent == SUPPORT or built_in_files().get(path.name) == path


def _read_text(path: Path) -> str:
    text = as_text(read_bounded(path, MAX_FILE_BYTES), "replace")
    if "\0" in text:
        raise CompileError(f"{path}: not a text file")
    return re.sub(r"\r\n?", "\n", text) + "\n"


def define_line(path: Path, name: str, value: Define) -> str:
    if not _IDENTIFIER.fullmatch(name):
        raise CompileError(f"{path}: the define {name!r} is not a C identifier")
    if isinstance(value, str) and not is_safe_text(value):
        raise CompileError(f"{path}: the define {name} is {value[:80]!r}; {SAFE_TEXT_RULE}")
    return f"#define {name} {_literal(value)}"


def _literal(value: Define) -> str:
    match value:
        case str():
            return value
        case float():
            return _float_literal(value)
        case int():
            # The most negative value has no literal: its magnitude does not fit.
            return f"({value + 1} - 1)" if value == -(2**63) else str(int(value))
        case _:
            return ", ".join(map(_literal, value))


def _float_literal(value: float) -> str:
    """A `float` where one holds the value exactly, so that it does not widen the arithmetic around it."""
    if not math.isfinite(value):
        return f"__builtin_bit_cast(float, 0x{struct.pack('>f', value).hex()}u)"
    return f"({value.hex()}f)" if round_to_float32(value) == value else f"({value.hex()})"
