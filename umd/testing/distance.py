"""How far a condition is from holding, and what would bring it nearer."""

import math
from collections.abc import Collection, Iterable
from functools import lru_cache
from itertools import pairwise
from operator import eq, ge, gt, le, lt, ne
from typing import Any, NamedTuple

from umd.expr import Binding, Expr, Interpreter, Metadata
from umd.expr.interpreter import Elements
from umd.expr.tree import DEVICE_SLOT, FIRST_PATTERN_SLOT, walk
from umd.testing.choices import neighbour

# Each comparison of the core, and the relation that holds when it is false.
_OPPOSITE = {"==": "!=", "<": ">=", "<=": ">"}
_HOLDS = {"==": eq, "!=": ne, "<": lt, "<=": le, ">": gt, ">=": ge}
# The topics of the choices that move a field or an operator. Any other field is its own topic.
_TOPICS = {
    **dict.fromkeys(("dims", "numel", "flops"), ("size",)),
    **dict.fromkeys(("strides", "span"), ("size", "layout")),
    **dict.fromkeys(("packed", "stride_order", "has_layout"), ("layout",)),
    **dict.fromkeys(("dtype", "element_bytes", "compute_data_type"), ("dtype",)),
    **dict.fromkeys(("logical_bytes", "arithmetic_intensity"), ("size", "dtype")),
    **dict.fromkeys(("virtual", "ragged", "value_f32", "is_runtime_pass_by_value"), ("kind",)),
    **dict.fromkeys(("present", "value_or_default"), ("presence",)),
    **dict.fromkeys(("ragged_offset_tensor_uid", "ragged_offset_multiplier"), ("kind",)),
    **dict.fromkeys(("step_count", "side_count"), ("presence", "step")),
    **dict.fromkeys(("side_bytes", "side_span", "code"), ("presence", "step", "size", "layout")),
    "node_count": ("node_count", "presence"),
    "kernel": ("kernel",),
}
_UNKNOWN_DISTANCE = 1.25
# What a constant reads: no choice has this topic.
_NOTHING = frozenset({""})


class Miss(NamedTuple):
    """A value that is `have`, and should be `want`, or just something else if that is None.

    Choices with these `topics` move it, most likely those of these `owners`. No topics means that any might.
    """

    topics: Collection[str] = ()
    owners: Collection[str] = ()
    have: Any = None
    want: Any = None


class Gap(NamedTuple):
    """A distance, and the misses behind it. It is falsy at zero. Each comparison that fails adds at least a half."""

    distance: float = 0.0
    misses: tuple[Miss, ...] = ()

    def __bool__(self) -> bool:
        return self.distance > 0

    def times(self, weight: int) -> "Gap":
        return Gap(self.distance * weight, self.misses)


_NO_GAP = Gap()


def all_of(gaps: Iterable[Gap]) -> Gap:
    total = _NO_GAP
    for gap in gaps:
        if gap.distance > 0:
            total = gap if total is _NO_GAP else Gap(total.distance + gap.distance, total.misses + gap.misses)
    return total


def any_of(gaps: Iterable[Gap]) -> Gap:
    listed = list(gaps)
    nearest = min((gap.distance for gap in listed), default=1.0)
    return Gap(nearest, all_of(listed).misses if nearest else ())


def apart(difference: float) -> float:
    """The distance for a difference. It lies between a half and 1, and still slopes far out."""
    bits = math.log2(1 + abs(difference))
    return 0.5 + 0.5 * bits / (bits + 8)


