"""Convolution + bias + ReLU on published networks' layers, beside PyTorch with cuDNN. Needs an NVIDIA GPU.

python -m benchmarks.conv [--networks resnet50 ...] [--dtypes float half] [--batches 1 32] [--pick-only]
python -m benchmarks.conv --replay benchmarks/timings/networks_h100.csv.gz    # today's picks on stored times

Float is NCHW, and the 16-bit types are NHWC. The peer is the faster of conv2d(...).relu_() and cudnn_convolution_relu,
with cudnn.benchmark on. In float it is timed twice: with TF32 on, which is PyTorch's default, and off.
Both sides are timed by replaying a captured graph.
"""

import argparse
import csv
import gzip
import math
import os
import statistics
from collections import defaultdict
from itertools import chain, pairwise, product
from pathlib import Path
from typing import NamedTuple

from benchmarks.compiling import compile_all
from benchmarks.measure import print_table
from benchmarks.networks import NETWORKS, Layer
from ingestor import Library
from ingestor.backends import find_device
from ingestor.runtime.plan import Plan
from umd.graph import GraphBuilder

# The largest relative distance from PyTorch's result that counts as the same.
TOLERANCES = {"float": 1e-4, "half": 5e-3, "bfloat16": 3e-2}
REPLAY_US = 400
ROUNDS = 3
MOST_CALLS = 100
# The peers, by whether each may round float inputs to TF32.
PEERS = {"PyTorch": True, "PyTorch without TF32": False}


