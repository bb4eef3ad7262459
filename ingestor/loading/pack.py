"""A pack, once its matchers, its UDD and its kernels are checked against one another."""

from collections.abc import Callable, Collection, Sequence
from operator import attrgetter
from typing import Any, TypeVar, cast

from ingestor.loading import archs
from ingestor.loading.definition import EngineDefinition
from ingestor.loading.dispatch import Dispatch
from ingestor.loading.files import Entry
from ingestor.loading.formats import Kdp, RuntimeKnob, Udd, Ukd
from ingestor.loading.kernel import Kernel, KernelReader
from ingestor.loading.sources import SourceFinder
from ingestor.loading.tensors import tensor_conditions
from umd.expr import NUMBER, Checker, Expr, references
from umd.expr.errors import Fault
from umd.expr.resolver import split_reference
from umd.expr.tree import walk
from umd.files.diagnostics import DescriptorError, Diagnostic, has_errors
from umd.graph import ENUMS
from umd.lazy import lazy
from umd.matching.conditions import Conditions, graph_conditions
from umd.matching.criteria import check_criteria, criteria_cost
from umd.matching.format import Umd
from umd.matching.literals import check_enum_value
from umd.matching.pattern import PatternBuilder

Part = TypeVar("Part")
# A checker that has read every `let`, the clauses of each matcher, and the `let` values.
_Criteria = tuple[Checker, list[list[Expr]], dict[str, Expr]]


