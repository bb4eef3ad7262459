"""Random inputs: ordinary ones, and the kinds of hard data on which a shortcut in a kernel shows."""

import math
from typing import Literal, get_args

import numpy as np

from ingestor.reference.evaluation import Array, ragged_offsets
from ingestor.runtime.arrays import numpy_dtype
from umd.graph import Graph, Tensor

Data = Literal["ordinary", "special", "masked", "wide", "cancelling"]
HARD_DATA: tuple[Data, ...] = get_args(Data)[1:]

_SPECIAL_VALUES = (math.nan, math.inf, -math.inf, 0.0, -0.0)
# Their formulas give NaN at minus infinity and their limits are 0, so a kernel may fairly give either.
_AMBIGUOUS_AT_INFINITY = ("GELU_FWD", "GELU_APPROX_TANH_FWD", "SWISH_FWD")
_LARGEST_CLIP = 1e4
# The other types are too narrow for hard data, and do not agree on what an overflow gives.
IEEE_TYPES = ("HALF", "BFLOAT16", "FLOAT", "DOUBLE")
# The edge of each sum of products that holds the weights.
_WEIGHTS = {"convolution_fwd": "w", "matmul": "b", "moe_grouped_matmul": "weight", "moe_grouped_matmul_bwd": "doutput"}
# The bounds of a recurrence hold only on the inputs that are chosen for it.
_RECURRENCES = ("gdn", "kda")


def hard_data_for(graph: Graph) -> tuple[Data, ...]:
    """The kinds of hard data that the graph's types can hold, and that change at least one of its inputs."""
    results = (graph.tensors[uid] for uid in graph.producers)
    inputs = [tensor for tensor in graph.inputs if tensor.dtype in IEEE_TYPES]
    if not inputs or any(tensor.dtype not in (*IEEE_TYPES, "BOOLEAN") for tensor in results):
        return ()
    if any(node.op in _RECURRENCES for node in graph.nodes):
        return ()
    has_special = any(_takes_special_values(graph, tensor) for tensor in inputs) or _has_padding_or_bias(graph)
    return tuple(data for data in HARD_DATA if data != "special" or has_special)


def random_values(graph: Graph, tensor: Tensor, seed: int, data: Data) -> Array:
    """A flat array of values. Each tensor has a stream of its own, so supplying one input changes no other."""
    random = np.random.default_rng([seed % 2**64, tensor.uid % 2**64])
    dtype = numpy_dtype(tensor.dtype)
    if dtype.kind in "biu":
        low, end = {"b": (0, 2), "i": (-4, 5), "u": (0, 5)}[dtype.kind]
        return random.integers(low, end, tensor.numel).astype(dtype)
    values = random.random(tensor.numel, np.float32)
    # E8M0 holds only positive powers of two.
    values += 0.5 if tensor.dtype == "FP8_E8M0" else -0.5
    values *= 2 * _amplitude(graph, tensor)
    if data != "ordinary" and values.size and tensor.dtype in IEEE_TYPES:
        values = _MAKE_HARD[data](values, graph, tensor, random)
    return values.astype(dtype, copy=False)


