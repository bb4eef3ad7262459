"""What a matcher alone and a pack of matchers share: clauses, and explaining a decline."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from msgspec import UNSET

from umd.expr import Binding, Checker, Decline, Expr, Interpreter, Metadata, conjuncts, explain
from umd.expr.tree import walk
from umd.files.diagnostics import Place
from umd.matching.format import Umd

_MOST_COMPARED = 256
_MOST_STEPS = 200_000


def check_criteria(checker: Checker, matchers: Sequence[tuple[Umd, Place]]) -> list[list[Expr]]:
    """The clauses of each matcher. They share their `let` names and the names that `shape` gives."""
    for umd, place in matchers:
        checker.declare_lets(umd.let, place / "let")
        checker.declare_shapes(umd.criteria)
    return [_clauses(checker, umd, place) for umd, place in matchers]


def _clauses(checker: Checker, umd: Umd, place: Place) -> list[Expr]:
    if umd.criteria is UNSET:
        return []
    criteria = checker.check_criteria(umd.criteria, place / "criteria")
    if umd.scope == "graph" and criteria.kernel_fields:
        cause = f'"scope" is "graph", but the criteria read $kernel.{min(criteria.kernel_fields)}'
        checker.refuse(place / "scope", cause)
    return conjuncts(criteria)


def criteria_cost(clauses: Iterable[Expr], lets: Mapping[str, Expr]) -> int:
    return sum(clause.cost for clause in clauses) + sum(let.args[0].cost for let in lets.values())


def nearest_miss(
    clauses: Sequence[Expr], bindings: Iterable[Binding], kernel: Metadata | None = None
) -> Decline | None:
    """The first failure of the assignment that has the fewest."""

    def failures(binding: Binding) -> int:
        evaluate = Interpreter(binding, kernel)
        return sum(not evaluate(clause) for clause in clauses)

    cost = criteria_cost(clauses, {expr.key: expr for expr in walk(clauses) if expr.op == "let"})
    nearest = min(islice(bindings, min(_MOST_COMPARED, 1 + _MOST_STEPS // (1 + cost))), key=failures, default=None)
    if nearest is None:
        return None
    evaluate = Interpreter(nearest, kernel)
    return next((explain(clause, evaluate) for clause in clauses if not evaluate(clause)), None)
