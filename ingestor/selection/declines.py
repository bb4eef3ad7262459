"""Why packs and kernels do not apply. It takes the steps of a selection again, with the interpreter."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ingestor.loading.dispatch import Limit
from ingestor.loading.kernel import Kernel
from ingestor.selection import natives
from ingestor.selection.catalog import Catalog, Sieves
from ingestor.selection.filtering import Query, Sieve
from umd.expr import Binding, Decline, Expr, Interpreter, explain, show
from umd.matching.criteria import nearest_miss


class Declined(NamedTuple):
    """`kernels` is empty where the whole pack declined. `has_the_op` is false for a pack that is for other ops."""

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
    """For people. Packs for other ops come last, once for an engine and a cause, and only if asked for or alone."""
    near = [each for each in declined if each.has_the_op]
    if near and not other_ops:
        return near
    far: dict[tuple[str, Decline], Declined] = {}
    for each in declined:
        if not each.has_the_op:
            key = each.engine, each.decline
            far[key] = each._replace(pack=None) if key in far else each
    return near + list(far.values())


def explain_declines(query: Query, sieves: Sieves, catalogs: Sequence[Catalog]) -> Iterator[Declined]:
    # A query of its own, so that threads which explain one selection share nothing.
    query = Query(query.graph, query.target, query.knobs, query.max_workspace, query.allow)
    opcodes = {node.op for node in query.graph.nodes}
    for engine in sieves.engines:
        lacking = sorted(query.knobs.keys() - set(engine.knob_names))
        if not engine.packs:
            yield Declined(engine.name, None, Decline("the engine has no usable pack"))
        for pack in engine.packs:
            has_the_op = not pack.pattern.steps or not opcodes.isdisjoint(pack.pattern.steps[0].opcodes or ())
            if lacking and has_the_op:
                yield Declined(engine.name, None, Decline(f'the engine has no knob "{lacking[0]}"'))
                break
            for decline, kernels in pack_declines(sieves[pack], query):
                yield Declined(engine.name, pack.name, decline, kernels, has_the_op)
    for catalog in catalogs:
        if left_out := set(catalog.unfiltered) - set(catalog.candidates):
            names = [name for name in query.knobs if name in catalog.engine.field_knobs]
            settings = (
                f"{name} is set to {show(query.knobs[name])}, of {show(catalog.knobs[name].values)}" for name in names
            )
            kernels = tuple(each.definition for each in catalog.unfiltered if each in left_out)
            yield Declined(catalog.engine.name, None, Decline(f"the knob {'; '.join(settings)}"), kernels)


def pack_declines(sieve: Sieve, query: Query) -> Iterator[tuple[Decline, tuple[Kernel, ...]]]:
    pack, binding = sieve.pack, None
    decline = _unusable(sieve, query)
    if not decline:
        binding = sieve.bind(query)
        decline = _unbound(sieve, query) if binding is None else None
    if binding is not None and (cause := sieve.broken_promise(binding)):
        decline = Decline(cause, str(pack.dispatch.place))
    if decline:
        yield decline, ()
    elif binding is not None:
        by_decline: dict[Decline, int] = {}
        for decline, bits in _kernel_declines(sieve, query, binding):
            by_decline[decline] = by_decline.get(decline, 0) | bits
        yield from ((decline, sieve.kernels(bits)) for decline, bits in by_decline.items() if bits)


def _unusable(sieve: Sieve, query: Query) -> Decline | None:
    pack = sieve.pack
    if missing := [symbol for symbol in pack.symbols if not natives.is_registered(symbol)]:
        return Decline(f'the native symbol "{missing[0]}" is not registered')
    if not pack.kernels:
        return Decline("the pack has no usable kernel", str(pack.kdp.place))
    if not sieve.for_arch:
        return Decline(f"it has no kernel for {query.target.arch}", str(pack.kdp.place / "arch"))
    if not sieve.for_arch & sieve.with_code:
        return Decline("the source of its kernels is missing", str(pack.kdp.place))
    return pack.gate.refusal(query.graph)


def _unbound(sieve: Sieve, query: Query) -> Decline:
    pack, search = sieve.pack, sieve.search(query)
    if sieve.native_symbols(query) is None:
        return Decline(f'the native graph match "{pack.native_graph_match}" said no')
    key = _unbound, pack.pattern
    if key in query.shared:
        return Decline(query.shared[key])
    assignments = list(sieve.assignments(query, search))
    if search.is_capped or not assignments:
        if not search.is_capped and any(True for _ in sieve.search(query)):
            return Decline("the graph lacks the node that a run-time knob sets")
        if not search.is_capped:
            # Packs with this pattern miss alike, and on a large graph the search is most of the work.
            query.shared[key] = search.miss
        return Decline(search.miss)
    clauses = [clause for clause in pack.clauses if not clause.kernel_fields]
    native = Decline(f'the native matcher "{sieve.native_refusal(assignments[0], None)}" said no')
    return nearest_miss(clauses, assignments) or native


def _kernel_declines(sieve: Sieve, query: Query, binding: Binding) -> Iterator[tuple[Decline, int]]:
    pack, alive = sieve.pack, sieve.for_arch & sieve.with_code
    yield Decline(f"not the kernel for {query.target.arch}"), (1 << len(pack.kernels)) - 1 & ~sieve.for_arch
    yield Decline("the source is missing"), sieve.for_arch & ~sieve.with_code
    tests: list[Expr | Limit] = [clause for clause in pack.clauses if clause.kernel_fields]
    for test in tests + ([] if query.launches_nothing else [*pack.dispatch.limits]):
        clause = test.test if isinstance(test, Limit) else test
        classes, pending = sieve.classes(clause.kernel_fields), alive
        while pending:
            metadata, others = classes[pending.bit_length() - 1]
            evaluate = Interpreter(binding, metadata)
            if not evaluate(clause):
                yield _broken(test, evaluate) if isinstance(test, Limit) else explain(clause, evaluate), alive & ~others
                alive &= others
            pending &= others
    kernels = sieve.kernels(alive)
    causes = {kernel: sieve.native_refusal(binding, kernel) for kernel in kernels}
    causes = {kernel: f'the native matcher "{symbol}" said no' for kernel, symbol in causes.items() if symbol}
    if query.max_workspace is not None and not query.launches_nothing:
        accepted = [kernel for kernel in kernels if kernel not in causes]
        for kernel, size in zip(accepted, sieve.workspace_bytes(binding, accepted), strict=True):
            if size > query.max_workspace:
                causes[kernel] = f"it needs {size:,} bytes of workspace, and the cap is {query.max_workspace:,}"
    for cause in dict.fromkeys(causes.values()):
        yield Decline(str(cause)), sieve.bits(lambda kernel: causes.get(kernel) == cause)  # noqa: B023
    # This comes last, so that nobody is told to allow kernels which would then decline.
    if names := query.not_allowed(pack):
        options = " ".join(f"--allow {name}" for name in names)
        cause = f"it relaxes accuracy, and is offered only with {options}, or allow={show(tuple(names))} in Python"
        yield Decline(cause, str(pack.kdp.place / "relaxations")), alive & sieve.bits(lambda each: each not in causes)


def _broken(limit: Limit, evaluate: Interpreter) -> Decline:
    return Decline(limit.cause.format(*(show(evaluate(expr)) for expr in limit.shown)), str(limit.place))
