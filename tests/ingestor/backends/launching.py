"""Runs a few lines of kernel source on NumPy arrays, with no graph or descriptor."""

import numpy as np

from ingestor.recipe import Launch, Pointer, Source
from ingestor.runtime.launches import LoadedLaunches


def write_source(folder, text, entry="kernel", name="kernel.hip", **defines):
    (folder / name).write_text(text, encoding="utf-8")
    return Source(folder / name, entry, tuple(defines.items()))


def run(device, source, *arrays, grid=(1, 1, 1), block=(1, 1, 1), shared=0):
    """The kernel's parameters are pointers to copies of `arrays`. Gives what each holds afterwards."""
    pointers = tuple(Pointer(f"p{uid}", uid) for uid in range(len(arrays)))
    loaded = LoadedLaunches([Launch(source, grid, block, shared, pointers)], device, list(range(len(arrays))))
    buffers = [device.allocate(array.nbytes) for array in arrays]
    results = [np.empty(array.shape, array.dtype) for array in arrays]
    for buffer, array in zip(buffers, arrays, strict=True):
        device.upload(buffer.address, array)
    loaded.set_addresses(*(buffer.address for buffer in buffers), 0)
    loaded.launchers[0](0)
    for buffer, result in zip(buffers, results, strict=True):
        device.download(buffer.address, result)
    return results
