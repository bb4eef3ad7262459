"""Inputs for attention: lengths, offsets and page tables that agree, telling scores, and a backward pass's results.

Hard data takes these forms. `special` has NaN in all padding and minus infinity in the bias. `masked` has a bias of
-10,000 beside zeros. `wide` has scores whose exponentials overflow, and `cancelling` adds a large offset to each row's.
"""

import math

import numpy as np
from msgspec.structs import replace

from ingestor.reference.attention import forward
from ingestor.reference.dependent_inputs import NodeInputs, input_chooser
from ingestor.reference.evaluation import Array, Estimate
from ingestor.reference.sequences import Sequences, packed_rows
from umd.graph.shapes.attention import SIDES

# The standard deviation of the scores. A few keys then hold most of a row's weight, so that one too many shows.
_SPREAD, _WIDE_SPREAD = 3, 60
_LARGEST_AMPLITUDE = 30
_MASKS = {"special": -np.inf, "masked": -1e4}


@input_chooser("sdpa_fwd", "sdpa_bwd")
def attention_inputs(inputs: NodeInputs) -> None:
    _choose_lengths(inputs)
    _choose_pages(inputs)
    _choose_scores(inputs)
    if inputs.node.op == "sdpa_bwd":
        # Hard values here would overflow the 16-bit gradients of the scores.
        inputs.set_uniform("v", -2, 2)
        inputs.set_uniform("do", -2, 2)
        _run_forward(inputs)
    sequences = _sequences(inputs)
    for side, edges in SIDES.items():
        if inputs.data == "special" and all(inputs.get(edge) is not None for edge in sequences.sources[side]):
            for edge in inputs.node.inputs.keys() & edges:
                dims = inputs.tensors[edge].dims
                is_padding = np.ones((dims[0], 1, dims[2], 1)[: len(dims)], bool)
                outer, inner = sequences.places(edge)
                is_padding[outer, :, inner] = False
                inputs.spoil(edge, is_padding)


def _sequences(inputs: NodeInputs) -> Sequences:
    """The sequences as far as they are settled."""
    indices = [edge for edge, tensor in inputs.tensors.items() if "INT" in tensor.dtype and not inputs.is_open(edge)]
    settled = {edge: values for edge in indices if (values := inputs.get(edge)) is not None}
    return Sequences(inputs.node, inputs.tensors, settled)


