"""From JSON to a tree of core operations. Every fault is collected, and checking goes on past it."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from typing import Any

from msgspec.structs import replace

from umd.expr import errors
from umd.expr.calls import Call, listed
from umd.expr.core import MAX_INT, MAX_LOOP_LENGTH, MIN_INT
from umd.expr.errors import Fault
from umd.expr.fault_log import MAX_NODES, NOWHERE, FaultLog
from umd.expr.operators import OPERATORS
from umd.expr.resolver import Resolver, indexed, require, split_reference
from umd.expr.tree import Expr, constant, make
from umd.expr.types import ANY, INT, TENSOR, VALUE, Type
from umd.files.diagnostics import DescriptorError, Diagnostic, Place, has_errors
from umd.files.documents import Expression

MAX_DEPTH = 64
MAX_LOOP_DEPTH = 3
MAX_COST = 1_000_000

_STRIDE_ORDER = re.compile(r"\$(?!let\.|kernel\.)\w+\.stride_order\b")


class Checker(FaultLog):
    """A checker for expressions that share a scope and `let` names. Declare every `let` and `shape` first."""

    def __init__(self, scope: Resolver, faults: list[Diagnostic]) -> None:
        super().__init__(faults)
        self.scope = scope
        self._written_lets: dict[str, tuple[Expression, Place]] = {}
        self._lets: dict[str, Expr] = {}
        self._lets_under_way: list[str] = []
        self._references: dict[str, Expr] = {}
        self._depth = self._loop_depth = self._let_cost = 0

    def declare_lets(self, lets: Mapping[str, Expression], place: Place) -> None:
        for name, written in lets.items():
            first, first_place = self._written_lets.setdefault(name, (written, place / name))
            if first != written:
                self.faults.append(place.key(name).error(f"$let.{name} is already defined, at {first_place}"))
            self.declare_shapes(written)

    def declare_shapes(self, written: Expression) -> None:
        """Makes axis names readable before the `shape` that gives them. Its faults are reported when it is checked."""
        pending = [written]
        for part in pending:
            if type(part) is list:
                pending += part
            elif type(part) is dict:
                pending += part.values()
                match part.get("shape"):
                    case [str(tensor), list(names)]:
                        with suppress(Fault):
                            self.scope.name_axes(tensor[1:], names)
            if len(pending) > 4 * MAX_NODES:  # it will be refused for its size
                return

    def lets(self) -> dict[str, Expr]:
        """Every `let`, checked, whether or not anything reads it."""
        return {name: self._let(name) for name in self._written_lets}

    def check(self, written: Expression, place: Place = NOWHERE, wanted: Type = VALUE) -> Expr:
        expr = self.expect(self._read(written, place), wanted)
        if expr.cost + self._let_cost > MAX_COST:
            return self.refuse(place, f"this could take more than the limit of {MAX_COST:,} steps; nest fewer loops")
        return expr

    def fork(self) -> "Checker":
        """A checker that knows the same names and has faults of its own, for use after loading and on any thread."""
        fork = copy(self)
        FaultLog.__init__(fork, [])
        fork._references, fork._lets_under_way = dict(self._references), []
        return fork

    def check_alone(self, written: Expression, wanted: Type = VALUE) -> Expr:
        """An expression that stands in no file. Raises DescriptorError."""
        fork = self.fork()
        expr = fork.check(written, NOWHERE, wanted)
        if has_errors(fork.faults):
            raise DescriptorError(fork.faults)
        return expr

    def _read(self, written: Expression, place: Place, is_compared: bool = False) -> Expr:
        """An expression of any type. `is_compared` is for one side of `==`, `!=` or `in`."""
        if not self.admits_value(place):
            return constant(None)
        self._depth += 1
        try:
            expr = self._translate(written, place) if self._depth <= MAX_DEPTH else None
            if expr is None or expr.depth > MAX_DEPTH:
                raise Fault(f"the expression, with the `let` names it reads, is deeper than the limit of {MAX_DEPTH}")
            is_compared_whole = is_compared and expr.flavor
            if not place.document.has_schema and not is_compared_whole and _STRIDE_ORDER.match(expr.label or ""):
                raise Fault(errors.WHOLE_ORDERS_ONLY)
            return replace(expr, place=place)
        except Fault as fault:
            return self.refuse(place, str(fault))
        finally:
            self._depth -= 1

    def _read_items(self, written: list[Expression], place: Place, is_compared: bool = False) -> list[Expr]:
        return [self._read(item, place / index, is_compared) for index, item in enumerate(written[:MAX_NODES])]

    def _translate(self, written: Expression, place: Place) -> Expr:
        match written:
            case str():
                if written[:1] != "$":
                    return constant(written)
                return constant(written[1:]) if written[:2] == "$$" else self._reference(written)
            case dict() if len(written) == 1:
                ((name, arguments),) = written.items()
                if name == "var":
                    raise Fault(errors.VAR)
                if name not in OPERATORS:
                    return self.refuse(place.key(name), errors.no_such_operator(name))
                return self._call(name, arguments, place / name)
            case int() if not MIN_INT <= written <= MAX_INT:
                raise Fault(errors.HUGE_NUMBER)
            case float() if math.isnan(written):
                raise Fault(errors.NAN)
            case int() | float():
                return constant(written)
            case list():
                return listed([self.expect(item, INT, " in an IntArray") for item in self._read_items(written, place)])
            case dict():
                raise Fault(errors.not_one_key(list(written)))
        raise Fault(errors.NULL)

    def _call(self, name: str, arguments: Any, place: Place) -> Expr:
        written = arguments if isinstance(arguments, list) else [arguments]
        _check_count(name, len(written), place.document.has_schema)
        call = Call(name, place, self.scope, self)
        if OPERATORS[name].is_loop:
            return call.typed(self._loop_arguments(name, written[0], written[1], place))
        if name == "shape" and isinstance(written[1], list):
            return self._shape(written[0], written[1], place)
        if name == "in" and isinstance(written[1], list):
            value = self._read(written[0], place / 0, is_compared=True)
            return call.membership(value, self._read_items(written[1], place / 1, is_compared=True))
        if written is arguments:
            return call.typed(self._read_items(written, place, is_compared=name in ("==", "!=")))
        return call.typed([self._read(arguments, place)])

    def _loop_arguments(self, name: str, items: Expression, body: Expression, place: Place) -> list[Expr]:
        args = [self._read(items, place / 0)]
        if isinstance(items, list) and len(items) > MAX_LOOP_LENGTH:
            raise Fault(errors.long_loop(name))
        if self._loop_depth == MAX_LOOP_DEPTH:
            raise Fault(f'"all" and "map" are nested deeper than the limit of {MAX_LOOP_DEPTH}')
        self._loop_depth += 1
        args.append(self._read(body, place / 1))
        self._loop_depth -= 1
        return args

    def _shape(self, reference: Expression, names: list[Any], place: Place) -> Expr:
        tensor = self.expect(self._read(reference, place / 0), TENSOR, ' for "shape"')
        if tensor.op == "constant":
            return tensor
        if not isinstance(reference, str) or not reference[1:].isidentifier():
            raise Fault(errors.SHAPE_OF_FORMULA)
        try:
            test = self.scope.name_axes(reference[1:], names)
        except Fault as fault:
            return self.refuse(place / 1, str(fault))
        return replace(test, label=f"shape({reference}, [{', '.join(names)}])")

    def _reference(self, text: str) -> Expr:
        if text in ("$_", "$_i"):
            if not self._loop_depth:
                raise Fault(errors.outside_loop(text))
            return replace(make("item" if text == "$_" else "index", INT), label=text)
        if text not in self._references:
            self._references[text] = replace(self._resolve(text), label=text)
        return self._references[text]

    def _resolve(self, text: str) -> Expr:
        if text.partition(".")[0] != "$let" or text[1:] in self.scope.symbols:
            return self.scope.resolve(text)
        _, name, *steps = split_reference(text) if "." in text else ("let", "")
        if name not in self._written_lets and self.scope.is_open and self.scope.kernel is None:
            return self.scope.resolve(text)  # a matcher on its own, whose pack may define the name
        require(str(name), self._written_lets, "$let", "name")
        return indexed(self._let(str(name)), steps)

    def _let(self, name: str) -> Expr:
        if name in self._lets_under_way:
            raise Fault(errors.let_cycle(self._lets_under_way[self._lets_under_way.index(name) :]))
        if name not in self._lets:
            outer_loops, self._loop_depth = self._loop_depth, 0
            self._lets_under_way.append(name)
            value = self.check(*self._written_lets[name], ANY)
            self._lets_under_way.pop()
            self._loop_depth = outer_loops
            self._let_cost += value.cost
            self._lets[name] = replace(make("let", value.type, value, flavor=value.flavor), label=f"$let.{name}")
        return self._lets[name]


def _check_count(name: str, found: int, has_schema: bool) -> None:
    fewest = 1 if name in ("and", "or") and not has_schema else OPERATORS[name].fewest
    if name == "if" and found % 2 == 0:
        raise Fault(errors.no_else_value(found))
    if not fewest <= found <= OPERATORS[name].most:
        raise Fault(errors.wrong_count(name, fewest, OPERATORS[name].most, found))


def compile_expression(
    written: Expression, scope: Resolver, wanted: Type = VALUE, lets: Mapping[str, Expression] | None = None
) -> Expr:
    """One expression that stands in no file. Raises DescriptorError."""
    checker = Checker(scope, [])
    checker.declare_lets(lets or {}, NOWHERE)
    checker.declare_shapes(written)
    return checker.check_alone(written, wanted)
