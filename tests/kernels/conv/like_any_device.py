"""Tests that hold on any device. A module that imports them defines the fixture `device`."""

import math

import numpy as np
import pytest
from msgspec.structs import replace

from ingestor import Library
from ingestor.trial import Harness, TrialProblem
from tests.kernels.conv.cases import LAST, SAME, Case, assert_right, one_of_each_family, shared_graphs

LIBRARY = Library(allow=["tf32", "winograd"])
PLAIN = {"bias": None, "relu": None}


def best_result(case, device, **inputs):
    graph = case.graph()
    uids = {tensor.name: tensor.uid for tensor in graph.inputs}
    given = {uids[name]: np.asarray(values, np.float32) for name, values in inputs.items()}
    return assert_right(LIBRARY.select(graph, device=device.name).best, device, inputs=given)


def test_the_shared_graphs_run(device, shared_data):
    graphs = shared_graphs(shared_data)
    assert len(graphs) >= 13
    for graph in graphs:
        assert_right(LIBRARY.select(graph, device=device.name).best, device)


@pytest.mark.parametrize(("before", "after", "result"), [(0, 1, [3, 5, 3]), (1, 0, [1, 3, 5])])
def test_both_paddings_count(device, before, after, result):
    case = Case((1, 1, 3), (1, 1, 2), conv={"padding": before, "post_padding": after}, **PLAIN)
    assert best_result(case, device, x=[[[1, 2, 3]]], w=[[[1, 1]]]).ravel().tolist() == result


def test_convolution_mode_flips_the_filter(device):
    case = Case((1, 1, 3), (1, 1, 2), conv={"mode": "CONVOLUTION"}, **PLAIN)
    assert best_result(case, device, x=[[[1, 2, 3]]], w=[[[10, 1]]]).ravel().tolist() == [21, 32]


def test_an_empty_input_gives_zeros(device):
    y = best_result(Case((2, 32, 0, 5), (32, 32, 2, 2), conv=SAME, **PLAIN), device)
    assert y.shape == (2, 32, 1, 6)
    assert not y.any()


def test_no_input_channels_give_the_bias(device):
    y = best_result(Case((1, 0, 2), (2, 0, 1), relu=None), device, bias=[[[3], [-4]]])
    assert y.tolist() == [[[3, 3], [-4, -4]]]


def test_the_fused_relu_keeps_nan(device):
    x = [[[math.nan, -1, 2, math.inf, -math.inf]]]
    y = best_result(Case((1, 1, 5), (1, 1, 1), bias=None), device, x=x, w=[[[1]]])
    np.testing.assert_array_equal(y.ravel(), [math.nan, 0, 2, math.inf, 0])


def test_the_bias_is_broadcast(device):
    case = Case((1, 2, 2), (2, 1, 1), bias=(1, 2, 1), relu=None)
    y = best_result(case, device, x=[[[1, 2], [3, 4]]], w=[[[1]], [[1]]], bias=[[[10], [20]]])
    assert y.ravel().tolist() == [11, 12, 23, 24]


def test_a_view_is_not_read_as_packed(device):
    """The harness poisons the gaps of x, and checks that those of y stay untouched."""
    view = (32, 4, 2, 1)
    graph = Case((2, 4, 2, 2), (4, 4, 1, 1), layout=view, y_layout=view).graph()
    for candidate in one_of_each_family(LIBRARY, graph, device.name).values():
        assert_right(candidate, device)


def test_infinities_and_nan_stay_in_their_windows(device):
    case = Case((1, 16, 8, 8), (4, 16, 3, 3), conv=SAME, **PLAIN)
    x = np.random.default_rng(0).normal(size=case.x)
    x[0, 3, 1, 2], x[0, 9, 6, 5] = math.inf, math.nan
    families = one_of_each_family(LIBRARY, case.graph(), device.name)
    assert set(families) >= {"direct", "gemm", "mma_tf32", "winograd"}
    for candidate in families.values():
        y = assert_right(candidate, device, inputs={0: x})
        assert np.isinf(y).sum() == np.isnan(y).sum() == 4 * 9


