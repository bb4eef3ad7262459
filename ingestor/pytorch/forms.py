"""How a tensor lies in memory, and the layouts in which a region may be offered."""

from collections.abc import Sequence
from math import gcd
from typing import Any, NamedTuple, Self

from umd.graph.layout import Ints, channels_last, dense_strides
from umd.graph.tensor import DEFAULT_ALIGNMENT

CHANNELS_LAST, AS_IT_IS, CONTIGUOUS = "channels_last", "as it is", "contiguous"


class Form(NamedTuple):
    """All that selection knows of a tensor. `dtype` is PyTorch's name, and the stride of an axis of size 1 is 0."""

    dtype: str
    dims: Ints
    strides: Ints
    alignment: int = DEFAULT_ALIGNMENT

    @classmethod
    def make(cls, dtype: Any, dims: Sequence[int], strides: Sequence[int], address: int = 0) -> Self:
        steps = tuple(0 if size == 1 else stride for size, stride in zip(dims, strides, strict=True))
        return cls(str(dtype).removeprefix("torch."), tuple(dims), steps, gcd(address, DEFAULT_ALIGNMENT))

    @classmethod
    def of(cls, tensor: Any) -> Self:
        return cls.make(tensor.dtype, tensor.shape, tensor.stride(), tensor.data_ptr())

    @property
    def order(self) -> Ints:
        """The axes, outermost first."""
        return tuple(sorted(range(len(self.dims)), key=lambda axis: -self.strides[axis]))

    @property
    def is_broadcast(self) -> bool:
        return any(size > 1 and not stride for size, stride in zip(self.dims, self.strides, strict=True))

    def follows(self, order: Ints) -> bool:
        """Whether the axes nest in this order, with or without gaps."""
        steps = [self.strides[axis] for axis in order if self.dims[axis] != 1]
        return steps == sorted(steps, reverse=True)

    def usual_order(self, prefers_channels_last: bool) -> Ints | None:
        """The contiguous or the channels-last order, if the axes follow one. With axes of size 1, both may fit."""
        orders = [tuple(range(len(self.dims))), channels_last(len(self.dims))]
        return next(filter(self.follows, orders[::-1] if prefers_channels_last else orders), None)

    def dense(self, order: Ints) -> Self:
        return self.make(self.dtype, self.dims, dense_strides(self.dims, order))

    def in_layout(self, layout: str, rank: int) -> Self:
        """The form in one of those layouts. Only a tensor of the region's own rank has channels to put last."""
        if layout == CONTIGUOUS:
            return self.dense(tuple(range(len(self.dims))))
        if layout == CHANNELS_LAST and len(self.dims) == rank and not self.is_broadcast:
            return self if self.follows(channels_last(rank)) else self.dense(channels_last(rank))
        return self

    def full_strides(self, prefers_channels_last: bool) -> Ints:
        """The strides, with those on axes of size 1 that a dense tensor would have. Matchers read the order there."""
        order = self.usual_order(prefers_channels_last) or tuple(
            sorted(self.order, key=lambda axis: self.dims[axis] != 1)
        )
        strides, step = list(self.strides), 1
        for axis in reversed(order):
            if self.dims[axis] == 1:
                strides[axis] = step
            step = max(step, strides[axis] * self.dims[axis])
        return tuple(strides)
