"""The ops on PyTorch's tensors. Importing this module registers them as the operators `torch.ops.ukd.*`.

A call on plain tensors goes straight to a plan. One that PyTorch must see, to differentiate, trace or fake it, goes
through the operator.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from math import gcd
from typing import Any, NoReturn

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function, has_torch_function

from ingestor.bounded import remember
from ingestor.ops import derivatives, eager
from ingestor.ops.graphs import CONVOLUTIONS, check_convolution
from ingestor.runtime import pytorch as runtime
from ingestor.runtime.plan import Plan
from ingestor.runtime.views import ArrayError
from umd.graph.shapes import output_extent

# How many types and layouts of one shape are familiar at a time.
_MAX_FORMS = 4

# Takes the tensors, `out` and the numbers, and gives the result, or None if the call needs the full checks.
_Shortcut = Callable[[tuple[Any, ...], Any, Any], Any]

_shortcuts: dict[Hashable, tuple[_Shortcut, ...]] = {}


def call(op: str, tensors: tuple[Any, ...], settings: tuple[Any, ...], out: Any) -> Any:
    """The result of an op whose first array is a tensor."""
    if op in CONVOLUTIONS:
        tensors = _autocast(tensors)
    if is_dynamo_compiling():
        return _call_operator(op, tensors, settings, out)
    everything = tensors if out is None else (out, *tensors)
    if not has_torch_function(everything):
        if (result := _call_familiar(op, tensors, settings, out)) is not None:
            return result
        if not all(isinstance(each, torch.Tensor) for each in everything):
            return eager.call(op, tensors, settings, out)[0]
        if not runtime.interceptor() and all(map(_is_plain, everything)):
            return _call_plan(op, tensors, settings, out)
        return _call_operator(op, tensors, settings, out)
    return handle_torch_function(_overridable, everything, *tensors, op=op, settings=settings, out=out)


def _overridable(*tensors: Any, op: str, settings: tuple[Any, ...], out: Any) -> Any:
    """The function that a `__torch_function__` is shown, with the tensors where it expects them."""
    return call(op, tensors, settings, out)


def _autocast(tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    """The operands of a convolution, in the type that autocast would give them."""
    device = "cuda" if tensors[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(device) or tensors[0].is_meta:
        return tensors
    dtype, eligible = torch.get_autocast_dtype(device), (torch.float32, torch.float16, torch.bfloat16)
    return tuple(
        each.to(dtype) if isinstance(each, torch.Tensor) and each.dtype in eligible else each for each in tensors
    )


def _is_plain(tensor: Any) -> bool:
    """Whether a tensor is only its memory, with no derivative to keep track of."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise ArrayError("an operand is not a dense tensor")
    if type(tensor) not in runtime.PLAIN_TYPES or (tensor.requires_grad and torch.is_grad_enabled()):
        return False
    # Meta tensors and PyTorch's lazy zeros have no address.
    return not runtime.has_tangent(tensor) and tensor.data_ptr() != 0 and not tensor.is_meta


def _call_familiar(op: str, tensors: tuple[Any, ...], settings: tuple[Any, ...], out: Any) -> Any:
    """The result of a call that is like an earlier one, or else None."""
    numbers = None
    if op == "add_number":
        settings, numbers = eager.split_settings(op, settings)
    try:
        shortcuts = _shortcuts[op, settings, tensors[0].shape, len(tensors), out is None]
    except (KeyError, TypeError, RuntimeError):
        # Symbolic shapes cannot be hashed, and nested tensors have none.
        return None
    for shortcut in shortcuts:
        if (result := shortcut(tensors, out, numbers)) is not None:
            return result
    return None


