"""What launches need of the graph's tensors, as conditions.

Beyond the fields that authors can read, these read a tensor's `value`, `value_type` and `may_overlap_itself`, and a
graph's `output_uids` and `empty_by_value_tensor`.
"""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from ingestor.loading.limits import INT_RANGES, as_whole, escaped
from ingestor.recipe import ScalarType
from umd.expr import ANY, ARRAY, BOOL, INT, NUMBER, STRING, TENSOR, Expr
from umd.expr.core import MAX_INT, MAX_LOOP_LENGTH
from umd.expr.tree import GRAPH_SLOT, constant, make, slot
from umd.files.diagnostics import Place
from umd.graph.fields import read_field, read_tensor_field
from umd.matching.conditions import Condition, Conditions

_GRAPH = slot(GRAPH_SLOT)
_OUTPUTS = read_field(_GRAPH, "output_uids", ARRAY)


class TensorUse(NamedTuple):
    """A tensor that a launch takes: by address, or by value as `scalar_type`."""

    tensor: Expr
    scalar_type: ScalarType | None = None


def tensor_conditions(uses: Sequence[TensorUse] | None, criteria_read: Container[str], place: Place) -> Conditions:
    """The conditions on the tensors that launches take. `uses` is None while a plan builder has yet to choose them."""
    empty = read_field(_GRAPH, "empty_by_value_tensor", TENSOR)
    cause = "{} is passed by value, and has no element"
    conditions = Conditions([Condition(_not(_present(empty)), cause, (empty,), place)])
    if uses is None:
        return conditions
    for tensor, scalar_type in {(use.tensor.key, use.scalar_type): use for use in uses}.values():
        name, is_present = escaped(tensor.label or "an argument"), _present(tensor)
        if scalar_type:
            conditions.append(Condition(is_present, f"{name} is absent, and the launch takes its value", (), place))
        faults = _scalar_faults(tensor, scalar_type) if scalar_type else _pointer_faults(tensor, criteria_read)
        for is_faulty, cause in faults:
            test = _not(_both(is_present, is_faulty))
            conditions.append(Condition(test, f"{name}, {{}}, {cause}", (tensor,), place))
    conditions.extend(_results_are_taken([use.tensor for use in uses if not use.scalar_type], place))
    return conditions


def constant_as(tensor: Expr, type: ScalarType) -> Expr:
    """A constant tensor's value, a Float for f32 and otherwise an Int. It is unknown if the type cannot hold it."""
    rounded = read_tensor_field(tensor, "value_f32")
    if type == "f32":
        return rounded
    is_byte = make("==", BOOL, read_field(tensor, "value_type", STRING), constant("Float8Value"))
    whole = as_whole(make("if", NUMBER, is_byte, rounded, read_field(tensor, "value", NUMBER)))
    low, high = map(constant, INT_RANGES[type])
    return make("if", INT, make("<=", BOOL, low, whole, high), whole, constant(None))


def is_output(tensor: Expr) -> Expr:
    return make("in", BOOL, read_tensor_field(tensor, "uid"), _OUTPUTS)


def tensor_with(uid: Expr) -> Expr:
    """The graph's tensor that has this uid. Only messages and the checks of plan builders need it."""
    return make("at", TENSOR, read_field(_GRAPH, "tensors", ANY), uid)


def _scalar_faults(tensor: Expr, type: ScalarType) -> Iterator[tuple[Expr, str]]:
    by_value = read_tensor_field(tensor, "is_runtime_pass_by_value")
    yield _both(by_value, read_tensor_field(tensor, "virtual")), "is virtual, so no caller gives its value"
    cause = "is neither a constant nor passed by value, and the launch takes its value"
    yield _not(_has_value(tensor)), cause
    yield _both(_not(by_value), _not(_present(constant_as(tensor, type)))), f"does not fit {type}"


def _pointer_faults(tensor: Expr, criteria_read: Container[str]) -> Iterator[tuple[Expr, str]]:
    yield read_tensor_field(tensor, "virtual"), "is virtual, so it has no memory to point to"
    yield _has_value(tensor), "is a constant or is passed by value, so it has no memory to point to"
    least = make("reduce_min", INT, read_tensor_field(tensor, "strides"))
    yield make("<", BOOL, make("value_or_default", INT, least, constant(0)), constant(0)), "has a negative stride"
    if f"{tensor.label}.ragged" not in criteria_read:
        yield read_tensor_field(tensor, "ragged"), "is ragged, and no criterion reads its `ragged`"
    overlaps = _both(read_field(tensor, "may_overlap_itself", BOOL), _not(read_tensor_field(tensor, "packed")))
    yield _both(is_output(tensor), overlaps), "is an output whose axes overlap or interleave"


def _results_are_taken(pointers: Sequence[Expr], place: Place) -> Iterator[Condition]:
    """Conditions that each output is among the pointers. If any is not, then one of the first n + 1 is not."""
    position = make("item", INT)
    uid = make("at", INT, _OUTPUTS, position)
    is_past_the_end = make("<=", BOOL, make("length", INT, _OUTPUTS), position)
    matches = [make("==", BOOL, uid, read_tensor_field(tensor, "uid")) for tensor in pointers]
    is_taken = make("value_or_default", BOOL, make("or", BOOL, is_past_the_end, *matches), constant(False))
    if_left = make("if", INT, is_taken, constant(MAX_INT), position)
    every = tuple(range(len(pointers) + 1))
    for start in every[::MAX_LOOP_LENGTH]:
        positions = constant(every[start : start + MAX_LOOP_LENGTH])
        first = make("reduce_min", INT, make("map", ARRAY, positions, if_left))
        cause = "{} is a result that is not virtual, and no launch takes it"
        shown = tensor_with(make("at", INT, _OUTPUTS, first))
        yield Condition(make("all", BOOL, positions, is_taken), cause, (shown,), place)


def _has_value(tensor: Expr) -> Expr:
    is_constant = _present(read_field(tensor, "value", NUMBER))
    return make("if", BOOL, is_constant, constant(True), read_tensor_field(tensor, "is_runtime_pass_by_value"))


def _both(guard: Expr, test: Expr) -> Expr:
    return make("if", BOOL, guard, test, constant(False))


def _not(test: Expr) -> Expr:
    return make("!", BOOL, test)


def _present(value: Expr) -> Expr:
    return make("present", BOOL, value)
