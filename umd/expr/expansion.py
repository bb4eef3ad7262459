"""Putting JsonLogic in the place of infix, and finding the characters in a file that each value of it came from."""

import re
from itertools import islice
from pathlib import Path

from umd.expr.errors import Fault
from umd.expr.fault_log import NOWHERE
from umd.expr.parsing import locate, parse
from umd.expr.tokens import Columns, InfixFault, is_infix
from umd.files.diagnostics import Diagnostic, Place, one_line
from umd.files.documents import Expression, is_extension
from umd.files.jsonc import JsonPath

# One character of a JSON string, as its file spells it.
_CHARACTER = re.compile(r"(?i:\\ud[89ab]..\\ud[c-f]..)|\\u....|\\.|.", re.DOTALL)


class InfixPlace(Place, frozen=True, gc=False):
    """A part of the infix string at `path`: the value at `inner` in its JsonLogic, or else these `columns`."""

    text: str = ""
    inner: JsonPath = ()
    columns: Columns | None = None

    def __truediv__(self, step: str | int) -> "InfixPlace":
        return InfixPlace(self.document, self.path, False, self.text, (*self.inner, step))

    def __str__(self) -> str:
        line, start, _ = self._span()
        column = start - self.document.text.rfind("\n", 0, start)
        return f"{one_line(Path(self.document.file).name)}:{line}:{column}"

    def key(self, name: str) -> Place:
        return self

    def _span(self) -> tuple[int, int, int]:
        line, start, end = super()._span()
        if self.document.text[start : start + 1] != '"':  # it is not in a file, or is too far into a huge one
            return line, start, end
        first, last = self.columns or locate(self.text, self.inner)
        characters = islice(_CHARACTER.finditer(self.document.text, start + 1, end), last + 1)
        offsets = [*(character.start() for character in characters), end, end]
        return line, offsets[first], offsets[last]


def opened(written: Expression, place: Place) -> tuple[Expression, Place]:
    """An infix string's JsonLogic and the place of that. Any other value comes back as it is. Raises Fault."""
    if not is_infix(written):
        return written, place
    try:
        return parse(written), InfixPlace(place.document, place.path, text=written)
    except InfixFault as fault:
        raise Fault(str(fault), InfixPlace(place.document, place.path, columns=fault.columns)) from None


def expand(written: Expression, place: Place = NOWHERE, faults: list[Diagnostic] | None = None) -> Expression:
    """The expression in plain JsonLogic. Infix that cannot be parsed stays as it is, and is added to `faults`."""
    if type(written) is list:
        return [expand(item, place / index, faults) for index, item in enumerate(written)]
    if type(written) is dict:
        return {
            key: value if is_extension(key) else _arguments(value, place / key, faults)
            for key, value in written.items()
        }
    try:
        return opened(written, place)[0]
    except Fault as fault:
        if faults is not None:
            faults.append((fault.place or place).error(str(fault)))
        return written


def _arguments(written: Expression, place: Place, faults: list[Diagnostic] | None) -> Expression:
    """A lone argument that turns out to be a list needs a list around it."""
    plain = expand(written, place, faults)
    return [plain] if type(plain) is list and type(written) is str else plain
