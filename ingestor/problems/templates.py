"""A template graph, and the graphs that differ from it in some dims, strides, types and attributes."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace

from ingestor.problems.axes import Axes, Axis
from umd.files.diagnostics import quoted
from umd.files.errors import GraphError, did_you_mean
from umd.graph import Graph, GraphBuilder, Tensor
from umd.graph.layout import Ints, may_overlap_itself
from umd.graph.registry import TABLES, VALUE_ARMS
from umd.graph.spec import Attribute

_TENSOR = TABLES["TensorAttributes"]
TENSOR_FIELDS = {
    **{name: _TENSOR[name] for name in ("dims", "strides", "alignment")},
    "dtype": _TENSOR["data_type"],
    "layout": replace(_TENSOR["name"], name="layout"),
}
_COLUMN = re.compile(r"\$?(?:(.+)\.)?([^.]+?)\s*(?:\[\s*(-?[0-9]{1,4})\s*\])?", re.DOTALL)


class SweptField(NamedTuple):
    """What a column sets: a field of some tensors, by uid, or of a node, by index. `axis` picks one element."""

    name: str
    field: Attribute
    uids: Ints = ()
    node: int = 0
    axis: int | None = None
    # How many elements the field has, if it is a list.
    length: int = 0


class Template:
    """A graph to vary, with the names by which columns reach its tensors and nodes."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self._axes = graph, Axes(graph)
        positions = {id(node): index for index, node in enumerate(graph.nodes)}
        self._order = [positions[id(node)] for node in graph.ordered_nodes]
        # A tensor goes by its name, or else by an edge that it is on. A node goes by its name, or else by its op.
        self._tensors: dict[str, set[int]] = defaultdict(set)
        self._nodes: dict[str, set[int]] = defaultdict(set)
        for index, node in enumerate(graph.nodes):
            for name in (node.name, node.op, f"nodes[{index}]"):
                self._nodes[name].add(index)
            for edge, uid in (node.inputs | node.outputs).items():
                for prefix in ("", f"{node.name}.", f"{node.op}.", f"nodes[{index}]."):
                    self._tensors[prefix + edge].add(uid)
        named = defaultdict(set)
        for uid, tensor in graph.tensors.items():
            named[tensor.name].add(uid)
        self._tensors |= named

    def setting(self, column: str) -> SweptField | None:
        """What a column sets, or None for a plain name that the graph has no use for."""
        found = _COLUMN.fullmatch(column)
        if not found:
            return None
        owner, name, index = found[1], found[2].lower(), found[3]
        if name == "data_type":
            name = "dtype"
        if owner is None and name in ("dtype", "layout"):
            setting = SweptField(name, TENSOR_FIELDS[name], self._main_tensors(name))
        elif owner is None:
            having = {index for index, node in enumerate(self.graph.nodes) if name in node.attributes}
            if not having and name != "compute_data_type":
                return None
            setting = self._of_node(_only(having or set(self._order), f"a node with {name}"), name)
        elif name in TENSOR_FIELDS or name == "value":
            setting = self._of_tensor(self.graph.tensors[_named(self._tensors, owner, "tensor")], name)
        elif _spelt(self._tensors, owner) and not _spelt(self._nodes, owner):
            raise GraphError(f"a tensor has {', '.join(TENSOR_FIELDS)} and value, but no {quoted(name)}")
        elif _spelt(self._nodes, owner) or index is not None:
            setting = self._of_node(_named(self._nodes, owner, "node"), name)
        else:
            return None
        if index is None:
            return setting
        if not -setting.length <= int(index) < setting.length:
            raise GraphError(f"the template's {name} has {setting.length or 'no'} elements, so none is at {index}")
        return setting._replace(axis=int(index) % setting.length)

    def varied(self, values: Iterable[tuple[SweptField, Any]]) -> Graph:
        """The graph with these values, of which that for one tensor or element overrides a wider one.

        Raises a `GraphError` if it would be malformed.
        """
        graph, nodes = self.graph, list(self.graph.nodes)
        elements: dict[str, dict[Axis, int]] = {"dims": {}, "strides": {}}
        fields: dict[int, dict[str, Any]] = defaultdict(dict)
        io_type = graph.io_data_type
        for setting, value in sorted(values, key=lambda pair: (pair[0].axis is not None, len(pair[0].uids) <= 1)):
            name, axis, node = setting.name, setting.axis, nodes[setting.node] if nodes else None
            if setting.uids and name in elements:
                pairs = enumerate(value) if axis is None else [(axis, value)]
                elements[name] |= {(setting.uids[0], axis): each for axis, each in pairs}
            elif setting.uids:
                for uid in setting.uids:
                    fields[uid][name] = value
                if name == "dtype" and len(setting.uids) > 1 and graph.tensors[setting.uids[0]].dtype == io_type:
                    io_type = value
            elif node and name == "compute_data_type":
                nodes[setting.node] = replace(node, compute_data_type=value)
            elif node:
                old = node.attributes[name]
                new = value if axis is None else (*old[:axis], value, *old[axis + 1 :])
                nodes[setting.node] = replace(node, attributes=node.attributes | {name: new})
        dims = self._axes.resized(elements["dims"], tuple(nodes[index] for index in self._order))
        tensors = {}
        for uid, tensor in graph.tensors.items():
            if 0 in dims[uid] and 0 not in tensor.dims:
                raise GraphError(f"{tensor.label} would be empty, with dims {list(dims[uid])}")
            given = {axis: stride for (owner, axis), stride in elements["strides"].items() if owner == uid}
            strides = _strides(tensor, dims[uid], fields[uid].pop("layout", None), given)
            if uid in graph.producers and may_overlap_itself(dims[uid], strides) and not tensor.may_overlap_itself:
                raise GraphError(f"{tensor.label} is written, and would overlap itself with strides {list(strides)}")
            tensors[uid] = replace(tensor, dims=dims[uid], strides=strides, **fields[uid])
        return replace(graph, tensors=tensors, nodes=tuple(nodes), io_data_type=io_type, id=None)

    def _main_tensors(self, field: str) -> Ints:
        """The tensors that share the type, or the rank, of the graph's first input. Scalars keep theirs."""
        tensors = self.graph.tensors
        first = next((tensors[uid] for node in self.graph.ordered_nodes for uid in node.inputs.values()), None)
        if first is None:
            raise GraphError("the template has no input")
        arrays = [each for each in tensors.values() if each.numel > 1 or each.uid in self.graph.producers]
        if field == "layout":
            return (first.uid, *(each.uid for each in arrays if each.rank == first.rank))
        alike = (each for each in arrays if each.dtype == first.dtype and not each.virtual)
        return (first.uid, *(each.uid for each in alike))

    def _of_tensor(self, tensor: Tensor, name: str) -> SweptField:
        if name == "value" and not tensor.value_type:
            raise GraphError(f"{tensor.label} is not a constant")
        if name == "dtype" and tensor.value_type:
            raise GraphError(f"{tensor.label} is a constant, whose type cannot change")
        field = VALUE_ARMS[str(tensor.value_type)] if name == "value" else TENSOR_FIELDS[name]
        return SweptField(name, field, (tensor.uid,), length=tensor.rank if field.kind == "ints" else 0)

    def _of_node(self, index: int, name: str) -> SweptField:
        node = self.graph.nodes[index]
        fields = self.graph.op_of(index).attributes | {"compute_data_type": TABLES["Node"]["compute_data_type"]}
        if name not in fields:
            raise GraphError(f"{node.op} has no attribute {quoted(name)}{did_you_mean(name, fields)}")
        length = len(node.attributes[name] or ()) if fields[name].kind == "ints" else 0
        return SweptField(name, fields[name], node=index, length=length)


