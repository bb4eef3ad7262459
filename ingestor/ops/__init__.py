"""PyTorch's conv2d, relu and add, on NumPy arrays or PyTorch tensors of any layout. No gradient is recorded."""

import operator
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

from ingestor.ops.eager import Result, call
from ingestor.runtime.arrays import ArrayError
from umd.graph import GraphBuilder, Tensor
from umd.graph.numbers import round_to_float32

__all__ = ["add", "conv2d", "relu"]

_CHANNELS_LAST = (0, 2, 3, 1)

Pair = int | Sequence[int]


def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
    *,
    relu: bool = False,
) -> Any:
    """`torch.nn.functional.conv2d`, with the bias and, on request, a ReLU in the same kernel."""
    if getattr(input, "ndim", None) == 3:
        return conv2d(input[None], weight, bias, stride, padding, dilation, groups, relu=relu)[0]
    inputs = {"input": input, "weight": weight}
    if bias is not None:
        if getattr(bias, "ndim", None) != 1:
            raise ArrayError("bias must be an array with one axis")
        inputs["bias"] = bias.reshape(1, bias.shape[0], 1, 1)
    padding = padding if isinstance(padding, str) else _pair("padding", padding)
    return call(_conv2d, (_pair("stride", stride), padding, _pair("dilation", dilation), groups, relu), inputs)


def relu(input: Any, inplace: bool = False, *, negative_slope: float = 0.0) -> Any:
    """`torch.nn.functional.relu`, or with a slope `leaky_relu`."""
    return call(_relu, (float(negative_slope),), {"input": input}, input if inplace else None)


def add(input: Any, other: Any, *, out: Any = None) -> Any:
    """`torch.add`, with broadcasting. Either operand may be a number."""
    if isinstance(input, Real):
        input, other = other, input
    if isinstance(other, Real):
        return call(_add, (), {"input": input}, out, {"other": round_to_float32(float(other))})
    return call(_add, (), {"input": input, "other": other}, out)


def _conv2d(
    builder: GraphBuilder,
    stride: tuple[int, ...],
    padding: tuple[int, ...] | str,
    dilation: tuple[int, ...],
    groups: int,
    relu: bool,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
) -> Result:
    if (input.rank, weight.rank) != (4, 4):
        raise ArrayError(f"conv2d needs an input of 3 or 4 axes and a weight of 4, not {input.dims} and {weight.dims}")
    if input.dims[1] != weight.dims[1] * groups:
        raise ArrayError(
            f"a weight of shape {weight.dims} with groups={groups} needs {weight.dims[1] * groups} input channels, "
            f"not {input.dims[1]}"
        )
    if bias and bias.dims[1] != weight.dims[0]:
        raise ArrayError(f"bias has {bias.dims[1]} elements, but there are {weight.dims[0]} output channels")
    if padding == "same" and stride == (1, 1):
        reach = [step * (taps - 1) for step, taps in zip(dilation, weight.dims[2:], strict=True)]
        pre, post = [size // 2 for size in reach], [size - size // 2 for size in reach]
    elif padding == "valid":
        pre = post = [0, 0]
    elif not isinstance(padding, str):
        pre = post = list(padding)
    else:
        raise ArrayError(f'padding may be numbers, "valid", or "same" with a stride of 1; found {padding!r}')
    y = builder.conv(input, weight, padding=pre, post_padding=post, stride=stride, dilation=dilation)
    y = builder.add(y, bias) if bias else y
    layout = _CHANNELS_LAST if _layout([input]) == _CHANNELS_LAST else "contiguous"
    return builder.relu(y) if relu else y, input.dtype, layout


def _relu(builder: GraphBuilder, slope: float, input: Tensor) -> Result:
    return builder.relu(input, slope=slope), input.dtype, _layout([input])


def _add(builder: GraphBuilder, input: Tensor, other: Tensor) -> Result:
    y = builder.add(input, other)
    # As in PyTorch, a number or an array with no axes does not widen the other operand.
    deciding = [x for x in (input, other) if not x.is_runtime_pass_by_value and (x.rank or not y.rank)]
    dtype = deciding[0].dtype if deciding[0].dtype == deciding[-1].dtype else "FLOAT"
    return y, dtype, _layout(x for x in (input, other) if x.dims == y.dims)


def _layout(operands: Iterable[Tensor]) -> str | tuple[int, ...]:
    """That of the first operand that has one. A broadcast view does not."""
    for operand in operands:
        if all(stride or extent == 1 for extent, stride in zip(operand.dims, operand.strides, strict=True)):
            return operand.stride_order
    return "contiguous"


def _pair(name: str, value: Pair) -> tuple[int, ...]:
    if type(value) is int:
        return value, value
    try:
        numbers = tuple(map(operator.index, value if isinstance(value, Iterable) else [value]))
    except TypeError:
        numbers = ()
    if len(numbers) not in (1, 2):
        raise ArrayError(f"{name} must be one integer or two, not {value!r}")
    return numbers[0], numbers[-1]
