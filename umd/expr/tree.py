"""The tree of core operations that the checker builds, and that every back end reads."""

from collections.abc import Iterable, Iterator
from hashlib import blake2b
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from umd.expr.core import CORE, LOOPS, MAX_LOOP_LENGTH
from umd.expr.types import ANY, BOOL, Type, type_name
from umd.files.diagnostics import Place

# What expressions read: the graph, the device, a map of named symbols, then the pattern's nodes and tensors.
Binding = list[Any]
GRAPH_SLOT, DEVICE_SLOT, SYMBOLS_SLOT, FIRST_PATTERN_SLOT = range(4)

MAX_DEPTH = 64

_NO_FIELDS = frozenset[str]()
_NUMBERED = frozenset({*LOOPS, "item", "index"})


class Expr(Struct, eq=False, gc=False):
    """A core operation and its arguments. The fields from `flavor` on are for the checker and for messages only."""

    op: str
    type: Type
    args: tuple["Expr", ...]
    # What an operation in `core.READS` reads, or a loop's number.
    value: Any
    # Equal keys mean equal values under every binding.
    key: str
    depth: int
    # Nodes evaluated at worst, with each loop at its longest and a `let` name as one.
    cost: int
    kernel_fields: frozenset[str]
    reads_problem: bool
    # A bit for the number of each enclosing loop whose element or position it reads.
    reads_item: int
    # An enum's name, "float32" or "stride_order": how to read what is compared with this.
    flavor: str | None = None
    # The operator and the arguments that the author wrote, where they are sugar for this.
    sugar: tuple[str, tuple["Expr", ...]] | None = None
    # The text that the author wrote, where that is no operator: a reference, or a layout's name.
    label: str | None = None
    place: Place | None = None

    @property
    def as_written(self) -> tuple[str, tuple["Expr", ...]]:
        return self.sugar or (self.op, self.args)

    @property
    def is_stand_in(self) -> bool:
        """Whether it stands in for what cannot be checked: a faulty expression, or a parameter with no argument."""
        return self.op == "constant" and self.value is None

    @property
    def is_reference(self) -> bool:
        return self.label is not None and self.label.startswith("$")


def make(op: str, type: Type, *args: Expr, value: Any = None, flavor: str | None = None) -> Expr:
    """A node of a core operation. `operators.call` also takes the operators that are sugar."""
    assert op in CORE, op
    if value is None and op in _NUMBERED:
        value = 0
    key, depth, cost = f"{op}:{value!r}(", 0, 1
    fields = frozenset([value]) if op == "kernel" else _NO_FIELDS
    reads_problem, reads_item = op == "slot", 1 << value if op == "item" or op == "index" else 0
    for arg in args:
        key += arg.key
        cost += arg.cost
        if arg.depth > depth:
            depth = arg.depth
        if arg.kernel_fields:
            fields |= arg.kernel_fields
        reads_problem |= arg.reads_problem
        reads_item |= arg.reads_item
    if len(key) > 400:  # keys of shared subtrees would otherwise double at each level
        key = f"({blake2b(key.encode(), digest_size=16).hexdigest()}"
    if op in LOOPS:
        cost += MAX_LOOP_LENGTH * args[1].cost
        reads_item = args[0].reads_item | args[1].reads_item & ~(1 << value)
    elif op == "let":
        cost = 1
    return Expr(op, type, args, value, f"{key})", depth + 1, cost, fields, reads_problem, reads_item, flavor)


def constant(value: Any) -> Expr:
    """A literal. None gives an unknown of any type, which also stands in for a faulty expression."""
    expr = make("constant", ANY if value is None else frozenset([type(value)]), value=value)
    if type(value) is tuple:
        expr.cost += len(value) // 8
    return expr


def slot(index: int, type: Type = ANY) -> Expr:
    return make("slot", type, value=index)


def narrowed(expr: Expr, type: Type) -> Expr:
    """A value whose type is not known until it is read. It is unknown if it turns out to have another type."""
    return make("narrowed", type, expr, value=type_name(type), flavor=expr.flavor)


def because(condition: Expr, text: Expr) -> Expr:
    """The condition, with the text that leads its decline."""
    return replace(make("and", BOOL, condition), sugar=("because", (condition, text)))


def conjuncts(expr: Expr) -> list[Expr]:
    """The clauses that must all be true for `expr` to be."""
    if expr.sugar and expr.sugar[0] == "because":
        condition, text = expr.sugar[1]
        return [replace(because(clause, text), place=clause.place) for clause in conjuncts(condition)]
    if expr.op != "and" or expr.label or expr.sugar:
        return [expr]
    return [clause for arg in expr.args for clause in conjuncts(arg)]


def walk(exprs: Iterable[Expr]) -> Iterator[Expr]:
    """Each node once, in reading order, through `let` names too."""
    seen: set[int] = set()
    pending = list(exprs)[::-1]
    while pending:
        expr = pending.pop()
        if id(expr) not in seen:
            seen.add(id(expr))
            yield expr
            pending += expr.args[::-1]


def references(exprs: Iterable[Expr]) -> dict[str, Expr]:
    """Every reference that the expressions read, by its text."""
    return {expr.label: expr for expr in walk(exprs) if expr.label and expr.is_reference}
