"""Saying why a clause is not true: its infix form, and the values that it read."""

from collections.abc import Iterator, Sequence
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from umd.expr.interpreter import Interpreter
from umd.expr.printing import infix, show
from umd.expr.tree import Expr, make
from umd.expr.types import ARRAY
from umd.files.diagnostics import shortened

_LONGEST_CLAUSE = 400
_MOST_VALUES = 20


class Decline(Struct, frozen=True):
    """A reason for declining. `where` is a file and line, and `clause`, if there is one, is in infix form."""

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
    """The reason why a clause is not true. It follows `let` names, conjunctions and guards to the deciding part."""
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


def _deciding_parts(clause: Expr) -> Sequence[Expr]:
    op, args = clause.as_written
    if op == "or":  # "absent, or else ..." fails for the reason that the rest does
        rest = [arg for arg in args if arg.as_written[0] != "not_present"]
        return rest if len(rest) == 1 else ()
    return args if op in ("let", "and") else ()


def _shown_values(expr: Expr) -> Iterator[Expr]:
    if not expr.is_reference:
        for index, arg in enumerate(expr.as_written[1]):
            if expr.op == "has_layout" and index == 0 and arg.is_reference:
                for name in ("dims", "strides"):
                    yield replace(make("field", ARRAY, arg, value=name), label=f"{arg.label}.{name}")
            else:
                yield from _shown_values(arg)
    elif not expr.reads_item:
        yield expr
