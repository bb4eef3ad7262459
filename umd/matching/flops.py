"""A node's floating-point operations, from the formula that its op's schema carries."""

from functools import cache

from umd.expr import NUMBER, NodeVariable, Scope, Variable, compile_expression, lower_values
from umd.expr.lowering import Values
from umd.expr.tree import FIRST_PATTERN_SLOT
from umd.graph import OPS, Graph, Node


def node_flops(graph: Graph, node: Node) -> int | None:
    if node.op not in OPS or OPS[node.op].flops is None:
        return None
    edges, formula = _lowered(node.op)
    uids = node.inputs | node.outputs
    tensors = [graph.tensors[uids[edge]] if edge in uids else None for edge in edges]
    (flops,) = formula([graph, None, None, node, *tensors], {})
    return None if flops is None else int(flops)


@cache
def _lowered(opcode: str) -> tuple[list[str], Values]:
    op = OPS[opcode]
    edges = [*op.inputs, *op.outputs]
    tensors = {edge: Variable(slot, optional=True) for slot, edge in enumerate(edges, FIRST_PATTERN_SLOT + 1)}
    scope = Scope(tensors, {"node": NodeVariable(FIRST_PATTERN_SLOT, op.attributes)})
    return edges, lower_values([compile_expression(op.flops, scope, NUMBER, op.flops_let)])
