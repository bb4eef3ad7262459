"""Graphs of one node, and a judge of their results."""

import numpy as np

from ingestor.reference.inputs import hard_data_for
from ingestor.reference.number_types import VALUE_TYPES
from ingestor.trial import TrialProblem
from ingestor.trial.problem import logical
from umd import GraphBuilder
from umd.graph import OPS

INDICES = ("seq_len", "cu_seq", "page_table", "first_token", "token_index", "token_ks", "state_indices")


def one_node(op, dims, dtype="FLOAT", ragged=(), **attributes):
    """The tensors are named for their edges. A ragged one is packed by tokens, and has offsets of its own.

    A key of `dims` may name several edges. Its value may start with a type, or be the value of a constant.
    """
    dims = {edge: each for edges, each in dims.items() for edge in edges.split()}
    builder, tensors = GraphBuilder(dtype=dtype), {}
    for edge, each in dims.items():
        if isinstance(each, float):
            tensors[edge] = builder.constant(edge, each)
            continue
        own = "INT32" if edge.startswith(INDICES) else "FLOAT" if edge in ("stats", "max", "sum_exp") else None
        if each and isinstance(each[0], str):
            own, *each = each
        options = {}
        if edge in ragged:
            offsets = builder.tensor(f"{edge}.offsets", (each[0] + 1, 1, 1, 1), "INT32")
            options = {"layout": "bshd", "ragged_offset_tensor_uid": offsets.uid}
        tensors[edge] = builder.tensor(edge, each, "UINT8" if edge == "block_mask" else own, **options)
    sides = ({edge: tensors[edge] for edge in side if edge in dims} for side in (OPS[op].inputs, OPS[op].outputs))
    builder.node(op, *sides, **attributes)
    return builder.build()


class Checked:
    """A problem's inputs in float64, and its expected values and bounds, by name and in logical shape."""

    def __init__(self, graph, data="ordinary", relaxations=(), **options):
        problem, self.tensors = TrialProblem.prepare(graph, data=data, **options).relaxed(relaxations), graph.tensors
        assert not problem.uncovered
        self.inputs = self._named(problem.inputs)
        self.values, self.bounds = (self._named({uid: e[i] for uid, e in problem.expected.items()}) for i in (0, 1))

    def _named(self, arrays):
        return {self.tensors[uid].name: logical(self.tensors[uid], flat).astype(float) for uid, flat in arrays.items()}

    def worst(self, results):
        """The largest error of the results, once they are stored, as a share of its bound."""
        types, shares = {tensor.name: VALUE_TYPES[tensor.dtype] for tensor in self.tensors.values()}, [0]
        for name, values in self.values.items():
            found = np.asarray(results[name]).astype(types[name]).astype(float).reshape(values.shape)
            with np.errstate(all="ignore"):
                share = np.nan_to_num(abs(found - values) / self.bounds[name], nan=np.inf)
            is_same = (found == values) | (np.isnan(found) & np.isnan(values))
            shares.append(share.max(where=~(is_same | (self.bounds[name] < 0)), initial=0))
        return max(shares)


def passes(graph, kernel, data="ordinary", **options):
    """Whether the kernel is within the bounds. It takes float32 inputs by name, and gives the outputs in order."""
    checked = Checked(graph, data, **options)
    with np.errstate(all="ignore"):
        results = kernel(**{name: array.astype(np.float32) for name, array in checked.inputs.items()})
    results = results if isinstance(results, tuple) else (results,)
    return bool(checked.worst(dict(zip(checked.values, results, strict=True))) <= 1)


def fails_on(graph, kernel, **options):
    """The kinds of data on which the kernel misses a bound."""
    return [data for data in ("ordinary", *hard_data_for(graph)) if not passes(graph, kernel, data, **options)]
