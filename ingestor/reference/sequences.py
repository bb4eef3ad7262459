"""Where the rows of attention's sequences lie in dense, padded, ragged and paged tensors.

A ragged tensor's array is its memory, seen through the declared dims and strides. Its sequences are packed, so
that row t of the packing is row t % S of batch t // S in the array.
"""

from collections.abc import Mapping

import numpy as np

from ingestor.reference.arithmetic import rearranged
from ingestor.reference.evaluation import UNSPECIFIED, UNTOUCHED, Array, Estimate, Malformed, Tensors, Uncovered
from ingestor.reference.indices import require_index_types, whole_numbers
from umd.graph import Node, Tensor
from umd.graph.shapes.attention import SIDES, key_extent

_SIDE_OF = {edge: side for side, edges in SIDES.items() for edge in edges}


def packed_rows(tensor: Tensor) -> int:
    """How many rows a ragged tensor has room for. Only batches that follow one another can be packed end to end."""
    batch, _, rows = tensor.dims[:3]
    return rows * (batch if tensor.strides[0] == rows * tensor.strides[2] else min(batch, 1))


class Sequences:
    """The sequences of one node. `values` has its index tensors by edge, or those of them that are known so far."""

    def __init__(self, node: Node, tensors: Tensors, values: Mapping[str, Array]) -> None:
        self._tensors, self._values = tensors, values
        dims = {edge: tensor.dims for edge, tensor in tensors.items()}
        self.batch = dims["q"][0]
        self.extents = {"q": dims["q"][2], "kv": key_extent(dims, node.attributes)}
        ragged = [edge for edge in _SIDE_OF if f"{edge}.offsets" in tensors and f"page_table_{edge}" not in tensors]
        # The ragged edges of each side, less those of a form that hipDNN gives no meaning.
        self.ragged = {
            side: [edge for edge in ragged if edge in edges and tensors[edge].strides[2] > 0]
            for side, edges in SIDES.items()
        }
        # The edges that tell each side's lengths, of which the first decides.
        self.sources = {
            side: [edge for edge in (f"seq_len_{side}", f"cu_seq_len_{side}") if edge in tensors]
            + [f"{edge}.offsets" for edge in edges]
            for side, edges in self.ragged.items()
        }
        require_index_types(tensors, *self.sources["q"], *self.sources["kv"], "page_table_k", "page_table_v")
        for edge in self.ragged["q"] + self.ragged["kv"]:
            if tensors[f"{edge}.offsets"].numel != self.batch + 1 or tensors[edge].ragged_offset_multiplier < 1:
                raise Malformed(f"the ragged {edge} needs {self.batch + 1} offsets, and a multiplier of 1 or more")

    def lengths(self, side: str) -> Array:
        """The rows of each sequence: of its queries for the side "q", and of its keys for "kv"."""
        known = [edge for edge in self.sources[side] if edge in self._values]
        if not known:
            return np.full(self.batch, self.extents[side])
        stated = [edge for edge in known if "seq_len" in edge]
        first, *others = (self._lengths_in(edge, self.extents[side]) for edge in stated or known)
        if any((first != other).any() for other in others):
            raise Malformed(f"{' and '.join(stated or known)} give different lengths")
        return first

    def live(self, side: str) -> Array:
        """Whether each row of each sequence is within its length."""
        return np.arange(self.extents[side]) < self.lengths(side)[:, None]

    def places(self, edge: str) -> tuple[Array, Array]:
        """The indices on the array's first and third axes of each live row, in the order of `live`."""
        tensor, (batches, rows) = self._tensors[edge], np.nonzero(self.live(_SIDE_OF[edge]))
        if (table := self._values.get(f"page_table_{edge}")) is not None:
            pages = table[batches, 0, rows // tensor.dims[2], 0]
            return whole_numbers(f"page_table_{edge}", pages, tensor.dims[0] - 1), rows % tensor.dims[2]
        if edge not in self.ragged[_SIDE_OF[edge]]:
            return batches, rows
        packed = self._origins(edge)[batches] + rows
        if packed.max(initial=-1) >= packed_rows(tensor):
            raise Uncovered(f"the offsets of {edge} lead past the elements that its dims and strides declare")
        return np.divmod(packed, max(tensor.dims[2], 1))

    def gather(self, edge: str, stored: Estimate) -> Estimate:
        """An input as a dense array of four axes, with zeros for padding."""
        side = _SIDE_OF[edge]
        stored = rearranged(stored, lambda array: array if array.ndim == 4 else array[..., None])
        if not self.sources[side]:
            return stored
        (outer, inner), live = self.places(edge), self.live(side)

        def move(array: Array) -> Array:
            dense = np.zeros((*live.shape, *array.shape[1::2]))
            dense[live] = array[outer, :, inner]
            return dense.swapaxes(1, 2)

        return rearranged(stored, move)

    def scatter(self, edge: str, dense: Estimate) -> Estimate:
        """A result as its tensor holds it. Where its side is ragged, only the live rows are specified."""
        tensor, side = self._tensors[edge], _SIDE_OF[edge]
        if self.ragged[side]:
            (outer, inner), live = self.places(edge), self.live(side)
            values, error = np.zeros(dense.values.shape), np.full(dense.values.shape, UNSPECIFIED)
            if tensor.ragged:
                # A caller's buffer may end where the last offset says.
                end = max(self._origins(edge)[-1], (outer * live.shape[1] + inner).max(initial=-1) + 1)
                error.swapaxes(1, 2)[np.arange(live.size).reshape(live.shape) >= end] = UNTOUCHED
            for target, source in zip((values, error), dense, strict=True):
                target[outer, :, inner] = np.broadcast_to(source, values.shape).swapaxes(1, 2)[live]
            dense = Estimate(values, error)
        return rearranged(dense, lambda array: array.reshape(tensor.dims))

    def _origins(self, edge: str) -> Array:
        tensor = self._tensors[edge]
        rows = self._values[f"{edge}.offsets"] * tensor.ragged_offset_multiplier / tensor.strides[2]
        return whole_numbers(f"{edge}.offsets, in rows,", rows, 2**53)

    def _lengths_in(self, edge: str, extent: int) -> Array:
        if edge.endswith(".offsets"):
            found = np.minimum(np.diff(self._origins(edge.removesuffix(".offsets"))), extent)
        else:
            found = np.diff(self._values[edge].ravel()) if edge.startswith("cu_") else self._values[edge]
        return whole_numbers(f"{edge}, as a length,", found, extent)
