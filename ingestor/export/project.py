"""Writing the CMake project."""

import shutil
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from ingestor.export import HANDWRITTEN
from ingestor.export.engines import add_engine
from ingestor.export.files import Generated, Unit
from ingestor.export.refusals import refusals
from ingestor.export.registry import add_registry
from ingestor.export.targets import ArchClass, arch_classes, target_tables
from ingestor.loading.engine import Engine
from ingestor.selection.ranking import Ranker
from umd.expr.cpp_text import Code, braced, c_string, number
from umd.files.diagnostics import DescriptorError, Diagnostic, errors_in
from umd.files.errors import UkdError

# An export writes this first, so that even one which was cut short marks its folder as safe to write again.
_MARK = "ukd_select.h"


def export(engines: Sequence[Engine], folder: Path) -> list[Diagnostic]:
    """Writes the project, over an earlier one if there is one, and gives the warnings about its heuristics.

    It raises DescriptorError, and writes nothing, if any part of an engine cannot be exported.
    """
    if folder.exists() and not (folder.is_dir() and ((folder / _MARK).is_file() or not any(folder.iterdir()))):
        raise UkdError(f"{folder} is neither an empty folder nor an earlier export; choose another")
    rankers = {engine: Ranker(engine) for engine in sorted(engines, key=lambda engine: engine.name)}
    faults = list(dict.fromkeys(fault for engine in rankers for fault in refusals(engine)))
    for ranker in rankers.values() if not faults else ():
        ranker.check(faults)
    if errors := errors_in(faults):
        raise DescriptorError(errors)

    generated, classes = Generated(), arch_classes(rankers)
    add_registry(generated)
    namespaces = {engine: add_engine(generated, engine, ranker, classes) for engine, ranker in rankers.items()}
    _add_library(generated, namespaces, classes)
    _write(folder, generated.finish())
    return faults


def _add_library(generated: Generated, namespaces: dict[Engine, str], classes: Sequence[ArchClass]) -> None:
    unit = Unit(generated)
    unit.definitions += [f"namespace {name} {{ extern const Engine::Impl tables; }}" for name in namespaces.values()]
    engines = unit.array("Engine", "all", "engines", [_engine_row(unit, *each) for each in namespaces.items()])
    tables = target_tables(unit, classes)
    sections = {
        "ukd::core": [*unit.definitions, *(f"constexpr {declared} = {name};" for declared, name in tables.items())],
        "ukd": [
            f"Span<Engine> engines() {{ return core::{engines}; }}",
            f"const char* version() {{ return {c_string(version('ukd'))}; }}",
        ],
    }
    generated.add("library.cpp", "The engines and the targets.", ["generated/words.h", "select/tables.h"], sections)


def _engine_row(unit: Unit, engine: Engine, namespace: str) -> Code:
    kinds = {code.kind for pack in engine.packs for kernel in pack.kernels for code in kernel.code.values()}
    return braced(
        c_string(engine.name),
        number(engine.id),
        unit.strings("notes", engine.name, engine.ued.descriptor.behavior_notes),
        unit.strings("relaxations", engine.name, sorted({name for pack in engine.packs for name in pack.relaxations})),
        number(bool(kinds - {"hsaco"})),
        f"&{namespace}::tables",
    )


def _write(folder: Path, generated: dict[str, bytes]) -> None:
    handwritten = sorted(
        (path for path in HANDWRITTEN.rglob("*") if path.is_file()), key=lambda path: path.name != _MARK
    )
    files = {folder / path.relative_to(HANDWRITTEN): path.read_bytes() for path in handwritten}
    files |= {folder / "generated" / name: data for name, data in generated.items()}
    if (folder / "generated").exists():
        shutil.rmtree(folder / "generated")
    for path, data in files.items():
        # A file that has not changed keeps its time, so that the next build is short.
        if not (path.is_file() and path.read_bytes() == data):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
