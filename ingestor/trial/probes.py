"""Calls the two kernels in kernels/common/trial.hip, which copy and judge buffers on the device."""

import array
import ctypes
from functools import cache
from itertools import chain
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ingestor.backends import Device
from ingestor.backends.built_in import built_in_files
from ingestor.backends.compiler import compile_source
from ingestor.backends.device import LoadedKernel, Memory
from ingestor.recipe import Source
from ingestor.reference.evaluation import Array
from ingestor.runtime.arrays import numpy_dtype

# A block's elements. A GPU shares them among its threads, and the processor is fastest with one plain loop.
_BLOCK_ELEMENTS, _GPU_THREADS = 8192, 256
_CPU_FLAGS = (("cpu", "-O3"), ("cpu", "-fno-sanitize=alignment"))
_MAX_AXES = 32
_FORMATS = ("FLOAT", "HALF", "BFLOAT16", "DOUBLE", "INT32", "INT64")


class View(NamedTuple):
    """`count` elements of a buffer. `axes` are pairs of extent and stride, as the kernel's `View` has them."""

    buffer: int
    element_bytes: int
    count: int  # type: ignore[assignment]
    origin: int = 0
    axes: tuple[tuple[int, int], ...] = ((0, 1),)

    def words(self) -> list[int]:
        padding = [0, 0] * (_MAX_AXES - len(self.axes))
        return [self.buffer, self.element_bytes, self.origin, *chain(*self.axes), *padding]


class Tally(NamedTuple):
    """What one inspection found. A `first` is a flat index, and means nothing while its count is 0."""

    digest: int
    unwritten: int
    first_unwritten: int
    wrong: int
    first_wrong: int


class Expectation:
    """What an output is judged by, kept on the device."""

    def __init__(self, device: Device, dtype: str, expected: tuple[Array, Array] | None) -> None:
        element = numpy_dtype(dtype)
        largest = np.inf
        if element.kind not in "biu":
            largest = float(ml_dtypes.finfo(element).max)  # type: ignore[no-untyped-call]
        with np.errstate(all="ignore"):
            meanings = np.arange(256, dtype=np.uint8).view(element if element.itemsize == 1 else np.uint8)
            scale = np.array([largest, *meanings.astype(np.float32)], np.float32)
        self._memory = [uploaded(device, array) for array in (scale, *(expected or ()))]
        scale_at, *expected_at = (memory.address for memory in self._memory)
        # Every other type is one byte wide, and shares the last format.
        format = _FORMATS.index(dtype) if dtype in _FORMATS else len(_FORMATS)
        self.words = [*(expected_at or (0, 0)), format, scale_at]


class Probes:
    """The launcher of both kernels. Inspections are queued, and `collect` fetches their tallies in one transfer."""

    def __init__(self, device: Device, max_inspections: int) -> None:
        self.device = device
        self._threads = 1 if device.host == "cpu" else _GPU_THREADS
        self._slots = np.zeros((max_inspections, len(Tally._fields), self._threads), np.uint32)
        self._tallies = uploaded(device, self._slots)
        self._queued = 0

    def copy(self, to: View, source: View) -> None:
        self._launch("trial_copy", to.count, 0, *to.words(), *source.words())

    def fill(self, to: View, bits: int) -> None:
        self._launch("trial_copy", to.count, bits, *to.words(), *View(0, 0, 0).words())

    def inspect(self, view: View, poison: int, expectation: Expectation | None = None) -> None:
        poison &= (1 << 8 * view.element_bytes) - 1
        tally = self._tallies.address + self._queued * self._slots[0].nbytes
        judged_by = expectation.words if expectation else [0] * 4
        self._launch("trial_inspect", view.count, poison, tally, *judged_by, *view.words())
        self._queued += 1

    def collect(self) -> list[Tally]:
        slots, self._queued = self._slots[: self._queued], 0
        self.device.download(self._tallies.address, slots)
        self.device.fill(self._tallies.address, 0, self._tallies.nbytes)
        sums, firsts = slots.sum(2, np.uint32).tolist(), (~slots.max(2)).tolist()
        # The counts and the digest add up over a block's slots, and a first index is the least of them.
        totals, leasts = map(Tally._make, sums), map(Tally._make, firsts)
        return [
            total._replace(first_unwritten=least.first_unwritten, first_wrong=least.first_wrong)
            for total, least in zip(totals, leasts, strict=True)
        ]

    def _launch(self, entry: str, count: int, *words: int) -> None:
        if count:
            job = array.array("Q", (count, *words))
            arguments = ctypes.c_void_p(job.buffer_info()[0])
            grid, block = (-(-count // _BLOCK_ELEMENTS), 1, 1), (self._threads, 1, 1)
            with self.device.current():
                _kernel(self.device, entry, self._threads).launcher(grid, block, 0, ctypes.addressof(arguments))(0)


def uploaded(device: Device, array: Array) -> Memory:
    memory = device.allocate(max(array.nbytes, 1))
    device.upload(memory.address, array)
    return memory


@cache
def _kernel(device: Device, entry: str, threads: int) -> LoadedKernel:
    defines = ("BLOCK", threads), ("ITEMS", _BLOCK_ELEMENTS // threads)
    source = Source(built_in_files()["trial.hip"], entry, defines, _CPU_FLAGS)
    return device.load(compile_source(source, device.target))
