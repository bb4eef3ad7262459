"""Inputs that cannot be drawn on their own: indices, and values that must suit the op's other inputs."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

import numpy as np
from numpy.typing import ArrayLike

from ingestor.reference.evaluation import Array, Malformed, Uncovered, output_dims, ragged_offsets
from umd.files.errors import UkdError
from umd.graph import Graph, Node, Tensor


class NodeInputs:
    """One node's inputs while their values are chosen. The offsets of a ragged edge `q` are the edge `q.offsets`.

    `data` is the kind of data that is asked for. `tensors` has the outputs too.
    """

    def __init__(
        self, graph: Graph, node: Node, arrays: Mapping[int, Array], is_open: dict[int, bool], seed: int, data: str
    ) -> None:
        self.node, self.data = node, data
        uids = {**node.inputs, **node.outputs, **ragged_offsets(graph, node)}
        self.tensors = {edge: graph.tensors[uid] for edge, uid in uids.items()}
        self._graph, self._arrays, self._seed = graph, arrays, seed
        # It has every input that was drawn at random, and none that the caller gave.
        self._is_open = is_open

    def get(self, edge: str) -> Array | None:
        """The values as they are now, in float64. None if the edge is absent, or if a node computes it."""
        tensor = self.tensors.get(edge)
        if tensor is None or (values := self._arrays.get(tensor.uid, tensor.value_f32)) is None:
            return None
        return np.broadcast_to(np.asarray(values, np.float64), tensor.dims)

    def is_open(self, edge: str) -> bool:
        """Whether the edge is an input of the graph that neither the caller nor an earlier `set` has settled."""
        return edge in self.tensors and self._is_open.get(self.tensors[edge].uid, False)

    def set(self, edge: str, values: ArrayLike) -> None:
        """Settles an edge that is open, with values that broadcast to its dims. Any other edge stays as it is."""
        if self.is_open(edge):
            tensor = self.tensors[edge]
            self._arrays[tensor.uid][...] = agreeing(tensor, np.broadcast_to(values, tensor.dims))
            self._is_open[tensor.uid] = False

    def set_indices(self, edge: str, values: Array) -> None:
        """Settles an edge that is open with these whole numbers, which must arrive unchanged."""
        if self.is_open(edge):
            tensor = self.tensors[edge]
            self.set(edge, values.reshape(tensor.dims))
            if not np.array_equal(self._arrays[tensor.uid].ravel(), values.ravel()):
                raise UkdError(f"cannot make test data for {tensor.label}, whose type or strides cannot hold indices")

    def set_uniform(self, edge: str, low: float, high: float) -> None:
        if self.is_open(edge):
            self.set(edge, low + (high - low) * self.random(edge).random(self.tensors[edge].dims, np.float32))

    def spoil(self, edge: str, where: Array) -> None:
        """Puts NaN in elements that the node must not read, if nothing else reads them."""
        tensor = self.tensors[edge]
        readings = sum(uid == tensor.uid for node in self._graph.nodes for uid in node.inputs.values())
        if readings == 1 and tensor.uid in self._is_open and not tensor.may_overlap_itself:
            np.copyto(self._arrays[tensor.uid], np.nan, "unsafe", where)

    def random(self, edge: str) -> np.random.Generator:
        """A stream of the edge's own, which differs from one shape to the next."""
        tensor = self.tensors[edge]
        return np.random.default_rng([self._seed % 2**64, tensor.uid % 2**64, *tensor.dims, 1])


InputChooser = Callable[[NodeInputs], None]
_choosers: dict[str, InputChooser] = {}


def input_chooser(*ops: str) -> Callable[[InputChooser], InputChooser]:
    """Registers the function that mends the random inputs of some ops. It sees only nodes that keep their rule."""

    def register(function: InputChooser) -> InputChooser:
        _choosers.update(dict.fromkeys(ops, function))
        return function

    return register


def choose_dependent_inputs(
    graph: Graph, arrays: Mapping[int, Array], given: Collection[int], seed: int, data: str
) -> None:
    """Mends the graph's inputs in place. They are by uid and in logical shape, and the caller chose those `given`."""
    is_open = {uid: True for uid in arrays if uid not in given}
    for node in graph.ordered_nodes:
        inputs = NodeInputs(graph, node, arrays, is_open, seed, data)
        if node.op in _choosers:
            # The reference raises these again, where it is asked for a result.
            with suppress(Malformed, Uncovered), np.errstate(all="ignore"):
                output_dims(node, inputs.tensors)
                _choosers[node.op](inputs)
        # Any other ragged tensor gets the offsets that a dense one would have, which keep a kernel in bounds.
        for edge in ragged_offsets(graph, node):
            tensor, count = inputs.tensors[edge.removesuffix(".offsets")], inputs.tensors[edge].numel
            step = sum(tensor.strides[:1]) // max(tensor.ragged_offset_multiplier, 1)
            inputs.set_indices(edge, np.arange(count) * step)


def agreeing(tensor: Tensor, values: Array) -> Array:
    """Gives elements that share an address, as in a broadcast view, one value. The array is in logical shape."""
    if not (tensor.numel and (tensor.is_runtime_pass_by_value or tensor.may_overlap_itself)):
        return values
    offsets = np.zeros(1, np.int64)
    for extent, stride in zip(tensor.dims, tensor.strides, strict=True):
        offsets = np.add.outer(offsets, np.arange(extent) * (0 if tensor.is_runtime_pass_by_value else stride)).ravel()
    _, first, shared = np.unique(offsets, return_index=True, return_inverse=True)
    return values.ravel()[first[shared]].reshape(tensor.dims)
