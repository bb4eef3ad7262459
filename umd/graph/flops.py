"""A node's floating-point operations, from the formula that its op's schema carries."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from umd.expr import NUMBER, TENSOR, Expr, compile_expression
from umd.expr.lowering import Values, lower_values
from umd.expr.resolver import Resolver, indexed, split_reference
from umd.expr.tree import slot
from umd.graph.fields import read_attribute, read_tensor_field
from umd.graph.registry import OPS
from umd.graph.spec import Op
from umd.graph.structure import Node
from umd.graph.tensor import Tensor


@dataclass
class OpScope(Resolver):
    """The names in an op's formula: `$node`, which is in slot 0, and then the op's edges."""

    op: Op

    def resolve(self, reference: str) -> Expr:
        root, *steps = split_reference(reference)
        if root == "node":
            return indexed(read_attribute(slot(0), self.op.attributes[str(steps[0])]), steps[1:])
        tensor = slot(1 + [*self.op.inputs, *self.op.outputs].index(str(root)), TENSOR)
        return indexed(read_tensor_field(tensor, str(steps[0])), steps[1:]) if steps else tensor


def node_flops(node: Node, tensors: Mapping[int, Tensor]) -> int | None:
    """The count for a node, or None if its op has no formula."""
    op = OPS.get(node.op)
    if op is None or op.flops is None:
        return None
    uids = node.inputs | node.outputs
    bound = [tensors[uids[edge]] if edge in uids else None for edge in (*op.inputs, *op.outputs)]
    (flops,) = _formula(node.op)([node, *bound], {})
    return None if flops is None else int(flops)


@cache
def _formula(opcode: str) -> Values:
    op = OPS[opcode]
    return lower_values([compile_expression(op.flops, OpScope(op), NUMBER, op.flops_let)])
