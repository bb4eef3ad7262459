"""Tables of convolution shapes, one in each row."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product

from ingestor.problems.convolutions import DIRECTIONS, Convolution, Unsupported
from ingestor.problems.shape_columns import AXES, find_columns, letters, meaning
from uhd.timings.csv_files import Cell, CsvFile
from umd.files.diagnostics import quoted
from umd.files.errors import UkdError
from umd.graph.layout import Ints
from umd.graph.registry import enum_value

_DTYPES = {"fp32": "FLOAT", "float32": "FLOAT", "fp16": "HALF", "float16": "HALF", "bf16": "BFLOAT16"}
SWITCH_VALUES: dict[Cell, bool] = {None: False, 0: False, 1: True, "no": False, "yes": True}
# The spellings of each direction, without case or punctuation.
_DIRECTIONS = {
    "fwd": re.compile(r"f|fprop|(?:fwd|forward)[di]?"),
    "bwd": re.compile(r"b|dgrad|(?:bwd|backward)(?:d|data|input)?"),
    "wrw": re.compile(r"w|wrw|wgrad|(?:bwd|backward)(?:w|weights?|filters?)"),
}
_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.000")
_EMPTY = ("", None)


@cache
def data_type(name: str) -> str:
    return enum_value("DataType", _DTYPES.get(name.lower(), name))


def check_separator(column: str, text: str) -> None:
    """Raises for a whole number that reads as another where a point marks thousands."""
    if _THOUSANDS.fullmatch(text):
        raise UkdError(f"the point in {column} = {text} may mark decimals or thousands; save it without")


class ShapeTable:
    """A file of shapes. `ignored` has the names of the columns that hold something and are not read."""

    def __init__(self, csv: CsvFile) -> None:
        self._csv = csv
        self._names = find_columns(self._csv)
        self.ignored = [name for name in self._csv.names if not meaning(name) and any(self._csv.texts(name))]

    def __iter__(self) -> Iterator["ShapeRow"]:
        csv, names = self._csv, self._names
        columns = [zip(csv.texts(name), csv.values(name), strict=True) for name in names.values()]
        for line, *cells in zip(csv.lines, *columns, strict=True):
            yield ShapeRow(line, dict(zip(names, cells, strict=True)), names)


class ShapeRow:
    """One row. By our name for a column, `cells` has its text and value, and `names` has the file's name for it."""

    def __init__(self, line: int, cells: dict[str, tuple[str, Cell]], names: dict[str, str]) -> None:
        self.line, self._cells, self._names = line, cells, names
        self.source = self._text("source")

    def convolutions(self, dtypes: Sequence[str], layouts: Sequence[str]) -> Iterator[Convolution]:
        """A convolution for each of the types and layouts, where the row names none."""
        directions = self._directions()
        axes = self._axes()
        size = tuple(map(self._number, axes))
        square = self._number("filter_size") if self._has("filter_size") else None
        taps = tuple(self._number(AXES[axis], default=square) for axis in axes)
        shape = (self._number("n"), self._number("c"), size, self._number("k"), taps)
        window = (self._per_axis("pad", axes, 0), self._per_axis("stride", axes, 1), self._per_axis("dil", axes, 1))
        groups, bias, relu = self._number("groups", default=1), self._switch("bias"), self._switch("relu")
        if (bias or relu) and directions and not directions & DIRECTIONS["fwd"]:
            raise Unsupported("a backward convolution fuses no bias or ReLU")
        dtypes = [self._text("dtype")] if self._has("dtype") else dtypes
        layouts = [self._text("layout")] if self._has("layout") else layouts
        for dtype, layout in product(dtypes, layouts):
            x, w, y = ((self._text(name) or layout).lower() for name in ("in_layout", "fil_layout", "out_layout"))
            convolution = Convolution(*shape, *window, groups, data_type(dtype), (x, w, y), bias, relu)
            self._check_output(axes, convolution)
            yield from convolution.in_directions(directions)

    def _axes(self) -> str:
        if self._has("spatial_dim"):
            if (rank := self._number("spatial_dim")) > len(AXES):
                raise self._bad("spatial_dim", "1, 2 or 3")
            return "dhw"[-rank:]
        if self._has("d") or self._has("t"):
            return "dhw"
        return "hw" if self._has("h") or self._has("r") else "w"

    def _directions(self) -> int:
        """A set of `DIRECTIONS`, as MIOpenDriver's `forw` is."""
        if not self._text("direction"):
            return self._number("forw", least=0, default=DIRECTIONS["fwd"])
        word = letters(self._text("direction"))
        bit = next((DIRECTIONS[name] for name, spellings in _DIRECTIONS.items() if spellings.fullmatch(word)), None)
        if bit is None:
            raise self._bad("direction", "fwd, bwd or wrw")
        if (bits := self._number("forw", least=0, default=0)) and not bits & bit:
            raise UkdError(f"{self._names['forw']} is {bits}, but the direction is {self._text('direction')}")
        return bit

    def _check_output(self, axes: str, convolution: Convolution) -> None:
        for axis, extent in zip(axes, convolution.output_size(), strict=True):
            if self._has(name := f"out_{axis}") and (given := self._number(name, least=0)) != extent:
                theirs = self._names[name]
                hint = f'; if it is the padding, name it "pad_{axis}"' if len(theirs) == 1 else ""
                raise UkdError(f"{theirs} is {given}, but the other columns make the output's {axis} {extent}{hint}")

    def _has(self, name: str) -> bool:
        return self._cells.get(name, _EMPTY)[1] is not None

    def _text(self, name: str) -> str:
        return self._cells.get(name, _EMPTY)[0]

    def _per_axis(self, name: str, axes: str, usual: int) -> Ints:
        shared = self._number(name, least=usual, default=usual)
        return tuple([self._number(f"{name}_{axis}", usual, shared) for axis in axes])

    def _number(self, name: str, least: int = 1, default: int | None = None) -> int:
        text, value = self._cells.get(name, _EMPTY)
        if default is not None and text in ("", "-"):
            return default
        if type(value) is not int or value < least:
            raise self._bad(name, f"a whole number, {least} or more")
        if "." in text:
            check_separator(self._names[name], text)
        return value

    def _switch(self, name: str) -> bool:
        value = self._cells.get(name, _EMPTY)[1]
        found = SWITCH_VALUES.get(value.lower() if isinstance(value, str) else value)
        if found is None:
            raise self._bad(name, "true or false, or 1 or 0")
        return found

    def _bad(self, name: str, expected: str) -> UkdError:
        return UkdError(f"{self._names.get(name, name)} must be {expected}; found {quoted(self._text(name))}")
