"""A forward convolution as people list them, and its graph."""

from functools import cache
from math import prod
from typing import NamedTuple

from umd.files.diagnostics import quoted
from umd.files.errors import GraphError, UkdError
from umd.graph import Graph, GraphBuilder
from umd.graph.layout import Ints
from umd.graph.shapes import output_extents


class Unsupported(UkdError):
    """A sound command or row that is not a forward convolution which a graph can hold."""


class Convolution(NamedTuple):
    """A forward convolution. `channels` counts all groups. `layouts` are those of x, w and y, spelt like "nhwc"."""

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

    def __str__(self) -> str:
        def axes(letter: str, values: Ints, usual: int | None = None) -> str:
            return "" if set(values) == {usual} else letter + "x".join(map(str, values))

        parts = (
            axes("", (self.batch, self.channels, *self.size)),
            axes("k", (self.filters, *self.taps)),
            axes("p", self.padding, 0),
            axes("s", self.stride, 1),
            axes("d", self.dilation, 1),
            axes("g", (self.groups,), 1),
            self.dtype.lower(),
            *(self.layouts if len(set(self.layouts)) > 1 else self.layouts[:1]),
            "bias" if self.bias else "",
            "relu" if self.relu else "",
        )
        return "_".join(filter(None, parts))

    def output_size(self) -> Ints:
        """The output's extents. Raises a `GraphError` if the filter does not fit."""
        return output_extents(self.size, self.taps, self.padding, self.padding, self.stride, self.dilation)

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
        x_order, w_order, y_order = (_axis_order(layout, len(self.size)) for layout in self.layouts)
        builder = GraphBuilder(dtype=self.dtype)
        x = builder.tensor("x", (self.batch, self.channels, *self.size), layout=x_order)
        w = builder.tensor("w", (self.filters, self.channels // self.groups, *self.taps), layout=w_order)
        y = builder.conv(x, w, padding=self.padding, stride=self.stride, dilation=self.dilation)
        if self.bias:
            y = builder.add(y, builder.tensor("bias", (1, self.filters, *[1] * len(self.size))))
        y = builder.relu(y) if self.relu else y
        builder.output(y, "y", "INT32" if self.dtype == "INT8" else None, layout=y_order)
        return builder.build()


@cache
def _axis_order(layout: str, axes: int) -> Ints:
    """The axes, outermost first. The two common layouts go by their 2-D names at any rank."""
    letters = "nc" + "dhw"[-axes:]
    spelt = {"nchw": letters, "nhwc": f"n{letters[2:]}c"}.get(layout, layout)
    if sorted(spelt) != sorted(letters):
        raise GraphError(f'{quoted(layout)} is not a layout of {axes}-D data, such as "nchw" or "nhwc"')
    return tuple(map(letters.index, spelt))
