"""Runs a graph that is built from a call's own arrays, keeping the plan for the next call like it."""

import math
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from ingestor.bounded import remember
from ingestor.library import Library
from ingestor.ops import graphs
from ingestor.runtime.arrays import describe, describe_as, is_torch_tensor, numpy_dtype
from ingestor.runtime.plan import Plan
from ingestor.runtime.views import ArrayError
from umd.float32 import round_to_float32
from umd.graph import GraphBuilder, Tensor

MAX_PLANS = 256
# No kernel asks for more.
VECTOR_BYTES = 16

# Each op's graph, and the names of its arrays. A graph is given a builder, the settings, and its tensors by name.
_OPS: dict[str, tuple[Callable[..., graphs.Result], tuple[str, ...]]] = {
    "relu": (graphs.relu, ("input",)),
    "add": (graphs.add, ("input", "other")),
    "add_number": (graphs.add, ("input",)),
    **dict.fromkeys(graphs.CONVOLUTIONS, (graphs.convolution, ("input", "weight", "bias"))),
}

# A plan, and a function that makes an array for its result.
_Prepared = tuple[Plan, Callable[[], Any]]

_plans: dict[Hashable, _Prepared] = {}


def call(op: str, arrays: Sequence[Any], settings: tuple[Any, ...], out: Any = None) -> tuple[Any, Plan | None]:
    """The result, which is of the first array's kind, and the plan if it ran on the caller's arrays with no copy."""
    if isinstance(arrays[0] if out is None else out, np.ndarray) and any(map(_records_gradient, arrays)):
        raise ArrayError(
            "an operand requires a gradient, which a NumPy result would lose; pass tensors, or detach() it"
        )
    buffers, forms, copied = {}, [], False
    for name, value in zip(_OPS[op][1], arrays, strict=False):
        value = value.reshape(1, value.shape[0], *[1] * graphs.CONVOLUTIONS[op]) if name == "bias" else value
        buffers[name], form = _usable(name, value)
        copied |= buffers[name] is not value
        forms.append(form)
    if out is not None:
        target, form = _usable("out", out)
        if target is not out or any(x is not out and describe(out).overlaps(describe(x)) for x in buffers.values()):
            spare = (sys.modules["torch"] if is_torch_tensor(out) else np).empty_like(target)
            return _copy_into(out, call(op, arrays, settings, spare)[0]), None
        buffers["out"] = out
        forms.append(("out", form))

    fixed, numbers = split_settings(op, settings)
    key = (op, fixed, *forms)
    plan, allocate = _plans.get(key) or remember(_plans, key, _prepare(op, fixed, buffers, numbers), MAX_PLANS)
    result = buffers["out"] = allocate() if out is None else out
    plan.execute({**buffers, **numbers})
    return _wrap(result, arrays) if out is None else result, None if copied else plan


def split_settings(op: str, settings: tuple[Any, ...]) -> tuple[tuple[Any, ...], Mapping[str, float]]:
    """The settings that a plan depends on, and the numbers that are passed to it by value."""
    return ((), {"other": round_to_float32(settings[0])}) if op == "add_number" else (settings, {})


def _records_gradient(value: Any) -> bool:
    return bool(getattr(value, "requires_grad", False) and sys.modules["torch"].is_grad_enabled())


def _wrap(result: Any, arrays: Sequence[Any]) -> Any:
    """The result as the subclass of NumPy's array that a ufunc would give."""
    subclassed = [x for x in arrays if isinstance(x, np.ndarray) and type(x) is not np.ndarray]
    if not subclassed or not isinstance(result, np.ndarray):
        return result
    return max(subclassed, key=lambda x: x.__array_priority__).__array_wrap__(result)


def _usable(name: str, value: Any) -> tuple[Any, Hashable]:
    """The value, or a copy where no graph can describe it, and all about it that a plan depends on."""
    if isinstance(value, np.ndarray):
        reversed_or_odd = any(step < 0 or step % (value.itemsize or 1) for step in value.strides)
        if reversed_or_odd or not (value.flags.aligned and value.dtype.isnative):
            value = value.astype(value.dtype.newbyteorder("="))
        return value, (value.dtype, value.shape, value.strides, value.ctypes.data % VECTOR_BYTES)
    if not is_torch_tensor(value):
        raise ArrayError(f"{name} must be a NumPy array or a PyTorch tensor, not {type(value).__name__}")
    if value.is_neg():
        value = value.resolve_neg()
    try:
        return value, (value.dtype, value.shape, value.stride(), value.device, value.data_ptr() % VECTOR_BYTES)
    except RuntimeError as error:
        raise ArrayError(f"{name} is not a dense tensor: {error}") from None


def _copy_into(out: Any, result: Any) -> Any:
    if not describe(out).writable:
        raise ArrayError("out is read-only")
    out[...] = result
    return out


def _prepare(op: str, settings: tuple[Any, ...], buffers: Mapping[str, Any], numbers: Iterable[str]) -> _Prepared:
    allow = []
    if op in graphs.CONVOLUTIONS:
        settings, allow = settings[:-1], [name for name in settings[-1].split(",") if name]
    views = {name: describe_as(name, value) for name, value in buffers.items()}
    alignments = {name: math.gcd(view.address, VECTOR_BYTES) for name, view in views.items()}
    first = next(iter(views))
    device, out = views[first].device, views.pop("out", None)

    builder = GraphBuilder()
    tensors = {
        name: builder.tensor(name, view.dims, view.dtype, strides=view.strides, alignment=alignments[name])
        for name, view in views.items()
    }
    for name in numbers:
        tensors[name] = builder.tensor(name, (), is_runtime_pass_by_value=True)
    result, dtype, layout = _OPS[op][0](builder, *settings, **tensors)
    if out is None:
        result = builder.output(result, "out", dtype, layout=layout)
    else:
        if out.dims != result.dims:
            raise ArrayError(f"out has shape {out.dims}, but the result has {result.dims}")
        result = builder.output(result, "out", out.dtype, strides=out.strides, alignment=alignments["out"])
    return _library().plan(builder.build(), device=device, allow=allow), _allocator(result, buffers[first])


def _allocator(tensor: Tensor, like: Any) -> Callable[[], Any]:
    dtype = numpy_dtype(tensor.dtype)
    if is_torch_tensor(like):
        torch = sys.modules["torch"]
        kind = {"dtype": getattr(torch, dtype.name), "device": like.device}
        return partial(torch.empty_strided, tensor.dims, tensor.strides, **kind)
    stored, axes = [tensor.dims[axis] for axis in tensor.stride_order], np.argsort(tensor.stride_order).tolist()
    return lambda: np.empty(stored, dtype).transpose(axes)


@cache
def _library() -> Library:
    return Library()
