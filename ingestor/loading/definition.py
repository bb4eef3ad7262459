"""An engine without its packs: the part that each of them is checked against, and shares with the others."""

from ingestor.loading import archs
from ingestor.loading.files import Entry
from ingestor.loading.formats import Kmd, RuntimeKnob, Ued
from ingestor.loading.kernel import Kernel
from ingestor.loading.metadata import MetadataSchema
from umd.expr.lowering import LoweredFunctions
from umd.files.diagnostics import Diagnostic, quoted
from umd.files.errors import did_you_mean


class EngineDefinition:
    """An engine's name, metadata schema and knobs. Faults in the knobs are added to `faults`."""

    def __init__(self, ued: Entry[Ued], kmd: Entry[Kmd], faults: list[Diagnostic]) -> None:
        self.ued, self.kmd = ued, kmd
        self.name = ued.descriptor.name
        self.schema = MetadataSchema(kmd.descriptor.fields, kmd.place, [])
        # Kernels with equal metadata for different archs.
        self.arch_variants: list[list[Kernel]] = []
        knobs = ued.descriptor.knobs
        self.field_knobs = [knob for knob in knobs if isinstance(knob, str)]
        self.runtime_knobs = {knob.name: knob for knob in knobs if isinstance(knob, RuntimeKnob)}
        # Packs that share a matcher share its function, and with it its verdict.
        self.lowered = LoweredFunctions()
        self._check_knobs(faults)

    @property
    def knob_names(self) -> list[str]:
        return [*self.field_knobs, *self.runtime_knobs]

    def superseded_on(self, arch: str) -> set[Kernel]:
        """Kernels that give way to one with equal metadata that names the arch more closely."""
        superseded = set()
        for alike in self.arch_variants:
            best = max(archs.closeness(kernel.arch, arch) for kernel in alike)
            superseded |= {kernel for kernel in alike if archs.closeness(kernel.arch, arch) < best}
        return superseded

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
