"""Faults in descriptor files, and where they stand."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, Literal
from unicodedata import combining, east_asian_width

from msgspec import Struct

from umd.files import jsonc
from umd.files.disk import as_text
from umd.files.errors import UkdError
from umd.files.jsonc import JsonPath

Severity = Literal["error", "warning", "note"]
# The line, the start and the end of a token.
_Span = tuple[int, int, int]
_Index = dict[tuple[JsonPath, bool], _Span]

# For one file. Suggestions are slow to find, and nobody reads further.
MAX_FAULTS = 200

_EXCERPT_WIDTH = 100
# A file is indexed in two goes, since most faults of a huge one stand before its long lists.
_INDEXED_STEPS = (20_000, 5_000_000)
_MOST_SHOWN = 20
# Fewer faults of one kind than this are easier to mend when each is shown.
_FEWEST_FOLDED = 4
# What differs between messages of one kind: quoted names, references, ids, numbers, and the hint at the end.
_PARTICULARS = r'"(?:[^"\\]|\\.)*"|\$[\w.\[\]-]+|\b[0-9a-f]{8}-[0-9a-f-]{27}|\d+|; .*'
# Control characters but the tab, line separators, the controls of text direction, and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class Diagnostic(Struct, frozen=True):
    severity: Severity
    file: str
    line: int
    path: str
    message: str
    excerpt: str = ""
    # Whether mending another file would end it.
    follows: bool = False

    def __str__(self) -> str:
        where = f" (at {self.path})" if self.path else ""
        headline = one_line(f"{self.file}:{self.line}: {self.severity}: {self.message}{where}")
        return f"{headline}\n{self.excerpt}" if self.excerpt else headline


class Fold(list[Diagnostic]):
    """Faults of one kind. It prints as the first, with the count and the places of the others."""

    def __str__(self) -> str:
        return f"{self[0]}\n{self.others}" if self.others else str(self[0])

    @property
    def others(self) -> str:
        if len(self) == 1:
            return ""
        files = len({fault.file for fault in self[1:]})
        places = dict.fromkeys(f"{Path(fault.file).name}:{fault.line}" for fault in self[1:])
        listed = ", ".join(list(places)[:3]) + (", ..." if len(places) > 3 else "")
        return one_line(f"     and {len(self) - 1:,} more of this kind in {counted(files, 'file')}: {listed}")


class DescriptorError(UkdError):
    """A descriptor cannot be used. `diagnostics` holds every fault found."""

    def __init__(self, diagnostics: Iterable[Diagnostic]) -> None:
        self.diagnostics = in_order(diagnostics)
        super().__init__(self.diagnostics)

    def __str__(self) -> str:
        folds = folded(self.diagnostics)
        shown, more = "\n".join(map(str, folds[:_MOST_SHOWN])), sum(map(len, folds[_MOST_SHOWN:]))
        return f"{shown}\nand {more} more" if more else shown


class Document:
    """The bytes of one descriptor file."""

    def __init__(self, file: str, data: bytes) -> None:
        self.file = file
        self.data = data
        # Without "schema", a file is in the form of hipDNN's loader.
        self.has_schema = True
        # What one reader of the file has worked out, for the others.
        self.shared: dict[object, Any] = {}
        self._indexes: dict[int, _Index] = {}

    @property
    def folder(self) -> Path:
        return Path(self.file).parent

    @cached_property
    def text(self) -> str:
        return as_text(self.data, "replace")

    def span(self, path: JsonPath, is_key: bool) -> _Span | None:
        """Where a key or a value stands. Of a huge file, only the first part is indexed."""
        for most_steps in _INDEXED_STEPS:
            if most_steps not in self._indexes:
                self._indexes[most_steps] = self._index(most_steps)
            if found := self._indexes[most_steps].get((path, is_key)):
                return found
        return None

    def _index(self, most_steps: int) -> _Index:
        found, line, counted, steps = {}, 1, 0, 0
        for path, is_key, start, end in jsonc.spans(self.text):
            if (steps := steps + len(path) + 2) > most_steps:
                break
            line += self.text.count("\n", counted, start)
            found[path, is_key], counted = (line, start, end), start
        return found


class Place(Struct, frozen=True, gc=False):
    """A value in a document, or the key that it stands under. `place / "key" / 0` goes down."""

    document: Document
    path: JsonPath = ()
    is_key: bool = False

    def __truediv__(self, step: str | int) -> "Place":
        return Place(self.document, (*self.path, step))

    def __str__(self) -> str:
        return f"{one_line(Path(self.document.file).name)}:{self._span()[0]}"

    def key(self, name: str) -> "Place":
        return Place(self.document, (*self.path, name), is_key=True)

    def error(self, message: str) -> Diagnostic:
        return self.report("error", message)

    def report(self, severity: Severity, message: str) -> Diagnostic:
        line, start, end = self._span()
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in self.path)
        excerpt = _excerpt(self.document.text, line, start, end) if self.path else ""
        return Diagnostic(severity, self.document.file, line, path.removeprefix("."), message, excerpt)

    def _span(self) -> _Span:
        """A value that the file leaves out is shown by the nearest one that holds it."""
        for length in range(len(self.path), -1, -1):
            if span := self.document.span(self.path[:length], self.is_key):
                return span
        return 1, 0, 0


def in_order(diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    """By file and line, but causes before what follows from them, since most commands show only the first."""
    return sorted(dict.fromkeys(diagnostics), key=lambda each: (each.follows, each.file, each.line))


def folded(diagnostics: Iterable[Diagnostic]) -> list[Fold]:
    """The faults in their order, with many of one kind gathered where the first of them stands."""
    kinds = [(fault, (fault.severity, re.sub(_PARTICULARS, "", fault.message))) for fault in diagnostics]
    counts = Counter(kind for _, kind in kinds)
    folds: dict[object, Fold] = {}
    for position, (fault, kind) in enumerate(kinds):
        folds.setdefault(kind if counts[kind] >= _FEWEST_FOLDED else position, Fold()).append(fault)
    return list(folds.values())


def errors_in(diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    return [diagnostic for diagnostic in diagnostics if diagnostic.severity == "error"]


def has_errors(diagnostics: Iterable[Diagnostic]) -> bool:
    return any(diagnostic.severity == "error" for diagnostic in diagnostics)


def quoted(value: object) -> str:
    """A value as JSON, short enough for a message."""
    return shortened(json.dumps(value, ensure_ascii=False, default=str))


def one_line(text: str) -> str:
    """The text, with escapes for all that could start another line, reorder this one or drive a terminal."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def shortened(text: str, longest: int = 60) -> str:
    return text if len(text) <= longest else f"{text[: longest - 3]}..."


def _width(text: str) -> int:
    """The cells that printable text takes in a terminal."""
    return sum(0 if combining(each) else 2 if east_asian_width(each) in "WF" else 1 for each in text)


def _excerpt(text: str, line: int, start: int, end: int) -> str:
    lead = _EXCERPT_WIDTH - min(end - start, _EXCERPT_WIDTH // 3)
    before = text[max(0, start - lead) : start].rpartition("\n")[2]
    shown = (before + text[start : start + _EXCERPT_WIDTH].partition("\n")[0])[:_EXCERPT_WIDTH]
    shown = "".join(character if character.isprintable() else " " for character in shown).rstrip()
    marker = " " * _width(shown[: len(before)].ljust(len(before))) + "^" * _width(shown[len(before) :][: end - start])
    return f"{line:>4} | {shown}\n{'':>{len(f'{line:>4}')}} | {marker}"
