"""Axis orders, always outermost first, and the strides that go with them."""

from collections.abc import Sequence
from functools import lru_cache

Ints = tuple[int, ...]

LAYOUTS: dict[str, Ints] = {
    "nchw": (0, 1, 2, 3),
    "bhsd": (0, 1, 2, 3),
    "nhwc": (0, 2, 3, 1),
    "bshd": (0, 2, 1, 3),
    "ncdhw": (0, 1, 2, 3, 4),
    "ndhwc": (0, 2, 3, 4, 1),
}


def channels_last(rank: int) -> Ints:
    axes = tuple(range(rank))
    return axes[:1] + axes[2:] + axes[1:2]


def dense_strides(dims: Sequence[int], order: Sequence[int]) -> Ints:
    """The strides of a tensor with no gaps whose axes nest in this order."""
    strides = [0] * len(dims)
    step = 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(dims[axis], 1)
    return tuple(strides)


@lru_cache(maxsize=4096)
def stride_order(strides: Ints) -> Ints:
    axes = list(range(len(strides)))
    # Equal strides hide the order, so hipDNN first asks whether the channels look innermost.
    if len(axes) > 2 and strides[0] == max(strides) and strides[1] == min(strides) < max(strides[2:]):
        axes.append(axes.pop(1))
    return tuple(sorted(axes, key=strides.__getitem__, reverse=True))


def is_order(order: Ints, rank: int) -> bool:
    return sorted(order) == list(range(rank))


@lru_cache(maxsize=4096)
def is_dense(dims: Ints, strides: Ints, order: Ints) -> bool:
    """Whether the axes nest in this order with no gaps. Axes of size 1, and empty tensors, may have any strides."""
    if not is_order(order, len(dims)):
        return False
    step = 1
    for axis in reversed(order):
        if (size := dims[axis]) != 1:
            if strides[axis] != step:
                return 0 in dims
            step *= size
    return True


@lru_cache(maxsize=1024)
def may_overlap_itself(dims: Ints, strides: Ints) -> bool:
    """Whether two elements might share an address. They cannot if each axis steps past all the faster ones."""
    span = 1
    for stride, size in sorted(zip(strides, dims, strict=True)):
        if size > 1 and stride < span:
            return True
        span += (size - 1) * stride
    return False
