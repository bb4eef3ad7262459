"""What a launch needs of the graph's tensors, whatever the criteria say."""

from collections.abc import Container, Sequence

from ingestor.loading.dispatch import TensorUse, constant_as
from umd.graph import Graph, Tensor
from umd.graph.layout import may_overlap_itself


def broken_promise(
    graph: Graph, uses: Sequence[TensorUse], tensors: Sequence[Tensor | None], criteria_read: Container[str]
) -> str | None:
    """`tensors` holds what each use is bound to."""
    written = set()
    for use, tensor in zip(uses, tensors, strict=True):
        if use.scalar_type:
            cause = _unfit_as_scalar(tensor, use)
        elif tensor is None:
            continue
        else:
            cause = _unfit_as_pointer(tensor, graph, use, criteria_read)
            written.add(tensor.uid)
        if cause:
            return f"{use.tensor.label or 'an argument'}{f', {tensor.label},' if tensor else ''} {cause}"
    for uid in graph.producers.keys() - written:
        if not graph.tensors[uid].virtual:
            return f"{graph.tensors[uid].label} is a result that is not virtual, and no launch takes it"
    return None


def _unfit_as_scalar(tensor: Tensor | None, use: TensorUse) -> str | None:
    if tensor is None:
        return "is absent, and the launch takes its value"
    if tensor.is_runtime_pass_by_value:
        return "is virtual, so no caller gives its value" if tensor.virtual else None
    if tensor.value is None:
        return "is neither a constant nor passed by value, and the launch takes its value"
    assert use.scalar_type
    return f"does not fit {use.scalar_type}" if constant_as(tensor, use.scalar_type) is None else None


def _unfit_as_pointer(tensor: Tensor, graph: Graph, use: TensorUse, criteria_read: Container[str]) -> str | None:
    if tensor.virtual:
        return "is virtual, so it has no memory to point to"
    if tensor.value is not None or tensor.is_runtime_pass_by_value:
        return "is a constant or is passed by value, so it has no memory to point to"
    if tensor.strides and min(tensor.strides) < 0:
        return "has a negative stride"
    if tensor.ragged_offset_tensor_uid is not None and f"{use.tensor.label}.ragged" not in criteria_read:
        return "is ragged, and no criterion reads its `ragged`"
    if tensor.uid in graph.producers and not tensor.packed and may_overlap_itself(tensor.dims, tensor.strides):
        return "is an output whose axes overlap or interleave"
    return None
