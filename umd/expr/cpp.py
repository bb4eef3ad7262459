"""The C++ back end. It writes functions of a `Scope`, which call the operations of the exported `select/core.h`.

What a slot, a field or an entry is in C++ is left to a subclass, so nothing here knows of graphs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from umd.expr.core import MAX_LOOP_LENGTH
from umd.expr.cpp_text import INDENT, WIDTH, Code, Group, Names, braced, call, comment, laid_out, number
from umd.expr.interpreter import Interpreter
from umd.expr.printing import infix
from umd.expr.tree import Expr
from umd.expr.types import ARRAY, BOOL, FLOAT, INT, NODE, STRING, TENSOR, Type
from umd.files.diagnostics import shortened

# The operations that are one call on their arguments. "s" is the scope, whose arena holds what they make.
FUNCTIONS = {
    "and": "allOf(", "or": "anyOf(", "!": "negation(", "present": "present(", "value_or_default": "valueOr(",
    "==": "equal(", "in": "isIn(", "<": "less(", "<=": "atMost(",
    "+": "add(", "*": "multiply(", "-": "subtract(", "/": "divide(", "pow": "power(",
    "%": "modulo(", "floor_div": "floorDiv(", "ceil_div": "ceilDiv(", "gcd": "gcd(", "divisible": "divisible(",
    "min": "least(", "max": "greatest(", "abs": "absolute(", "log2": "logarithm(", "sqrt": "squareRoot(",
    "as_float": "asFloat(", "as_float32": "asFloat32(", "as_whole": "asWhole(",
    "at": "at(", "tail": "slice(", "slice": "slice(", "length": "length(",
    "reduce_+": "sumOf(", "reduce_*": "productOf(", "reduce_min": "leastOf(", "reduce_max": "greatestOf(",
    "before": "before(s, ", "has_layout": "hasLayout(",
}  # fmt: skip
LOOPS = {"map": "mapItems", "all": "allItems"}
# The subclass renders these, or refuses them.
READS = frozenset({"slot", "field", "entry", "kernel", "symbol"})

# Each type's name, its kind in an `Any`, and its unknown value. A value of any other type is an `Any`.
_TYPES = {
    BOOL: ("Bool", "boolean", "Bool()"), INT: ("Int", "whole", "Int()"), FLOAT: ("Float", "real", "Float()"),
    STRING: ("Text", "text", "Text()"), ARRAY: ("Array", "array", "Array()"),
    TENSOR: ("TensorRef", "tensor", "&noTensor"), NODE: ("NodeRef", "node", "&noNode"),
}  # fmt: skip
_ANY = ("Any", "", "Any()")
_LONGEST_COMMENT = 1000


def cpp_type(type: Type) -> str:
    return _TYPES.get(type, _ANY)[0]


def described(expr: Expr, name: str = "") -> str:
    """The expression's file and line, and its infix form."""
    text = (f"{name} = " if name else "") + shortened(infix(expr), _LONGEST_COMMENT)
    return f"{expr.place}: {text}" if expr.place else text


