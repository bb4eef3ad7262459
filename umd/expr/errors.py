"""The words for each fault that checking an expression can find."""

from collections.abc import Collection
from itertools import islice

from umd.expr.core import MAX_LOOP_LENGTH
from umd.expr.operators import MANY, OPERATORS
from umd.expr.printing import infix
from umd.expr.tree import Expr
from umd.expr.types import Type, type_name
from umd.files.diagnostics import Place, counted, quoted, shortened
from umd.files.errors import did_you_mean

_MOST_SUGGESTED = 200

NULL = 'null is not a value; test for one with "present" or "not_present"'
NAN = "NaN equals nothing, so it cannot be a literal"
HUGE_NUMBER = "the number does not fit 64 bits"
VAR = '"var" is not used here; write the reference as a string, such as "$x.dtype"'
SHAPE_OF_FORMULA = '"shape" names the axes of a pattern\'s variable, such as "$x"'
ONE_NAME = 'expected one name for each element; only "zip" and "enumerate" give several'
MIXED_ZIP = 'beside a list of anything but Ints, "zip" takes only lists that are written out'
RANK_UNKNOWN = '"contiguous" takes its rank from one reference, as in has_layout($x, "contiguous")'
TEXT_ONLY = 'the second argument of "because" is a text that is written out'
REFERENCE_ONLY = 'expected a reference such as "$x"; to choose between tensors, name the choice in `let`'
WHOLE_ORDERS_ONLY = 'in a file without "schema", stride_order can only be compared whole, with a literal; add "schema"'


class Fault(Exception):
    """What is wrong with one value. Unless it has a `place`, whoever catches it knows where the value stands."""

    def __init__(self, message: str, place: Place | None = None) -> None:
        super().__init__(message)
        self.place = place


def not_one_key(keys: list[str]) -> str:
    found = ", ".join(map(quoted, keys[:4])) or "none"
    return f'an operation is an object with one key, found {found}; join several with "and"'


def no_such_operator(name: str) -> str:
    if name in ("zip", "enumerate"):
        return f'"{name}" stands only as what a loop runs over'
    return f"{quoted(name)} is not an operator{did_you_mean(name, OPERATORS)}"


def wrong_count(name: str, fewest: int, most: int, found: int) -> str:
    between = " or " if most == fewest + 1 else " to "
    counts = f"{fewest} or more" if most == MANY > found else between.join(map(str, sorted({fewest, most})))
    return f'"{name}" takes {counts} {"arguments" if most > 1 else "argument"}, found {found}'


def no_else_value(found: int) -> str:
    return f'"if" takes conditions and values in pairs, then an else value; found {found} arguments'


def wrong_type(expr: Expr, wanted: Type, role: str) -> str:
    return f"expected {type_name(wanted)}{role}, but {shortened(infix(expr))} is {type_name(expr.type)}"


def cannot_compare(name: str, left: str, right: str) -> str:
    return f'"{name}" cannot compare {left} with {right}'


def mixed_values(name: str, first: Type, later: Type) -> str:
    return f'the values of "{name}" share one type, and this is {type_name(later)} after {type_name(first)}'


def references_only(name: str) -> str:
    return f'"{name}" takes references, such as "$bias"'


def long_loop(name: str) -> str:
    return f'"{name}" takes a list of at most {MAX_LOOP_LENGTH} elements'


def outside_loop(reference: str) -> str:
    return f"{reference} has a meaning only inside a loop that does not name its variables"


def wrong_names(name: str, count: int) -> str:
    return f'the loop needs a list of {count} names for what "{name}" gives'


def bad_local(name: object) -> str:
    return f"{quoted(name)} cannot name a variable: it must be a word that is not repeated, and not one of Python's own"


def no_such_local(name: str, choices: Collection[str]) -> str:
    hint = suggest(name, choices) or "; a reference starts with $, and text stands in quotes"
    return f"{quoted(name)} is neither a loop's variable nor a parameter{hint}"


def wrong_parameters(name: str, parameters: Collection[str], found: int) -> str:
    if not parameters:
        return f'$let.{name} has no parameters; read it as "$let.{name}"'
    return f"$let.{name} is called with ({shortened(', '.join(parameters))}), found {counted(found, 'argument')}"


def malformed_reference(text: str) -> str:
    return f'{quoted(text)} is not a reference such as "$x.dims[0]"; write "$$" for a literal dollar'


def bad_step(type: Type, step: str | int) -> str:
    if isinstance(step, str):
        return f'{type_name(type)} has no field "{step}"'
    return f"only an IntArray can be indexed, and this is {type_name(type)}"


def no_such_member(name: str, choices: Collection[str], owner: str, noun: str) -> str:
    listed = ", ".join(islice(choices, _MOST_SUGGESTED))
    hint = suggest(name, choices) or (f"; it has {shortened(listed, 400)}" if choices else "")
    return f'{owner} has no {noun} "{name}"{hint}' if name else f"{owner} is not a value by itself{hint}"


def let_cycle(names: list[str]) -> str:
    return f"`let` names form a cycle: {' -> '.join([*names, names[0]])}"


def suggest(word: str, choices: Collection[str]) -> str:
    """The end of a message that offers the likeliest of the first few choices."""
    return did_you_mean(word, islice(choices, _MOST_SUGGESTED))
