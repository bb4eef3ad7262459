"""The checks that stand between a caller's arrays and a launch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import combinations
from math import gcd, lcm, prod
from operator import mod
from typing import TYPE_CHECKING, Any

from ingestor.recipe import Pointer, Recipe
from ingestor.runtime.arrays import describe_as
from ingestor.runtime.views import ArrayError, ArrayView
from umd.files.errors import did_you_mean
from umd.graph.layout import is_dense

if TYPE_CHECKING:
    from umd.graph import Graph, Tensor

WORKSPACE_ALIGNMENT = 16

# Keyed by tensor name or uid.
Buffers = Mapping[Any, Any]


class Operand:
    """One tensor that the caller supplies."""

    def __init__(self, tensor: Tensor, graph: Graph) -> None:
        self.tensor = tensor
        self.written = tensor in graph.outputs
        namesakes = sum(other.name == tensor.name for other in (*graph.inputs, *graph.outputs))
        # A name that several tensors share identifies none of them.
        self.keys = (tensor.name, tensor.uid) if tensor.name and namesakes <= 1 else (tensor.uid,)
        self.nbytes = tensor.span * (tensor.element_bytes or 1)
        self.alignment = lcm(tensor.alignment, tensor.element_bytes or 1) if tensor.numel else 1

    def key_in(self, buffers: Buffers) -> str | int:
        for key in self.keys:
            if buffers.get(key) is not None:
                return key
        if self.tensor.name in buffers and len(self.keys) == 1:
            raise ArrayError(f"{self.tensor.label} is missing; its name is not unique, so give it by uid")
        strangers = [key for key in buffers if isinstance(key, str) and key not in self.keys]
        hint = did_you_mean(self.tensor.name, strangers).replace("did you mean", "is it misspelt as")
        raise ArrayError(f"{self.tensor.label} is missing{hint}")

    def check(self, array: Any, device: str, stream: int) -> ArrayView:
        view = describe_as(self.tensor.label, array, stream)
        if fault := _placement_fault(view, device, self.alignment, self.written) or self._layout_fault(view):
            raise ArrayError(f"{self.tensor.label} {fault}")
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


class Operands:
    """The tensors of a recipe that live in memory, outputs first."""

    def __init__(self, recipe: Recipe, device: str) -> None:
        graph = recipe.graph
        supplied = [tensor.uid for tensor in (*graph.outputs, *graph.inputs) if not tensor.is_runtime_pass_by_value]
        pointers = [each for launch in recipe.launches for each in launch.arguments if isinstance(each, Pointer)]
        self.uids = list(dict.fromkeys(supplied + [each.uid for each in pointers if each.uid is not None]))
        self._device = device
        self._operands = [Operand(graph.tensors[uid], graph) for uid in self.uids]
        self._alignments = [operand.alignment for operand in self._operands]
        self._largest_alignment = lcm(*self._alignments)
        # Each output against each other operand: their places, their sizes, and whether they may be one.
        self._hazards = [
            (i, j, output.nbytes, other.nbytes, may_coincide(output.tensor, other.tensor, recipe))
            for (i, output), (j, other) in combinations(enumerate(self._operands), 2)
            if output.written and output.nbytes and other.nbytes
        ]
        self.labels = [operand.tensor.label for operand in self._operands]
        self.output_count = sum(operand.written for operand in self._operands)

    def keys_in(self, buffers: Buffers) -> list[str | int]:
        _require_mapping(buffers)
        return [operand.key_in(buffers) for operand in self._operands]

    def inputs_among(self, buffers: Buffers) -> list[Operand]:
        """The operands that have a buffer. Raises for a key that is not that of an input in memory."""
        inputs = {key: operand for operand in self._operands if not operand.written for key in operand.keys}
        _require_mapping(buffers)
        for key in buffers.keys() - inputs.keys():
            hint = did_you_mean(str(key), map(str, inputs))
            raise ArrayError(f"{key!r:.60} is not the name or the uid of an input that is passed by address{hint}")
        return [inputs[key] for key, array in buffers.items() if array is not None]

    def check(self, arrays: Sequence[Any], stream: int) -> list[ArrayView]:
        views = [each.check(array, self._device, stream) for each, array in zip(self._operands, arrays, strict=True)]
        for output, other, output_bytes, other_bytes, in_place in self._hazards:
            distance = views[other].address - views[output].address
            if -other_bytes < distance < output_bytes and (distance or not in_place):
                self._refuse_overlap(self.labels[output], views[output], other, views[other])
        return views

    def check_workspace(self, array: Any, nbytes: int, views: Sequence[ArrayView], stream: int) -> ArrayView:
        view = describe_as("the workspace", array, stream)
        if fault := _placement_fault(view, self._device, WORKSPACE_ALIGNMENT, written=True):
            raise ArrayError(f"the workspace {fault}")
        if (size := prod(view.dims) * view.element_bytes) < nbytes:
            raise ArrayError(f"the workspace has {size} bytes; the plan needs {nbytes}")
        if not is_dense(view.dims, view.strides, tuple(range(len(view.dims)))):
            raise ArrayError("the workspace is not contiguous")
        used = ArrayView(view.address, "UINT8", 1, (nbytes,), (1,), view.device, True, view.owner)
        for place, other in enumerate(views):
            self._refuse_overlap("the workspace", used, place, other)
        return used

    def well_placed(self, addresses: Sequence[int]) -> bool:
        """Whether operands of the right layouts at these addresses are plainly aligned and apart."""
        for output, other, output_bytes, other_bytes, in_place in self._hazards:
            distance = addresses[other] - addresses[output]
            if -other_bytes < distance < output_bytes and (distance or not in_place):
                return False
        if 0 in addresses:
            return False
        return not gcd(*addresses) % self._largest_alignment or not any(map(mod, addresses, self._alignments))

    def workspace_well_placed(self, start: int, nbytes: int, addresses: Sequence[int]) -> bool:
        """Whether a workspace at `start` is plainly aligned, and apart from the operands."""
        for operand, address in zip(self._operands, addresses, strict=True):
            if -operand.nbytes < address - start < nbytes:
                return False
        return start != 0 and start % WORKSPACE_ALIGNMENT == 0

    def _refuse_overlap(self, label: str, view: ArrayView, place: int, other: ArrayView) -> None:
        if view.overlaps(other):
            raise ArrayError(f"{label} overlaps {self.labels[place]}, which this kernel does not allow")


def may_coincide(output: Tensor, other: Tensor, recipe: Recipe) -> bool:
    """Whether the two may share an address: each element of the output must then lie on that of the input."""
    same_elements = output.element_bytes == other.element_bytes and _steps(output) == _steps(other)
    return same_elements and (output.uid, other.uid) in recipe.in_place


def _require_mapping(buffers: Buffers) -> None:
    if not isinstance(buffers, Mapping):
        raise ArrayError(f"expected a dict from tensor names to arrays, found {type(buffers).__name__}")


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
    """The size and stride of each axis longer than 1. Other strides are unused, and differ between libraries."""
    return [(dim, stride) for dim, stride in zip(layout.dims, layout.strides, strict=True) if dim > 1]
