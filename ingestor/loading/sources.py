"""Finding a kernel's code without leaving its root, and checking its defines and flags."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache, lru_cache
from os.path import dirname
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from ingestor.backends.built_in import built_in_files
from ingestor.backends.flags import flag_fault
from ingestor.loading.files import Entry
from ingestor.loading.formats import Defines, EmbeddedSource, Flags, FlagsByBackend, HipSource, Hsaco, KernelSource, Ukd
from ingestor.recipe import SAFE_TEXT_RULE, Flag, is_safe_text
from umd.expr import STRING, Checker, Expr
from umd.expr.tokens import is_infix
from umd.expr.tree import walk
from umd.files.diagnostics import Diagnostic, Place, quoted


class Code(Struct, frozen=True):
    """A kernel's code for one launch. `path` is None for the kinds that only hipDNN can launch."""

    kind: str
    path: Path | None
    entry: str
    # Plain values, and expressions still to be worked out.
    defines: Mapping[str, Any]
    flags: tuple[Flag, ...] = ()


class SourceFinder:
    """Finds the code of one pack's kernels. Thousands of them may name one file, which is looked for once."""

    def __init__(self, checker: Checker) -> None:
        self._checker = checker
        self._find = cache(_find)
        self._folder_of: Callable[[str], str] = cache(dirname)
        self._checked: dict[tuple[bool, str], Expr] = {}

    def code(
        self, source: KernelSource, entry: Entry[Ukd], launch: str | None, faults: list[Diagnostic]
    ) -> Code | None:
        kind = str(source.__struct_config__.tag)
        if isinstance(source, HipSource):
            key, name, symbol, build = "source", source.source, source.entry, source.build
        elif isinstance(source, EmbeddedSource):
            key, name, symbol, build = "source_file", source.source_file, source.entry_point, source.build
        elif isinstance(source, Hsaco):
            key, name, symbol, build = "file", source.file, source.symbol, None
        else:
            return Code(kind, None, "", {})
        path = self._find(
            name, kind == "embedded_source", self._folder_of(entry.place.document.file), entry.root.folder
        )
        defines, written_flags = (build.defines, build.flags) if build else ({}, [])
        unchecked = [value for value in defines.values() if type(value) is not int and not _is_plain(value)]
        if path and not unchecked and not written_flags:
            return Code(kind, path, symbol, defines)
        place = entry.place / "kernel_source" if launch is None else entry.place / "sources" / launch
        defines = self.defines(defines, place / "build" / "defines", faults)
        flags = _flags(written_flags, place / "build" / "flags", faults)
        if path:
            return Code(kind, path, symbol, defines, flags)
        cause = f"{quoted(name)} is missing, or outside {entry.root.folder}; its kernel never applies"
        faults.append((place / key).report("warning", cause))
        return None

    def defines(self, written: Defines, place: Place, faults: list[Diagnostic]) -> dict[str, Any]:
        return {name: self._define(value, place / name, faults) for name, value in written.items()}

    def _define(self, written: Any, place: Place, faults: list[Diagnostic]) -> Any:
        if _is_plain(written):
            return written
        key = place.document.has_schema, repr(written)
        if key in self._checked:
            return self._checked[key]
        checker = self._checker.fork()
        expr = checker.check(written, place)
        is_text = isinstance(expr.value, str) and expr.op == "constant"
        if is_text and is_safe_text(expr.value):
            return expr.value
        if is_text:
            checker.refuse(place, f"in a define, {SAFE_TEXT_RULE}")
        elif expr.type == STRING and any(map(_is_graph_text, walk([expr]))):
            checker.refuse(place, "a define cannot take free text from the graph, which would then be code")
        faults += checker.faults
        if not checker.faults:
            self._checked[key] = expr
        return expr


def _flags(written: Flags | FlagsByBackend, place: Place, faults: list[Diagnostic]) -> tuple[Flag, ...]:
    """The flags as a `Source` takes them: those for all back ends, and then those for each one."""
    groups = {"all": written} if isinstance(written, list) else asdict(written)
    flags: list[Flag] = []
    for backend, group in groups.items():
        for index, flag in enumerate(group):
            if fault := flag_fault(flag):
                faults.append((place / index if group is written else place / backend / index).error(fault))
            flags.append(flag if backend == "all" else (backend, flag))
    return tuple(flags)


def _is_plain(value: Any) -> bool:
    return _is_plain_text(value) if type(value) is str else type(value) in (int, bool)


@lru_cache(256)
def _is_plain_text(text: str) -> bool:
    return bool(is_safe_text(text)) and not is_infix(text)


def _is_graph_text(expr: Expr) -> bool:
    return expr.op == "entry" and expr.type == STRING and not expr.flavor


def _find(name: str, is_embedded: bool, beside: str, root: Path) -> Path | None:
    """A source's file. An embedded one is in a `kernels` folder beside the descriptor or above it, or is built in."""
    places: Iterable[Path] = [Path(beside, name)]
    if is_embedded:
        name, folder = name.removeprefix("kernels/"), Path(beside).resolve()
        places = (above / "kernels" / name for above in (folder, *folder.parents))
    for path in places:
        try:
            if path.is_file() and (found := path.resolve()).is_relative_to(root.resolve()):
                return found
        except (OSError, ValueError, RuntimeError):  # a name that is too long, holds a NUL or loops
            continue
    return built_in_files().get(name) if is_embedded else None
