"""An engine that adds two arrays, and has a launch that prepares the second."""

from tests.ingestor.authoring import Authored, pointer, scalar
from umd import GraphBuilder

SOURCE = """
extern "C" __global__ void prepare(const float* w, float* kept, int count) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) kept[i] = -w[i];
}
extern "C" __global__ void finish(const float* x, const float* w, float* kept, float* scratch, float* y, int count) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    scratch[i] = x[i];
    y[i] = scratch[i] - kept[i];
}
"""


def addition(count=64):
    builder = GraphBuilder()
    builder.output(builder.add(builder.tensor("x", (1, count)), builder.tensor("w", (1, count))), "y")
    return builder.build()


def adding_engine(folder):
    engine, count, kept = Authored(folder), scalar("count", "i32", "$y.numel"), {"name": "kept", "kind": "prepared"}
    engine.source = SOURCE
    engine.umd["nodes"] = [engine.umd["nodes"][0] | {"operands": {"in_0": "$x", "in_1": "$w?"}}]
    engine.clauses[1] = "= $neg.operation == 'ADD' and present($w)"
    shape = {key: engine.udd.pop(key) for key in ("grid", "block", "args_signature")}
    arguments = [pointer("x"), pointer("w"), kept, {"name": "scratch", "kind": "workspace"}, pointer("y"), count]
    launches = [
        shape | {"name": "prepare", "prepares": True, "args_signature": [pointer("w"), kept, count]},
        shape | {"name": "finish", "args_signature": arguments},
    ]
    engine.udd |= {"launches": launches, "workspace_bytes": "= 4 * $y.numel", "prepared_bytes": "= 4 * $y.numel"}
    for kernel in engine.kernels:
        source = kernel.pop("kernel_source")
        kernel["sources"] = {name: source | {"entry": name} for name in ("prepare", "finish")}
    return engine
