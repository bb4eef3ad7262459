"""Why packs and kernels do not apply. It takes the steps of a selection again, with the interpreter."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ingestor.loading.engine import Engine
from ingestor.loading.kernel import Kernel
from ingestor.loading.pack import Pack
from ingestor.selection import natives
from ingestor.selection.bitsets import members
from ingestor.selection.filtering import KernelFilter, Query
from umd.expr import Binding, Decline, Expr, Interpreter, explain, show
from umd.matching.conditions import Condition
from umd.matching.criteria import nearest_miss


class Declined(NamedTuple):
    """One reason for which a pack, or some of its kernels, does not apply.

    `kernels` is empty where the whole pack declined. `has_the_op` is false for a pack that is for other ops.
    """

    engine: str
    pack: str | None
    decline: Decline
    kernels: tuple[Kernel, ...] = ()
    has_the_op: bool = True

    @property
    def name(self) -> str:
        return f"{self.engine} / {self.pack}" if self.pack else self.engine

    @property
    def which(self) -> str:
        if len(self.kernels) == 1:
            return f"   ({self.kernels[0].name})"
        return f"   ({len(self.kernels)} kernels)" if self.kernels else ""

    @property
    def reason(self) -> str:
        return f"{self.decline}{self.which}"


def briefly(declined: Sequence[Declined], other_ops: bool = False) -> list[Declined]:
    """The declines that a person wants to read.

    Packs for other ops are left out unless they are asked for or are all there is. They then come last, once for each
    engine and cause.
    """
    near = [each for each in declined if each.has_the_op]
    if near and not other_ops:
        return near
    far: dict[tuple[str, Decline], Declined] = {}
    for each in declined:
        if not each.has_the_op:
            key = each.engine, each.decline
            far[key] = each._replace(pack=None) if key in far else each
    return near + list(far.values())


def explain_declines(query: Query, engines: Sequence[Engine], index: Mapping[Pack, KernelFilter]) -> Iterator[Declined]:
    # A query of its own, so that threads which explain one selection share nothing.
    query = Query(query.graph, query.target, query.knobs, query.max_workspace, query.allow)
    opcodes = {node.op for node in query.graph.nodes}
    for engine in engines:
        lacking = sorted(query.knobs.keys() - set(engine.knob_names))
        if not engine.packs:
            yield Declined(engine.name, None, Decline("the engine has no usable pack"))
        for pack in engine.packs:
            has_the_op = not pack.pattern.steps or not opcodes.isdisjoint(pack.pattern.steps[0].opcodes or ())
            if lacking and has_the_op:
                yield Declined(engine.name, None, Decline(f'the engine has no knob "{lacking[0]}"'))
                break
            for decline, kernels in pack_declines(index[pack], query):
                yield Declined(engine.name, pack.name, decline, kernels, has_the_op)


def knob_decline(
    engine: Engine, settings: Mapping[str, Any], choices: Mapping[str, tuple[Any, ...]], left_out: tuple[Kernel, ...]
) -> Declined:
    """The decline of kernels that apply, but lack a value that a knob asks for."""
    names = [name for name in settings if name in engine.field_knobs]
    cause = "; ".join(f"{name} is set to {show(settings[name])}, of {show(choices[name])}" for name in names)
    return Declined(engine.name, None, Decline(f"the knob {cause}"), left_out)


def pack_declines(kernel_filter: KernelFilter, query: Query) -> Iterator[tuple[Decline, tuple[Kernel, ...]]]:
    pack, binding = kernel_filter.pack, None
    decline = _unusable(kernel_filter, query)
    if not decline:
        binding = kernel_filter.bind(query)
        decline = _unbound(kernel_filter, query) if binding is None else None
    if binding is not None:
        decline = pack.tensor_conditions.first_unmet(binding)
    if decline:
        yield decline, ()
    elif binding is not None:
        by_decline: dict[Decline, list[int]] = {}
        for decline, positions in _kernel_declines(kernel_filter, query, binding):
            by_decline.setdefault(decline, []).extend(positions)
        for decline, positions in by_decline.items():
            if positions:
                yield decline, tuple(map(pack.kernels.__getitem__, sorted(positions)))


def _unusable(kernel_filter: KernelFilter, query: Query) -> Decline | None:
    pack = kernel_filter.pack
    if missing := [symbol for symbol in pack.symbols if not natives.is_registered(symbol)]:
        return Decline(f'the native symbol "{missing[0]}" is not registered')
    if not pack.kernels:
        return Decline("the pack has no usable kernel", str(pack.kdp.place))
    if not kernel_filter.for_arch:
        return Decline(f"it has no kernel for {query.target.arch}", str(pack.kdp.place / "arch"))
    if not kernel_filter.for_arch & kernel_filter.with_code:
        return Decline("the source of its kernels is missing", str(pack.kdp.place))
    return pack.graph_conditions.first_unmet([query.graph])


def _unbound(kernel_filter: KernelFilter, query: Query) -> Decline:
    pack, search = kernel_filter.pack, kernel_filter.search(query)
    if kernel_filter.native_symbols(query) is None:
        return Decline(f'the native graph match "{pack.native_graph_match}" said no')
    key = _unbound, pack.pattern
    if key in query.shared:
        return Decline(query.shared[key])
    assignments = list(kernel_filter.assignments(query, search))
    if search.is_capped or not assignments:
        if not search.is_capped and any(True for _ in kernel_filter.search(query)):
            return Decline("the graph lacks the node that a run-time knob sets")
        if not search.is_capped:
            # Packs with this pattern miss alike, and on a large graph the search is most of the work.
            query.shared[key] = search.miss
        return Decline(search.miss)
    clauses = [clause for clause in pack.clauses if not clause.kernel_fields]
    native = Decline(f'the native matcher "{kernel_filter.native_refusal(assignments[0], None)}" said no')
    return nearest_miss(clauses, assignments) or native


def _kernel_declines(
    kernel_filter: KernelFilter, query: Query, binding: Binding
) -> Iterator[tuple[Decline, Sequence[int]]]:
    """Declines with the positions of their kernels in the pack. A bitset for each could take quadratic memory."""
    pack, everyone = kernel_filter.pack, range(len(kernel_filter.pack.kernels))
    for_other_archs = (1 << len(everyone)) - 1 & ~kernel_filter.for_arch
    yield Decline(f"not the kernel for {query.target.arch}"), members(everyone, for_other_archs)
    yield Decline("the source is missing"), members(everyone, kernel_filter.for_arch & ~kernel_filter.with_code)
    alive: Sequence[int] = members(everyone, kernel_filter.for_arch & kernel_filter.with_code)
    tests: list[Expr | Condition] = [clause for clause in pack.clauses if clause.kernel_fields]
    for test in tests + ([] if query.graph.writes_nothing else [*pack.dispatch.limits]):
        clause = test.test if isinstance(test, Condition) else test
        numbers = kernel_filter.class_numbers(clause.kernel_fields)
        classes: dict[int, list[int]] = defaultdict(list)
        for position in reversed(alive):
            classes[numbers[position]].append(position)
        failed = set()
        for number, positions in classes.items():
            evaluate = Interpreter(binding, pack.kernels[positions[0]].metadata)
            if not evaluate(clause):
                failed.add(number)
                yield test.decline(evaluate) if isinstance(test, Condition) else explain(clause, evaluate), positions
        if failed:
            alive = [position for position in alive if numbers[position] not in failed]
    causes = kernel_filter.refusals(query, binding, [pack.kernels[position] for position in alive])
    for position in alive:
        if cause := causes.get(pack.kernels[position]):
            yield Decline(cause), [position]
    # This comes last, so that nobody is told to allow kernels which would then decline.
    if names := query.not_allowed(pack):
        options = " ".join(f"--allow {name}" for name in names)
        cause = f"it relaxes accuracy, and is offered only with {options}, or allow={show(tuple(names))} in Python"
        withheld = [position for position in alive if pack.kernels[position] not in causes]
        yield Decline(cause, str(pack.kdp.place / "relaxations")), withheld
