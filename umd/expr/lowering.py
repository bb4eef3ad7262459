"""Turns typed expressions into Python functions. They are built as `ast` nodes, so no descriptor text is ever code.

A lowered expression either gives its value, gives None, or raises one of `UNKNOWN`; the last two both mean unknown.
So the common path is straight-line Python, and only an operator that looks at unknown pays for a `try`.
"""

import ast
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import count
from typing import Any, NamedTuple

from umd.expr.interpreter import Kernel
from umd.expr.operators import EVERY_OPERATOR, MAX_INT, MIN_INT, UNKNOWN, in_range, unknown
from umd.expr.templates import POSITION, literal, load, template
from umd.expr.tree import FLOAT, INT, Binding, Expr

Predicate = Callable[[Binding, Kernel], bool]
Values = Callable[[Binding, Kernel], tuple[Any, ...]]
Rows = Callable[[Binding, Sequence[Kernel]], list[tuple[Any, ...]]]
# For each kernel: its metadata, and the bits of all kernels that differ from it in the fields of one group of clauses.
Classes = Sequence[tuple[Kernel, int]]
Filter = Callable[[Binding, Sequence[Classes], int], int]

_LONGEST_INLINED = 8
_NEVER_NONE = frozenset({"dims", "strides", "dtype", "packed", "virtual", "stride_order", "numel", "attributes"})
_LIMITS = {INT: (MIN_INT, MAX_INT), FLOAT: (-sys.float_info.max, sys.float_info.max)}


def lower_predicate(clauses: Sequence[Expr]) -> Predicate:
    """A function of a binding and a kernel's metadata: are all the clauses true?"""
    lowering = _Lowering()
    with lowering.block() as tests:
        lowering.require(clauses, template("return False"))
    lowering.add("try: tests\nexcept UNKNOWN: return False\nreturn True", tests=tests)
    return lowering.function("def lowered(binding, kernel): body")


def lower_values(exprs: Sequence[Expr]) -> Values:
    """A function of a binding and a kernel's metadata, which gives each value, or None where it is unknown."""
    lowering = _Lowering()
    lowering.add("return row", row=lowering.row(exprs))
    return lowering.function("def lowered(binding, kernel): body")


def lower_rows(exprs: Sequence[Expr]) -> Rows:
    """The same for many kernels at once. What does not depend on the kernel is worked out only once."""
    lowering = _Lowering()
    with lowering.for_each_kernel() as each:
        lowering.add("rows.append(row)", row=lowering.row(exprs))
    lowering.add("rows = []\nfor kernel in kernels: each\nreturn rows", each=each)
    return lowering.function("def lowered(binding, kernels): body")


def lower_filter(groups: Sequence[Sequence[Expr]]) -> Filter:
    """A function that clears, in a bitset of kernels, those for which a clause is not true.

    Each group of clauses runs once for each distinct value of its fields among the kernels that are still alive.
    """
    loop = """
pending = alive
while pending:
    kernel, others = classes[group][pending.bit_length() - 1]
    pending &= others
    try: tests
    except UNKNOWN: alive &= others
if not alive: return 0"""
    lowering = _Lowering()
    for group, clauses in enumerate(groups):
        with lowering.for_each_kernel() as tests:
            lowering.require(clauses, template("alive &= others\ncontinue"))
        lowering.add(loop, tests=tests, group=literal(group))
    lowering.add("return alive")
    return lowering.function("def lowered(binding, classes, alive): body")


class _Code(NamedTuple):
    node: ast.expr
    may_be_none: bool = False


class _Level(NamedTuple):
    """A block that always runs to its end or leaves for good, so that later code can use what it worked out."""

    statements: list[ast.stmt]
    named: dict[str, _Code]


