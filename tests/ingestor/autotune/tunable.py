"""An engine that negates, with kernels that go wrong on request, and problems to tune it on."""

import csv

from tests.ingestor.authoring import Authored, negation, scalar
from umd import GraphBuilder

MODES = (
    "right",
    "first_half",
    "second_half",
    "overruns",
    "crashes",
    "hangs",
    "hopeless",
    "slow_if_odd",
    "slow_if_even",
    "zeroes",
    "hides_nan",
)
SOURCE = f"""
enum Mode {{ {", ".join(MODES)} }};
extern "C" __global__ void negate(const float* x, float* y, int count, int mode) {{
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (mode == crashes) *(volatile float*)(8ll * mode) = 0;
    while (mode == hangs) *(volatile float*)y = 0;
    const int delay = mode == hopeless ? 100000000 : mode == (count % 2 ? slow_if_odd : slow_if_even) ? 1000000 : 0;
    for (volatile int step = 0; i == 0 && step < delay; step = step + 1) {{}}
    if ((mode == first_half && i >= count / 2) || (mode == second_half && i < count / 2)) return;
    if (i < count + (mode == overruns)) y[i] = mode == zeroes || (mode == hides_nan && x[i] != x[i]) ? 0 : -x[i];
}}
"""


REFERENCE = """
from ingestor.reference import reference

@reference("custom_op")
def negated(node, **edges):
    return {"outputs[0]": -edges["inputs[0]"].values}
"""


def custom_negation(dims):
    """A graph that only `REFERENCE` covers."""
    builder = GraphBuilder()
    builder.node("custom_op", {"inputs": [builder.tensor("x", dims)]}, {"outputs": [builder.tensor("y", dims)]})
    return builder.build()


class Tunable(Authored):
    """Its kernels rank in the order of `modes`."""

    def __init__(self, folder, name="test:neg"):
        super().__init__(folder / "engine", name)
        self.problems, self.output = folder / "problems", folder / "tuned"
        self.source, self.graph = SOURCE, negation
        self.kmd["fields"].append({"name": "mode", "type": "int", "tuning": True})
        self.udd["args_signature"].append(scalar("mode", "i32", "$kernel.mode"))
        self.kdp["let"] = {"odd": {"%": ["$y.numel", 2]}}

    def offer(self, *modes):
        self.kernels[:] = [
            self.kernel(mode, block=32, mode=MODES.index(mode)) | {"priority": -rank} for rank, mode in enumerate(modes)
        ]

    def serve_a_custom_op(self):
        node = {"op": "custom_op", "operands": {"inputs[0]": "$x?"}, "results": {"outputs[0]": "$y?"}}
        self.umd["nodes"] = [self.umd["nodes"][0] | node]
        del self.clauses[1]
        self.graph = custom_negation

    def pose(self, *sizes):
        self.problems.mkdir(exist_ok=True)
        for size in sizes:
            self.graph((size,)).save(self.problems / f"{size}.json")

    def command(self, *options, problems=None):
        roots = ("-d", self.write(), "--no-builtin")
        return [str(word) for word in ("autotune", problems or self.problems, "-o", self.output, *roots, *options)]

    def rows(self):
        with (self.output / "timings.csv").open(newline="") as file:
            return list(csv.DictReader(file))

    def column(self, name):
        return {(row["benchmark"].removeprefix("problems/"), row["kernel"]): row[name] for row in self.rows()}
