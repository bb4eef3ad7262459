"""What references can name, and resolving one to the expression that reads it."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, NoReturn

from umd.expr.tree import (
    ANY,
    ARRAY,
    BOOL,
    DEVICE_SLOT,
    FLOAT,
    GRAPH_SLOT,
    INT,
    NODE,
    SCALAR,
    STRING,
    SYMBOLS_SLOT,
    TENSOR,
    Expr,
    Type,
    constant,
    make,
    slot,
    type_name,
)
from umd.files.diagnostics import quoted, shortened
from umd.files.errors import did_you_mean
from umd.graph.model import MAX_RANK
from umd.graph.spec import Attribute

RESERVED = ("graph", "kernel", "device", "let", "_", "_i")

TENSOR_FIELDS = {
    **dict.fromkeys(("uid", "rank", "numel", "span", "element_bytes", "alignment"), INT),
    **dict.fromkeys(("dims", "strides", "stride_order"), ARRAY),
    **dict.fromkeys(("packed", "virtual", "is_runtime_pass_by_value", "ragged", "present"), BOOL),
    "dtype": STRING,
    "value_f32": FLOAT,
}
GRAPH_FIELDS = {
    "node_count": INT,
    "is_override_shape_enabled": BOOL,
    "flops": INT,
    "logical_bytes": INT,
    "arithmetic_intensity": FLOAT,
}
DEVICE_FIELDS = {
    "arch": STRING,
    **dict.fromkeys(("cu_count", "multi_processor_count", "warp_size", "lds_size", "total_global_mem"), INT),
    **dict.fromkeys(("memory_bus_width", "memory_clock_rate", "max_threads_per_block", "max_block_z"), INT),
    **dict.fromkeys(("max_grid_x", "max_grid_y", "max_grid_z", "max_grid_threads"), INT),
    "peak_memory_bandwidth": INT | FLOAT,
}
ATTRIBUTE_TYPES = {
    "bool": BOOL,
    "int": INT,
    "float32": FLOAT,
    "float64": FLOAT,
    "enum": STRING,
    "string": STRING,
    "ints": ARRAY,
}
_FLAVORS = {"dtype": "DataType", "value_f32": "float32", "stride_order": "stride_order"}
_REFERENCE = re.compile(r"\$[A-Za-z_]\w*(\.[A-Za-z_]\w*|\[-?[0-9]{1,9}\]){0,8}", re.ASCII)
_MOST_SUGGESTED = 200

Step = str | int


class Fault(Exception):
    """What is wrong with one value. Whoever catches it knows where the value stands."""


class Variable(NamedTuple):
    slot: int
    optional: bool = False


class NodeVariable(NamedTuple):
    """The attributes of a faulty node, whose op does not exist, are not checked."""

    slot: int
    attributes: Mapping[str, Attribute]
    is_faulty: bool = False

    @property
    def readable(self) -> list[str]:
        return [
            *(name for name, each in self.attributes.items() if each.kind in ATTRIBUTE_TYPES),
            "compute_data_type",
        ]


class Rank(NamedTuple):
    """What a `shape` asks of a tensor's rank."""

    axes: int
    is_minimum: bool

    def fits(self, rank: int) -> bool:
        return rank >= self.axes if self.is_minimum else rank == self.axes


class Axis(NamedTuple):
    """A name that `shape` gave to one axis of a tensor, or to all from that one on."""

    tensor: str
    position: int
    ranks: list[Rank]