class _Lowering:
    def __init__(self) -> None:
        self._globals: dict[str, Any] = {"UNKNOWN": UNKNOWN, "unknown": unknown, "in_range": in_range}
        self._names = (f"t{number}" for number in count())
        self._slots: set[int] = set()
        self._statements: list[ast.stmt] = []
        self._levels = [_Level(self._statements, {})]
        self._hoisting = False
        self._proven: set[str] = set()
        self._element = ("", "")

    def function(self, signature: str) -> Callable[..., Any]:
        loads = [
            statement
            for slot in sorted(self._slots)
            for statement in template("name = binding[slot]", name=f"slot{slot}", slot=literal(slot))
        ]
        module = ast.Module(template(signature, body=loads + self._statements), [])
        exec(compile(module, "<lowered>", "exec"), self._globals)
        lowered: Callable[..., Any] = self._globals["lowered"]
        return lowered

    def add(self, source: str, **holes: Any) -> None:
        self._statements += template(source, **holes)

    @contextmanager
    def block(self) -> Iterator[list[ast.stmt]]:
        outer, self._statements = self._statements, []
        yield self._statements
        self._statements = outer

    @contextmanager
    def for_each_kernel(self) -> Iterator[list[ast.stmt]]:
        with self.block() as statements:
            self._levels.append(_Level(statements, {}))
            self._hoisting = True
            yield statements
            self._hoisting = False
            self._levels.pop()

    def require(self, clauses: Sequence[Expr], otherwise: list[ast.stmt]) -> None:
        self._levels[-1] = self._levels[-1]._replace(statements=self._statements)
        for clause in clauses:
            self.add("if not clause: otherwise", clause=self._emit(clause).node, otherwise=otherwise)
            if len(self._levels) == 1:
                self._proven.add(clause.key)
        if not clauses:
            self.add("pass")

    def row(self, exprs: Sequence[Expr]) -> ast.expr:
        return ast.Tuple([self._never_raising(expr) for expr in exprs], ast.Load(), **POSITION)

    def _known(self, expr: Expr) -> ast.expr:
        """Code that raises where it would give None."""
        node, may_be_none = self._emit(expr)
        if not may_be_none:
            return node
        if isinstance(node, ast.Name):
            return _expression("value if value is not None else unknown()", value=node)
        return _expression("kept if (kept := value) is not None else unknown()", value=node, kept=next(self._names))

    def _never_raising(self, expr: Expr) -> ast.expr:
        """Code that gives None where it would raise."""
        return self._caught(self._emit(expr).node)

    def _caught(self, node: ast.expr, name: str = "") -> ast.expr:
        if not name and isinstance(node, ast.Name | ast.Constant):
            return node
        name = name or next(self._names)
        self.add("try: name = value\nexcept UNKNOWN: name = None", name=name, value=node)
        return load(name)

    def _emit(self, expr: Expr) -> _Code:
        is_invariant = self._hoisting and expr.args and not expr.kernel_fields and not expr.reads_item
        if expr.op != "let" and not is_invariant:
            return self._translate(expr)
        level = self._levels[-1 if expr.kernel_fields else 0]
        if expr.key not in level.named:
            saved = self._statements, self._hoisting
            self._statements, self._hoisting = level.statements, self._hoisting and bool(expr.kernel_fields)
            code = self._emit(expr.args[0]) if expr.op == "let" else self._translate(expr)
            level.named[expr.key] = _Code(self._caught(code.node), may_be_none=True)
            self._statements, self._hoisting = saved
        return level.named[expr.key]

    def _translate(self, expr: Expr) -> _Code:
        args = expr.args
        match expr.op:
            case "constant":
                return _Code(self._constant(expr.value), expr.value is None)
            case "slot":
                self._slots.add(expr.value)
                return _Code(load(f"slot{expr.value}"), may_be_none=True)
            case "field":
                owner = self._emit(args[0]).node
                return _Code(ast.Attribute(owner, expr.value, ast.Load(), **POSITION), expr.value not in _NEVER_NONE)
            case "entry":
                entry = _expression("owner[key]", owner=self._known(args[0]), key=literal(expr.value))
                return _Code(entry, may_be_none=True)
            case "kernel":
                return _Code(_expression("kernel[key]", key=literal(expr.value)))
            case "index" | "item":
                return _Code(load(self._element[expr.op == "item"]))
            case "and" | "or":
                return self._kleene(expr.op, args)
            case "if":
                return self._choice(args)
            case "map":
                return self._map(*args)
            case "present" | "not_present":
                test = "value is not None" if expr.op == "present" else "value is None"
                tests = [_expression(test, value=self._through_name(arg)) for arg in args]
                return _Code(ast.BoolOp(ast.And(), tests, **POSITION) if len(tests) > 1 else tests[0])
            case "value_or_default":
                first, fallback = self._through_name(args[0]), self._emit(args[1])
                either = _expression("fallback if first is None else first", first=first, fallback=fallback.node)
                return _Code(either, fallback.may_be_none)
        return _Code(self._operation(expr))

    def _through_name(self, expr: Expr) -> ast.expr:
        """Python warns of a literal beside `is`."""
        node = self._emit(expr).node
        return self._caught(node, next(self._names) if isinstance(node, ast.Constant) else "")

    def _constant(self, value: Any) -> ast.expr:
        if value is None or isinstance(value, int | float | str):
            return literal(value)
        name = next(self._names)
        self._globals[name] = value
        return load(name)

    def _operation(self, expr: Expr) -> ast.expr:
        operator = EVERY_OPERATOR[expr.op]
        python = operator.python
        if expr.op == "rank":  # reading a field of None raises by itself
            return _expression(str(python), a=self._emit(expr.args[0]).node)
        args = [self._known(arg) for arg in expr.args]
        if expr.op == "divisible" and expr.args[1].op == "constant" and expr.args[1].value:
            python = "a % b == 0"
        if python and len(args) == max(operator.fewest, min(operator.most, 2)):
            node = _expression(python, **dict(zip("ab", args, strict=False)))
        elif python and operator.result is None and 2 < len(args) <= _LONGEST_INLINED:
            node = reduce(lambda a, b: _expression(python, a=a, b=b), args)
        else:
            node = ast.Call(self._constant(operator.meaning), args, [], **POSITION)
        if not operator.may_overflow:
            return node
        if expr.type not in _LIMITS:
            return _expression("in_range(value)", value=node)
        low, high = map(literal, _LIMITS[expr.type])
        checked = "kept if low <= (kept := value) <= high else unknown()"
        return _expression(checked, kept=next(self._names), value=node, low=low, high=high)

    def _kleene(self, op: str, args: Sequence[Expr]) -> _Code:
        result = next(self._names)
        self._caught(self._emit(args[0]).node, result)
        undecided = "if result is not False: step" if op == "and" else "if not result: step"
        # The new operand stands on the left, so that it decides even after an unknown one.
        for arg in args[1:]:
            with self.block() as step:
                self._caught(_expression(f"arg {op} result", arg=self._known(arg), result=result), result)
            self.add(undecided, result=result, step=step)
        return _Code(load(result), may_be_none=True)

    def _choice(self, args: Sequence[Expr]) -> _Code:
        if len(args) == 1:
            return self._emit(args[0])
        if args[0].key in self._proven:
            return self._emit(args[1])
        condition, taken, other = self._known(args[0]), self._emit(args[1]), self._choice(args[2:])
        return _Code(ast.IfExp(condition, taken.node, other.node, **POSITION), taken.may_be_none or other.may_be_none)

    def _map(self, items: Expr, formula: Expr) -> _Code:
        loop = """
try:
    result = []
    for index, item in enumerate(items): each
    result = tuple(result)
except UNKNOWN: result = None"""
        result, source = next(self._names), self._known(items)
        outer, self._element = self._element, (next(self._names), next(self._names))
        with self.block() as each:
            self.add("result.append(value)", result=result, value=self._known(formula))
        self.add(loop, result=result, index=self._element[0], item=self._element[1], items=source, each=each)
        self._element = outer
        return _Code(load(result), may_be_none=True)


def _expression(source: str, **holes: Any) -> ast.expr:
    (statement,) = template(source, **holes)
    assert isinstance(statement, ast.Expr)
    return statement.value
