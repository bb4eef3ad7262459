"""A convolution as people list them, and its graph."""

from collections.abc import Iterator
from functools import cache
from math import prod
from typing import Any, NamedTuple

from umd.files.diagnostics import quoted
from umd.files.errors import GraphError, UkdError
from umd.graph import Graph, GraphBuilder
from umd.graph.layout import Ints
from umd.graph.shapes.convolution import WINDOW, output_extents

# MIOpenDriver's bit for each direction. "bwd" gives the gradient of the data, and "wrw" that of the filter.
DIRECTIONS = {"fwd": 1, "bwd": 2, "wrw": 4}
# Each direction's op, and its edges with the output last.
_OPS = {
    "fwd": ("convolution_fwd", ("x", "w", "y")),
    "bwd": ("convolution_bwd_data", ("dy", "w", "dx")),
    "wrw": ("convolution_bwd_filter", ("x", "dy", "dw")),
}


class Unsupported(UkdError):
    """A sound command or row that is not a convolution which a graph can hold."""


class Convolution(NamedTuple):
    """A convolution, by the sizes of its forward pass.

    `channels` counts all groups. `layouts` are those of x, w and y, spelt like "nhwc", and of their gradients.
    `post_padding` is empty where it equals `padding`.
    """

    batch: int
    channels: int
    size: Ints
    filters: int
    taps: Ints
    padding: Ints
    stride: Ints
    dilation: Ints
    groups: int
    dtype: str
    layouts: tuple[str, str, str]
    bias: bool = False
    relu: bool = False
    direction: str = "fwd"
    post_padding: Ints = ()

    def __str__(self) -> str:
        def axes(letter: str, values: Ints, usual: int | None = None) -> str:
            return "" if set(values) == {usual} else letter + "x".join(map(str, values))

        parts = (
            axes("", (self.batch, self.channels, *self.size)),
            axes("k", (self.filters, *self.taps)),
            axes("p", self.padding, 0),
            axes("after", self.post_padding) if self.post_padding else "",
            axes("s", self.stride, 1),
            axes("d", self.dilation, 1),
            axes("g", (self.groups,), 1),
            self.dtype.lower(),
            *(self.layouts if len(set(self.layouts)) > 1 else self.layouts[:1]),
            "bias" if self.bias else "",
            "relu" if self.relu else "",
            self.direction.removeprefix("fwd"),
        )
        return "_".join(filter(None, parts))

    def in_directions(self, bits: int) -> Iterator["Convolution"]:
        """The passes that a set of `DIRECTIONS` names, where 0 names all. Only the forward one fuses anything."""
        if not 0 <= bits <= sum(DIRECTIONS.values()):
            raise UkdError(f"the direction must be 1 (forward), 2 (data), 4 (filter), a sum of them or 0; found {bits}")
        for name, bit in DIRECTIONS.items():
            if bits & bit or not bits:
                yield self if name == "fwd" else self._replace(direction=name, bias=False, relu=False)

    @property
    def window(self) -> tuple[Ints, Ints, Ints, Ints]:
        """The values of the attributes in `WINDOW`."""
        return self.padding, self.post_padding or self.padding, self.stride, self.dilation

    def output_size(self) -> Ints:
        """The output's extents. Raises a `GraphError` if the filter does not fit."""
        return output_extents(self.size, self.taps, *self.window)

    def check(self) -> None:
        """Raises a `GraphError` if `graph` would, in a small part of the time."""
        if self.channels % self.groups or self.filters % self.groups:
            raise GraphError(f"{self.groups} groups do not divide {self.channels} channels and {self.filters} filters")
        for layout in self.layouts:
            _axis_order(layout, len(self.size))
        x, y = self.batch * self.channels * prod(self.size), self.batch * self.filters * prod(self.output_size())
        if max(x, y, self.filters * self.channels // self.groups * prod(self.taps)) >= 2**63:
            raise GraphError("a tensor has more elements than 64 bits can count")

    def graph(self) -> Graph:
        orders = dict(zip("xwy", (_axis_order(layout, len(self.size)) for layout in self.layouts), strict=True))
        dims = {
            "x": (self.batch, self.channels, *self.size),
            "w": (self.filters, self.channels // self.groups, *self.taps),
            "y": (self.batch, self.filters, *self.output_size()),
        }
        op, (*inputs, output) = _OPS[self.direction]
        builder = GraphBuilder(dtype=self.dtype)
        operands = {edge: builder.tensor(edge, dims[edge[-1]], layout=orders[edge[-1]]) for edge in inputs}
        # A result that is fused has the layout of the first operand.
        result = builder.tensor("y_of_0", dims[output[-1]], layout=operands[inputs[0]].stride_order, virtual=True)
        window: dict[str, Any] = dict(zip(WINDOW, self.window, strict=True))
        builder.node(op, operands, {output: result}, conv_mode="CROSS_CORRELATION", **window)
        if self.bias:
            result = builder.add(result, builder.tensor("bias", (1, self.filters, *[1] * len(self.size))))
        result = builder.relu(result) if self.relu else result
        builder.output(result, output, "INT32" if self.dtype == "INT8" else None, layout=orders[output[-1]])
        return builder.build()


@cache
def _axis_order(layout: str, axes: int) -> Ints:
    """The axes, outermost first. The two common layouts go by their 2-D names at any rank."""
    letters = "nc" + "dhw"[-axes:]
    spelt = {"nchw": letters, "nhwc": f"n{letters[2:]}c"}.get(layout, layout)
    if sorted(spelt) != sorted(letters):
        raise GraphError(f'{quoted(layout)} is not a layout of {axes}-D data, such as "nchw" or "nhwc"')
    return tuple(map(letters.index, spelt))