def _call_plan(op: str, tensors: tuple[Any, ...], settings: tuple[Any, ...], out: Any) -> Any:
    result, plan = eager.call(op, tensors, settings, out)
    # A plan for unaligned tensors would be slow for the aligned ones that are like them.
    if plan and all(each.data_ptr() and not each.data_ptr() % eager.VECTOR_BYTES for each in (result, *tensors)):
        key = op, eager.split_settings(op, settings)[0], tensors[0].shape, len(tensors), out is None
        if recognizer := runtime.recognizer(tensors if out is None else (out, *tensors)):
            older = _shortcuts.get(key, ())[: _MAX_FORMS - 1]
            remember(_shortcuts, key, (_shortcut(plan, recognizer, result), *older), eager.MAX_PLANS)
    return result


def _shortcut(plan: Plan, addresses_of: runtime.Recognizer, like: Any) -> _Shortcut:
    """A function that runs the plan on familiar tensors. A plan's operands are its output, then the op's arrays."""
    allocate, note_writes, ordinal = runtime.allocator(like), runtime.version_bumper(), like.get_device()
    stream_of, enqueue, well_placed = runtime.stream_getter(ordinal), plan.enqueue, plan.operands.well_placed
    alignment = eager.VECTOR_BYTES

    def run(tensors: tuple[Any, ...], out: Any, numbers: Any) -> Any:
        if out is None:
            addresses = addresses_of(tensors)
            if addresses is None or gcd(*addresses) % alignment or 0 in addresses:
                return None
            out = allocate()
            addresses.insert(0, out.data_ptr())
        else:
            addresses = addresses_of((out, *tensors))
            if addresses is None or not well_placed(addresses):
                return None
            note_writes((out,))
        enqueue(addresses, numbers, None, stream_of(ordinal))
        return out

    return run


def _call_operator(op: str, tensors: tuple[Any, ...], settings: tuple[Any, ...], out: Any) -> Any:
    if any(runtime.has_tangent(each) for each in tensors):
        _refuse_forward_mode()
    if out is not None:
        runtime.refuse_leaf("the output", out)
        if not out.is_floating_point():
            raise ArrayError(f"out has dtype {out.dtype}, which cannot hold the result")
        if any(each.dtype != out.dtype for each in tensors):
            # The result is then rounded only once, as it is by a plan that writes to `out`.
            tensors = tuple(each.to(torch.promote_types(each.dtype, torch.float32)) for each in tensors)
    no_bias = (None,) if op in CONVOLUTIONS and len(tensors) == 2 else ()
    result = getattr(torch.ops.ukd, op)(*tensors, *no_bias, *settings)
    if out is None:
        return result
    if out.device != result.device:
        raise ArrayError(f"out is on {out.device}, but the operands are on {result.device}")
    if out.shape != result.shape:
        raise ArrayError(f"out has shape {tuple(out.shape)}, but the result has {tuple(result.shape)}")
    return out.copy_(result)


def _refuse_forward_mode(*_: Any) -> NoReturn:
    raise ArrayError(
        "ingestor.ops has no forward-mode derivatives; use backward(), torch.func.vjp or torch.func.jacrev"
    )


def _kernel(op: str, count: int, empty_result: Callable[..., Any], *arguments: Any) -> Any:
    """An operator's work on real tensors, which are the first `count` arguments."""
    tensors = tuple(_as_plain(each) for each in arguments[:count] if each is not None)
    settings = tuple(tuple(each) if isinstance(each, list) else each for each in arguments[count:])
    # A compiler relies on the layout that it was told of, so one function makes both the fake result and the real one.
    out = _as_plain(empty_result(*arguments))
    if _call_familiar(op, tensors, settings, out) is None:
        _call_plan(op, tensors, settings, out)
    return out


def _fake_kernel(empty_result: Callable[..., Any], *arguments: Any) -> Any:
    """An operator's result with no work done. PyTorch calls this too when only one operand is on the meta device."""
    devices = {each.device for each in arguments if isinstance(each, torch.Tensor)}
    if len(devices) > 1:
        raise ArrayError(f"the operands are on different devices: {', '.join(sorted(map(str, devices)))}")
    return empty_result(*arguments)


def _as_plain(tensor: Any) -> Any:
    """A subclass's own memory. Its hooks have had their turn by the time that a kernel runs."""
    return tensor if type(tensor) in runtime.PLAIN_TYPES else tensor.as_subclass(torch.Tensor)


