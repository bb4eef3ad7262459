"""References into a graph: what they can name, and the core expression that reads each one."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from umd.expr.errors import Fault, suggest
from umd.expr.operators import call
from umd.expr.resolver import Resolver, Steps, indexed, require, split_reference
from umd.expr.tree import DEVICE_SLOT, GRAPH_SLOT, SYMBOLS_SLOT, Expr, constant, make, narrowed, slot
from umd.expr.types import ANY, ARRAY, BOOL, FLOAT, INT, NODE, NUMBER, SCALAR, STRING, TENSOR, Type
from umd.files.diagnostics import Diagnostic, quoted, shortened
from umd.graph import ENUMS
from umd.graph.fields import ATTRIBUTE_TYPES, FLAVORS, TENSOR_FIELDS, read_attribute, read_field
from umd.graph.spec import Attribute
from umd.graph.structure import MAX_RANK
from umd.matching.device import DeviceFacts
from umd.matching.literals import Rank, check_enum_value, expand_alias, read_order
from umd.matching.positional import POSITIONAL_FIELDS, RAGGED_FIELDS, read_positional, read_tensor
from umd.matching.tails import TAIL_FIELDS

RESERVED = ("graph", "kernel", "device", "let", "_", "_i")

GRAPH_FIELDS = {
    **dict.fromkeys(("node_count", "flops", "logical_bytes"), INT),
    "is_override_shape_enabled": BOOL,
    "arithmetic_intensity": FLOAT,
}
_FACT_TYPES = {str | None: STRING, int | None: INT, float | None: NUMBER}
# A timing table has its columns in this order, with the alias beside its fact.
DEVICE_FIELDS = {"arch": STRING, "cu_count": INT, "multi_processor_count": INT}
DEVICE_FIELDS |= {name: _FACT_TYPES[hint] for name, hint in DeviceFacts.__annotations__.items()}


class Variable(NamedTuple):
    """A tensor that a pattern binds."""

    slot: int
    optional: bool = False


class NodeVariable(NamedTuple):
    """A node that a pattern binds. The attributes of a faulty one, whose op does not exist, are not checked."""

    slot: int
    attributes: Mapping[str, Attribute]
    is_faulty: bool = False
    is_tail: bool = False

    @property
    def readable(self) -> list[str]:
        """What describes it to a person or a model. A tail's `code` is for kernels alone."""
        if self.is_tail:
            return [name for name in TAIL_FIELDS if name != "code"]
        names = [name for name, each in self.attributes.items() if each.kind in ATTRIBUTE_TYPES]
        return [*names, "compute_data_type"]


class Axis(NamedTuple):
    """A name that `shape` gave to one axis of a tensor, or to all from that one on."""

    tensor: str
    position: int
    ranks: set[Rank]


