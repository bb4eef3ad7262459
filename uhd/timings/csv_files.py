"""CSV files, plain or gzipped, as programs write them and as spreadsheets save them."""

import csv
import gzip
import io
import re
import sys
import unicodedata
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path

from uhd.errors import TrainingError
from umd.files.diagnostics import quoted
from umd.files.disk import as_text, read_past, write_atomically

MOST_BYTES = 256 << 20
MOST_CELLS = 50_000_000

Cell = bool | int | float | str | None

_WORDS: dict[str, Cell] = {"true": True, "false": False}
_WORDS |= dict.fromkeys(("", "nan", "na", "n/a", "#n/a", "null", "-"))
_TITLE_LINES = 50
_NUMBER = r"[+-]?(?:(?:[1-9]\d{{0,2}}(?:[{0}]\d{{3}})+|\d+)(?:[{1}]\d*)?|[{1}]\d+)(?:[eE][+-]?\d+)?"
_SPACES = " '\u00a0\u202f\u2019"
_NUMBERS = {mark: re.compile(_NUMBER.format(other + _SPACES, mark), re.ASCII) for mark, other in (".,", ",.")}
_PLAIN_DIGITS = {".": str.maketrans("", "", "," + _SPACES), ",": str.maketrans(",", ".", "." + _SPACES)}
# A spreadsheet would run such text as a formula, or trim it, unless an apostrophe comes first.
_NEEDS_APOSTROPHE = re.compile(r"[\s=+\-@']")


class CsvFile:
    """A CSV file's cells, by column.

    The header is the first line that has the column `key`, whose numbers also tell the decimal mark.
    A name is taken for the key if `meaning` gives the same for both.
    """

    def __init__(self, path: Path, key: str, meaning: Callable[[str], str] = str.casefold) -> None:
        self.path = path
        self.lines: list[int] = []
        self._rows: list[list[str]] = []
        stream = io.StringIO(_text(path), newline="")
        try:
            skipped, delimiter, self.names = self._header(stream, key, meaning)
            self._read_rows(stream, skipped, delimiter)
        except csv.Error as error:
            line = self.lines[-1] + 1 if self.lines else 2
            raise TrainingError(f"{path}:{line}: not valid CSV; is a quote left open? ({error})") from None
        self._positions = {name: index for index, name in enumerate(self.names)}
        self._positions |= {name.casefold(): index for index, name in enumerate(self.names) if "." not in name}
        key = next(name for name in self.names if meaning(name) == meaning(key))
        self._mark = self._decimal_mark(self._cells(key), delimiter)

    def keep(self, rows: Sequence[int]) -> None:
        self.lines, self._rows = [self.lines[row] for row in rows], [self._rows[row] for row in rows]

    def texts(self, name: str) -> list[str]:
        """A column's cells as text. They are empty if the file lacks it."""
        return [cell.removeprefix("'") for cell in self._cells(name)]

    def values(self, name: str) -> list[Cell]:
        cells = self._cells(name)
        # Most cells repeat, so each distinct one is parsed once.
        parsed = {cell: _value(cell, self._mark) for cell in set(cells)}
        return [parsed[cell] for cell in cells]

    def error(self, row: int, cause: str) -> TrainingError:
        return TrainingError(f"{self.path}:{self.lines[row]}: {cause}")

    def _cells(self, name: str) -> list[str]:
        position = self._positions.get(name, self._positions.get(name.casefold()))
        return [""] * len(self._rows) if position is None else [row[position] for row in self._rows]

    def _header(self, stream: Iterator[str], key: str, meaning: Callable[[str], str]) -> tuple[int, str, list[str]]:
        for number, line in enumerate(islice(stream, _TITLE_LINES), 1):
            delimiter = max(",;\t|", key=line.count)
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip().removeprefix("'") for cell in cells]
            if meaning(key) in map(meaning, names):
                if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
                    raise TrainingError(f"{self.path}:{number}: the column {quoted(repeated[0])} is repeated")
                return number, delimiter, names
        raise TrainingError(f'{self.path}: no header with a column "{key}"')

    def _read_rows(self, stream: Iterator[str], skipped: int, delimiter: str) -> None:
        reader, width = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=True), len(self.names)
        for cells in reader:
            row = [*map(sys.intern, map(str.strip, cells))]
            if any(row) and row != self.names:
                self.lines.append(skipped + reader.line_num)
                self._rows.append(row + [""] * (width - len(row)))
                if any(row[width:]):
                    raise self.error(-1, f"the row has {len(row)} cells, and the header has {width}")
                if len(self._rows) * width > MOST_CELLS:
                    raise self.error(-1, f"the table has more than the limit of {MOST_CELLS:,} cells")

    def _decimal_mark(self, cells: list[str], delimiter: str) -> str:
        proof: dict[str, int] = {}
        for row, cell in enumerate(cells):
            marks = [mark for mark, number in _NUMBERS.items() if number.fullmatch(cell)]
            if len(marks) == 1 and proof.setdefault(marks[0], row) == row and len(proof) == 2:
                earlier = quoted(cells[min(proof.values())])
                raise self.error(row, f"{quoted(cell)} and the earlier {earlier} differ in their decimal mark")
        doubtful = [row for row, cell in enumerate(cells) if "," in cell and _NUMBERS[","].fullmatch(cell)]
        if doubtful and not proof and delimiter != ";":
            cause = f"the comma in {quoted(cells[doubtful[0]])} may mark decimals or thousands; save it without"
            raise self.error(doubtful[0], cause)
        return next(iter(proof), "," if doubtful else ".")


def write_csv(path: Path, rows: Iterable[Mapping[str, object]]) -> None:
    """Writes rows, which may differ in their columns. An array takes a column for each element; `.gz` compresses."""
    cells = [dict(chain.from_iterable(map(_written, row, row.values()))) for row in rows]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(chain.from_iterable(cells))))
    writer.writeheader()
    writer.writerows(cells)
    data = text.getvalue().encode(errors="backslashreplace")
    write_atomically(path, gzip.compress(data, 6, mtime=0) if path.suffix == ".gz" else data)


def _written(name: str, value: object) -> list[tuple[str, object]]:
    name = "'" + name if _NEEDS_APOSTROPHE.match(name) else name
    if isinstance(value, tuple | list):
        return [(f"{name}[{index}]", item) for index, item in enumerate(value)]
    if isinstance(value, str) and (_NEEDS_APOSTROPHE.match(value) or ("." in name and _value(value) != value)):
        return [(name, "'" + value)]
    return [(name, value)]


def _value(cell: str, mark: str = ".") -> Cell:
    if cell.casefold() in _WORDS:
        return _WORDS[cell.casefold()]
    if cell.lstrip("+-") == "inf":
        return float(cell[-4:])
    if not _NUMBERS[mark].fullmatch(digits := unicodedata.normalize("NFKC", cell)):
        return cell.removeprefix("'")
    plain = digits.translate(_PLAIN_DIGITS[mark])
    number = float(plain)
    if not number.is_integer() or abs(number) >= 2**63:
        return number
    return int(plain) if len(plain) < 20 and plain.lstrip("+-").isdigit() else int(number)


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            data = read_past(stream, MOST_BYTES)
        if len(data) > MOST_BYTES:
            raise TrainingError(f"{path}: the table is larger than the limit of {MOST_BYTES >> 20} MiB")
        return as_text(data)
    except (OSError, EOFError, zlib.error) as error:
        raise TrainingError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from None
    except UnicodeDecodeError:
        raise TrainingError(f"{path}: not UTF-8 text; save it as CSV in UTF-8") from None