class Renderer(ABC):
    """One namespace of C++. `definitions` has its text so far, in which each name is defined before it is used."""

    def __init__(self) -> None:
        self.definitions: list[str] = []
        self.names = Names()
        self.let_count = 0
        # The function of each `let`. A subclass swaps the table when slots come to mean something else.
        self.lets: dict[str, str] = {}
        self._defined: dict[tuple[str, ...], str] = {}
        self._locals: list[dict[str, None]] = []
        self._choices: list[list[str]] = []
        self._fold = Interpreter([])

    @abstractmethod
    def read(self, expr: Expr) -> Code:
        """The code for one of READS."""

    @abstractmethod
    def word(self, text: str) -> str:
        """The name of the one `Word` that has this text."""

    def define(self, prefix: str, about: str, before: str, after: Code, note: str = "") -> str:
        """Adds a definition, unless there is an equal one, and gives the name that goes between its two parts."""
        key = (before, str(after))
        if key not in self._defined:
            name = self._defined[key] = self.names.fresh(prefix, about)
            text = before + name + after if isinstance(after, str) else laid_out(Group(before + name, [after]))
            self.definitions.append(f"{comment(note)}\n{text}" if note else text)
        return self._defined[key]

    def array(self, type: str, prefix: str, about: str, items: Iterable[Code]) -> str:
        """The name of a constant array, or empty braces, since C++ has no array of no items."""
        items = list(items)
        return self.define(prefix, about, f"constexpr {type} ", Group("[] = {", items, "};")) if items else "{}"

    def function(
        self, returns: str, prefix: str, about: str, body: Callable[[], Iterable[str]], more: str = "", note: str = ""
    ) -> str:
        """Defines a function of the scope and `more` parameters. `body` renders its statements."""
        self._locals.append({})
        self._choices.append([])
        statements = list(body())
        lines = [*self._locals.pop(), *_declared(self._choices.pop()), *statements]
        text = "".join(f"{INDENT}{line}\n" for line in lines)
        return self.define(prefix, about, f"{returns} ", f"(Scope& s{more}) {{\n{text}}}", note)

    def predicate(self, prefix: str, about: str, clauses: Sequence[Expr], notes: Sequence[str] = ()) -> str:
        """Defines a function that says whether all the clauses are true."""

        def body() -> Iterable[str]:
            for clause, note in zip(clauses, notes or map(described, clauses), strict=True):
                if (test := self.truth(clause)) != "true":
                    yield comment(note, 1)
                    is_negated = str(test).startswith("!isKnown")
                    failure = self.truth(clause, False) if is_negated else Group("!", [test])
                    yield laid_out(Group("if (", [failure], ") return false;"), 1)
            yield "return true;"

        return self.function("bool", prefix, about, body)

    def formula(self, prefix: str, about: str, expr: Expr, type: Type) -> str:
        """Defines a function that gives the expression's value."""

        def body() -> Iterable[str]:
            yield laid_out(Group("return ", [self.value(expr, type)], ";"), 1)

        return self.function(cpp_type(type), prefix, about, body, note=described(expr, about))

    def local(self, type: Type, name: str, value: str) -> str:
        """Declares a variable at the top of the function that is being rendered."""
        self._locals[-1][f"const {cpp_type(type)} {name} = {value};"] = None
        return name

    def literal(self, value: Any, type: Type) -> Code:
        """A constant as a value of the type. It is a constant expression in C++ too."""
        if value is None:
            return _TYPES.get(type, _ANY)[2]
        if isinstance(value, str):
            return f"&{self.word(value)}" if type == STRING else f"Any({self.word(value)})"
        if isinstance(value, tuple):
            code = f"Array({self.array('int64_t', 'ints', '', map(number, value)) if value else 'nullptr, 0'})"
        else:
            code = f"{cpp_type(frozenset([value.__class__]))}({number(value)})"
        return code if type in _TYPES else f"Any({code})"

    def value(self, expr: Expr, type: Type | None = None) -> Code:
        """Code that has the C++ type of `type`, or else of the expression's own."""
        type = type or expr.type
        if _is_constant(expr):
            return self.literal(self._fold(expr), type)
        code = self._operation(expr)
        return code if cpp_type(type) == cpp_type(expr.type) else call(f"as<{cpp_type(type)}>", code)

    def truth(self, expr: Expr, wanted: bool = True) -> Code:
        """A plain `bool` that says whether the expression has the wanted value. It stops as soon as it knows."""
        if _is_constant(expr):
            return number(self._fold(expr) is wanted)
        match expr.op, expr.args:
            case "!", (negated,):
                return self.truth(negated, not wanted)
            case "and" | "or", (only,):
                return self.truth(only, wanted)
            case "and" | "or", args:
                joint = " &&" if (expr.op == "and") == wanted else " ||"
                return Group("(", [self.truth(arg, wanted) for arg in args], ")", joint)
            case "if", (guard, taken, last) if guard.op == "present" and last.op == "constant":
                is_enough = last.value is wanted
                parts = [self.truth(guard, not is_enough), self.truth(taken, wanted)]
                return Group("(", parts, ")", " ||" if is_enough else " &&")
            case "present", (value,):
                return call("isKnown" if wanted else "!isKnown", self.value(value))
            case "if", args:
                return self._choice(args, lambda arg: self.truth(arg, wanted), "false")
        return call("isTrue" if wanted else "isFalse", self.value(expr, BOOL))

    def _operation(self, expr: Expr) -> Code:
        op, args = expr.op, expr.args
        if op in READS:
            return self.read(expr)
        if op in LOOPS:
            return self._loop(expr)
        match op:
            case "item" | "index":
                return f"{op}{expr.value or ''}"
            case "let":
                return f"{self._let(expr)}(s)"
            case "narrowed" if expr.type in _TYPES:
                return self.value(args[0], expr.type)
            case "narrowed":
                kinds = [f"Any::{kind}" for type, (_, kind, _) in _TYPES.items() if type <= expr.type]
                return call("onlyIf", self.value(args[0]), *kinds)
            case "if":
                return self._choice(args, lambda arg: self.value(arg, expr.type), self.literal(None, expr.type))
            case "list":
                return Group("list(s, {", [self.value(arg, INT) for arg in args], "})")
            case "in" if (items := self._listed(args[1])) is not None:
                return call("isOneOf", self.value(args[0]), *items)
            case "at" if isinstance(args[0].value, dict):
                codes = (braced(f"&{self.word(text)}", number(code)) for text, code in args[0].value.items())
                return call(
                    "at", f"Span<Code>({self.array('Code', 'codes', '', codes).strip('{}')})", self.value(args[1])
                )
            case "pow":
                return call(f"as<{cpp_type(expr.type)}>", Group(FUNCTIONS[op], map(self.value, args), ")"))
        type = {"value_or_default": expr.type, "and": BOOL, "or": BOOL, "%": INT}.get(op)
        return Group(FUNCTIONS[op], [self.value(arg, type) for arg in args], ")")

    def _listed(self, items: Expr) -> list[Code] | None:
        """The items of a list that is written out, which may have any type. A long one of Ints is left as an array."""
        if items.op == "list":
            return [self.value(item) for item in items.args]
        if (
            items.op != "constant"
            or items.value is None
            or (len(items.value) > 8 and {*map(type, items.value)} == {int})
        ):
            return None
        return [self.literal(item, frozenset([type(item)])) for item in items.value]

    def _choice(self, args: Sequence[Expr], render: Callable[[Expr], Code], unknown: Code) -> Code:
        """Conditional operators, so that only the branch that is taken is worked out."""
        conditions, otherwise = args[:-1:2], render(args[-1])
        last, ends_unknown = [otherwise], str(otherwise) == str(unknown)
        # An unknown condition needs no state where none can occur, or where it gives what a false one does.
        if all(condition.op == "present" for condition in conditions) or (len(conditions) == 1 and ends_unknown):
            tests = [self.truth(condition) for condition in conditions]
        else:
            self._choices[-1].append(name := f"if{sum(map(len, self._choices)) + 1}")
            tests = [call(f"{name}.takes", self.value(condition, BOOL)) for condition in conditions]
            if not ends_unknown:
                last = [Group("", [f"{name}.isOpen", otherwise], "", " ?"), unknown]
        branches = [Group("", [test, render(value)], "", " ?") for test, value in zip(tests, args[1::2], strict=True)]
        return Group("(", [*branches, *last], ")", " :")

    def _loop(self, expr: Expr) -> Code:
        items, suffix = self.value(expr.args[0], ARRAY), expr.value or ""
        self._choices.append([])
        result = self.value(expr.args[1], INT if expr.op == "map" else BOOL)
        head = " ".join([f"[&](Int index{suffix}, Int item{suffix}) {{", *_declared(self._choices.pop()), "return "])
        return call(LOOPS[expr.op], "s", str(MAX_LOOP_LENGTH), items, Group(head, [result], "; }"))

    def _let(self, expr: Expr) -> str:
        if expr.key not in self.lets:
            type, name = cpp_type(expr.type), shortened(infix(expr), WIDTH).removeprefix("$let.")
            place = f"{self.let_count}, s.{'thisKernel' if expr.kernel_fields else 'anyKernel'}"
            recalled = f"if (s.knows({place})) return s.recall<{type}>({self.let_count});"
            self.let_count += 1

            def body() -> list[str]:
                value = self.value(expr.args[0], expr.type)
                return [recalled, laid_out(Group(f"return s.keep<{type}>({place}, ", [value], ");"), 1)]

            self.lets[expr.key] = self.function(type, "let", name, body, note=described(expr.args[0], name))
        return self.lets[expr.key]


def _is_constant(expr: Expr) -> bool:
    return not (expr.reads_problem or expr.kernel_fields or expr.reads_item)


def _declared(choices: list[str]) -> list[str]:
    return [f"Choice {', '.join(choices)};"] if choices else []
