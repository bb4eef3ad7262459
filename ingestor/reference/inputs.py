"""Random inputs, scaled so that every branch of an activation is taken and a half output stays finite."""

import math

import numpy as np

from ingestor.reference.evaluation import Array
from ingestor.runtime.arrays import numpy_dtype
from umd.graph import Graph, Tensor

_SPECIAL_VALUES = (math.nan, math.inf, -math.inf, 0.0, -0.0)
_LARGEST_CLIP = 1e4


def random_values(graph: Graph, tensor: Tensor, seed: int, special_values: bool) -> Array:
    """A flat array. Each tensor has a stream of its own, so supplying one input changes no other."""
    random = np.random.default_rng([seed % 2**64, tensor.uid % 2**64])
    dtype = numpy_dtype(tensor.dtype)
    if dtype.kind in "biu":
        low, end = {"b": (0, 2), "i": (-4, 5), "u": (0, 5)}[dtype.kind]
        return random.integers(low, end, tensor.numel).astype(dtype)
    values = random.random(tensor.numel, np.float32)
    # E8M0 holds only positive powers of two.
    values -= -0.5 if tensor.dtype == "FP8_E8M0" else 0.5
    values *= 2 * _amplitude(graph, tensor)
    readers = {node.op for node in graph.nodes if tensor.uid in node.inputs.values()}
    # A sum of products would spread one NaN over much of the output, and hide faults there.
    if special_values and readers == {"pointwise"}:
        count = min(tensor.numel // 3, len(_SPECIAL_VALUES))
        values[random.choice(tensor.numel, count, replace=False)] = _SPECIAL_VALUES[:count]
    return values.astype(dtype, copy=False)


def _amplitude(graph: Graph, tensor: Tensor) -> float:
    node = next((node for node in graph.nodes if tensor.uid in node.inputs.values()), None)
    if node is None:
        return 1.0
    if node.op in ("convolution_fwd", "matmul"):
        dims = graph.tensors[node.inputs.get("w", node.inputs.get("a", tensor.uid))].dims
        terms = math.prod(dims[-1:] if node.op == "matmul" else dims[1:])
        # The sum then has a standard deviation of 3.
        return float(3 / max(terms, 1) ** 0.25)
    clips = [abs(node.attributes.get(name) or 0) for name in ("relu_lower_clip", "relu_upper_clip")]
    return float(2 * max([1, *(clip for clip in clips if clip <= _LARGEST_CLIP)]))
