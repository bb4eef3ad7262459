"""Joins descriptors into engines. A fault costs the least that it can: a kernel, a pack, or an engine."""

import gc
from collections import Counter
from collections.abc import Collection, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, get_args
from uuid import UUID

from ingestor.loading import archs
from ingestor.loading.engine import Engine, engine_id
from ingestor.loading.files import Descriptor, DescriptorTable, Entry, Root
from ingestor.loading.formats import Kdp, Kmd, Udd, Ued, Ukd
from ingestor.loading.kernel import MAX_VARIANTS, Kernel, variant_count
from ingestor.loading.pack import Pack
from uhd.models.format import Role, Uhd
from umd import Matcher
from umd.files.diagnostics import Diagnostic, Place, Severity, has_errors, in_order, quoted
from umd.files.errors import did_you_mean
from umd.matching.format import Umd
from umd.matching.pattern import PatternBuilder

MAX_VARIANTS_IN_A_ROOT = 1_000_000


class Linked:
    """The engines under some roots, less what is `disabled` by name or id, and what was wrong on the way.

    `known_sound` is one of the roots. A pack that is made of its files alone is read only as far as it is used.
    """

    def __init__(
        self,
        roots: Sequence[Root],
        disabled: Collection[str] = (),
        trusted: bool = False,
        known_sound: Root | None = None,
    ) -> None:
        self._known_sound = known_sound
        self.table = table = DescriptorTable(roots)
        self._faults = table.faults
        self._disabled = {*disabled, *(word.lower() for word in disabled)}
        self._used: set[int] = set()
        # By the file of a pack, the errors that quarantined it. Some may stand in the files that it names.
        self.pack_errors: dict[str, list[Diagnostic]] = {}
        self._variants = self._count_variants()
        linked = {ued.descriptor.id: self._engine(ued, trusted) for ued in table.of_kind(Ued)}
        for kdp in table.of_kind(Kdp):
            self._pack(kdp, linked)
        sound = [engine for engine in linked.values() if engine and engine.ued.sound]
        self._refuse_shared_names(sound)
        self.engines = [engine for engine in sound if engine.ued.sound and not self._is_off(engine.ued.descriptor)]
        for engine in self.engines:
            self._settle_kernels(engine)
        self._attach_heuristics([engine for engine in sound if engine.ued.sound])
        for umd in table.of_kind(Umd):
            if umd.descriptor.id.int not in self._used:
                Matcher(umd.descriptor, umd.place, self._faults)
        self.diagnostics = in_order(self._faults)

    def _is_off(self, named: Any) -> bool:
        if not self._disabled:
            return False
        words = {named.name, str(named.id)}
        if isinstance(named, Ued):
            words |= {str(engine_id(named.name)), f"{engine_id(named.name) % 2**64:#018x}"}
        return not words.isdisjoint(self._disabled)

    def _find(
        self, id: UUID, kind: type[Descriptor], place: Place, severity: Severity = "error"
    ) -> Entry[Descriptor] | None:
        entry = self.table.find(id, kind)
        if entry is None or not entry.sound:
            self._faults.append(self.table.why_missing(id, kind, place, severity))
        return entry

    def _engine(self, ued: Entry[Ued], trusted: bool) -> Engine | None:
        faults: list[Diagnostic] = []
        if (graph_match := ued.descriptor.graph_match) and graph_match.nodes:
            builder = PatternBuilder(faults)
            builder.add(graph_match.nodes, ued.place / "graph_match" / "nodes")
            builder.build()
        kmd = self._find(ued.descriptor.metadata, Kmd, ued.place / "metadata")
        engine = Engine(ued, kmd, trusted, faults) if kmd else None
        self._faults += faults
        ued.sound &= bool(kmd and kmd.sound) and not has_errors(faults)
        if engine:
            self._name_heuristics(engine)
        return engine

    def _name_heuristics(self, engine: Engine) -> None:
        ued, place = engine.ued.descriptor, engine.ued.place
        named = [("sort_kernel_catalog", "default", ued.heuristic, place / "heuristic")] if ued.heuristic else []
        for role in get_args(Role):
            for arch, ids in getattr(ued, role).items():
                archs.check_spelling([(arch, (place / role).key(arch))] if arch != "default" else [], self._faults)
                named += [(role, arch, id, place / role / arch) for id in (ids if isinstance(ids, list) else [ids])]
        for role, arch, id, where in named:
            if (uhd := self._find(id, Uhd, where, "warning")) and uhd.sound:
                engine.heuristics.setdefault(role, []).append((arch, uhd))

    def _attach_heuristics(self, engines: Sequence[Engine]) -> None:
        by_name = {name: engine for engine in engines for name in (str(engine.ued.descriptor.id), engine.name)}
        for uhd in reversed(self.table.of_kind(Uhd)):
            if not (attach := uhd.descriptor.attach) or not uhd.sound:
                continue
            place = uhd.place / "attach"
            archs.check_spelling([(attach.arch, place / "arch")] if attach.arch != "default" else [], self._faults)
            if engine := by_name.get(attach.engine) or by_name.get(attach.engine.lower()):
                engine.heuristics.setdefault(attach.role, []).insert(0, (attach.arch, uhd))
            else:
                cause = f"no engine {quoted(attach.engine)} is loaded{did_you_mean(attach.engine, by_name)}"
                self._faults.append((place / "engine").report("warning", cause))

    def _pack(self, kdp: Entry[Kdp], engines: dict[UUID, Engine | None]) -> None:
        written, place = kdp.descriptor, kdp.place
        ued = self._find(written.engine, Ued, place / "engine")
        udd = self._find(written.dispatch, Udd, place / "dispatch")
        found = [self._find(id, Umd, place / "matchers" / index) for index, id in enumerate(written.matchers)]
        matchers = [umd for umd in found if umd]
        ukds = self._kernel_entries(kdp)
        if not ued or not (engine := engines[written.engine]) or not udd or len(matchers) < len(found):
            return
        self._used.update(id.int for id in written.matchers)
        variants = self._variants[kdp.root.folder]
        if variants > MAX_VARIANTS_IN_A_ROOT and any(ukd.descriptor.variants for ukd in ukds):
            cause = f"the packs under {kdp.root.folder} have {variants:,} variants in all"
            self._faults.append(
                (place / "kernelDescriptors").error(f"{cause}, and the limit is {MAX_VARIANTS_IN_A_ROOT:,}")
            )
            kdp.sound = False
            return
        faults: list[Diagnostic] = []
        parts: list[Entry[Any]] = [kdp, ued, engine.kmd, udd, *matchers, *ukds]
        is_known_sound = all(part.root is self._known_sound for part in parts)
        pack = Pack(engine, kdp, matchers, udd, ukds, faults, self._faults, is_known_sound)
        self._faults += faults
        self.pack_errors[place.document.file] = [fault for fault in faults if fault.severity == "error"]
        is_sound = kdp.sound and udd.sound and all(umd.sound for umd in matchers) and not has_errors(faults)
        if is_sound:
            engine.sound_packs.append(pack)
            if not self._is_off(written):
                engine.packs.append(pack)
        kdp.sound = is_sound

    def _count_variants(self) -> Counter[Path]:
        """The variants under each root. A few lines can stand for more than fit in memory, so none is built yet."""
        families = [ukd.descriptor for ukd in self.table.of_kind(Ukd) if ukd.descriptor.variants]
        counts = {ukd.id: count for ukd in families if (count := variant_count(ukd)) <= MAX_VARIANTS}
        by_root: Counter[Path] = Counter()
        for kdp in self.table.of_kind(Kdp) if counts else ():
            listed = kdp.descriptor.kernelDescriptors
            by_root[kdp.root.folder] += sum(counts.get(id, 0) for id in listed if isinstance(id, UUID))
        return by_root

    def _kernel_entries(self, kdp: Entry[Kdp]) -> list[Entry[Ukd]]:
        entries = {}
        for index, id in enumerate(kdp.descriptor.kernelDescriptors):
            assert isinstance(id, UUID)
            if entry := self.table.find(id, Ukd):
                entries[id.int] = entry
            elif id.int:  # an inline kernel that could not be read has no id, and is already reported
                self._find(id, Ukd, kdp.place / "kernelDescriptors" / index)
        return list(entries.values())

    def _refuse_shared_names(self, engines: Sequence[Engine]) -> None:
        by_name: dict[str, Entry[Ued]] = {}
        for ued in (engine.ued for engine in engines):
            if (first := by_name.setdefault(ued.descriptor.name, ued)) is ued:
                continue
            cause = "the name is also that of the engine in {0.place.document.file}"
            ued.sound = False
            if first.root.rank < ued.root.rank:
                self._faults.append((ued.place / "name").report("warning", cause.format(first) + ", which is used"))
            else:
                first.sound = False
                self._faults += [
                    (one.place / "name").error(cause.format(other)) for one, other in ((ued, first), (first, ued))
                ]

    def _settle_kernels(self, engine: Engine) -> None:
        """Keeps each key unique for each arch, and puts the kernels in the order that settles ties."""
        if not self._disabled and all(pack.is_known_sound for pack in engine.packs):
            return
        by_key: dict[tuple[Any, ...], list[Kernel]] = {}
        for pack in engine.packs:
            own, unique = set(pack.kernels), []
            for kernel in pack.kernels:
                alike = by_key.setdefault(tuple(map(kernel.metadata.get, engine.schema.fields)), [])
                if not alike or not self._clashes(kernel, alike, own):
                    alike.append(kernel)
                    unique.append(kernel)
            if self._disabled:
                unique = [
                    each for each in unique if not self._is_off(each) and not self._is_off(each.family.descriptor)
                ]
            pack.kernels = sorted(unique, key=attrgetter("static_order_key"))
        kept = {kernel for pack in engine.packs for kernel in pack.kernels if kernel.code}
        engine.arch_variants = [[each for each in alike if each in kept] for alike in by_key.values() if len(alike) > 1]
        engine.arch_variants = [alike for alike in engine.arch_variants if len(alike) > 1]

    def _clashes(self, kernel: Kernel, alike: list[Kernel], own_pack: set[Kernel]) -> bool:
        for other in alike:
            is_in_two_packs = other.id == kernel.id and other not in own_pack
            shared = set(kernel.arch or ["every arch"]) & set(other.arch or ["every arch"])
            if shared and not is_in_two_packs:
                cause = f"{quoted(kernel.name)} has the same metadata as {quoted(other.name)} for {min(shared)}"
                self._faults.append((kernel.family.place / "metadata").error(f"{cause}, at {other.family.place}"))
                return True
        return False


def link(roots: Sequence[Root], disabled: Collection[str], trusted: bool, known_sound: Root | None) -> Linked:
    # Nearly all that loading allocates is kept, so collecting meanwhile finds nothing and takes a third of the time.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return Linked(roots, disabled, trusted, known_sound)
    finally:
        if was_collecting:
            if not gc.get_freeze_count():
                # This makes it all old at once, where the next two collections would each walk it to do that.
                gc.freeze()
                gc.unfreeze()
            gc.enable()
