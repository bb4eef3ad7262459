"""A tensor, and the values that matchers derive from it."""

import math
from operator import mul

from msgspec import Struct

from umd.float32 import round_to_float32
from umd.graph import layout
from umd.graph.numbers import DTYPE_BYTES, decode_byte
from umd.lazy import lazy

DEFAULT_ALIGNMENT = 16
# The fields that a builder takes as options, and that JSON leaves out while they have their defaults.
TENSOR_OPTIONS = ("is_runtime_pass_by_value", "ragged_offset_tensor_uid", "alignment", "ragged_offset_multiplier")


class Tensor(Struct, frozen=True, dict=True):
    """A tensor of a graph. Its dims are logical whatever the layout, and its strides count elements."""

    uid: int
    name: str
    dtype: str
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    virtual: bool = False
    # A constant: the name of its arm, such as "Float32Value", and what that arm stores.
    value_type: str | None = None
    value: float | None = None
    is_runtime_pass_by_value: bool = False
    ragged_offset_tensor_uid: int | None = None
    alignment: int = DEFAULT_ALIGNMENT
    ragged_offset_multiplier: int = 1

    @lazy
    def rank(self) -> int:
        return len(self.dims)

    @lazy
    def numel(self) -> int:
        return math.prod(self.dims)

    @lazy
    def span(self) -> int:
        """Elements from the lowest address to the highest, inclusive; 0 for a tensor with none."""
        steps = [*map(abs, self.strides)]
        return 0 if 0 in self.dims else 1 + sum(map(mul, self.dims, steps)) - sum(steps)

    @lazy
    def stride_order(self) -> tuple[int, ...]:
        """The axes, outermost first."""
        return layout.stride_order(self.strides)

    @lazy
    def packed(self) -> bool:
        """Whether it is dense in some order of the axes."""
        return layout.is_dense(self.dims, self.strides, layout.stride_order(self.strides))

    @property
    def may_overlap_itself(self) -> bool:
        return layout.may_overlap_itself(self.dims, self.strides)

    @lazy
    def element_bytes(self) -> int | None:
        """The size of an element, or None for a type that is unset or narrower than a byte."""
        return DTYPE_BYTES.get(self.dtype)

    @property
    def ragged(self) -> bool:
        return self.ragged_offset_tensor_uid is not None

    @lazy
    def value_f32(self) -> float | None:
        """The constant as a 32-bit float, or None without one."""
        if self.value is None:
            return None
        if self.value_type == "Float8Value":
            return decode_byte(int(self.value), self.dtype)
        return round_to_float32(self.value)

    @property
    def label(self) -> str:
        """How messages name it."""
        return f'tensor "{self.name}" (uid {self.uid})' if self.name else f"tensor {self.uid}"

    def has_layout(self, order: tuple[int, ...]) -> bool:
        """Whether it is dense in this order of the axes, outermost first. False if that is no order of its axes."""
        return layout.is_dense(self.dims, self.strides, order)
