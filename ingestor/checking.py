"""Every fault in some descriptor files: those of loading, and those that loading leaves until they matter."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ingestor.library import StrPath, default_roots
from ingestor.loading.files import Entry, Root, find_files
from ingestor.loading.formats import Udd, Ued
from ingestor.loading.linker import Linked
from ingestor.selection import natives
from ingestor.selection.ranking import Ranker, heuristic_of
from uhd.models.format import Uhd
from umd.expr import Checker
from umd.files.diagnostics import Diagnostic, Place, in_order
from umd.files.errors import UkdError
from umd.matching.format import Umd
from umd.matching.scope import Scope


def check(
    paths: Sequence[StrPath], context: Sequence[StrPath] = (), builtin: bool = True, strict: bool = False
) -> tuple[list[Diagnostic], int]:
    """The faults of `paths`, and how many files those hold. Without paths, every root is checked.

    Ids also resolve in `context`, beside a file that is named alone, and in the default roots.
    """
    others = [*context, *default_roots(builtin)]
    checked = [Root.at(path, 0) for path in paths] or [Root.at(path, rank) for rank, path in enumerate(others)]
    if empty := [path for path, root in zip(paths, checked, strict=False) if not root.files]:
        raise UkdError(f"{empty[0]} holds no descriptor; they are named <stem>.<kind>.json, such as conv.umd.json")
    roots = list(checked)
    if paths:
        folders = dict.fromkeys(Path(path).parent for path in paths if Path(path).is_file())
        roots += [Root(folder, 1, tuple(find_files(folder, recursive=False))) for folder in folders]
        roots += [Root.at(path, rank) for rank, path in enumerate(others, 2)]
    linked = Linked(roots)
    faults = list(linked.diagnostics)
    for engine in linked.engines:
        Ranker(engine).check(faults)
    roles = [listed for engine in linked.engines for listed in engine.heuristics.values()]
    in_use = {uhd.descriptor.id for listed in roles for _, uhd in listed}
    for entry in linked.table.entries.values():
        if isinstance(entry.descriptor, Uhd) and entry.sound and entry.descriptor.id not in in_use:
            faults += heuristic_of(entry, [Checker(Scope(is_open=True), [])]).check()
        for symbol, place in _native_symbols(entry):
            if not natives.is_registered(symbol):
                faults.append(place.report("note", f'the native symbol "{symbol}" is not registered'))
    files = {file for root in checked for file in root.files}
    own = [fault for fault in faults if fault.file in files]
    # A pack may be at fault in another's file, as when it lacks a `let` that a built-in UDD reads.
    own += (fault for file in files for fault in linked.pack_errors.get(file, ()) if fault.file not in files)
    shown = (replace(fault, severity="error") if strict else fault for fault in own)
    return in_order(shown), len(files)


def _native_symbols(entry: Entry[Any]) -> Iterator[tuple[str, Place]]:
    match entry.descriptor:
        case Umd(match_symbol=str(symbol)):
            yield symbol, entry.place / "match_symbol"
        case Udd(dispatch_symbol=str(symbol)):
            yield symbol, entry.place / "dispatch_symbol"
        case Uhd(native=native) if native:
            yield native.symbol, entry.place / "native" / "symbol"
        case Ued(graph_match=graph_match) if graph_match and graph_match.native:
            yield graph_match.native, entry.place / "graph_match" / "native"
