"""Sets of a pack's kernels as the bits of an integer, and a filter that tests equal kernels once."""

from collections.abc import Callable, Iterable, Sequence
from itertools import compress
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


def members(items: Sequence[Item], bits: int) -> tuple[Item, ...]:
    """The items whose bits are set. It takes time only for the stretch between the lowest and the highest."""
    lowest = max((bits & -bits).bit_length() - 1, 0)
    flags = map("1".__eq__, reversed(bin(bits >> lowest)))
    return tuple(compress(items[lowest : bits.bit_length()], flags))


def class_numbers(metadata: Sequence[Metadata], fields: Iterable[str]) -> list[int]:
    """A number from 0 up for each kernel. It is the same for kernels that agree in the fields."""
    columns = [[each.get(field) for each in metadata] for field in fields]
    keys = zip(*columns, strict=True) if columns else [()] * len(metadata)
    numbers: dict[tuple[Any, ...], int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def bitset_filter(groups: Sequence[Sequence[Expr]], metadata: Sequence[Metadata]) -> BitsetFilter:
    """A function that clears the bits of the kernels that fail a clause. A group's clauses read the same fields."""
    coarse, fine, classes = [], [], []
    for group in groups:
        numbers = class_numbers(metadata, group[0].kernel_fields)
        if max(numbers, default=0) < _BLOCK:
            coarse.append(group)
            classes.append(_classes(metadata, numbers))
        else:
            fine.append(group)
    lowered = lower_filter(coarse)
    if not fine:
        return lambda binding, alive: lowered(binding, classes, alive)
    by_block = _filter_by_block(fine, metadata)
    return lambda binding, alive: by_block(binding, lowered(binding, classes, alive))


def _filter_by_block(groups: Sequence[Sequence[Expr]], metadata: Sequence[Metadata]) -> BitsetFilter:
    """A filter for groups that have many classes. It takes a block of kernels at a time, so bitsets stay short."""
    lowered, size = lower_filter(groups), _BLOCK // 8
    blocks = [metadata[start : start + _BLOCK] for start in range(0, len(metadata), _BLOCK)]
    classes = [[_classes(block, class_numbers(block, group[0].kernel_fields)) for group in groups] for block in blocks]

    def apply(binding: Binding, alive: int) -> int:
        flags = bytearray(alive.to_bytes(size * len(blocks), "little"))
        for start, own_classes in zip(range(0, len(flags), size), classes, strict=True):
            if bits := int.from_bytes(flags[start : start + size], "little"):
                flags[start : start + size] = lowered(binding, own_classes, bits).to_bytes(size, "little")
        return int.from_bytes(flags, "little")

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
