"""How long the first call of a compiled ResNet-50 takes, with empty caches and with full ones. Needs a GPU and timm.

python -m benchmarks.starting

Each start is a new process. The two back ends start side by side, each with caches of its own.
"""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

from benchmarks.measure import print_table
from benchmarks.networks import build

BACKENDS = ("inductor", "ukd")


def first_call_seconds(backend, caches):
    os.environ |= {name: f"{caches}/{backend}/{name}" for name in ("TORCHINDUCTOR_CACHE_DIR", "UKD_CACHE")}
    import torch

    network, image = build("resnet50")
    form = {"device": "cuda", "dtype": torch.half, "memory_format": torch.channels_last}
    network, x = network.eval().to(**form), torch.randn(16, *image).to(**form)
    start = time.perf_counter()
    with torch.no_grad():
        torch.compile(network, backend=backend)(x)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def start(name, caches):
    with ProcessPoolExecutor(len(BACKENDS), multiprocessing.get_context("spawn")) as pool:
        theirs, ours = pool.map(first_call_seconds, BACKENDS, [caches] * len(BACKENDS))
    return [name, theirs, ours, ours / theirs]


def main():
    with tempfile.TemporaryDirectory() as caches:
        rows = (start(name, caches) for name in ("cold", "warm"))
        print_table("The first call, in seconds", ["start", *BACKENDS, "times as long"], rows)


if __name__ == "__main__":
    main()
