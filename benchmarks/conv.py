"""Convolution + bias + ReLU on published networks' layers, beside PyTorch with cuDNN. Needs an NVIDIA GPU.

python -m benchmarks.conv [--networks resnet50 ...] [--precisions half float exact] [--batches 1 16] [--sample 100]
python -m benchmarks.conv --replay benchmarks/timings/networks_h100.csv.gz    # the stored times

Channels are last. The peer is the faster of conv2d(...).relu_() and cudnn_convolution_relu, with cudnn.benchmark on.
In "float" both sides may use TF32, which is PyTorch's default, and in "exact" neither may. Both are timed by replaying
a captured graph. Ours is the library's pick. On a sample of the problems every kernel is timed, to judge the picks.
"""

import argparse
import csv
import gzip
import math
import os
import random
import statistics
from collections import defaultdict
from itertools import chain, pairwise, product
from pathlib import Path
from typing import NamedTuple

from benchmarks.compiling import compile_all
from benchmarks.measure import print_table
from benchmarks.networks import CHOSEN_ON, HELD_OUT, PRECISIONS, Layer, layers_of
from ingestor import Library
from ingestor.backends import find_device
from ingestor.runtime.plan import Plan
from umd.graph import GraphBuilder

# The largest relative distance from PyTorch's result that counts as the same.
TOLERANCES = {"exact": 1e-4, "float": 2e-3, "half": 5e-3, "bfloat16": 3e-2}
REPLAY_US = 400
ROUNDS = 3
MOST_CALLS = 100
PEER = "PyTorch"


class Problem(NamedTuple):
    network: str
    layer: Layer
    batch: int
    precision: str

    @property
    def dtype(self):
        return PRECISIONS[self.precision][0]

    @property
    def allows_tf32(self):
        return PRECISIONS[self.precision][1]

    def graph(self):
        size, inputs, outputs, _, stride, _ = self.layer
        builder = GraphBuilder(dtype=self.dtype)
        x = builder.tensor("x", (self.batch, inputs, size, size), layout="nhwc")
        w = builder.tensor("w", self.layer.filters, layout="nhwc")
        y = builder.conv(x, w, padding=self.layer.padding, stride=stride)
        builder.output(builder.relu(builder.add(y, builder.tensor("bias", (1, outputs, 1, 1)))), "y")
        return builder.build()


class Contest:
    """One problem's tensors, on which PyTorch and our kernels take turns."""

    def __init__(self, problem):
        import torch  # Not at the top: the processes that compile import this module too.

        self.torch, self.problem = torch, problem
        torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, problem.allows_tf32
        self.arrays = {
            tensor.name: torch.empty_strided(
                tensor.dims, tensor.strides, dtype=getattr(torch, problem.dtype), device="cuda"
            ).normal_()
            for tensor in problem.graph().tensors.values()
            if not tensor.virtual
        }
        self.arrays["w"] /= math.sqrt(self.arrays["w"][0].numel())
        layer = problem.layer
        self.operands = (self.arrays["x"], self.arrays["w"], self.arrays["bias"].flatten())
        self.geometry = ((layer.stride,) * 2, (layer.padding,) * 2, (1, 1), layer.groups)
        self.expected = self._unfused().float()

    def peer_us(self):
        return min(self._time(self._unfused), self._time(self._fused))

    def kernel_us(self, recipe):
        plan = Plan(recipe, find_device("cuda"))
        workspace = self.torch.empty(plan.workspace_bytes, dtype=self.torch.uint8, device="cuda")
        self.arrays["y"].fill_(math.nan)
        plan.execute(self.arrays, workspace=workspace)
        distance = float((self.arrays["y"] - self.expected).norm() / self.expected.norm())
        if not distance < TOLERANCES[self.problem.precision]:
            raise SystemExit(f"{recipe.kernel} is {distance:.2g} away from PyTorch on {self.problem}")
        tensors = recipe.graph.tensors.values()
        addresses = {tensor.uid: self.arrays[tensor.name].data_ptr() for tensor in tensors if not tensor.virtual}
        return self._time(
            lambda: plan.launch(addresses, workspace.data_ptr(), self.torch.cuda.current_stream().cuda_stream)
        )

    def _unfused(self):
        return self.torch.nn.functional.conv2d(*self.operands, *self.geometry).relu_()

    def _fused(self):
        return self.torch.cudnn_convolution_relu(*self.operands, *self.geometry)

    def _time(self, call):
        call()
        calls, each = 1, self._replay(call, 1)
        # A short replay would time the host that sends it.
        while calls * each < REPLAY_US / 2 and calls < MOST_CALLS:
            calls = min(math.ceil(REPLAY_US / each), MOST_CALLS)
            each = self._replay(call, calls)
        return each

    def _replay(self, call, calls):
        cuda = self.torch.cuda
        graph, events = cuda.CUDAGraph(), [cuda.Event(enable_timing=True) for _ in range(ROUNDS + 1)]
        graph.capture_begin(capture_error_mode="relaxed")
        for _ in range(calls):
            call()
        graph.capture_end()
        # The first replay warms up, and keeps the device busy while the next is sent.
        for event in events:
            graph.replay()
            event.record()
        events[-1].synchronize()
        return statistics.median(a.elapsed_time(b) for a, b in pairwise(events)) * 1e3 / calls


