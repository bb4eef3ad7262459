"""The Python back end. It builds functions as `ast` nodes, so no descriptor text is ever code.

A lowered expression either gives its value, gives None, or raises one of `UNKNOWN`; the last two both mean unknown.
So the common path is straight-line Python, and only an operator that looks at unknown pays for a `try`.
"""

import ast
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import count
from typing import Any, NamedTuple, TypeVar, cast

from umd.expr.core import LOOPS, MAX_INT, MAX_LOOP_LENGTH, MAY_OVERFLOW, MIN_INT, STRICT, UNKNOWN, in_range, unknown
from umd.expr.interpreter import Interpreter, Metadata
from umd.expr.templates import LOAD, POSITION, expression, literal, load, statements
from umd.expr.tree import Binding, Expr
from umd.expr.types import FLOAT, INT, SCALAR, VALUE, class_of, is_closed

Predicate = Callable[[Binding, Metadata], bool]
Values = Callable[[Binding, Metadata], tuple[Any, ...]]
Rows = Callable[[Binding, Sequence[Metadata]], list[tuple[Any, ...]]]
# For each kernel: its metadata, and the bits of all kernels that differ from it in the fields of one group of clauses.
Classes = Sequence[tuple[Metadata, int]]
Filter = Callable[[Binding, Sequence[Classes], int], int]
Function = TypeVar("Function")

# Strict operations on the known values a and b. Each evaluates both, and may keep values in x and y. Any other
# strict operation, or one with more arguments, is a call to its meaning in the core.
_INLINE = {
    **{op: f"a {op} b" for op in ("==", "in", "<", "<=", "+", "-", "*", "/")},
    "!": "not a",
    "min": "y if (x := a) > (y := b) else x",
    "max": "y if (x := a) < (y := b) else x",
    "%": "x % y if (x := a) * (y := b) >= 0 else x % -y",
    "floor_div": "a // b",
    "ceil_div": "-(-a // b)",
    "divisible": "(x := a) is not None and (y := b) != 0 and x % y == 0",
    "at": "a[b]",
    "tail": "a[b:]",
    "has_layout": "a.has_layout(b)",
}
# These raise by themselves if an argument is None, so it needs no test.
_RAISE_AT_NONE = {"+", "-", "*", "/", "%", "floor_div", "ceil_div", "min", "max", "gcd", "at", "length"}
# Longer sums and `if` chains are not written as nested nodes, since compile() recurses on those.
_LONGEST_NESTED = 6
_NEVER_NONE = {"dims", "strides", "dtype", "packed", "virtual", "stride_order", "numel", "span", "attributes"}
_LIMITS = {INT: (MIN_INT, MAX_INT), FLOAT: (-sys.float_info.max, sys.float_info.max)}


def lower_predicate(clauses: Sequence[Expr]) -> Predicate:
    """A function of a binding and a kernel's metadata: are all the clauses true?"""
    lowering = _Lowering()
    with lowering.block() as tests:
        lowering.require(clauses, statements("return False"))
    lowering.add("try: tests\nexcept UNKNOWN: return False\nreturn True", tests=tests)
    return lowering.function("def lowered(binding, kernel): body")


def lower_values(exprs: Sequence[Expr]) -> Values:
    """A function of a binding and a kernel's metadata, which gives each value, or None where it is unknown."""
    lowering = _Lowering()
    lowering.add("return row", row=lowering.row(exprs))
    return lowering.function("def lowered(binding, kernel): body")


def lower_rows(exprs: Sequence[Expr]) -> Rows:
    """A function that gives those values for many kernels. What no kernel changes is worked out only once."""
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
            lowering.require(clauses, statements("alive &= others\ncontinue"))
        lowering.add(loop, tests=tests, group=literal(group))
    lowering.add("return alive")
    return lowering.function("def lowered(binding, classes, alive): body")


class LoweredFunctions:
    """A store of lowered functions, so that packs which agree on some expressions share one function for them."""

    def __init__(self) -> None:
        self._functions: dict[tuple[object, ...], Any] = {}

    def __call__(self, lower: Callable[[Sequence[Expr]], Function], exprs: Sequence[Expr]) -> Function:
        key = (lower, *(expr.key for expr in exprs))
        if key not in self._functions:
            self._functions[key] = lower(exprs)
        return cast(Function, self._functions[key])