def _choose_lengths(inputs: NodeInputs) -> None:
    sequences, tensors = _sequences(inputs), inputs.tensors
    q_uids, kv_uids = ({tensors[edge].uid for edge in sequences.sources[side]} for side in SIDES)
    # Sides that share an index tensor have the same lengths.
    for sides in [("q", "kv")] if q_uids & kv_uids else [("q",), ("kv",)]:
        if not (sources := [edge for side in sides for edge in sequences.sources[side]]):
            continue
        ragged = {edge: tensors[edge] for side in sides for edge in sequences.ragged[side]}
        random, extent = inputs.random(sources[0]), min(sequences.extents[side] for side in sides)
        given = [side for side in sides if not all(map(inputs.is_open, sequences.sources[side]))]
        lengths = blocks = sequences.lengths(given[0]) if given else _random_lengths(random, sequences.batch, extent)
        if ragged and not given:
            # Each offset must be a whole number of its multiplier.
            units = [(tensor.ragged_offset_multiplier, tensor.strides[2]) for tensor in ragged.values()]
            step = math.lcm(*(multiplier // math.gcd(multiplier, stride) for multiplier, stride in units))
            share = min(min(map(packed_rows, ragged.values())) / max(blocks.sum(), 1), 1)
            blocks = np.diff(np.rint(np.cumsum(blocks // step * step) * share).astype(int) // step * step, prepend=0)
            lengths = blocks
            if all(f"seq_len_{side}" in tensors and f"cu_seq_len_{side}" not in tensors for side in sides):
                # Where lengths are stated, a sequence may end before the next starts. The longest of several does not.
                is_full = (blocks == blocks.max(initial=0)) & (blocks.size > 1)
                lengths = blocks - np.where(is_full, 0, (blocks + 2) // 4)
        for side in sides:
            inputs.set_indices(f"seq_len_{side}", lengths)
            inputs.set_indices(f"cu_seq_len_{side}", np.cumsum([0, *lengths]))
        for edge, tensor in ragged.items():
            elements = np.cumsum([0, *blocks]) * tensor.strides[2]
            inputs.set_indices(f"{edge}.offsets", elements // tensor.ragged_offset_multiplier)


def _random_lengths(random: np.random.Generator, batch: int, extent: int) -> Array:
    """Lengths of which one is full if there are two, and one is empty if there are three."""
    lengths = random.integers((extent + 1) // 2 if batch == 1 else min(extent, 1), extent, batch, endpoint=True)
    lengths[1:3] = (extent, 0)[: len(lengths[1:3])]
    return random.permutation(lengths)


def _choose_pages(inputs: NodeInputs) -> None:
    """Shuffles the pages. Sequences share one only if there are too few."""
    for edge in "kv":
        if inputs.is_open(table := f"page_table_{edge}"):
            sharers = [each for each in "kv" if inputs.tensors.get(f"page_table_{each}") == inputs.tensors[table]]
            pages = inputs.random(table).permutation(min(inputs.tensors[each].dims[0] for each in sharers))
            inputs.set_indices(table, np.resize(pages, inputs.tensors[table].numel))


def _choose_scores(inputs: NodeInputs) -> None:
    tensors, depth = inputs.tensors, max(inputs.tensors["q"].dims[3], 1)
    inputs.set_uniform("scale", 0.4 / math.sqrt(depth), 0.8 / math.sqrt(depth))
    given = inputs.get("scale")
    scale = abs((inputs.node.attributes["attn_scale_value"] if given is None else given.item()) or 1)
    spread = _WIDE_SPREAD if inputs.data == "wide" else _SPREAD
    amplitude = min(math.sqrt(3 * spread / scale / math.sqrt(depth)), _LARGEST_AMPLITUDE)
    inputs.set_uniform("q", -amplitude, amplitude)
    if inputs.data == "cancelling":
        random, dims = inputs.random("k"), tensors["k"].dims
        inputs.set("k", amplitude * (random.uniform(-1, 1, dims) + random.choice((-20, 20), dims[3])))
    inputs.set_uniform("k", -amplitude, amplitude)
    if inputs.data in _MASKS and inputs.is_open("attn_mask"):
        random, dims = inputs.random("attn_mask"), tensors["attn_mask"].dims
        is_masked = (random.random(dims, np.float32) < 0.3) | (random.random((*dims[:-1], 1)[: len(dims)]) < 0.1)
        inputs.set("attn_mask", np.where(is_masked, _MASKS[inputs.data], 0))
    inputs.set_uniform("attn_mask", -2, 2)
    inputs.set_uniform("sink_token", -2, 8)
    inputs.set_uniform("block_mask", 0, 256)


def _run_forward(inputs: NodeInputs) -> None:
    """Gives a backward pass the `o` and `stats` of its forward pass, unless a node computes one of its operands."""
    node, saved = inputs.node, ("o", "stats")
    operands = {edge: uid for edge, uid in node.inputs.items() if edge not in (*saved, "do")}
    values = {edge: inputs.get(edge) for edge in inputs.tensors if edge in operands or edge.endswith(".offsets")}
    known = {edge: Estimate(array) for edge, array in values.items() if array is not None}
    if len(known) == len(values) and any(map(inputs.is_open, saved)):
        first = replace(node, op="sdpa_fwd", inputs=operands, outputs={edge: node.inputs[edge] for edge in saved})
        for edge, result in forward(first, inputs.tensors, **known).items():
            inputs.set(edge, result.values)