@pytest.mark.parametrize(
    ("x", "w", "stride", "spoiled"), [((1, 16, 8, 8), (16, 4, 3, 3), 1, 4 * 9), ((1, 3, 12, 12), (8, 3, 3, 3), 2, 8)]
)
def test_the_zeros_that_pad_a_filter_spread_no_infinity(device, x, w, stride, spoiled):
    """They meet the other groups of a bundle, and the pixel after a window."""
    graph = Case(x, w, "HALF", LAST, conv={"padding": 1, "stride": stride}, **PLAIN).graph()
    values = np.random.default_rng(0).normal(size=x)
    values[0, 1, 2, 2], values[0, 2, 6, 6] = math.inf, math.nan
    y = assert_right(one_of_each_family(LIBRARY, graph, device.name)["patch"], device, inputs={0: values})
    assert np.isinf(y).sum() == np.isnan(y).sum() == spoiled


@pytest.mark.parametrize("inputs", [3, 8])
def test_a_block_takes_several_patches_in_turn(device, inputs):
    """Some blocks have one fewer than the others, and the last patch of all holds an infinity."""
    case = Case((2 * max(device.target.cu_count, 16) + 3, inputs, 5, 17), (72, inputs, 3, 3), "HALF", LAST, conv=SAME)
    x = np.random.default_rng(0).normal(size=case.x)
    x[-1, 0, 2, 2] = math.inf
    candidate = LIBRARY.select(case.graph(), device.name, {"family": "patch", "tile_m": 96}).best
    assert dict(candidate.recipe().launches[0].code.defines)["REPEATS"] == 3
    assert_right(candidate, device, inputs={0: x})


@pytest.mark.parametrize("operand", ["infinite weight", "huge inputs"])
def test_winograd_sums_plainly_where_its_transforms_are_not_finite(device, operand):
    case = Case((1, 16, 8, 8), (4, 16, 3, 3), conv=SAME, **PLAIN)
    x, w = np.ones(case.x), np.full(case.w, 2.0**-10)
    if operand == "infinite weight":
        w[1, 2, 1, 1] = math.inf
    else:
        x *= 2.0**127
    y = assert_right(one_of_each_family(LIBRARY, case.graph(), device.name)["winograd"], device, inputs={0: x, 1: w})
    assert np.isposinf(y).sum() == (~np.isfinite(y)).sum() == (64 if operand == "infinite weight" else 0)


def test_winograd_does_not_hide_a_read_of_memory_that_nothing_wrote(device):
    graph = Case((1, 16, 8, 8), (4, 16, 3, 3), conv=SAME, **PLAIN).graph()
    recipe = one_of_each_family(LIBRARY, graph, device.name)["winograd"].recipe()
    outcome = Harness(TrialProblem.prepare(graph), device).check(
        replace(recipe, launches=recipe.launches[1:], preparing=0)
    )
    assert outcome.status == "wrong"


@pytest.mark.parametrize("nan", [0x7FFFFFFF, 0x7F800001])
def test_tf32_rounds_both_operands_to_nearest(device, nan):
    """A unit in TF32's last place is 4 here. Rounded as integers, these NaNs would become zero and infinity."""
    case = Case((1, 8, 4), (2, 8, 1), **PLAIN)
    x, w = np.zeros(case.x, np.float32), np.zeros(case.w, np.float32)
    x[0, 0], w[:, 0, 0] = [4097, -4099, 1, 0], [1, 4099]
    x.view(np.uint32)[0, 0, 3] = nan
    y = assert_right(one_of_each_family(LIBRARY, case.graph(), device.name)["mma_tf32"], device, inputs={0: x, 1: w})
    np.testing.assert_array_equal(y[0], [[4096, -4100, 1, math.nan], [4096 * 4100, -4100 * 4100, 4100, math.nan]])


def test_masked_data_is_right_by_default(device):
    """The filter copies its input, so the mask meets only zero weights in the windows around it."""
    case = Case((1, 16, 8, 8), (16, 16, 3, 3), conv=SAME, **PLAIN)
    x, w = np.random.default_rng(0).random(case.x, np.float32), np.zeros(case.w, np.float32)
    x[:, :, 5, 5], w[:, :, 1, 1] = -1e9, np.eye(16)
    families = one_of_each_family(Library(), case.graph(), device.name)
    assert set(families) == {"direct", "gemm"}
    for candidate in families.values():
        np.testing.assert_array_equal(assert_right(candidate, device, inputs={0: x, 1: w}), x)
