"""A pack as C++: its pattern as data, and a function for each matcher, group of limits and list of launches."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ingestor.export.files import Unit
from ingestor.export.kernels import places
from ingestor.export.reads import edge_key
from ingestor.export.registry import MOST_KERNEL_CLASSES, op_bits
from ingestor.loading.dispatch import ArgumentFormula, LaunchFormulas
from ingestor.loading.formats import (
    PointerArgument,
    PreparedArgument,
    TailArgument,
    TensorMapArgument,
    WorkspaceArgument,
)
from ingestor.loading.pack import Pack
from umd.expr import INT, Expr
from umd.expr.cpp import described
from umd.expr.cpp_text import INDENT, Code, Group, braced, comment, laid_out, number, string_view
from umd.expr.tree import FIRST_PATTERN_SLOT
from umd.matching.conditions import Condition
from umd.matching.pattern import Link, Pattern, Step
from umd.matching.search import COST_PER_STEP

# Clauses, each with the comment that goes above it.
Clauses = Sequence[tuple[Expr, str]]


def pack_row(unit: Unit, pack: Pack, first_kernel: int) -> Code:
    """The members of a `Pack`. The unit must be bound to the pack's pattern."""
    matchers = [
        unit.predicate("matcher", umd.descriptor.name, of_graph)
        for umd, clauses in zip(pack.matchers, pack.clauses_by_matcher, strict=True)
        if (of_graph := [clause for clause in clauses if not clause.kernel_fields])
    ]
    criteria = [(clause, described(clause)) for clause in pack.clauses if clause.kernel_fields]
    knobs = (braced(str(slot), f"a_{attribute}") for slot, attribute in pack.knob_targets.values())
    return braced(
        _pattern(unit, pack.pattern),
        f"{pack.cost // COST_PER_STEP}, {first_kernel}, {len(pack.kernels)}",
        unit.strings("relaxations", pack.name, sorted(pack.relaxations)),
        _predicate(unit, "admits", "graph", _noted(pack.graph_conditions)),
        unit.array("Test", "matchers", pack.name, matchers),
        _predicate(unit, "takes_tensors", pack.name, _noted(pack.tensor_conditions)),
        _kernel_tests(unit, pack, "criteria", criteria, first_kernel),
        _kernel_tests(unit, pack, "limits", _noted(pack.dispatch.limits), first_kernel),
        unit.formula("workspace", pack.name, pack.dispatch.workspace_bytes, INT),
        unit.function("void", "launches", pack.name, lambda: _launches(unit, pack), ", Launcher& out"),
        unit.array("KnobTarget", "knobs", pack.name, knobs),
    )


def _noted(conditions: Iterable[Condition]) -> Clauses:
    def note(condition: Condition) -> str:
        cause = condition.cause.replace(", {},", "").format(*["_"] * len(condition.shown))
        return f"{condition.place}: or else: {cause}" if condition.place else f"Or else: {cause}"

    return list({condition.test.key: (condition.test, note(condition)) for condition in conditions}.values())


def _predicate(unit: Unit, prefix: str, about: str, clauses: Clauses) -> str:
    return unit.predicate(prefix, about, [clause for clause, _ in clauses], [note for _, note in clauses])


def _kernel_tests(unit: Unit, pack: Pack, prefix: str, clauses: Clauses, first_kernel: int) -> str:
    """A test for each set of fields that the clauses read. Those with the fewest classes come first."""
    groups: dict[frozenset[str], list[tuple[Expr, str]]] = {}
    for clause, note in clauses:
        groups.setdefault(clause.kernel_fields, []).append((clause, note))
    tests = []
    for fields, group in groups.items():
        about = " ".join([pack.name, *sorted(fields)])
        numbers = np.array(places([repr([*map(kernel.metadata.get, sorted(fields))]) for kernel in pack.kernels]))
        classes, examples = np.unique(numbers, return_index=True)
        members = ["{}", "nullptr"]
        if 0 < len(classes) <= MOST_KERNEL_CLASSES:
            members[0] = unit.span("uint32_t", "examples", about, first_kernel + examples)
            members[1] = unit.bitsets("classes", about, numbers == classes[:, None])
        tests.append((len(classes), braced(_predicate(unit, prefix, about, group), *members)))
    return unit.array("KernelTest", f"all_{prefix}", pack.name, [row for _, row in sorted(tests, key=lambda t: t[0])])


