"""JSON as people write it: comments, trailing commas, a byte-order mark, CRLF."""

import gc
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import rapidjson

from umd.files.disk import as_text
from umd.files.errors import UkdError

MAX_BYTES = 64 << 20
MAX_DEPTH = 200
# Parsed, a value takes tens of times its bytes. Real descriptors reach MAX_BYTES long before either of these.
MAX_VALUES = 8_000_000
MAX_CONTAINERS = 2_000_000

# Keys that descriptors may have anywhere, and that mean nothing.
EXTENSION_KEY = re.compile(r"^(x-|_|\$schema$|provenance$)")

JsonPath = tuple[str | int, ...]

_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|//[^\n]*|/\*.*?\*/|[][{}:,]|[^][{}:,"/\s]+', re.DOTALL)


class JsonError(UkdError):
    def __init__(self, message: str, line: int = 1) -> None:
        super().__init__(message)
        self.line = line


class Span(NamedTuple):
    """Where a key, or the first token of a value, stands in the text."""

    path: JsonPath
    is_key: bool
    start: int
    end: int


class _RepeatedKeyError(Exception):
    pass


class _Decoder(rapidjson.Decoder):
    start_object = list

    def end_object(self, pairs: Any) -> dict[str, Any]:
        members = dict(pairs)
        if len(members) != len(pairs):
            raise _RepeatedKeyError
        return members


_decode = _Decoder(parse_mode=rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS)


def parse(data: bytes) -> Any:
    if len(data) > MAX_BYTES:
        raise JsonError(f"the file is larger than the limit of {MAX_BYTES >> 20} MiB")
    # Counting the punctuation builds nothing, so a file that is too dense is refused at once.
    if len(data) > MAX_VALUES and data.count(b",") > MAX_VALUES:
        raise JsonError(f"the file has more than the limit of {MAX_VALUES:,} values")
    if len(data) > MAX_CONTAINERS and data.count(b"[") + data.count(b"{") > MAX_CONTAINERS:
        raise JsonError(f"the file has more than the limit of {MAX_CONTAINERS:,} lists and objects")
    too_deep = f"values are nested deeper than the limit of {MAX_DEPTH}"
    try:
        if (value := _generated(data)) is None:
            text = as_text(data)
            if "\0" in text:  # rapidjson would stop there, and drop the rest unseen
                raise JsonError("not JSON: it holds a NUL character", text.count("\n", 0, text.index("\0")) + 1)
            value = _decode(text)
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise JsonError("the text is not valid Unicode; save the file as UTF-8", line) from None
    except RecursionError:
        raise JsonError(too_deep) from None
    except _RepeatedKeyError:
        raise _repeated_key(text) from None
    except ValueError as error:
        raise _syntax_error(text, error) from None
    if _is_too_deep(value):
        raise JsonError(too_deep)
    return value


def spans(text: str) -> Iterator[Span]:
    """Every key and value of valid text, in order. This is slow, and so kept for when there is a fault to show."""
    path: list[str | int] = []
    expects_key = False
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token[0] in "/:":
            continue
        if token in ("]", "}"):
            path.pop()
        elif token == ",":
            expects_key = isinstance(path[-1], str)
            if isinstance(path[-1], int):
                path[-1] += 1
        elif expects_key:
            path[-1], expects_key = json.loads(token), False
            yield Span(tuple(path), True, *match.span())
        else:
            yield Span(tuple(path), False, *match.span())
            if token in ("[", "{"):
                expects_key = token == "{"
                path.append("" if expects_key else 0)


def _generated(data: bytes) -> Any:
    """The value of plain JSON with no repeated key, as generators write it, or else None. This takes half the time."""
    try:
        value = msgspec.json.decode(data)
        # A repeated key is dropped along with its colon. An escape could put another colon in its place.
        is_whole = b"\\u003" not in data and msgspec.json.encode(value).count(b":") == data.count(b":")
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return None
    return value if is_whole else None


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        level = gc.get_referents(*level)  # the members of every list and dict, at the speed of C
        if not level:
            return False
    return True


def _repeated_key(text: str) -> JsonError:
    seen: set[JsonPath] = set()
    for key in (span for span in spans(text) if span.is_key):
        if key.path in seen:
            break
        seen.add(key.path)
    return JsonError(f"the key {text[key.start : key.end]} is repeated", text.count("\n", 0, key.start) + 1)


def _syntax_error(text: str, error: ValueError) -> JsonError:
    found = re.match(r"Parse error at offset (\d+): (.*?)\.?$", str(error))
    if not found:
        return JsonError(f"not JSON: {error}")
    cause = found[2][0].lower() + found[2][1:]
    return JsonError(f"not JSON: {cause}", text.encode().count(b"\n", 0, int(found[1])) + 1)
