"""Expressions as infix that parses back to them, with the operators that their author wrote, and values in messages."""

import json
from typing import Any

from umd.expr.operators import COMPARISON, CONDITIONAL, NEGATION, NOT, OPERATORS, TIGHTEST
from umd.expr.tree import Expr
from umd.expr.types import NODE, NUMBER, TENSOR, class_of
from umd.files.diagnostics import quoted

# Messages cut a clause here, so no more of a text is printed either.
LONGEST_CLAUSE = 400

_CONVERSIONS = ("narrowed", "as_float", "as_float32", "as_whole")
_SPELLINGS = {
    "reduce_+": "sum", "reduce_*": "product", "reduce_min": "min", "reduce_max": "max", "length": "len",
    "floor_div": "//", "pow": "**", "!!": "bool", "some": "any",
}  # fmt: skip


def show(value: Any) -> str:
    if class_of(value) in TENSOR | NODE:
        return f"{type(value).__name__.lower()} {quoted(value.name)}"
    return "unknown" if value is None else quoted(value)


def infix(expr: Expr, tighter_than: int = 0) -> str:
    text, precedence = _printed(expr)
    return text if precedence > tighter_than else f"({text})"


def _printed(expr: Expr) -> tuple[str, int]:
    """The text, and how tightly it binds."""
    op, args = expr.as_written
    if expr.label or op == "constant":
        text = expr.label or _literal(expr.value)
        return text, NEGATION if text[0] == "-" else TIGHTEST
    if op in _CONVERSIONS or (op in ("and", "or") and len(args) == 1):
        return _printed(args[0])
    match op, args:
        case "field", [owner]:
            return f"{_operand(owner)}.{expr.value}", TIGHTEST
        case "at", [items, index]:
            return f"{_operand(items)}[{infix(index)}]", TIGHTEST
        case "slice", [items, start, *stop]:
            return f"{_operand(items)}[{infix(start)}:{''.join(map(infix, stop))}]", TIGHTEST
        case "!", [test] if test.as_written[0] == "in" and not test.label:
            return " not in ".join(infix(side, COMPARISON) for side in test.args), COMPARISON
        case "!", [test]:
            return f"not {infix(test, COMPARISON)}", NOT
        case "-", [number]:
            is_literal = number.op == "constant" and number.type <= NUMBER and not number.label
            return f"-({infix(number)})" if is_literal else f"-{_operand(number)}", NEGATION
        case "if", _:
            *parts, last = (infix(arg, CONDITIONAL) for arg in args)
            ways = (f"{value} if {condition} else " for condition, value in zip(parts[::2], parts[1::2], strict=True))
            return "".join(ways) + last, CONDITIONAL
        case "all" | "some" | "none" | "map", [items, body, target]:
            loop = f"{infix(body)} for {target.label} in {infix(items, CONDITIONAL)}"
            return f"[{loop}]" if op == "map" else f"{_SPELLINGS.get(op, op)}({loop})", TIGHTEST
    name = _SPELLINGS.get(op, op)
    if op in OPERATORS and (precedence := OPERATORS[op].precedence):
        return f" {name} ".join(infix(arg, precedence) for arg in args), precedence
    arguments = ", ".join(map(infix, args))
    return f"[{arguments}]" if op == "list" else f"{name}({arguments})", TIGHTEST


def _operand(expr: Expr) -> str:
    return infix(expr, TIGHTEST - 1)


def _literal(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, str):
        return json.dumps(value[:LONGEST_CLAUSE], ensure_ascii=False)
    return repr(value) if isinstance(value, int | float) else show(value)
