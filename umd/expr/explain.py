"""Saying why a clause is not true: its infix form, and the values that it read."""

from collections.abc import Iterator, Sequence
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from umd.expr.interpreter import Interpreter
from umd.expr.printing import LONGEST_CLAUSE, infix, show
from umd.expr.tree import Expr, make
from umd.expr.types import ARRAY, LIST
from umd.files.diagnostics import one_line, shortened

_MOST_VALUES = 20


class Decline(Struct, frozen=True):
    """A reason for declining. `where` is a file and line, `clause` is infix, and `because` is its author's text."""

    cause: str
    where: str = ""
    clause: str = ""
    values: tuple[tuple[str, str], ...] = ()
    because: str = ""

    @property
    def is_unknown(self) -> bool:
        return self.cause.startswith("is unknown")

    @property
    def detail(self) -> str:
        values = ", ".join(f"{reference} = {value}" for reference, value in self.values)
        detail = "   ".join(filter(None, [f"{self.clause} {self.cause}".strip(), values]))
        return f"{self.because}: {detail}" if self.because else detail

    def __str__(self) -> str:
        return f"{self.where}: {self.detail}" if self.where else self.detail


def explain(clause: Expr, evaluate: Interpreter) -> Decline:
    """The reason why a clause is not true. It follows `let` names, conjunctions and guards to the deciding part."""
    verdict, names, texts = evaluate(clause), [], []
    while parts := _deciding_parts(clause):
        if clause.label or clause.op == "let":
            names.append(shortened(infix(clause), LONGEST_CLAUSE))
        elif clause.as_written[0] == "because":
            texts.append(one_line(shortened(clause.as_written[1][1].value, LONGEST_CLAUSE)))
        clause = next(part for part in parts if evaluate(part) is verdict)
    cause = "is false" if verdict is False else "is unknown"
    read = {expr.label: expr for expr in _shown_values(clause) if expr.label and expr is not clause}
    values = tuple((label, show(evaluate(read[label]))) for label in islice(read, _MOST_VALUES))
    within = f" (in {', '.join(names)})" if names else ""
    text = shortened(infix(clause), LONGEST_CLAUSE)
    return Decline(cause + within, str(clause.place or ""), text, values, ": ".join(texts))


def _deciding_parts(clause: Expr) -> Sequence[Expr]:
    op, args = clause.as_written
    if op == "or":  # "absent, or else ..." fails for the reason that the rest does
        return args[-1:] if all(arg.as_written[0] == "not_present" for arg in args[:-1]) else ()
    return clause.args if op in ("and", "because") or (clause.op == "let") else ()


def _shown_values(expr: Expr) -> Iterator[Expr]:
    if expr.type == LIST and expr.op == "let":  # It has no value, so its items are shown.
        yield from _shown_values(expr.args[0])
    elif not expr.is_reference:
        if expr.op == "let" and expr.sugar:
            yield replace(expr, label=shortened(infix(expr), LONGEST_CLAUSE))
        for index, arg in enumerate(expr.as_written[1]):
            if expr.op == "has_layout" and index == 0 and arg.is_reference:
                for name in ("dims", "strides"):
                    yield replace(make("field", ARRAY, arg, value=name), label=f"{arg.label}.{name}")
            else:
                yield from _shown_values(arg)
    elif not expr.reads_item:
        yield expr
