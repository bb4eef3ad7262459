"""A model's inputs, checked and lowered. Training and ranking both compute them here."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from uhd.errors import ModelError
from uhd.models.format import Encoding
from umd.expr import (
    BOOL,
    INT,
    NUMBER,
    STRING,
    Binding,
    Checker,
    Expr,
    Interpreter,
    Metadata,
    infix,
    lower_rows,
    lower_values,
    references,
    show,
)
from umd.expr.expansion import expand
from umd.expr.lowering import LoweredFunctions, Rows, Values
from umd.expr.parsing import escaped
from umd.expr.tokens import is_infix
from umd.expr.tree import constant, make, walk
from umd.files.diagnostics import Place
from umd.files.documents import Expression
from umd.lazy import lazy

Row = tuple[float, ...]


def check_feature(checker: Checker, written: Expression, place: Place, encoding: Encoding) -> Expr:
    """A number or a Bool. A string becomes its code, and is unknown if it has none."""
    if isinstance(reference := expand(written) if is_infix(written) else written, str) and reference in encoding:
        return make("at", INT, constant(encoding[reference]), checker.check(written, place, STRING))
    return checker.check(written, place, NUMBER | BOOL)


def literal(value: Any) -> Expression:
    """A value as an expression writes it, so that text is never read as a reference or as infix."""
    if isinstance(value, tuple):
        return list(value)
    return escaped(value) if isinstance(value, str) else value


def default_of(written: Expression) -> float | None:
    match written:
        case {"value_or_default": [_, int() | float() as default]}:
            return default
    return None


def is_one_of(kernels: Sequence[Metadata]) -> Expression:
    """A feature that is true for these kernels alone, since metadata is unique in an engine. None is no value."""

    def has(field: str, value: Any) -> Expression:
        if value is None:
            return {"not_present": f"$kernel.{field}"}
        return {"value_or_default": [{"==": [f"$kernel.{field}", literal(value)]}, False]}

    return {"or": [False, *({"and": [True, *map(has, kernel, kernel.values())]} for kernel in kernels)]}


def marks_kernels(written: Expression) -> bool:
    """Whether a feature is an `is_one_of`, by which training names the kernels that failed or were never verified."""
    match written:
        case {"or": [False, *_]}:
            return True
    return False


class FeatureSet:
    """Some of a model's inputs. `positions` says where each stands in the signature."""

    def __init__(self, exprs: Sequence[Expr], wanted: Callable[[Expr], object], lowered: LoweredFunctions) -> None:
        self.positions = [position for position, expr in enumerate(exprs) if wanted(expr)]
        self.exprs = [exprs[position] for position in self.positions]
        self._fields = sorted(frozenset[str]().union(*(expr.kernel_fields for expr in self.exprs)))
        self._lowered = lowered

    def values(self, binding: Binding) -> Row:
        row = self._lowered_values(binding, {})
        try:
            if not math.isnan(sum(row)):
                return row
        except TypeError:
            pass
        return self._known(row, binding, {})

    def rows(self, binding: Binding, kernels: Sequence[Metadata]) -> list[Row]:
        rows = self._lowered_rows(binding, kernels)
        try:
            if not math.isnan(sum(map(sum, rows))):
                return rows
        except TypeError:
            pass
        return [self._known(row, binding, kernel) for row, kernel in zip(rows, kernels, strict=True)]

    def why_unknown(self, kernel: Metadata) -> str | None:
        """Why the kernel has no value for one of these features, which must read nothing else."""
        try:
            self.rows([], [kernel])
        except ModelError as error:
            return str(error)
        return None

    def distinct(self, kernels: Sequence[Metadata]) -> tuple[list[Metadata], list[int]]:
        """One kernel for each distinct value of the fields that these features read, and which one each kernel is."""
        keys = [tuple(map(kernel.get, self._fields)) for kernel in kernels]
        examples = dict(zip(keys, kernels, strict=True))
        numbers = {key: number for number, key in enumerate(examples)}
        return list(examples.values()), [numbers[key] for key in keys]

    @lazy
    def _lowered_values(self) -> Values:
        return self._lowered(lower_values, self.exprs)

    @lazy
    def _lowered_rows(self) -> Rows:
        return self._lowered(lower_rows, self.exprs)

    def _known(self, row: Row, binding: Binding, kernel: Metadata) -> Row:
        for expr, value in zip(self.exprs, row, strict=True):
            if value is None or math.isnan(value):
                raise ModelError(_why_unknown(expr, Interpreter(binding, kernel)))
        return row


class Features:
    """A signature in one pack, split by what each feature reads, which decides how often it is worked out."""

    def __init__(self, exprs: Sequence[Expr], lowered: LoweredFunctions) -> None:
        self.every = FeatureSet(exprs, lambda expr: True, lowered)
        # The problem's features that read no `let` are alike in most packs, and so are lowered once.
        self.of_graph = FeatureSet(exprs, lambda expr: not expr.kernel_fields and not _reads_a_let(expr), lowered)
        self.of_pack = FeatureSet(exprs, lambda expr: not expr.kernel_fields and _reads_a_let(expr), lowered)
        self.of_kernel = FeatureSet(exprs, lambda expr: expr.kernel_fields and not expr.reads_problem, lowered)
        self.of_both = FeatureSet(exprs, lambda expr: expr.kernel_fields and expr.reads_problem, lowered)


def _reads_a_let(expr: Expr) -> bool:
    """A constant stands in for a `let` that the pack lacks."""
    return expr.op == "constant" or any(each.op == "let" for each in walk([expr]))


def _why_unknown(expr: Expr, evaluate: Interpreter) -> str:
    if expr.op == "at" and isinstance(expr.args[0].value, dict) and not expr.is_reference:
        expr = expr.args[1]
        if (category := evaluate(expr)) is not None:
            return f"{infix(expr)} is {show(category)}, which the model has not seen"
    unknown = [name for name, each in references([expr]).items() if name[1] != "_" and evaluate(each) is None]
    cause = f", as {unknown[-1]} is" if unknown and not expr.is_reference else ""
    return f"{infix(expr)} is unknown{cause}"
