"""The checks that stand between a caller's arrays and a launch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from math import prod
from typing import TYPE_CHECKING, Any

from ingestor.arrays import ArrayError, ArrayView, describe, is_torch_tensor
from umd.errors import did_you_mean

if TYPE_CHECKING:
    from umd.graph import Graph, Tensor

WORKSPACE_ALIGNMENT = 16

# Keyed by tensor name or uid.
Buffers = Mapping[Any, Any]


class Operand:
    """One tensor that the caller supplies."""

    __slots__ = ("alignment", "key", "label", "nbytes", "tensor", "torch_form", "torch_type", "written")

    def __init__(self, tensor: Tensor, graph: Graph) -> None:
        self.tensor = tensor
        self.written = tensor in graph.outputs
        namesakes = sum(other.name == tensor.name and not other.virtual for other in graph.tensors.values())
        # A name that several tensors share identifies none of them.
        self.key = tensor.name if tensor.name and namesakes == 1 else tensor.uid
        self.label = tensor.label
        self.nbytes = tensor.span * (tensor.element_bytes or 1)
        self.alignment = max(tensor.alignment, tensor.element_bytes or 1) if tensor.numel else 1
        # The last PyTorch tensor that passed: another of the same form needs only its address checked.
        self.torch_type: type | None = None
        self.torch_form: object = None

    def find(self, buffers: Buffers) -> Any:
        for key in (self.key, self.tensor.uid):
            if (found := buffers.get(key)) is not None:
                return found
        hint = did_you_mean(str(self.key), [key for key in buffers if isinstance(key, str) and key != self.key])
        raise ArrayError(f"{self.label} is missing" + hint.replace("did you mean", "is it misspelt as"))

    def check(self, array: Any, device: str, stream: int) -> ArrayView:
        view = _describe(self.label, array, stream)
        if fault := _placement_fault(view, device, self.alignment, self.written) or self._layout_fault(view):
            raise ArrayError(f"{self.label} {fault}")
        if is_torch_tensor(array):
            self.torch_form = (array.dtype, array.shape, array.stride(), array.device, array.is_neg())
            self.torch_type = type(array)
        return view

    def _layout_fault(self, view: ArrayView) -> str | None:
        tensor = self.tensor
        if view.dtype != tensor.dtype:
            return f"has dtype {view.dtype}; the plan needs {tensor.dtype}"
        if view.dims != tensor.dims:
            return f"has shape {view.dims}; the plan needs {tensor.dims}"
        if tensor.numel and _steps(view) != _steps(tensor):
            return f"has strides {view.strides}; the plan needs {tensor.strides}, in elements"
        return None


def check_workspace(array: Any, nbytes: int, device: str, stream: int) -> ArrayView:
    """Gives the bytes that the plan will use."""
    view = _describe("the workspace", array, stream)
    if fault := _placement_fault(view, device, WORKSPACE_ALIGNMENT, written=True):
        raise ArrayError(f"the workspace {fault}")
    if (size := prod(view.dims) * view.element_bytes) < nbytes:
        raise ArrayError(f"the workspace has {size} bytes; the plan needs {nbytes}")
    if _steps(view) != [(dim, prod(view.dims[axis + 1 :])) for axis, dim in enumerate(view.dims) if dim > 1]:
        raise ArrayError("the workspace is not contiguous")
    return ArrayView(view.address, "UINT8", 1, (nbytes,), (1,), device, True, view.owner)


def same_elements(first: Tensor, second: Tensor) -> bool:
    """Whether, from one address, each element of one would lie exactly on that element of the other."""
    return first.element_bytes == second.element_bytes and _steps(first) == _steps(second)


def refuse_overlap(label: str, view: ArrayView, others: Iterable[tuple[str, ArrayView]]) -> None:
    for other_label, other in others:
        if view.overlaps(other):
            raise ArrayError(f"{label} overlaps {other_label}, which this kernel does not allow")


def _describe(label: str, array: Any, stream: int) -> ArrayView:
    try:
        return describe(array, stream)
    except ArrayError as error:
        raise ArrayError(f"{label}: {error}") from None


def _placement_fault(view: ArrayView, device: str, alignment: int, written: bool) -> str | None:
    if view.device != device:
        return f"is on {view.device}; the plan runs on {device}"
    if not view.address and all(view.dims):
        return "has no memory"
    if view.address % alignment:
        return f"is aligned to {view.address & -view.address} bytes; the plan needs {alignment}"
    if written and not view.writable:
        return "is read-only, and the plan writes to it"
    return None


def _steps(layout: ArrayView | Tensor) -> list[tuple[int, int]]:
    """The stride of an axis of size 1 is never used, and libraries choose it differently."""
    return [(dim, stride) for dim, stride in zip(layout.dims, layout.strides, strict=True) if dim > 1]
