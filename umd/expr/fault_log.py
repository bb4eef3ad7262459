"""Collecting the faults of expressions, so that checking can go on past each one."""

from msgspec.structs import replace

from umd.expr.errors import wrong_type
from umd.expr.tree import Expr, constant, narrowed
from umd.expr.types import Type
from umd.files.diagnostics import MAX_FAULTS, Diagnostic, Document, Place

MAX_NODES = 20_000

NOWHERE = Place(Document("<expression>", b""))


class FaultLog:
    """The faults found so far, and the counts of faults and of values at which checking stops."""

    def __init__(self, faults: list[Diagnostic]) -> None:
        self.faults = faults
        self._nodes = self._refusals = 0

    def refuse(self, place: Place | None, cause: str) -> Expr:
        """Records a fault, and gives an unknown of any type to stand in for the faulty expression."""
        self._refusals += 1
        # The body of a loop or of a `let` with parameters is checked once for each use.
        if self._refusals <= MAX_FAULTS and (fault := (place or NOWHERE).error(cause)) not in self.faults[-MAX_FAULTS:]:
            self.faults.append(fault)
        if self._refusals == MAX_FAULTS:
            self.faults.append((place or NOWHERE).report("note", f"checking stopped after {MAX_FAULTS} faults"))
        return constant(None)

    def expect(self, expr: Expr, wanted: Type, role: str = "") -> Expr:
        """The expression, narrowed to the wanted type. It is refused if it cannot have that type."""
        if expr.type <= wanted:
            return expr
        if expr.type & wanted:
            return replace(narrowed(expr, expr.type & wanted), place=expr.place)
        return self.refuse(expr.place, wrong_type(expr, wanted, role))

    def admits_value(self, place: Place, count: int = 1) -> bool:
        """Counts more values. False once checking has reached a limit."""
        self._nodes += count
        if MAX_NODES < self._nodes <= MAX_NODES + count:
            self.refuse(place, f"the expressions hold more than the limit of {MAX_NODES:,} values")
        return self._nodes <= MAX_NODES and self._refusals < MAX_FAULTS
