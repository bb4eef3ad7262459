"""What the device and the arguments' types ask of a launch's numbers, as conditions."""

import math
from collections.abc import Sequence

from ingestor.recipe import ScalarType
from umd.expr import BOOL, INT, Expr
from umd.expr.core import MAX_INT, MIN_INT
from umd.expr.resolver import Resolver
from umd.expr.tree import constant, make
from umd.files.diagnostics import Place
from umd.matching.conditions import Condition, Conditions

INT_RANGES = {"i32": (-(2**31), 2**31 - 1), "u32": (0, 2**32 - 1), "i64": (MIN_INT, MAX_INT)}
_LARGEST_FLOAT32 = float.fromhex("0x1.fffffep127")


class Limits(Conditions):
    """The limits of some launches. One that is added holds trivially wherever `when` is false."""

    def __init__(self, scope: Resolver) -> None:
        self.when = constant(True)
        self._scope = scope

    def add(self, test: Expr, cause: str, shown: tuple[Expr, ...], place: Place) -> None:
        if self.when.value is not True:
            test = make("if", BOOL, self.when, test, constant(True))
        self.append(Condition(test, cause, shown, place))

    def add_workspace(self, size: Expr, place: Place, key: str = "workspace_bytes") -> None:
        self._within(key, size, 0, constant(MAX_INT), place / key)

    def add_launch(self, grid: Sequence[Expr], block: Sequence[Expr], shared: Expr, place: Place) -> None:
        threads = self._device("max_threads_per_block")
        for axis, blocks, size in zip("xyz", grid, block, strict=True):
            self._within(f"grid.{axis}", blocks, 1, self._device(f"max_grid_{axis}"), place / "grid" / axis)
            most = self._device("max_block_z") if axis == "z" else threads
            self._within(f"block.{axis}", size, 1, most, place / "block" / axis)
            if blocks.value != 1:
                total, most = make("*", INT, blocks, size), self._device("max_grid_threads")
                self._within(f"grid.{axis} times block.{axis}", total, 1, most, place / "grid" / axis)
        if (block[1].value, block[2].value) != (1, 1):
            self._within("the number of threads in a block", make("*", INT, *block), 1, threads, place / "block")
        self._within("shared_mem_bytes", shared, 0, self._device("lds_size"), place / "shared_mem_bytes")

    def add_scalar(self, name: str, type: ScalarType, value: Expr, place: Place, length: int | None = None) -> None:
        """Adds the limits of an argument. With a `length`, the value is an array of at most so many whole numbers."""
        if type == "f32":
            tests = [
                make("!", BOOL, make("<", BOOL, constant(low), value, constant(high)))
                for low, high in ((_LARGEST_FLOAT32, math.inf), (-math.inf, -_LARGEST_FLOAT32))
            ]
        else:
            low, high = map(constant, INT_RANGES[type])
            ends = [value]
            if length:
                ends = [make("value_or_default", INT, make(op, INT, value), low) for op in ("reduce_min", "reduce_max")]
            tests = [test for end in ends for test in _between(low, end, high)]
            if length:
                tests.append(make("<=", BOOL, make("length", INT, value), constant(length)))
        fit = f"{type}[{length}]" if length else type
        for test in tests:
            self.add(test, f'the argument "{escaped(name)}" is {{}}, which does not fit {fit}', (value,), place)

    def _device(self, limit: str) -> Expr:
        return make("value_or_default", INT, self._scope.resolve(f"$device.{limit}"), constant(MAX_INT))

    def _within(self, what: str, value: Expr, lowest: int, highest: Expr, place: Place) -> None:
        cause = f"{what} is {{}}, and must be a whole number from {lowest} to {{}}"
        if value.op != "constant" or value.value != lowest:
            for test in _between(constant(lowest), value, highest):
                self.add(test, cause, (value, highest), place)


def escaped(text: str) -> str:
    """An author's text, made fit to stand in a condition's cause."""
    return text.replace("{", "{{").replace("}", "}}")


def as_whole(value: Expr) -> Expr:
    """The value as an Int. It is unknown if it has a fraction."""
    return value if value.type == INT else make("as_whole", INT, value)


def _between(low: Expr, value: Expr, high: Expr) -> list[Expr]:
    return [make("<=", BOOL, low, value), make("<=", BOOL, value, high)]
