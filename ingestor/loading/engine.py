"""An engine, once its descriptors are joined."""

import math

from ingestor.loading import archs
from ingestor.loading.definition import EngineDefinition
from ingestor.loading.files import Entry
from ingestor.loading.formats import Kmd, Ued
from ingestor.loading.pack import Pack
from uhd.models.format import Uhd
from umd.files.diagnostics import Diagnostic


def engine_id(name: str) -> int:
    """The 64-bit FNV-1a hash of the name, signed."""
    value = 0xCBF29CE484222325
    for byte in name.encode():
        value = (value ^ byte) * 0x100000001B3 % 2**64
    return value - 2**64 if value >= 2**63 else value


class Engine(EngineDefinition):
    """An engine with its packs and its heuristics, which the linker adds."""

    def __init__(self, ued: Entry[Ued], kmd: Entry[Kmd], trusted: bool, faults: list[Diagnostic]) -> None:
        super().__init__(ued, kmd, faults)
        self.id, self.trusted = engine_id(self.name), trusted
        self.packs: list[Pack] = []
        # The disabled ones too, so that a model which was trained with them still serves the rest.
        self.sound_packs: list[Pack] = []
        # For each role, (arch or "default", UHD) in the order in which they are tried.
        self.heuristics: dict[str, list[tuple[str, Entry[Uhd]]]] = {}

    def __repr__(self) -> str:
        return f"<engine {self.name}>"

    def heuristics_for(self, role: str, arch: str) -> list[Entry[Uhd]]:
        """The heuristics to try in order: the arch's own, with attached ones first and by root, then the defaults."""
        listed = self.heuristics.get(role, [])
        near = [(key, uhd) for key, uhd in listed if key != "default" and archs.closeness([key], arch)]
        near.sort(key=lambda each: -archs.closeness([each[0]], arch))
        near.sort(key=lambda each: each[1].root.rank if each[1].descriptor.attach else math.inf)
        return [uhd for _, uhd in near] + [uhd for key, uhd in listed if key == "default"]

    @property
    def relaxations(self) -> frozenset[str]:
        """Those that any of its packs states."""
        return frozenset(name for pack in self.packs for name in pack.relaxations)
