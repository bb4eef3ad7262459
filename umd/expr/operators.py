"""The operators that authors write. The checker, the printer and the manual read this table; back ends do not."""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from umd.expr.core import MAX_LOOP_LENGTH
from umd.expr.tree import Expr, because, constant, make
from umd.expr.types import ANY, ARRAY, BOOL, FLOAT, INT, NUMBER, STRING, TENSOR, VALUE, Type

MANY = 4096
# How tightly each kind of operator binds in infix, which is as in Python.
CONDITIONAL, OR, AND, NOT, COMPARISON, SUM, PRODUCT, NEGATION, POWER, TIGHTEST = range(1, 11)


class Operator(Struct, frozen=True):
    """An operator's signature, help and translation. Without `sugar` it is the core operation of the same name."""

    fewest: int
    most: int
    # Each argument's type. The last one repeats.
    parameters: tuple[Type, ...]
    # None means Int when every argument is, and Float otherwise.
    result: Type | None
    help: str
    # How tightly it binds in infix form. Without one it is printed as a call.
    precedence: int | None = None
    # A new core node for these arguments. It uses each only once, or nesting would double the code at each level.
    sugar: Callable[..., Expr] | None = None
    # The parameters in words, where their types alone do not say enough.
    usage: str = ""
    # Whether it is a loop, which `loops` turns into the core.
    is_loop: bool = False


def call(name: str, type: Type, *args: Expr, flavor: str | None = None) -> Expr:
    """The core node for an operator on arguments of the right types. Limits count it as the author wrote it."""
    operator = OPERATORS[name]
    if not operator.sugar:
        return make(name, type, *args, flavor=flavor)
    depth = 1 + max(arg.depth for arg in args)
    cost = 1 + sum(arg.cost for arg in args)
    return replace(operator.sugar(*args), type=type, depth=depth, cost=cost, flavor=flavor, sugar=(name, args))


def _not(condition: Expr) -> Expr:
    return make("!", BOOL, condition)


def _every(*conditions: Expr) -> Expr:
    return make("and", BOOL, *conditions) if len(conditions) > 1 else conditions[0]


def _range(*bounds: Expr) -> Expr:
    """A slice of a table of Ints. Each bound is looked up too, so that one past the table's ends is unknown."""
    start, stop = bounds if len(bounds) == 2 else (constant(0), *bounds)
    most = MAX_LOOP_LENGTH
    positions = constant(tuple(range(2 * most + 1)))
    from_end = make("-", INT, make("min", INT, start, constant(most)), constant(most + 1))
    from_start = make("+", INT, make("max", INT, stop, constant(-most)), constant(most))
    ends = (make("at", INT, positions, index) for index in (from_end, from_start))
    return make("slice", ARRAY, constant(tuple(range(-most, most))), *ends)


_LOOP = "a list, Bool, names"

