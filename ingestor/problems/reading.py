"""What to tune on: graph files, folders of them, shape tables and MIOpenDriver command lines."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ingestor.loading.formats import KINDS
from ingestor.problems import miopen, shape_table
from ingestor.trial.fingerprints import graph_id
from umd.files import jsonc
from umd.files.diagnostics import shortened
from umd.files.disk import as_text, read_past, walk_files
from umd.files.errors import UkdError
from umd.graph import Graph

MOST_PROBLEMS = 100_000

_GRAPHS = (".json", ".fb")
_TABLES = (".csv", ".tsv", ".gz")
_DESCRIPTORS = tuple(f".{kind}.json" for kind in KINDS)
_MOST_FAULTS = 10


class Benchmark(NamedTuple):
    """A problem, with the name that the timing table gives it."""

    name: str
    graph: Graph


class Problems:
    """`benchmarks` has each distinct problem once, by `graph_id`. `skipped` counts commands by reason.

    `dtypes` and `layouts` serve the rows of a table that name none. No search of a folder enters `avoid`.
    """

    def __init__(
        self,
        arguments: Sequence[str],
        dtypes: Sequence[str] = ("float",),
        layouts: Sequence[str] = ("nchw",),
        avoid: Path | None = None,
    ) -> None:
        self.benchmarks: dict[str, Benchmark] = {}
        self.skipped = Counter[str]()
        self._dtypes, self._layouts = list(map(shape_table.data_type, dtypes)), layouts
        self._avoid = avoid if avoid and avoid.is_dir() else None
        self._faults: list[str] = []
        for argument in arguments:
            self._read(argument)
        self._report_faults()
        if not self.benchmarks:
            reasons = "".join(f"; {reason}" for reason in self.skipped)
            raise UkdError(f"{shortened(', '.join(arguments), 200)}: there is no problem to tune on{reasons}")

    def _read(self, argument: str) -> None:
        path = Path(argument)
        # Unlike Path.exists, this takes a name of any length.
        if not os.path.exists(argument):  # noqa: PTH110
            if not self._read_commands(argument, "command", "miopen"):
                raise UkdError(f"{argument}: no such file or folder")
        elif path.is_dir():
            for file in self._graph_files(path):
                self._add(f"{path.resolve().name}/{file.relative_to(path).with_suffix('')}", Graph.load(file))
        elif path.suffix.lower() in _GRAPHS:
            self._add(path.stem, Graph.load(path))
        elif path.suffix.lower() in _TABLES:
            self._read_table(path)
        elif not self._read_commands(_text(path), str(path), path.stem):
            try:
                self._read_table(path)
            except UkdError as error:
                kinds = "a graph named *.json or *.fb, a list of MIOpenDriver commands, or a shape table"
                raise UkdError(f"{error}\nA problem file is {kinds}.") from None

    def _graph_files(self, folder: Path) -> Iterator[Path]:
        for child in walk_files(folder, lambda path: not (self._avoid and self._avoid.samefile(path))):
            name = child.name.lower()
            if name.endswith(_GRAPHS) and not name.endswith(_DESCRIPTORS) and not child.is_dir():
                yield Path(child.path)

    def _read_table(self, path: Path) -> None:
        for row in shape_table.read_rows(path):
            with self._at(f"{path}:{row.line}"):
                for convolution in row.convolutions(self._dtypes, self._layouts):
                    self._add(f"{row.source or path.stem}/{convolution}", convolution.graph())

    def _read_commands(self, text: str, origin: str, group: str) -> bool:
        commands: dict[str, int] = {}
        # A log repeats each command at every step of a training run.
        for line, command in miopen.find_commands(text):
            commands.setdefault(command, line)
        for command, line in commands.items():
            with self._at(f"{origin}:{line}"):
                convolution = miopen.parse_command(command)
                self._add(f"{group}/{convolution}", convolution.graph())
        return bool(commands)

    def _add(self, name: str, graph: Graph) -> None:
        # A table keeps neither a line break nor the space around a cell.
        printable = "".join(letter if letter.isprintable() else "_" for letter in name).strip()
        self.benchmarks.setdefault(graph_id(graph), Benchmark(printable or "_", graph))
        if len(self.benchmarks) > MOST_PROBLEMS:
            raise UkdError(f"there are more problems than the limit of {MOST_PROBLEMS:,}")

    @contextmanager
    def _at(self, place: str) -> Iterator[None]:
        try:
            yield
        except miopen.Unsupported as reason:
            self.skipped[str(reason)] += 1
        except UkdError as error:
            self._faults.append(f"{place}: error: {error}")
            if len(self._faults) == _MOST_FAULTS or len(self.benchmarks) > MOST_PROBLEMS:
                self._report_faults()

    def _report_faults(self) -> None:
        if self._faults:
            raise UkdError("\n".join(self._faults)) from None


def _text(path: Path) -> str:
    with path.open("rb") as file:
        data = read_past(file, jsonc.MAX_BYTES)
    if len(data) > jsonc.MAX_BYTES:
        raise UkdError(f"{path}: larger than the limit of {jsonc.MAX_BYTES >> 20} MiB; pass it through sort -u")
    return as_text(data, "replace")
