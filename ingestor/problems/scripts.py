"""The statements of a shell script, with its variables filled in. No shell is run."""

import re
import shlex
import unicodedata
from collections.abc import Iterator

# What a shell would replace: a variable, an argument, or a command's output.
EXPANSION = re.compile(r"\$(?:\w+|[@*]|\{[^{}]*\}|\(\(?[^()]*\)*)|`[^`]*`")

_QUOTED = r""""[^"]*"|'[^']*'|`[^`]*`|\$\(\(?[^()]*\)+"""
# A comment, or else a statement. A # after a dash is a flag.
_STATEMENT = re.compile(rf"\s*#.*|((?:{_QUOTED}|(?!\s#)[^;])++)")
_ASSIGNMENT = re.compile(rf"""([A-Za-z_]\w*+)=((?:{_QUOTED}|[^\s"'`\\()&|])*+)(?:\s+|$)""")
_ASSIGNMENTS = re.compile(rf"(?:(?:export|local|readonly|declare)\s+)?(?:{_ASSIGNMENT.pattern})++")
# The other ways to set a variable, such as a loop. After one of them, its value is unknown.
_CHANGE = re.compile(r"\b(?:for|read|unset)\s([\w\s-]+)|(?<![\w-])(\w++)(?:[-+*/]?=|\+\+|--)")
_SUBSTITUTION = re.compile(r"\$\([^()]*\)|`[^`]*`")
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")
_FIRST_FLAG = re.compile(r"\s*(--?[A-Za-z]\w*)")
# These bound what a script can expand to. Past them, a variable is unknown.
_LONGEST_VALUE, _MOST_VARIABLES = 4096, 256


def statements(text: str, program: str) -> Iterator[tuple[int, str]]:
    """Each statement and its line, but for assignments. What is unknown is left as an `EXPANSION`.

    An unknown value that mentions `program`, such as `$(which program)`, is taken for that program.
    """
    values: dict[str, str] = {}
    for number, line in _joined_lines(text):
        for statement in filter(None, map(str.strip, _STATEMENT.findall(line))):
            if _ASSIGNMENTS.fullmatch(statement):
                for name, value in _ASSIGNMENT.findall(statement):
                    # A command whose output is assigned runs too.
                    yield from ((number, _expanded(inner, values)) for inner in _SUBSTITUTION.findall(value))
                    values[name] = _assigned(name, _expanded(value, values), program)
                continue
            yield number, _expanded(statement, values)
            for names in _CHANGE.findall(statement) if values else ():
                for name in " ".join(names).split():
                    values.pop(name, None)


def list_lines(text: str) -> Iterator[tuple[int, str]]:
    """Each line of a plain list and its number, but for blank lines and what follows a #."""
    lines = (line.partition("#")[0].strip() for line in re.split(r"\r\n?|\n", unicodedata.normalize("NFKC", text)))
    return ((number, line) for number, line in enumerate(lines, 1) if line)


def _joined_lines(text: str) -> Iterator[tuple[int, str]]:
    first, parts, goes_on = 1, list[str](), False
    for number, line in enumerate(map(str.rstrip, re.split(r"\r\n?|\n", text)), 1):
        if not (goes_on or (parts and _is_wrapped(parts[-1], line))):
            yield first, " ".join(parts)
            first, parts = number, []
        parts.append(line.removesuffix("\\"))
        goes_on = line.endswith("\\")
    yield first, " ".join(parts)


def _is_wrapped(before: str, line: str) -> bool:
    """Whether the line goes on with a new flag, as a command does that an editor or a mail program has wrapped."""
    flag = _FIRST_FLAG.match(line)
    return flag is not None and flag[1] not in before.split()


def _expanded(text: str, values: dict[str, str]) -> str:
    return _VARIABLE.sub(lambda found: values.get(found[1] or found[2], found[0]), text, count=_MOST_VARIABLES)


def _assigned(name: str, text: str, program: str) -> str:
    """The value of an assignment. Its unknown parts take the variable's name, so that a message can give it."""
    unknown = "${" + name + "}"
    if len(text) > _LONGEST_VALUE:
        return unknown
    try:
        return " ".join(shlex.split(EXPANSION.sub(lambda found: program if program in found[0] else unknown, text)))
    except ValueError:
        return unknown
