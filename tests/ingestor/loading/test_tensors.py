import math

import pytest
from msgspec.structs import replace

from ingestor.loading.tensors import TensorUse, constant_as, tensor_conditions
from umd.expr import NOWHERE, TENSOR, Interpreter, lower_values
from umd.expr.tree import slot
from umd.graph import Graph, Node, Tensor

TENSOR_0 = Tensor(0, "", "FLOAT", (1,), (1,))


def cause_for(graph, tensors, scalar_type=None):
    """Why launches cannot take these tensors. The lowered conditions must give the interpreter's verdict."""
    uses = [TensorUse(slot(1 + index, TENSOR), scalar_type) for index in range(len(tensors))]
    conditions, binding = tensor_conditions(uses, (), NOWHERE), [graph, *tensors]
    decline = conditions.first_unmet(binding)
    assert conditions.hold(binding, {}) == (decline is None)
    return decline and decline.cause


@pytest.mark.parametrize(("count", "left_out"), [(1, 0), (3, 1), (64, 63), (65, 64), (70, 3), (70, 69)])
def test_every_result_must_be_taken_however_many_there_are(count, left_out):
    tensors = {uid: replace(TENSOR_0, uid=uid) for uid in range(count)}
    graph = Graph("", tensors, tuple(Node("", "pointwise", "FLOAT", {}, {"out_0": uid}, {}) for uid in tensors))
    assert cause_for(graph, [None, *tensors.values()]) is None
    others = [tensor for uid, tensor in tensors.items() if uid != left_out]
    for taken in (others, [None, *others], others * 2):
        assert cause_for(graph, taken) == f"tensor {left_out} is a result that is not virtual, and no launch takes it"


@pytest.mark.parametrize(
    ("value_type", "value", "scalar_type", "expected"),
    [
        ("Int64Value", 2**63 - 1, "i64", 2**63 - 1),
        ("Int64Value", 2**24 + 1, "f32", 2.0**24),
        ("Int64Value", 2**31, "i32", None),
        ("Int32Value", -1, "u32", None),
        ("Float64Value", 2.0**24 + 1, "i32", 2**24 + 1),
        ("Float64Value", 2.0**63, "i64", None),
        ("Float32Value", math.nan, "i32", None),
        ("Float32Value", math.inf, "i64", None),
        ("Float32Value", math.inf, "f32", math.inf),
        ("Float8Value", 0xFF, "i32", -1),
    ],
)
def test_a_constant_is_passed_only_as_a_type_that_holds_it(value_type, value, scalar_type, expected):
    tensor = replace(TENSOR_0, dtype="INT8", value_type=value_type, value=value)
    passed = constant_as(slot(0, TENSOR), scalar_type)
    assert Interpreter([tensor])(passed) == lower_values([passed])([tensor], {})[0] == expected
    cause = f"an argument, tensor 0, does not fit {scalar_type}" if expected is None else None
    assert cause_for(Graph("", {0: tensor}, ()), [tensor], scalar_type) == cause


def test_a_value_must_come_from_somewhere():
    virtual = replace(TENSOR_0, virtual=True, is_runtime_pass_by_value=True)
    graph = Graph("", {0: virtual}, ())
    assert cause_for(graph, [None], "f32") == "an argument is absent, and the launch takes its value"
    assert cause_for(graph, [virtual], "f32") == "an argument, tensor 0, is virtual, so no caller gives its value"
