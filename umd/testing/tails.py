"""The steps of a generated tail. Each is present by a choice of its own, so that shrinking can drop any of them."""

from collections.abc import Iterator
from typing import NamedTuple

from umd.matching.tails import STEP_EDGES
from umd.testing.choices import ALWAYS, OFTEN, RARELY, SOMETIMES, Chooser
from umd.testing.sketch import NUMBER_KINDS

# The odds of each step.
_ODDS = (OFTEN, OFTEN, OFTEN, SOMETIMES, SOMETIMES, RARELY, RARELY, RARELY)
# What a kernel can get wrong is mostly the reading of side inputs, so steps that have some are drawn more often.
_KINDS = (*("ADD", "MUL") * 10, *(kind for kind in STEP_EDGES if kind.islower() for _ in range(6)), *STEP_EDGES)


class TailStep(NamedTuple):
    """A node to generate: its op, the attributes that are settled, and the name of the tensor on each edge."""

    id: str
    op: str
    attributes: dict[str, str]
    names: dict[str, str]


def present_steps(choose: Chooser, tail: str) -> list[str]:
    ids = {f"{tail}_{number}": odds for number, odds in enumerate(_ODDS, 1)}
    return [id for id, odds in ids.items() if choose(f"{id}.present", "presence", False, [True], odds)]


def tail_steps(choose: Chooser, ids: list[str], values: list[str], result: str) -> Iterator[TailStep]:
    """Steps that each read the last of `values`, and otherwise side inputs or earlier values."""
    for id in ids:
        kind = _KINDS[choose(f"{id}.kind", "step", 0, range(len(_KINDS)), ALWAYS)]
        edges, is_pointwise = STEP_EDGES[kind], kind.isupper()
        names = {edge: f"{id}_{edge}" for edge in edges}
        own = choose(f"{id}.reads_on", "operand_order", edges[0], edges, OFTEN) if is_pointwise else edges[0]
        for edge in edges if is_pointwise else edges[-1:] * (edges[-1] == "epsilon"):
            if edge == own:
                continue
            if is_pointwise and (back := choose(f"{names[edge]}.steps_back", "uid", 0, (1, 2, 2, 3, 9), SOMETIMES * 2)):
                names[edge] = values[-back:][0]
            else:
                choose(f"{names[edge]}.number", "kind", None, NUMBER_KINDS, SOMETIMES * 2)
        names[own] = values[-1]
        values = [*values, result if id == ids[-1] else f"{id}_result"]
        names["out_0" if is_pointwise else "y"] = values[-1]
        yield TailStep(id, "pointwise", {"operation": kind}, names) if is_pointwise else TailStep(id, kind, {}, names)
