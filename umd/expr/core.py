"""The core language: the closed set of operations that back ends handle, and what each one means.

An operation gives a value of its node's type, or is unknown. These rules hold in every back end:

- An operation is unknown if any argument is, unless it is in `TOLERANT`.
- Arithmetic on Ints is exact, and arithmetic with a Float is in 64 bits, from left to right. An operation in
  `MAY_OVERFLOW` is unknown if its final result is not a 64-bit Int or a finite Float.
- No operation has an effect, so a back end may skip, share or reorder whatever does not change the result.
"""

import math
import operator
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from numbers import Real
from typing import Any, NoReturn

from umd.expr.types import ANY, class_of
from umd.float32 import round_to_float32

MIN_INT, MAX_INT = -(2**63), 2**63 - 1
MAX_LOOP_LENGTH = 64

# A strict meaning says "unknown" by raising one of these, as Python itself does for a zero divisor, an index out of
# range, a logarithm of zero, a field of an absent tensor or arithmetic on None.
UNKNOWN = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


def unknown() -> NoReturn:
    raise ArithmeticError


def in_range(number: float) -> float:
    fits = MIN_INT <= number <= MAX_INT if isinstance(number, int) else math.isfinite(number)
    return number if fits else unknown()


def _decided_by(decisive: bool, *values: bool | None) -> bool | None:
    if decisive in values:
        return decisive
    return None if None in values else not decisive


def _choose(*values: Any) -> Any:
    for condition, value in zip(values[:-1:2], values[1::2], strict=True):
        if condition is not False:
            return value if condition else None
    return values[-1]


def _equal(left: Any, right: Any) -> bool:
    return bool(left == right) if type(left) is type(right) or (_is_number(left) and _is_number(right)) else unknown()


def _is_number(value: Any) -> bool:
    return not isinstance(value, bool) and isinstance(value, Real)


def _add(first: float, *others: float) -> float:
    for number in others:  # sum() compensates from Python 3.12 on, and so would differ from a + b + c
        first += number
    return first


def _multiply(*numbers: float) -> float:
    product: float = 1
    for number in numbers:
        product *= number
        if type(product) is int and product.bit_length() > 1024:  # or each further step would take longer
            unknown()
    return product


def _product(items: tuple[int, ...]) -> float:
    return math.prod(items) if len(items) <= 16 else _multiply(*items)


def _remainder(dividend: int, divisor: int) -> int:
    magnitude = abs(dividend) % abs(divisor)
    return -magnitude if dividend < 0 else magnitude


def _power(base: float, exponent: float) -> float:
    if isinstance(base, int) and isinstance(exponent, int) and exponent >= 0:
        return unknown() if abs(base) > 1 and exponent > 64 else base**exponent  # type: ignore[no-any-return]
    return math.pow(base, exponent)


def _symbol(symbols: Mapping[str, Any], name: str, *steps: str | int) -> Any:
    """A value that native code bound, under the whole name or under a leading part of it."""
    while name not in symbols and steps:
        name += f"[{steps[0]}]" if isinstance(steps[0], int) else f".{steps[0]}"
        steps = steps[1:]
    value = symbols[name]
    for step in steps:
        if isinstance(step, int):
            value = value[step] if isinstance(value, list | tuple) else unknown()
        elif step.startswith("_"):
            unknown()
        else:
            attributes = getattr(value, "attributes", {})
            value = attributes[step] if step in attributes else getattr(value, step)
    value = tuple(value) if isinstance(value, list) else value
    return value if class_of(value) in ANY else unknown()


# Operations that read something. `Expr.value` says what, and whatever is missing or None is unknown.
#   constant  the value itself                   slot    an entry of the binding
#   field     a field of the argument            entry   an entry of the argument, which is a map
#   kernel    a field of the kernel's metadata   item, index   a loop's element, and its position
#   narrowed  the argument, if it turns out to have the node's type
READS = frozenset({"constant", "slot", "field", "entry", "kernel", "item", "index", "narrowed"})

# Operations that evaluate their second argument for each element of their first, and combine the results. They are
# unknown if any result is, or if there are more than MAX_LOOP_LENGTH elements. A loop's `value` is a small number, and
# an `item` or `index` reads the nearest enclosing loop with the same `value`, which need not be the innermost.
LOOPS: dict[str, Callable[[list[Any]], Any]] = {"map": tuple, "all": all}

# Operations that look at unknown arguments, which they take and give as None.
TOLERANT: dict[str, Callable[..., Any]] = {
    "let": lambda value: value,  # It marks a value that is worth computing only once, and reads no outer loop.
    "and": partial(_decided_by, False),
    "or": partial(_decided_by, True),
    "if": _choose,  # It takes pairs of a condition and a value, and then a last value.
    "present": lambda value: value is not None,
    "value_or_default": lambda value, fallback: fallback if value is None else value,
}

# Operations on known values. A zero divisor, an index out of range or a value outside the domain gives unknown.
STRICT: dict[str, Callable[..., Any]] = {
    # Where the type is not closed, "==" and "in" are unknown for values that turn out to be of different types.
    "!": operator.not_, "==": _equal, "in": lambda value, items: True in [_equal(value, item) for item in items],
    # These take two or more numbers.
    "<": lambda *numbers: all(a < b for a, b in pairwise(numbers)),
    "<=": lambda *numbers: all(a <= b for a, b in pairwise(numbers)),
    "+": _add, "*": _multiply, "min": min, "max": max,
    # These take two numbers.
    "-": operator.sub, "/": operator.truediv, "pow": _power,
    # These take two Ints.
    "%": _remainder, "floor_div": operator.floordiv, "ceil_div": lambda a, b: -(-a // b), "gcd": math.gcd,
    "divisible": lambda a, b: b != 0 and a % b == 0,
    # These take one number.
    "abs": abs, "log2": math.log2, "sqrt": math.sqrt, "as_float": float, "as_float32": round_to_float32,
    "as_whole": lambda number: int(number) if number == int(number) else unknown(),
    # These make or take an array. "at" also reads a constant map from strings to codes, and a graph's tensors by uid.
    "list": lambda *items: items, "at": operator.getitem, "tail": lambda items, start: items[start:], "length": len,
    "reduce_+": sum, "reduce_*": _product, "reduce_min": min, "reduce_max": max,
    # Here and in "tail", a negative bound counts from the end, and a bound past either end stops there.
    "slice": lambda items, start, stop: items[start:stop],
    # These take a string, a tensor and the map of native symbols.
    "before": lambda text, separator: text.partition(separator)[0],
    "has_layout": lambda tensor, order: tensor.has_layout(order),
    "symbol": _symbol,
}  # fmt: skip
MAY_OVERFLOW = {"+", "*", "-", "/", "pow", "floor_div", "ceil_div", "gcd", "abs", "log2", "as_whole"}
MAY_OVERFLOW |= {"reduce_+", "reduce_*"}

CORE = READS.union(LOOPS, TOLERANT, STRICT)