class Problem(NamedTuple):
    network: str
    layer: Layer
    batch: int
    dtype: str

    @property
    def kind(self):
        return f"{self.dtype} {'depthwise' if self.layer.groups > 1 else 'dense'}, batch {self.batch}"

    @property
    def peers(self):
        return list(PEERS) if self.dtype == "float" else ["PyTorch"]

    def graph(self):
        size, inputs, outputs, taps, stride, groups = self.layer
        layout = "nchw" if self.dtype == "float" else "nhwc"
        builder = GraphBuilder(dtype=self.dtype)
        x = builder.tensor("x", (self.batch, inputs, size, size), layout=layout)
        w = builder.tensor("w", (outputs, inputs // groups, taps, taps), layout=layout)
        y = builder.conv(x, w, padding=self.layer.padding, stride=stride)
        builder.output(builder.relu(builder.add(y, builder.tensor("bias", (1, outputs, 1, 1)))), "y")
        return builder.build()


class Contest:
    """One problem's tensors, on which PyTorch and our kernels take turns."""

    def __init__(self, problem):
        import torch  # Not at the top: the processes that compile import this module too.

        self.torch, self.problem = torch, problem
        torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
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

    def peer_us(self, tf32):
        self.torch.backends.cudnn.allow_tf32 = tf32
        return min(self._time(self._unfused), self._time(self._fused))

    def kernel_us(self, recipe):
        plan = Plan(recipe, find_device("cuda"))
        workspace = self.torch.empty(plan.workspace_bytes, dtype=self.torch.uint8, device="cuda")
        self.arrays["y"].fill_(math.nan)
        plan.execute(self.arrays, workspace=workspace)
        distance = float((self.arrays["y"] - self.expected).norm() / self.expected.norm())
        if not distance < TOLERANCES[self.problem.dtype]:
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
    """Microseconds for each peer, and for each of our kernels with the library's pick first."""

    problem: Problem
    peers: dict[str, float]
    times: dict[str, float]

    @property
    def pick(self):
        return next(iter(self.times.values()))

    @property
    def best(self):
        return min(self.times.values())


def entrants(selection, pick_only):
    """The pick, then the others. One block size stands for the thread-per-output kernel, which is slow to time."""
    pick, *others = selection.candidates
    others = [each for each in others if each.metadata["family"] != "direct" or each.metadata["block_size"] == 128]
    return [candidate.recipe() for candidate in (pick, *([] if pick_only else others))]


def measure(problems, library, pick_only):
    import torch

    device = find_device("cuda")
    work = [entrants(library.select(problem.graph(), device=device.name), pick_only) for problem in problems]
    compile_all(chain.from_iterable(work), device)
    # The default stream cannot be captured.
    torch.cuda.set_stream(torch.cuda.Stream())
    for problem, recipes in zip(problems, work, strict=True):
        contest = Contest(problem)
        peers = {peer: contest.peer_us(PEERS[peer]) for peer in problem.peers}
        yield Result(problem, peers, {recipe.kernel: contest.kernel_us(recipe) for recipe in recipes})
        torch.cuda.empty_cache()


def replayed(path, library):
    """Results from a table that --csv wrote, with the picks that the library now makes for sm_90 among them."""
    stored = defaultdict(dict)
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", newline="") as file:
        for row in csv.DictReader(file):
            layer = Layer(*(int(row[name]) for name in Layer._fields))
            problem = Problem(row["network"], layer, int(row["batch"]), row["dtype"])
            stored[problem][row["kernel"]] = float(row["microseconds"])
    for problem, times in stored.items():
        recipes = entrants(library.select(problem.graph(), device="sm_90"), pick_only=False)
        peers = {peer: times[peer] for peer in problem.peers}
        yield Result(problem, peers, {each.kernel: times[each.kernel] for each in recipes if each.kernel in times})


def layer_row(result):
    """Where there is a pick only, the row ends with it."""
    row = [result.problem.network, result.problem.layer, *result.peers.values(), result.pick]
    if len(result.times) > 1:
        direct = min(time for kernel, time in result.times.items() if kernel.startswith("direct"))
        row += [result.best, direct, min(result.times, key=result.times.get)]
    return row


def summary_row(name, peer, results, pick_only):
    mean = statistics.geometric_mean
    speeds = [each.peers[peer] / each.pick for each in results]
    summed = sum(each.peers[peer] for each in results) / sum(each.pick for each in results)
    row = [name, peer, len(results), mean(speeds), summed, min(speeds), sum(speed < 1 for speed in speeds)]
    if not pick_only:
        row.append(mean(each.best / each.pick for each in results))
    return row


def report(results, pick_only, where):
    kinds, wholes = defaultdict(list), defaultdict(list)
    for result in sorted(results, key=lambda each: each.problem.kind):
        kinds[result.problem.kind].append(result)
        wholes[f"{result.problem.dtype}, all"].append(result)
    wholes["all"] = results
    ours = ["pick"] + ([] if pick_only else ["best", "thread per output", "best kernel"])
    for kind, members in kinds.items():
        print_table(f"{kind}, in µs", ["network", "layer", *members[0].peers, *ours], map(layer_row, members))
    columns = ["layers", "peer", "count", "geometric mean", "summed", "worst", "slower"]
    columns += [] if pick_only else ["best time / pick's"]
    rows = [
        summary_row(name, peer, members, pick_only)
        for name, members in (kinds | wholes).items()
        for peer in PEERS
        if all(peer in each.peers for each in members)
    ]
    print_table(f"The pick's speed against PyTorch ({where})", columns, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--dtypes", nargs="+", choices=TOLERANCES, default=["float", "half"])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--pick-only", action="store_true", help="time only the kernel that the library picks")
    parser.add_argument(
        "-d", dest="roots", action="append", default=[], help="a descriptor folder, such as a tuned one"
    )
    parser.add_argument("--allow", action="append", default=[], help="a relaxation, such as winograd")
    parser.add_argument("--csv", type=Path, default=os.devnull, help="write every time here, as it is measured")
    parser.add_argument("--replay", type=Path, metavar="CSV", help="measure nothing, and take the times from here")
    options = parser.parse_args()
    library = Library(*options.roots, allow=options.allow)
    if options.replay:
        report(list(replayed(options.replay, library)), False, options.replay.name)
        return
    layers = [(network, layer) for network in options.networks for layer in NETWORKS[network]]
    problems = [Problem(*layer, *rest) for layer, *rest in product(layers, options.batches, options.dtypes)]
    results = []
    with options.csv.open("w", buffering=1, newline="") as file:
        table = csv.writer(file)
        table.writerow(["network", *Layer._fields, "batch", "dtype", "kernel", "microseconds"])
        for result in measure(problems, library, options.pick_only):
            results.append(result)
            network, layer, *rest = result.problem
            table.writerows([network, *layer, *rest, *each] for each in (result.peers | result.times).items())
    report(results, options.pick_only, find_device("cuda").product)


if __name__ == "__main__":
    main()
