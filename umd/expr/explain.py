"""Saying why a clause is not true: its infix form, and the values that it read."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from umd.expr.interpreter import Interpreter
from umd.expr.operators import OPERATORS
from umd.expr.tree import ARRAY, Expr, make
from umd.files.diagnostics import quoted, shortened
from umd.graph import Node, Tensor

_UNSEEN = ("narrowed", "as_float", "as_float32", "as_whole", "bounded")
_TIGHTEST = 9
_LONGEST_CLAUSE = 400
_MOST_VALUES = 20


class Decline(Struct, frozen=True):
    """`where` is a file and line. `clause` is in infix form; without one, `cause` says it all."""

    cause: str
    where: str = ""
    clause: str = ""
    values: tuple[tuple[str, str], ...] = ()

    @property
    def is_unknown(self) -> bool:
        return self.cause.startswith("is unknown")

    @property
    def detail(self) -> str:
        values = ", ".join(f"{reference} = {value}" for reference, value in self.values)
        return "   ".join(filter(None, [f"{self.clause} {self.cause}".strip(), values]))

    def __str__(self) -> str:
        return f"{self.where}: {self.detail}" if self.where else self.detail


def explain(clause: Expr, evaluate: Interpreter) -> Decline:
    """For a clause that is not true. It goes through `let` names, conjunctions and guards to the part that decided."""
    verdict, names = evaluate(clause), []
    while parts := _deciding_parts(clause):
        if clause.label:
            names.append(clause.label)
        clause = next(part for part in parts if evaluate(part) is verdict)
    cause = "is false" if verdict is False else "is unknown"
    read = {expr.label: expr for expr in _shown_values(clause) if expr.label and expr is not clause}
    values = tuple((label, show(evaluate(read[label]))) for label in islice(read, _MOST_VALUES))
    within = f" (in {', '.join(names)})" if names else ""
    return Decline(cause + within, str(clause.place or ""), shortened(infix(clause), _LONGEST_CLAUSE), values)


def show(value: Any) -> str:
    if isinstance(value, Tensor | Node):
        return f"{type(value).__name__.lower()} {quoted(value.name)}"
    return "unknown" if value is None else quoted(value)


def infix(expr: Expr, tighter_than: int = 0) -> str:
    if expr.label:
        return expr.label
    if expr.op == "constant":
        return show(expr.value)
    if expr.op in _UNSEEN:
        return infix(expr.args[0], tighter_than)
    if expr.op == "field":
        return f"{infix(expr.args[0], _TIGHTEST)}.{expr.value}"
    if expr.op in ("!", "!!", "-") and len(expr.args) == 1:
        return expr.op + infix(expr.args[0], _TIGHTEST)
    if (op := expr.op.removeprefix("open_")) in OPERATORS and (precedence := OPERATORS[op].precedence):
        text = f" {op} ".join(infix(arg, precedence) for arg in expr.args)
        return text if precedence > tighter_than else f"({text})"
    arguments = ", ".join(map(infix, expr.args[0].args if expr.op == "all_true" else expr.args))
    name = {"all_true": "all", "reduce_+": "sum", "reduce_*": "product"}.get(expr.op, expr.op.removeprefix("reduce_"))
    return f"[{arguments}]" if expr.op == "list" else f"{name}({arguments})"


def _deciding_parts(clause: Expr) -> Sequence[Expr]:
    if clause.op == "or":  # "absent, or else ..." fails for the reason that the rest does
        rest = [arg for arg in clause.args if arg.op != "not_present"]
        return rest if len(rest) == 1 else ()
    return clause.args if clause.op in ("let", "and") else ()


def _shown_values(expr: Expr) -> Iterator[Expr]:
    if not expr.is_reference:
        for index, arg in enumerate(expr.args):
            if expr.op == "has_layout" and index == 0 and arg.is_reference:
                yield from (_field(arg, name) for name in ("dims", "strides"))
            else:
                yield from _shown_values(arg)
    elif not expr.reads_item:
        yield expr


def _field(tensor: Expr, name: str) -> Expr:
    return replace(make("field", ARRAY, tensor, value=name), label=f"{tensor.label}.{name}")
