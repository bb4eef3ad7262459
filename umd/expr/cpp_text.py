"""C++ as text: literals, names and comments in which an author's text stays text, and code that fits its lines."""

import math
import re
import textwrap
from collections.abc import Iterable
from itertools import count

from umd.expr.core import MIN_INT

WIDTH = 120
INDENT = "    "

_ESCAPES = {byte: f"\\{byte:03o}" for byte in range(256) if not 32 <= byte < 127}
_ESCAPES |= {ord(letter): f"\\{letter}" for letter in '"\\?'} | {ord("\n"): "\\n"}


class Group:
    """Parts between a head and a tail. They stay on one line if they fit, and otherwise each starts a line."""

    def __init__(self, head: str, parts: Iterable["Code"], tail: str = "", separator: str = ",") -> None:
        self.head, self.parts, self.tail, self.separator = head, list(parts), tail, separator
        self._flat = head + f"{separator} ".join(map(str, self.parts)) + tail

    def __str__(self) -> str:
        return self._flat


Code = str | Group


def call(function: str, *arguments: Code) -> Group:
    return Group(f"{function}(", arguments, ")")


def braced(*items: Code) -> Group:
    return Group("{", items, "}")


def laid_out(code: Code, depth: int = 0) -> str:
    """The code from an indent of `depth` on. The first line comes without that indent."""
    if isinstance(code, str) or len(INDENT) * depth + len(str(code)) + 4 <= WIDTH:
        return str(code)
    if len(code.parts) == 1 and isinstance(only := code.parts[0], Group):
        return laid_out(Group(code.head + only.head, only.parts, only.tail + code.tail, only.separator), depth)
    start, lines = "\n" + INDENT * (depth + 1), [""]
    # Short plain items, such as a table's numbers, fill their lines.
    fills = all(isinstance(part, str) and len(part) < 30 for part in code.parts)
    for index, part in enumerate(code.parts):
        text = laid_out(part, depth + bool(code.head or index))
        if not lines[-1] or (fills and len(start) + len(lines[-1]) + len(text) + 4 <= WIDTH):
            lines[-1] += f"{code.separator} {text}" if lines[-1] else text
        else:
            lines.append(text)
    return (code.head and code.head.rstrip() + start) + (code.separator + start).join(lines) + code.tail


def encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def c_string(text: str) -> str:
    return '"' + encoded(text).decode("latin-1").translate(_ESCAPES) + '"'


def string_view(text: str) -> str:
    return c_string(text) + "sv"


def number(value: float) -> str:
    if isinstance(value, int):
        return "INT64_MIN" if value == MIN_INT else str(value).lower()
    if math.isfinite(value):
        return repr(float(value))
    return "NAN" if math.isnan(value) else "HUGE_VAL" if value > 0 else "-HUGE_VAL"


def comment(text: str, depth: int = 0) -> str:
    """Lines of comment, the first without its indent. No text can end one early or join the next line to it."""
    plain = re.sub(r"[^ -~]", lambda found: ascii(found[0])[1:-1], text)
    lines = textwrap.wrap(plain, WIDTH - len(INDENT) * depth - 5, break_on_hyphens=False)
    return f"\n{INDENT * depth}".join(f"// {line}" + " ." * line.endswith(("\\", "??/")) for line in lines)


class Names(set[str]):
    """The identifiers that are taken."""

    def fresh(self, prefix: str, text: str = "") -> str:
        """An identifier that recalls the text. The prefix keeps it from being a keyword or a macro."""
        stem = "_".join([prefix, *re.findall(r"[A-Za-z0-9]+", text[:60])])
        later = (f"{stem}_{each}" for each in count(2 if f"{stem}_99" not in self else len(self)))
        name = stem if stem not in self else next(name for name in later if name not in self)
        self.add(name)
        return name