class Result(NamedTuple):
    """Microseconds for the peer, and for each of our kernels with the library's pick first."""

    problem: Problem
    peer: float
    times: dict[str, float]

    @property
    def pick(self):
        return next(iter(self.times.values()))

    @property
    def best(self):
        return min(self.times.values())


class Contenders:
    """Our kernels for a problem, with the pick first."""

    def __init__(self, *roots, allow=()):
        self._libraries = {tf32: Library(*roots, allow=[*allow, *["tf32"] * tf32]) for tf32 in (False, True)}

    def __call__(self, problem, device):
        pick, *others = self._libraries[problem.allows_tf32].select(problem.graph(), device).candidates
        # One block size stands for the thread-per-output kernel, which is slow to time.
        others = [each for each in others if each.metadata["family"] != "direct" or each.metadata["block_size"] == 128]
        return [pick, *others]


def measure(problems, contenders, sample):
    import torch

    device = find_device("cuda")
    in_full = set(random.Random(0).sample(problems, min(sample, len(problems))))
    work = [
        [each.recipe() for each in contenders(problem, device.name)[: None if problem in in_full else 1]]
        for problem in problems
    ]
    compile_all(chain.from_iterable(work), device)
    # The default stream cannot be captured.
    torch.cuda.set_stream(torch.cuda.Stream())
    for problem, recipes in zip(problems, work, strict=True):
        contest = Contest(problem)
        yield Result(problem, contest.peer_us(), {recipe.kernel: contest.kernel_us(recipe) for recipe in recipes})
        torch.cuda.empty_cache()


def replayed(path, contenders):
    """Results from a table that --csv wrote. Where every kernel was timed, the pick is the one made now for sm_90."""
    stored = defaultdict(dict)
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", newline="") as file:
        for row in csv.DictReader(file):
            layer = Layer(*(int(row[name]) for name in Layer._fields))
            problem = Problem(row["network"], layer, int(row["batch"]), row["precision"])
            stored[problem][row["kernel"]] = float(row["microseconds"])
    for problem, times in stored.items():
        peer = times.pop(PEER)
        kernels = [each.kernel for each in contenders(problem, "sm_90")] if len(times) > 1 else times
        yield Result(problem, peer, {kernel: times[kernel] for kernel in kernels})


def speed_row(name, results):
    speeds = [each.peer / each.pick for each in results]
    summed = sum(each.peer for each in results) / sum(each.pick for each in results)
    return [
        name,
        len(results),
        statistics.geometric_mean(speeds),
        summed,
        min(speeds),
        sum(each < 1 for each in speeds),
    ]


def report(results, where):
    rows = ([*each.problem, each.peer, each.pick, next(iter(each.times))] for each in results)
    print_table("Each layer, in µs", [*Problem._fields, PEER, "pick", "its kernel"], rows)
    groups = defaultdict(list)
    for result in results:
        _, layer, batch, precision = result.problem
        groups[f"{precision}, batch {batch}"].append(result)
        groups[f"{precision}, batch {batch}, {layer.kind}"].append(result)
    header = ["layers", "count", "geometric mean", "summed", "worst", "slower"]
    print_table(
        f"The pick's speed against PyTorch ({where})", header, (speed_row(*each) for each in sorted(groups.items()))
    )
    if scores := [each.best / each.pick for each in results if len(each.times) > 1]:
        row = [len(scores), statistics.geometric_mean(scores), min(scores)]
        print_table("The best kernel's time over the pick's", ["problems", "geometric mean", "worst"], [row])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--networks", nargs="+", choices=CHOSEN_ON + HELD_OUT, default=HELD_OUT)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=["half", "float", "exact"])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--sample", type=int, default=100, help="time every kernel on so many of the problems")
    parser.add_argument(
        "-d", dest="roots", action="append", default=[], help="a descriptor folder, such as a tuned one"
    )
    parser.add_argument("--allow", action="append", default=[], help="a relaxation, such as winograd")
    parser.add_argument("--csv", type=Path, default=os.devnull, help="write every time here, as it is measured")
    parser.add_argument("--replay", type=Path, metavar="CSV", help="measure nothing, and take the times from here")
    options = parser.parse_args()
    contenders = Contenders(*options.roots, allow=options.allow)
    if options.replay:
        report(list(replayed(options.replay, contenders)), options.replay.name)
        return
    layers = layers_of(options.networks)
    # Only a layer that no choice was made on is held out.
    seen = layers_of(CHOSEN_ON) if set(options.networks) <= set(HELD_OUT) else {}
    cases = product(options.precisions, options.batches, (layer for layer in layers if layer not in seen))
    problems = [Problem(layers[layer], layer, batch, precision) for precision, batch, layer in cases]
    results = []
    with options.csv.open("w", buffering=1, newline="") as file:
        table = csv.writer(file)
        table.writerow(["network", *Layer._fields, "batch", "precision", "kernel", "microseconds"])
        for result in measure(problems, contenders, options.sample):
            results.append(result)
            network, layer, *rest = result.problem
            table.writerows([network, *layer, *rest, *each] for each in ({PEER: result.peer} | result.times).items())
    report(results, find_device("cuda").product)


if __name__ == "__main__":
    main()
