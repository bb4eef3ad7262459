"""How rendered expressions read graphs, devices and kernels: the C++ side is `select/graph.h`."""

import re
from collections.abc import Mapping, Sequence

from umd.expr import TENSOR, Expr
from umd.expr.cpp import Renderer, cpp_type
from umd.expr.cpp_text import Code, Group, call
from umd.expr.tree import DEVICE_SLOT, GRAPH_SLOT
from umd.expr.types import NODE
from umd.files.errors import UkdError
from umd.graph import OPS
from umd.graph.registry import MAX_VECTOR
from umd.matching.tails import TAIL_FIELDS

# Every other field is a member of the same name.
_COMPUTED = {"flops", "logical_bytes", "arithmetic_intensity", "may_overlap_itself", "tensors", "code"}
_TAGS = {op.table: op.tag for op in OPS.values()}


def member(field: str) -> str:
    return "is_virtual" if field == "virtual" else field


def edge_key(edge: str) -> str:
    """The key of an edge such as "x" or "inputs[2]". No vector reaches the index at which it is capped."""
    name, _, index = edge.rstrip("]").partition("[")
    return f"Edge::keyOf(e_{name}, {min(int(index[:9]), MAX_VECTOR)})" if index else f"Edge::keyOf(e_{name})"


class ReadRenderer(Renderer):
    """`fields` are those of the kernels' metadata, and `slots` has the name and the type of each slot that is bound."""

    def __init__(self) -> None:
        super().__init__()
        self.fields: Sequence[str] = ()
        self.slots: Mapping[int, tuple[str, bool]] = {}

    def read(self, expr: Expr) -> Code:
        type = cpp_type(expr.type)
        match expr.op, expr.value, expr.args:
            case "kernel", name, _:
                field = self.fields.index(name)
                return self.local(expr.type, _variable("k", name, field), f"s.kernel<{type}>({field})")
            case "slot", index, _ if index in self.slots:
                name, is_tensor = self.slots[index]
                value = f"s.{'tensor' if is_tensor else 'node'}({index})"
                return self.local(TENSOR if is_tensor else NODE, _variable("tn"[not is_tensor], name, index), value)
            case "slot", index, _ if index in (GRAPH_SLOT, DEVICE_SLOT):
                return "s.graph" if index == GRAPH_SLOT else "s.device"
            case "field", name, (owner,) if name in _COMPUTED:
                return call(name, "s", self.value(owner))
            case "field", name, (owner,) if name in TAIL_FIELDS:
                return Group("tailOf(", [self.value(owner)], f")->{name}")
            case "field", name, (owner,):
                return self._member(owner, member(name))
            case "entry", name, (owner,) if owner.value == "attributes":
                return self._member(owner.args[0], f"attribute<{type}>(a_{name})")
            case "entry", name, (owner,) if owner.value == "by_position":
                return _by_position(name)
        raise UkdError(
            f"{expr.place or 'an expression'}: only native code binds {expr.label}, so it cannot be exported"
        )

    def _member(self, owner: Expr, name: str) -> Code:
        code = self.value(owner)
        return f"{code}->{name}" if isinstance(code, str) else Group("(", [code], f")->{name}")


def _variable(prefix: str, name: str, index: int) -> str:
    return f"{prefix}_{name}" if re.fullmatch(r"[A-Za-z0-9]+(_[A-Za-z0-9]+)*", name) else f"{prefix}{index}"


def _by_position(name: str) -> str:
    """An entry of `Graph.by_position`."""
    if name == "tensor_count":
        return "tensorCount(s)"
    start, _, rest = name.partition(".")
    if start == "flops_by_type":
        return f"flopsOfOp(s, {_TAGS[rest]})"
    kind, _, digits = start.rstrip("]").partition("[")
    part = f"{'nodeAt' if kind == 'nodes' else 'tensorAt'}(s, {int(digits[:9])})"
    derived = {"": part, "flops": f"countedFlops(s, {part})", "data_dependent": f"isDataDependent({part})"}
    return derived.get(rest) or f"{part}->on({edge_key(rest)})"