@dataclass
class Scope:
    """`kernel` is None where no KMD gives the types. `symbols` are read by their whole name, as a table's columns are.

    An open scope takes any other reference on trust, as under a native graph match.
    """

    tensors: Mapping[str, Variable] = field(default_factory=dict)
    nodes: Mapping[str, NodeVariable] = field(default_factory=dict)
    kernel: Mapping[str, Type] | None = None
    symbols: Mapping[str, Type] = field(default_factory=dict)
    is_open: bool = False
    # By "tensor.name", or by the bare name of a capture.
    axes: dict[str, Axis] = field(default_factory=dict)
    ranks: dict[str, list[Rank]] = field(default_factory=dict)

    def name_axes(self, tensor: str, names: list[object]) -> Rank:
        if len(names) > MAX_RANK:
            raise Fault(f"a tensor has at most {MAX_RANK} axes, and there are {len(names)} names")
        texts = [name for name in names if isinstance(name, str) and re.fullmatch(r"\$?[A-Za-z_]\w*", name, re.ASCII)]
        if len(texts) != len(names):
            raise Fault(f"expected a list of names, found {quoted(names)}")
        captures = bool(texts) and texts[-1].startswith("$")
        rank = Rank(len(texts) - captures, captures)
        _add_once(self.ranks.setdefault(tensor, []), rank)
        causes = [self._name_axis(tensor, texts, position, rank) for position, name in enumerate(texts) if name != "_"]
        if any(causes):
            raise Fault("; ".join(filter(None, causes)))
        return rank

    def _name_axis(self, tensor: str, names: list[str], position: int, rank: Rank) -> str | None:
        name = names[position]
        if name.startswith("$") and name[1:] in (*RESERVED, tensor, *self.tensors, *self.nodes):
            return f'the capture "{name}" has a name that is taken'
        axis = Axis(tensor, position, [])
        axis = self.axes.setdefault(name[1:] if name.startswith("$") else f"{tensor}.{name}", axis)
        _add_once(axis.ranks, rank)
        if name in names[:position]:
            return f'the name "{name}" is repeated'
        if name in TENSOR_FIELDS:
            return f'"{name}" is already a field of every tensor'
        if name.startswith("$") and position != len(names) - 1:
            return f'the capture "{name}" must come last'
        if axis[:2] != (tensor, position):
            return f'"{name}" already names axis {axis.position} of ${axis.tensor}'
        return None

    def resolve(self, reference: str) -> Expr:
        if reference[1:] in self.symbols:
            return make("entry", self.symbols[reference[1:]], slot(SYMBOLS_SLOT), value=reference[1:])
        root, *steps = split_reference(reference)
        name = str(steps[0]) if steps else ""
        if root in ("graph", "device"):
            fields, index = (GRAPH_FIELDS, GRAPH_SLOT) if root == "graph" else (DEVICE_FIELDS, DEVICE_SLOT)
            require(name, fields, f"${root}", "field")
            return indexed(_field(slot(index), name, fields[name]), steps[1:])
        if root == "kernel":
            if self.kernel is not None or not name:
                require(name, self.kernel or (), "$kernel", "field")
            return indexed(make("kernel", self.kernel[name] if self.kernel else SCALAR, value=name), steps[1:])
        if root in self.nodes:
            return self._attribute(str(root), steps)
        if root in self.axes:
            return indexed(self._axis(self.axes[root], "tail", ARRAY), steps)
        if f"{root}.{name}" in self.axes:
            return indexed(self._axis(self.axes[f"{root}.{name}"], "at", INT), steps[1:])
        if root in self.tensors:
            return self._tensor_field(str(root), steps)
        if self.is_open:
            return _symbol(root, *steps)
        return self._refuse_root(reference, str(root))

    def _refuse_root(self, reference: str, root: str) -> NoReturn:
        if self.symbols:
            raise Fault(f"{reference} is not known{_suggest(reference, [f'${name}' for name in self.symbols])}")
        roots = [f"${name}" for name in (*self.tensors, *self.nodes, *self.axes, *RESERVED[:4]) if "." not in name]
        tensors = shortened(", ".join(f"${name}" for name in self.tensors), 400)
        hint = _suggest(f"${root}", roots) or (f"; its tensors are {tensors}" if tensors else "")
        raise Fault(f"${root} is not bound by the pattern{hint}")

    def _axis(self, axis: Axis, op: str, type: Type) -> Expr:
        variable = self.tensors.get(axis.tensor)
        tensor = slot(variable.slot, TENSOR) if variable else narrowed(_symbol(axis.tensor), TENSOR)
        tensor.label = f"${axis.tensor}"
        value = make(op, type, make("field", ARRAY, tensor, value="dims"), constant(axis.position))
        return make("if", type, rank_test(tensor, axis.ranks), value, constant(None))

    def _tensor_field(self, root: str, steps: list[Step]) -> Expr:
        variable = self.tensors[root]
        tensor = slot(variable.slot, TENSOR)
        if not steps:
            return tensor
        name = str(steps[0])
        if name not in TENSOR_FIELDS:
            axes = [key.partition(".")[2] for key in self.axes if key.startswith(f"{root}.")]
            require(name, [*axes, *TENSOR_FIELDS], f"${root}", "field")
        if name == "present":
            if not variable.optional:
                raise Fault(f"${root} is always bound; `present` is a field of an optional binding only")
            return indexed(make("present", BOOL, tensor), steps[1:])
        if name == "rank":
            return indexed(make("rank", INT, tensor), steps[1:])
        return indexed(_field(tensor, name, TENSOR_FIELDS[name]), steps[1:])

    def _attribute(self, root: str, steps: list[Step]) -> Expr:
        variable = self.nodes[root]
        node = slot(variable.slot, NODE)
        if not steps:
            return node
        name = str(steps[0])
        if name == "compute_data_type":
            return indexed(make("field", STRING, node, value=name, flavor="DataType"), steps[1:])
        if variable.is_faulty:
            return constant(None)
        if name == "present":
            raise Fault(f'a node has no `present` field; write {{"present": "${root}"}}')
        require(name, variable.readable, f"${root}", "attribute")
        attribute = variable.attributes[name]
        flavor = "float32" if attribute.kind == "float32" else attribute.enum
        attributes = make("field", ANY, node, value="attributes")
        value = make("entry", ATTRIBUTE_TYPES[attribute.kind], attributes, value=name, flavor=flavor)
        if steps[1:] != ["present"]:
            return indexed(value, steps[1:])
        if not attribute.optional:
            raise Fault(f"${root}.{name} is always set; `present` is a field of an optional attribute only")
        return make("present", BOOL, value)


