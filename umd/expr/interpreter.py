"""What expressions mean, written plainly. It explains verdicts, and the lowering is tested against it."""

from collections.abc import Mapping
from typing import Any

from umd.expr.operators import EVERY_OPERATOR, UNKNOWN, in_range
from umd.expr.tree import Binding, Expr

# A kernel's fields, which expressions read as `$kernel`.
Metadata = Mapping[str, Any]


class Interpreter:
    """Call it with an expression for its value under one binding and kernel. None is unknown."""

    def __init__(self, binding: Binding, kernel: Metadata | None = None) -> None:
        self._binding = binding
        self._kernel = kernel or {}
        self._values: dict[str, Any] = {}

    def __call__(self, expr: Expr, element: tuple[int, int] = (0, 0)) -> Any:
        """`element` is the index and the item of the enclosing loop."""
        if expr.reads_item:
            return self._evaluate(expr, element)
        if expr.key not in self._values:
            self._values[expr.key] = self._evaluate(expr, element)
        return self._values[expr.key]

    def _evaluate(self, expr: Expr, element: tuple[int, int]) -> Any:
        if expr.op == "map":
            items = self(expr.args[0], element)
            if items is None:
                return None
            results = tuple(self(expr.args[1], each) for each in enumerate(items))
            return None if None in results else results
        values = [self(arg, element) for arg in expr.args]
        try:
            return self._apply(expr, values, element)
        except UNKNOWN:
            return None

    def _apply(self, expr: Expr, values: list[Any], element: tuple[int, int]) -> Any:
        known = [value is not None for value in values]
        match expr.op:
            case "constant":
                return expr.value
            case "let":
                return values[0]
            case "slot":
                return self._binding[expr.value]
            case "kernel":
                return self._kernel[expr.value]
            case "index":
                return element[0]
            case "item":
                return element[1]
            case "and":
                return False if False in values else True if all(known) else None
            case "or":
                return True if True in values else False if all(known) else None
            case "if":
                for condition, value in zip(values[:-1:2], values[1::2], strict=True):
                    if condition is not False:
                        return value if condition else None
                return values[-1]
            case "present":
                return all(known)
            case "not_present":
                return not any(known)
            case "value_or_default":
                return values[0] if known[0] else values[1]
            case _ if not all(known):
                return None
            case "field":
                return getattr(values[0], expr.value)
            case "entry":
                return values[0][expr.value]
        operator = EVERY_OPERATOR[expr.op]
        assert operator.meaning
        result = operator.meaning(*values)
        return in_range(result) if operator.may_overflow else result
