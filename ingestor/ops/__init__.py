"""PyTorch's convolutions, relu and add, on NumPy arrays or PyTorch tensors of any layout."""

import operator
from collections.abc import Collection, Iterable, Sequence
from numbers import Real
from typing import Any

from ingestor.ops import eager
from ingestor.ops.graphs import CONVOLUTIONS
from ingestor.runtime.arrays import is_torch_tensor
from ingestor.runtime.views import ArrayError

__all__ = ["add", "conv1d", "conv2d", "conv3d", "relu"]

Sizes = int | Sequence[int]


def conv1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    relu: bool = False,
    allow: Collection[str] = (),
) -> Any:
    """`torch.nn.functional.conv1d`, with the further options of `conv2d`."""
    return _convolve("conv1d", input, weight, bias, stride, padding, dilation, groups, relu, allow)


def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    relu: bool = False,
    allow: Collection[str] = (),
) -> Any:
    """`torch.nn.functional.conv2d`, with the bias and, on request, a ReLU in the same kernel.

    `allow` names the relaxations that the kernel may have, such as `tf32`.
    """
    return _convolve("conv2d", input, weight, bias, stride, padding, dilation, groups, relu, allow)


def conv3d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    relu: bool = False,
    allow: Collection[str] = (),
) -> Any:
    """`torch.nn.functional.conv3d`, with the further options of `conv2d`."""
    return _convolve("conv3d", input, weight, bias, stride, padding, dilation, groups, relu, allow)


def relu(input: Any, inplace: bool = False, *, negative_slope: float = 0.0) -> Any:
    """`torch.nn.functional.relu`, or with a slope `leaky_relu`."""
    return _call("relu", (input,), (float(negative_slope),), input if inplace else None)


def add(input: Any, other: Any, *, out: Any = None) -> Any:
    """`torch.add`, with broadcasting. Either operand may be a number."""
    # Two arrays of one type are the usual case, and asking whether something is Real is slow.
    if type(input) is not type(other) or not hasattr(input, "__dlpack__"):
        if isinstance(input, Real):
            input, other = other, input
        if isinstance(other, Real):
            return _call("add_number", (input,), (float(other),), out)
    return _call("add", (input, other), (), out)


def _call(op: str, arrays: tuple[Any, ...], settings: tuple[Any, ...], out: Any) -> Any:
    if not is_torch_tensor(arrays[0]):
        return eager.call(op, arrays, settings, out)[0]
    # This form of import is the quickest, and torch.compile can follow it.
    import ingestor.ops.pytorch

    return ingestor.ops.pytorch.call(op, arrays, settings, out)


def _convolve(
    op: str,
    input: Any,
    weight: Any,
    bias: Any,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
    relu: bool,
    allow: Collection[str],
) -> Any:
    axes = CONVOLUTIONS[op]
    if getattr(input, "ndim", None) == axes + 1:
        return _convolve(op, input[None], weight, bias, stride, padding, dilation, groups, relu, allow)[0]
    if bias is not None and getattr(bias, "ndim", None) != 1:
        raise ArrayError("bias must be an array with one axis")
    stride, dilation = _for_each_axis("stride", stride, axes), _for_each_axis("dilation", dilation, axes)
    if isinstance(padding, str):
        before, after = _named_padding(padding, weight, stride, dilation)
    else:
        before = after = _for_each_axis("padding", padding, axes)
    arrays = (input, weight) if bias is None else (input, weight, bias)
    # One string, since torch.jit.trace cannot record a list of them.
    allow = allow if isinstance(allow, str) else ",".join(allow)
    return _call(op, arrays, (stride, before, after, dilation, groups, bool(relu), allow), None)


def _named_padding(
    padding: str, weight: Any, stride: tuple[int, ...], dilation: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The padding before and after each axis."""
    if padding == "valid":
        return (0,) * len(stride), (0,) * len(stride)
    if padding != "same" or any(step != 1 for step in stride):
        raise ArrayError(f'padding may be numbers, "valid", or "same" with a stride of 1; found {padding!r}')
    # A weight of the wrong kind or rank is refused later.
    reach = [step * (int(taps) - 1) for step, taps in zip(dilation, getattr(weight, "shape", ())[2:], strict=False)]
    return tuple(size // 2 for size in reach), tuple(size - size // 2 for size in reach)


def _for_each_axis(name: str, value: Sizes, axes: int) -> tuple[int, ...]:
    if type(value) is int:
        return (value,) * axes
    try:
        numbers = tuple(map(operator.index, value if isinstance(value, Iterable) else [value]))
    except TypeError:
        numbers = ()
    if len(numbers) not in (1, axes):
        raise ArrayError(f"{name} must be one integer{('', ' or two', ' or three')[axes - 1]}, not {value!r}")
    return numbers if len(numbers) == axes else numbers * axes
