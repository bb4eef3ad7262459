"""The operator table. Checking, lowering, interpreting, explaining and the manual all read it."""

import math
import operator
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any, NoReturn

from msgspec import Struct

from umd.expr.tree import (
    ANY,
    ARRAY,
    BOOL,
    FLOAT,
    INT,
    MAX_LOOP_LENGTH,
    NUMBER,
    STRING,
    TENSOR,
    VALUE,
    Type,
)
from umd.graph.numbers import round_to_float32

MIN_INT, MAX_INT = -(2**63), 2**63 - 1
MANY = 4096

# A meaning says "unknown" by raising one of these, as Python itself does for a zero divisor, an index out of range,
# a logarithm of zero or a field of an absent tensor.
UNKNOWN = (ArithmeticError, AttributeError, LookupError, ValueError)


class Operator(Struct, frozen=True):
    """`parameters` gives each argument's type, the last one repeating.

    `result` is None for Int when every argument is, and Float otherwise. `meaning` is None where the operator looks
    at unknown arguments itself. `python` is the meaning as an expression over a and b, for lowering to inline; it
    evaluates both, and may keep values in x and y. `usage` words the parameters where their types alone do not.
    """

    fewest: int
    most: int
    parameters: tuple[Type, ...]
    result: Type | None
    meaning: Callable[..., Any] | None
    help: str = ""
    python: str | None = None
    may_overflow: bool = False
    precedence: int | None = None
    usage: str = ""


def unknown() -> NoReturn:
    raise ArithmeticError


def in_range(number: float) -> float:
    fits = MIN_INT <= number <= MAX_INT if isinstance(number, int) else math.isfinite(number)
    return number if fits else unknown()


def _chain(compare: Callable[[Any, Any], bool]) -> Callable[..., bool]:
    return lambda *numbers: all(compare(*pair) for pair in pairwise(numbers))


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


def _remainder(dividend: int, divisor: int) -> int:
    magnitude = abs(dividend) % abs(divisor)
    return -magnitude if dividend < 0 else magnitude


def _power(base: float, exponent: float) -> float:
    if isinstance(base, int) and isinstance(exponent, int) and exponent >= 0:
        return unknown() if abs(base) > 1 and exponent > 64 else base**exponent  # type: ignore[no-any-return]
    return math.pow(base, exponent)


def _open_equal(left: Any, right: Any) -> bool:
    """For values whose types are not known until they are read."""
    return bool(left == right) if type(left) is type(right) or {type(left), type(right)} == NUMBER else unknown()


def _symbol(symbols: Mapping[str, Any], name: str, *steps: str | int) -> Any:
    """A value that native code bound, under the whole name or under a leading part of it."""
    while name not in symbols and steps:
        name, steps = name + (f"[{steps[0]}]" if isinstance(steps[0], int) else f".{steps[0]}"), steps[1:]
    value = symbols[name]
    for step in steps:
        if isinstance(step, int):
            value = value[step] if isinstance(value, list | tuple) else unknown()
        elif step.startswith("_"):
            unknown()
        else:
            attributes = getattr(value, "attributes", {})
            value = attributes[step] if step in attributes else getattr(value, step)
    return tuple(value) if isinstance(value, list) else value if type(value) in ANY else unknown()


def _arithmetic(fewest: int, most: int, meaning: Callable[..., Any], help: str, **more: Any) -> Operator:
    return Operator(fewest, most, (NUMBER,), None, meaning, help, **more)


def _comparison(most: int, compare: Callable[[Any, Any], bool], python: str, help: str) -> Operator:
    return Operator(2, most, (NUMBER,), BOOL, _chain(compare), help, python, precedence=3)


def _on_two_ints(meaning: Callable[[int, int], int], help: str, **more: Any) -> Operator:
    return Operator(2, 2, (INT,), INT, meaning, help, **more)


def _on_one_number(meaning: Callable[[float], float], help: str) -> Operator:
    return Operator(1, 1, (NUMBER,), FLOAT, meaning, help, may_overflow=True)


