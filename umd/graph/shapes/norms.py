"""The rules of batch, layer and RMS normalization, forward and backward."""

import math
from collections.abc import Collection
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from umd.files.errors import GraphError
from umd.graph.layout import Ints
from umd.graph.shapes.common import RULES, Attributes, EdgeDims

NORMS = (
    *("batchnorm", "batchnorm_bwd", "batchnorm_inference", "batchnorm_inference_variance_ext"),
    *("layernorm", "layernorm_bwd", "rms_norm", "rms_norm_bwd"),
)
# The edges that go together, by what they hold. Any other edge holds a statistic.
ACTIVATIONS = ("x", "y", "dx", "dy")
PARAMETERS = ("scale", "bias", "dscale", "dbias")
SCALARS = ("epsilon", "momentum")
SAVED = ("mean", "inv_variance")
RUNNING = ("prev_running_mean", "prev_running_variance", "next_running_mean", "next_running_variance")


class NormAxes(NamedTuple):
    """The axes of x that each statistic is taken over, and those over which a scale or a bias is shared."""

    normalized: Ints
    shared: Ints


def collapsed(dims: Ints, axes: Collection[int]) -> Ints:
    """The dims, with 1 on these axes."""
    return tuple(1 if axis in axes else size for axis, size in enumerate(dims))


def norm_axes(op: str, inputs: EdgeDims, attributes: Attributes) -> NormAxes:
    x, scale = inputs["x"], inputs["scale"]
    least = 1 if op.startswith("layernorm") else 2
    if len(x) < least:
        raise GraphError(f"x {list(x)} needs a rank of {least} or more")
    axes = tuple(range(len(x)))
    if op.startswith("batchnorm"):
        return NormAxes((0, *axes[2:]), (0, *axes[2:]))
    if op.startswith("rms_norm"):
        # The last axes on which the scale is as large as x are normalized, but never the batch.
        pairs = zip(scale[::-1], x[:0:-1], strict=False)
        count = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    elif (count := attributes["normalized_dim_count"]) <= 0:
        long_axes = len(list(takewhile(lambda size: size != 1, scale[::-1])))
        count = max(long_axes, 1) if len(scale) == len(x) else len(scale)
    if not 1 <= count <= len(x):
        raise GraphError(f"cannot normalize the last {count} axes of x {list(x)} with scale {list(scale)}")
    return NormAxes(axes[-count:], axes[:-count])


def _rule(op: str, inputs: EdgeDims, attributes: Attributes, declared: EdgeDims) -> EdgeDims:
    edges = {**inputs, **declared}
    for group in (RUNNING, SAVED) if op.endswith("_bwd") else (RUNNING,):
        if 0 < sum(edge in edges for edge in group) < len(group):
            raise GraphError(f"it needs all of {', '.join(group)}, or none")
    axes = norm_axes(op, inputs, attributes)
    for edge, dims in edges.items():
        if edge in SCALARS:
            if math.prod(dims) != 1:
                raise GraphError(f"{edge} must be one number, but has dims {list(dims)}")
        elif not edge.startswith("peer_stats") and dims not in (forms := _forms(op, edge, inputs["x"], axes, dims)):
            raise GraphError(f"{edge} needs dims {list(forms[0])} beside x {list(inputs['x'])}, found {list(dims)}")
    return declared


def _forms(op: str, edge: str, x: Ints, axes: NormAxes, found: Ints) -> list[Ints]:
    """The dims that an edge may have. The first have the rank of x, and the others differ in axes of size 1."""
    if edge in ACTIVATIONS:
        return [x]
    full = collapsed(x, axes.shared if edge in PARAMETERS else axes.normalized)
    if op.startswith("batchnorm"):
        return [full, (1, x[1], *(1 for _ in found[2:]))]
    if op.startswith("layernorm"):
        split = len(axes.shared)
        return [full, x[split:] if edge in PARAMETERS else x[:split] or (1,)]
    return [full]


RULES.update({op: partial(_rule, op) for op in NORMS})