def to_at_most(amount: int, limit: int, topics: Collection[str]) -> Gap:
    return Gap(apart(amount / max(limit, 1)), (Miss(topics, (), amount, limit // 2),)) if amount > limit else Gap()


class GapMeter:
    """A measure of the gaps of conditions, under one binding and kernel."""

    def __init__(self, binding: Binding, kernel: Metadata) -> None:
        self._binding = binding
        self._evaluate = Interpreter(binding, kernel).value
        self._elements: Elements = {}
        self._loops: tuple[Expr, ...] = ()

    def to_fail(self, clause: Expr) -> Gap:
        """The gap to the clause's declining, which it also does when it is unknown."""
        return self.to(clause, False) if self._value(clause) else Gap()

    def to(self, expr: Expr, wanted: bool = True) -> Gap:
        """The gap to the condition's having the wanted value."""
        value = self._value(expr)
        if value is wanted:
            return Gap()
        distance = _UNKNOWN_DISTANCE if value is None else 1.0
        return self._by_operation(expr, wanted) or Gap(distance, (self._miss(expr, value, wanted),))

    def _by_operation(self, expr: Expr, wanted: bool) -> Gap | None:
        """The gap, for the core operations whose arguments show a way to close it."""
        op, args = expr.op, expr.args
        match op:
            case "let" | "!":
                return self.to(args[0], wanted != (op == "!"))
            case "and" | "or":
                return (all_of if wanted == (op == "and") else any_of)(self.to(arg, wanted) for arg in args)
            case "if":
                return self._choice(args, wanted)
            case "all":
                return self._loop(expr, wanted)
            case "present":
                return Gap(1.0, (self._miss(args[0], None, None),))
        values = list(map(self._value, args))
        if None in values:
            misses = tuple(self._miss(arg, None, None) for arg in args if self._value(arg) is None)
            return Gap(_UNKNOWN_DISTANCE, misses)
        if op in _OPPOSITE:
            relation, pairs = op if wanted else _OPPOSITE[op], pairwise(zip(args, values, strict=True))
            return (all_of if wanted else any_of)(self._compare(relation, *left, *right) for left, right in pairs)
        match op, values:
            case "in", [value, items]:
                gaps = (self._compare("==" if wanted else "!=", args[0], value, args[1], item) for item in items[:64])
                return (any_of if wanted else all_of)(gaps)
            case "divisible", [number, divisor]:
                return self._divisible(args, number, divisor, wanted)
            case "has_layout", [tensor, order]:
                misses = Miss(["layout"], [tensor.name], None, order if wanted else None), self._miss(expr, None, None)
                if not wanted:
                    # A tensor with one long axis has every layout.
                    return Gap(0.5 + 0.4 / (1 + sum(size > 1 for size in tensor.dims)), (*misses, Miss(["size"])))
                return Gap(0.5 + 0.2 * (not tensor.packed) + 0.2 * (tensor.stride_order != order), misses)
        return None

    def _choice(self, args: tuple[Expr, ...], wanted: bool) -> Gap:
        ways, passed = [], Gap()
        for condition, value in zip(args[:-1:2], args[1::2], strict=True):
            ways.append(all_of([passed, self.to(condition), self.to(value, wanted)]))
            passed = all_of([passed, self.to(condition, False)])
        return any_of([*ways, all_of([passed, self.to(args[-1], wanted)])])

    def _loop(self, loop: Expr, wanted: bool) -> Gap | None:
        if not (items := self._value(loop.args[0])):
            return None
        outer, gaps = (self._elements, self._loops), []
        self._loops += (loop.args[0],)
        for element in enumerate(items):
            self._elements = {**self._elements, loop.value: element}
            gaps.append(self.to(loop.args[1], wanted))
        self._elements, self._loops = outer
        return (all_of if wanted else any_of)(gaps)

    def _compare(self, relation: str, left: Expr, a: Any, right: Expr, b: Any) -> Gap:
        are_numbers = {type(a), type(b)} <= {int, float}
        if (are_numbers or relation in ("==", "!=")) and _HOLDS[relation](a, b):
            return Gap()
        if relation == "==" and left.op == "%" and type(b) is int and 0 <= b < self._value(left.args[1]):
            return self._to_remainder(left.args[0], self._value(left.args[1]), b)
        if are_numbers:
            step = {"<": -1, ">": 1, "!=": 1}.get(relation, 0)
            for_a, for_b = (neighbour(b, step), neighbour(a, -step)) if step else (b, a)
            if relation not in ("==", "!=") and left.reads_problem != right.reads_problem:
                moved, still, have, want = (left, right, a, for_a) if left.reads_problem else (right, left, b, for_b)
                inner = self._to_pass(moved, want, want > have) if type(have) is type(want) is int else Gap()
                if inner:
                    return Gap(inner.distance, (*inner.misses, self._miss(still, want, have)))
            return Gap(apart(a - b), (self._miss(left, a, for_a), self._miss(right, b, for_b)))
        if relation != "==":
            return Gap(1.0, (self._miss(left, a, None), self._miss(right, b, None)))
        whole = (self._miss(left, a, b), self._miss(right, b, a))
        if isinstance(a, bool) and isinstance(b, bool):
            return any_of([self.to(left, b), self.to(right, a)])
        if isinstance(a, tuple) and isinstance(b, tuple):
            if len(a) != len(b):
                return Gap(1 + apart(len(a) - len(b)), self._compare("==", left, len(a), right, len(b)).misses + whole)
            parts = all_of(self._compare("==", left, x, right, y) for x, y in zip(a, b, strict=True))
            return Gap(0.5 + parts.distance / len(a), parts.misses + whole)
        return Gap(1.0, whole)

    def _to_pass(self, expr: Expr, limit: int, is_upward: bool) -> Gap:
        """The gap to a whole number's reaching a limit. It looks inside what rounds or clamps, which has no slope."""
        value, args = self._value(expr), expr.args
        if type(value) is not int or (value >= limit if is_upward else value <= limit):
            return Gap()
        match expr.op:
            case "let":
                return self._to_pass(args[0], limit, is_upward)
            case "if":
                branches = zip(args[:-1:2], args[1::2], strict=True)
                taken = next((branch for condition, branch in branches if self._value(condition)), args[-1])
                if taken.reads_problem:
                    return self._to_pass(taken, limit, is_upward)
            case "min" | "max":
                gaps = [self._to_pass(arg, limit, is_upward) for arg in args if arg.reads_problem]
                return (all_of if is_upward == (expr.op == "min") else any_of)(gaps)
            case "floor_div" | "ceil_div" if args[0].reads_problem and (divisor := self._value(args[1])) > 0:
                slack = (divisor - 1) * ((expr.op == "floor_div") - is_upward)
                gap = self._to_pass(args[0], limit * divisor + slack, is_upward)
                other = self._miss(args[1], divisor, max(self._value(args[0]) // max(limit, 1), 1))
                return Gap(gap.distance, (*gap.misses, other) if args[1].reads_problem else gap.misses)
        return Gap(apart(value - limit), (self._miss(expr, value, limit),))

    def _to_remainder(self, dividend: Expr, modulus: int, remainder: int) -> Gap:
        number = self._value(dividend)
        above = number + (remainder - number) % modulus
        wants = (want for want in (above, above - modulus, remainder or modulus) if want > 0)
        distance = apart(modulus // math.gcd(number - remainder, modulus))
        return Gap(distance, tuple(self._miss(dividend, number, want) for want in wants))

    def _divisible(self, args: tuple[Expr, ...], number: int, divisor: int, wanted: bool) -> Gap:
        if not wanted or not divisor:
            return Gap(0.5, (self._miss(args[0], number, number + 1), self._miss(args[1], divisor, abs(divisor) + 1)))
        shared = math.gcd(number, divisor)
        multiples = (number + -number % divisor, number * divisor // shared, divisor)
        misses = (*(self._miss(args[0], number, each) for each in multiples), self._miss(args[1], divisor, shared))
        return Gap(apart(divisor // shared), misses)

    def _value(self, expr: Expr) -> Any:
        return self._evaluate(expr, self._elements)

    def _miss(self, expr: Expr, have: Any, want: Any) -> Miss:
        topics, slots = _reads(expr, *self._loops) if expr.reads_item else _reads(expr)
        bound = [self._binding[slot] for slot in slots]
        if have is None and topics and None in bound:
            # It may be unknown because a tensor is absent.
            topics |= {"presence", "operation"}
        return Miss(topics or _NOTHING, [each.name for each in bound if hasattr(each, "name")], have, want)


@lru_cache(maxsize=1 << 14)
def _reads(*exprs: Expr) -> tuple[frozenset[str], tuple[int, ...]]:
    """The topics that move the expressions, and the slots of the nodes and tensors that they read."""
    topics: set[str] = set()
    slots: dict[int, None] = {}
    for expr in walk(exprs):
        if expr.op in ("field", "entry"):
            topics.update(_TOPICS.get(expr.value, [expr.value]))
        elif expr.op == "slot" and expr.value == DEVICE_SLOT:
            topics.add("device")
        elif expr.op == "slot" and expr.value >= FIRST_PATTERN_SLOT:
            slots[expr.value] = None
        else:
            topics.update(_TOPICS.get(expr.op, ()))
    return frozenset(topics or (["presence", "uid"] if slots else ())), tuple(slots)
