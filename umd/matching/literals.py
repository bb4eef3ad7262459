"""Reading a literal in the light of the enum or the layout that it is compared with."""

from typing import NamedTuple

from umd.expr.errors import Fault
from umd.files.diagnostics import Diagnostic, Place, quoted
from umd.files.errors import did_you_mean
from umd.graph import ENUMS
from umd.graph.layout import LAYOUTS, is_order
from umd.graph.registry import suggest_enum_value


class Rank(NamedTuple):
    """What a `shape` asks of a tensor's rank."""

    axes: int
    is_minimum: bool

    def fits(self, rank: int) -> bool:
        return rank >= self.axes if self.is_minimum else rank == self.axes


def check_enum_value(value: str, enum: str) -> None:
    if value in ENUMS[enum]:
        return
    hint = suggest_enum_value(enum, value) or f"; the values are {', '.join(ENUMS[enum])}"
    raise Fault(f"{quoted(value)} is not a {'data type' if enum == 'DataType' else enum}{hint}")


def expand_alias(alias: str, ranks: list[Rank]) -> tuple[int, ...] | None:
    """The axis order that an alias names, or None if that depends on the rank. `ranks` are what `shape` allows."""
    if alias == "contiguous":
        exact = [rank.axes for rank in ranks if not rank.is_minimum]
        return tuple(range(exact[0])) if len(exact) == 1 else None
    if alias not in LAYOUTS:
        hint = did_you_mean(alias, [*LAYOUTS, "contiguous"]) or f"; the aliases are {', '.join(LAYOUTS)}, contiguous"
        raise Fault(f"{quoted(alias)} is not a layout{hint}")
    order = LAYOUTS[alias]
    if ranks and not any(rank.fits(len(order)) for rank in ranks):
        allowed = " or ".join(f"{rank.axes} or more" if rank.is_minimum else str(rank.axes) for rank in ranks)
        raise Fault(f'"{alias}" has rank {len(order)}, but `shape` gives the tensor rank {allowed}')
    return order


def read_order(written: tuple[int, ...], place: Place, faults: list[Diagnostic]) -> tuple[int, ...]:
    """The axes outermost first. It warns if the author seems to have used the other convention."""
    if not is_order(written, len(written)):
        raise Fault(f"an axis order holds each of 0 to {len(written) - 1} once, and {quoted(written)} does not")
    inverted = tuple(sorted(range(len(written)), key=written.__getitem__, reverse=True))
    order, other = (written, inverted) if place.document.has_schema else (inverted, written)
    if _alias_of(order) or not (alias := _alias_of(other)):
        return order
    convention = (
        'a file with "schema" lists axes outermost first'
        if place.document.has_schema
        else 'a file without "schema" gives the rank of each axis\'s stride, 0 being fastest'
    )
    warning = f'{quoted(written)} is "{alias}" only in the other convention: {convention}; write "{alias}"'
    faults.append(place.report("warning", warning))
    return order


def _alias_of(order: tuple[int, ...]) -> str | None:
    return next((alias for alias, axes in LAYOUTS.items() if axes == order), None)
