"""From JSON to a tree of core operations. Every fault is collected, and checking goes on past it."""

import math
import re
from collections.abc import Callable, Mapping
from copy import copy
from keyword import iskeyword
from typing import Any, cast

from msgspec.structs import replace

from umd.expr import errors
from umd.expr.calls import Call, items_of, listed
from umd.expr.core import MAX_INT, MIN_INT
from umd.expr.errors import Fault
from umd.expr.expansion import InfixPlace, opened
from umd.expr.fault_log import MAX_NODES, NOWHERE, FaultLog
from umd.expr.lets import Declarations, lets_mentioned
from umd.expr.loops import Local, Locals, Loop, arguments_of
from umd.expr.operators import OPERATORS
from umd.expr.resolver import Resolver, require, split_reference
from umd.expr.tokens import PREFIX, is_infix
from umd.expr.tree import MAX_DEPTH, Expr, constant, make
from umd.expr.types import ANY, ARRAY, BOOL, INT, LIST, TENSOR, VALUE, Type
from umd.files.diagnostics import DescriptorError, Diagnostic, Place, has_errors
from umd.files.documents import Expression

MAX_COST = 1_000_000

_ESCAPES = ("$$", f"${PREFIX}")
_STRIDE_ORDER = re.compile(r"\$(?!let\.|kernel\.)\w+\.stride_order\b")


