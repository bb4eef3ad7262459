"""Finding the problems in graph files, folders of them, tables, and other tools' commands and lists."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ingestor.loading.formats import KINDS
from ingestor.problems import benchdnn, miopen, rocmlir
from ingestor.problems.convolutions import Convolution, Unsupported
from ingestor.problems.scripts import list_lines
from ingestor.problems.shape_table import ShapeTable, data_type
from ingestor.problems.sweep_table import SweepTable, is_sweep, read_csv
from ingestor.trial.fingerprints import graph_id
from umd.files import jsonc
from umd.files.diagnostics import counted, quoted, shortened
from umd.files.disk import as_text, read_past, walk_files
from umd.files.errors import GraphError, UkdError
from umd.graph import Graph

MOST_PROBLEMS = 100_000

_GRAPHS = (".json", ".fb")
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_DESCRIPTORS = tuple(f".{kind}.json" for kind in KINDS)
_MOST_FAULTS = 10
_FILES = "A problem file is a graph named *.json or *.fb, a table, or a list for MIOpenDriver, rocMLIR or benchdnn."
_TABLES = (
    'A table has the sizes of convolutions, or varies the graph in its "template" column with ones like x.dims[0].'
)


class Benchmark(NamedTuple):
    """A problem, with the name that the timing table gives it, and its `file` if it has one to itself."""

    name: str
    source: Graph | Convolution
    file: Path | None = None

    @property
    def graph(self) -> Graph:
        """The graph. A convolution's is built anew each time, since a short run needs few of a long table's."""
        return self.source if isinstance(self.source, Graph) else self.source.graph()


class Problems:
    """The problems in some files. `benchmarks` has each distinct graph, and each distinct convolution, once.

    `dtypes` and `layouts` serve the convolutions whose row or line names none. No search of a folder enters `avoid`.
    """

    def __init__(
        self,
        arguments: Sequence[str],
        dtypes: Sequence[str] = ("float",),
        layouts: Sequence[str] = ("nchw",),
        avoid: Path | None = None,
    ) -> None:
        self.benchmarks: dict[str | Convolution, Benchmark] = {}
        # How many commands, rows or files were passed over, by that noun and the reason.
        self.skipped = Counter[tuple[str, str]]()
        self.ignored_columns: dict[Path, list[str]] = {}
        self._dtypes, self._layouts = list(map(data_type, dtypes)), layouts
        self._avoid = avoid if avoid and avoid.is_dir() else None
        self._faults: list[str] = []
        for argument in arguments:
            self._read(argument)
        self._report_faults()
        if not self.benchmarks:
            reasons = "".join(f"; {reason}" for _, reason in self.skipped)
            raise UkdError(f"{shortened(', '.join(arguments), 200)}: there is no problem to use{reasons}")

    def notes(self) -> Iterator[str]:
        """A sentence on each part of the input that was not used."""
        for path, names in self.ignored_columns.items():
            yield f"Ignored {counted(len(names), 'column')} of {path}: {', '.join(map(quoted, names))}."
        for (noun, reason), count in self.skipped.items():
            yield f"Passed over {counted(count, noun)}: {reason}."

    def _read(self, argument: str) -> None:
        path = Path(argument)
        # Unlike Path.exists, this takes a name of any length.
        if not os.path.exists(argument):  # noqa: PTH110
            if not self._read_commands(argument, "command", "miopen"):
                raise UkdError(f"{argument}: no such file or folder")
        elif path.is_dir():
            for file in self._graph_files(path):
                self._read_graph(file, f"{path.resolve().name}/{file.relative_to(path).with_suffix('')}")
        elif path.suffix.lower() in _GRAPHS:
            self._read_graph(path, path.stem)
        else:
            self._read_list(path)

    def _graph_files(self, folder: Path) -> Iterator[Path]:
        for child in walk_files(folder, lambda path: not (self._avoid and self._avoid.samefile(path))):
            name = child.name.lower()
            if name.endswith(_GRAPHS) and not name.endswith(_DESCRIPTORS) and not child.is_dir():
                yield Path(child.path)

    def _read_graph(self, path: Path, name: str) -> None:
        try:
            graph = Graph.load(path)
        except GraphError:
            if not _is_other_json(path):
                raise
            self.skipped["file", 'JSON with no list of "nodes" or "tensors" is not a hipDNN graph'] += 1
        else:
            self._add(name, graph, path)

    def _read_list(self, path: Path) -> None:
        """Reads a table, a list or commands. The file's name says only which to try first."""
        is_table = path.suffix.lower() in (*_DELIMITERS, ".gz")
        if not is_table and self._read_text(_text(path), path):
            return
        hint = f"\n{_TABLES if is_table else _FILES}"
        try:
            csv, hint = read_csv(path), ""
            table = SweepTable(csv) if is_sweep(csv) else ShapeTable(csv)
        except UkdError as error:
            if is_table and self._read_commands(_cells_as_statements(path), str(path), path.stem):
                return
            raise UkdError(f"{error}{hint}") from None
        if table.ignored:
            self.ignored_columns[path] = table.ignored
        if isinstance(table, SweepTable):
            self._read_sweep(table, path)
        else:
            self._read_shapes(table, path)

    def _read_shapes(self, table: ShapeTable, path: Path) -> None:
        stem = path.stem
        for row in table:
            with self._at("row", path, row.line):
                for convolution in row.convolutions(self._dtypes, self._layouts):
                    self._add_convolution(row.source or stem, convolution)

    def _read_sweep(self, table: SweepTable, path: Path) -> None:
        if len(table.lines) > MOST_PROBLEMS:
            raise UkdError(f"{path}: there are more rows than the limit of {MOST_PROBLEMS:,}")
        for index, line in enumerate(table.lines):
            with self._at("row", path, line):
                self._add(*table.problem(index))

    def _read_text(self, text: str, path: Path) -> bool:
        """Reads a tuner's list, or commands. Returns whether the text is either."""
        if rocmlir.is_list(text):
            parse = partial(rocmlir.parse_line, dtypes=self._dtypes)
        elif benchdnn.is_list(text):
            parse = partial(benchdnn.parse_line, dtypes=self._dtypes, layouts=self._layouts)
        else:
            return self._read_commands(text, str(path), path.stem)
        return self._read_each("line", list_lines(text), parse, str(path), path.stem)

    def _read_commands(self, text: str, origin: str, group: str) -> bool:
        return self._read_each("command", miopen.find_commands(text), miopen.parse_command, origin, group)

    def _read_each(
        self,
        noun: str,
        items: Iterable[tuple[int, str]],
        parse: Callable[[str], Iterable[Convolution]],
        origin: str,
        group: str,
    ) -> bool:
        """Reads texts, each with its line. Returns whether there are any."""
        # A log repeats each command at every step of a training run.
        seen = set()
        for line, text in items:
            if text not in seen:
                seen.add(text)
                with self._at(noun, origin, line):
                    for convolution in parse(text):
                        self._add_convolution(group, convolution)
        return bool(seen)

    def _add_convolution(self, group: str, convolution: Convolution) -> None:
        convolution.check()
        self._add(f"{group}/{convolution}", convolution)

    def _add(self, name: str, source: Graph | Convolution, file: Path | None = None) -> None:
        # A table keeps neither a line break nor the space around a cell.
        if not name.isprintable():
            name = "".join(letter if letter.isprintable() else "_" for letter in name)
        key = graph_id(source) if isinstance(source, Graph) else source
        self.benchmarks.setdefault(key, Benchmark(name.strip() or "_", source, file))
        if len(self.benchmarks) > MOST_PROBLEMS:
            raise UkdError(f"there are more problems than the limit of {MOST_PROBLEMS:,}")

    @contextmanager
    def _at(self, noun: str, origin: Path | str, line: int) -> Iterator[None]:
        try:
            yield
        except Unsupported as reason:
            self.skipped[noun, str(reason)] += 1
        except UkdError as error:
            self._faults.append(f"{origin}:{line}: error: {error}")
            if len(self._faults) == _MOST_FAULTS or len(self.benchmarks) > MOST_PROBLEMS:
                self._report_faults()

    def _report_faults(self) -> None:
        if self._faults:
            raise UkdError("\n".join(self._faults)) from None


def _is_other_json(path: Path) -> bool:
    """Whether the file is sound JSON with no part of a graph, as the notes beside hipDNN's test graphs are."""
    try:
        document = jsonc.parse(_text(path).encode())
    except (UkdError, OSError, jsonc.JsonError):
        return False
    return not (isinstance(document, dict) and any(isinstance(document.get(key), list) for key in ("nodes", "tensors")))


def _cells_as_statements(path: Path) -> str:
    """The text of a table, with a semicolon between cells, so that a command ends where its cell does."""
    delimiter = _DELIMITERS.get(path.suffix.lower())
    return re.sub(f'("[^"]*")|{delimiter}', lambda found: found[1] or ";", _text(path)) if delimiter else ""


def _text(path: Path) -> str:
    with path.open("rb") as file:
        data = read_past(file, jsonc.MAX_BYTES)
    if len(data) > jsonc.MAX_BYTES:
        raise UkdError(f"{path}: larger than the limit of {jsonc.MAX_BYTES >> 20} MiB; pass it through sort -u")
    return as_text(data, "replace")