def rank_test(tensor: Expr, ranks: list[Rank]) -> Expr:
    """Whether the tensor's rank fits any of them."""
    rank = make("rank", INT, tensor)
    rank.label = f"{tensor.label}.rank"
    if len(ranks) == 1:
        return make(">=" if ranks[0].is_minimum else "==", BOOL, rank, constant(ranks[0].axes))
    fitting = tuple(axes for axes in range(MAX_RANK + 1) if any(each.fits(axes) for each in ranks))
    return make("in", BOOL, rank, constant(fitting))


def split_reference(reference: str) -> list[Step]:
    if not _REFERENCE.fullmatch(reference):
        raise Fault(f'{quoted(reference)} is not a reference such as "$x.dims[0]"; write "$$" for a literal dollar')
    return [name or int(index) for name, index in re.findall(r"([A-Za-z_]\w*)|\[(-?\d+)", reference)]


def indexed(expr: Expr, steps: list[Step]) -> Expr:
    for step in steps:
        if isinstance(step, str):
            raise Fault(f'{type_name(expr.type)} has no field "{step}"')
        if not expr.type & ARRAY:
            raise Fault(f"only an IntArray can be indexed, and this is {type_name(expr.type)}")
        expr = make("at", INT, expr if expr.type == ARRAY else narrowed(expr, ARRAY), constant(step))
    return expr


def narrowed(expr: Expr, type: Type) -> Expr:
    """Where a value's type is not known until it is read, one of another type is unknown."""
    classes = tuple(sorted(type, key=lambda each: (each is not int, each.__name__)))
    return make("narrowed", type, expr, constant(classes), flavor=expr.flavor)


def require(name: str, choices: Collection[str], owner: str, noun: str) -> None:
    if name not in choices:
        listed = ", ".join(islice(choices, _MOST_SUGGESTED))
        hint = _suggest(name, choices) or (f"; it has {shortened(listed, 400)}" if choices else "")
        raise Fault(f'{owner} has no {noun} "{name}"{hint}' if name else f"{owner} is not a value by itself{hint}")


def _suggest(word: str, choices: Collection[str]) -> str:
    return did_you_mean(word, islice(choices, _MOST_SUGGESTED))


def _symbol(*steps: Step) -> Expr:
    flavor = _FLAVORS[str(steps[1])] if steps[1:] in (("stride_order",), ("value_f32",)) else None
    return make("symbol", ANY, slot(SYMBOLS_SLOT), *map(constant, steps), flavor=flavor)


def _field(owner: Expr, name: str, type: Type) -> Expr:
    value = make("field", type, owner, value=name, flavor=_FLAVORS.get(name))
    if name == "arch":  # "gfx942:sramecc+:xnack-" would equal nothing that an author writes
        return make("arch_name", STRING, value)
    return make("in_64_bits", INT, value) if name in ("numel", "span", "flops", "logical_bytes") else value


def _add_once(ranks: list[Rank], rank: Rank) -> None:
    if rank not in ranks:
        ranks.append(rank)
