"""The gradient of each op, by PyTorch's own backward kernels. Those can be differentiated again."""

from typing import Any

import torch

_aten = torch.ops.aten


def save_relu(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    input, ctx.slope = inputs
    # The output has the input's sign, and is still there after a call in place.
    ctx.save_for_backward(output if ctx.slope >= 0 else input)


def relu(ctx: Any, grad: Any) -> tuple[Any, ...]:
    (signs,) = ctx.saved_tensors
    if ctx.slope:
        return _aten.leaky_relu_backward(grad, signs, ctx.slope, False), None
    return _aten.threshold_backward(grad, signs, 0), None


def save_add(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    """Saves nothing: autograd itself sums a gradient over broadcast axes, and gives it its operand's type."""


def add(ctx: Any, grad: Any) -> tuple[Any, ...]:
    return tuple(grad if needed else None for needed in ctx.needs_input_grad)


def save_convolution(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    input, weight, bias, *ctx.geometry, fused_relu, _ = inputs
    ctx.has_bias = bias is not None
    ctx.save_for_backward(input, weight, *([output] if fused_relu else []))


def convolution(ctx: Any, grad: Any) -> tuple[Any, ...]:
    input, weight, *rectified = ctx.saved_tensors
    stride, before, after, dilation, groups = ctx.geometry
    if rectified:
        grad = _aten.threshold_backward(grad, rectified[0], 0)
    unpadded = (..., *map(slice, input.shape[2:]))
    # PyTorch's kernels pad both ends alike, and take one type.
    if list(before) != list(after):
        ends = [size for axis in reversed(range(len(stride))) for size in (0, after[axis] - before[axis])]
        input = torch.nn.functional.pad(input, ends)
    dtype = torch.promote_types(input.dtype, weight.dtype)
    tensors, needed = (each.to(dtype) for each in (grad, input, weight)), ctx.needs_input_grad[:3]
    bias_dims = [weight.shape[0]] if ctx.has_bias else None
    geometry = stride, before, dilation, False, [0] * len(stride), groups
    grads = _aten.convolution_backward(*tensors, bias_dims, *geometry, needed)
    of_input, of_weight, of_bias = (each if wanted else None for each, wanted in zip(grads, needed, strict=True))
    return of_input[unpadded] if of_input is not None else None, of_weight, of_bias, *[None] * 7