# fmt: off
OPERATORS = {
    "and": Operator(2, MANY, (BOOL,), BOOL, "False if any argument is, even beside an unknown", AND),
    "or": Operator(2, MANY, (BOOL,), BOOL, "True if any argument is, even beside an unknown", OR),
    "!": Operator(1, 1, (BOOL,), BOOL, "Not"),
    "!!": Operator(1, 1, (BOOL,), BOOL, "The argument itself", sugar=lambda a: make("and", BOOL, a)),
    "==": Operator(2, MANY, (VALUE | TENSOR,), BOOL, "Equal; with more arguments, the `and` of each one and the next",
                   COMPARISON, usage="any one type"),
    "!=": Operator(2, 2, (VALUE | TENSOR,), BOOL, "Not equal", COMPARISON, usage="any one type",
                   sugar=lambda a, b: _not(make("==", BOOL, a, b))),
    "<": Operator(2, 3, (NUMBER,), BOOL, "Less; with three arguments, strictly between", COMPARISON),
    "<=": Operator(2, 3, (NUMBER,), BOOL, "Less or equal; with three arguments, between", COMPARISON),
    ">": Operator(2, 2, (NUMBER,), BOOL, "Greater", COMPARISON, sugar=lambda a, b: make("<", BOOL, b, a)),
    ">=": Operator(2, 2, (NUMBER,), BOOL, "Greater or equal", COMPARISON,
                   sugar=lambda a, b: make("<=", BOOL, b, a)),
    "in": Operator(2, 2, (VALUE, ARRAY), BOOL, "The value is in the list", COMPARISON,
                   usage="a value, a list of its type"),
    "all": Operator(2, 3, (ARRAY, BOOL), BOOL, "The condition holds for each element", usage=_LOOP, is_loop=True),
    "some": Operator(2, 3, (ARRAY, BOOL), BOOL, "It holds for at least one", usage=_LOOP, is_loop=True),
    "none": Operator(2, 3, (ARRAY, BOOL), BOOL, "It holds for none", usage=_LOOP, is_loop=True),
    "map": Operator(2, 3, (ARRAY, INT), ARRAY, "The formula's value for each element", usage="a list, Int, names",
                    is_loop=True),
    "at": Operator(2, 2, (ARRAY, INT), INT, "An element; negative counts from the end"),
    "slice": Operator(2, 3, (ARRAY, INT), ARRAY, "The elements from a start, and before a stop if there is one",
                      sugar=lambda *args: make("tail" if len(args) == 2 else "slice", ARRAY, *args)),
    "range": Operator(1, 2, (INT,), ARRAY, "The Ints from 0, or from a start, that are below a stop", sugar=_range),
    "len": Operator(1, 1, (ARRAY,), INT, "The number of elements", sugar=lambda items: make("length", INT, items)),
    "+": Operator(1, MANY, (NUMBER,), None, "Sum, also of one IntArray", SUM),
    "-": Operator(1, 2, (NUMBER,), None, "Difference, or negation", SUM,
                  sugar=lambda a, b=None: make("-", NUMBER, a, b) if b else make("*", NUMBER, constant(-1), a)),
    "*": Operator(1, MANY, (NUMBER,), None, "Product, also of one IntArray", PRODUCT),
    "/": Operator(2, 2, (NUMBER,), FLOAT, "True division", PRODUCT),
    "min": Operator(1, MANY, (NUMBER,), None, "Smallest, also of one IntArray"),
    "max": Operator(1, MANY, (NUMBER,), None, "Largest, also of one IntArray"),
    "%": Operator(2, 2, (INT,), INT, "Remainder, with the sign of the dividend as in C", PRODUCT),
    "ceil_div": Operator(2, 2, (INT,), INT, "Quotient, rounded up"),
    "floor_div": Operator(2, 2, (INT,), INT, "Quotient, rounded down", PRODUCT),
    "gcd": Operator(2, 2, (INT,), INT, "Greatest common divisor"),
    "divisible": Operator(2, 2, (INT,), BOOL, "The second divides the first; false when it is zero"),
    "abs": Operator(1, 1, (NUMBER,), None, "Magnitude"),
    "pow": Operator(2, 2, (NUMBER,), None, "Power; Int for two Ints, unless the exponent is negative", POWER),
    "log2": Operator(1, 1, (NUMBER,), FLOAT, "Logarithm to base 2"),
    "rsqrt": Operator(1, 1, (NUMBER,), FLOAT, "Reciprocal of the square root",
                      sugar=lambda a: make("/", FLOAT, constant(1), make("sqrt", FLOAT, a))),
    "if": Operator(3, MANY, (BOOL, VALUE | TENSOR), ANY, "The value after the first true condition, or the last",
                   usage="pairs of a Bool and a value, then a value, all of one type"),
    "because": Operator(2, 2, (BOOL, STRING), BOOL, "The condition. If it declines, the text leads the reason",
                        usage="Bool, a text", sugar=because),
    "present": Operator(1, MANY, (ANY,), BOOL, "Every one has a value", usage="a reference",
                        sugar=lambda *args: _every(*(make("present", BOOL, arg) for arg in args))),
    "not_present": Operator(1, MANY, (ANY,), BOOL, "None has a value", usage="a reference",
                            sugar=lambda *args: _every(*(_not(make("present", BOOL, arg)) for arg in args))),
    "value_or_default": Operator(2, 2, (VALUE | TENSOR,), ANY, "The first, or the second if that is unknown",
                                 usage="any one type"),
    "rank": Operator(1, 1, (TENSOR,), INT, "The number of axes",
                     sugar=lambda tensor: make("length", INT, make("field", ARRAY, tensor, value="dims"))),
    # The checker turns this one into a test of the rank, or into "at".
    "shape": Operator(2, 2, (TENSOR, INT), BOOL, usage="Tensor, a list of names",
                      help="The rank fits the names, which then name the axes. With an Int instead, that axis's size"),
    "has_layout": Operator(2, 2, (TENSOR, ARRAY), BOOL, "Dense in this axis order, ignoring axes of size 1",
                           usage="Tensor, an alias or IntArray"),
}
# fmt: on
