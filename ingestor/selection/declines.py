"""Why packs and kernels do not apply. Selection gives the verdicts, and the interpreter finds their causes."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from ingestor.loading.engine import Engine
from ingestor.loading.kernel import Kernel
from ingestor.loading.pack import Pack
from ingestor.selection import natives
from ingestor.selection.bitsets import members
from ingestor.selection.filtering import KernelFilter, Query, Verdict
from umd.expr import Binding, Decline, Expr, Interpreter, explain, show
from umd.expr.tree import GRAPH_SLOT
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
            has_the_op = pack.is_for(opcodes)
            # The engine's packs for this arch say more about a graph of other ops than one for another arch can.
            if not (has_the_op or index[pack].for_arch) and any(index[each].for_arch for each in engine.packs):
                continue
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
    """Each decline with its kernels, or with none where the whole pack declined."""
    pack, verdict = kernel_filter.pack, kernel_filter.apply(query)
    if verdict.failed is None:
        yield from (each for each in _kernel_declines(kernel_filter, query, verdict) if each[1])
    elif verdict.failed == "pack":
        yield _unusable(kernel_filter, query.target.arch), ()
    elif verdict.failed == "pattern":
        yield _unbound(kernel_filter, query), ()
    else:
        conditions = pack.graph_conditions if verdict.failed == "graph" else pack.tensor_conditions
        decline = conditions.first_unmet(verdict.binding or [query.graph])
        assert decline
        yield decline, ()


def _unusable(kernel_filter: KernelFilter, arch: str) -> Decline:
    pack = kernel_filter.pack
    if missing := [symbol for symbol in pack.symbols if not natives.is_registered(symbol)]:
        return Decline(f'the native symbol "{missing[0]}" is not registered')
    if not pack.kernels:
        return Decline("the pack has no usable kernel", str(pack.kdp.place))
    if not kernel_filter.for_arch:
        return Decline(f"it has no kernel for {arch}", str(pack.kdp.place / "arch"))
    return Decline("the source of its kernels is missing", str(pack.kdp.place))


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
    kernel_filter: KernelFilter, query: Query, verdict: Verdict
) -> Iterator[tuple[Decline, tuple[Kernel, ...]]]:
    pack, for_arch, usable = kernel_filter.pack, kernel_filter.for_arch, kernel_filter.usable
    everyone = (1 << len(pack.kernels)) - 1
    yield Decline(f"not the kernel for {query.target.arch}"), members(pack.kernels, everyone & ~for_arch)
    yield Decline("the source is missing"), members(pack.kernels, for_arch & ~usable)
    for decline, blocks in _first_failures(kernel_filter, verdict.binding, usable & ~verdict.passed).items():
        yield decline, sum((kernel_filter.kernels(blocks[start], start) for start in sorted(blocks)), ())
    by_cause = defaultdict(list)
    for kernel in filter(verdict.refused.__contains__, pack.kernels if verdict.refused else ()):
        by_cause[verdict.refused[kernel]].append(kernel)
    yield from ((Decline(cause), tuple(kernels)) for cause, kernels in by_cause.items())
    # This comes last, so that nobody is told to allow kernels which would then decline.
    if names := query.not_allowed(pack):
        options = " ".join(f"--allow {name}" for name in names)
        cause = f"it relaxes accuracy, and is offered only with {options}, or allow={show(tuple(names))} in Python"
        yield Decline(cause, str(pack.kdp.place / "relaxations")), kernel_filter.kernels(verdict.alive)


def _first_failures(kernel_filter: KernelFilter, binding: Binding, pending: int) -> dict[Decline, dict[int, int]]:
    """The first test that each of these kernels fails. A decline has a bitset for each block, under its start."""
    clauses, limits = kernel_filter.kernel_tests(binding[GRAPH_SLOT].writes_nothing)
    tests: list[tuple[Expr, Callable[[Interpreter], Decline]]] = [(each, partial(explain, each)) for each in clauses]
    tests += [(limit.test, limit.decline) for limit in limits]
    failures: dict[Decline, dict[int, int]] = defaultdict(lambda: defaultdict(int))
    for test, why in tests:
        if not pending:
            break
        failed: dict[int, int] = defaultdict(int)
        for metadata, start, bits in kernel_filter.classes(test.kernel_fields).split(pending):
            evaluate = Interpreter(binding, metadata)
            if not evaluate(test):
                failures[why(evaluate)][start] |= bits
                failed[start] |= bits
        pending -= sum(bits << start for start, bits in failed.items())
    return failures
