"""Timing tables: a row for each problem and kernel, as we and hipDNN's tools write them."""

import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from uhd.errors import TrainingError
from uhd.models.forest import Floats, Indices, Mask
from uhd.timings.csv_files import Cell, CsvFile
from umd.files.diagnostics import quoted
from umd.lazy import lazy

TIME = "avgTimeMs"
# The column that is true where a forecast chose which of a problem's kernels to time, and the status of the others.
SCREENED, UNTIMED = "screened", "untimed"

# A kernel's metadata, as far as a table has it.
Fields = dict[str, Cell]

_VERDICTS = ("succeeded", "is_valid", "numerically_valid")
_VERDICT_WORDS = {"yes": True, "no": False, "unknown": True}
_FAILURES = {"wrong", "unwritten", "out_of_bounds", "input_changed", "race", "fault", "crash", "hang"}
_SUMMARY_WORDS = ("total", "grand total", "average")
_FEATURE = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*(\[\d{1,5}\])?)+", re.ASCII)
_IDENTITY = ("benchmark", "device", "kernel", "engine", "fingerprint")


class Timings:
    """The usable rows, as columns. Rows of one problem are adjacent, and problems are numbered from 0.

    `columns` holds the features, by reference without the `$`. `left_out` counts the other rows by reason.
    `engine` is the one that the rows name, if they do. `failed` has the kernels that must not be picked.
    """

    def __init__(self, table: dict[str, list[Any]], left_out: Counter[str], failed: dict[str, Fields]) -> None:
        keys = list(zip(table["benchmark"], table["device"], table["kernel"], strict=True))
        order = sorted(range(len(keys)), key=keys.__getitem__)
        self._table = {name: [column[row] for row in order] for name, column in table.items()}
        self.left_out, self.failed = left_out, failed
        self.engine: str = max(table["engine"])
        self.benchmark: list[str] = self._table["benchmark"]
        self.device: list[str] = self._table["device"]
        self.kernel: list[str] = self._table["kernel"]
        # Whether each row's results were compared with no reference.
        self.is_unverified: list[bool] = self._table["is_unverified"]
        # Whether a forecast chose which kernels to time on each row's problem. A faster one may then be missing.
        self.is_screened: Mask = np.array(self._table[SCREENED], bool)
        self.milliseconds: Floats = np.array(self._table[TIME], np.float64)
        self.columns: dict[str, list[Any]] = {name: self._table[name] for name in sorted(table) if "." in name}
        self.problem = numbered(zip(self.benchmark, self.device, strict=True))
        self.starts: Indices = np.flatnonzero(np.diff(self.problem, prepend=-1))

    def __len__(self) -> int:
        return len(self.kernel)

    @lazy
    def efficiency(self) -> Floats:
        """The best time on each row's problem, over the row's own."""
        return np.minimum.reduceat(self.milliseconds, self.starts)[self.problem] / self.milliseconds

    def only(self, rows: Iterable[int], reason: str = "") -> "Timings":
        """The timings of these rows. With a reason, the other rows are counted as left out."""
        rows = list(rows)
        left_out = self.left_out + Counter({reason: len(self) - len(rows)} if reason else {})
        table = {name: [cells[row] for row in rows] for name, cells in self._table.items()}
        return Timings(table, left_out, self.failed)

    def kernel_columns(self) -> dict[str, list[Any]]:
        """The columns of the kernels' metadata, by field."""
        names = [name for name in self.columns if name.startswith("kernel.")]
        return {name.removeprefix("kernel."): self.columns[name] for name in names}

    def kernels(self) -> dict[str, Fields]:
        """The metadata of each kernel, by name."""
        rows = {kernel: row for row, kernel in enumerate(self.kernel)}
        columns = self.kernel_columns()
        return {kernel: {name: cells[row] for name, cells in columns.items()} for kernel, row in rows.items()}

    def with_columns(self, columns: dict[str, list[Any]]) -> "Timings":
        return Timings(self._table | columns, self.left_out, self.failed)