def _is_whole_constant(expr: Expr) -> bool:
    return expr.op == "constant" and type(expr.value) is int


class _Lowered(NamedTuple):
    """The Python expression for a core node."""

    node: ast.expr
    may_be_none: bool = False


class _Level(NamedTuple):
    """A block that always runs to its end or leaves for good, so that later code can use what it worked out."""

    statements: list[ast.stmt]
    named: dict[str, _Lowered]


class _Lowering:
    """One function under construction."""

    def __init__(self) -> None:
        self._globals: dict[str, Any] = {"UNKNOWN": UNKNOWN, "unknown": unknown, "in_range": in_range}
        self._names = (f"t{number}" for number in count())
        self._slots: set[int] = set()
        self._statements: list[ast.stmt] = []
        self._levels = [_Level(self._statements, {})]
        self._hoisting = False
        self._proven: set[str] = set()
        self._element: dict[tuple[str, int], str] = {}
        self._fold = Interpreter([])

    def function(self, signature: str) -> Callable[..., Any]:
        loads = []
        for slot in sorted(self._slots):
            loads += statements("name = binding[slot]", name=f"slot{slot}", slot=literal(slot))
        module = ast.Module(statements(signature, body=loads + self._statements), [])
        exec(compile(module, "<lowered>", "exec"), self._globals)
        return cast("Callable[..., Any]", self._globals["lowered"])

    def add(self, snippet: str, **holes: Any) -> None:
        self._statements += statements(snippet, **holes)

    @contextmanager
    def block(self) -> Iterator[list[ast.stmt]]:
        outer, self._statements = self._statements, []
        yield self._statements
        self._statements = outer

    @contextmanager
    def for_each_kernel(self) -> Iterator[list[ast.stmt]]:
        with self.block() as each:
            self._levels.append(_Level(each, {}))
            self._hoisting = True
            yield each
            self._hoisting = False
            self._levels.pop()

    def require(self, clauses: Sequence[Expr], otherwise: list[ast.stmt]) -> None:
        self._levels[-1] = self._levels[-1]._replace(statements=self._statements)
        for clause in {clause.key: clause for clause in clauses}.values():
            self._require(clause, otherwise)
            if len(self._levels) == 1:
                self._proven.add(clause.key)
        if not clauses:
            self.add("pass")

    def row(self, exprs: Sequence[Expr]) -> ast.expr:
        return ast.Tuple([self._caught(self._emit(expr).node) for expr in exprs], LOAD, **POSITION)

    def _require(self, clause: Expr, otherwise: list[ast.stmt]) -> None:
        """Adds code that runs `otherwise`, or raises, at the first part of the clause that is false or unknown."""
        args = clause.args
        match "" if self._is_invariant(clause) else clause.op:
            case "and":
                for arg in args:
                    self._require(arg, otherwise)
            case "or" if len(args) > 1:
                others = self._kleene("or", args[:-1]).node
                with self.block() as last:
                    self._require(args[-1], otherwise)
                self.add("if not others: last", others=others, last=last)
            case "all":
                with self._for_each_item(clause):
                    self._require(args[1], statements("unknown()"))
            case _:
                self.add("if not test: otherwise", test=self._truth(clause), otherwise=otherwise)

    def _truth(self, clause: Expr) -> ast.expr:
        """Code that is truthy just when the clause is true."""
        op, args = "" if self._is_invariant(clause) else clause.op, clause.args
        if op == "==" and args[0].op == "%" and args[1].op == "constant" and args[1].value == 0:
            return expression("a % b == 0", a=self._emit(args[0].args[0]).node, b=self._emit(args[0].args[1]).node)
        if op in ("==", "in") and is_closed(args[0].type):
            # None equals no known value, so one side need not be tested for it.
            left, right = self._emit(args[0]), self._emit(args[1])
            b = self._raising(right) if left.may_be_none or op == "in" else right.node
            return expression(f"a {op} b", a=left.node, b=b)
        if op in ("<", "<=") and len(args) == 3:
            a, b, c = (self._emit(arg).node for arg in args)
            return expression(f"a {op} b {op} c", a=a, b=b, c=c)
        if op in ("<", "<=") and args[0].op in MAY_OVERFLOW and args[0].type == INT and _is_whole_constant(args[1]):
            # The limit is also the test against overflow.
            a, b = self._operation(args[0]), literal(args[1].value)
            return expression(f"low <= a {op} b", low=literal(MIN_INT), a=a, b=b)
        return self._emit(clause).node

    def _known(self, expr: Expr) -> ast.expr:
        return self._raising(self._emit(expr))

    def _raising(self, code: _Lowered) -> ast.expr:
        """Code that raises where it would give None."""
        if not code.may_be_none:
            return code.node
        if isinstance(code.node, ast.Name):
            return expression("value if value is not None else unknown()", value=code.node)
        return expression("x if (x := value) is not None else unknown()", value=code.node, x=next(self._names))

    def _caught(self, node: ast.expr, name: str = "") -> ast.expr:
        """Code that gives None where it would raise."""
        if not name and isinstance(node, ast.Name | ast.Constant):
            return node
        name = name or next(self._names)
        self.add("try: name = value\nexcept UNKNOWN: name = None", name=name, value=node)
        return load(name)

    def _is_invariant(self, expr: Expr) -> bool:
        return self._hoisting and bool(expr.args) and not expr.kernel_fields and not expr.reads_item

    def _emit(self, expr: Expr) -> _Lowered:
        if not (expr.reads_problem or expr.kernel_fields or expr.reads_item):
            value = self._fold(expr) if expr.args else expr.value
            return _Lowered(self._constant(value), value is None)
        if expr.op != "let" and not self._is_invariant(expr):
            return self._translate(expr)
        level = self._levels[-1 if expr.kernel_fields else 0]
        if expr.key not in level.named:
            saved = self._statements, self._hoisting
            self._statements, self._hoisting = level.statements, self._hoisting and bool(expr.kernel_fields)
            code = self._emit(expr.args[0]) if expr.op == "let" else self._translate(expr)
            level.named[expr.key] = _Lowered(self._caught(code.node), may_be_none=True)
            self._statements, self._hoisting = saved
        return level.named[expr.key]

    def _translate(self, expr: Expr) -> _Lowered:
        args = expr.args
        match expr.op:
            case "slot":
                self._slots.add(expr.value)
                return _Lowered(load(f"slot{expr.value}"), may_be_none=True)
            case "field":  # reading a field of None raises by itself
                owner = self._emit(args[0]).node
                return _Lowered(ast.Attribute(owner, expr.value, LOAD, **POSITION), expr.value not in _NEVER_NONE)
            case "entry" | "kernel":
                owner = self._known(args[0]) if args else load("kernel")
                return _Lowered(expression("owner[key]", owner=owner, key=literal(expr.value)), may_be_none=True)
            case "index" | "item":
                return _Lowered(load(self._element[expr.op, expr.value]))
            case "list":
                return _Lowered(ast.Tuple([self._known(arg) for arg in args], LOAD, **POSITION))
            case "narrowed":  # None is of no type, and so needs no test of its own
                test = f"x if classify(x := value) {'is' if len(expr.type) == 1 else 'in'} types else unknown()"
                classify = self._constant(type if expr.type <= VALUE else class_of)
                value, types = (
                    self._emit(args[0]).node,
                    self._constant(next(iter(expr.type)) if len(expr.type) == 1 else expr.type),
                )
                return _Lowered(expression(test, x=next(self._names), classify=classify, value=value, types=types))
            case "and" | "or":
                return self._kleene(expr.op, args)
            case "if":
                return self._choice(args) if len(args) // 2 <= _LONGEST_NESTED else self._long_choice(args)
            case "map" | "all":
                return self._loop(expr)
            case "present":
                return _Lowered(expression("value is not None", value=self._through_name(args[0])))
            case "value_or_default":
                first, fallback = self._through_name(args[0]), self._emit(args[1])
                either = expression("fallback if first is None else first", first=first, fallback=fallback.node)
                return _Lowered(either, fallback.may_be_none)
        return _Lowered(self._in_range(self._operation(expr), expr))

    def _through_name(self, expr: Expr) -> ast.expr:
        """Code that gives the value or None, and is no literal, since Python warns of a literal beside `is`."""
        node = self._emit(expr).node
        return self._caught(node, next(self._names) if isinstance(node, ast.Constant) else "")

    def _constant(self, value: Any) -> ast.expr:
        items = value if type(value) is tuple else (value,)
        if value is None or all(type(item) in SCALAR for item in items):
            return literal(value)
        name = next(self._names)
        self._globals[name] = value
        return load(name)

    def _operation(self, expr: Expr) -> ast.expr:
        raises = expr.op in _RAISE_AT_NONE or (expr.op in ("<", "<=") and len(expr.args) == 2)
        python, args = _INLINE.get(expr.op), [self._emit(arg).node if raises else self._known(arg) for arg in expr.args]
        if expr.op == "as_whole" and expr.args[0].type == INT:
            return args[0]
        if expr.op in ("==", "in") and not is_closed(expr.args[0].type):
            python = None
        if expr.op == "divisible" and expr.args[1].op == "constant" and expr.args[1].value:
            python = "a % b == 0"
        if python and len(args) <= 2:
            return expression(python, a=args[0], b=args[-1], x=next(self._names), y=next(self._names))
        if python and expr.op in ("+", "*") and len(args) <= _LONGEST_NESTED:
            return reduce(lambda a, b: expression(python, a=a, b=b), args)
        return ast.Call(self._constant(STRICT[expr.op]), args, [], **POSITION)

    def _in_range(self, node: ast.expr, expr: Expr) -> ast.expr:
        if expr.op not in MAY_OVERFLOW or (expr.op == "/" and expr.args[0].type == expr.args[1].type == INT):
            return node
        if expr.op in ("floor_div", "ceil_div"):  # Only the least Int overflows, when it is divided by -1.
            if expr.args[1].op == "constant" and expr.args[1].value != -1:
                return node
            checked = "x if (x := value) <= high else unknown()"
            return expression(checked, x=next(self._names), value=node, high=literal(MAX_INT))
        if expr.type not in _LIMITS:
            return expression("in_range(value)", value=node)
        low, high = map(literal, _LIMITS[expr.type])
        checked = "x if low <= (x := value) <= high else unknown()"
        return expression(checked, x=next(self._names), value=node, low=low, high=high)

    def _kleene(self, op: str, args: Sequence[Expr]) -> _Lowered:
        result = next(self._names)
        self._caught(self._emit(args[0]).node, result)
        undecided = "if result is not False: step" if op == "and" else "if not result: step"
        # The new operand stands on the left, so that it decides even after an unknown one.
        for arg in args[1:]:
            with self.block() as step:
                self._caught(expression(f"arg {op} result", arg=self._known(arg), result=result), result)
            self.add(undecided, result=result, step=step)
        return _Lowered(load(result), may_be_none=True)

    def _choice(self, args: Sequence[Expr]) -> _Lowered:
        if args[0].key in self._proven:
            return self._emit(args[1])
        node, may_be_none = self._emit(args[-1])
        for index in range(len(args) - 3, -1, -2):
            condition, taken = self._known(args[index]), self._emit(args[index + 1])
            node, may_be_none = ast.IfExp(condition, taken.node, node, **POSITION), may_be_none or taken.may_be_none
        return _Lowered(node, may_be_none)

    def _long_choice(self, args: Sequence[Expr]) -> _Lowered:
        branches = [
            expression("condition and (value,)", condition=self._known(condition), value=self._emit(value).node)
            for condition, value in zip(args[:-1:2], args[1::2], strict=True)
        ]
        branches.append(expression("(value,)", value=self._emit(args[-1]).node))
        return _Lowered(expression("first[0]", first=ast.BoolOp(ast.Or(), branches, **POSITION)), may_be_none=True)

    def _loop(self, expr: Expr) -> _Lowered:
        result = next(self._names)
        with self.block() as loop, self._for_each_item(expr):
            self.add("result.append(value)", result=result, value=self._known(expr.args[1]))
        guarded = "try: result = []; loop; result = combine(result)\nexcept UNKNOWN: result = None"
        self.add(guarded, result=result, loop=loop, combine=self._constant(LOOPS[expr.op]))
        return _Lowered(load(result), may_be_none=True)

    @contextmanager
    def _for_each_item(self, loop: Expr) -> Iterator[None]:
        source, index, item = self._known(loop.args[0]), next(self._names), next(self._names)
        outer = self._element
        self._element = outer | {("index", loop.value): index, ("item", loop.value): item}
        with self.block() as each:
            yield
        self._element = outer
        header = f"for index, item in enumerate(x if len(x := items) <= {MAX_LOOP_LENGTH} else unknown()): each"
        self.add(header, index=index, item=item, x=next(self._names), items=source, each=each)