# fmt: off
OPERATORS = {
    "and": Operator(2, MANY, (BOOL,), BOOL, None, "False if any argument is, even beside an unknown", precedence=2),
    "or": Operator(2, MANY, (BOOL,), BOOL, None, "True if any argument is, even beside an unknown", precedence=1),
    "!": Operator(1, 1, (BOOL,), BOOL, operator.not_, "Not", "not a"),
    "!!": Operator(1, 1, (BOOL,), BOOL, bool, "The argument itself", "a"),
    "==": Operator(2, 2, (VALUE | TENSOR,), BOOL, operator.eq, "Equal", "a == b", precedence=3,
                   usage="any one type"),
    "!=": Operator(2, 2, (VALUE | TENSOR,), BOOL, operator.ne, "Not equal", "a != b", precedence=3,
                   usage="any one type"),
    "<": _comparison(3, operator.lt, "a < b", "Less; with three arguments, strictly between"),
    "<=": _comparison(3, operator.le, "a <= b", "Less or equal; with three arguments, between"),
    ">": _comparison(2, operator.gt, "a > b", "Greater"),
    ">=": _comparison(2, operator.ge, "a >= b", "Greater or equal"),
    "in": Operator(2, 2, (VALUE, ARRAY), BOOL, lambda value, values: value in values,
                   "The value is in the list", "a in b", precedence=3, usage="a value, a list of its type"),
    "all": Operator(2, 2, (ARRAY, BOOL), BOOL, None, "The condition holds for each element `$_`, at index `$_i`"),
    "map": Operator(2, 2, (ARRAY, INT), ARRAY, None, "The formula's value for each element `$_`, at index `$_i`"),
    "at": Operator(2, 2, (ARRAY, INT), INT, operator.getitem, "An element; negative counts from the end", "a[b]"),
    "+": _arithmetic(1, MANY, _add, "Sum, also of one IntArray", python="a + b", may_overflow=True, precedence=4),
    "-": _arithmetic(1, 2, lambda a, b=None: -a if b is None else a - b, "Difference, or negation",
                     python="a - b", may_overflow=True, precedence=4),
    "*": _arithmetic(1, MANY, _multiply, "Product, also of one IntArray",
                     python="a * b", may_overflow=True, precedence=5),
    "/": Operator(2, 2, (NUMBER,), FLOAT, operator.truediv, "True division", "a / b", may_overflow=True, precedence=5),
    "min": _arithmetic(1, MANY, lambda *numbers: min(numbers), "Smallest, also of one IntArray",
                       python="y if (x := a) > (y := b) else x"),
    "max": _arithmetic(1, MANY, lambda *numbers: max(numbers), "Largest, also of one IntArray",
                       python="y if (x := a) < (y := b) else x"),
    "%": _on_two_ints(_remainder, "Remainder, with the sign of the dividend as in C", precedence=5,
                      python="x % y if (x := a) * (y := b) >= 0 else x % -y"),
    "ceil_div": _on_two_ints(lambda a, b: -(-a // b), "Quotient, rounded up", python="-(-a // b)", may_overflow=True),
    "floor_div": _on_two_ints(operator.floordiv, "Quotient, rounded down", python="a // b", may_overflow=True),
    "gcd": _on_two_ints(math.gcd, "Greatest common divisor", may_overflow=True),
    "divisible": Operator(2, 2, (INT,), BOOL, lambda a, b: b != 0 and a % b == 0,
                          "The second divides the first; false when it is zero",
                          "(x := a) is not None and (y := b) != 0 and x % y == 0"),
    "abs": _arithmetic(1, 1, abs, "Magnitude", may_overflow=True),
    "pow": _arithmetic(2, 2, _power, "Power; Int for two Ints, unless the exponent is negative", may_overflow=True),
    "log2": _on_one_number(math.log2, "Logarithm to base 2"),
    "rsqrt": _on_one_number(lambda number: 1 / math.sqrt(number), "Reciprocal of the square root"),
    "if": Operator(3, MANY, (BOOL, VALUE | TENSOR), ANY, None, "The value after the first true condition, or the last",
                   usage="pairs of a Bool and a value, then a value, all of one type"),
    "present": Operator(1, MANY, (ANY,), BOOL, None, "Every one has a value", usage="a reference"),
    "not_present": Operator(1, MANY, (ANY,), BOOL, None, "None has a value", usage="a reference"),
    "value_or_default": Operator(2, 2, (VALUE | TENSOR,), ANY, None, "The first, or the second if that is unknown",
                                 usage="any one type"),
    "rank": Operator(1, 1, (TENSOR,), INT, lambda tensor: len(tensor.dims), "The number of axes"),
    "shape": Operator(2, 2, (TENSOR, ARRAY), BOOL, None,
                      "The rank fits the names, which then name the axes. With an Int instead, that axis's size",
                      usage="Tensor, a list of names"),
    "has_layout": Operator(2, 2, (TENSOR, ARRAY), BOOL, lambda tensor, order: tensor.has_layout(order),
                           "Dense in this axis order, ignoring axes of size 1", "a.has_layout(b)",
                           usage="Tensor, an alias or IntArray"),
}

# What the checker builds, and no author can write.
INTERNAL = {
    "list": Operator(0, MANY, (ANY,), ARRAY, lambda *items: items),
    "tail": Operator(2, 2, (ARRAY, INT), ARRAY, lambda items, start: items[start:], python="a[b:]"),
    "bounded": Operator(1, 1, (ARRAY,), ARRAY, lambda items: items if len(items) <= MAX_LOOP_LENGTH else unknown(),
                        python=f"x if len(x := a) <= {MAX_LOOP_LENGTH} else unknown()"),
    "all_true": Operator(1, 1, (ARRAY,), BOOL, all),
    "reduce_+": Operator(1, 1, (ARRAY,), INT, sum, may_overflow=True),
    "reduce_*": Operator(1, 1, (ARRAY,), INT, lambda items: _multiply(*items), may_overflow=True),
    "reduce_min": Operator(1, 1, (ARRAY,), INT, min),
    "reduce_max": Operator(1, 1, (ARRAY,), INT, max),
    "in_64_bits": Operator(1, 1, (INT,), INT, int, python="a", may_overflow=True),
    "length": Operator(1, 1, (ARRAY,), INT, len),
    "as_float": Operator(1, 1, (NUMBER,), FLOAT, float),
    "as_float32": Operator(1, 1, (NUMBER,), FLOAT, round_to_float32),
    "as_whole": Operator(1, 1, (NUMBER,), INT, lambda x: int(x) if x == int(x) else unknown(), may_overflow=True),
    "narrowed": Operator(2, 2, (ANY,), ANY, lambda value, types: value if type(value) in types else unknown()),
    "open_==": Operator(2, 2, (ANY,), BOOL, _open_equal),
    "open_!=": Operator(2, 2, (ANY,), BOOL, lambda left, right: not _open_equal(left, right)),
    "open_in": Operator(2, 2, (ANY,), BOOL, lambda value, items: True in [_open_equal(value, item) for item in items]),
    "arch_name": Operator(1, 1, (STRING,), STRING, lambda arch: arch.partition(":")[0]),
    "symbol": Operator(2, MANY, (ANY,), ANY, _symbol),
}
# fmt: on

EVERY_OPERATOR = OPERATORS | INTERNAL
