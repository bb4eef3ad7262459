"""The plainest back end. It explains verdicts, and is the oracle against which the others are tested."""

from collections.abc import Mapping
from typing import Any

from umd.expr.core import LOOPS, MAX_LOOP_LENGTH, MAY_OVERFLOW, STRICT, TOLERANT, UNKNOWN, in_range
from umd.expr.tree import Binding, Expr
from umd.expr.types import class_of

# A kernel's fields, which expressions read as `$kernel`.
Metadata = Mapping[str, Any]
# The index and the item of each enclosing loop, by the loop's number.
Elements = Mapping[int, tuple[int, int]]
NO_ELEMENTS: Elements = {}


class Interpreter:
    """An evaluator for one binding and kernel. Calling it gives an expression's value, or None for unknown."""

    def __init__(self, binding: Binding, kernel: Metadata | None = None) -> None:
        self._binding = binding
        self._kernel = kernel or {}
        self._values: dict[str, Any] = {}

    def value(self, expr: Expr, elements: Elements = NO_ELEMENTS) -> Any:
        if expr.reads_item:
            return self._evaluate(expr, elements)
        if expr.key not in self._values:
            self._values[expr.key] = self._evaluate(expr, elements)
        return self._values[expr.key]

    # Python calls a method much faster than an object, so the recursion goes through the method.
    __call__ = value

    def _evaluate(self, expr: Expr, elements: Elements) -> Any:
        if expr.op in LOOPS:
            items = self.value(expr.args[0], elements)
            if items is None or len(items) > MAX_LOOP_LENGTH:
                return None
            results = [self.value(expr.args[1], {**elements, expr.value: each}) for each in enumerate(items)]
            return None if None in results else LOOPS[expr.op](results)
        values = [self.value(arg, elements) for arg in expr.args]
        if expr.op in TOLERANT:
            return TOLERANT[expr.op](*values)
        try:
            return None if None in values else self._apply(expr, values, elements)
        except UNKNOWN:
            return None

    def _apply(self, expr: Expr, values: list[Any], elements: Elements) -> Any:
        match expr.op:
            case "constant":
                return expr.value
            case "slot":
                return self._binding[expr.value]
            case "field":
                return getattr(values[0], expr.value)
            case "entry":
                return values[0][expr.value]
            case "kernel":
                return self._kernel[expr.value]
            case "index" | "item":
                index, item = elements[expr.value]
                return index if expr.op == "index" else item
            case "narrowed":
                return values[0] if class_of(values[0]) in expr.type else None
        result = STRICT[expr.op](*values)
        return in_range(result) if expr.op in MAY_OVERFLOW else result
