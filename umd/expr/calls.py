"""The typing rule of each operator."""

from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from umd.diagnostics import Place, quoted
from umd.expr import literals
from umd.expr.operators import MANY, OPERATORS
from umd.expr.scope import Fault
from umd.expr.tree import ARRAY, BOOL, FLOAT, INT, NUMBER, Expr, Type, constant, make, type_name
from umd.graph.numbers import round_to_float32

if TYPE_CHECKING:
    from umd.expr.checker import Checker

MAX_LOOP_DEPTH = 3
_REDUCERS = ("+", "*", "min", "max")


class Call:
    """One operator with its arguments as written."""

    def __init__(self, checker: "Checker", name: str, arguments: Any, place: Place) -> None:
        self._checker = checker
        self._name = name
        self._operator = OPERATORS[name]
        is_list = isinstance(arguments, list)
        self._written: list[Any] = arguments if is_list else [arguments]
        self._places = [place / name / index for index in range(len(arguments))] if is_list else [place / name]
        self._has_schema = place.document.has_schema

    def checked(self) -> Expr:
        self._check_arity()
        match self._name:
            case "==" | "!=":
                return self._equality()
            case "in":
                return self._membership()
            case "<" | "<=" | ">" | ">=":
                args = self._arguments()
                flavored = next((arg for arg in args if arg.flavor), args[0])
                return make(self._name, BOOL, *(self._like(flavored, arg) for arg in args))
            case "all" | "map":
                return self._loop()
            case "if":
                return self._choice()
            case "value_or_default":
                first, fallback = self._arguments()
                either, values = self._unified([first, self._like(first, fallback)])
                return make(self._name, either, *values, flavor=first.flavor)
            case "present" | "not_present":
                return make(self._name, BOOL, *map(self._only_reference, self._arguments()))
            case "shape":
                return self._shape()
            case "has_layout":
                tensor = self._argument(0)
                order = self._layout(tensor, self._checker.read(self._written[1], self._places[1]))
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
            counts = f"{fewest} or more" if most == MANY > found else " to ".join(map(str, sorted({fewest, most})))
            raise Fault(f'"{self._name}" takes {counts} argument{"s" * (most > 1)}, found {found}')

    def _argument(self, index: int, wanted: Type | None = None) -> Expr:
        parameters = self._operator.parameters
        expr = self._checker.read(self._written[index], self._places[index], self._name in ("==", "!=", "in"))
        return self._expect(expr, wanted or parameters[min(index, len(parameters) - 1)])

    def _expect(self, expr: Expr, wanted: Type) -> Expr:
        return self._checker.expect(expr, wanted, f' for "{self._name}"')

    def _arguments(self) -> list[Expr]:
        return [self._argument(index) for index in range(len(self._written))]

    def _arithmetic(self) -> Expr:
        if self._name in _REDUCERS and len(self._written) == 1:
            lone = self._argument(0, NUMBER | ARRAY)
            if not lone.type & ARRAY:
                return lone
            return make(f"reduce_{self._name}", INT, self._expect(lone, ARRAY))
        args = self._arguments()
        if self._name in ("min", "max"):
            result, args = self._unified(args)
        elif any(arg.type == FLOAT for arg in args):
            result = FLOAT
        else:
            may_be_fraction = self._name == "pow" and not (args[1].op == "constant" and (args[1].value or 0) >= 0)
            result = INT if all(arg.type == INT for arg in args) and not may_be_fraction else NUMBER
        return make(self._name, result, *args)

    def _equality(self) -> Expr:
        left, right = self._arguments()
        left, right = self._like(right, left), self._like(left, right)
        left, right = self._comparable(left, right)
        return make(self._name, BOOL, left, right)

    def _membership(self) -> Expr:
        value = self._argument(0)
        if not isinstance(self._written[1], list):
            return make("in", BOOL, self._expect(value, NUMBER), self._argument(1))
        items = []
        for index, written in enumerate(self._written[1]):
            item = self._like(value, self._checker.read(written, self._places[1] / index, is_compared=True))
            value, item = self._comparable(value, item)
            items.append(item)
        label = f"[{', '.join(item.label or quoted(item.value) for item in items)}]"
        listed = self._checker.listed(items)
        return make("in", BOOL, value, replace(listed, label=label) if listed.op == "constant" else listed)

    def _comparable(self, left: Expr, right: Expr) -> tuple[Expr, Expr]:
        """Refuses values that can never be equal. One whose type is open is unknown if it turns out to be another."""
        shared = _widened(left.type) & _widened(right.type)
        two_enums = left.flavor and right.flavor and left.flavor != right.flavor
        if not shared or two_enums:
            kinds = [each.flavor if two_enums else type_name(each.type) for each in (left, right)]
            return left, self._checker.refuse(right.place, f'"{self._name}" cannot compare {kinds[0]} with {kinds[1]}')
        left, right = self._expect(left, shared), self._expect(right, shared)
        return left, right if len(shared) == 1 or shared == NUMBER else make("alike", shared, right, left)

    def _like(self, model: Expr, literal: Expr) -> Expr:
        """Reads a literal as the kind of value that it stands beside."""
        if literal.op != "constant" or not model.flavor:
            return literal
        if model.flavor == "stride_order":
            return self._layout(model, literal)
        if model.flavor == "float32":
            if not literal.type <= NUMBER:
                return literal
            return replace(constant(round_to_float32(literal.value)), label=str(literal.value), place=literal.place)
        try:
            if isinstance(literal.value, str):
                literals.check_enum_value(literal.value, model.flavor)
        except Fault as fault:
            return self._checker.refuse(literal.place, str(fault))
        return literal

    def _layout(self, owner: Expr, literal: Expr) -> Expr:
        if literal.op != "constant" or not isinstance(literal.value, str | tuple):
            return literal
        while owner.op == "let":
            owner = owner.args[0]
        tensor = (owner.label or "$").partition(".")[0][1:]
        try:
            if isinstance(literal.value, str):
                order = literals.expand_alias(literal.value, self._checker.scope.ranks.get(tensor, []))
                return replace(constant(order), label=quoted(literal.value), place=literal.place)
            order, warning = literals.read_order(literal.value, self._has_schema)
        except Fault as fault:
            return self._checker.refuse(literal.place, str(fault))
        if warning and literal.place:
            self._checker.faults.append(literal.place.report("warning", warning))
        return replace(constant(order), place=literal.place)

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

    def _choice(self) -> Expr:
        last = len(self._written) - 1
        args = [self._argument(index, None if index % 2 or index == last else BOOL) for index in range(last + 1)]
        positions = [*range(1, last, 2), last]
        flavors = {args[position].flavor for position in positions}
        result, values = self._unified([args[position] for position in positions])
        for position, value in zip(positions, values, strict=True):
            args[position] = value
        return make("if", result, *args, flavor=flavors.pop() if len(flavors) == 1 else None)

    def _loop(self) -> Expr:
        items = make("bounded", ARRAY, self._argument(0))
        if self._checker.loop_depth == MAX_LOOP_DEPTH:
            raise Fault(f'"all" and "map" are nested deeper than the limit of {MAX_LOOP_DEPTH}')
        self._checker.loop_depth += 1
        mapped = make("map", ARRAY, items, self._argument(1))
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
            return self._checker.refuse(self._places[1], str(fault))
        test = rank.test(replace(tensor, label=reference))
        return replace(test, label=f"shape({reference}, [{', '.join(names)}])")


def _widened(type: Type) -> Type:
    return type | NUMBER if type & NUMBER else type
