"""A generated graph is a function of named choices. Searching changes them, and shrinking takes them back."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import islice
from random import Random
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct

from umd.expr import Expr
from umd.expr.tree import walk
from umd.float32 import round_to_float32
from umd.lazy import lazy

Result = TypeVar("Result")

# How often a random graph leaves a choice's default.
ALWAYS, OFTEN, SOMETIMES, RARELY = 1.0, 0.4, 0.12, 0.02

SIZES = (0, 1, 2, 3, 4, 5, 7, 8, 13, 16, 17, 31, 32, 33, 37, 63, 64, 65, 127, 128, 129, 255, 256, 257, 1025)

_LARGEST = 2**40
_SMALL = (1, 2, 2, 3, 3, 4, 5, 6, 7)
_ROUND = (1, 2, 4, 4, 8, 8, 16, 24, 32)
_COMMON_TYPES = ("FLOAT", "HALF", "BFLOAT16")


class Choice(Struct, gc=False):
    """One decision behind a graph. `name` starts with its tensor or node, and `topic` says which fields it moves.

    `options` are its edge cases. It also takes any other value of the type `free`, from `least` up. The values in
    `wrong` make a graph malformed, and so does any but the default of a `defect`.
    """

    name: str
    topic: str
    value: Any
    default: Any
    options: Sequence[Any]
    free: type | None = None
    least: float = -_LARGEST
    wrong: Sequence[Any] = ()
    defect: bool = False

    @property
    def owner(self) -> str:
        return self.name.partition(".")[0]

    def admits(self, value: Any) -> bool:
        if type(value) is self.free and (not isinstance(value, int | float) or self.least <= value <= _LARGEST):
            return True
        listed = (self.default, *self.options, *self.wrong)
        return value in listed and type(value) in [type(each) for each in listed if each == value]

    def spoils(self, value: Any) -> bool:
        return value != self.default if self.defect else value in self.wrong


class Constants:
    """The literals that an author wrote, which is where the edges of a matcher or a kernel tend to lie."""

    def __init__(self, exprs: Iterable[Expr] = (), values: Iterable[Any] = ()) -> None:
        written = [*(expr.value for expr in walk(exprs) if expr.op == "constant"), *values]
        written += [item for value in written if isinstance(value, tuple | frozenset) for item in value]
        ints = {value + step for value in written if type(value) is int and value > 2 for step in (-1, 0, 1)}
        floats = {round_to_float32(value) for value in written if type(value) is float and abs(value) < _LARGEST}
        orders = {value for value in written if type(value) is tuple and set(value) == set(range(len(value)))}
        self._by_type: dict[type | None, list[Any]] = {
            int: sorted(ints),
            float: sorted(floats | {neighbour(value, step) for value in floats for step in (-1, 1)}),
            str: sorted({value for value in written if type(value) is str}),
            tuple: sorted(orders),
        }

    def edges(self, choice: Choice) -> list[Any]:
        """Each value worth trying."""
        near = [] if choice.defect else filter(choice.admits, self._by_type.get(choice.free, ()))
        return list(dict.fromkeys([choice.default, *choice.options, *choice.wrong, *near]))

    def draw(self, choice: Choice, random: Random, is_round: bool = False) -> Any:
        """A likely value. Lower random numbers give simpler ones, which is how Hypothesis shrinks."""
        luck, options = random.randrange(100), choice.options
        if options is SIZES:
            edges = (size for size in self.edges(choice) if size and size <= max(SIZES))
            options = list(edges) if luck >= 85 else _ROUND if is_round else _SMALL
        elif luck < 85 and options and isinstance(options[0], str):
            named = [option for option in options if option in self._by_type[str]]
            options = named or [option for option in options if option in _COMMON_TYPES] or options
        elif luck >= 85 and choice.free is float:
            options = self.edges(choice)
        return random.choice(options or [choice.default])


class _Memo(NamedTuple):
    """What a function gave, the choices that it made, and the earlier ones that it read."""

    result: Any
    made: dict[str, Choice]
    read: dict[str, Choice]


class Chooser:
    """A maker of choices, from `values`. `random` draws those that `like` lacks too; `wildness` scales the odds."""

    def __init__(
        self,
        values: Mapping[str, Any],
        constants: Constants,
        malformed: bool,
        random: Random | None = None,
        like: "Chooser | None" = None,
        wildness: float = 1.0,
    ) -> None:
        self.made: dict[str, Choice] = {}
        self._values, self._constants, self._malformed = values, constants, malformed
        self._random, self._wildness = random, wildness
        self._is_round = random is not None and random.randrange(3) == 2
        self._read: dict[str, Choice] = {}
        self._parts: dict[Hashable, _Memo] = {}
        self._settled, self._like_parts = (like.made, like._parts) if like else ({}, {})
        self._changed = {name for name, _ in values.items() ^ like.values.items()} if like else set()

    @lazy
    def values(self) -> dict[str, Any]:
        """The choices that left their defaults. Read it only when all are made."""
        return {name: choice.value for name, choice in self.made.items() if choice.value != choice.default}

    def part(self, function: Callable[..., Result], *arguments: Hashable) -> Result:
        """Calls `function(self, *arguments)`, which must depend on nothing else.

        A step of a search changes few choices, so most parts can be taken over from `like`.
        """
        key, made = (function, arguments), self.made
        part = self._like_parts.get(key)
        if part and self._is_unchanged(part):
            made.update(part.made)
        else:
            known, self._read = len(made), {}
            result = function(self, *arguments)
            new = dict(islice(made.items(), known, None))
            part = _Memo(result, new, {name: choice for name, choice in self._read.items() if name not in new})
        self._parts[key] = part
        return part.result  # type: ignore[no-any-return]

    def _is_unchanged(self, part: _Memo) -> bool:
        is_still_open = self._changed.isdisjoint(part.made) and self.made.keys().isdisjoint(part.made)
        return is_still_open and part.read.items() <= self.made.items()

    def __call__(
        self,
        name: str,
        topic: str,
        default: Any,
        options: Sequence[Any],
        odds: float = RARELY,
        free: type | None = None,
        least: float = -_LARGEST,
        wrong: Sequence[Any] = (),
        defect: bool = False,
    ) -> Any:
        if name in self.made:
            choice = self._read[name] = self.made[name]
            return choice.value
        if not self._malformed:
            if defect:
                return default
            wrong = ()
        choice = Choice(name, topic, default, default, options, free, least, wrong, defect)
        if name in self._values:
            # Another choice may have changed what this one can be.
            if choice.admits(self._values[name]):
                choice.value = self._values[name]
        elif name not in self._settled and self._random and not defect:
            odds = odds if odds == ALWAYS else odds * self._wildness
            if odds == ALWAYS or (odds and self._random.randrange(200) >= 200 * (1 - odds)):
                choice.value = self._constants.draw(choice, self._random, self._is_round)
        self.made[name] = choice
        return choice.value


def neighbour(number: float, direction: int) -> float:
    """The next whole number, or the next 32-bit float."""
    if isinstance(number, int):
        return number + direction
    return round_to_float32(number + direction * max(math.ulp(number) * 2**29, 2.0**-126))
