"""From an infix string to the JsonLogic that it stands for. Python's parser reads it, and nothing is ever run."""

import ast
import math
import re
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from umd.expr import errors
from umd.expr.core import MIN_INT
from umd.expr.operators import OPERATORS
from umd.expr.tokens import MAX_LENGTH, PREFIX, STRING_LITERAL, Columns, InfixFault, masked, unquoted
from umd.expr.tree import MAX_DEPTH
from umd.files.diagnostics import quoted
from umd.files.documents import Expression
from umd.files.errors import did_you_mean
from umd.files.jsonc import JsonPath

CONSTANTS = {"true": True, "false": False, "inf": math.inf}

_SYMBOLS: dict[type, str] = {
    ast.And: "and", ast.Or: "or", ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=",
    ast.In: "in", ast.NotIn: "in", ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Mod: "%",
    ast.FloorDiv: "floor_div", ast.Pow: "pow",
}  # fmt: skip
_FUNCTIONS = {name: name for name in OPERATORS if name.isidentifier()}
_FUNCTIONS |= {"any": "some", "bool": "!!", "sum": "+", "product": "*"}
# For each operator that a comprehension can filter, what an element that is left out counts as.
_NEUTRAL = {"all": True, "some": False, "none": False, "+": 0, "*": 1}
_TOO_DEEP = f"the expression is deeper than the limit of {MAX_DEPTH}"
_STRING_LITERAL = re.compile(STRING_LITERAL, re.DOTALL)
_NAME = re.compile(r"\$?[\w.\[\]-]*")


class _Located(NamedTuple):
    value: Any
    columns: Columns


@lru_cache(maxsize=4096)
def parse(text: str) -> Expression:
    """The JsonLogic of an infix string. It is shared, so do not change it. Raises InfixFault."""
    return _Parser(text, locates=False).parse()


@lru_cache(maxsize=1024)
def locate(text: str, path: JsonPath) -> Columns:
    """The characters of a sound infix string that gave the value at this path in its JsonLogic."""
    part, columns = _located(text)
    for step in path:
        part = part[step]
        if isinstance(part, _Located):
            part, columns = part
    return columns


def escaped(text: str) -> str:
    """A text as JsonLogic writes it, so that it is read as neither a reference nor infix."""
    return f"${text}" if text.startswith(("$", PREFIX)) else text


@lru_cache(maxsize=64)
def _located(text: str) -> _Located:
    located: _Located = _Parser(text, locates=True).parse()
    return located