class Pack:
    """Kernels that share matchers and a UDD.

    A kernel applies to a graph when these are true, in this order:

    1. `graph_conditions`;
    2. the `clauses` that read no `$kernel`, for an assignment of `pattern`, the first of which is the binding;
    3. `tensor_conditions`;
    4. the other `clauses`;
    5. `dispatch.limits`, unless the graph `writes_nothing`.

    A fault that costs the whole pack is added to `faults`, and one that costs a kernel to `kernel_faults`.
    A pack that `is_known_sound` reads each of its parts only when that is first used.
    """

    def __init__(
        self,
        engine: EngineDefinition,
        kdp: Entry[Kdp],
        matchers: Sequence[Entry[Umd]],
        udd: Entry[Udd],
        ukds: Sequence[Entry[Ukd]],
        faults: list[Diagnostic],
        kernel_faults: list[Diagnostic],
        is_known_sound: bool = False,
    ) -> None:
        self.engine, self.kdp, self.matchers, self.udd = engine, kdp, matchers, udd
        self.name, self.is_known_sound, self._ukds = kdp.descriptor.name, is_known_sound, ukds
        self.relaxations = frozenset(kdp.descriptor.relaxations)
        ued, graph_match = engine.ued, engine.ued.descriptor.graph_match
        self.native_graph_match = graph_match.native if graph_match else None
        self.native_matchers = [umd.descriptor for umd in matchers if umd.descriptor.match_symbol]
        self.graph_conditions = graph_conditions([umd.descriptor for umd in matchers], ued.descriptor.sdk_version)

        builder = PatternBuilder(faults)
        if graph_match and graph_match.nodes:
            builder.add(graph_match.nodes, ued.place / "graph_match" / "nodes")
        for umd in matchers:
            if umd.descriptor.nodes:
                builder.add(umd.descriptor.nodes, umd.place / "nodes")
        self.pattern, scope = builder.build(udd.descriptor.takes_tail)
        self.scope = scope
        scope.kernel, scope.is_open = engine.schema.types, bool(self.native_graph_match) or not self.pattern.steps
        if not is_known_sound:
            self._check(faults, kernel_faults)

    def __repr__(self) -> str:
        return f"<pack {self.name}>"

    @lazy
    def checker(self) -> Checker:
        return self._criteria[0]

    @lazy
    def clauses_by_matcher(self) -> list[list[Expr]]:
        return self._criteria[1]

    @lazy
    def clauses(self) -> list[Expr]:
        return [clause for clauses in self.clauses_by_matcher for clause in clauses]

    @lazy
    def lets(self) -> dict[str, Expr]:
        return self._criteria[2]

    @lazy
    def cost(self) -> int:
        return criteria_cost(self.clauses, self.lets)

    @lazy
    def knob_targets(self) -> dict[str, tuple[int, str]]:
        """For each run-time knob, the slot of its node and the name of its attribute."""
        return self._read_late("knob_targets", self._read_knob_targets, self.checker.fork())

    @lazy
    def dispatch(self) -> Dispatch:
        return self._read_late("dispatch", self._read_dispatch, self.checker.fork())

    @lazy
    def defines(self) -> dict[str, Any]:
        def read(checker: Checker) -> dict[str, Any]:
            return self._read_defines(SourceFinder(checker), checker.faults)

        return self._read_late("defines", read, self.checker.fork())

    @lazy
    def kernels(self) -> list[Kernel]:
        """The kernels, in the order that settles ties."""

        def read(checker: Checker) -> list[Kernel]:
            launches = [launch.name for launch in self.udd.descriptor.launches or ()]
            reader = KernelReader(self.engine.schema, checker, self.kdp.descriptor.arch, launches or None)
            return sorted(self._read_kernels(reader, checker.faults), key=attrgetter("static_order_key"))

        return self._read_late("kernels", read, self.checker.fork())

    @lazy
    def criteria_read(self) -> frozenset[str]:
        return frozenset(references(self.clauses))

    @lazy
    def tensor_conditions(self) -> Conditions:
        uses = None if self.udd.descriptor.dispatch_symbol else self.dispatch.tensors
        return tensor_conditions(uses, self.criteria_read, self.dispatch.place)

    @lazy
    def symbols(self) -> list[str]:
        """The native symbols that the pack needs."""
        named = [self.native_graph_match, *(umd.match_symbol for umd in self.native_matchers)]
        return [symbol for symbol in (*named, self.udd.descriptor.dispatch_symbol) if symbol]

    def is_for(self, opcodes: Collection[str]) -> bool:
        """Whether the pattern starts from one of a graph's ops, and has a main one. An empty one is for any graph."""
        steps, main = self.pattern.steps, main_ops(opcodes)
        return not steps or (
            not set(opcodes).isdisjoint(steps[0].opcodes or ())
            and any(step.opcodes is None or not step.opcodes.isdisjoint(main) for step in steps)
        )

    @lazy
    def _criteria(self) -> _Criteria:
        return self._read_late("_criteria", self._read_criteria, Checker(self.scope, []))

    def _read_late(self, name: str, read: Callable[[Checker], Part], checker: Checker) -> Part:
        """A part of a pack that is known to be sound. Threads that read it at the same time all get the first."""
        part = read(checker)
        if has_errors(checker.faults):
            raise DescriptorError(checker.faults)
        return cast(Part, vars(self).setdefault(name, part))

    def _check(self, faults: list[Diagnostic], kernel_faults: list[Diagnostic]) -> None:
        """Reads every part with one checker, so that its limits hold for the whole pack."""
        checker, arch = Checker(self.scope, faults), self.kdp.descriptor.arch
        self._criteria = self._read_criteria(checker)
        self.knob_targets = self._read_knob_targets(checker)
        self.dispatch = self._read_dispatch(checker)
        archs.check_spelling([(entry, self.kdp.place / "arch" / index) for index, entry in enumerate(arch)], faults)
        reader = KernelReader(self.engine.schema, checker, arch, self.dispatch.launch_names or None)
        self.defines = self._read_defines(reader.sources, faults)
        self.kernels = self._read_kernels(reader, kernel_faults)
        if not has_errors(faults):
            self._check_whole_graph(faults)
            self._check_exactness(reader.fields_set, faults)
            self._check_enum_fields(faults)
            self._check_preparation(faults)

    def _read_criteria(self, checker: Checker) -> _Criteria:
        for entry in self.engine.ued, self.kdp:
            checker.declare_lets(entry.descriptor.let, entry.place / "let")
        return checker, check_criteria(checker, [(umd.descriptor, umd.place) for umd in self.matchers]), checker.lets()

    def _read_dispatch(self, checker: Checker) -> Dispatch:
        return Dispatch(self.udd.descriptor, self.udd.place, checker, self.pattern.tail)

    def _read_defines(self, sources: SourceFinder, faults: list[Diagnostic]) -> dict[str, Any]:
        of_engine, own = (
            sources.defines(entry.descriptor.defines, entry.place / "defines", faults)
            for entry in (self.engine.ued, self.kdp)
        )
        return of_engine | own

    def _read_kernels(self, reader: KernelReader, faults: list[Diagnostic]) -> list[Kernel]:
        return [kernel for ukd in self._ukds for kernel in reader.read(ukd, faults)]

    def _read_knob_targets(self, checker: Checker) -> dict[str, tuple[int, str]]:
        return {name: self._knob_target(knob, checker) for name, knob in self.engine.runtime_knobs.items()}

    def _knob_target(self, knob: RuntimeKnob, checker: Checker) -> tuple[int, str]:
        place = self.engine.ued.place / "knobs" / self.engine.ued.descriptor.knobs.index(knob) / "sets"
        attribute = checker.check(knob.sets, place, NUMBER)
        if attribute.op == "entry" and knob.sets[1:].partition(".")[0] in self.scope.nodes:
            node, name = map(str, split_reference(knob.sets))
            return self.scope.nodes[node].slot, name
        if not attribute.is_stand_in:
            checker.refuse(place, 'expected a numeric attribute of a pattern\'s node, such as "$node.alpha"')
        return -1, ""

    def _check_whole_graph(self, faults: list[Diagnostic]) -> None:
        def counts_nodes(index: int) -> bool:
            has_pattern = bool(self.matchers[index].descriptor.nodes)
            return has_pattern and "$graph.node_count" in references(self.clauses_by_matcher[index])

        if self.pattern.tail:
            return
        if not self.engine.ued.descriptor.graph_match and not any(map(counts_nodes, range(len(self.matchers)))):
            cause = (
                'nothing says which whole graphs this pack serves: give the engine a "graph_match", '
                'or list a matcher that has "nodes" and constrains $graph.node_count'
            )
            faults.append((self.kdp.place / "matchers").error(cause))

    def _check_exactness(self, fields_set: set[str], faults: list[Diagnostic]) -> None:
        if self.symbols:
            return
        read = {field for clause in self.clauses for field in clause.kernel_fields}
        for name in sorted(fields_set - read - set(self.engine.field_knobs)):
            if not self.engine.schema.fields[name].tuning:
                cause = (
                    f'the kernels set "{name}", but no criterion reads $kernel.{name}, so one could be handed a graph '
                    'that it was not built for; test it in a matcher, or mark the field "tuning": true'
                )
                faults.append((self.kdp.place / "matchers").error(cause))

    def _check_preparation(self, faults: list[Diagnostic]) -> None:
        results = {link.slot for step in self.pattern.steps for link in step.outputs}
        results |= {self.pattern.tail.result} if self.pattern.tail else set()
        for tensor, place in self.dispatch.prepared_from:
            if tensor.op == "slot" and tensor.value in results:
                faults.append(place.error(f"a launch that prepares takes only inputs, and {tensor.label} is a result"))

    def _check_enum_fields(self, faults: list[Diagnostic]) -> None:
        """Warns of a misspelt enum name in metadata. To the KMD it is plain text, and its kernels would never apply."""
        clauses = (clause for clause in self.clauses if clause.kernel_fields)
        tests = (test.args for test in walk(clauses) if test.op in ("==", "!=") and test.kernel_fields)
        pairs = (pair for sides in tests for pair in (sides, sides[::-1]))
        enums = {field.value: other.flavor for field, other in pairs if field.op == "kernel" and other.flavor in ENUMS}
        for name, enum in enums.items():
            for value, kernel in {kernel.metadata.get(name): kernel for kernel in self.kernels}.items():
                try:
                    if enum and value is not None:
                        check_enum_value(value, enum)
                except Fault as fault:
                    key = "metadata" if name in kernel.family.descriptor.metadata else "variants"
                    faults.append((kernel.family.place / key / name).report("warning", str(fault)))


def main_ops(opcodes: Collection[str]) -> list[str]:
    """The ops that say what a graph is. A pack that has only the bias of a matrix product is not near to serving it."""
    return [op for op in opcodes if op != "pointwise"] or list(opcodes)
