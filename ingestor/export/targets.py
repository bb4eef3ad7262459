"""Targets as C++ tables, and the classes of archs that the exported engines treat alike."""

import re
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import NamedTuple

from ingestor.archs import ARCHS, GENERICS, without_features
from ingestor.backends.targets import CPU, Target, named_target
from ingestor.export.files import Unit
from ingestor.loading.engine import Engine
from umd.expr.cpp_text import Code, Group, braced, number, string_view
from umd.matching.scope import DEVICE_FIELDS

GPU_BACKENDS = ("hip", "cuda")
# For each start of a name, an arch that has no published figures.
_UNPUBLISHED = {"gfx9": "gfx999", "gfx": "gfx000", "sm_": "sm_00"}


class ArchClass(NamedTuple):
    """One arch by name, or else every other "sm_" from a number on, or else every other. `example` is one of them."""

    example: str
    name: str = ""
    from_sm: int = -1


def arch_classes(engines: Iterable[Engine]) -> list[ArchClass]:
    """The classes, in the order in which an arch is tested against them."""
    entries = set()
    for engine in engines:
        entries |= {entry for pack in engine.packs for kernel in pack.kernels for entry in kernel.arch}
        entries |= {entry for kernels in engine.arch_variants for kernel in kernels for entry in kernel.arch}
        entries |= {key for listed in engine.heuristics.values() for key, _ in listed} - {"default"}
    oldest = {int(found[1]) for entry in entries if (found := re.fullmatch(r"sm_([0-9]{2,3})\+", entry))}
    named = {without_features(arch) for entry in entries for arch in GENERICS.get(entry, [entry])}
    return [
        *(ArchClass(arch, arch) for arch in sorted(named) if arch == "cpu" or named_target(arch)),
        # The zeros keep the example from being an arch that is named.
        *(ArchClass(f"sm_000{start}", from_sm=start) for start in sorted(oldest, reverse=True)),
        ArchClass("other"),
    ]


def target_tables(unit: Unit, classes: Sequence[ArchClass]) -> dict[str, str]:
    """The name of each table, by its declaration in `select/tables.h`."""
    known = [_known(unit, "cpu", CPU)]
    for name, arch in ({arch: arch for arch in ARCHS} | _UNPUBLISHED).items():
        target = named_target(arch)
        assert target and (name in ARCHS or arch not in ARCHS)
        known.append(_known(unit, name, target))
    rows = (braced(string_view(each.name), str(each.from_sm)) for each in classes)
    return {
        "Span<KnownTarget> knownTargets": unit.array("KnownTarget", "known", "targets", known),
        "Span<ArchClass> archClasses": unit.array("ArchClass", "arch", "classes", rows),
    }


def _known(unit: Unit, name: str, target: Target) -> Code:
    # The memory of the cpu is that of the machine which runs the library.
    facts = {field: getattr(target, field) for field in DEVICE_FIELDS if field != "arch"}
    facts |= {"total_global_mem": None} if target is CPU else {}
    lines = [
        f"device.{field} = {unit.literal(value, DEVICE_FIELDS[field])};"
        for field, value in facts.items()
        if value is not None
    ]
    body = "".join(f"    {line}\n" for line in ["Device device;", *lines, "return device;"])
    device = unit.define("device", name, "constexpr Device ", f"() {{\n{body}}}")
    options = import_module(f"ingestor.backends.{target.backend}").options(target) if target is not CPU else []
    options = unit.strings("options", name, (option.replace(target.arch, "{arch}") for option in options))
    return Group("{", [string_view(name), number(name != target.arch), target.backend, f"{device}()", options], "}")
