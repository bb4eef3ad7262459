"""A UDD's formulas: checked at load, tested before a kernel is offered, and worked out for its recipe."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ingestor import recipe
from ingestor.loading.formats import (
    SOLE_LAUNCH_KEYS,
    Argument,
    Extent,
    FromExpr,
    FromStride,
    FromTensor,
    NamedLaunch,
    PointerArgument,
    PreparedArgument,
    ScalarArgument,
    TailArgument,
    TensorMapArgument,
    Udd,
    WorkspaceArgument,
)
from ingestor.loading.kernel import SOLE_LAUNCH
from ingestor.loading.limits import Limits, as_whole
from ingestor.loading.tensor_maps import MapFormulas, map_formulas
from ingestor.loading.tensors import TensorUse, constant_as, is_output
from umd.expr import ARRAY, BOOL, INT, NUMBER, TENSOR, Checker, Expr, Interpreter
from umd.expr.tree import GRAPH_SLOT, constant, make, slot
from umd.expr.types import NODE
from umd.files.diagnostics import Place
from umd.files.documents import Expression
from umd.graph import Tensor
from umd.graph.fields import read_tensor_field
from umd.matching.pattern import TailSlots

# The prepared memory starts this far into the workspace, or a multiple of it, and so is as well aligned.
_PREPARED_ALIGNMENT = 256


class ArgumentFormula(NamedTuple):
    """One argument. Where `uid` is known, it names the tensor that is passed. A scalar or a tail is `value`."""

    written: Argument
    uid: Expr = constant(None)
    value: Expr = constant(None)
    layout: MapFormulas | None = None


class LaunchFormulas(NamedTuple):
    name: str
    when: Expr
    grid: tuple[Expr, ...]
    block: tuple[Expr, ...]
    shared_mem_bytes: Expr
    arguments: list[ArgumentFormula]
    prepares: bool
    starts_early: bool


class Dispatch:
    """A UDD in the scope of one pack."""

    def __init__(self, udd: Udd, place: Place, checker: Checker, tail: TailSlots | None) -> None:
        self.place, self._tail = place, tail
        self.limits = Limits(checker.scope)
        self.tensors: list[TensorUse] = []
        # Pairs of an output and an input that may share memory. A pair counts only where both uids are known.
        self.in_place_uids: list[tuple[Expr, Expr]] = []
        self._checker = checker
        self.workspace_bytes = self._whole(udd.workspace_bytes, place / "workspace_bytes")
        self.limits.add_workspace(self.workspace_bytes, place)
        self.prepared_bytes = self._whole(udd.prepared_bytes, place / "prepared_bytes")
        # The tensors that the preparing launches take.
        self.prepared_from: list[tuple[Expr, Place]] = []
        if udd.prepared_bytes:
            self._append_prepared_memory()
        written = [(launch, place / "launches" / index) for index, launch in enumerate(udd.launches or ())]
        if udd.grid and udd.block and udd.args_signature is not None:
            keys = {key: getattr(udd, key) for key in SOLE_LAUNCH_KEYS}
            written.append((NamedLaunch(name=SOLE_LAUNCH, **keys), place))
        self.formulas = [self._launch(*each) for each in written]

    @property
    def launch_names(self) -> list[str]:
        return [launch.name for launch in self.formulas]

    def launches(
        self, evaluate: Interpreter, code: Mapping[str, recipe.Source | recipe.CodeObject]
    ) -> Iterator[recipe.Launch]:
        for launch in self.formulas:
            if evaluate(launch.when):
                grid, block = tuple(map(evaluate, launch.grid)), tuple(map(evaluate, launch.block))
                arguments = tuple(_argument(each, evaluate) for each in launch.arguments)
                shared = evaluate(launch.shared_mem_bytes)
                yield recipe.Launch(code[launch.name], grid, block, shared, arguments, launch.starts_early)

    def in_place(self, evaluate: Interpreter) -> frozenset[tuple[int, int]]:
        pairs = ((evaluate(output), evaluate(other)) for output, other in self.in_place_uids)
        return frozenset(pair for pair in pairs if None not in pair)

    def preparing(self, evaluate: Interpreter) -> int:
        return sum(launch.prepares and bool(evaluate(launch.when)) for launch in self.formulas)

    def _append_prepared_memory(self) -> None:
        step = constant(_PREPARED_ALIGNMENT)
        start = make("*", INT, make("ceil_div", INT, self.workspace_bytes, step), step)
        self.workspace_bytes = _named(make("+", INT, start, self.prepared_bytes))
        for size in self.prepared_bytes, self.workspace_bytes:
            self.limits.add_workspace(size, self.place, "prepared_bytes")

    def _launch(self, launch: NamedLaunch, place: Place) -> LaunchFormulas:
        self.limits.when = constant(True)
        when = self._checker.check(launch.when, place / "when", BOOL)
        if when.op != "constant":
            self.limits.add(make("present", BOOL, when), '"when" is {}', (when,), place / "when")
        self.limits.when = when
        grid, block = self._extent(launch.grid, place / "grid"), self._extent(launch.block, place / "block")
        shared = self._whole(launch.shared_mem_bytes, place / "shared_mem_bytes")
        self.limits.add_launch(grid, block, shared, place)
        signature, known = enumerate(launch.args_signature), len(self.tensors)
        arguments = [self._formula(each, place / "args_signature" / index) for index, each in signature]
        for tensor, _ in self.tensors[known:] if launch.prepares else ():
            self.prepared_from.append((tensor, place / "args_signature"))
            is_input = make("!", BOOL, make("value_or_default", BOOL, is_output(tensor), constant(False)))
            cause, uid = "a launch that prepares takes uid {}, which is an output", read_tensor_field(tensor, "uid")
            self.limits.add(is_input, cause, (uid,), place / "args_signature")
        return LaunchFormulas(launch.name, when, grid, block, shared, arguments, launch.prepares, launch.starts_early)

    def _extent(self, extent: Extent, place: Place) -> tuple[Expr, ...]:
        return tuple(self._whole(getattr(extent, axis), place / axis) for axis in "xyz")

    def _whole(self, written: Expression, place: Place) -> Expr:
        return _named(as_whole(self._checker.check(written, place, NUMBER)))

    def _tensor(self, reference: str, place: Place) -> Expr:
        tensor = self._checker.check(reference, place, TENSOR)
        if tensor.kernel_fields:
            return self._checker.refuse(place, "which tensor is passed cannot depend on $kernel")
        return tensor

    def _formula(self, argument: Argument, place: Place) -> ArgumentFormula:
        if isinstance(argument, WorkspaceArgument | PreparedArgument):
            return ArgumentFormula(argument)
        if isinstance(argument, TailArgument):
            if self._tail:
                return ArgumentFormula(argument, value=slot(self._tail.slot, NODE))
            self._checker.refuse(place / "kind", 'the pattern has no node with "kind": "tail"')
            return ArgumentFormula(argument)
        source, where = argument.source, place / "source"
        if isinstance(argument, TensorMapArgument):
            tensor = self._tensor(argument.source.ref, where / "ref")
            self.tensors.append(TensorUse(tensor))
            layout = map_formulas(argument, tensor, place, self._checker, self.limits)
            return ArgumentFormula(argument, read_tensor_field(tensor, "uid"), layout=layout)
        if isinstance(argument, PointerArgument):
            others = [self._tensor(other, place / "in_place" / index) for index, other in enumerate(argument.in_place)]
            tensor = self._tensor(argument.source.ref, where / "ref")
            self.tensors.append(TensorUse(tensor))
            uid = read_tensor_field(tensor, "uid")
            self.in_place_uids += [(uid, read_tensor_field(other, "uid")) for other in others]
            return ArgumentFormula(argument, uid)
        if argument.length and (not isinstance(source, FromExpr) or argument.type == "f32"):
            self._checker.refuse(place / "length", '"length" passes an IntArray "from": "expr", as whole numbers')
            return ArgumentFormula(argument)
        if isinstance(source, FromTensor):
            tensor = self._tensor(source.ref, where / "ref")
            self.tensors.append(TensorUse(tensor, argument.type))
            by_value, uid = (read_tensor_field(tensor, name) for name in ("is_runtime_pass_by_value", "uid"))
            uid = make("if", INT, by_value, uid, constant(None))
            return ArgumentFormula(argument, uid, constant_as(tensor, argument.type))
        if isinstance(source, FromExpr):
            value = self._checker.check(source.expr, where / "expr", ARRAY if argument.length else NUMBER | BOOL)
        else:
            field = "strides" if isinstance(source, FromStride) else "dims"
            items = make("field", ARRAY, self._tensor(source.ref, where / "ref"), value=field)
            value = make("at", INT, items, constant(source.axis))
        return ArgumentFormula(argument, value=self._fitted(argument, value, place))

    def _fitted(self, argument: ScalarArgument, value: Expr, place: Place) -> Expr:
        if value.type == BOOL:
            value = make("if", INT, value, constant(1), constant(0))
        value = _named(value if argument.type == "f32" or argument.length else as_whole(value))
        self.limits.add_scalar(argument.name, argument.type, value, place, argument.length)
        return value


def _named(value: Expr) -> Expr:
    """The value as a `let`, so that it is computed once however many limits read it."""
    return make("let", value.type, value) if value.args else value


def _side(tensor: Tensor) -> recipe.Pointer | recipe.RuntimeScalar:
    if tensor.is_runtime_pass_by_value:
        return recipe.RuntimeScalar("side", "f32", tensor.uid)
    return recipe.Pointer("side", tensor.uid)


def _argument(formula: ArgumentFormula, evaluate: Interpreter) -> recipe.Argument:
    written, uid = formula.written, evaluate(formula.uid)
    if isinstance(written, WorkspaceArgument):
        return recipe.Workspace(written.name)
    if isinstance(written, TensorMapArgument):
        return recipe.TensorMap(written.name, uid, recipe.MapLayout(*map(evaluate, formula.layout or ())))
    if isinstance(written, PreparedArgument):
        return recipe.Prepared(written.name)
    if isinstance(written, PointerArgument):
        return recipe.Pointer(written.name, uid)
    if isinstance(written, TailArgument):
        sides = evaluate(formula.value).sides_in(evaluate(slot(GRAPH_SLOT)))
        return recipe.Sides(written.name, tuple(map(_side, sides)))
    if uid is not None:
        return recipe.RuntimeScalar(written.name, written.type, uid)
    value = evaluate(formula.value)
    if isinstance(value, tuple):
        return recipe.Scalar(written.name, written.type, value + (0,) * ((written.length or 0) - len(value)))
    return recipe.Scalar(written.name, written.type, float(value) if written.type == "f32" else int(value))
