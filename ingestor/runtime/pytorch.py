"""What a launch must ask PyTorch and tell it. This is imported only once a caller has passed a tensor.

Every private call that ukd makes into PyTorch is here, beside the public call that replaces it in other versions.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from operator import call
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from ingestor.runtime.views import ArrayError, ArrayView, graph_dtype

# The private calls take a fraction of the time. These are the versions in which they are known to be right.
PRIVATE_CALLS = (2, 11) <= tuple(map(int, torch.__version__.split(".")[:2])) <= (2, 13)
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

TRANSFORM_KEY = "FuncTorchDynamicLayerFrontMode"
_INTERCEPTORS = {
    "Python": "a dispatch mode, such as that of make_fx or FakeTensorMode",
    "Tracer": "torch.jit.trace",
    TRANSFORM_KEY: "a torch.func transform",
}

# Gives the addresses of some tensors, or None if they need the full checks.
Recognizer = Callable[[Sequence[Any]], list[int] | None]

# No public function tells whether calls are being intercepted, but an operator can have a kernel for each case.
library = torch.library.Library("ukd", "FRAGMENT")
library.define("interceptor() -> str")
for _key, _name in {"CompositeExplicitAutograd": "", **_INTERCEPTORS}.items():
    library.impl("interceptor", partial(str, _name), _key)


def interceptor() -> str:
    """The name of what stands between this thread's calls and PyTorch's kernels, or "" if nothing does."""
    # Tracing before dispatch would record the probe, and hide itself from it.
    tracing = sys.modules.get("torch.fx.experimental.proxy_tensor")
    if tracing and getattr(tracing.get_proxy_mode(), "pre_dispatch", False):
        return "make_fx or torch.export"
    return torch.ops.ukd.interceptor.default()  # type: ignore[no-any-return]


def describe_tensor(tensor: Any) -> ArrayView:
    if type(tensor) not in PLAIN_TYPES and _overrides_operators(type(tensor)):
        raise ArrayError(f"a {type(tensor).__name__} has operators of its own, which a kernel would ignore")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise ArrayError("it is not a dense tensor")
    if tensor.is_neg():
        raise ArrayError("its negation is pending; call resolve_neg() first")
    try:
        address = tensor.data_ptr()
    except RuntimeError as error:
        raise ArrayError(f"it has no memory: {error}") from None
    # PyTorch calls AMD's GPUs cuda too.
    device = str(tensor.device).replace("cuda", "hip" if torch.version.hip else "cuda")
    dtype = graph_dtype(str(tensor.dtype).removeprefix("torch."))
    return ArrayView(address, dtype, tensor.itemsize, tuple(tensor.shape), tensor.stride(), device, True, tensor)


def refuse_tracing() -> None:
    """Raises if calls are being recorded or faked. A transform is harmless, as its own tensors have no memory."""
    if (name := interceptor()) not in ("", _INTERCEPTORS[TRANSFORM_KEY]):
        raise ArrayError(f"a launch cannot be seen by {name}; call execute() inside a torch.library.custom_op")


def has_tangent(tensor: Any) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def refuse_leaf(label: str, tensor: Any) -> None:
    """Raises for a tensor whose gradient would lose its meaning if it were overwritten."""
    if tensor.requires_grad and tensor.is_leaf and torch.is_grad_enabled():
        raise ArrayError(f"{label} is a leaf that requires grad, and can be overwritten only under torch.no_grad()")


def tell_autograd(outputs: Sequence[tuple[str, Any]], inputs: Sequence[tuple[str, Any]], workspace: Any) -> None:
    """Records a launch on labelled arrays as an operation in place that has no derivative."""
    outputs, inputs = ([each for each in side if isinstance(each[1], torch.Tensor)] for side in (outputs, inputs))
    scratch = [("the workspace", workspace)] if isinstance(workspace, torch.Tensor) else []
    for label, tensor in (*outputs, *inputs, *scratch):
        if has_tangent(tensor):
            raise ArrayError(f"{label} has a forward-mode tangent, and a plan has no derivative")
    if torch.is_grad_enabled():
        if scratch and workspace.requires_grad:
            raise ArrayError("the workspace requires grad, and the plan overwrites it")
        for label, tensor in outputs:
            refuse_leaf(label, tensor)
        sources = [tensor for _, tensor in inputs if tensor.requires_grad]
        for label, tensor in outputs:
            _bar_backward(label, tensor, sources)
    version_bumper()([tensor for _, tensor in (*outputs, *scratch)])


def recognizer(tensors: Sequence[Any]) -> Recognizer | None:
    """A quick test for plain tensors of the same form as these, in a call that nothing records or differentiates."""
    if any(type(tensor) not in PLAIN_TYPES for tensor in tensors):
        return None
    tracked = any(tensor.requires_grad for tensor in tensors)
    grad_enabled, address_of = torch.is_grad_enabled, torch.Tensor.data_ptr

    def by_guard(others: Sequence[Any]) -> list[int] | None:
        # The guard sees tracers and transforms, but not every mode.
        if is_dynamo_compiling() or modes() or forward_ad._current_level >= 0 or (tracked and grad_enabled()):
            return None
        return [*map(address_of, others)] if alike(*others) else None

    def by_forms(others: Sequence[Any]) -> list[int] | None:
        if is_dynamo_compiling() or (tracked and grad_enabled()) or interceptor():
            return None
        return None if [*map(_form, others)] != forms or any(map(has_tangent, others)) else [*map(address_of, others)]

    if PRIVATE_CALLS:
        alike, modes = _guard(tensors), torch._C._len_torch_dispatch_stack
        return by_guard
    forms = [*map(_form, tensors)]
    return by_forms


def version_bumper() -> Callable[[Sequence[Any]], None]:
    """The function that tells autograd of writes to some tensors, so that it will not use values that are gone."""
    return torch._C._increment_version if PRIVATE_CALLS else _bump_versions


def stream_getter(ordinal: int) -> Callable[[int], int]:
    """The function from a GPU's ordinal to the handle of PyTorch's current stream. The CPU's ordinal is -1."""
    if ordinal < 0 or not torch.cuda.is_initialized():
        return lambda ordinal: 0
    if PRIVATE_CALLS:
        return torch._C._cuda_getCurrentRawStream  # type: ignore[no-any-return]
    return lambda ordinal: torch.cuda.current_stream(ordinal).cuda_stream


