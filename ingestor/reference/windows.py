"""Where the windows of a convolution or a pooling op lie."""

import math

import numpy as np

from ingestor.reference.evaluation import Array
from umd.graph import Node
from umd.graph.layout import Ints

PADDING = -1


def window_positions(node: Node, x: Ints, y: Ints, taps: Ints) -> Array:
    """For each tap and each window, the position that it reads among the spatial positions of x, or `PADDING`.

    Taps, windows and positions are all counted in row-major order. `PADDING` indexes a spare slot after the positions.
    """
    pre, stride = node.attributes["pre_padding"], node.attributes["stride"]
    dilation = node.attributes.get("dilation") or (1,) * len(taps)
    grid = np.indices((*taps, *y[2:]), sparse=True)
    positions, is_inside = np.zeros((), np.int64), np.ones((), bool)
    for axis, size in enumerate(x[2:]):
        along = grid[axis] * dilation[axis] + grid[len(taps) + axis] * stride[axis] - pre[axis]
        positions, is_inside = positions * size + along, is_inside & (along >= 0) & (along < size)
    return np.where(is_inside, positions, PADDING).reshape(math.prod(taps), math.prod(y[2:]))


def flattened(array: Array) -> Array:
    """The array with its spatial axes as one."""
    return array.reshape(*array.shape[:2], math.prod(array.shape[2:]))


def with_spare_slot(array: Array) -> Array:
    """The array with its spatial axes as one, and then the slot that `PADDING` indexes."""
    return np.pad(flattened(array), [(0, 0), (0, 0), (0, 1)])
