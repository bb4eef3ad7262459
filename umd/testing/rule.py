"""A matcher, or a pack's matchers, as something that a search can aim at."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice, pairwise

from umd.expr import BOOL, INT, NUMBER, Binding, Expr, Metadata, lower_values
from umd.expr.lowering import Values
from umd.expr.operators import call
from umd.expr.tree import DEVICE_SLOT, conjuncts, constant, make, walk
from umd.files.errors import UkdError
from umd.lazy import lazy
from umd.matching.conditions import Conditions
from umd.matching.criteria import nearest_miss
from umd.matching.device import DeviceFacts
from umd.matching.matcher import Matcher
from umd.matching.pattern import Pattern
from umd.matching.search import Search
from umd.testing.distance import Gap, GapMeter, Miss, all_of, any_of
from umd.testing.space import Case, Setting

_MOST_BINDINGS = 8
_DEVICE = ("slot", DEVICE_SLOT)
_DIVISIONS = ("ceil_div", "floor_div", "%", "divisible")
# Less than any clause, so that satisfying the last one is a step forward even where something else then refuses.
_REFUSED = Gap(0.25, (Miss(),))


class Rule:
    """A pattern and its clauses, with any `formulas` for an accepted graph, whose edges are worth reaching too."""

    def __init__(
        self, pattern: Pattern, clauses: Sequence[Expr], graph_conditions: Conditions, formulas: Sequence[Expr] = ()
    ) -> None:
        self.pattern, self.clauses, self.exprs = pattern, clauses, [*clauses, *formulas]
        self.graph_conditions = graph_conditions
        self._verdicts = lower_values(clauses)

    @classmethod
    def of(cls, matcher: Matcher) -> "Rule":
        file = matcher.place.document.file
        if matcher.descriptor.match_symbol:
            raise UkdError(f"{file}: a native matcher has no criteria to search by")
        if not matcher.pattern.steps:
            raise UkdError(f'{file}: the matcher has no "nodes", so only a pack can say which graphs it reads')
        return cls(matcher.pattern, matcher.clauses, matcher.graph_conditions)

    def bindings(self, case: Case) -> Iterator[Binding]:
        return iter(Search(self.pattern, case.graph, case.device))

    def accepted_binding(self, case: Case) -> Binding | None:
        if not self.graph_conditions.hold([case.graph], {}):
            return None
        return next((binding for binding in self.bindings(case) if all(self._verdicts(binding, case.kernel))), None)

    def accepts(self, case: Case) -> bool:
        return self.accepted_binding(case) is not None

    def why_declined(self, case: Case) -> str:
        decline = self.graph_conditions.first_unmet([case.graph])
        decline = decline or nearest_miss(self.clauses, self.bindings(case), case.kernel)
        return str(decline or "the pattern does not fit the graph")

    def to_accept(self, case: Case, condition: Expr | None = None, weights: Mapping[Expr, int] = {}) -> Gap:
        """The gap to being accepted, with `condition` holding too. A clause that is not in `weights` counts once."""
        return self._nearest(case, lambda meter: meter.to(condition) if condition else Gap(), weights=weights)

    def failures(self, case: Case) -> list[Expr]:
        """The clauses that fail, under the assignment that has the fewest."""
        return min(self._failures(case), key=len, default=[])

    def _failures(self, case: Case) -> Iterator[list[Expr]]:
        for binding in islice(self.bindings(case), _MOST_BINDINGS):
            verdicts = zip(self.clauses, self._verdicts(binding, case.kernel), strict=True)
            yield [clause for clause, holds in verdicts if not holds]

    def to_miss_only(self, case: Case, clause: Expr) -> Gap:
        """The gap to being declined because of this clause, while every other holds."""
        gap = self._nearest(case, lambda meter: meter.to_fail(clause), spared=clause)
        return gap or (_REFUSED if not self.graph_conditions.hold([case.graph], {}) or self.accepts(case) else Gap())

    def sole_failure(self, case: Case) -> Expr | None:
        """The clause that declines the graph, if every other holds."""
        for failures in self._failures(case):
            if len(failures) == 1 and not self.accepts(case):
                return failures[0]
        return None

    def to_hold(self, case: Case, clause: Expr, condition: Expr) -> Gap:
        """The gap to a condition's holding, along with every clause but this one, which may go either way."""
        return self._nearest(case, lambda meter: meter.to(condition), spared=clause)

    def to_decline(self, case: Case, clauses: Sequence[Expr]) -> Gap:
        """The gap to being declined for any reason, though these clauses show the way."""
        binding = self.accepted_binding(case)
        return any_of(map(GapMeter(binding, case.kernel).to_fail, clauses)) if binding else Gap()

    def clauses_beyond(self, other: "Rule") -> list[Expr]:
        """The clauses that could decline a graph which the other accepts."""
        shared = {clause.key for clause in other.clauses} if other.pattern.steps == self.pattern.steps else set()
        return [clause for clause in self.clauses if clause.key not in shared]

    def implies(self, other: "Rule") -> bool:
        """Whether the other has the same pattern and no further test, and so accepts all that this rule does."""
        ours, theirs = ({test.key for test in rule.graph_conditions.tests} for rule in (self, other))
        return self.pattern.steps == other.pattern.steps and theirs <= ours and not other.clauses_beyond(self)

    @lazy
    def conditions(self) -> list[Expr]:
        """The conditions worth reaching, less those that contradict a clause."""
        impossible = {make("!", BOOL, part).key for clause in self.clauses for part in conjuncts(clause)}
        return [condition for condition in conditions_in(self.exprs) if condition.key not in impossible]

    def conditions_met(self, binding: Binding, kernel: Metadata) -> list[int]:
        return [index for index, holds in enumerate(self._condition_values(binding, kernel)) if holds]

    @lazy
    def _condition_values(self) -> Values:
        return lower_values(self.conditions)

    def _refusal(self, case: Case, meter: GapMeter) -> Gap:
        """What stands in the way when every clause holds."""
        return _REFUSED

    def _nearest(
        self,
        case: Case,
        to_aim: Callable[[GapMeter], Gap],
        spared: Expr | None = None,
        weights: Mapping[Expr, int] = {},
    ) -> Gap:
        """The least gap, among the first assignments, to meeting an aim and every clause but the spared one."""
        gaps = []
        for binding in islice(self.bindings(case), _MOST_BINDINGS):
            meter = GapMeter(binding, case.kernel)
            verdicts = zip(self.clauses, self._verdicts(binding, case.kernel), strict=True)
            failures = (clause for clause, holds in verdicts if not holds and clause is not spared)
            gap = all_of(meter.to(clause).times(weights.get(clause, 1)) for clause in failures)
            if not gap and not spared and not self.accepts(case):
                gap = self._refusal(case, meter)
            gaps.append(all_of([gap, to_aim(meter)]))
            if not gaps[-1]:
                break
        unbound = Gap(100.0 * (1 + len(self.clauses)), (Miss(), Miss(["presence", "operation", "op"])))
        return min(gaps, key=lambda gap: gap.distance, default=unbound)


