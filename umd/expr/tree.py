"""The typed tree that the checker builds, and that lowering, interpreting and explaining all read."""

from collections.abc import Iterable, Iterator
from hashlib import blake2b
from typing import Any

from msgspec import Struct

from umd.files.diagnostics import Place
from umd.graph import Node, Tensor

# A type is the set of Python classes that a known value may have. Unknown is None.
Type = frozenset[type]
BOOL: Type = frozenset({bool})
INT: Type = frozenset({int})
FLOAT: Type = frozenset({float})
STRING: Type = frozenset({str})
ARRAY: Type = frozenset({tuple})
TENSOR: Type = frozenset({Tensor})
NODE: Type = frozenset({Node})
NUMBER = INT | FLOAT
SCALAR = BOOL | NUMBER | STRING
VALUE = SCALAR | ARRAY
ANY = VALUE | TENSOR | NODE

_TYPE_NAMES = {
    ANY: "anything",
    VALUE | TENSOR: "a value or Tensor",
    VALUE: "a scalar or IntArray",
    SCALAR: "a scalar",
    NUMBER: "a number",
    BOOL: "Bool",
    INT: "Int",
    FLOAT: "Float",
    STRING: "a string",
    ARRAY: "IntArray",
    TENSOR: "Tensor",
    NODE: "a node",
}

# What expressions read: the graph, the device, a map of named symbols, then the pattern's nodes and tensors.
Binding = list[Any]
GRAPH_SLOT, DEVICE_SLOT, SYMBOLS_SLOT, FIRST_PATTERN_SLOT = range(4)

MAX_LOOP_LENGTH = 64

_NO_FIELDS = frozenset[str]()


class Expr(Struct, eq=False, gc=False):
    """`op` is an operator's name, or one of these, whose detail is in `value`:

    constant; slot (of the binding); field (an attribute of its argument); entry (of a map); kernel (a metadata field);
    item and index (of the enclosing `map`); let (a name for its argument).
    """

    op: str
    type: Type
    args: tuple["Expr", ...]
    value: Any
    # Equal keys mean equal values under every binding.
    key: str
    depth: int
    # Nodes evaluated at worst, with each loop at its longest and a `let` name as one.
    cost: int
    kernel_fields: frozenset[str]
    reads_problem: bool
    reads_item: bool
    # An enum's name, "float32" or "stride_order": how to read a literal that is compared with this.
    flavor: str | None = None
    # How the author wrote it, where that is not the operator and its arguments.
    label: str | None = None
    place: Place | None = None

    @property
    def is_reference(self) -> bool:
        return self.label is not None and self.label.startswith("$")


def make(op: str, type: Type, *args: Expr, value: Any = None, flavor: str | None = None) -> Expr:
    key, depth, cost = f"{op}:{value!r}(", 0, 1
    fields = frozenset([value]) if op == "kernel" else _NO_FIELDS
    reads_problem, reads_item = op == "slot", op == "item" or op == "index"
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
    if op == "map":
        cost, reads_item = cost + MAX_LOOP_LENGTH * args[1].cost, args[0].reads_item
    elif op == "let":
        cost = 1
    return Expr(op, type, args, value, f"{key})", depth + 1, cost, fields, reads_problem, reads_item, flavor)


def constant(value: Any) -> Expr:
    """None gives an unknown of any type, which also stands in for a faulty expression."""
    expr = make("constant", ANY if value is None else frozenset([type(value)]), value=value)
    if type(value) is tuple:
        expr.cost += len(value) // 8
    return expr


def slot(index: int, type: Type = ANY) -> Expr:
    return make("slot", type, value=index)


def type_name(type: Type) -> str:
    if type in _TYPE_NAMES:
        return _TYPE_NAMES[type]
    return " or ".join(name for part, name in _TYPE_NAMES.items() if len(part) == 1 and part <= type)


def conjuncts(expr: Expr) -> list[Expr]:
    """The clauses that must all be true for `expr` to be."""
    if expr.op != "and" or expr.label:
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