def numbered(values: Iterable[Hashable]) -> Indices:
    """Equal values get equal numbers, counted in the order in which they first appear."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values], np.intp)


def read_timings(paths: Sequence[Path], engine: str | None = None) -> Timings:
    """The usable rows of some tables, less other engines'. Repeated timings become one row, with their median."""
    left_out = Counter[str]()
    csv_files = [CsvFile(path, TIME) for path in paths]
    failed = _failed_kernels(csv_files, engine)
    parts = [_usable_rows(file, engine, left_out) for file in csv_files]
    table = {
        name: [cell for part in parts for cell in part.get(name) or [None] * len(part[TIME])]
        for name in dict.fromkeys(name for part in parts for name in part)
    }
    files = ", ".join(map(str, paths))
    if not table.get(TIME):
        reasons = "".join(f"; {count} left out ({reason})" for reason, count in left_out.most_common(3))
        raise TrainingError(f"{files}: no row can be used{reasons}")
    if len(engines := sorted(set(table["engine"]) - {""})) > 1:
        raise TrainingError(f"{files}: the rows are of {quoted(engines)}; choose one with --engine")

    origins = [(file, row) for file in csv_files for row in range(len(file.lines))]
    for name in [name for name in table if "." in name]:
        table[name] = _of_one_type(name, table[name], origins)
    repeats = _repeats(table, origins)
    alike = [_alike(table, rows) for rows in repeats]
    left_out["a later or verified row replaces it"] += len(origins) - sum(map(len, alike))
    combined = {name: [column[rows[-1]] for rows in alike] for name, column in table.items()}
    combined[TIME] = [statistics.median(table[TIME][row] for row in rows) for rows in alike]
    # One run that timed every kernel makes a problem whole.
    problems = list(zip(table["benchmark"], table["device"], strict=True))
    whole = {problem for problem, is_screened in zip(problems, table[SCREENED], strict=True) if not is_screened}
    combined[SCREENED] = [problems[rows[-1]] not in whole for rows in alike]
    return Timings(combined, +left_out, failed)


def _failed_kernels(csv_files: Sequence[CsvFile], engine: str | None) -> dict[str, Fields]:
    """The kernels that went wrong on any problem, and those that were refused on every one."""
    reasons: dict[str, set[str]] = defaultdict(set)
    fields: dict[str, Fields] = {}
    for file in csv_files:
        columns = file.texts("skip_reason"), file.texts("engine"), file.values("numerically_valid")
        for (kernel, metadata), why, owner, is_right in zip(_kernels(file), *columns, strict=True):
            status = why.partition(":")[0]
            if status != UNTIMED and (not engine or owner in ("", engine)):
                # A stale row is of code that has changed since.
                reasons[kernel].add("wrong" if _verdict(is_right) is False and status != "stale" else status)
                fields[kernel] = metadata
    return {
        kernel: fields[kernel]
        for kernel, own in reasons.items()
        if own & _FAILURES or ("refused" in own and "" not in own)
    }


def _kernels(file: CsvFile) -> list[tuple[str, Fields]]:
    """Each row's kernel and its metadata. One without a name is named by that."""
    names = sorted(name for name in file.names if name.startswith("kernel."))
    columns = {name.removeprefix("kernel."): file.values(name) for name in names}
    # A table has few kernels and many rows, so each distinct kernel is read once.
    cells = list(zip(*map(file.texts, ["kernel", *names]), strict=True))
    kernels = {}
    for key, row in dict(zip(cells, range(len(cells)), strict=True)).items():
        metadata = {name: column[row] for name, column in columns.items()}
        spelt = " ".join(f"{name}={value}" for name, value in metadata.items() if value is not None)
        kernels[key] = key[0] or spelt, metadata
    return [kernels[key] for key in cells]


def _verdict(cell: Cell) -> bool | None:
    """The verdict in a cell, or None for a word that is no verdict. An empty cell is no objection."""
    return _VERDICT_WORDS.get(cell.casefold()) if isinstance(cell, str) else cell != 0


