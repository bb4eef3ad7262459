"""How long Inductor would take over a region: the vendor's kernel for its convolution, then a pass for the rest."""

from collections.abc import Sequence
from math import inf, prod
from typing import NamedTuple

from umd.graph import Graph


class Rates(NamedTuple):
    """A kernel takes a fixed time, plus its flops at one rate, plus its bytes at another."""

    launch_us: float
    tflops: float
    terabytes_per_second: float

    def microseconds(self, flops: int, moved: int) -> float:
        return self.launch_us + (flops / self.tflops + moved / self.terabytes_per_second) / 1e6


# From `python -m benchmarks.inductor_rates`, on an H100 with PyTorch 2.11. They are fits, not the card's limits.
# An arch that is not here is left to Inductor.
RATES = {
    "sm_90": {
        ("dense", "16-bit"): Rates(6.14, 930, 3.25),
        ("dense", "float"): Rates(24, 36.5, 0.768),
        ("dense", "tf32"): Rates(7.39, 455, 5.64),
        ("depthwise", "16-bit"): Rates(2.9, 16.6, 3.37),
        ("depthwise", "float"): Rates(1.8, 5.47, 62.5),
        ("depthwise", "tf32"): Rates(1.81, 5.49, 59.2),
        ("grouped", "16-bit"): Rates(4.12, 1750, 2.59),
        ("grouped", "float"): Rates(26.4, 9.36, 0.828),
        ("grouped", "tf32"): Rates(5.08, 136, 3.69),
        ("pass", "any"): Rates(1.4, inf, 5.73),
        ("pointwise", "16-bit"): Rates(2.84, 973, 5.24),
        ("pointwise", "float"): Rates(4.39, 29.5, 0.775),
        ("pointwise", "tf32"): Rates(3.39, 633, 3.05),
        ("stem", "16-bit"): Rates(4.85, 127, 1.78),
        ("stem", "float"): Rates(3.78, 23.6, 1.75),
        ("stem", "tf32"): Rates(5.06, 43.2, 2.28),
    }
}


def inductor_us(graph: Graph, arch: str, tf32: bool, needs_pass: bool) -> float | None:
    """The time in microseconds, or None where nothing was measured for the arch or the op."""
    main, rates = graph.ordered_nodes[0], RATES.get(arch)
    if rates is None or main.op != "convolution_fwd":
        return None
    x, w, y = graph.tensors[main.inputs["x"]], graph.tensors[main.inputs["w"]], graph.tensors[main.outputs["y"]]
    size = x.element_bytes or 4
    kind = convolution_kind(x.dims[1], w.dims), "16-bit" if size == 2 else "tf32" if tf32 else "float"
    time = rates[kind].microseconds(2 * y.numel * prod(w.dims[1:]), (x.numel + w.numel + y.numel) * size)
    if needs_pass:
        # The pass reads the convolution's result and the other operands, and writes the region's.
        time += rates["pass", "any"].microseconds(0, (graph.logical_bytes or 0) + (y.numel - x.numel - w.numel) * size)
    return time


def shortest_kernel_us(arch: str) -> float:
    return RATES[arch]["pass", "any"].launch_us


def convolution_kind(channels: int, filters: Sequence[int]) -> str:
    """The vendor has other kernels for each of these."""
    if filters[1] != channels:
        return "depthwise" if filters[1] == 1 else "grouped"
    return "pointwise" if prod(filters[2:]) == 1 else "stem" if channels < 8 else "dense"