def _pattern(unit: Unit, pattern: Pattern) -> str:
    def links(step: Step, side: str, listed: Iterable[Link]) -> str:
        # The edges of "any" are matched by membership, and their names are free text.
        rows = (
            braced(edge_key(each.edge) if step.opcodes else "0", str(each.slot), number(each.optional))
            for each in listed
        )
        return unit.array("Link", side, step.id, rows)

    def row(step: Step) -> Code:
        sides = links(step, "operands", step.inputs), links(step, "results", step.outputs)
        return braced(op_bits(step.opcodes or ()), *sides, *map(str, step.bypass or ()))

    steps = unit.array("Step", "steps", "", map(row, pattern.steps))
    note = "Its slots are " + ", ".join(f"{slot} for ${name}" for slot, (name, _) in unit.slots.items()) + "."
    members: list[Code] = [steps, f"{max(unit.slots) + 1}, {pattern.most_nodes}"]
    if tail := pattern.tail:
        outside = sum(1 << slot - FIRST_PATTERN_SLOT for slot in tail.outside)
        members.append(braced(f"{tail.start}, {tail.operand}, {tail.result}", hex(outside), number(tail.taken)))
    return unit.constant("Pattern", "pattern", "", *members, note=note)


def _launches(unit: Unit, pack: Pack) -> Iterator[str]:
    for index, launch in enumerate(pack.dispatch.formulas):
        when = unit.truth(launch.when)
        if when == "true":
            yield from _launch(unit, index, launch, 1)
        else:
            yield comment(described(launch.when, "when"), 1)
            yield laid_out(Group("if (", [when], ") {"), 1)
            yield from (INDENT + line for line in _launch(unit, index, launch, 2))
            yield "}"
    if any(launch.prepares for launch in pack.dispatch.formulas):
        yield laid_out(Group("out.preparedBytes(", [unit.value(pack.dispatch.prepared_bytes, INT)], ");"), 1)
    for pair in pack.dispatch.in_place_uids:
        yield laid_out(Group("out.inPlace(", [unit.value(uid, INT) for uid in pair], ");"), 1)


def _launch(unit: Unit, index: int, launch: LaunchFormulas, depth: int) -> Iterator[str]:
    grid, block = (braced(*(unit.value(size, INT) for size in sizes)) for sizes in (launch.grid, launch.block))
    if launch.name:
        yield comment(launch.name, depth)
    yield laid_out(
        Group("out.launch(", [str(index), grid, block, unit.value(launch.shared_mem_bytes, INT)], ");"), depth
    )
    if launch.prepares:
        yield "out.prepares();"
    yield from (laid_out(_argument(unit, formula), depth) for formula in launch.arguments)


def _argument(unit: Unit, formula: ArgumentFormula) -> Code:
    written, name, uid = formula.written, string_view(formula.written.name), unit.value(formula.uid, INT)
    if isinstance(written, WorkspaceArgument):
        return f"out.workspace({name});"
    if isinstance(written, TensorMapArgument):
        layout = [unit.value(each) for each in formula.layout or ()]
        return Group("out.tensorMap(", [name, uid, braced(*layout[:6]), braced(*layout[6:])], ");")
    if isinstance(written, TailArgument):
        return Group("out.tail(", [name, unit.value(formula.value)], ");")
    if isinstance(written, PreparedArgument):
        return f"out.prepared({name});"
    if isinstance(written, PointerArgument):
        return Group("out.pointer(", [name, uid], ");")
    rest = [uid, str(written.length)] if written.length else [] if uid == "Int()" else [uid]
    return Group("out.scalar(", [name, f"ScalarType::{written.type}", unit.value(formula.value), *rest], ");")
