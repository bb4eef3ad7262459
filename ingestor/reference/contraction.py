"""Convolution and matrix multiplication: sums of products, computed by BLAS."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ingestor.reference.evaluation import FLOAT32_ROUNDING, Array, Estimate, Malformed, reference
from umd.graph import Node

# Windows are copied out for BLAS about this many elements at a time, which keeps them in cache.
_PATCH_ELEMENTS = 1 << 19
_LEAST_POSITIONS = 256
_GEOMETRY = {"pre_padding": 0, "post_padding": 0, "stride": 1, "dilation": 1}


@reference("matmul")
def matmul(node: Node, a: Estimate, b: Estimate) -> dict[str, Estimate]:
    try:
        return {"c": _sum_of_products(np.matmul, a, b, terms=a.values.shape[-1])}
    except (ValueError, IndexError):
        dims = f"{list(a.values.shape)} and {list(b.values.shape)}"
        raise Malformed(f'matmul "{node.name}" cannot multiply dims {dims}') from None


@reference("convolution_fwd")
def convolution(node: Node, x: Estimate, w: Estimate) -> dict[str, Estimate]:
    if fault := _convolution_fault(node, x.values.shape, w.values.shape):
        raise Malformed(f'convolution "{node.name}": {fault}')
    return {"y": _sum_of_products(partial(_convolve, node), x, w, terms=math.prod(w.values.shape[1:]))}


def _sum_of_products(product: Callable[[Array, Array], Array], a: Estimate, b: Estimate, terms: int) -> Estimate:
    # Roundings add up like a random walk. The worst case, one per term, would hide a dropped term.
    rounding = (8 + 2 * math.sqrt(terms)) * FLOAT32_ROUNDING
    values = product(a.values, b.values)
    size_a, size_b = np.abs(a.values, dtype=np.float32), np.abs(b.values, dtype=np.float32)
    if b.is_exact:
        return Estimate(values, product(size_a * rounding + a.error, size_b))
    reach_b = size_b + b.error
    error = product(size_a * rounding + a.error, reach_b) + product(size_a, reach_b - size_b)
    return Estimate(values, error)


def _convolution_fault(node: Node, x: tuple[int, ...], w: tuple[int, ...]) -> str | None:
    if len(x) < 3 or len(w) != len(x):
        return f"x and w need one rank of 3 or more, found {len(x)} and {len(w)}"
    for name, least in _GEOMETRY.items():
        found = list(node.attributes[name] or ())
        if len(found) != len(x) - 2 or min(found) < least:
            return f"{name} needs {len(x) - 2} values of {least} or more, found {found}"
    if node.attributes["conv_mode"] == "UNSET":
        return "conv_mode is not set"
    if (x[1] or w[1]) and (0 in (x[1], w[1]) or x[1] % w[1] or w[0] % (x[1] // w[1])):
        return f"the channels of x {list(x)} and w {list(w)} do not form whole groups"
    if 0 in w[2:] or min(_output_extents(node, x, w)) < 0:
        return f"the filter {list(w[2:])} is empty, or larger than the padded input"
    return None


def _output_extents(node: Node, x: tuple[int, ...], w: tuple[int, ...]) -> list[int]:
    axes = zip(x[2:], w[2:], *(node.attributes[name] for name in _GEOMETRY), strict=True)
    return [
        (size + pre + post - dilation * (taps - 1) - 1) // stride + 1
        for size, taps, pre, post, stride, dilation in axes
    ]


def _convolve(node: Node, x: Array, w: Array) -> Array:
    pre, post, stride, dilation = (node.attributes[name] for name in _GEOMETRY)
    y = np.zeros((len(x), len(w), *_output_extents(node, x.shape, w.shape)), np.result_type(x, w))
    if y.size == 0 or w.size == 0:
        return y
    spatial = tuple(range(2, x.ndim))
    groups = x.shape[1] // w.shape[1]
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