def _usable_rows(file: CsvFile, engine: str | None, left_out: Counter[str]) -> dict[str, list[Any]]:
    features = [name for name in file.names if "." in name]
    if odd := [name for name in features if not _FEATURE.fullmatch(name)]:
        raise TrainingError(f'{file.path}: the column {quoted(odd[0])} is not a reference, such as "x.dims[0]"')
    reasons = _reasons_to_leave_out(file, engine)
    left_out.update(filter(None, reasons))
    marks = zip(file.texts("benchmark"), file.texts("device"), file.values(SCREENED), reasons, strict=True)
    screened = {(benchmark, device) for benchmark, device, mark, why in marks if mark and why in ("", UNTIMED)}
    file.keep([row for row, reason in enumerate(reasons) if not reason])

    table: dict[str, list[Any]] = {name: file.texts(name) for name in _IDENTITY}
    table |= {name: file.values(name) for name in (TIME, *features)}
    table["is_unverified"] = [text.partition(":")[0] == "unverified" for text in file.texts("validation")]
    table[SCREENED] = [problem in screened for problem in zip(table["benchmark"], table["device"], strict=True)]
    table["kernel"] = [kernel for kernel, _ in _kernels(file)]
    for name in ("benchmark", "kernel"):
        if "" in table[name]:
            raise file.error(table[name].index(""), f'the row has no "{name}"')
    return table


def _reasons_to_leave_out(file: CsvFile, engine: str | None) -> list[str]:
    reasons = [
        "" if isinstance(time, int | float) and time is not True and 0 < time < math.inf else "no positive time"
        for time in file.values(TIME)
    ]
    for name in _VERDICTS:
        for row, cell in enumerate(file.values(name)):
            verdict = _verdict(cell)
            if verdict is None:
                raise file.error(row, f"{name} must be true or false, found {quoted(cell)}")
            if not verdict:
                reasons[row] = f"{name} is false"
    for row, (benchmark, kernel) in enumerate(zip(file.texts("benchmark"), file.texts("kernel"), strict=True)):
        if benchmark.casefold() in _SUMMARY_WORDS and not kernel:
            reasons[row] = "a summary of the other rows"
    for row, (why, owner) in enumerate(zip(file.texts("skip_reason"), file.texts("engine"), strict=True)):
        if engine and owner not in ("", engine):
            reasons[row] = "timed on another engine"
        elif reasons[row] and why:
            reasons[row] = why.partition(":")[0]
    return reasons


def _of_one_type(name: str, column: list[Cell], origins: list[tuple[CsvFile, int]]) -> list[Any]:
    """The column in one type. A stray word among numbers is a mistake, and numbers among many words are words."""
    kinds = Counter(map(type, column))
    numbers = kinds[int] + kinds[float] + kinds[bool]
    if kinds[str] and numbers > kinds[str]:
        row = next(row for row, cell in enumerate(column) if isinstance(cell, str))
        raise origins[row][0].error(origins[row][1], f"{name} holds numbers, but here {quoted(column[row])}")
    kind = next((kind for kind in (str, float, int) if kinds[kind]), bool)
    if kinds[kind] + kinds[type(None)] == len(column):
        return column
    return [None if cell is None else kind(cell) for cell in column]


def _repeats(table: dict[str, list[Any]], origins: list[tuple[CsvFile, int]]) -> list[list[int]]:
    """The rows of each kernel on each problem."""
    shapes = [name for name in table if "." in name and not name.startswith(("let.", "kernel.", "device."))]
    repeats: dict[tuple[str, str, str], list[int]] = defaultdict(list)
    for row, key in enumerate(zip(table["benchmark"], table["device"], table["kernel"], strict=True)):
        repeats[key].append(row)
        for name in shapes if len(repeats[key]) > 1 else ():
            before, now = table[name][repeats[key][-2]], table[name][row]
            if before != now and None not in (before, now):
                cause = f"benchmark {quoted(key[0])} had {name} = {before} in an earlier row, and here {now}"
                raise origins[row][0].error(origins[row][1], f"{cause}; give each problem its own name")
    return list(repeats.values())


def _alike(table: dict[str, list[Any]], rows: list[int]) -> list[int]:
    """Those of a kernel's rows that timed the same code as the last, and the verified ones if there are any."""
    rows = [row for row in rows if table["fingerprint"][row] == table["fingerprint"][rows[-1]]]
    return [row for row in rows if not table["is_unverified"][row]] or rows
