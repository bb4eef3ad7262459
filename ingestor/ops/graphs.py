"""The graph of each op."""

from collections.abc import Iterable, Sequence

from ingestor.runtime.views import ArrayError
from umd.graph import GraphBuilder, Tensor

# The number of spatial axes of each.
CONVOLUTIONS = {"conv1d": 1, "conv2d": 2, "conv3d": 3}
# As in PyTorch, a result with one spatial axis is always contiguous.
_CHANNELS_LAST = ((0, 2, 3, 1), (0, 2, 3, 4, 1))

# A virtual tensor, and the type and layout in which the caller should get it.
Result = tuple[Tensor, str, str | tuple[int, ...]]


def check_convolution(
    axes: int, input: Sequence[int], weight: Sequence[int], bias: Sequence[int] | None, groups: int
) -> None:
    """Raises unless arrays of these shapes fit together."""
    if (len(input), len(weight)) != (rank := axes + 2, rank):
        raise ArrayError(
            f"conv{axes}d needs an input of {rank - 1} or {rank} axes and a weight of {rank}, not {input} and {weight}"
        )
    if input[1] != weight[1] * groups:
        raise ArrayError(
            f"a weight of shape {weight} with groups={groups} needs {weight[1] * groups} input channels, not {input[1]}"
        )
    if bias is not None and bias[0] != weight[0]:
        raise ArrayError(f"bias has {bias[0]} elements, but there are {weight[0]} output channels")


def convolution(
    builder: GraphBuilder,
    stride: Sequence[int],
    padding: Sequence[int],
    post_padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    relu: bool,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
) -> Result:
    check_convolution(len(stride), input.dims, weight.dims, bias.dims[1:] if bias else None, groups)
    y = builder.conv(input, weight, padding=padding, post_padding=post_padding, stride=stride, dilation=dilation)
    y = builder.add(y, bias) if bias else y
    layout = order if (order := _layout([input])) in _CHANNELS_LAST else "contiguous"
    return builder.relu(y) if relu else y, input.dtype, layout


def relu(builder: GraphBuilder, slope: float, input: Tensor) -> Result:
    return builder.relu(input, slope=slope), input.dtype, _layout([input])


def add(builder: GraphBuilder, input: Tensor, other: Tensor) -> Result:
    y = builder.add(input, other)
    # As in PyTorch, a number or an array with no axes does not widen the other operand.
    deciding = [x for x in (input, other) if not x.is_runtime_pass_by_value and (x.rank or not y.rank)]
    dtype = deciding[0].dtype if deciding[0].dtype == deciding[-1].dtype else "FLOAT"
    return y, dtype, _layout(x for x in (input, other) if x.dims == y.dims)


def _layout(operands: Iterable[Tensor]) -> str | tuple[int, ...]:
    """The layout of the first operand that is not a broadcast view."""
    for operand in operands:
        if all(stride or extent == 1 for extent, stride in zip(operand.dims, operand.strides, strict=True)):
            return operand.stride_order
    return "contiguous"
