"""Sets of a pack's kernels as the bits of an integer, and a filter that tests equal kernels once."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from umd.expr import Binding, Expr, Metadata, lower_filter
from umd.expr.lowering import Classes

Item = TypeVar("Item")
BitsetFilter = Callable[[Binding, int], int]

# Each class of kernels has a bitset, so memory is classes times kernels. One of the two is kept to this many.
_BLOCK = 1024


def bitset(flags: Iterable[bool]) -> int:
    """The integer whose bit `i` is the flag at position `i`."""
    digits = ["1" if flag else "0" for flag in flags]
    return int("".join(reversed(digits)) or "0", 2)


def members(items: Sequence[Item], bits: int, start: int = 0) -> tuple[Item, ...]:
    """The items whose bits are set, where bit 0 stands for the item at `start`."""
    return tuple([items[start + one.start()] for one in re.finditer("1", bin(bits)[:1:-1])])


class KernelClasses:
    """A pack's kernels, in classes that agree in some fields.

    Where classes are many, each block of kernels has its own, so that their bitsets stay short.
    """

    def __init__(self, metadata: Sequence[Metadata], fields: Iterable[str]) -> None:
        columns = [[each.get(field) for each in metadata] for field in fields]
        keys = zip(*columns, strict=True) if columns else [()] * len(metadata)
        seen: dict[tuple[Any, ...], int] = {}
        numbers = [seen.setdefault(key, len(seen)) for key in keys]
        self.count = len(seen)
        size = _BLOCK if len(seen) > _BLOCK else len(metadata)
        # Each block is under the position of its first kernel.
        self.blocks = {
            start: _classes(metadata[start : start + size], numbers[start : start + size])
            for start in range(0, len(metadata), size)
        }

    def split(self, bits: int) -> Iterator[tuple[Metadata, int, int]]:
        """For each class among these kernels: its metadata, the start of its block, and its bits within the block."""
        for start, classes in reversed(self.blocks.items()):
            pending = bits >> start & (1 << len(classes)) - 1
            while pending:
                metadata, others = classes[pending.bit_length() - 1]
                yield metadata, start, pending & ~others
                pending &= others


def bitset_filter(groups: Sequence[tuple[Sequence[Expr], KernelClasses]]) -> BitsetFilter:
    """A function that clears the bits of the kernels that fail a clause. A group's clauses read the same fields."""
    lowered = lower_filter([clauses for clauses, classes in groups if len(classes.blocks) == 1])
    whole = [classes.blocks[0] for _, classes in groups if len(classes.blocks) == 1]
    divided = [(clauses, classes.blocks) for clauses, classes in groups if len(classes.blocks) > 1]
    if not divided:
        return lambda binding, alive: lowered(binding, whole, alive)
    in_block, everyone = lower_filter([clauses for clauses, _ in divided]), (1 << _BLOCK) - 1
    by_start = {start: [blocks[start] for _, blocks in divided] for start in divided[0][1]}

    def apply(binding: Binding, alive: int) -> int:
        alive = lowered(binding, whole, alive)
        return sum(in_block(binding, block, alive >> start & everyone) << start for start, block in by_start.items())

    return apply


def _classes(metadata: Sequence[Metadata], numbers: Sequence[int]) -> Classes:
    examples = dict(zip(numbers, metadata, strict=True))
    # Setting a bit of a long integer would copy all of it.
    flags = {number: bytearray(len(numbers) // 8 + 1) for number in examples}
    for position, number in enumerate(numbers):
        flags[number][position // 8] |= 1 << position % 8
    everyone = (1 << len(numbers)) - 1
    classes = {number: (examples[number], everyone ^ int.from_bytes(flags[number], "little")) for number in examples}
    return [classes[number] for number in numbers]
