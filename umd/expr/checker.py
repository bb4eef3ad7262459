"""From JSON to a typed tree. Every fault is collected, and checking goes on past it."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from typing import Any

from msgspec.structs import replace

from umd.expr.calls import WHOLE_ORDERS_ONLY, Call, listed
from umd.expr.explain import infix
from umd.expr.operators import MAX_INT, MIN_INT, OPERATORS
from umd.expr.scope import Fault, Scope, indexed, narrowed, require, split_reference
from umd.expr.tree import ANY, INT, VALUE, Expr, Type, constant, make, type_name
from umd.files.diagnostics import (
    MAX_FAULTS,
    DescriptorError,
    Diagnostic,
    Document,
    Place,
    has_errors,
    quoted,
    shortened,
)
from umd.files.documents import Expression
from umd.files.errors import did_you_mean

MAX_DEPTH = 64
MAX_NODES = 20_000
MAX_COST = 1_000_000

NOWHERE = Place(Document("<expression>", b""))

_STRIDE_ORDER = re.compile(r"\$(?!let\.|kernel\.)\w+\.stride_order\b")


class Checker:
    """Checks expressions that share a scope and `let` names. Declare every `let` and `shape` first."""

    def __init__(self, scope: Scope, faults: list[Diagnostic]) -> None:
        self.scope = scope
        self.faults = faults
        self.loop_depth = 0
        self._written_lets: dict[str, tuple[Expression, Place]] = {}
        self._lets: dict[str, Expr] = {}
        self._lets_under_way: list[str] = []
        self._references: dict[str, Expr] = {}
        self._depth = self._nodes = self._let_cost = self._refusals = 0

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
                    case [str(tensor), list(names)] if tensor[1:] in self.scope.tensors or self.scope.is_open:
                        with suppress(Fault):
                            self.scope.name_axes(tensor[1:], names)
            if len(pending) > 4 * MAX_NODES:  # it will be refused for its size
                return

    def lets(self) -> dict[str, Expr]:
        """Every `let`, checked, whether or not anything reads it."""
        return {name: self._let(name) for name in self._written_lets}

    def check(self, written: Expression, place: Place = NOWHERE, wanted: Type = VALUE) -> Expr:
        expr = self.expect(self.read(written, place), wanted)
        if expr.cost + self._let_cost > MAX_COST:
            return self.refuse(place, f"this could take more than the limit of {MAX_COST:,} steps; nest fewer loops")
        return expr

    def fork(self) -> "Checker":
        """A checker that knows the same names and has faults of its own, for use after loading and on any thread."""
        fork = copy(self)
        fork.faults, fork._references, fork._lets_under_way = [], dict(self._references), []
        fork._nodes = fork._refusals = 0
        return fork

    def check_alone(self, written: Expression, wanted: Type = VALUE) -> Expr:
        """An expression that stands in no file. Raises DescriptorError."""
        fork = self.fork()
        expr = fork.check(written, NOWHERE, wanted)
        if has_errors(fork.faults):
            raise DescriptorError(fork.faults)
        return expr

    def refuse(self, place: Place | None, cause: str) -> Expr:
        self._refusals += 1
        if self._refusals <= MAX_FAULTS:
            self.faults.append((place or NOWHERE).error(cause))
        if self._refusals == MAX_FAULTS:
            self.faults.append((place or NOWHERE).report("note", f"checking stopped after {MAX_FAULTS} faults"))
        return constant(None)

    def expect(self, expr: Expr, wanted: Type, role: str = "") -> Expr:
        if expr.type <= wanted:
            return expr
        if expr.type & wanted:
            return replace(narrowed(expr, expr.type & wanted), place=expr.place)
        cause = f"expected {type_name(wanted)}{role}, but {shortened(infix(expr))} is {type_name(expr.type)}"
        return self.refuse(expr.place, cause)

    def admits_value(self, place: Place) -> bool:
        """Counts one more value. False once checking has reached a limit."""
        self._nodes += 1
        if self._nodes == MAX_NODES + 1:
            self.refuse(place, f"the expressions hold more than the limit of {MAX_NODES:,} values")
        return self._nodes <= MAX_NODES and self._refusals < MAX_FAULTS

    def read(self, written: Expression, place: Place, is_compared: bool = False) -> Expr:
        """An expression of any type. `is_compared` is for one side of `==`, `!=` or `in`."""
        if not self.admits_value(place):
            return constant(None)
        self._depth += 1
        try:
            expr = self._read(written, place) if self._depth <= MAX_DEPTH else None
            if expr is None or expr.depth > MAX_DEPTH:
                raise Fault(f"the expression, with the `let` names it reads, is deeper than the limit of {MAX_DEPTH}")
            is_compared_whole = is_compared and expr.flavor
            if not place.document.has_schema and not is_compared_whole and _STRIDE_ORDER.match(expr.label or ""):
                raise Fault(WHOLE_ORDERS_ONLY)
            return replace(expr, place=place)
        except Fault as fault:
            return self.refuse(place, str(fault))
        finally:
            self._depth -= 1

    def read_items(self, written: list[Expression], place: Place, is_compared: bool = False) -> list[Expr]:
        return [self.read(item, place / index, is_compared) for index, item in enumerate(written[:MAX_NODES])]

    def _read(self, written: Expression, place: Place) -> Expr:
        match written:
            case str():
                if written[:1] != "$":
                    return constant(written)
                return constant(written[1:]) if written[:2] == "$$" else self._reference(written)
            case dict() if len(written) == 1:
                ((name, arguments),) = written.items()
                return self._call(name, arguments, place)
            case int() if not MIN_INT <= written <= MAX_INT:
                raise Fault("the number does not fit 64 bits")
            case float() if math.isnan(written):
                raise Fault("NaN equals nothing, so it cannot be a literal")
            case int() | float():
                return constant(written)
            case list():
                return listed([self.expect(item, INT, " in an IntArray") for item in self.read_items(written, place)])
            case dict():
                keys = ", ".join(map(quoted, list(written)[:4])) or "none"
                raise Fault(f'an operation is an object with one key, found {keys}; join several with "and"')
        raise Fault('null is not a value; test for one with "present" or "not_present"')

    def _call(self, name: str, arguments: Any, place: Place) -> Expr:
        if name == "var":
            raise Fault('"var" is not used here; write the reference as a string, such as "$x.dtype"')
        if name not in OPERATORS:
            return self.refuse(place.key(name), f"{quoted(name)} is not an operator{did_you_mean(name, OPERATORS)}")
        return Call(self, name, arguments, place).checked()

    def _reference(self, text: str) -> Expr:
        if text in ("$_", "$_i"):
            if not self.loop_depth:
                raise Fault(f'{text} has a meaning only inside "all" or "map"')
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
            cycle = " -> ".join([*self._lets_under_way[self._lets_under_way.index(name) :], name])
            raise Fault(f"`let` names form a cycle: {cycle}")
        if name not in self._lets:
            outer_loops, self.loop_depth = self.loop_depth, 0
            self._lets_under_way.append(name)
            value = self.check(*self._written_lets[name], ANY)
            self._lets_under_way.pop()
            self.loop_depth = outer_loops
            self._let_cost += value.cost
            self._lets[name] = replace(make("let", value.type, value, flavor=value.flavor), label=f"$let.{name}")
        return self._lets[name]


def compile_expression(
    written: Expression, scope: Scope, wanted: Type = VALUE, lets: Mapping[str, Expression] | None = None
) -> Expr:
    """One expression that stands in no file. Raises DescriptorError."""
    checker = Checker(scope, [])
    checker.declare_lets(lets or {}, NOWHERE)
    checker.declare_shapes(written)
    return checker.check_alone(written, wanted)
