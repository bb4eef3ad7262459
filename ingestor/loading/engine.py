"""An engine, once its descriptors are joined."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from ingestor.loading import archs
from ingestor.loading.files import Entry
from ingestor.loading.formats import Kmd, RuntimeKnob, Ued
from ingestor.loading.kernel import Kernel
from ingestor.loading.metadata import MetadataSchema
from uhd.models.format import Uhd
from umd.expr import Expr
from umd.files.diagnostics import Diagnostic, quoted
from umd.files.errors import did_you_mean

if TYPE_CHECKING:
    from ingestor.loading.pack import Pack
    from ingestor.selection.ranking import Ranker

Lowered = TypeVar("Lowered")


def engine_id(name: str) -> int:
    """The 64-bit FNV-1a hash of the name, signed."""
    value = 0xCBF29CE484222325
    for byte in name.encode():
        value = (value ^ byte) * 0x100000001B3 % 2**64
    return value - 2**64 if value >= 2**63 else value


class Engine:
    def __init__(self, ued: Entry[Ued], kmd: Entry[Kmd], trusted: bool, faults: list[Diagnostic]) -> None:
        self.ued, self.kmd, self.trusted = ued, kmd, trusted
        self.name = ued.descriptor.name
        self.schema = MetadataSchema(kmd.descriptor, kmd.place, [])
        self.packs: list[Pack] = []
        # The disabled ones too, so that a model which was trained with them still serves the rest.
        self.sound_packs: list[Pack] = []
        # For each role, (arch or "default", UHD) in the order in which they are tried.
        self.heuristics: dict[str, list[tuple[str, Entry[Uhd]]]] = {}
        # Kernels with equal metadata for different archs.
        self.rivals: list[list[Kernel]] = []
        knobs = ued.descriptor.knobs
        self.field_knobs = [knob for knob in knobs if isinstance(knob, str)]
        self.runtime_knobs = {knob.name: knob for knob in knobs if isinstance(knob, RuntimeKnob)}
        self._lowered: dict[tuple[Any, ...], Any] = {}
        self._check_knobs(faults)

    def __repr__(self) -> str:
        return f"<engine {self.name}>"

    @cached_property
    def id(self) -> int:
        return engine_id(self.name)

    @cached_property
    def ranker(self) -> "Ranker":
        from ingestor.selection.ranking import Ranker

        return Ranker(self)

    @property
    def knob_names(self) -> list[str]:
        return [*self.field_knobs, *self.runtime_knobs]

    def heuristics_for(self, role: str, arch: str) -> list[Entry[Uhd]]:
        """Those for the arch, attached ones first and by root, and then the default ones."""
        listed = self.heuristics.get(role, [])
        near = [(key, uhd) for key, uhd in listed if key != "default" and archs.closeness([key], arch)]
        near.sort(key=lambda each: -archs.closeness([each[0]], arch))
        near.sort(key=lambda each: each[1].root.rank if each[1].descriptor.attach else math.inf)
        return [uhd for _, uhd in near] + [uhd for key, uhd in listed if key == "default"]

    def outranked_on(self, arch: str) -> set[Kernel]:
        """Kernels that give way to one with equal metadata that names the arch more closely."""
        losers = set()
        for rivals in self.rivals:
            best = max(archs.closeness(kernel.arch, arch) for kernel in rivals)
            losers |= {kernel for kernel in rivals if archs.closeness(kernel.arch, arch) < best}
        return losers

    def lowered(self, lower: Callable[[Sequence[Expr]], Lowered], exprs: Sequence[Expr]) -> Lowered:
        """Packs that share a matcher share its function, and so its verdict."""
        key = (lower, *(expr.key for expr in exprs))
        if key not in self._lowered:
            self._lowered[key] = lower(exprs)
        return self._lowered[key]  # type: ignore[no-any-return]

    def _check_knobs(self, faults: list[Diagnostic]) -> None:
        seen = set()
        for index, knob in enumerate(self.ued.descriptor.knobs):
            name, place = knob if isinstance(knob, str) else knob.name, self.ued.place / "knobs" / index
            if name in seen:
                faults.append(place.error(f"the knob {quoted(name)} is repeated"))
            elif isinstance(knob, str) and name not in self.schema.fields:
                faults.append(
                    place.error(f"the KMD has no field {quoted(name)}{did_you_mean(name, self.schema.fields)}")
                )
            elif isinstance(knob, RuntimeKnob) and name in self.schema.fields:
                faults.append((place / "name").error(f"{quoted(name)} is already a field of the KMD"))
            elif isinstance(knob, RuntimeKnob) and not knob.range[0] <= knob.range[1]:
                faults.append((place / "range").error("expected the lowest value, then the highest"))
            seen.add(name)
