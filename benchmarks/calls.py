"""The Python calls, each on an input and on one ten times its size, to show how time and memory grow."""

import json
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import catalogs
from benchmarks.decode import fused_layers
from benchmarks.measure import print_table, side_by_side
from ingestor import Library, ops
from ingestor.checking import check
from ingestor.problems.reading import Problems
from ingestor.trial import TrialProblem
from uhd.timings.csv_files import write_csv
from uhd.timings.table import read_timings
from umd import Graph, GraphBuilder, Matcher


def calls(folder, scale):
    """Each name gives the size at scale 1."""
    chain, layer = fused_layers(100 * scale), catalogs.problem()
    binary, text = chain.to_bytes(), chain.to_json().encode()
    engine = catalogs.write_engine(folder / "engine", "bench:conv", 1000 * scale)
    library = Library(engine, builtin=False, device="cpu", cache_size=0)
    umd = json.loads((engine / "bench_conv.umd.json").read_text())
    umd |= {"nodes": catalogs.pattern("convolution_fwd"), "criteria": {"and": []}}
    umd["criteria"]["and"] += [{"!=": ["$x.dims[0]", -number]} for number in range(100 * scale)]
    matcher = Matcher.from_json(umd)
    shapes = [{"n": 1 + row, "c": 8, "h": 9, "w": 9, "k": 8, "r": 3, "s": 3} for row in range(1000 * scale)]
    write_csv(folder / "shapes.csv", shapes)
    timings = [
        {"benchmark": f"p{row // 10}", "kernel.tile": row % 10, "avgTimeMs": 1.5} for row in range(10**4 * scale)
    ]
    write_csv(folder / "timings.csv", timings)
    x, w = np.ones((scale, 16, 32, 32), np.float32), np.ones((16, 16, 3, 3), np.float32)
    builder = GraphBuilder()
    builder.output(builder.conv(builder.tensor("x", x.shape), builder.tensor("w", w.shape)), "y")
    return {
        "Build a graph of 300 nodes": partial(fused_layers, 100 * scale),
        "Read it from a FlatBuffer": partial(Graph.from_bytes, binary),
        "Read it from JSON": partial(Graph.from_bytes, text),
        "Read it, and write a FlatBuffer": lambda: Graph.from_bytes(binary).to_bytes(),
        "Read it, and write JSON": lambda: Graph.from_bytes(binary).to_json(),
        "Read it, and find that no kernel applies": partial(library.select, binary),
        "Load a matcher of 100 clauses": partial(Matcher.from_json, umd),
        "Match with it": partial(matcher.match, layer),
        "Load 1,000 kernels": partial(Library, engine, builtin=False),
        "Check them": partial(check, [engine], [], builtin=False, strict=False),
        "Select among them": lambda: library.select(layer).candidates,
        "Explain why the rest declined": lambda: library.select(layer).declined,
        "Read 1,000 shapes": partial(Problems, [str(folder / "shapes.csv")], ["float"], ["nchw"]),
        "Read 10,000 timings": partial(read_timings, [folder / "timings.csv"]),
        "The reference for a convolution of 4 MFLOP": partial(TrialProblem.prepare, builder.build()),
        "`ops.conv2d` of it on `cpu`": partial(ops.conv2d, x, w),
        "`ops.relu` of 16,000 elements on `cpu`": partial(ops.relu, x),
    }


def peak_bytes(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main():
    with tempfile.TemporaryDirectory() as temporary:
        usual, large = (calls(Path(temporary, str(scale)), scale) for scale in (1, 10))

        def row(name):
            time, large_time = side_by_side({"usual": usual[name], "large": large[name]}, rounds=3).values()
            memory, large_memory = peak_bytes(usual[name]), peak_bytes(large[name])
            return name, time / 1e3, large_time / time, memory / 1e6, large_memory / memory

        header = ("Call", "ms", "Growth at 10x", "Peak MB", "Growth at 10x")
        print_table("Python calls", header, map(row, usual))


if __name__ == "__main__":
    main()
