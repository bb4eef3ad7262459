"""An engine as one C++ file."""

from collections.abc import Sequence
from functools import cache

from ingestor.export.files import Generated, Unit
from ingestor.export.heuristics import heuristic_data
from ingestor.export.kernels import KernelTables
from ingestor.export.packs import pack_row
from ingestor.export.registry import op_bits
from ingestor.export.targets import ArchClass
from ingestor.loading.engine import Engine
from ingestor.loading.pack import Pack
from ingestor.selection.filtering import KernelFilter
from ingestor.selection.ranking import Ranker
from uhd.models.heuristic import Heuristic
from umd.expr.cpp_text import Group, braced, laid_out, number, string_view
from umd.expr.tree import FIRST_PATTERN_SLOT
from umd.matching.pattern import Pattern


def add_engine(generated: Generated, engine: Engine, ranker: Ranker, classes: Sequence[ArchClass]) -> str:
    """Adds the engine's file, and gives the name of its namespace, in which `tables` is its `Engine::Impl`."""
    return _EngineFile(generated, engine, ranker).add(classes)


class _EngineFile:
    def __init__(self, generated: Generated, engine: Engine, ranker: Ranker) -> None:
        self._unit, self._engine, self._ranker = Unit(generated), engine, ranker
        self._unit.fields = list(engine.schema.fields)
        self._lets: dict[Pattern, dict[str, str]] = {}
        self._heuristic = cache(lambda heuristic: heuristic_data(self._unit, engine, heuristic, self._bind))

    def add(self, classes: Sequence[ArchClass]) -> str:
        unit, engine = self._unit, self._engine
        kernels, packs, first_kernel = KernelTables(unit, engine), [], 0
        for pack in engine.packs:
            self._bind(pack)
            packs.append(pack_row(unit, pack, first_kernel))
            kernels.add(pack)
            first_kernel += len(pack.kernels)
        profiles = [self._profile(each) for each in classes]
        knobs = (
            braced(string_view(name), *(number(float(end)) for end in knob.range))
            for name, knob in engine.runtime_knobs.items()
        )
        members = [
            str(engine.ued.root.rank),
            op_bits(opcode for pack in engine.packs for opcode in pack.pattern.steps[0].opcodes or ()),
            str(unit.let_count),
            unit.array("Pack", "all", "packs", packs),
            unit.array("const Profile*", "all", "profiles", profiles),
            unit.strings("metadata", "fields", unit.fields),
            unit.span("uint32_t", "field", "knobs", [unit.fields.index(name) for name in engine.field_knobs]),
            unit.array("RuntimeKnob", "runtime", "knobs", knobs),
            *kernels.members(),
        ]
        tables = laid_out(Group("extern constexpr Engine::Impl tables{", members, "};"))
        name = unit.generated.names.fresh("engine", engine.name)
        sections = {f"ukd::core::{name}": ["namespace {", *unit.definitions, "}  // namespace", tables]}
        includes = ["generated/words.h", "select/tables.h"]
        unit.generated.add(f"{name}.cpp", f"The engine {engine.name}.", includes, sections)
        return name

    def _bind(self, pack: Pack) -> None:
        pattern = pack.pattern
        names = [*((step.id, False) for step in pattern.steps), *((name, True) for name in pattern.variables)]
        names += [(pattern.tail.id, False)] if pattern.tail else []
        self._unit.slots = dict(enumerate(names, FIRST_PATTERN_SLOT))
        self._unit.lets = self._lets.setdefault(pattern, {})

    def _profile(self, arch_class: ArchClass) -> str:
        unit, arch, offered = self._unit, arch_class.example, []
        about = arch_class.name or (f"sm_{arch_class.from_sm} on" if arch_class.from_sm >= 0 else "any arch")
        for pack in self._engine.packs:
            bits = KernelFilter(pack, arch).usable
            words = memoryview(bits.to_bytes(-(-len(pack.kernels) // 64) * 8, "little")).cast("Q")
            offered.append(unit.numbers("uint64_t", "offered", pack.name, words if bits else []))
        ranking, estimate = (self._ranker.chain(role, arch) for role in ("sort_kernel_catalog", "predict_engine"))
        chains = [ranking, *([each for each in chain if each.uhd.score.calibrated] for chain in (ranking, estimate))]
        members = [unit.array("const uint64_t*", "offered", about, offered), *map(self._chain, chains)]
        return unit.constant("Profile", "profile", about, *members)

    def _chain(self, chain: Sequence[Heuristic]) -> str:
        """A heuristic whose model cannot be used is left out, as selection passes it over."""
        usable = [each for each in chain if each.uhd.static_order or not isinstance(each.model, str)]
        return self._unit.array("const Heuristic*", "chain", "", map(self._heuristic, usable))
