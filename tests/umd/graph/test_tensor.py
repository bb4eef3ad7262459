import itertools
import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from umd.float32 import round_to_float32
from umd.graph import ENUMS, GraphBuilder, Tensor
from umd.graph.layout import LAYOUTS
from umd.graph.numbers import DTYPE_BITS


def tensor(dims, strides, dtype="FLOAT"):
    return Tensor(0, "t", dtype, tuple(dims), tuple(strides))


def constant(value, dtype):
    return GraphBuilder().constant("c", value, dtype).value_f32


@pytest.mark.parametrize(
    ("strides", "order"),
    [
        ((256, 64, 8, 1), (0, 1, 2, 3)),
        ((256, 1, 32, 4), (0, 2, 3, 1)),
        ((256, 256, 16, 1), (0, 1, 2, 3)),
        ((256, 1, 16, 1), (0, 2, 3, 1)),
        ((16, 1, 16, 16), (0, 2, 3, 1)),
        ((16, 1, 1, 1), (0, 1, 2, 3)),
        ((262144, 128, 2048, 1), (0, 2, 1, 3)),
        ((4, 1, 16, 1), (2, 0, 1, 3)),
        ((1, 8), (1, 0)),
        ((), ()),
    ],
)
def test_stride_order(strides, order):
    assert tensor([2] * len(strides), strides).stride_order == order


@pytest.mark.parametrize(("dims", "strides"), [((63, 1, 3, 3), (9, 1, 3, 1)), ((32, 3, 1, 1), (3, 1, 3, 3))])
def test_axes_of_size_one_fit_both_layouts(dims, strides):
    assert tensor(dims, strides).has_layout(LAYOUTS["nchw"])
    assert tensor(dims, strides).has_layout(LAYOUTS["nhwc"])


@pytest.mark.parametrize("order", [(0,), (0, 1, 2), (1, 1), (-2, -1), (0, 7)])
def test_what_is_no_order_of_the_axes_is_no_layout(order):
    assert not tensor((1, 1), (1, 1)).has_layout(order)


def test_a_span_equal_to_the_count_does_not_make_a_tensor_packed():
    overlapping = tensor((2, 2, 2), (2, 2, 3))
    assert (overlapping.span, overlapping.numel, overlapping.packed) == (8, 8, False)


def test_an_empty_tensor_spans_nothing_and_fits_every_layout():
    empty = tensor((2, 0, 5), (9, 9, 9))
    assert (empty.numel, empty.span, empty.packed, empty.has_layout((2, 0, 1))) == (0, 0, True, True)


@given(st.lists(st.tuples(st.integers(1, 3), st.sampled_from([1, 2, 3, 4, 6, 9, 0, -1])), max_size=4))
def test_layout_facts_agree_with_listing_every_offset(axes):
    t = tensor([size for size, _ in axes], [stride for _, stride in axes])

    def offsets(order):
        steps = [[index * t.strides[axis] for index in range(t.dims[axis])] for axis in order]
        return list(map(sum, itertools.product(*steps)))

    every = offsets(range(t.rank))
    assert (t.numel, t.span) == (len(every), max(every) - min(every) + 1)
    assert t.packed == (sorted(every) == list(range(t.numel)))
    for order in itertools.permutations(range(t.rank)):
        assert t.has_layout(order) == (offsets(order) == list(range(t.numel)))


@pytest.mark.parametrize(
    ("dtype", "oracle"),
    {
        "FP8_E4M3": ml_dtypes.float8_e4m3fn,
        "FP8_E5M2": ml_dtypes.float8_e5m2,
        "FP8_E8M0": ml_dtypes.float8_e8m0fnu,
        "FP8_E4M3_FNUZ": ml_dtypes.float8_e4m3fnuz,
        "FP8_E5M2_FNUZ": ml_dtypes.float8_e5m2fnuz,
        "INT8": np.int8,
        "UINT8": np.uint8,
    }.items(),
)
def test_every_byte_decodes_as_ml_dtypes_says(dtype, oracle):
    expected = np.arange(256, dtype=np.uint8).view(oracle).astype(np.float64).tolist()
    assert [repr(constant(byte, dtype)) for byte in range(256)] == list(map(repr, expected))


@pytest.mark.parametrize(
    ("dtype", "value", "expected"),
    [
        ("FLOAT", 0.1, float(np.float32(0.1))),
        ("HALF", 0.1, float(np.float32(0.1))),
        ("BFLOAT16", -2, -2.0),
        ("DOUBLE", 1e-5, float(np.float32(1e-5))),
        ("DOUBLE", -1e300, -math.inf),
        ("INT32", 2**24 + 1, 2.0**24),
        ("INT64", 2**60 + 2**36 + 1, 2.0**60 + 2.0**37),
        ("BOOLEAN", True, 1.0),
        ("FLOAT", 0, 0.0),
    ],
)
def test_value_f32_of_the_wide_arms(dtype, value, expected):
    assert repr(constant(value, dtype)) == repr(expected)


def test_value_f32_is_unknown_without_a_constant_or_a_type_for_its_byte():
    assert tensor((1,), (1,)).value_f32 is None
    assert Tensor(0, "", "FLOAT", (1,), (1,), value_type="Float8Value", value=56).value_f32 is None


@given(st.integers(-(2**63), 2**63 - 1))
def test_integers_round_once(value):
    assert round_to_float32(value) == np.array([value], np.int64).astype(np.float32)[0]


def test_element_sizes():
    assert set(DTYPE_BITS) == set(ENUMS["DataType"]) - {"UNSET"}
    sizes = [tensor((), (), dtype).element_bytes for dtype in ("DOUBLE", "HALF", "BOOLEAN", "FP6_E2M3", "UNSET")]
    assert sizes == [8, 2, 1, None, None]
