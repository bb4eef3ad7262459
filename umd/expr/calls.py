"""The typing rules of operators. They take checked arguments, and give a core expression."""

from msgspec.structs import replace

from umd.expr.errors import (
    RANK_UNKNOWN,
    TEXT_ONLY,
    WHOLE_ORDERS_ONLY,
    Fault,
    cannot_compare,
    mixed_values,
    references_only,
)
from umd.expr.fault_log import FaultLog
from umd.expr.operators import OPERATORS, call
from umd.expr.printing import infix
from umd.expr.resolver import Resolver
from umd.expr.tree import Expr, constant, make
from umd.expr.types import ARRAY, BOOL, FLOAT, INT, LIST, NUMBER, STRING, TENSOR, VALUE, Type, type_name
from umd.files.diagnostics import Place
from umd.float32 import round_to_float32

_CHOICES = ("if", "value_or_default")


class Call:
    """One use of an operator. An operator with a fixed signature needs no rule here, only its row in the table."""

    def __init__(self, name: str, place: Place, scope: Resolver, log: FaultLog) -> None:
        self._name, self._place, self._scope, self._log = name, place, scope, log
        # Whether a literal is compared with just the one value that it is read beside.
        self._has_one_model = name in ("==", "!=", "has_layout")

    def typed(self, args: list[Expr]) -> Expr:
        name, operator = self._name, OPERATORS[self._name]
        if name in ("+", "*", "min", "max") and len(args) == 1:
            lone = self._expect(args[0], NUMBER | ARRAY)
            return make(f"reduce_{name}", INT, self._expect(lone, ARRAY)) if lone.type & ARRAY else lone
        if name == "has_layout":
            tensor = self._expect(args[0], TENSOR)
            order = self._like(replace(tensor, flavor="stride_order"), args[1])
            return make(name, BOOL, tensor, self._log.expect(order, ARRAY, " or a layout's name"))
        if name == "because" and args[1].is_stand_in:
            return self._expect(args[0], BOOL)
        leading = operator.parameters * (len(args) // 2) if name == "if" else operator.parameters
        args = [*map(self._expect, args, leading + operator.parameters[-1:] * len(args))]
        match name:
            case "==" | "!=":
                return call(name, BOOL, *self._comparable(*self._compared(args)))
            case "<" | "<=" | ">" | ">=":
                return call(name, BOOL, *self._compared(args))
            case "in":
                return make(name, BOOL, self._expect(args[0], NUMBER), args[1])
            case "if" | "value_or_default":
                return self._choice(name, args if name == "if" else self._alike(args))
            case "present" | "not_present":
                return call(name, BOOL, *map(self._only_reference, args))
            case "shape":
                size = make("at", INT, make("field", ARRAY, args[0], value="dims"), args[1])
                return replace(size, sugar=(name, tuple(args)))
            case "because" if args[1].op != "constant" or args[1].label:
                return self._log.refuse(args[1].place, TEXT_ONLY)
        return call(name, operator.result, *args) if operator.result else self._arithmetic(args)

    def membership(self, value: Expr, items: list[Expr]) -> Expr:
        """The rule of `in` with a list that is written out, whose items may have any one type."""
        self._has_one_model = bool(value.flavor)
        value, *items = self._compared([self._expect(value, VALUE), *items])
        for index, item in enumerate(items):
            value, items[index] = self._comparable(value, item)
        # A later item may have narrowed the value further than an earlier one.
        choices = listed([self._expect(item, _widened(value.type)) for item in items])
        if choices.op == "constant" and any(item.label for item in items):
            choices.label = f"[{', '.join(map(infix, items))}]"
        return make("in", BOOL, value, choices)

    def _expect(self, expr: Expr, wanted: Type) -> Expr:
        return expr if expr.type <= wanted else self._log.expect(expr, wanted, f' for "{self._name}"')

    def _only_reference(self, expr: Expr) -> Expr:
        is_allowed = expr.is_reference or expr.is_stand_in
        return expr if is_allowed else self._log.refuse(expr.place, references_only(self._name))

    def _arithmetic(self, args: list[Expr]) -> Expr:
        keeps_precision = self._name in ("min", "max", "abs") or (self._name == "-" and len(args) == 1)
        flavor = _shared_flavor(args) if keeps_precision else None
        if self._name in ("min", "max"):
            result, args = self._unified(args)
        elif any(arg.type == FLOAT for arg in args):
            result = FLOAT
        else:
            may_be_fraction = self._name == "pow" and not (args[1].op == "constant" and (args[1].value or 0) >= 0)
            result = INT if all(arg.type == INT for arg in args) and not may_be_fraction else NUMBER
        return call(self._name, result, *args, flavor=flavor)

    def _choice(self, op: str, args: list[Expr]) -> Expr:
        positions = _value_positions(op, len(args))
        values = [args[position] for position in positions]
        flavor = _shared_flavor(values)
        if flavor == "stride_order" and any(value.type == STRING for value in values):
            values = self._alike(values)
        result, values = self._unified(values)
        for position, value in zip(positions, values, strict=True):
            args[position] = value
        return make(op, result, *args, flavor=flavor)

    def _unified(self, values: list[Expr]) -> tuple[Type, list[Expr]]:
        """The one type that alternatives share, and the alternatives in it. Ints beside a Float become Floats."""
        shared = _widened(values[0].type)
        for index, value in enumerate(values):
            if not shared & value.type:
                values[index] = self._log.refuse(value.place, mixed_values(self._name, values[0].type, value.type))
            shared &= _widened(values[index].type)
        values = [self._expect(value, shared) for value in values]
        if any(value.type == FLOAT for value in values):
            return FLOAT, [value if value.type == FLOAT else make("as_float", FLOAT, value) for value in values]
        return frozenset().union(*(value.type for value in values)), values

    def _comparable(self, left: Expr, right: Expr) -> tuple[Expr, Expr]:
        """Two values, narrowed to the type that they share. Values that can never be equal are refused."""
        shared = _widened(left.type) & _widened(right.type)
        if not shared or (left.flavor and right.flavor and left.flavor != right.flavor):
            kinds = [str(each.flavor) if shared else type_name(each.type) for each in (left, right)]
            return left, self._log.refuse(right.place, cannot_compare(self._name, *kinds))
        return self._expect(left, shared), self._expect(right, shared)

    def _compared(self, values: list[Expr]) -> list[Expr]:
        """The sides of a comparison. If one may be a 32-bit float, every number is rounded to 32 bits."""
        values = self._alike(values)
        return [*map(self._rounded, values)] if _shared_flavor(values) == "float32" else values

    def _rounded(self, value: Expr) -> Expr:
        is_rounded = value.op == "constant" or (value.flavor and value.op in ("entry", "field"))
        if is_rounded or not value.type & NUMBER:
            return value
        return replace(make("as_float32", FLOAT, self._expect(value, NUMBER)), place=value.place)

    def _alike(self, values: list[Expr]) -> list[Expr]:
        """The values, with literals read as the kind that they stand beside: an enum, a 32-bit float or a layout."""
        for model in values:
            if model.flavor:
                return [self._like(model, value) for value in values]
        return values

    def _like(self, model: Expr, expr: Expr) -> Expr:
        """The expression, with each literal that it may give read in the model's flavor."""
        # The literals of a value_or_default that has a flavor were read when it was checked.
        if expr.flavor and (expr.flavor != model.flavor or expr.op == "value_or_default"):
            return expr
        if expr.op in _CHOICES and not expr.label:
            args = list(expr.args)
            for position in _value_positions(expr.op, len(args)):
                args[position] = self._like(model, args[position])
            return replace(self._choice(expr.op, args), place=expr.place, sugar=expr.sugar)
        if expr.op == "let" and expr.args[0].op in ("let", *_CHOICES):
            # A few names can stand for very many branches, so each counts as a value again.
            if not all(self._log.admits_value(self._place) for _ in expr.args[0].args):
                return constant(None)
            value = self._like(model, expr.args[0])
            if value.key == expr.args[0].key:
                return expr
            named = make("let", value.type, value, flavor=value.flavor)
            return replace(named, cost=expr.cost, sugar=expr.sugar, label=expr.label, place=expr.place)
        return expr if expr.flavor else self._literal_like(model, expr)

    def _literal_like(self, model: Expr, expr: Expr) -> Expr:
        literal = expr.args[0] if expr.op == "let" else expr
        if literal.op != "constant":
            is_allowed = model.flavor != "stride_order" or self._place.document.has_schema
            return expr if is_allowed else self._log.refuse(literal.place, WHOLE_ORDERS_ONLY)
        try:
            if model.flavor == "float32" and literal.type <= NUMBER:
                value = round_to_float32(literal.value)
            else:
                value = self._scope.read_literal(literal, model, self._log.faults)
        except Fault as fault:
            return self._log.refuse(literal.place, str(fault))
        if value is literal.value:
            return expr
        read = self._axes_in_order(model, literal) if value is None else constant(value)
        return replace(read, label=expr.label if literal.type == ARRAY else infix(expr), place=expr.place)

    def _axes_in_order(self, model: Expr, literal: Expr) -> Expr:
        """The order 0, 1, ... at the rank of a tensor or of its `stride_order`, which is read a second time."""
        read = model.args[0] if model.op == "narrowed" else model
        if not self._has_one_model or not (read.is_reference or read.is_stand_in):
            return self._log.refuse(literal.place, RANK_UNKNOWN)
        axes = make("field", ARRAY, model, value="dims") if model.type == TENSOR else self._expect(model, ARRAY)
        return make("map", ARRAY, axes, make("index", INT))


def listed(items: list[Expr]) -> Expr:
    """The items as one value, which is a constant if they all are."""
    if all(item.op == "constant" and item.value is not None and not item.is_reference for item in items):
        return constant(tuple([item.value for item in items]))
    return make("list", ARRAY, *items)


def items_of(expr: Expr) -> list[Expr] | None:
    """The items of a written list that a `let` or a parameter holds, unless they are known to be Ints."""
    while expr.op == "let":
        expr = expr.args[0]
    if expr.is_stand_in or (expr.op == "symbol" and (expr.label or "").startswith("$let.")):
        return [expr]  # Only a call or a pack will say what it holds, so its items may have any type.
    if expr.type == LIST:
        return list(expr.args)
    if expr.op == "list" and all(item.op == "narrowed" for item in expr.args):
        return [item.args[0] for item in expr.args]
    return None


def _shared_flavor(values: list[Expr]) -> str | None:
    flavors = {value.flavor for value in values if value.flavor}
    return flavors.pop() if len(flavors) == 1 else None


def _value_positions(choice: str, count: int) -> list[int]:
    return [*range(1, count, 2), count - 1] if choice == "if" else [0, 1]


def _widened(type: Type) -> Type:
    return type | NUMBER if type & NUMBER else type