class Checker(FaultLog):
    """A checker for expressions that share a scope and `let` names. Declare every `let` and `shape` first."""

    def __init__(self, scope: Resolver, faults: list[Diagnostic]) -> None:
        super().__init__(faults)
        self.scope = scope
        self._declared = Declarations(scope)
        self._lets: dict[str, Expr] = {}
        self._lets_called: set[str] = set()
        self._lets_under_way: list[str] = []
        self._references: dict[str, Expr] = {}
        self._locals = Locals()
        self._depth = self._let_cost = self._let_nodes = 0

    def declare_lets(self, lets: Mapping[str, Expression], place: Place) -> None:
        self._declared.add_lets(lets, place, self.faults)

    def declare_shapes(self, written: Expression) -> None:
        """Makes axis names readable before the `shape` that gives them."""
        self._declared.add_shapes(written)

    def lets(self) -> dict[str, Expr]:
        """Every `let` that is a value. All are checked, whether or not anything reads them."""
        declared = self._declared.lets
        values = {name: self._let(name) for name, let in declared.items() if not let.parameters}
        for name, let in declared.items():
            if let.parameters and name not in self._lets_called:
                self._apply(name, [Local(constant(None))] * len(let.parameters))
        return {name: value for name, value in values.items() if value.type != LIST}

    def let_keys(self) -> dict[str, object]:
        """For each `let`, a key that another checker shares only if the name means the same there."""
        self.lets()
        return {name: self._lets[name].key if name in self._lets else self for name in self._declared.lets}

    def check(self, written: Expression, place: Place = NOWHERE, wanted: Type = VALUE) -> Expr:
        if wanted == TENSOR and is_infix(written):  # The formats take no operation there.
            return self.refuse(place, errors.REFERENCE_ONLY)
        expr = self.expect(self._read(written, place, is_named=wanted >= LIST), wanted)
        if expr.cost + self._let_cost > MAX_COST:
            return self.refuse(place, f"this could take more than the limit of {MAX_COST:,} steps; nest fewer loops")
        return expr

    def check_criteria(self, written: Expression, place: Place) -> Expr:
        """A matcher's criteria, which many packs may list."""
        return self._shared(place, lets_mentioned(repr(written)), lambda: self.check(written, place, BOOL))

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

    def _read(self, written: Expression, place: Place, is_compared: bool = False, is_named: bool = False) -> Expr:
        """An expression of any type.

        `is_compared` is for one side of `==`, `!=` or `in`, and `is_named` for what a `let` or a parameter will hold.
        """
        if not self.admits_value(place):
            return constant(None)
        self._depth += 1
        try:
            if type(written) is str and written[:2] == PREFIX:
                written, place = opened(written, place)
            expr = self._translate(written, place, is_named) if self._depth <= MAX_DEPTH else None
            if expr is None or expr.depth > MAX_DEPTH:
                raise Fault(f"the expression, with the `let` names it reads, is deeper than the limit of {MAX_DEPTH}")
            is_compared_whole = is_compared and expr.flavor
            if not place.document.has_schema and not is_compared_whole and _STRIDE_ORDER.match(expr.label or ""):
                raise Fault(errors.WHOLE_ORDERS_ONLY)
            # A literal that is passed on is still read by the conventions of the file that holds it.
            return replace(expr, place=(expr.op == "constant" and expr.place) or place)
        except Fault as fault:
            return self.refuse(fault.place or place, str(fault))
        finally:
            self._depth -= 1

    def _read_among(self, written: Expression, place: Place, names: Locals) -> Local:
        """An expression that can read these local names, and the number of values that it counted as."""
        outer, self._locals, before = self._locals, names, self._nodes
        expr = self._read(written, place, is_named=True)
        self._locals = outer
        return Local(expr, self._nodes - before)

    def _read_items(self, written: list[Expression], place: Place, is_compared: bool = False) -> list[Expr]:
        return [self._read(item, place / index, is_compared) for index, item in enumerate(written[:MAX_NODES])]

    def _translate(self, written: Expression, place: Place, is_named: bool) -> Expr:
        match written:
            case str():
                if written[:1] != "$":
                    return constant(written)
                if known := self._references.get(written):
                    return known
                return constant(written[1:]) if written.startswith(_ESCAPES) else self._reference(written, place)
            case dict() if len(written) == 1:
                ((name, arguments),) = written.items()
                if name in OPERATORS:
                    return self._call(name, arguments, place / name)
                if name == "var":
                    return self._variable(arguments, place)
                if name.startswith("$let."):
                    return self._call_let(name.removeprefix("$let."), arguments, place / name)
                return self.refuse(place.key(name), errors.no_such_operator(name))
            case int() if not MIN_INT <= written <= MAX_INT:
                raise Fault(errors.HUGE_NUMBER)
            case float() if math.isnan(written):
                raise Fault(errors.NAN)
            case int() | float():
                return constant(written)
            case list():
                items = self._read_items(written, place)
                if is_named and any(not item.type & INT for item in items):
                    return make("list", LIST, *(self.expect(item, ANY, " in a list") for item in items))
                return listed([self.expect(item, INT, " in an IntArray") for item in items])
            case dict():
                raise Fault(errors.not_one_key(list(written)))
        raise Fault(errors.NULL)

    def _call(self, name: str, arguments: Any, place: Place) -> Expr:
        written = arguments if isinstance(arguments, list) else [arguments]
        operator = OPERATORS[name]
        if name == "if" or not operator.fewest <= len(written) <= operator.most:
            _check_count(name, len(written), place.document.has_schema)
        if operator.is_loop:
            return Loop(name, self._locals, self, self._read_among).typed(written, place)
        call = Call(name, place, self.scope, self)
        if name == "in":
            return self._membership(call, written, place)
        if name == "shape" and isinstance(names := opened(written[1], place / 1)[0], list):
            return self._shape(written[0], names, place)
        if name == "==" and len(written) > 2:
            return make("and", BOOL, *(self._link(call, written, index, place) for index in range(len(written) - 1)))
        if written is arguments:
            return call.typed(self._read_items(written, place, is_compared=name in ("==", "!=")))
        return call.typed([self._read(arguments, place)])

    def _membership(self, call: Call, written: list[Expression], place: Place) -> Expr:
        items, items_place = opened(written[1], place / 1)
        value = self._read(written[0], place / 0, is_compared=isinstance(items, list))
        if isinstance(items, list):
            return call.membership(value, self._read_items(items, items_place, is_compared=True))
        held = self._read(items, items_place)
        choices = None if held.type == ARRAY else items_of(held)
        return call.membership(value, choices) if choices else call.typed([value, held])

    def _link(self, call: Call, written: list[Expression], index: int, place: Place) -> Expr:
        """The test that one argument of a long `==` equals the next."""
        sides = [self._read(written[each], place / each, is_compared=True) for each in (index, index + 1)]
        return replace(call.typed(sides), place=place / index)

    def _shape(self, written: Expression, names: list[Any], place: Place) -> Expr:
        tensor = self._read(written, place / 0)
        reference = tensor.label or ""
        if tensor.is_stand_in or self.expect(tensor, TENSOR, ' for "shape"').is_stand_in:
            return constant(None)
        if not reference[1:].isidentifier():
            raise Fault(errors.SHAPE_OF_FORMULA)
        try:
            test = self.scope.name_axes(reference[1:], names)
        except Fault as fault:
            return self.refuse(place / 1, str(fault))
        spelt = (f'"{name}"' if iskeyword(name) else name for name in names)
        return replace(test, label=f"shape({reference}, [{', '.join(spelt)}])")

    def _reference(self, text: str, place: Place) -> Expr:
        if text.startswith("$_") and (name := _first_name(text)) in ("$_", "$_i"):
            if name not in self._locals.names:
                raise Fault(errors.outside_loop(name))
            return self._local(name, text[len(name) :], place)
        if text not in self._references:
            self._references[text] = replace(self._resolve(text), label=text)
        return self._references[text]

    def _variable(self, text: Any, place: Place) -> Expr:
        names = self._locals.names
        if type(text) is str and text[:1] != "$" and (name := _first_name(text)) in names:
            return self._local(name, text[len(name) :], place)
        named = [name for name in names if name[0] != "$"]
        if type(text) is not str or not (named or isinstance(place, InfixPlace)):
            raise Fault(errors.VAR)
        raise Fault(errors.no_such_local(_first_name(text), named))

    def _local(self, name: str, steps: str, place: Place) -> Expr:
        """What a loop's variable or a parameter stands for, with the fields and indices that follow its name."""
        expr, size = self._locals.names[name]
        if not self.admits_value(place, size - 1):
            return constant(None)
        if not steps or expr.is_stand_in:
            return expr
        if expr.is_reference and not expr.reads_item:
            return self._reference(f"{expr.label}{steps}", place)
        return self.scope.follow(expr, name, [*split_reference(f"${name.removeprefix('$')}{steps}")[1:]])

    def _resolve(self, text: str) -> Expr:
        if text.partition(".")[0] != "$let" or text[1:] in self.scope.symbols:
            return self.scope.resolve(text)
        _, name, *steps = split_reference(text) if "." in text else ("let", "")
        if self._is_left_to_pack(str(name)):
            return self.scope.resolve(text)
        require(str(name), self._declared.lets, "$let", "name")
        return self.scope.follow(self._let(str(name)), f"$let.{name}", steps)

    def _is_left_to_pack(self, let: str) -> bool:
        """Whether this is a matcher on its own, whose pack may define the name."""
        return let not in self._declared.lets and self.scope.is_open and self.scope.kernel is None

    def _let(self, name: str) -> Expr:
        if name not in self._lets:
            if parameters := self._declared.lets[name].parameters:
                raise Fault(errors.wrong_parameters(name, parameters, 0))
            let = self._declared.lets[name]
            value = self._shared(let.place, let.mentions, lambda: self._body(name, Locals()))
            self._let_cost += value.cost
            self._lets[name] = replace(make("let", value.type, value, flavor=value.flavor), label=f"$let.{name}")
        return self._lets[name]

    def _shared(self, place: Place, mentions: list[str], read: Callable[[], Expr]) -> Expr:
        """What `read` gives. The packs of an engine have much in common, and what has no fault is read once."""
        origin = self._declared.origin(place, mentions)
        scope, value, size = place.document.shared.get(origin, (None, None, 0))
        if scope == self.scope:
            self.admits_value(place, size)
            self._lets_called.update(dict(origin))
        else:
            before = self._nodes - self._let_nodes
            value = read()
            size = self._nodes - self._let_nodes - before
            if origin and not self.faults:
                place.document.shared[origin] = self.scope, value, size
        self._let_nodes += size
        return cast(Expr, value)

    def _call_let(self, name: str, arguments: Any, place: Place) -> Expr:
        given = [self._read_among(*each, self._locals) for each in arguments_of(arguments, place)[:MAX_NODES]]
        if self._is_left_to_pack(name):
            return replace(constant(None), sugar=(f"$let.{name}", tuple(each.expr for each in given)))
        require(name, self._declared.lets, "$let", "name")
        parameters = self._declared.lets[name].parameters
        if not parameters or len(given) != len(parameters):
            raise Fault(errors.wrong_parameters(name, parameters, len(given)))
        return self._apply(name, given)

    def _apply(self, name: str, given: list[Local]) -> Expr:
        """The body of a `let`, with each argument in the place of its parameter."""
        self._lets_called.add(name)
        names = dict(zip(self._declared.lets[name].parameters, given, strict=True))
        value = self._body(name, Locals(names, self._locals.loops))
        if not value.reads_item:
            value = replace(make("let", value.type, value, flavor=value.flavor), cost=value.cost + 1)
        return replace(value, label=None, sugar=(f"$let.{name}", tuple(each.expr for each in given)))

    def _body(self, name: str, names: Locals) -> Expr:
        if name in self._lets_under_way:
            raise Fault(errors.let_cycle(self._lets_under_way[self._lets_under_way.index(name) :]))
        let = self._declared.lets[name]
        outer, self._locals = self._locals, names
        self._lets_under_way.append(name)
        value = self.check(let.written, let.place, ANY | LIST)
        self._lets_under_way.pop()
        self._locals = outer
        return value


def _first_name(text: str) -> str:
    return text.partition(".")[0].partition("[")[0]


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