@dataclass
class Scope(Resolver):
    """The names that a pattern binds and that `shape` adds, with `$graph`, `$device` and `$kernel`."""

    tensors: Mapping[str, Variable] = field(default_factory=dict)
    nodes: Mapping[str, NodeVariable] = field(default_factory=dict)
    # By "tensor.name", or by the bare name of a capture.
    axes: dict[str, Axis] = field(default_factory=dict)
    # What each tensor's `shape` tests ask of its rank, without repeats and in the order written.
    ranks: dict[str, dict[Rank, None]] = field(default_factory=dict)

    def name_axes(self, tensor: str, names: list[object]) -> Expr:
        if len(names) > MAX_RANK:
            raise Fault(f"a tensor has at most {MAX_RANK} axes, and there are {len(names)} names")
        texts = [name for name in names if isinstance(name, str) and re.fullmatch(r"\$?[A-Za-z_]\w*", name, re.ASCII)]
        if len(texts) != len(names):
            raise Fault(f"expected a list of names, found {quoted(names)}")
        captures = bool(texts) and texts[-1].startswith("$")
        rank = Rank(len(texts) - captures, captures)
        self.ranks.setdefault(tensor, {})[rank] = None
        causes = [self._name_axis(tensor, texts, position, rank) for position, name in enumerate(texts) if name != "_"]
        if any(causes):
            raise Fault("; ".join(filter(None, causes)))
        return _rank_test(self._tensor(tensor), [rank])

    def _name_axis(self, tensor: str, names: list[str], position: int, rank: Rank) -> str | None:
        name = names[position]
        if name.startswith("$") and name[1:] in (*RESERVED, tensor, *self.tensors, *self.nodes):
            return f'the capture "{name}" has a name that is taken'
        key = name[1:] if name.startswith("$") else f"{tensor}.{name}"
        axis = self.axes.setdefault(key, Axis(tensor, position, set()))
        axis.ranks.add(rank)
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
        if root == "graph" and name not in GRAPH_FIELDS:
            require(name, [*GRAPH_FIELDS, *POSITIONAL_FIELDS], "$graph", "field")
            return read_positional(name, steps[1:])
        if root in ("graph", "device"):
            fields, index = (GRAPH_FIELDS, GRAPH_SLOT) if root == "graph" else (DEVICE_FIELDS, DEVICE_SLOT)
            require(name, fields, f"${root}", "field")
            return indexed(read_field(slot(index), name, fields[name]), steps[1:])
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
        raise Fault(self._unbound(reference, str(root)))

    def follow(self, value: Expr, name: str, steps: Steps) -> Expr:
        if steps and str(steps[0]).isidentifier() and value.type & TENSOR:
            return read_tensor(value if value.type == TENSOR else narrowed(value, TENSOR), name, steps)
        return indexed(value, steps)

    def read_literal(self, literal: Expr, beside: Expr, faults: list[Diagnostic]) -> Any:
        match beside.flavor, literal.value:
            case "stride_order", str(alias):
                while beside.op in ("let", "narrowed"):
                    beside = beside.args[0]
                tensor = (beside.label or "$").partition(".")[0][1:]
                return expand_alias(alias, list(self.ranks.get(tensor, ())))
            case "stride_order", tuple(written) if literal.place:
                return read_order(written, literal.place, faults)
            case str(enum), str(name) if enum in ENUMS:
                check_enum_value(name, enum)
        return literal.value

    def _unbound(self, reference: str, root: str) -> str:
        if self.symbols:
            return f"{reference} is not known{suggest(reference, [f'${name}' for name in self.symbols])}"
        roots = [f"${name}" for name in (*self.tensors, *self.nodes, *self.axes, *RESERVED[:4]) if "." not in name]
        tensors = shortened(", ".join(f"${name}" for name in self.tensors), 400)
        hint = suggest(f"${root}", roots) or (f"; its tensors are {tensors}" if tensors else "")
        return f"${root} is not bound by the pattern{hint}"

    def _tensor(self, name: str) -> Expr:
        tensor = slot(self.tensors[name].slot, TENSOR) if name in self.tensors else narrowed(_symbol(name), TENSOR)
        tensor.label = f"${name}"
        return tensor

    def _axis(self, axis: Axis, op: str, type: Type) -> Expr:
        tensor = self._tensor(axis.tensor)
        value = make(op, type, make("field", ARRAY, tensor, value="dims"), constant(axis.position))
        return make("if", type, _rank_test(tensor, list(axis.ranks)), value, constant(None))

    def _tensor_field(self, root: str, steps: Steps) -> Expr:
        tensor = slot(self.tensors[root].slot, TENSOR)
        if not steps:
            return tensor
        name = str(steps[0])
        if name not in TENSOR_FIELDS:
            axes = [key.partition(".")[2] for key in self.axes if key.startswith(f"{root}.")]
            require(name, [*axes, *TENSOR_FIELDS, *RAGGED_FIELDS], f"${root}", "field")
        if name == "present" and not self.tensors[root].optional:
            raise Fault(f"${root} is always bound; `present` is a field of an optional binding only")
        return read_tensor(tensor, f"${root}", steps)

    def _attribute(self, root: str, steps: Steps) -> Expr:
        variable = self.nodes[root]
        node = slot(variable.slot, NODE)
        if not steps:
            return node
        name = str(steps[0])
        if variable.is_tail:
            require(name, TAIL_FIELDS, f"${root}", "field")
            return indexed(read_field(node, name, TAIL_FIELDS[name]), steps[1:])
        if name == "compute_data_type":
            return indexed(read_field(node, name, STRING), steps[1:])
        if variable.is_faulty:
            return constant(None)
        if name == "present":
            raise Fault(f'a node has no `present` field; write {{"present": "${root}"}}')
        require(name, variable.readable, f"${root}", "attribute")
        value = read_attribute(node, variable.attributes[name])
        if steps[1:] != ["present"]:
            return indexed(value, steps[1:])
        if not variable.attributes[name].optional:
            raise Fault(f"${root}.{name} is always set; `present` is a field of an optional attribute only")
        return make("present", BOOL, value)


def _rank_test(tensor: Expr, ranks: list[Rank]) -> Expr:
    """The test that the tensor's rank fits any of these."""
    rank = call("rank", INT, tensor)
    rank.label = f"{tensor.label}.rank"
    if len(ranks) == 1:
        return call(">=" if ranks[0].is_minimum else "==", BOOL, rank, constant(ranks[0].axes))
    fitting = tuple(axes for axes in range(MAX_RANK + 1) if any(each.fits(axes) for each in ranks))
    return make("in", BOOL, rank, constant(fitting))


def _symbol(*steps: str | int) -> Expr:
    flavor = FLAVORS[str(steps[1])] if steps[1:] in (("stride_order",), ("value_f32",)) else None
    return make("symbol", ANY, slot(SYMBOLS_SLOT), *map(constant, steps), flavor=flavor)
