"""What a launch needs of the graph's tensors, whatever the criteria say."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from ingestor.loading.dispatch import constant_as
from ingestor.recipe import ScalarType
from umd.graph import Graph, Tensor
from umd.graph.layout import may_overlap_itself


class Passing(NamedTuple):
    """How a launch takes a tensor: by address, or by value as `scalar_type`. `label` is a reference such as "$x"."""

    label: str | None
    scalar_type: ScalarType | None


def missing_value(graph: Graph) -> str | None:
    """The fault of a graph that no pack is offered, whatever its launches take."""
    for tensor in graph.tensors.values():
        if tensor.is_runtime_pass_by_value and 0 in tensor.dims:
            return f"{tensor.label} is passed by value, and has no element"
    return None


def broken_promise(
    graph: Graph, passings: Sequence[Passing], tensors: Sequence[Tensor | None], criteria_read: Container[str]
) -> str | None:
    """Why launches cannot take these tensors, one for each passing, if they cannot."""
    written = set()
    for (label, scalar_type), tensor in zip(passings, tensors, strict=True):
        if scalar_type:
            cause = _unfit_as_scalar(tensor, scalar_type)
        elif tensor is None:
            continue
        else:
            cause = _unfit_as_pointer(tensor, graph, label, criteria_read)
            written.add(tensor.uid)
        if cause:
            return f"{label or 'an argument'}{f', {tensor.label},' if tensor else ''} {cause}"
    for uid in graph.producers.keys() - written:
        if not graph.tensors[uid].virtual:
            return f"{graph.tensors[uid].label} is a result that is not virtual, and no launch takes it"
    return None


def _unfit_as_scalar(tensor: Tensor | None, scalar_type: ScalarType) -> str | None:
    if tensor is None:
        return "is absent, and the launch takes its value"
    if tensor.is_runtime_pass_by_value:
        return "is virtual, so no caller gives its value" if tensor.virtual else None
    if tensor.value is None:
        return "is neither a constant nor passed by value, and the launch takes its value"
    return f"does not fit {scalar_type}" if constant_as(tensor, scalar_type) is None else None


def _unfit_as_pointer(tensor: Tensor, graph: Graph, label: str | None, criteria_read: Container[str]) -> str | None:
    if tensor.virtual:
        return "is virtual, so it has no memory to point to"
    if tensor.value is not None or tensor.is_runtime_pass_by_value:
        return "is a constant or is passed by value, so it has no memory to point to"
    if tensor.strides and min(tensor.strides) < 0:
        return "has a negative stride"
    if tensor.ragged_offset_tensor_uid is not None and f"{label}.ragged" not in criteria_read:
        return "is ragged, and no criterion reads its `ragged`"
    if tensor.uid in graph.producers and not tensor.packed and may_overlap_itself(tensor.dims, tensor.strides):
        return "is an output whose axes overlap or interleave"
    return None