def allocator(like: Any) -> Callable[[], Any]:
    """A function that makes tensors of this one's form, for calls that nothing intercepts."""
    dims, strides = tuple(like.shape), like.stride()
    # This call allocates on the current device.
    if PRIVATE_CALLS and like.is_cuda and torch.cuda.device_count() == 1:
        return partial(torch._C._dynamo.guards._empty_strided_cuda, dims, strides, like.dtype)
    return partial(like.new_empty(0).new_empty_strided, dims, strides)


class _NoDerivative(torch.autograd.Function):  # type: ignore[misc]
    """The history of an output that depends on a tensor which requires grad. Only a backward pass through it fails."""

    @staticmethod
    def forward(context: Any, output: Any, label: str, *sources: Any) -> Any:
        context.mark_dirty(output)
        context.plan_output = label
        return output

    @staticmethod
    def backward(context: Any, grad: Any) -> None:
        raise ArrayError(
            f"{context.plan_output} was written by a plan, which has no derivative; "
            "call execute() inside a torch.autograd.Function, or under torch.no_grad()"
        )


def _bar_backward(label: str, output: Any, sources: Sequence[Any]) -> None:
    # A buffer that is used again would otherwise keep the history of every call.
    if hasattr(output.grad_fn, "plan_output") and not any(output is source for source in sources):
        output.detach_()
    if sources or output.requires_grad:
        try:
            _NoDerivative.apply(output, label, *sources)
        except RuntimeError as error:
            raise ArrayError(f"{label} can be overwritten only under torch.no_grad(): {error}") from None


def _guard(tensors: Sequence[Any]) -> Any:
    """The check that torch.compile makes of its inputs: types, devices, shapes, strides and dispatch keys."""
    guard = partial(torch._C._dynamo.guards.TensorGuards, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    if len(set(map(id, tensors))) == len(tensors):
        return guard(*tensors).check
    # One guard says no to any tensor that it is shown twice, as it is in a call that works in place.
    checks = [guard(tensor).check for tensor in tensors]
    return lambda *others: all(map(call, checks, others))


def _form(tensor: Any) -> tuple[Any, ...] | None:
    if type(tensor) not in PLAIN_TYPES or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.requires_grad, tensor.is_neg()


def _bump_versions(tensors: Sequence[Any]) -> None:
    for tensor in tensors:
        torch.autograd.graph.increment_version(tensor)


def _overrides_operators(kind: type) -> bool:
    hooks = ("__torch_function__", "__torch_dispatch__")
    return any(hook in vars(base) for base in kind.__mro__ if base not in PLAIN_TYPES for hook in hooks)
