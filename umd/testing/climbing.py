"""Local search: change one choice at a time, as the failing comparisons suggest, until a goal is met."""

import math
from collections.abc import Callable, Mapping
from itertools import accumulate
from random import Random
from typing import Any

from umd.float32 import round_to_float32
from umd.testing.choices import Choice
from umd.testing.distance import Gap, Miss
from umd.testing.space import Case, Space

Goal = Callable[[Case], Gap]

# A slope that goes on and on must not hold the search for ever.
_MOST_STEPS_PER_PATIENCE = 12
_LEAP_AFTER, _LEAP_PATIENCE = 30, 8
_ANY = Miss()


class _Position:
    """A case and its gap. Most steps are taken back, so it remembers which choices each miss points to."""

    def __init__(self, case: Case, gap: Gap, pinned: Mapping[str, Any]) -> None:
        self.case, self.gap, self._pinned = case, gap, pinned
        self._suspects: dict[tuple[int, bool], tuple[list[Choice], list[float]]] = {}

    def suspects(self, miss: Miss, may_spoil: bool) -> tuple[list[Choice], list[float]]:
        """The choices that may mend the miss, and the running totals of their weights."""
        key, topics = (id(miss), may_spoil), miss.topics
        if key not in self._suspects:
            moving = [choice for choice in self.case.choices.values() if not topics or choice.topic in topics]
            free = [choice for choice in moving if choice.name not in self._pinned]
            self._suspects[key] = free, list(accumulate([_suspicion(choice, miss, may_spoil) for choice in free]))
        return self._suspects[key]


class Climber:
    """A local search over one space. `tried` counts the graphs that it has measured."""

    def __init__(self, space: Space, random: Random) -> None:
        self.space, self.random = space, random
        self.tried = 0

    def climb(self, start: Case, goal: Goal, patience: int, pinned: Mapping[str, Any] = {}) -> tuple[Case, Gap]:
        """The nearest case, once the goal is met or `patience` steps in a row have gained nothing."""
        best = current = _Position(start, goal(start), pinned)
        self.tried += 1
        stalled = 0
        for _ in range(patience * _MOST_STEPS_PER_PATIENCE):
            if not best.gap or stalled >= patience:
                break
            stalled += 1
            case = current.case
            # A malformed graph is the last resort, unless it is one already.
            change = self._step(current, bool(case.defects) or stalled > patience // 2)
            moved = change and self.space.make({**case.values, **change, **pinned}, self.random, case, 0)
            if not moved:
                continue
            self.tried += 1
            reached = _Position(moved, goal(moved), pinned)
            if stalled > _LEAP_AFTER and reached.gap.distance > best.gap.distance and stalled % 3 == 0:
                # Where two quantities are tied, moving either is worse until the other follows.
                reached = _Position(*self.climb(moved, goal, _LEAP_PATIENCE, {**pinned, **change}), pinned)
            gain = best.gap.distance - reached.gap.distance
            if gain > 0:
                best, stalled = reached, 0
            elif gain == 0 and len(moved.values) <= len(best.case.values):
                best = reached
            # Some repairs take two changes, of which the first looks no better.
            current = reached if gain > -1.5 and self.random.random() < (0.6 if gain == 0 else 0.25) else best
        return best.case, best.gap

    def _step(self, position: _Position, may_spoil: bool) -> dict[str, Any]:
        random, case, gap = self.random, position.case, position.gap
        for _ in range(8):
            miss = random.choice(gap.misses or [_ANY])
            if random.random() < 0.04:
                miss = _ANY
            suspects, totals = position.suspects(miss, may_spoil)
            if not totals or not totals[-1]:
                continue
            (choice,) = random.choices(suspects, cum_weights=totals)
            value = self._new_value(choice, miss, case)
            if value != choice.value and choice.admits(value) and (may_spoil or not choice.spoils(value)):
                return {choice.name: value}
        return {}

    def _new_value(self, choice: Choice, miss: Miss, case: Case) -> Any:
        random, luck = self.random, self.random.random()
        have, want, value = miss.have, miss.want, choice.value
        if luck < 0.85 and type(want) in (int, float) and type(have) in (int, float):
            if choice.free is float:
                return round_to_float32(random.choice([want, want, (value or 0) + want - have]))
            if choice.free is int:
                return self._new_number(value or 0, have, want)
        if luck < 0.8 and want is not None and want != value and choice.admits(want):
            return want
        if isinstance(value, bool):
            return not value
        if random.random() < 0.6 and value != choice.default:
            return choice.default
        if random.random() < 0.3:
            field = choice.name.partition(".")[2]
            return random.choice([each.value for name, each in case.choices.items() if name.partition(".")[2] == field])
        if choice.wrong and random.random() < 0.3:
            return random.choice(choice.wrong)
        return self.space.constants.draw(choice, random)

    def _new_number(self, value: int, have: float, want: float) -> int:
        """A value that may mend a quantity, which is the choice itself, a sum with it, a product or a quotient."""
        random = self.random
        if value == have and random.random() < 0.7:
            return round(want)
        guesses = [value + want - have, value + random.choice((-1, 1)), want]
        if have and want:
            scaled = max(value, 1) * want / have
            # A multiple of the value is still divisible by whatever the value was.
            multiple = value * math.ceil(want / have) if 0 < have < want < math.inf else scaled
            guesses += [scaled, multiple, scaled + 0.5, value + (want - have) / random.choice((2, 3, 4, 8, 32))]
            guesses.append(random.choice([value * have / want, value - want + have, 1]))
        guess = round(max(min(random.choice(guesses), 2.0**62), -(2.0**62)))
        # An empty tensor satisfies nearly anything, and tests nearly nothing.
        return guess if guess > 0 or want <= 0 else 1


def _suspicion(choice: Choice, miss: Miss, may_spoil: bool) -> float:
    is_changed = choice.value != choice.default
    if not miss.topics:
        if is_changed:
            return 4 if choice.topic == "size" else 40
        return 0 if choice.defect and not may_spoil else 1
    weight = 3.0 if is_changed else 1.0
    if choice.defect and not is_changed:
        weight *= 0.5 if may_spoil else 0
    if choice.owner in miss.owners:
        weight *= 4
    elif choice.owner in ("graph", "kernel", "device") or (choice.topic == "size" and not choice.defect):
        weight *= 3
    else:
        weight *= 0.3
    if miss.want is not None and (choice.free in (int, float) or choice.admits(miss.want)):
        weight *= 24 if choice.value == miss.have or type(miss.want) is tuple is choice.free else 3
    elif miss.want == 1 and choice.value is False and not choice.defect:
        # It may make an axis broadcast.
        weight *= 12
    return weight