class _Parser:
    """One reading of a string. If it `locates`, which only messages need, each value comes with its columns."""

    def __init__(self, text: str, locates: bool) -> None:
        self._text, self._locates = text, locates
        self._source = masked(text).lstrip()
        self._indent = len(text) - len(self._source)
        self._depth = self._values = 0

    def parse(self) -> Any:
        end = len(self._text)
        if not self._source:
            raise InfixFault('expected an expression; write "$= " for text that starts with "= "', 0, end)
        try:
            return self._read(ast.parse(self._source, mode="eval").body)
        except SyntaxError as error:
            start = min(self._indent + error.offset - 1, end) if error.offset else end
            stop = self._indent + (error.end_offset or 0) - 1
            raise InfixFault(f"not an expression: {error.msg}", start, min(max(stop, start + 1), end + 1)) from None
        except (RecursionError, MemoryError):  # how Python's parser says that it has reached its own limit
            raise InfixFault(_TOO_DEEP, self._indent, end) from None

    def _read(self, node: ast.expr) -> Any:
        self._depth += 1
        self._values += 1
        if self._depth > MAX_DEPTH:
            raise self._fault(node, _TOO_DEEP)
        if self._values > MAX_LENGTH:  # the middle of a mixed chain is written twice
            raise self._fault(node, f"the infix stands for more than the limit of {MAX_LENGTH:,} values")
        value = self._translate(node)
        self._depth -= 1
        return self._marked(value, node, node) if self._locates else value

    def _translate(self, node: ast.expr) -> Any:
        match node:
            case ast.Name():
                return self._name(node)
            case ast.Constant():
                return self._constant(node)
            case ast.Compare():
                return self._comparison(node)
            case ast.BinOp():
                return self._arithmetic(node)
            case ast.BoolOp():
                return self._operation(_SYMBOLS[type(node.op)], *node.values)
            case ast.Call():
                return self._call(node)
            case ast.List() | ast.Tuple():
                return [*map(self._read, node.elts)]
            case ast.UnaryOp(op=ast.Not()):
                return self._operation("!", node.operand)
            case ast.UnaryOp(op=ast.USub()):
                return self._negation(node)
            case ast.IfExp():
                return self._conditional(node)
            case ast.Subscript(slice=ast.Slice() as bounds):
                if bounds.step:
                    raise self._fault(bounds.step, "a slice has no step")
                items, start = self._read(node.value), self._read(bounds.lower) if bounds.lower else 0
                return {"slice": [items, start, *([self._read(bounds.upper)] if bounds.upper else [])]}
            case ast.Subscript():
                return self._operation("at", node.value, node.slice)
            case ast.ListComp() | ast.GeneratorExp():
                return self._comprehension("map", node.elt, node.generators)
        raise self._fault(node, f"{quoted(self._written(node))} has no meaning here")

    def _operation(self, name: str, *arguments: ast.expr) -> Any:
        return {name: [*map(self._read, arguments)]}

    def _name(self, node: ast.Name) -> Any:
        name = self._written(node)
        if _STRING_LITERAL.fullmatch(name):
            return escaped(unquoted(name, self._indent + node.col_offset))
        if not _NAME.fullmatch(name):
            raise self._fault(node, f"{quoted(name)} is not one name, reference or string")
        return name if name[0] == "$" else CONSTANTS.get(name, {"var": name})

    def _constant(self, node: ast.Constant) -> Any:
        if node.value is None:
            raise self._fault(node, errors.NULL.replace("null", "None"))
        if type(node.value) is int and node.value > -MIN_INT:
            raise self._fault(node, errors.HUGE_NUMBER)
        return node.value

    def _negation(self, node: ast.UnaryOp) -> Any:
        """`-3` is a literal, and `-(3)` is an operation."""
        if isinstance(node.operand, ast.Constant | ast.Name) and node.operand.end_col_offset == node.end_col_offset:
            value = self._translate(node.operand)
            if type(value) in (int, float):
                return -value
        return self._operation("-", node.operand)

    def _arithmetic(self, node: ast.BinOp) -> Any:
        """`a + b + c` is one operation, and `(a + b) + c` is two."""
        name, operands, left = _SYMBOLS[type(node.op)], [node.right], node.left
        while name in ("+", "*") and isinstance(left, ast.BinOp) and type(left.op) is type(node.op):
            if left.col_offset != node.col_offset:
                break
            operands.append(left.right)
            left = left.left
        return self._operation(name, left, *reversed(operands))

    def _conditional(self, node: ast.IfExp) -> Any:
        arguments, rest = [node.test, node.body], node.orelse
        while isinstance(rest, ast.IfExp) and rest.end_col_offset == node.end_col_offset:
            arguments += [rest.test, rest.body]
            rest = rest.orelse
        return self._operation("if", *arguments, rest)

    def _comparison(self, node: ast.Compare) -> Any:
        operands, kinds = [node.left, *node.comparators], [*map(type, node.ops)]
        if ast.Is in kinds or ast.IsNot in kinds:
            raise self._fault(node, '"is" has no meaning here; write "==", or "present(...)" to test for a value')
        if len(kinds) == 1:
            return self._pair(kinds[0], *operands)
        if len(set(kinds)) == 1 and len(operands) <= OPERATORS[_SYMBOLS[kinds[0]]].most:
            return self._operation(_SYMBOLS[kinds[0]], *operands)
        pairs = zip(kinds, pairwise(operands), strict=True)
        return {"and": [self._marked(self._pair(kind, *sides), *sides) for kind, sides in pairs]}

    def _pair(self, kind: type, *sides: ast.expr) -> Any:
        comparison = self._operation(_SYMBOLS[kind], *sides)
        return {"!": [comparison]} if kind is ast.NotIn else comparison

    def _call(self, node: ast.Call) -> Any:
        written = self._written(node.func)
        if not isinstance(node.func, ast.Name) or node.keywords:
            raise self._fault(node, f"{quoted(self._written(node))} has no meaning here")
        name = written if written.startswith("$let.") or written in ("zip", "enumerate") else _FUNCTIONS.get(written)
        if name is None:
            hint = did_you_mean(written, _FUNCTIONS) or "; call one of your own as $let.name(...)"
            raise self._fault(node.func, f"{quoted(written)} is not an operator{hint}")
        match node.args:
            case [ast.GeneratorExp() | ast.ListComp() as loop] if name in _NEUTRAL:
                return self._comprehension(name, loop.elt, loop.generators)
            case [tensor, ast.List() | ast.Tuple() as axes] if name == "shape":
                return {name: [self._read(tensor), self._marked([*map(self._axis, axes.elts)], axes, axes)]}
        return self._operation(name, *node.args)

    def _axis(self, node: ast.expr) -> str:
        name = self._written(node)
        return unquoted(name, self._indent + node.col_offset) if _STRING_LITERAL.fullmatch(name) else name

    def _comprehension(self, name: str, element: ast.expr, clauses: list[ast.comprehension]) -> Any:
        first, *later = clauses
        if first.is_async:
            raise self._fault(first.target, '"async" has no meaning here')
        if name == "map" and (later or first.ifs):
            cause = 'only all, any, none, sum and product take an "if" filter or a second "for"'
            raise self._fault(first.ifs[0] if first.ifs else later[0].target, cause)
        if len(clauses) > MAX_DEPTH // 4:
            raise self._fault(first.target, _TOO_DEEP)
        items = self._read(first.iter)
        self._depth += 4 * bool(later)
        body = self._comprehension("some" if name == "none" else name, element, later) if later else self._read(element)
        self._depth -= 4 * bool(later)
        if first.ifs:
            condition = self._operation("and", *first.ifs) if len(first.ifs) > 1 else self._read(first.ifs[0])
            body = {"if": [condition, body, _NEUTRAL[name]]}
        arguments = [items, body, self._marked(self._target(first.target), first.target, first.target)]
        return {name: [{"map": arguments}]} if name in ("+", "*") else {name: arguments}

    def _target(self, node: ast.expr) -> Any:
        return [*map(self._target, node.elts)] if isinstance(node, ast.Tuple | ast.List) else self._written(node)

    def _columns(self, first: ast.expr, last: ast.expr) -> Columns:
        return self._indent + first.col_offset, self._indent + (last.end_col_offset or 0)

    def _written(self, node: ast.expr) -> str:
        return self._text[self._indent + node.col_offset : self._indent + (node.end_col_offset or 0)]

    def _marked(self, value: Any, first: ast.expr, last: ast.expr) -> Any:
        return _Located(value, self._columns(first, last)) if self._locates else value

    def _fault(self, node: ast.expr, cause: str) -> InfixFault:
        return InfixFault(cause, *self._columns(node, node))
