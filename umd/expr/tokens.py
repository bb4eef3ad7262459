"""Making an infix string safe for Python's parser: short, shallow, ASCII, and with no token that the language lacks.

Each reference, dotted name and string is masked by a name of the same length. So Python's columns are the string's own,
a field may be called `lambda`, and the parser has nothing to warn of.
"""

import re

from umd.expr.errors import Fault
from umd.files.diagnostics import quoted

PREFIX = "= "
MAX_LENGTH = 4096
MAX_BRACKETS = 32

# The start and the end of some characters of an infix string.
Columns = tuple[int, int]

STRING_LITERAL = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_TOKEN = re.compile(
    rf"""(?P<masked>{STRING_LITERAL}|(?:\$\w*+|[A-Za-z_]\w*+(?=\.))(?:\.\w++|\[-?(?:0|[1-9]\d{{0,8}})\])*+)
    |(?P<kept>(?:[ ()\[\],+\-*/%]|[<>=!]=|<(?!<)|>(?!>)|:(?!=)|(?!lambda\b)[A-Za-z_]\w*+(?!\.)
        |(?>0[xX][\da-fA-F]+|(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)(?![\w.]))++)
    |(?P<space>\s)
    |[\w.]+|&&|\|\||<<|>>|.""",
    re.ASCII | re.DOTALL | re.VERBOSE,
)
_ESCAPE = re.compile(r"""\\(?:(['"\\bfnrt]|x[\da-fA-F]{2}|u[\da-fA-F]{4})|.)""", re.ASCII | re.DOTALL)
_INSTEAD = {
    "&&": '"and"', "&": '"and"', "||": '"or"', "|": '"or"', "!": '"not"', "=": '"=="', "^": '"**" for a power',
    "<<": '"a * 2 ** n"', ">>": '"a // 2 ** n"', "?": '"a if condition else b"', "{": "a list in square brackets",
}  # fmt: skip


class InfixFault(Fault):
    """What is wrong with some characters of an infix string."""

    def __init__(self, message: str, start: int, end: int) -> None:
        super().__init__(message)
        self.columns = start, end


def is_infix(written: object) -> bool:
    return type(written) is str and written.startswith(PREFIX)


def masked(text: str) -> str:
    """The string as Python is to read it, with spaces for its prefix."""
    if len(text) > MAX_LENGTH:
        cause = f"the infix is longer than the limit of {MAX_LENGTH:,} characters; name its parts in `let`"
        raise InfixFault(cause, 0, len(PREFIX))
    source = _TOKEN.sub(_mask, " " + text[1:])
    if source.count("(") + source.count("[") > MAX_BRACKETS:
        depth = 0
        for bracket in re.finditer(r"[][()]", source):
            depth += 1 if bracket[0] in "([" else -1
            if depth > MAX_BRACKETS:
                raise InfixFault(f"brackets are nested deeper than the limit of {MAX_BRACKETS}", *bracket.span())
    return source


def unquoted(literal: str, start: int) -> str:
    """The text of a string literal that starts at this column."""
    if "\\" not in literal:
        return literal[1:-1]
    for escape in _ESCAPE.finditer(literal):
        if not escape[1]:
            cause = f"{escape[0]} is not an escape; write \\\\ for a backslash"
            raise InfixFault(cause, start + escape.start(), start + escape.end())
    return literal[1:-1].encode("latin-1", "backslashreplace").decode("unicode_escape")


def _mask(token: re.Match[str]) -> str:
    match token.lastgroup:
        case "kept":
            return token[0]
        case "masked":
            return "_" * len(token[0])
        case "space":
            return " "
    raise InfixFault(_why_not(token[0]), *token.span())


def _why_not(token: str) -> str:
    if token in "'\"":
        return "the string is never closed"
    if token[0] == ".":
        return 'a field follows a reference or a name directly, as in "$x.dims"'
    if token[0] in "0123456789":
        return f"{quoted(token)} is not a number"
    return f"{quoted(token)} has no meaning here" + (f"; write {_INSTEAD[token]}" if token in _INSTEAD else "")
