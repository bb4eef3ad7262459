"""Hypothesis strategies. Hypothesis draws a graph and shrinks it; a seeded search then mends what a matcher wants."""

from collections.abc import Sequence
from functools import partial
from random import Random

from hypothesis import reject
from hypothesis import strategies as st

from umd.expr import Metadata
from umd.files.errors import UkdError
from umd.graph import OPS, Graph
from umd.graph.registry import require_op
from umd.matching.device import DeviceFacts
from umd.matching.matcher import Matcher
from umd.testing.choices import Constants
from umd.testing.climbing import Climber, Goal
from umd.testing.distance import Gap, all_of, to_at_most
from umd.testing.explorer import PERSISTENT, Explorer
from umd.testing.rule import Rule, open_setting
from umd.testing.space import Case, Setting, Space, one_node


def graphs(*ops: str, malformed: bool = False, max_elements: int | None = None) -> st.SearchStrategy[Graph]:
    """Graphs of one node, of any of these ops, or of any op at all."""
    opcodes = [require_op(op).opcode for op in ops] or list(OPS)
    spaces = [Space(one_node(opcode), Setting(), Constants(), malformed) for opcode in opcodes]
    return st.one_of([_climbed(space, [(lambda case: Gap(), None)], max_elements) for space in spaces])


def accepted(
    matcher: Matcher,
    kernel: Metadata | None = None,
    device: DeviceFacts | None = None,
    *,
    malformed: bool = False,
    max_elements: int | None = None,
) -> st.SearchStrategy[Graph]:
    """Graphs that the matcher accepts for this kernel and device."""
    explorer = _explorer(matcher, kernel, device, malformed)
    explorer.demand = partial(_to_fit, max_elements)
    example = explorer.accepted(30)
    if example is None:
        nearest = explorer.nearest[0] if explorer.nearest else None
        reason = f": {explorer.rule.why_declined(nearest)}" if nearest and not explorer.rule.accepts(nearest) else ""
        raise UkdError(f"no graph was found that {matcher.place.document.file} accepts{reason}")
    return _climbed(explorer.space, [(explorer.rule.to_accept, example)], max_elements)


def near_misses(
    matcher: Matcher,
    kernel: Metadata | None = None,
    device: DeviceFacts | None = None,
    *,
    malformed: bool = True,
    max_elements: int | None = None,
) -> st.SearchStrategy[Graph]:
    """Graphs that exactly one clause declines."""
    explorer = _explorer(matcher, kernel, device, malformed)
    explorer.accepted(30)
    rule = explorer.rule
    goals = [partial(rule.to_miss_only, clause=clause) for clause in rule.clauses]
    examples = [(goal, explorer.reach(partial(_within, goal, max_elements), 9)) for goal in goals]
    if not any(example for _, example in examples):
        raise UkdError(f"no graph was found that just one clause of {matcher.place.document.file} declines")
    return _climbed(explorer.space, [each for each in examples if each[1]], max_elements)


def _explorer(matcher: Matcher, kernel: Metadata | None, device: DeviceFacts | None, malformed: bool) -> Explorer:
    rule = Rule.of(matcher)
    setting = open_setting([rule], [kernel or {}], device or DeviceFacts())
    if setting.open_fields:
        raise UkdError(f"the matcher reads ${min(setting.open_fields)}; give its value in `kernel`")
    constants = Constants(rule.exprs, (kernel or {}).values())
    return Explorer(rule, Space(rule.pattern, setting, constants, malformed), Random(0))


@st.composite
def _climbed(
    draw: st.DrawFn, space: Space, goals: Sequence[tuple[Goal, Case | None]], max_elements: int | None
) -> Graph:
    """A drawn graph, mended to meet one of the goals. Each has a case known to meet it, for when mending fails."""
    goal, example = draw(st.sampled_from(goals))
    start = space.make({}, draw(st.randoms(use_true_random=False, note_method_calls=False)))
    if start is None:
        reject()
    for name in draw(st.lists(st.sampled_from(sorted(start.choices)), max_size=2)):
        if name in start.choices:
            edge = draw(st.sampled_from(space.constants.edges(start.choices[name])))
            start = space.make({**start.values, name: edge}) or start
    climber = Climber(space, Random(draw(st.integers(0, 255))))
    case, gap = climber.climb(start, partial(_within, goal, max_elements), PERSISTENT)
    return ((example or reject()) if gap else case).graph


def _within(goal: Goal, max_elements: int | None, case: Case) -> Gap:
    return all_of([goal(case), _to_fit(max_elements, case)])


def _to_fit(max_elements: int | None, case: Case) -> Gap:
    return Gap() if max_elements is None else to_at_most(case.elements, max_elements, ["size"])
