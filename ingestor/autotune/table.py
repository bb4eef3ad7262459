"""The timing table of an output folder, which is also all that a run needs in order to resume."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from ingestor.autotune.folder import Folder
from ingestor.loading.engine import Engine
from ingestor.trial import Outcome
from ingestor.trial.fingerprints import graph_id
from uhd.timings.csv_files import CsvFile, write_csv
from uhd.timings.table import SCREENED, TIME, UNTIMED
from umd.files.errors import GraphError, UkdError
from umd.graph import Graph

Row = dict[str, Any]
Key = tuple[str, ...]

STALE = "stale: the kernel has changed, or no longer applies"
SURE_TO_LOSE = f"{UNTIMED}: it is sure to lose"
KEEPS_FAILING = f"{UNTIMED}: it keeps failing"

_KEY = ("problem", "device", "kernel_id")
_TEXTS = (*_KEY, "benchmark", "engine", "kernel", "validation", "skip_reason", "fingerprint")
_MEASURES = (TIME, "minTimeMs", "stddevMs", SCREENED)
_GRAPH_FILE = re.compile(r"graphs/[0-9a-f]+\.fb")
_LONGEST_MESSAGE = 400


class TimingTable:
    """The rows of `timings.csv`.

    A CSV file cannot gain columns as it grows, so new rows go to a journal, which `save` folds into it.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.path = folder.path / "timings.csv"
        self._journal = folder.private / "journal"
        self.rows: dict[Key, Row] = {}
        # Rows that are not ours, and are only carried along.
        self._others: list[Row] = []
        for row in self._saved_rows():
            if all(row[name] for name in _KEY):
                self.rows[_key(row)] = row
            else:
                self._others.append(row)
        if self._journal.exists():
            for line in self._journal.read_bytes().splitlines():
                # A kill may have torn it.
                with suppress(ValueError, KeyError, TypeError):
                    row = json.loads(line)
                    self.rows[_key(row)] = row

    def add(self, row: Row) -> None:
        """Adds or replaces a row, which then outlives the process. Columns that the user added stay."""
        kept = {name: cell for name, cell in self.rows.get(_key(row), {}).items() if "." not in name}
        row = self.rows[_key(row)] = kept | row
        with self._journal.open("a", encoding="ascii") as journal:
            # The line break comes first, so that a torn row cannot spoil the next.
            journal.write("\n" + json.dumps(row))

    def store(self, graph: Graph, problem: str) -> None:
        path = self._folder.path / problem
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            graph.save(path)

    def stored(self, problem: str) -> Graph | None:
        """The graph of an earlier run's problem, if the folder still has it."""
        with suppress(GraphError):
            if _GRAPH_FILE.fullmatch(problem):
                return Graph.load(self._folder.path / problem)
        return None

    def rows_of(self, engines: Sequence[Engine]) -> Iterator[Row]:
        names = {engine.name for engine in engines}
        return (row for row in self.rows.values() if row["engine"] in names)

    def save(self) -> None:
        if not self.rows:
            return
        problems: dict[str, str] = {}
        for row in self.rows.values():
            # Training tells problems apart by their names.
            if problems.setdefault(row["benchmark"], row["problem"]) != row["problem"]:
                row["benchmark"] += "#" + row["problem"].removeprefix("graphs/")[:8]
        draft = self._folder.scratch / self.path.name
        write_csv(draft, [*self.rows.values(), *self._others])
        self._folder.publish(draft)
        self._journal.unlink(missing_ok=True)

    def _saved_rows(self) -> list[Row]:
        if not self.path.exists() or not self.path.stat().st_size:
            return []
        advice = "move it away, or choose another folder"
        try:
            csv = CsvFile(self.path, TIME)
        except UkdError as error:
            raise UkdError(f"{error}; {advice}") from None
        if not {*_TEXTS} <= {*csv.names}:
            raise UkdError(f"{self.path}: not a table that ukd autotune wrote; {advice}")
        names = list(filter(None, csv.names))
        columns = [csv.values(name) if "." in name or name in _MEASURES else csv.texts(name) for name in names]
        return [dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=True)]


def problem_of(graph: Graph) -> str:
    """The `problem` column: where in the folder the graph is kept."""
    return f"graphs/{graph_id(graph)}.fb"


def measured(outcome: Outcome) -> Row:
    """hipDNN's columns for what a trial found."""
    timing, ran = outcome.timing, outcome.status not in ("refused", "fault", "crash", "hang")
    message = " ".join(outcome.message.split())[:_LONGEST_MESSAGE]
    verdict = f"{outcome.status}: {message}" if message else outcome.status
    return {
        "succeeded": ran,
        "is_valid": bool(outcome),
        "numerically_valid": bool(outcome) if ran and outcome.status != "unverified" else "Unknown",
        "validation": verdict,
        "skip_reason": "" if outcome else verdict,
        "minTimeMs": timing and _milliseconds(timing.min_us),
        TIME: timing and _milliseconds(timing.time_us),
        "stddevMs": timing and _milliseconds(timing.stddev_us),
        "iters": timing.iterations if timing else 0,
        "cut_off": bool(timing and timing.cut_off),
    }


def untimed(reason: str) -> Row:
    """The same columns for a kernel that was not tried."""
    return measured(Outcome("refused")) | {"validation": reason, "skip_reason": reason}


def time_us(row: Row) -> float | None:
    return row[TIME] * 1e3 if isinstance(row[TIME], int | float) and row[TIME] > 0 else None


def is_unverified(row: Row) -> bool:
    return str(row["validation"]).startswith("unverified")


def is_untimed(row: Row) -> bool:
    return str(row["validation"]).startswith(UNTIMED)


def is_failure(row: Row) -> bool:
    return row["skip_reason"] not in ("", STALE) and not is_untimed(row)


def mark(row: Row, is_current: bool) -> None:
    """Marks a row as stale, which keeps it out of training, or as current again."""
    if not is_current:
        row |= {"is_valid": False, "skip_reason": STALE}
    elif row["skip_reason"] == STALE:
        row |= {"is_valid": bool(time_us(row)), "skip_reason": "" if time_us(row) else row["validation"]}


def _key(row: Row) -> Key:
    return tuple(row[name] for name in _KEY)


def _milliseconds(microseconds: float) -> float:
    return float(f"{microseconds / 1e3:.5g}")
