"""The clauses that pin all that a graph has."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ingestor.problems.axes import Axes
from ingestor.starter.naming import GraphNames, NamedTensor, is_number
from umd import Graph, GraphError
from umd.float32 import round_to_float32
from umd.graph import OPS, Node, Tensor
from umd.graph.layout import LAYOUTS
from umd.graph.spec import Attribute

# Infix without its prefix, or JsonLogic.
Clause = str | dict[str, Any]

_is_plain_text = re.compile(r"[A-Za-z0-9_ .:/-]{0,200}").fullmatch
_LARGEST = {"float32": "3.4028234663852886e38", "float64": "1.7976931348623157e308"}


class ClauseGroup(NamedTuple):
    """Clauses that stand together, under a comment if there is one."""

    clauses: list[Clause]
    comment: str = ""


def criteria(graph: Graph, names: GraphNames) -> list[ClauseGroup]:
    """A group of clauses for the graph's sizes, for each tensor and for each node, and the count of nodes."""
    states_alignment = graph.version_floor >= (1, 3)
    sizes, shapes = _dims_clauses(graph, names)
    groups = [
        ClauseGroup(sizes, "Delete a line to accept any size there. `ukd verify` then shows what else must hold."),
        *(ClauseGroup([*shapes[each.name], *_tensor_clauses(each, states_alignment)]) for each in names.operands),
        *(ClauseGroup([*_node_clauses(node, f"${id}")]) for node, id in zip(graph.nodes, names.nodes, strict=True)),
        ClauseGroup([f"$graph.node_count == {len(graph.nodes)}"]),
    ]
    return [group for group in groups if group.clauses]


def _dims_clauses(graph: Graph, names: GraphNames) -> tuple[list[Clause], dict[str, list[Clause]]]:
    """A clause for each size that stands alone, and by each tensor's name those that tie its dims to those sizes.

    The ties remain when an author frees a size, and go on declining graphs whose dims contradict each other.
    """
    references = {each.tensor.uid: each.reference for each in reversed(names.operands)}
    axes = [(each.tensor.uid, axis) for each in names.operands for axis in range(each.tensor.rank)]
    try:
        leaders = Axes(graph).leaders(axes)
    except GraphError:
        leaders = {axis: axis for axis in axes}
    followed = {leader for axis, leader in leaders.items() if leader != axis}
    sizes: list[Clause] = []
    shapes: dict[str, list[Clause]] = {}
    for tensor, name, reference in names.operands:
        tied = {}
        for axis, size in enumerate(tensor.dims):
            uid, leading = leader = leaders[tensor.uid, axis]
            if (references[uid], leading) != (reference, axis):
                tied[axis] = f"{references[uid]}.dims[{leading}]"
            elif size == 1 and leader not in followed:
                # It is broadcast or reduced, so no other size would mean the same.
                tied[axis] = "1"
            else:
                sizes.append(f"{reference}.dims[{axis}] == {size}")
        if len(tied) == tensor.rank:
            shapes[name] = [f"{reference}.dims == [{', '.join(tied.values())}]"]
        else:
            ties = (f"{reference}.dims[{axis}] == {size}" for axis, size in tied.items())
            shapes[name] = [f"{reference}.rank == {tensor.rank}", *ties]
    return sizes, shapes


def _tensor_clauses(operand: NamedTensor, states_alignment: bool) -> Iterator[Clause]:
    tensor, _, reference = operand
    yield f"{reference}.dtype == '{tensor.dtype}'"
    if is_number(tensor):
        return
    if tensor.virtual:
        yield f"{reference}.virtual"
        return
    if layout := _layout(tensor):
        yield f"has_layout({reference}, {layout})"
    else:
        yield f"{reference}.strides == {list(tensor.strides)}"
    if states_alignment:
        yield f"divisible({reference}.alignment, {tensor.alignment})"
    if tensor.ragged:
        yield f"{reference}.ragged"
        yield f"{reference}.ragged_offset_multiplier == {tensor.ragged_offset_multiplier}"


def _layout(tensor: Tensor) -> str | None:
    """What `has_layout` calls the layout of a dense tensor."""
    for alias, order in {"contiguous": tuple(range(tensor.rank)), **LAYOUTS}.items():
        if tensor.has_layout(order):
            return f"'{alias}'"
    order = tensor.stride_order
    # An order that has an alias in hipDNN's other convention would draw a warning.
    inverted = tuple(sorted(range(tensor.rank), key=order.__getitem__, reverse=True))
    return str(list(order)) if tensor.packed and inverted not in LAYOUTS.values() else None


def _node_clauses(node: Node, reference: str) -> Iterator[Clause]:
    yield f"{reference}.compute_data_type == '{node.compute_data_type}'"
    readable = [each for each in OPS[node.op].attributes.values() if each.kind != "other"]
    for attribute in sorted(readable, key=lambda each: node.attributes[each.name] is None):
        yield _attribute_clause(f"{reference}.{attribute.name}", attribute, node.attributes[attribute.name])


def _attribute_clause(reference: str, attribute: Attribute, value: Any) -> Clause:
    match value:
        case None:
            return f"not_present({reference})"
        case bool():
            return reference if value else f"not {reference}"
        case str() if _is_plain_text(value):
            return f"{reference} == '{value}'"
        case str():
            return {"==": [reference, f"${value}" if value.startswith(("$", "= ")) else value]}
        case tuple():
            return f"{reference} == {list(value)}"
        case float() if math.isnan(value):
            return f"{reference} != {reference}"
        case float() if math.isinf(value):
            return f"{reference} {'> ' if value > 0 else '< -'}{_LARGEST[attribute.kind]}"
        case float() if attribute.kind == "float32":
            shorter = (float(f"{value:.{digits}g}") for digits in range(1, 10))
            value = next(each for each in shorter if round_to_float32(each) == value)
    return f"{reference} == {value!r}"
