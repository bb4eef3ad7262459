"""Convolution, as a matrix product of the filters and the windows of the input."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ingestor.reference.evaluation import Array, Estimate, Tensors, output_dims, reference
from ingestor.reference.matmul import sum_of_products
from umd.graph import Node, shapes

# Windows are copied out for BLAS about this many elements at a time, which keeps them in cache.
_PATCH_ELEMENTS = 1 << 19
_LEAST_POSITIONS = 256


@reference("convolution_fwd")
def convolution(node: Node, tensors: Tensors, x: Estimate, w: Estimate) -> dict[str, Estimate]:
    convolve = partial(_convolve, node, output_dims(node, tensors)["y"])
    return {"y": sum_of_products(convolve, x, w, terms=math.prod(w.values.shape[1:]))}


def _convolve(node: Node, dims: tuple[int, ...], x: Array, w: Array) -> Array:
    pre, post, stride, dilation = (node.attributes[name] for name in shapes.WINDOW)
    y = np.zeros(dims, np.result_type(x, w))
    if y.size == 0 or w.size == 0:
        return y
    spatial = tuple(range(2, x.ndim))
    groups = shapes.convolution_groups(x.shape, w.shape)
    if node.attributes["conv_mode"] == "CONVOLUTION":
        w = np.flip(w, spatial)
    filters = w.reshape(groups, len(w) // groups, -1)

    padded = np.pad(x, [(0, 0), (0, 0), *zip(pre, post, strict=True)])
    reach = tuple(step * (taps - 1) + 1 for step, taps in zip(dilation, w.shape[2:], strict=True))
    windows: Any = sliding_window_view(padded, reach, spatial)
    windows = windows[..., *(slice(None, None, step) for step in (*stride, *dilation))]
    # Both end in the batch and the output's extents, after (channel, taps) and (filter).
    windows = windows.transpose(1, *range(x.ndim, windows.ndim), 0, *spatial)
    by_filter: Any = y.swapaxes(0, 1)

    terms = filters.shape[2]
    positions = max(_PATCH_ELEMENTS // (groups * terms), _LEAST_POSITIONS // groups, 1)
    for block in _blocks(by_filter.shape[1:], positions):
        part = by_filter[..., *block]
        part[...] = (filters @ windows[..., *block].reshape(groups, terms, -1)).reshape(part.shape)
    return y


def _blocks(shape: tuple[int, ...], limit: int) -> Iterator[tuple[slice, ...]]:
    """Slices that cover `shape` in pieces of at most `limit` elements."""
    inner = math.prod(shape[1:])
    step = max(limit // inner, 1)
    rests = list(_blocks(shape[1:], limit)) if inner > limit else [(slice(None),) * len(shape[1:])]
    for start in range(0, shape[0], step):
        for rest in rests:
            yield (slice(start, start + step), *rest)
