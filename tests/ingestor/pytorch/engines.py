"""Engines for any pattern, and the NumPy reference as a stand-in for their kernels."""

import torch

from ingestor.reference import expected
from tests.ingestor.authoring import Authored, pointer
from umd.graph import OPS


def node(op, results, operation=None, **operands):
    """A pattern's node. `results` maps edges to variables, as the operands do."""
    return op, operands, results, operation


def pointwise(operation, result, *operands):
    return node("pointwise", {"out_0": result}, operation, **{f"in_{i}": each for i, each in enumerate(operands)})


CONV = node("convolution_fwd", {"y": "sum"}, x="x", w="w")
CONV_BIAS_RELU = [CONV, pointwise("ADD", "biased", "sum", "bias"), pointwise("RELU_FWD", "y", "biased")]
MATMUL = node("matmul", {"c": "product"}, a="a", b="b")


def _edges(known, variables):
    return {edge: f"${variable}" + "?" * known[edge].optional for edge, variable in variables.items()}


def write_engine(folder, name, *nodes, criteria=(), **pack):
    """An engine for exactly these nodes. Its kernel does nothing, so it is for tests that run the reference instead."""
    engine = Authored(folder / name, f"test:{name}")
    engine.umd["nodes"] = [
        {
            "kind": "op",
            "id": f"n{number}",
            "op": op,
            "operands": _edges(OPS[op].inputs, operands),
            "results": _edges(OPS[op].outputs, results),
        }
        for number, (op, operands, results, _) in enumerate(nodes)
    ]
    modes = [f"= $n{number}.operation == '{each[3]}'" for number, each in enumerate(nodes) if each[3]]
    engine.clauses[:] = [f"= $graph.node_count == {len(nodes)}", "= $kernel.block > 0", *modes, *criteria]
    read = {variable for _, operands, _, _ in nodes for variable in operands.values()}
    outputs = [variable for _, _, results, _ in nodes for variable in results.values() if variable not in read]
    engine.udd |= {"grid": {"x": 1}, "args_signature": [*map(pointer, outputs)]}
    engine.kdp |= pack
    assert not engine.errors()


def write_training_engines(folder):
    """Engines for attention in both passes, and for the gradients of RMS norm."""
    edges = {
        "sdpa_fwd": ("o stats", "q k v"),
        "sdpa_bwd": ("dq dk dv", "q k v o do stats"),
        "rms_norm_bwd": ("dx dscale", "dy x scale inv_rms"),
    }
    for op, names in edges.items():
        results, operands = ({edge: edge for edge in each.split()} for each in names)
        write_engine(folder, op, node(op, results, **operands))


def run_reference(graph, places, tensors):
    """Reads and writes the tensors where the graph's own dims and strides say that their elements lie."""
    views = {
        uid: tensors[place].detach().as_strided(graph.tensors[uid].dims, graph.tensors[uid].strides)
        for uid, place in places.items()
    }
    inputs = {each.uid: views[each.uid].double().cpu().numpy() for each in graph.inputs}
    for uid, estimate in expected(graph, inputs).items():
        views[uid].copy_(torch.tensor(estimate.values))
