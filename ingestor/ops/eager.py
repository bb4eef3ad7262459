"""Runs a graph that is built from a call's own arrays, keeping the plan for the next call like it."""

import math
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cache, partial
from typing import Any

import numpy as np

from ingestor.library import Library
from ingestor.runtime.arrays import ArrayError, describe, is_torch_tensor, numpy_dtype
from ingestor.runtime.plan import Plan
from umd.graph import GraphBuilder, Tensor

MAX_PLANS = 256
# No kernel asks for more.
_VECTOR_BYTES = 16
_NO_NUMBERS: Mapping[str, float] = {}

# A virtual tensor, and the type and layout in which the caller should get it.
Result = tuple[Tensor, str, str | tuple[int, ...]]
# Called with a builder, the settings, and a tensor for each array and number by name.
Build = Callable[..., Result]
# A plan, and a function that makes an array for its result.
_Prepared = tuple[Plan, Callable[[], Any]]

_plans: dict[Hashable, _Prepared] = {}
_evicting = threading.Lock()


def call(
    build: Build,
    settings: tuple[Any, ...],
    arrays: Mapping[str, Any],
    out: Any = None,
    numbers: Mapping[str, float] = _NO_NUMBERS,
) -> Any:
    """The result is of the first array's kind. A new setting means a new plan; a new number does not."""
    buffers, forms = {}, []
    for name, value in arrays.items():
        buffers[name], form = _usable(name, value)
        forms.append(form)
    if out is not None:
        target, form = _usable("out", out)
        if is_torch_tensor(out):
            _note_write(out)
        if target is not out or any(x is not out and describe(out).overlaps(describe(x)) for x in buffers.values()):
            spare = (sys.modules["torch"] if is_torch_tensor(out) else np).empty_like(target)
            return _copy_into(out, call(build, settings, buffers, spare, numbers))
        buffers["out"] = out
        forms.append(("out", form))

    key = (build, settings, *forms, *numbers)
    plan, allocate = _plans.get(key) or _remember(key, _prepare(build, settings, buffers, numbers))
    if out is None:
        buffers["out"] = out = allocate()
    plan.execute({**buffers, **numbers} if numbers else buffers)
    return out


def _usable(name: str, value: Any) -> tuple[Any, Hashable]:
    """The value, or a copy where no graph can describe it, and all about it that a plan depends on."""
    if isinstance(value, np.ndarray):
        reversed_or_odd = any(step < 0 or step % (value.itemsize or 1) for step in value.strides)
        if reversed_or_odd or not (value.flags.aligned and value.dtype.isnative):
            value = value.astype(value.dtype.newbyteorder("="))
        return value, (value.dtype, value.shape, value.strides, value.ctypes.data % _VECTOR_BYTES)
    if not is_torch_tensor(value):
        raise ArrayError(f"{name} must be a NumPy array or a PyTorch tensor, not {type(value).__name__}")
    if value.is_neg():
        value = value.resolve_neg()
    try:
        return value, (value.dtype, value.shape, value.stride(), value.device, value.data_ptr() % _VECTOR_BYTES)
    except RuntimeError as error:
        raise ArrayError(f"{name} is not a dense tensor: {error}") from None


def _note_write(tensor: Any) -> None:
    """Autograd cannot see the kernel, and would otherwise go on with values that are gone."""
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ArrayError("cannot overwrite a tensor that requires grad, since no gradient is recorded")
    torch.autograd.graph.increment_version(tensor)


def _copy_into(out: Any, result: Any) -> Any:
    if not describe(out).writable:
        raise ArrayError("out is read-only")
    out[...] = result
    return out


def _prepare(build: Build, settings: tuple[Any, ...], buffers: Mapping[str, Any], numbers: Iterable[str]) -> _Prepared:
    views = {name: describe(value) for name, value in buffers.items()}
    alignments = {name: math.gcd(view.address, _VECTOR_BYTES) for name, view in views.items()}
    first = next(iter(views))
    device, out = views[first].device, views.pop("out", None)

    builder = GraphBuilder()
    tensors = {
        name: builder.tensor(name, view.dims, view.dtype, strides=view.strides, alignment=alignments[name])
        for name, view in views.items()
    }
    for name in numbers:
        tensors[name] = builder.tensor(name, (), is_runtime_pass_by_value=True)
    result, dtype, layout = build(builder, *settings, **tensors)
    if out is None:
        result = builder.output(result, "out", dtype, layout=layout)
    else:
        if out.dims != result.dims:
            raise ArrayError(f"out has shape {out.dims}, but the result has {result.dims}")
        result = builder.output(result, "out", out.dtype, strides=out.strides, alignment=alignments["out"])
    return _library().plan(builder.build(), device=device), _allocator(result, buffers[first])


def _allocator(tensor: Tensor, like: Any) -> Callable[[], Any]:
    dtype = numpy_dtype(tensor.dtype)
    if is_torch_tensor(like):
        torch = sys.modules["torch"]
        # Of PyTorch's ways to allocate, this one has the least to parse.
        sample = torch.empty(0, dtype=getattr(torch, dtype.name), device=like.device)
        return partial(sample.new_empty_strided, tensor.dims, tensor.strides)
    stored, axes = [tensor.dims[axis] for axis in tensor.stride_order], np.argsort(tensor.stride_order).tolist()
    return lambda: np.empty(stored, dtype).transpose(axes)


def _remember(key: Hashable, prepared: _Prepared) -> _Prepared:
    with _evicting:
        _plans[key] = prepared
        while len(_plans) > MAX_PLANS:
            del _plans[next(iter(_plans))]
    return prepared


@cache
def _library() -> Library:
    return Library()
