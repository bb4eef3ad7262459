"""A tensor in device memory, with poison in its gaps and on both sides of it."""

import math

import numpy as np

from ingestor.reference.evaluation import Array
from ingestor.runtime.arrays import numpy_dtype
from ingestor.trial.probes import Probes, View, uploaded
from ingestor.trial.problem import label
from umd.graph import Tensor

# Each is NaN as a half, a bfloat16, a float and a double, and none is a NaN that arithmetic makes. They
# differ, so that a kernel which copies from one guard band into another is caught.
INPUT_POISON = 0x7FFD_7FFD_7FFD_7FFD
OUTPUT_POISON = 0xFFF5_FFF5_FFF5_FFF5
WORKSPACE_POISON = 0x7FFA_7FFA_7FFA_7FFA

_LEAST_GUARD_BYTES = 16 << 10
_MOST_GUARD_BYTES = 1 << 20
_DOWNLOAD_ELEMENTS = 1 << 24


class GuardedBuffer:
    """A tensor's memory. Its address is an odd multiple of the promised alignment, so assuming more is found out."""

    def __init__(self, probes: Probes, tensor: Tensor, poison: int) -> None:
        self.tensor = tensor
        self._probes = probes
        self._dtype = numpy_dtype(tensor.dtype)
        size = self._dtype.itemsize
        self.poison = (poison & 0xFF) * 0x0101_0101_0101_0101 if size == 1 else poison
        self.alignment = math.lcm(max(tensor.alignment, 1), size)
        guard = min(max(tensor.span * size, _LEAST_GUARD_BYTES), _MOST_GUARD_BYTES)
        words = (2 * guard + 2 * self.alignment + tensor.span * size) // 8 + 1
        self._memory = probes.device.allocate(8 * words)
        start = self._memory.address
        self.address = start + guard + (self.alignment - start - guard) % (2 * self.alignment)

        self.words = View(start, 8, words)
        self.whole = View(start, size, 8 * words // size)
        self.elements = View(start, size, tensor.numel, (self.address - start) // size, _axes(tensor))

    def fill_with_poison(self) -> None:
        self._probes.fill(self.words, self.poison)

    def write(self, flat: Array) -> None:
        device = self._probes.device
        if self.tensor.packed:
            device.upload(self.address, flat)
        else:
            staged = uploaded(device, flat)
            self._probes.copy(self.elements, View(staged.address, flat.itemsize, flat.size))
            device.synchronize()

    def read(self) -> Array:
        device = self._probes.device
        flat = np.empty(self.tensor.numel, self._dtype)
        if self.tensor.packed:
            device.download(self.address, flat)
        else:
            staged = device.allocate(max(flat.nbytes, 1))
            self._probes.copy(View(staged.address, flat.itemsize, flat.size), self.elements)
            device.download(staged.address, flat)
        return flat

    def describe_stray_write(self) -> str:
        """Says where the first write outside the tensor's elements landed."""
        kept = self.read()
        self._probes.fill(self.elements, self.poison)
        offset = self._first_unpoisoned() - self.elements.origin
        self.write(kept)
        name, span = label(self.tensor), self.tensor.span
        if 0 <= offset < span:
            return f"wrote into a gap of {name}, at offset {offset}; its strides are {list(self.tensor.strides)}"
        side = "before the start" if offset < 0 else "past the end"
        return f"wrote {side} of {name}, at offset {offset}; it spans {span} elements"

    def _first_unpoisoned(self) -> int:
        size, count = self.whole.element_bytes, self.whole.count
        for start in range(0, count, _DOWNLOAD_ELEMENTS):
            part = np.empty(min(_DOWNLOAD_ELEMENTS, count - start), f"u{size}")
            self._probes.device.download(self.whole.buffer + start * size, part)
            if (touched := part != self.poison % (1 << 8 * size)).any():
                return start + int(touched.argmax())
        return count


def _axes(tensor: Tensor) -> tuple[tuple[int, int], ...]:
    """The extents and strides, innermost first. Axes are merged where they can be, to spare the kernel divisions."""
    axes: list[tuple[int, int]] = []
    for axis in reversed(tensor.stride_order):
        extent, stride = tensor.dims[axis], tensor.strides[axis]
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1] = (axes[-1][0] * extent, axes[-1][1])
        elif extent != 1:
            axes.append((extent, stride))
    return (*axes[:-1], (0, axes[-1][1] if axes else 1))