def _special(values: Array, graph: Graph, tensor: Tensor, random: np.random.Generator) -> Array:
    """Puts NaN, both infinities and both zeros among the values."""
    if _takes_special_values(graph, tensor):
        is_ambiguous = any(node.attributes.get("operation") in _AMBIGUOUS_AT_INFINITY for node in graph.nodes)
        allowed = [value for value in _SPECIAL_VALUES if not (is_ambiguous and math.isinf(value))]
        special = allowed[: values.size // 3]
        values[random.choice(values.size, len(special), replace=False)] = special
    return values


def _masked(values: Array, graph: Graph, tensor: Tensor, random: np.random.Generator) -> Array:
    """Puts huge negative values beside exact zeros. Most weights are zero, so most sums must not feel a mask."""
    draws = random.random(values.size, np.float32)
    if axes := _summed_axes(graph, tensor):
        terms = math.prod(tensor.dims[axis] for axis in axes)
        values[draws > min(2 / terms, 0.5)] = 0
    else:
        values[draws > 0.75] = 0
        values[draws <= max(0.125, draws.min())] = -_huge(graph)
    return values


def _wide(values: Array, graph: Graph, tensor: Tensor, random: np.random.Generator) -> Array:
    """Spreads the sizes evenly over many binades. None is subnormal, and the product of two stays finite."""
    binades = math.log2(_huge(graph))
    return np.copysign(np.exp2(random.uniform(-binades, binades / 2, values.size)), values).astype(np.float32)


def _cancelling(values: Array, graph: Graph, tensor: Tensor, random: np.random.Generator) -> Array:
    """Adds a large offset, which weights that sum to zero take away again, as does an operand of the other sign."""
    if axes := _summed_axes(graph, tensor):
        order = tensor.stride_order
        stored = values.reshape([tensor.dims[axis] for axis in order])
        centred: Array = stored - stored.mean(tuple(map(order.index, axes)), keepdims=True)
        return centred.reshape(-1)
    is_pointwise = _readers(graph, tensor) == {"pointwise"}
    values += math.sqrt(_huge(graph)) * (random.choice((-1, 1), values.size) if is_pointwise else 1)
    return values


_MAKE_HARD = {"special": _special, "masked": _masked, "wide": _wide, "cancelling": _cancelling}


def _huge(graph: Graph) -> float:
    """The size of a mask. It is far above ordinary values, and leaves room for sums of it."""
    return 1e3 if any(tensor.dtype == "HALF" for tensor in graph.tensors.values()) else 1e9


def _readers(graph: Graph, tensor: Tensor) -> set[str]:
    return {node.op for node in graph.nodes if tensor.uid in node.inputs.values()}


def _takes_special_values(graph: Graph, tensor: Tensor) -> bool:
    """Whether NaN and infinities are fair here. Not in weights, which a kernel may or may not multiply by padding."""
    is_operand = _readers(graph, tensor) <= {"pointwise", *_WEIGHTS} and not _summed_axes(graph, tensor)
    return is_operand and tensor.numel >= 3


def _has_padding_or_bias(graph: Graph) -> bool:
    """Whether attention has a fair place for NaN or minus infinity. A masked key is none: it is multiplied by 0."""
    edges = (edge for node in graph.nodes for edge in node.inputs | ragged_offsets(graph, node))
    return any(edge == "attn_mask" or "seq_len" in edge or edge.endswith(".offsets") for edge in edges)


def _summed_axes(graph: Graph, tensor: Tensor) -> tuple[int, ...]:
    """The axes that a convolution or a matmul sums over, if the tensor is its weights."""
    for node in graph.nodes:
        if node.op in _WEIGHTS and node.inputs.get(_WEIGHTS[node.op]) == tensor.uid and tensor.rank:
            return (max(tensor.rank - 2, 0),) if "matmul" in node.op else tuple(range(1, tensor.rank))
    return ()


def _amplitude(graph: Graph, tensor: Tensor) -> float:
    """The size of ordinary values, at which every branch of an activation is taken and a half output stays finite."""
    node = next((node for node in graph.nodes if tensor.uid in node.inputs.values()), None)
    if node is None:
        return 1.0
    if node.op in _WEIGHTS:
        weights = graph.tensors[node.inputs[_WEIGHTS[node.op]]]
        terms = math.prod(weights.dims[axis] for axis in _summed_axes(graph, weights))
        # The sum then has a standard deviation of 3.
        return float(3 / max(terms, 1) ** 0.25)
    clips = [abs(node.attributes.get(name) or 0) for name in ("relu_lower_clip", "relu_upper_clip")]
    return float(2 * max([1, *(clip for clip in clips if clip <= _LARGEST_CLIP)]))
