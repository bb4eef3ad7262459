"""Tables of convolution shapes, one in each row."""

import re
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from ingestor.problems.convolutions import Convolution
from uhd.timings.csv_files import Cell, Sheet
from umd.files.diagnostics import quoted
from umd.files.errors import UkdError, did_you_mean
from umd.graph.registry import enum_value

# Each axis's letter, and that of the filter's extent along it.
_AXES = {"d": "t", "h": "r", "w": "s"}
_WINDOW = ("pad", "stride", "dil")
_REQUIRED = ("n", "c", "w", "k", "s")
_NUMBERS = (*"nckdhwtrs", "groups", *_WINDOW, *(f"{name}_{axis}" for name in _WINDOW for axis in _AXES))
_SWITCHES = ("bias", "relu")
_TEXTS = ("dtype", "layout", "source")
# A column like these, passed over, would leave its default in force unnoticed.
_LOOKS_KNOWN = re.compile(r"pad|strid|dil|group|layout|d(ata)?.?type|precision|bias|relu")
_DTYPES = {"fp32": "FLOAT", "float32": "FLOAT", "fp16": "HALF", "float16": "HALF", "bf16": "BFLOAT16"}
_SWITCH_VALUES: dict[Cell, bool] = {None: False, 0: False, 1: True, "no": False, "yes": True}


def data_type(name: str) -> str:
    return enum_value("DataType", _DTYPES.get(name.lower(), name))


class ShapeRow:
    """`cells` has each known column's text and value."""

    def __init__(self, line: int, cells: dict[str, tuple[str, Cell]]) -> None:
        self.line, self.source, self._cells = line, cells["source"][0], cells

    def convolutions(self, dtypes: Sequence[str], layouts: Sequence[str]) -> list[Convolution]:
        """One for each of the types and layouts, where the row names none."""
        given = [axis for axis, taps in _AXES.items() if self._has(axis) or self._has(taps)]
        axes = "dhw"["dhw".index(given[0]) :] if given else "w"
        padding, stride, dilation = (
            tuple(self._number(f"{name}_{axis}", usual, self._number(name, usual, usual)) for axis in axes)
            for name, usual in zip(_WINDOW, (0, 1, 1), strict=True)
        )
        shape = (self._number("n"), self._number("c"), tuple(map(self._number, axes)), self._number("k"))
        window = (tuple(self._number(_AXES[axis]) for axis in axes), padding, stride, dilation)
        groups, (bias, relu) = self._number("groups", 1, 1), map(self._switch, _SWITCHES)
        dtypes = [self._cells["dtype"][0]] if self._has("dtype") else dtypes
        layouts = [self._cells["layout"][0]] if self._has("layout") else layouts
        return [
            Convolution(*shape, *window, groups, dtype, (layout, layout, layout), bias, relu)
            for dtype, layout in product(map(data_type, dtypes), map(str.lower, layouts))
        ]

    def _has(self, name: str) -> bool:
        return self._cells[name][1] is not None

    def _number(self, name: str, least: int = 1, default: int | None = None) -> int:
        text, value = self._cells[name]
        if value is None and default is not None and text in ("", "-"):
            return default
        if type(value) is not int or value < least:
            raise UkdError(f"{name} must be a whole number, {least} or more; found {quoted(text)}")
        if re.fullmatch(r"[1-9]\d{0,2}\.000", text):
            raise UkdError(f"the point in {name} = {text} may mark decimals or thousands; save it without")
        return value

    def _switch(self, name: str) -> bool:
        text, value = self._cells[name]
        found = _SWITCH_VALUES.get(value.lower() if isinstance(value, str) else value)
        if found is None:
            raise UkdError(f"{name} must be true or false, or 1 or 0; found {quoted(text)}")
        return found


def read_rows(path: Path) -> Iterator[ShapeRow]:
    sheet, known = Sheet(path, "n"), (*_NUMBERS, *_SWITCHES, *_TEXTS)
    names = [name.casefold() for name in sheet.names]
    for name in names:
        if name not in known and _LOOKS_KNOWN.match(name):
            raise UkdError(f"{path}: a shape table has no column {quoted(name)}{did_you_mean(name, known)}")
        if name in known and names.count(name) > 1:
            raise UkdError(f"{path}: the column {quoted(name)} is repeated")
    if missing := [name for name in _REQUIRED if name not in names]:
        raise UkdError(f"{path}: a shape table has the columns n, c, h, w, k, r and s; {quoted(missing[0])} is missing")
    columns = [zip(sheet.texts(name), sheet.values(name), strict=True) for name in known]
    for line, *cells in zip(sheet.lines, *columns, strict=True):
        yield ShapeRow(line, dict(zip(known, cells, strict=True)))