def open_setting(rules: Iterable[Rule], kernels: Sequence[Metadata], device: DeviceFacts | None) -> Setting:
    """A setting that leaves the search to choose what the rules read of the kernel or device, if it is not given."""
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
    """The conditions worth reaching: each way of each branch, each side of each limit, and the edges of each tile."""
    found = (condition for expr in walk(exprs) if not expr.reads_item for condition in _edges_of(expr))
    return list({condition.key: condition for condition in found if condition.reads_problem}.values())


def _edges_of(expr: Expr) -> Iterator[Expr]:
    """The conditions at the edges of one operator, taken as its author wrote it."""
    op, args = expr.as_written
    if expr.type == BOOL and op not in ("let", "!", "!!", "because", "and", "or"):
        yield from (expr, make("!", BOOL, expr))
    if op in ("<", "<=", ">", ">=", "!=") and all(arg.type <= NUMBER for arg in args):
        for left, right in pairwise(args):
            yield from (_equals(left, right, step) for step in ((-1, 0, 1) if left.type == INT else (0,)))
    elif op == "or":
        # An edge in one arm tests nothing while another arm holds.
        for arm in (arm for arm in args if arm.as_written[0] != "not_present"):
            others = [make("!", BOOL, other) for other in args if other is not arm]
            parts = conjuncts(arm)
            yield from (
                make("and", BOOL, edge, *others) for part in parts if part.op != "or" for edge in _edges_of(part)
            )
    elif op == "in" and args[1].op == "constant":
        yield from (make("==", BOOL, args[0], constant(item)) for item in args[1].value[:64])
    elif op in _DIVISIONS:
        number, tile = args
        yield from (_equals(number, tile, step) for step in (-1, 0, 1))
        yield _equals(make("*", INT, number, constant(2)), tile, 0)
        yield _equals(tile, constant(0), 0)
        twice = make("*", INT, tile, constant(2))
        several = call(">", BOOL, number, twice)
        is_whole = make("divisible", BOOL, number, tile)
        yield from (make("and", BOOL, several, tail) for tail in (is_whole, make("!", BOOL, is_whole)))
        # An odd multiple finds a matcher that asks for half of what its kernel needs.
        yield make("==", BOOL, make("%", INT, number, twice), tile)


def _equals(left: Expr, right: Expr, step: int) -> Expr:
    return make("==", BOOL, left, make("+", right.type, right, constant(step)) if step else right)
