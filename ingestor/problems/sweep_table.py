"""Tables whose rows vary a template graph, in columns such as `q.dims[2]`."""

import re
from collections import defaultdict
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from ingestor.problems.shape_columns import check_ignorable, meaning
from ingestor.problems.shape_table import SWITCH_VALUES, check_separator, data_type
from ingestor.problems.templates import SweptField, Template
from uhd.timings.csv_files import Cell, CsvFile
from umd.files.diagnostics import quoted
from umd.files.errors import GraphError, UkdError, did_you_mean
from umd.graph import Graph
from umd.graph.registry import checked

_PART = re.compile(r".+\.(?:dims|strides|dtype|layout)\b.*", re.IGNORECASE)
_LIST = re.compile(r"[\[(]?\s*([0-9]{1,18}(?:(?:\s*[,;x]\s*|\s+)[0-9]{1,18})*)\s*[\])]?", re.IGNORECASE)
# Names for the sizes of attention, matrices and norms, which a table must give as dims.
_SIZE = re.compile(
    r"(?i)[a-z]|.*(?:seq|(?<!over)head|hidden|dim|shape|len(?:gth)?$|causal|mask|(?<![a-z])eps|window).*"
)
_EMPTY = ("", "-")


def read_csv(path: Path) -> CsvFile:
    """A table of either kind. Its header has a batch, a template, or a part of a graph."""
    return CsvFile(
        path, "n", lambda name: "n" if name.lower() == "template" or _PART.fullmatch(name) else meaning(name)
    )


def is_sweep(csv: CsvFile) -> bool:
    return any(map(_PART.fullmatch, csv.names)) or "n" not in map(meaning, csv.names)


class SweepTable:
    """A file of variations. `ignored` has the names of the columns that hold something and are not read."""

    def __init__(self, csv: CsvFile) -> None:
        self._csv = csv
        self.lines, self._sources = csv.lines, csv.texts("source")
        self._files = csv.texts("template")
        names = [name for name in csv.names if name.lower() not in ("template", "source") and any(csv.texts(name))]
        self._cells = {name: list(zip(csv.texts(name), csv.values(name), strict=True)) for name in names}
        rows = defaultdict(list)
        for row, file in enumerate(self._files):
            rows[file].append(row)
        self._templates = {file: self._read_template(file, own) for file, own in rows.items()}
        self._used = {name for *_, settings in self._templates.values() for name in settings}
        self.ignored = [name for name in names if name not in self._used]

    def problem(self, row: int) -> tuple[str, Graph]:
        """A row's name and graph."""
        stem, template, settings = self._templates[self._files[row]]
        cells = {name: column[row] for name, column in self._cells.items() if name in self._used}
        cells = {name: cell for name, cell in cells.items() if cell[0] not in _EMPTY}
        if foreign := cells.keys() - settings.keys():
            raise UkdError(f"the template {quoted(stem)} has no {quoted(min(foreign))}; leave that cell empty")
        values = {name: _value(name, settings[name], *cell) for name, cell in cells.items()}
        parts = ("x".join(map(str, each)) if isinstance(each, tuple) else str(each) for each in values.values())
        name = "_".join([stem, *(f"{column}={part}" for column, part in zip(values, parts, strict=True))])
        graph = template.varied((settings[column], value) for column, value in values.items())
        return f"{self._sources[row] or self._csv.path.stem}/{name}", graph

    def _read_template(self, file: str, rows: list[int]) -> tuple[str, Template, dict[str, SweptField]]:
        """The template's name, the template, and what the columns that its rows fill set in it."""
        table = self._csv.path
        beside = (table.with_suffix(suffix) for suffix in (".json", ".fb"))
        path = table.parent / file.replace("\\", "/") if file else next(filter(Path.is_file, beside), None)
        if path is None:
            cause = f'the row has no template; name a graph in a column "template", or save it as {table.stem}.json'
            raise self._csv.error(rows[0], cause)
        try:
            template = Template(Graph.load(path))
        except (GraphError, ValueError) as error:  # A path may not hold a NUL.
            raise self._csv.error(rows[0], f"the template {quoted(path.name)} cannot be used: {error}") from None
        filled = [name for name, cells in self._cells.items() if any(cells[row][0] not in _EMPTY for row in rows)]
        settings = {name: setting for name in filled if (setting := self._setting(template, name))}
        first_to_set: dict[SweptField, str] = {}
        for name, setting in settings.items():
            if (first := first_to_set.setdefault(setting, name)) != name:
                raise UkdError(f"{table}: the columns {quoted(first)} and {quoted(name)} set the same thing")
        return path.stem, template, settings

    def _setting(self, template: Template, name: str) -> SweptField | None:
        try:
            if setting := template.setting(name):
                return setting
            attributes = {attribute for node in template.graph.nodes for attribute in node.attributes}
            # Only a very close name is taken for a misspelling, since "time" is not far from "stride".
            field = name.rpartition(".")[2].lower()
            hint = did_you_mean(field, get_close_matches(field, attributes, cutoff=0.8 if len(field) > 5 else 1))
            if hint or meaning(name) or _SIZE.fullmatch(name) or field in attributes:
                advice = "; name what it sets, such as x.dims[0], or remove it"
                raise GraphError(f"it may change the problem, and the template has no such field{hint or advice}")
        except GraphError as error:
            raise UkdError(f"{self._csv.path}: the column {quoted(name)} cannot be read: {error}") from None
        check_ignorable(self._csv, name)
        return None


def _value(column: str, setting: SweptField, text: str, cell: Cell) -> Any:
    """A cell as the field holds it."""
    field = setting.field
    least = 1 if setting.uids and setting.name in ("dims", "alignment") else 0
    try:
        if field.kind in ("int", "ints"):
            check_separator("it", text)
        if field.kind == "ints" or least:
            return _integers(setting, text, cell, least)
        if field.optional and not setting.uids and text.lower() in ("null", "none"):
            return None
        if field.enum == "DataType":
            return data_type(text)
        if field.kind.startswith("float") and "," in text:
            # A table's first column tells its decimal mark, and may hold only whole numbers.
            if not re.fullmatch(r"(?![1-9]\d{0,2},\d{3}$)-?\d+,\d+(?:[eE][+-]?\d+)?", text):
                raise UkdError(f"the comma in {quoted(text)} may mark decimals or thousands; save it without")
            cell = float(text.replace(",", "."))
        value: Any = text if cell is None or field.kind in ("enum", "string") else cell
        if field.kind == "bool":
            value = SWITCH_VALUES.get(value.lower() if isinstance(value, str) else value, value)
        return checked(field, value)
    except UkdError as error:
        raise UkdError(f"{column}: {str(error).removeprefix(f'{field.name}: ')}") from None


def _integers(setting: SweptField, text: str, cell: Cell, least: int) -> int | tuple[int, ...]:
    """One element, or a list such as 2x3x4. One number stands for every element of an attribute."""
    if setting.axis is not None or setting.field.kind == "int":
        if type(cell) is not int or cell < least:
            raise UkdError(f"expected a whole number, {least} or more; found {quoted(text)}")
        return cell
    values = tuple(map(int, re.findall("[0-9]+", text))) if _LIST.fullmatch(text) else ()
    values = values * max(setting.length, 1) if len(values) == 1 and not setting.uids else values
    if not values or min(values) < least or len(values) != (setting.length or len(values)):
        count = setting.length or "some"
        raise UkdError(f"expected {count} whole numbers of {least} or more, written like 2x3; found {quoted(text)}")
    return values
