"""Making a case small and plain while something stays true of it, with few tests, since one may cost a compile."""

from collections.abc import Callable
from itertools import combinations
from typing import Any

from umd.testing.choices import SIZES, Choice
from umd.testing.space import Case, Space

_MOST_ROUNDS = 6


def shrink(space: Space, case: Case, holds: Callable[[Case], bool]) -> Case:
    """A small case of which `holds` is true. It is asked at most once about any graph, and largest gains first."""
    shrinker = _Shrinker(space, case, holds)
    for _ in range(_MOST_ROUNDS):
        before = shrinker.best
        sizes = [name for name in before.values if before.choices[name].topic == "size"]
        shrinker.reset(sizes)
        shrinker.reset([name for name in before.values if name not in sizes])
        for name in sorted(shrinker.best.values, key=lambda name: -_magnitude(shrinker.best.choices[name])):
            shrinker.lower(name)
        shrinker.merge()
        if shrinker.best is before:
            break
    return shrinker.best


class _Shrinker:
    def __init__(self, space: Space, case: Case, holds: Callable[[Case], bool]) -> None:
        self.best = case
        self._space, self._holds = space, holds
        self._verdicts = {_identity(case): True}

    def reset(self, names: list[str]) -> None:
        """Puts choices back to their defaults: all of them at once, or else each half."""
        names = [name for name in names if name in self.best.values]
        rest = {name: value for name, value in self.best.values.items() if name not in names}
        if names and not self._attempt(rest) and len(names) > 1:
            self.reset(names[: len(names) // 2])
            self.reset(names[len(names) // 2 :])

    def lower(self, name: str) -> None:
        if name not in self.best.values or not _magnitude(choice := self.best.choices[name]):
            return
        failing, holding = max(choice.least, 0), choice.value
        for value in _stepping_stones(holding):
            if value != choice.default and self._attempt({**self.best.values, name: value}):
                holding = value
                break
            failing = value
        while holding - failing > 1:
            middle = int(failing + holding) // 2
            if self._attempt({**self.best.values, name: middle}):
                holding = middle
            else:
                failing = middle

    def merge(self) -> None:
        """Joins axes where only their product matters, since one long axis is plainer and can be lowered further."""
        sizes = [name for name, choice in self.best.choices.items() if choice.options is SIZES]
        for first, second in combinations(sizes, 2):
            values = dict(self.best.values)
            # With the first axis the only long one, the rank can fall too.
            if second in values and (first in values or first == sizes[0]):
                values[first] = values.get(first, 1) * values.pop(second)
                self._attempt(values)

    def _attempt(self, values: dict[str, Any]) -> bool:
        case = self._space.make(values)
        if case is None or case.values == self.best.values or case.elements > max(self.best.elements, 64):
            return False
        # A well-formed graph is the better witness, however small the other.
        if len(case.defects) > len(self.best.defects):
            return False
        identity = _identity(case)
        if identity not in self._verdicts:
            self._verdicts[identity] = self._holds(case)
        if self._verdicts[identity]:
            self.best = case
        return self._verdicts[identity]


def _identity(case: Case) -> tuple[object, ...]:
    return case.graph.key, repr(case.kernel), case.device


def _magnitude(choice: Choice) -> int:
    return max(choice.value, 0) if choice.free is int and choice.value is not None else 0


def _stepping_stones(number: int) -> list[int]:
    """Smaller numbers to try before bisecting, which stumbles where a multiple or a certain remainder is needed."""
    powers = [2**power for power in range(number.bit_length())]
    stones = {3, *powers, *(power + number % power for power in powers)}
    stones.update(number // factor for factor in (2, 3, 5, 7) if number % factor == 0)
    return sorted(stone for stone in stones if stone < number)
