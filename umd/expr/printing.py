"""Expressions in infix form, with the operators that their author wrote, and values as messages show them."""

from typing import Any

from umd.expr.operators import OPERATORS
from umd.expr.tree import Expr
from umd.expr.types import NODE, TENSOR, class_of
from umd.files.diagnostics import quoted

_CONVERSIONS = ("narrowed", "as_float", "as_float32", "as_whole")
_REDUCTIONS = {"reduce_+": "sum", "reduce_*": "product", "reduce_min": "min", "reduce_max": "max"}
_TIGHTEST = 9


def show(value: Any) -> str:
    if class_of(value) in TENSOR | NODE:
        return f"{type(value).__name__.lower()} {quoted(value.name)}"
    return "unknown" if value is None else quoted(value)


def infix(expr: Expr, tighter_than: int = 0) -> str:
    op, args = expr.as_written
    if expr.label or op == "constant":
        return expr.label or show(expr.value)
    if op in _CONVERSIONS:
        return infix(args[0], tighter_than)
    if op == "field":
        return f"{infix(args[0], _TIGHTEST)}.{expr.value}"
    if op in ("!", "!!", "-") and len(args) == 1:
        return op + infix(args[0], _TIGHTEST)
    if op in OPERATORS and (precedence := OPERATORS[op].precedence):
        text = f" {op} ".join(infix(arg, precedence) for arg in args)
        return text if precedence > tighter_than else f"({text})"
    arguments = ", ".join(map(infix, args))
    return f"[{arguments}]" if op == "list" else f"{_REDUCTIONS.get(op, op)}({arguments})"
