"""A matcher, or a pack's matchers, as something that a search can aim at."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice, pairwise

from umd.expr import BOOL, INT, NUMBER, Binding, Expr, Metadata, lower_values
from umd.expr.lowering import Values
from umd.expr.tree import DEVICE_SLOT, conjuncts, constant, make, walk
from umd.files.errors import UkdError
from umd.matching.criteria import Gate, nearest_miss
from umd.matching.device import DeviceFacts
from umd.matching.matcher import Matcher
from umd.matching.pattern import Pattern
from umd.matching.search import Search
from umd.testing.distance import Gap, Miss, Ruler, all_of, any_of
from umd.testing.space import Case, Setting

_MOST_BINDINGS = 8
_DEVICE = ("slot", DEVICE_SLOT)
_DIVISIONS = ("ceil_div", "floor_div", "%", "divisible")
# Less than any clause, so that satisfying the last one is a step forward even where something else then refuses.
_REFUSED = Gap(0.25, (Miss(),))


class Rule:
    """`formulas` are whatever else is worked out for an accepted graph, and has edges of its own."""

    def __init__(self, pattern: Pattern, clauses: Sequence[Expr], gate: Gate, formulas: Sequence[Expr] = ()) -> None:
        self.pattern, self.clauses, self.exprs = pattern, clauses, [*clauses, *formulas]
        self.gate = gate
        self._verdicts = lower_values(clauses)

    @classmethod
    def of(cls, matcher: Matcher) -> "Rule":
        file = matcher.place.document.file
        if matcher.descriptor.match_symbol:
            raise UkdError(f"{file}: a native matcher has no criteria to search by")
        if not matcher.pattern.steps:
            raise UkdError(f'{file}: the matcher has no "nodes", so only a pack can say which graphs it reads')
        return cls(matcher.pattern, matcher.clauses, Gate([matcher.descriptor]))

    def bindings(self, case: Case) -> Iterator[Binding]:
        return iter(Search(self.pattern, case.graph, case.device))

    def accepted_binding(self, case: Case) -> Binding | None:
        if self.gate.refusal(case.graph):
            return None
        return next((binding for binding in self.bindings(case) if all(self._verdicts(binding, case.kernel))), None)

    def accepts(self, case: Case) -> bool:
        return self.accepted_binding(case) is not None

    def why_declined(self, case: Case) -> str:
        decline = self.gate.refusal(case.graph) or nearest_miss(self.clauses, self.bindings(case), case.kernel)
        return str(decline or "the pattern does not fit the graph")

    def to_accept(self, case: Case, condition: Expr | None = None) -> Gap:
        """And to have `condition` hold."""
        gaps = []
        for binding in islice(self.bindings(case), _MOST_BINDINGS):
            ruler = Ruler(binding, case.kernel)
            gap = self._to_satisfy(binding, case, ruler)
            if not gap and not self.accepts(case):
                gap = self._refusal(case, ruler)
            gaps.append(all_of([gap, ruler.to(condition)]) if condition else gap)
            if not gaps[-1]:
                break
        return self._nearest(gaps)

    def to_miss_only(self, case: Case, clause: Expr) -> Gap:
        """To be declined because of this clause, while every other holds."""
        gaps = []
        for binding in islice(self.bindings(case), _MOST_BINDINGS):
            ruler = Ruler(binding, case.kernel)
            gaps.append(all_of([self._to_satisfy(binding, case, ruler, clause), ruler.to_fail(clause)]))
        return self._nearest(gaps) or (_REFUSED if self.gate.refusal(case.graph) or self.accepts(case) else Gap())

    def sole_failure(self, case: Case) -> Expr | None:
        """The clause that declines the graph, if every other holds."""
        for binding in islice(self.bindings(case), _MOST_BINDINGS):
            verdicts = zip(self.clauses, self._verdicts(binding, case.kernel), strict=True)
            failures = [clause for clause, holds in verdicts if not holds]
            if len(failures) == 1 and not self.accepts(case):
                return failures[0]
        return None

    def to_hold(self, case: Case, clause: Expr, condition: Expr) -> Gap:
        """To have a condition hold, and every clause but this one, which may go either way."""
        gaps = []
        for binding in islice(self.bindings(case), _MOST_BINDINGS):
            ruler = Ruler(binding, case.kernel)
            gaps.append(all_of([self._to_satisfy(binding, case, ruler, clause), ruler.to(condition)]))
        return self._nearest(gaps)

    def to_decline(self, case: Case, clauses: Sequence[Expr]) -> Gap:
        """For any reason, though these clauses show the way."""
        binding = self.accepted_binding(case)
        if binding is None:
            return Gap()
        return any_of(map(Ruler(binding, case.kernel).to_fail, clauses))

    def clauses_beyond(self, other: "Rule") -> list[Expr]:
        """Those that could decline a graph which the other accepts."""
        shared = {clause.key for clause in other.clauses} if other.pattern.steps == self.pattern.steps else set()
        return [clause for clause in self.clauses if clause.key not in shared]

    @cached_property
    def conditions(self) -> list[Expr]:
        return conditions_in(self.exprs)

    def conditions_met(self, binding: Binding, kernel: Metadata) -> list[int]:
        return [index for index, holds in enumerate(self._condition_values(binding, kernel)) if holds]

    @cached_property
    def _condition_values(self) -> Values:
        return lower_values(self.conditions)

    def _to_satisfy(self, binding: Binding, case: Case, ruler: Ruler, spared: Expr | None = None) -> Gap:
        verdicts = zip(self.clauses, self._verdicts(binding, case.kernel), strict=True)
        return all_of(ruler.to(clause) for clause, holds in verdicts if not holds and clause is not spared)

    def _refusal(self, case: Case, ruler: Ruler) -> Gap:
        """What stands in the way when every clause holds."""
        return _REFUSED

    def _nearest(self, gaps: list[Gap]) -> Gap:
        unbound = Gap(100.0 * (1 + len(self.clauses)), (Miss(), Miss(["presence", "operation", "op"])))
        return min(gaps, key=lambda gap: gap.distance, default=unbound)


def open_setting(rules: Iterable[Rule], kernels: Sequence[Metadata], device: DeviceFacts | None) -> Setting:
    """Whatever the rules read of the kernel or the device, and is not given, is left for the search to choose."""
    fields: dict[str, type] = {}
    for expr in walk(clause for rule in rules for clause in rule.clauses):
        read = expr.args[0] if expr.op == "narrowed" else expr
        while read.op == "let":
            read = read.args[0]
        kind = next((kind for kind in (int, float, str, bool, tuple) if kind in expr.type), None)
        if kind and read.op == "kernel" and not all(read.value in kernel for kernel in kernels):
            fields.setdefault(f"kernel.{read.value}", kind)
        elif kind and not device and read.op == "field" and (read.args[0].op, read.args[0].value) == _DEVICE:
            fields.setdefault(f"device.{read.value}".replace("multi_processor", "cu"), kind)
    return Setting(kernels, device, fields)


def conditions_in(exprs: Sequence[Expr]) -> list[Expr]:
    """Each way of each branch, each side of each limit, and a tile with one element more or less."""
    found = (condition for expr in walk(exprs) if not expr.reads_item for condition in _edges_of(expr))
    return list({condition.key: condition for condition in found if condition.reads_problem}.values())


def _edges_of(expr: Expr) -> Iterator[Expr]:
    args = expr.args
    if expr.type == BOOL and expr.op not in ("let", "!", "!!", "and", "or"):
        yield from (expr, make("!", BOOL, expr))
    if expr.op in ("<", "<=", ">", ">=", "!=") and all(arg.type <= NUMBER for arg in args):
        for left, right in pairwise(args):
            yield from (_equals(left, right, step) for step in ((-1, 0, 1) if left.type == INT else (0,)))
    elif expr.op == "or":
        # An edge in one arm tests nothing while another arm holds.
        for arm in (arm for arm in args if arm.op != "not_present"):
            others = [make("!", BOOL, other) for other in args if other is not arm]
            parts = conjuncts(arm)
            yield from (
                make("and", BOOL, edge, *others) for part in parts if part.op != "or" for edge in _edges_of(part)
            )
    elif expr.op == "in" and args[1].op == "constant":
        yield from (make("==", BOOL, args[0], constant(item)) for item in args[1].value[:64])
    elif expr.op in _DIVISIONS:
        number, tile = args
        yield from (_equals(number, tile, step) for step in (-1, 0, 1))
        yield _equals(make("*", INT, number, constant(2)), tile, 0)
        yield _equals(tile, constant(0), 0)
        several = make(">", BOOL, number, make("*", INT, tile, constant(2)))
        is_whole = make("divisible", BOOL, number, tile)
        yield from (make("and", BOOL, several, tail) for tail in (is_whole, make("!", BOOL, is_whole)))
        # An odd multiple finds a matcher that asks for half of what its kernel needs.
        twice = make("*", INT, tile, constant(2))
        yield make("==", BOOL, make("%", INT, number, twice), tile)


def _equals(left: Expr, right: Expr, step: int) -> Expr:
    return make("==", BOOL, left, make("+", right.type, right, constant(step)) if step else right)
