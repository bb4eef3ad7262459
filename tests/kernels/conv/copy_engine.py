"""Tests of the kernel that Hopper's copy engine feeds. A module that imports them defines the fixture `device`."""

import math

import numpy as np
import pytest

from ingestor import Library
from tests.kernels.conv.cases import LAST, LEAKY, ODD_2D, SAME, TMA_FAMILIES, Case, assert_right

LIBRARY = Library(allow=["tf32"])
UNEVEN = {"padding": (2, 1), "post_padding": (0, 3), "dilation": (1, 2), "mode": "CONVOLUTION"}
TMA_CASES = {
    "1x1": Case((2, 24, 9, 9), (72, 24, 1, 1), "HALF", LAST, bias="full", relu=LEAKY),
    "many tiles": Case((2, 8, 25, 23), (160, 8, 1, 1), "BFLOAT16", LAST, bias="full"),
    "many steps": Case((3, 152, 16, 16), (160, 152, 1, 1), "HALF", LAST, bias=None),
    "many rows": Case((2, 12, 34, 33), (12, 12, 3, 3), layout=LAST, conv=SAME),
    "3x3": Case((3, 88, 5, 7), (40, 88, 3, 3), "HALF", LAST, conv=SAME),
    "wide": Case((1, 8, 3, 150), (8, 8, 3, 3), "HALF", LAST, y_layout="contiguous", conv=SAME),
    "uneven": Case((2, 32, 6, 9), (16, 32, 3, 2), "HALF", LAST, conv=UNEVEN),
    "strided groups": Case((2, 80, 7, 6), (24, 40, 3, 2), layout=LAST, conv=ODD_2D, bias="full"),
    "view": Case((2, 4, 6, 5), (12, 4, 2, 3), "FLOAT", (400, 1, 8, 52), LAST, LAST),
    "few pixels": Case((2, 8, 6, 7), (72, 8, 3, 3), "HALF", LAST, conv=SAME),
    "float to half": Case((1, 260, 3, 3), (24, 260, 1, 1), layout=LAST, result_dtype="HALF"),
}


def tma_kernels(case, device):
    candidates = LIBRARY.select(case.graph(), device=device.name).candidates
    return [each for each in candidates if each.metadata["family"] in TMA_FAMILIES]


def test_floats_are_rounded_to_the_nearest_tf32(device):
    """The instruction alone would truncate, and so shrink every product."""
    case = Case((1, 8, 1, 1), (8, 8, 1, 1), layout=LAST, bias=None, relu=None)
    values = np.array([1 + 0.75 / 1024, -1 - 0.75 / 1024, 1 + 0.25 / 1024, 2 - 2**-20, 0, 1, 2, 3], np.float32)
    rounded = [1 + 1 / 1024, -1 - 1 / 1024, 1, 2, 0, 1, 2, 3]
    for x, w in ((values, np.eye(8, dtype=np.float32)), (np.ones(8, np.float32), np.diag(values))):
        y = assert_right(tma_kernels(case, device)[0], device, inputs={0: x.reshape(case.x), 1: w.reshape(case.w)})
        assert y.ravel().tolist() == rounded


@pytest.mark.parametrize("bits", [0x7F800001, 0xFFFFFFFF])
def test_rounding_keeps_any_nan_and_the_grid_keeps_it_in_its_windows(device, bits):
    case = Case((2, 4, 4, 4), (4, 4, 3, 3), layout=LAST, conv=SAME, bias=None, relu=None)
    x = np.ones(case.x, np.float32)
    x.view(np.uint32)[0, 1, 3, 3], x[1, 2, 0, 0] = bits, math.inf
    y = assert_right(tma_kernels(case, device)[0], device, inputs={0: x, 1: np.ones(case.w, np.float32)})
    assert np.isnan(y[0]).sum() == np.isinf(y[1]).sum() == (~np.isfinite(y)).sum() / 2 == 4 * 4
