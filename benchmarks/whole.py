"""Whole networks under torch.compile(backend="ukd"), beside PyTorch at its best. Needs an NVIDIA GPU and timm.

python -m benchmarks.whole [--networks resnet50 ...] [--precisions half float exact] [--batches 1 16] [--profile CSV]

This is inference, with channels last, timed by replaying a captured graph. The peer is the faster of eager PyTorch and
Inductor with freezing, which folds the batch norms. cudnn.benchmark is on, and every other setting is at its default,
except that "exact" turns TF32 off on both sides. ukd runs with no options, so it reads the weights at every call.
"""

import argparse
import copy
import csv
import multiprocessing
import os
import statistics
import traceback
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from itertools import pairwise, product
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import print_table
from benchmarks.networks import CHOSEN_ON, HELD_OUT, PRECISIONS, build

ROUNDS, REPLAYS = 5, 4
# How many times further from the true result than PyTorch's ours may be.
MOST_ERROR = 2


class Result(NamedTuple):
    network: str
    batch: int
    precision: str
    microseconds: dict[str, float]
    errors: dict[str, float]
    kernels: list[tuple[str, str, float]]

    @property
    def speed(self):
        return self.peer_us / self.microseconds["ukd"]

    @property
    def peer_us(self):
        return min(self.microseconds["eager"], self.microseconds["Inductor"])

    @property
    def error_ratio(self):
        return self.errors["ukd"] / max(self.errors["eager"], self.errors["Inductor"])


class Contest:
    """One network at one batch and in one type. Each has a process, so that all compile at once."""

    current: "Contest"

    def __init__(self, name, batch, dtype):
        import torch

        torch.manual_seed(0)
        torch.set_grad_enabled(False)
        self.torch, self.name, self.batch = torch, name, batch
        network, image = build(name)
        network = self._as_if_trained(network.cuda(), image).to(
            getattr(torch, dtype), memory_format=torch.channels_last
        )
        x = torch.randn(batch, *image, device="cuda")
        self.x = x.to(getattr(torch, dtype), memory_format=torch.channels_last)
        self.truth = copy.deepcopy(network).double()(self.x.double())
        self.contenders = {
            "eager": network,
            "Inductor": torch.compile(network),
            "ukd": torch.compile(network, backend="ukd"),
        }

    def compile(self, precision):
        self.torch.backends.cudnn.allow_tf32 = PRECISIONS[precision][1]
        for contender in self.contenders.values():
            # As an option of torch.compile, this would reach Inductor too late to freeze anything.
            with self.torch._inductor.config.patch(freezing=contender is self.contenders["Inductor"]):
                contender(self.x)

    def measure(self, precision, profile):
        # PyTorch keeps cuDNN's choices for each thread. A new one makes it choose again, now that the machine is quiet.
        with ThreadPoolExecutor(1) as thread:
            graphs, errors = thread.submit(self._capture, precision).result()
        times = defaultdict(list)
        for _, (name, graph) in product(range(ROUNDS), graphs.items()):
            times[name] += self._replay(graph)
        kernels = [(name, *each) for name in ("Inductor", "ukd") if profile for each in self._kernels(graphs[name])]
        medians = {name: statistics.median(each) for name, each in times.items()}
        return Result(self.name, self.batch, precision, medians, errors, kernels)

    def _capture(self, precision):
        torch = self.torch
        torch.set_grad_enabled(False)
        torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, PRECISIONS[precision][1]
        torch.cuda.set_stream(torch.cuda.Stream())
        torch.compiler.set_stance("fail_on_recompile")
        graphs, errors = {}, {}
        for name, contender in self.contenders.items():
            contender(self.x)
            graphs[name] = torch.cuda.CUDAGraph()
            graphs[name].capture_begin()
            y = contender(self.x)
            graphs[name].capture_end()
            graphs[name].replay()
            errors[name] = float((y - self.truth).norm() / self.truth.norm())
        return graphs, errors

    def _as_if_trained(self, network, image):
        """New networks start with scales of zero and no statistics, and zeros run faster than real data."""
        for module in network.modules():
            if isinstance(module, self.torch.nn.BatchNorm2d):
                module.weight.uniform_(0.5, 1)
                module.bias.normal_(0.5, 0.2)
                module.momentum = 1
        network.train()(self.torch.randn(8, *image, device="cuda"))
        return network.eval()

    def _replay(self, graph):
        events = [self.torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
        # The first replay warms up, and keeps the device busy while the next is sent.
        for event in events:
            graph.replay()
            event.record()
        events[-1].synchronize()
        return [a.elapsed_time(b) * 1e3 for a, b in pairwise(events)]

    def _kernels(self, graph):
        profiler = self.torch.profiler
        with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as profile:
            graph.replay()
            self.torch.cuda.synchronize()
        events = sorted(profile.events(), key=lambda event: event.time_range.start)
        return [(event.name, event.device_time) for event in events if event.device_time]


def prepare(name, batch, dtype, precisions):
    Contest.current = Contest(name, batch, dtype)
    for precision in precisions:
        Contest.current.compile(precision)


def measure(precision, profile):
    return Contest.current.measure(precision, profile)


def contests(networks, batches, precisions, profile, failures):
    # The contests already fill the cores.
    os.environ |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
    by_type = defaultdict(list)
    for precision in precisions:
        by_type[PRECISIONS[precision][0]].append(precision)
    cases = list(product(networks, batches, by_type))
    processes = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in cases]
    compiles = [
        process.submit(prepare, *case, by_type[case[2]]) for process, case in zip(processes, cases, strict=True)
    ]
    wait(compiles)
    for process, compiled, case in zip(processes, compiles, cases, strict=True):
        try:
            compiled.result()
            for precision in by_type[case[2]]:
                yield process.submit(measure, precision, profile).result()
        except Exception:
            # The others took minutes to compile, so they are still measured.
            failures.append(f"{case} failed:\n{traceback.format_exc()}")


def summary_row(name, results):
    speeds = [each.speed for each in results]
    summed = sum(each.peer_us for each in results) / sum(each.microseconds["ukd"] for each in results)
    return [name, statistics.geometric_mean(speeds), summed, min(speeds), max(speeds)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--networks", nargs="+", choices=CHOSEN_ON + HELD_OUT, default=HELD_OUT)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=["half", "float", "exact"])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--profile", type=Path, metavar="CSV", help="write the time of every kernel of a replay here")
    options = parser.parse_args()
    results, failures = [], []

    def rows(table):
        for result in contests(options.networks, options.batches, options.precisions, bool(options.profile), failures):
            results.append(result)
            table.writerows([*result[:3], *kernel] for kernel in result.kernels)
            yield [*result[:3], *result.microseconds.values(), result.speed, result.error_ratio]

    with (options.profile or Path(os.devnull)).open("w", buffering=1, newline="") as file:
        table = csv.writer(file)
        table.writerow(["network", "batch", "precision", "contender", "kernel", "microseconds"])
        header = ["network", "batch", "precision", "eager", "Inductor", "ukd", "speed", "our error / PyTorch's"]
        print_table("Each network, in µs", header, rows(table))
    groups = defaultdict(list)
    for result in sorted(results, key=lambda each: options.precisions.index(each.precision)):
        groups[result.precision].append(result)
        groups[f"{result.precision}, batch {result.batch}"].append(result)
    header = ["networks", "geometric mean", "summed", "worst", "best"]
    print_table("Speed against the peer", header, (summary_row(*group) for group in groups.items()))
    failures += [f"{each[:3]} is too far from the true result" for each in results if not each.error_ratio < MOST_ERROR]
    raise SystemExit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
