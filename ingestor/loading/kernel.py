"""A pack's kernels: each UKD checked against the KMD, with its variants expanded."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from uuid import UUID, uuid5

from msgspec import UNSET, Struct

from ingestor.loading import archs
from ingestor.loading.files import Entry
from ingestor.loading.formats import Ukd
from ingestor.loading.metadata import MetadataSchema
from ingestor.loading.sources import Code, SourceFinder
from umd.expr import BOOL, Checker, lower_predicate
from umd.expr.errors import Fault
from umd.files.diagnostics import Diagnostic, Place, has_errors, one_line

MAX_VARIANTS = 100_000

# The name of the only launch of a UDD that has no `launches`.
SOLE_LAUNCH = ""


class Kernel(Struct, eq=False):
    """One kernel of a pack. `metadata` has the defaults filled in. `family` is the UKD that it was written in."""

    id: UUID
    name: str
    metadata: dict[str, Any]
    priority: int
    arch: tuple[str, ...]
    code: Mapping[str, Code]
    family: Entry[Ukd]

    @property
    def static_order_key(self) -> tuple[int, int]:
        """The key that sorts kernels of equal score: the higher priority first, then the lower id."""
        return -self.priority, self.id.int


class KernelReader:
    """A reader of one pack's UKDs.

    `launches` names the UDD's launches, or is None under a plan builder, which takes whatever sources there are.
    """

    def __init__(
        self, schema: MetadataSchema, checker: Checker, pack_arch: tuple[str, ...], launches: Sequence[str] | None
    ) -> None:
        self.sources = SourceFinder(checker)
        self.fields_set: set[str] = set()
        self._schema = schema
        self._checker = checker
        self._pack_arch = pack_arch
        self._launches = launches

    def read(self, entry: Entry[Ukd], all_faults: list[Diagnostic]) -> list[Kernel]:
        """A UKD's kernels, or none if it has a fault. One whose code is missing has no `code`."""
        ukd = entry.descriptor
        faults: list[Diagnostic] = []
        arch = self._arch(ukd, entry.place, faults) if ukd.arch else self._pack_arch
        code = self._code(entry, faults)
        shared = self._values(ukd.metadata, entry.place, ("metadata",), faults)
        kernels = []
        try:
            for variant in ({},) if ukd.variants is None else self._variants(ukd, entry.place, faults):
                metadata = self._schema.filled(shared | variant if variant else shared)
                id, name = _derived(ukd, variant, self._schema.fields) if variant else (ukd.id, ukd.name)
                kernels.append(Kernel(id, name, metadata, ukd.priority, arch, code, entry))
        except Fault as fault:
            if not has_errors(faults):
                faults.append((entry.place / "metadata").error(str(fault)))
        if ukd.where is not UNSET:
            kernels = self._where(kernels, ukd, entry.place / "where", faults)
        all_faults += faults
        return kernels if entry.sound and not (faults and has_errors(faults)) else []

    def _arch(self, ukd: Ukd, place: Place, faults: list[Diagnostic]) -> tuple[str, ...]:
        entries = [(entry, place / "arch" / index) for index, entry in enumerate(ukd.arch)]
        archs.check_spelling(entries, faults)
        for entry, where in entries:
            if not archs.covers(self._pack_arch, entry):
                faults.append(where.error(f'"{entry}" is not among the pack\'s archs, {", ".join(self._pack_arch)}'))
        return ukd.arch

    def _code(self, entry: Entry[Ukd], faults: list[Diagnostic]) -> dict[str, Code]:
        ukd, launches = entry.descriptor, self._launches
        if ukd.kernel_source and (launches is None or len(launches) == 1):
            code = self.sources.code(ukd.kernel_source, entry, None, faults)
            return {launches[0] if launches else SOLE_LAUNCH: code} if code else {}
        sources = ukd.sources or {}
        if launches is not None and sources.keys() != set(launches):
            needs = f'"sources" with {", ".join(launches)}' if SOLE_LAUNCH not in launches else '"kernel_source"'
            faults.append((entry.place / "sources").error(f"the pack's UDD needs {needs}"))
        found = {name: self.sources.code(source, entry, name, faults) for name, source in sources.items()}
        return {name: code for name, code in found.items() if code} if all(found.values()) else {}

    def _values(
        self, written: Mapping[str, Any], place: Place, steps: tuple[str | int, ...], faults: list[Diagnostic]
    ) -> dict[str, Any]:
        values = self._schema.values(written)
        if values is None:
            values = {}
            for name, value in written.items():
                try:
                    values[name] = self._schema.value(name, value)
                except Fault as fault:
                    faults.append(Place(place.document, (*place.path, *steps, name)).error(str(fault)))
        self.fields_set.update(values)
        return values

    def _variants(self, ukd: Ukd, place: Place, faults: list[Diagnostic]) -> Iterator[dict[str, Any]]:
        written, count = ukd.variants or [], variant_count(ukd)
        if not 0 < count <= MAX_VARIANTS:
            faults.append((place / "variants").error(f"expected 1 to {MAX_VARIANTS:,} variants, found {count:,}"))
        elif isinstance(written, list):
            yield from (self._values(each, place, ("variants", index), faults) for index, each in enumerate(written))
        else:
            axes = [
                [self._values({name: value}, place, ("variants",), faults) for value in values]
                for name, values in written.items()
            ]
            for parts in itertools.product(*axes):
                yield {name: value for part in parts for name, value in part.items()}

    def _where(self, kernels: list[Kernel], ukd: Ukd, place: Place, faults: list[Diagnostic]) -> list[Kernel]:
        checker = self._checker.fork()
        condition = checker.check(ukd.where, place, BOOL)
        if condition.reads_problem:
            checker.refuse(place, '"where" may read only $kernel; test the problem in a matcher')
        faults += checker.faults
        if has_errors(checker.faults):
            return []
        holds = lower_predicate([condition])
        kept = [kernel for kernel in kernels if holds([], kernel.metadata)]
        if kernels and not kept:
            faults.append(place.report("warning", '"where" is true for no variant'))
        return kept


def variant_count(ukd: Ukd) -> int:
    written = ukd.variants or []
    return len(written) if isinstance(written, list) else math.prod(map(len, written.values()))


def _derived(ukd: Ukd, variant: Mapping[str, Any], fields: Iterable[str]) -> tuple[UUID, str]:
    """A variant's id and name. They depend only on what it sets, so they outlast new variants and new fields."""
    id = uuid5(ukd.id, json.dumps(variant, sort_keys=True))
    settings = (f"{name}={_spelt(variant[name])}" for name in fields if name in variant)
    return id, f"{ukd.name}[{','.join(settings)}]"


def _spelt(value: Any) -> str:
    return one_line(value) if isinstance(value, str) else json.dumps(value, separators=("x", ""))
