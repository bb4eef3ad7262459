"""Finding a graph on which a matcher disagrees with another, or with a Python predicate."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from random import Random
from types import CodeType
from typing import Any, NamedTuple

from umd.expr import Expr, Metadata
from umd.matching.device import DeviceFacts
from umd.matching.matcher import Matcher
from umd.testing.choices import Constants
from umd.testing.distance import Gap, all_of
from umd.testing.explorer import HASTY, PATIENT, Explorer
from umd.testing.rule import Rule, conditions_in, open_setting
from umd.testing.shrinking import shrink
from umd.testing.space import Case, Space


class Comparison(NamedTuple):
    """The result of comparing two rules: a small case on which they disagree, if any, and how hard the search was."""

    case: Case | None
    graphs: int
    # Of the distinct graphs on which both were asked, how many both accepted.
    both_accepted: int
    # Clauses that only one of them has, each of which was attacked while the other rule was held to accept.
    clauses_aimed_at: int
    # Why each declines the case, or None for the one that accepts it.
    reasons: Sequence[str | None] = ()
    # Whether they have the same pattern and the same tests, so that no search is needed.
    is_proof: bool = False


def compare(
    first: Rule,
    second: Rule,
    kernels: Sequence[Metadata] = ({},),
    device: DeviceFacts | None = None,
    *,
    seed: int = 0,
    effort: int = 1,
) -> Comparison:
    setting = open_setting([first, second], kernels, device)
    constants = Constants(first.exprs + second.exprs, _values(kernels))
    agreed: set[bytes] = set()
    splits: list[Case] = []
    aimed = 0

    def differ(case: Case) -> bool:
        return first.accepts(case) != second.accepts(case)

    def watch(case: Case) -> Gap:
        """Asks both about each graph on the way, since what one just declines is where the other may accept."""
        if not splits and differ(case):
            splits.append(case)
        return Gap()

    sides = [
        (Explorer(rule, Space(rule.pattern, setting, constants), Random(2 * seed + index), watch), other)
        for index, (rule, other) in enumerate([(first, second), (second, first)])
    ]
    is_proof = first.implies(second) and second.implies(first)

    def result(case: Case | None) -> Comparison:
        reasons = [None if rule.accepts(case) else rule.why_declined(case) for rule in (first, second)] if case else []
        return Comparison(case, sum(explorer.tried for explorer, _ in sides), len(agreed), aimed, reasons, is_proof)

    def to_split(rule: Rule, other: Rule, clause: Expr, case: Case) -> Gap:
        return all_of([rule.to_accept(case), other.to_decline(case, [clause])])

    # With one pattern, the search of each side serves the other too.
    is_shared = first.pattern.steps == second.pattern.steps and not (first.implies(second) or second.implies(first))
    # Both ways lightly first, since most differences are plain.
    for attempts, patience, edges in (
        (3, PATIENT, 60),
        (18 * effort, 2 * PATIENT, (450 if is_shared else 900) * effort),
    ):
        aimed = 0
        for explorer, other in sides:
            is_implied = explorer.rule.implies(other)
            if is_implied and agreed:
                continue
            clauses = other.clauses_beyond(explorer.rule)
            aimed += len(clauses)
            goals = (partial(to_split, explorer.rule, other, clause) for clause in clauses)
            aims = (explorer.reach(goal, attempts, patience=patience) for goal in goals)
            start = explorer.accepted(attempts)
            for case in chain([start], aims, islice(explorer.edges(), edges if start and not is_implied else 0)):
                if case:
                    watch(case)
                if splits:
                    return result(shrink(explorer.space, splits[0], differ))
                if case:
                    agreed.add(case.graph.key)
    return result(None)


def assert_agrees(
    matcher: Matcher,
    predicate: Callable[..., object],
    *,
    kernels: Sequence[Metadata] | None = None,
    device: DeviceFacts | None = None,
    seed: int = 0,
    graphs: int = 3000,
) -> None:
    """Raises AssertionError, with a small graph, unless the predicate is true of just what the matcher accepts.

    It is called as `predicate(graph)`, or as `predicate(graph, kernel)` if there are `kernels` or the matcher reads
    `$kernel`. The graphs are accepted ones at every edge, a near miss for each clause, and their neighbours.
    It is not asked about a graph that `sdk_version` or `allow_override_shape` turns away.
    """
    rule = Rule.of(matcher)
    takes_kernel = kernels is not None or bool(matcher.kernel_fields)
    kernels = kernels or [{}]
    literals = list(_literals(getattr(predicate, "__code__", None)))
    constants = Constants(rule.exprs, [*_values(kernels), *literals])
    setting = open_setting([rule], kernels, device or DeviceFacts())
    explorer = Explorer(rule, Space(rule.pattern, setting, constants), Random(seed))

    def verdict(case: Case) -> bool | Exception:
        try:
            return bool(predicate(case.graph, case.kernel) if takes_kernel else predicate(case.graph))
        except Exception as error:
            return error

    def differ(case: Case) -> bool:
        return rule.graph_conditions.hold([case.graph], {}) and verdict(case) != rule.accepts(case)

    start = explorer.accepted(30)
    if not start:
        reason = f"; the nearest was declined at {rule.why_declined(explorer.nearest[0])}" if explorer.nearest else ""
        raise AssertionError(f"no graph was found that the matcher accepts{reason}")
    # An accepted graph comes first, or a short search would try only near misses, which both sides decline.
    cases = chain([start], islice(_around(explorer, literals), graphs))
    for found in filter(differ, filter(None, cases)):
        case = shrink(explorer.space, found, differ)
        said = verdict(case)
        ours = "accepts" if rule.accepts(case) else f"declines ({rule.why_declined(case)})"
        theirs = f"raises {said!r}" if isinstance(said, Exception) else "accepts" if said else "declines"
        message = f"the matcher {ours} and the predicate {theirs}"
        if takes_kernel:
            message += f", for the kernel {dict(case.kernel)}"
        raise AssertionError(f"{message}:\n{case.graph.to_json()}") from said if isinstance(said, Exception) else None


def _around(explorer: Explorer, literals: Sequence[Any]) -> Iterator[Case | None]:
    rule, edges, neighbours = explorer.rule, explorer.edges(), explorer.neighbours()
    items = [item for each in literals for item in (each if isinstance(each, tuple | frozenset) else [each])]
    sized = explorer.at_sizes(sorted({each for each in items if type(each) is int and each > 2}))
    kernels = range(len(explorer.space.setting.kernels))
    elusive: set[Expr] = set()
    while True:
        for clause in rule.clauses:
            miss = explorer.near_miss(clause, 1 if clause in elusive else 6)
            if not miss:
                elusive.add(clause)
            yield miss
        # Both sides of each limit, on one of which a predicate that is off by one parts from the matcher.
        for clause in rule.clauses:
            for condition in conditions_in([clause]):
                for kernel in explorer.random.sample(kernels, min(len(kernels), 3 if condition.kernel_fields else 1)):
                    goal = partial(rule.to_hold, clause=clause, condition=condition)
                    yield explorer.reach(goal, 1, {"kernel": kernel}, 2 * HASTY)
        yield from islice(edges, 200)
        yield from islice(sized, 200)
        yield from islice(neighbours, 700)


def _values(kernels: Sequence[Metadata]) -> list[Any]:
    return [value for kernel in kernels for value in kernel.values()]


def _literals(code: CodeType | None) -> Iterator[Any]:
    for value in code.co_consts if code else ():
        yield from _literals(value) if isinstance(value, CodeType) else [value]
