"""Which clauses never are the only one to decline a graph."""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from random import Random

from ingestor.trial.pool import WorkerPool
from ingestor.verify.rule import PackRule
from umd.expr import Expr, infix, references
from umd.testing.explorer import Explorer

_NEIGHBOURS, _NEIGHBOURS_IN_A_STEP = 1000, 100
# How many graphs the search measures in all: enough for a plain engine, and so many more for each unit of effort.
_LEAST_GRAPHS, _GRAPHS_FOR_EFFORT = 10_000, 50_000


def undecided_clauses(
    rules: Sequence[PackRule], pool: WorkerPool, seed: int, seconds: float, effort: float
) -> list[str]:
    """The clauses that were never seen to decline a graph alone. A shared matcher need only decide in one pack.

    Those of a pack that the effort did not reach are left out.
    """
    decided: dict[str, bool] = {}

    def examine(rule: PackRule, explorer: Explorer) -> Iterator[bool]:
        """Yields between steps, so that the search for trials gets its turns and keeps the compilers busy."""
        labelled = {_label(clause): clause for clause in rule.clauses if _may_decide(clause)}
        pending = {label: clause for label, clause in labelled.items() if not decided.get(label)}
        if not pending or not explorer.accepted(3):
            return
        # These fill the explorer's pool, from which the searches below start.
        list(islice(explorer.afresh(), 8))
        for label, clause in pending.items():
            yield True
            decided[label] = explorer.near_miss(clause, 2 if label in decided else 9) is not None
        # Some take an optional node or a malformed graph, to which no slope leads.
        elusive = {clause: label for label, clause in pending.items() if decided.get(label) is False}
        for index, case in enumerate(filter(None, islice(explorer.neighbours(), _NEIGHBOURS))):
            if not elusive:
                break
            if index % _NEIGHBOURS_IN_A_STEP == 0:
                yield True
            if (sole := rule.sole_failure(case)) in elusive:
                decided[elusive.pop(sole)] = True

    def advance(steps: Iterator[bool]) -> bool:
        nonlocal seconds
        started, has_more = time.monotonic(), next(steps, False)
        seconds -= time.monotonic() - started
        return has_more

    graphs_left = _LEAST_GRAPHS + _GRAPHS_FOR_EFFORT * effort
    for rule in (rule for rule in rules if rule.is_usable):
        if graphs_left <= 0:
            decided |= dict.fromkeys(map(_label, rule.clauses), True)
            continue
        explorer = Explorer(rule, rule.space, Random(seed))
        steps = examine(rule, explorer)
        while seconds > 0 and pool.in_turn(partial(advance, steps)):
            pass
        graphs_left -= explorer.tried
    return [label for label, has_decided in decided.items() if not has_decided]


def _may_decide(clause: Expr) -> bool:
    """Whether the clause could ever be the only one to decline a graph.

    A pack covers the whole graph whatever it says of the node count, and other clauses fail along with a shape.
    """
    return "$graph.node_count" not in references([clause]) and not infix(clause).startswith("shape(")


def _label(clause: Expr) -> str:
    return f"{clause.place}: {infix(clause)}"
