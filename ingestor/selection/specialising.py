"""Working out a chosen kernel's defines and launches for the graph that it matched."""

from typing import Any

from ingestor.loading.kernel import Kernel
from ingestor.loading.pack import Pack
from ingestor.loading.sources import Code
from ingestor.recipe import CodeObject, Recipe, Source
from ingestor.selection import natives
from umd.expr import Binding, Expr, Interpreter
from umd.expr.tree import GRAPH_SLOT
from umd.files.errors import UkdError


def make_recipe(pack: Pack, binding: Binding, kernel: Kernel) -> Recipe:
    engine, graph = pack.engine.name, binding[GRAPH_SLOT]
    if graph.writes_nothing:
        return Recipe(engine, kernel.name, graph, ())
    for code in kernel.code.values():
        if code.path is None:
            raise UkdError(f"{kernel.name} cannot be launched here: only hipDNN's build makes {code.kind} kernels")
    if pack.udd.descriptor.dispatch_symbol:
        built = built_natively(pack, binding, kernel)
        launches = tuple(built.launches)
        return Recipe(engine, kernel.name, graph, launches, built.workspace_bytes, built.in_place, pack.relaxations)
    evaluate, dispatch = Interpreter(binding, kernel.metadata), pack.dispatch
    return Recipe(
        engine,
        kernel.name,
        graph,
        tuple(dispatch.launches(evaluate, _sources(pack, kernel, evaluate))),
        evaluate(dispatch.workspace_bytes),
        dispatch.in_place(evaluate),
        pack.relaxations,
        dispatch.preparing(evaluate),
        evaluate(dispatch.prepared_bytes),
    )


def built_natively(pack: Pack, binding: Binding, kernel: Kernel) -> natives.Launches:
    symbol = str(pack.udd.descriptor.dispatch_symbol)
    sources = _sources(pack, kernel, Interpreter(binding, kernel.metadata))
    built = natives.call(symbol, natives.Problem(pack.checker, binding, kernel.metadata), sources)
    if not isinstance(built, natives.Launches):
        raise UkdError(f'the plan builder "{symbol}" must return Launches, not {type(built).__name__}')
    return built


def _sources(pack: Pack, kernel: Kernel, evaluate: Interpreter) -> dict[str, Source | CodeObject]:
    return {
        name: CodeObject(code.path, code.entry)
        if code.kind == "hsaco"
        else Source(code.path, code.entry, _defines(pack, code, evaluate), code.flags)
        for name, code in kernel.code.items()
        if code.path
    }


def _defines(pack: Pack, code: Code, evaluate: Interpreter) -> tuple[tuple[str, Any], ...]:
    """The defines' values, less the unknown ones. The kernel's win over the pack's, and those over the engine's."""
    written = {**pack.defines, **code.defines}
    values = {name: evaluate(value) if isinstance(value, Expr) else value for name, value in written.items()}
    return tuple((name, value) for name, value in values.items() if value is not None)