def _spelt(known: dict[str, set[int]], name: str) -> set[int]:
    """What has this name, or failing that has it in another case."""
    return known.get(name) or {each for key in known if key.casefold() == name.casefold() for each in known[key]}


def _named(known: dict[str, set[int]], name: str, noun: str) -> int:
    if not (found := _spelt(known, name)):
        hint = (
            did_you_mean(name, known)
            or f"; it has {', '.join(sorted(key for key in known if key.isidentifier())[:20])}"
        )
        raise GraphError(f"the template has no {noun} {quoted(name)}{hint}")
    return _only(found, f"the {noun} {quoted(name)}")


def _only(found: set[int], what: str) -> int:
    if len(found) != 1:
        raise GraphError(f"{what} may be any of {len(found)}; put a node's name first, or nodes[0] and so on")
    return min(found)


def _strides(old: Tensor, dims: Ints, layout: str | None, given: dict[int, int]) -> Ints:
    """Strides that nest the axes as the layout does, or as the template's do. An axis steps past those inside it."""
    if dims == old.dims and not (layout or given):
        return old.strides
    if layout:
        old = GraphBuilder().tensor(old.name, [2] * old.rank, layout=layout)
    strides, step, old_step = [0] * old.rank, 1, 1
    # Of two axes with one stride, that of size 1 is the inner one.
    order = sorted(old.stride_order, key=lambda axis: (-old.strides[axis], old.dims[axis] == 1))
    for axis in reversed(order):
        stride, is_single = old.strides[axis], old.dims[axis] <= 1
        if axis in given:
            strides[axis] = given[axis]
        elif stride == old_step or is_single:
            strides[axis] = step
        elif stride == 0 or step == old_step:
            strides[axis] = stride
        else:
            raise GraphError(f"{old.label} is not packed in the template, so it needs a column for strides[{axis}]")
        step = strides[axis] * max(dims[axis], 1) or step
        old_step = old_step if is_single else stride * old.dims[axis] or old_step
    if step >= 2**63:
        raise GraphError(f"{old.label} has more elements than 64 bits can count")
    return tuple(strides)
