"""The typing rule of each operator."""

from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from umd.expr import literals
from umd.expr.explain import infix
from umd.expr.operators import MANY, OPERATORS
from umd.expr.scope import Fault, rank_test
from umd.expr.tree import (
    ARRAY,
    BOOL,
    FLOAT,
    INT,
    MAX_LOOP_LENGTH,
    NUMBER,
    STRING,
    Expr,
    Type,
    constant,
    make,
    type_name,
)
from umd.files.diagnostics import Place
from umd.graph import ENUMS
from umd.graph.numbers import round_to_float32

if TYPE_CHECKING:
    from umd.expr.checker import Checker

MAX_LOOP_DEPTH = 3
WHOLE_ORDERS_ONLY = 'in a file without "schema", stride_order can only be compared whole, with a literal; add "schema"'

_REDUCERS = ("+", "*", "min", "max")


class Call:
    """One operator with its arguments as written."""

    def __init__(self, checker: "Checker", name: str, arguments: Any, place: Place) -> None:
        self._checker = checker
        self._name = name
        self._operator = OPERATORS[name]
        self._is_list = isinstance(arguments, list)
        self._written: list[Any] = arguments if self._is_list else [arguments]
        self._place = place / name
        self._has_schema = place.document.has_schema

    def checked(self) -> Expr:
        self._check_arity()
        match self._name:
            case "==" | "!=":
                return self._equality()
            case "in":
                return self._membership()
            case "<" | "<=" | ">" | ">=":
                return make(self._name, BOOL, *self._compared(self._arguments()))
            case "all" | "map":
                return self._loop()
            case "if":
                return self._choice()
            case "value_or_default":
                return self._either(self._alike(self._arguments()))
            case "present" | "not_present":
                return make(self._name, BOOL, *map(self._only_reference, self._arguments()))
            case "shape":
                return self._shape()
            case "has_layout":
                tensor = self._argument(0)
                order = self._checker.read(self._written[1], self._place / 1)
                order = self._like(replace(tensor, flavor="stride_order"), order)
                return make(self._name, BOOL, tensor, self._checker.expect(order, ARRAY, " or a layout's name"))
        if self._operator.result is None:
            return self._arithmetic()
        return make(self._name, self._operator.result, *self._arguments())

    def _check_arity(self) -> None:
        fewest, most, found = self._operator.fewest, self._operator.most, len(self._written)
        if self._name in ("and", "or") and not self._has_schema:
            fewest = 1
        if self._name == "if" and found % 2 == 0:
            raise Fault(f'"if" takes conditions and values in pairs, then an else value; found {found} arguments')
        if not fewest <= found <= most:
            between = " or " if most == fewest + 1 else " to "
            counts = f"{fewest} or more" if most == MANY > found else between.join(map(str, sorted({fewest, most})))
            noun = "arguments" if most > 1 else "argument"
            raise Fault(f'"{self._name}" takes {counts} {noun}, found {found}')

    def _argument(self, index: int, wanted: Type | None = None) -> Expr:
        parameters, place = self._operator.parameters, self._place / index if self._is_list else self._place
        is_compared = self._name in ("==", "!=") or (self._name == "in" and index == 0)
        expr = self._checker.read(self._written[index], place, is_compared)
        return self._expect(expr, wanted or parameters[index if index < len(parameters) else -1])

    def _expect(self, expr: Expr, wanted: Type) -> Expr:
        return expr if expr.type <= wanted else self._checker.expect(expr, wanted, f' for "{self._name}"')

    def _arguments(self) -> list[Expr]:
        return [*map(self._argument, range(len(self._written)))]

    def _arithmetic(self) -> Expr:
        if self._name in _REDUCERS and len(self._written) == 1:
            lone = self._argument(0, NUMBER | ARRAY)
            if not lone.type & ARRAY:
                return lone
            return make(f"reduce_{self._name}", INT, self._expect(lone, ARRAY))
        args = self._arguments()
        keeps_precision = self._name in ("min", "max", "abs") or (self._name == "-" and len(args) == 1)
        flavor = _shared_flavor(args) if keeps_precision else None
        if self._name in ("min", "max"):
            result, args = self._unified(args)
        elif any(arg.type == FLOAT for arg in args):
            result = FLOAT
        else:
            may_be_fraction = self._name == "pow" and not (args[1].op == "constant" and (args[1].value or 0) >= 0)
            result = INT if all(arg.type == INT for arg in args) and not may_be_fraction else NUMBER
        return make(self._name, result, *args, flavor=flavor)

    def _equality(self) -> Expr:
        left, right = self._comparable(*self._compared(self._arguments()))
        return make(self._name if _is_closed(left.type) else f"open_{self._name}", BOOL, left, right)

    def _membership(self) -> Expr:
        value = self._argument(0)
        if not isinstance(self._written[1], list):
            return make("in", BOOL, self._expect(value, NUMBER), self._argument(1))
        value, *items = self._compared([value, *self._checker.read_items(self._written[1], self._place / 1, True)])
        for index, item in enumerate(items):
            value, items[index] = self._comparable(value, item)
        choices = listed(items)
        if choices.op == "constant" and any(item.label for item in items):
            choices.label = f"[{', '.join(map(infix, items))}]"
        return make("in" if all(_is_closed(item.type) for item in items) else "open_in", BOOL, value, choices)

    def _comparable(self, left: Expr, right: Expr) -> tuple[Expr, Expr]:
        """Refuses values that can never be equal. One whose type is open is unknown if it turns out to be another."""
        shared = _widened(left.type) & _widened(right.type)
        if not shared or (left.flavor and right.flavor and left.flavor != right.flavor):
            kinds = [each.flavor if shared else type_name(each.type) for each in (left, right)]
            return left, self._checker.refuse(right.place, f'"{self._name}" cannot compare {kinds[0]} with {kinds[1]}')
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
        """Reads literals as the kind of value that they stand beside: an enum, a 32-bit float or a layout."""
        for model in values:
            if model.flavor:
                return [self._like(model, value) for value in values]
        return values

    def _like(self, model: Expr, expr: Expr) -> Expr:
        if expr.flavor not in (None, model.flavor):
            return expr
        if expr.op == "value_or_default" and not expr.flavor:
            return replace(self._either([self._like(model, arg) for arg in expr.args]), place=expr.place)
        if expr.op == "if" and not expr.label:
            args = list(expr.args)
            for position in _value_positions(args):
                args[position] = self._like(model, args[position])
            return replace(self._chosen(args), place=expr.place)
        if expr.op == "let" and expr.args[0].op in ("let", "if", "value_or_default"):
            # A few names can stand for very many branches, so each counts as a value again.
            if not all(self._checker.admits_value(self._place) for _ in expr.args[0].args):
                return constant(None)
            value = self._like(model, expr.args[0])
            if value.key == expr.args[0].key:
                return expr
            return replace(make("let", value.type, value, flavor=value.flavor), label=expr.label, place=expr.place)
        if expr.flavor:
            return expr
        literal = expr.args[0] if expr.op == "let" else expr
        try:
            if literal.op == "constant":
                value = self._read_as(model, literal)
                if value is not literal.value:
                    label = expr.label if literal.type == ARRAY else infix(expr)
                    return replace(constant(value), label=label, place=expr.place)
            elif model.flavor == "stride_order" and not self._has_schema:
                raise Fault(WHOLE_ORDERS_ONLY)
        except Fault as fault:
            return self._checker.refuse(literal.place, str(fault))
        return expr

    def _read_as(self, model: Expr, literal: Expr) -> Any:
        match model.flavor, literal.value:
            case "float32", number if literal.type <= NUMBER:
                return round_to_float32(number)
            case "stride_order", str(alias):
                while model.op in ("let", "narrowed"):
                    model = model.args[0]
                tensor = (model.label or "$").partition(".")[0][1:]
                return literals.expand_alias(alias, self._checker.scope.ranks.get(tensor, []))
            case "stride_order", tuple(written) if literal.place:
                order, warning = literals.read_order(written, literal.place.document.has_schema)
                if warning:
                    self._checker.faults.append(literal.place.report("warning", warning))
                return order
            case str(enum), str(name) if enum in ENUMS:
                literals.check_enum_value(name, enum)
        return literal.value

    def _unified(self, values: list[Expr]) -> tuple[Type, list[Expr]]:
        """The one type that alternatives share. Ints beside a Float become Floats."""
        shared = _widened(values[0].type)
        for index, value in enumerate(values):
            if not shared & value.type:
                cause = f'the values of "{self._name}" share one type, and this is {type_name(value.type)}'
                values[index] = self._checker.refuse(value.place, f"{cause} after {type_name(values[0].type)}")
            shared &= _widened(values[index].type)
        values = [self._expect(value, shared) for value in values]
        if any(value.type == FLOAT for value in values):
            return FLOAT, [value if value.type == FLOAT else make("as_float", FLOAT, value) for value in values]
        return frozenset().union(*(value.type for value in values)), values

    def _either(self, args: list[Expr]) -> Expr:
        flavor = _shared_flavor(args)
        either, values = self._unified(args)
        return make("value_or_default", either, *values, flavor=flavor)

    def _choice(self) -> Expr:
        last = len(self._written) - 1
        args = [self._argument(index, None if index % 2 or index == last else BOOL) for index in range(last + 1)]
        return self._chosen(args)

    def _chosen(self, args: list[Expr]) -> Expr:
        positions = _value_positions(args)
        values = [args[position] for position in positions]
        flavor = _shared_flavor(values)
        if flavor == "stride_order" and any(value.type == STRING for value in values):
            values = self._alike(values)
        result, values = self._unified(values)
        for position, value in zip(positions, values, strict=True):
            args[position] = value
        return make("if", result, *args, flavor=flavor)

    def _loop(self) -> Expr:
        items = self._argument(0)
        if isinstance(self._written[0], list) and len(self._written[0]) > MAX_LOOP_LENGTH:
            raise Fault(f'"{self._name}" takes an IntArray of at most {MAX_LOOP_LENGTH} elements')
        if self._checker.loop_depth == MAX_LOOP_DEPTH:
            raise Fault(f'"all" and "map" are nested deeper than the limit of {MAX_LOOP_DEPTH}')
        self._checker.loop_depth += 1
        mapped = make("map", ARRAY, make("bounded", ARRAY, items), self._argument(1))
        self._checker.loop_depth -= 1
        return mapped if self._name == "map" else make("all_true", BOOL, mapped)

    def _only_reference(self, expr: Expr) -> Expr:
        if expr.is_reference or (expr.op == "constant" and expr.value is None):
            return expr
        return self._checker.refuse(expr.place, f'"{self._name}" takes references, such as "$bias"')

    def _shape(self) -> Expr:
        tensor, (reference, names) = self._argument(0), self._written
        if not isinstance(names, list):
            return make("at", INT, make("field", ARRAY, tensor, value="dims"), self._argument(1, INT))
        if tensor.op == "constant":
            return tensor
        if not isinstance(reference, str) or not reference[1:].isidentifier():
            raise Fault('"shape" names the axes of a pattern\'s variable, such as "$x"')
        try:
            rank = self._checker.scope.name_axes(reference[1:], names)
        except Fault as fault:
            return self._checker.refuse(self._place / 1, str(fault))
        test = rank_test(replace(tensor, label=reference), [rank])
        return replace(test, label=f"shape({reference}, [{', '.join(names)}])")


def listed(items: list[Expr]) -> Expr:
    if all(item.op == "constant" and item.value is not None and not item.is_reference for item in items):
        return constant(tuple([item.value for item in items]))
    return make("list", ARRAY, *items)


def _shared_flavor(values: list[Expr]) -> str | None:
    flavors = {value.flavor for value in values if value.flavor}
    return flavors.pop() if len(flavors) == 1 else None


def _value_positions(choice: list[Expr]) -> list[int]:
    return [*range(1, len(choice), 2), len(choice) - 1]


def _is_closed(type: Type) -> bool:
    return len(type) == 1 or type == NUMBER


def _widened(type: Type) -> Type:
    return type | NUMBER if type & NUMBER else type
