"""How long Inductor would take over a region: the vendor's kernel for its main op, then a pass for the rest."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from umd.graph import Graph


class Rates(NamedTuple):
    """A kernel takes `launch_us`, plus its flops at a peak rate in TFLOPS, plus its bytes at a rate in TB/s."""

    launch_us: float
    tflops_16_bit: float
    tflops_tf32: float
    tflops_float: float
    # Grouped convolutions make poor use of matrix cores, and depthwise ones make none.
    tflops_grouped: float
    terabytes: float
    pass_launch_us: float
    pass_terabytes: float


# Fitted to PyTorch's times in benchmarks/timings/networks_h100.csv.gz. An arch with no row is left to Inductor.
RATES = {"sm_90": Rates(5.0, 650, 330, 45, 40, 2.8, 1.8, 2.8)}


def inductor_us(graph: Graph, arch: str, tf32: bool) -> float | None:
    """The time in microseconds, or None where nothing was measured for the arch or the op."""
    main, rates = graph.ordered_nodes[0], RATES.get(arch)
    if rates is None or main.op != "convolution_fwd":
        return None
    x, w, y = graph.tensors[main.inputs["x"]], graph.tensors[main.inputs["w"]], graph.tensors[main.outputs["y"]]
    size = x.element_bytes or 4
    peak = rates.tflops_16_bit if size == 2 else rates.tflops_tf32 if tf32 else rates.tflops_float
    if w.dims[1] != x.dims[1]:
        peak = min(peak, rates.tflops_grouped)
    flops, moved = 2 * y.numel * math.prod(w.dims[1:]), (x.numel + w.numel + y.numel) * size
    time = rates.launch_us + (flops / peak + moved / rates.terabytes) / 1e6
    if len(graph.nodes) > 1:
        # The pass reads the convolution's result and the other operands, and writes the region's.
        moved = (graph.logical_bytes or 0) + (y.numel - x.numel - w.numel) * size
        time += rates.pass_launch_us + moved / rates.pass_terabytes / 1e6
    return time


def convolution_kind(channels: int, filters: Sequence[int]) -> str:
    """The vendor has other kernels for each of these."""
    if filters[1] != channels:
        return "depthwise" if filters[1] == 1 else "grouped"
    return "pointwise" if math.prod(filters[2:]) == 1 else "stem" if channels < 8 else "dense"
