"""Writing the CMake project."""

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from ingestor.export import HANDWRITTEN
from ingestor.export.engines import add_engine
from ingestor.export.files import Generated, Unit
from ingestor.export.folder import check_folder, write_folder
from ingestor.export.refusals import refusals
from ingestor.export.registry import add_registry
from ingestor.export.targets import ArchClass, arch_classes, target_tables
from ingestor.loading.engine import Engine
from ingestor.selection.ranking import Ranker
from umd.expr.cpp_text import Code, braced, c_string, number
from umd.files.diagnostics import DescriptorError, Diagnostic, errors_in


def export(engines: Sequence[Engine], folder: Path) -> list[Diagnostic]:
    """Writes the project, over an earlier one if there is one, and gives the warnings about its heuristics.

    It raises DescriptorError, and writes nothing, if any part of an engine cannot be exported.
    """
    check_folder(folder)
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
    handwritten = (path for path in HANDWRITTEN.rglob("*") if path.is_file())
    files = {path.relative_to(HANDWRITTEN).as_posix(): path.read_bytes() for path in handwritten}
    write_folder(folder, files | {f"generated/{name}": data for name, data in generated.finish().items()})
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
        unit.strings("relaxations", engine.name, sorted(engine.relaxations)),
        number(bool(kinds - {"hsaco"})),
        f"&{namespace}::tables",
    )