def _empty_like_input(input: Any, number: float) -> Any:
    return torch.empty_like(input)


def _empty_sum(input: Any, other: Any) -> Any:
    dtype = torch.result_type(input, other)
    if input.shape == other.shape:
        return torch.empty_like(input, dtype=dtype)
    try:
        wide_input, wide_other = torch.broadcast_tensors(input, other)
    except RuntimeError:
        raise ArrayError(f"shapes {tuple(input.shape)} and {tuple(other.shape)} do not broadcast") from None
    for operand, wide in (input, wide_input), (other, wide_other):
        if operand.shape == wide.shape:
            return torch.empty_like(operand, dtype=dtype)
    return input.new_empty(wide_input.shape, dtype=dtype)


def _empty_convolution(
    axes: int,
    input: Any,
    weight: Any,
    bias: Any,
    stride: Sequence[int],
    before: Sequence[int],
    after: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    *_: Any,
) -> Any:
    check_convolution(axes, tuple(input.shape), tuple(weight.shape), None if bias is None else bias.shape, groups)
    if any(len(each) != axes for each in (stride, before, after, dilation)):
        raise ArrayError(f"stride, padding and dilation must have one number for each of {axes} axes")
    if min(*stride, *dilation) < 1 or min(*before, *after) < 0:
        raise ArrayError("stride and dilation must be at least 1, and padding at least 0")
    extents = list(map(output_extent, input.shape[2:], weight.shape[2:], before, after, stride, dilation))
    if any(extent < 1 for extent in extents):
        raise ArrayError("the filter is larger than the padded input")
    dims = (input.shape[0], weight.shape[0], *extents)
    layout = torch.contiguous_format
    if axes > 1 and 0 < input.stride(1) < input.stride(-1):
        layout = torch.channels_last if axes == 2 else torch.channels_last_3d
    return torch.empty(dims, dtype=input.dtype, device=input.device, memory_format=layout)


def _batched(operator: Any, info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Any, int]:
    """An operator under vmap. One with a single tensor is pointwise, and any other is called for each sample."""
    if not isinstance(arguments[1], torch.Tensor):
        return operator(*arguments), axes[0]
    pairs = list(zip(arguments, axes, strict=True))
    samples = (
        [each.select(axis, index) if isinstance(axis, int) else each for each, axis in pairs]
        for index in range(info.batch_size)
    )
    return torch.stack([operator(*sample) for sample in samples]), 0


def _register(op: str, schema: str, empty_result: Any, save: Any, backward: Any) -> None:
    kernel = partial(_kernel, op, schema.count("Tensor"), empty_result)
    operator = torch.library.custom_op(f"ukd::{op}", kernel, mutates_args=(), schema=f"({schema}) -> Tensor")
    operator.register_fake(partial(_fake_kernel, empty_result))
    operator.register_autograd(backward, setup_context=save)
    # Left to PyTorch, torch.func.grad would fail and torch.func.jvp would give zeros. Both honour a Function.
    methods = {
        "forward": lambda *arguments: operator(*arguments),
        "setup_context": save,
        "backward": backward,
        "jvp": _refuse_forward_mode,
        "vmap": partial(_batched, operator),
    }
    function: Any = type(op, (torch.autograd.Function,), {name: staticmethod(each) for name, each in methods.items()})
    runtime.library.impl(op, function.apply, runtime.TRANSFORM_KEY)


_register("relu", "Tensor input, float negative_slope", _empty_like_input, derivatives.save_relu, derivatives.relu)
_register("add", "Tensor input, Tensor other", _empty_sum, derivatives.save_add, derivatives.add)
_register("add_number", "Tensor input, float other", _empty_like_input, derivatives.save_add, derivatives.add)
for _op, _axes in CONVOLUTIONS.items():
    _register(
        _op,
        "Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] post_padding, int[] dilation, "
        "int groups, bool relu, str allow",
        partial(_empty_convolution, _axes),
        derivatives.save_convolution,
        derivatives.convolution,
    )
