"""ReLU and add on a GPU beside PyTorch, by graph replay, and the host's time for a call of `ingestor.ops`."""

import argparse
import statistics
from functools import partial
from itertools import chain, product

from benchmarks.compiling import compile_all
from benchmarks.measure import print_table, side_by_side
from ingestor import Library, Plan, ops
from ingestor.backends import find_device
from umd.graph import GraphBuilder

LARGE, MEDIUM, SMALL = (128, 256, 56, 56), (32, 256, 28, 28), (1, 256, 28, 28)
NHWC = {"layout": "nhwc"}
SLICED = {"strides": (512 * 56 * 56, 56 * 56, 56, 1)}
# The dims and layout of each operand. One operand means a ReLU.
CASES = {
    "relu, 103M": [(LARGE, {})],
    "relu, 6.4M": [(MEDIUM, {})],
    "relu, 200K": [(SMALL, {})],
    "relu, half the channels": [(LARGE, SLICED)],
    "relu, unaligned": [(LARGE, {"alignment": 4})],
    "add, 103M": [(LARGE, {}), (LARGE, {})],
    "add, 6.4M": [(MEDIUM, {}), (MEDIUM, {})],
    "add, 200K": [(SMALL, {}), (SMALL, {})],
    "add a bias, NCHW": [(LARGE, {}), ((256, 1, 1), {})],
    "add a bias, NCHW 7x7": [((512, 2048, 7, 7), {}), ((2048, 1, 1), {})],
    "add a bias, NHWC": [(LARGE, NHWC), ((256, 1, 1), {})],
    "add a row": [((32768, 3072), {}), ((3072,), {})],
    "add a column to a row": [((8191, 1), {}), ((8191,), {})],
    "add NHWC to NCHW": [(LARGE, {}), (LARGE, NHWC)],
}
DTYPES = {"FLOAT": "float32", "HALF": "float16", "BFLOAT16": "bfloat16"}


def graph_for(case, dtype):
    builder = GraphBuilder(dtype=dtype)
    operands = [builder.tensor(f"x{index}", dims, **layout) for index, (dims, layout) in enumerate(CASES[case])]
    builder.output(builder.relu(*operands) if len(operands) == 1 else builder.add(*operands), "y")
    return builder.build()


def replayed(torch, device, call):
    def enqueue(stream):
        with torch.cuda.stream(torch.cuda.ExternalStream(stream) if stream else torch.cuda.default_stream()):
            call()

    call()
    return statistics.median(device.time(enqueue, 10) for _ in range(3))


def contest(torch, device, recipes):
    """PyTorch's microseconds, and those of each kernel, whose result must equal PyTorch's."""
    graph, arrays = recipes[0].graph, {}
    for tensor in (*graph.inputs, *graph.outputs):
        start = tensor.alignment % 16 // tensor.element_bytes
        memory = torch.randn(start + tensor.span, dtype=getattr(torch, DTYPES[tensor.dtype]), device="cuda")
        arrays[tensor.name] = memory.as_strided(tensor.dims, tensor.strides, start)
    *operands, y = arrays.values()
    # torch.relu is this call, but has no `out`.
    peer = partial(torch.clamp_min, *operands, 0) if len(operands) == 1 else partial(torch.add, *operands)
    theirs, right = replayed(torch, device, partial(peer, out=y)), peer()
    ours = {}
    for recipe in recipes:
        y.fill_(float("nan"))
        ours[recipe.kernel] = replayed(torch, device, partial(Plan(recipe, device).execute, arrays))
        if not torch.equal(y, right):
            raise SystemExit(f"{recipe.kernel} is wrong")
    return theirs, ours


def host_times(torch):
    x, other, w, bias = (torch.randn(dims, device="cuda") for dims in [(1, 8, 8, 8), (1, 8, 8, 8), (8, 8, 3, 3), (8,)])
    calls = {
        "relu": (lambda: torch.relu(x), lambda: ops.relu(x)),
        "add": (lambda: torch.add(x, other), lambda: ops.add(x, other)),
        "conv2d, bias, relu": (lambda: torch.conv2d(x, w, bias).relu_(), lambda: ops.conv2d(x, w, bias, relu=True)),
    }
    for name, (theirs, ours) in calls.items():
        times = side_by_side({"theirs": theirs, "ours": ours}, rounds=3)
        yield name, times["theirs"], times["ours"], times["theirs"] / times["ours"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every-kernel", action="store_true", help="also time the kernels that are not picked")
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=list(DTYPES))
    options = parser.parse_args()
    import torch  # Not at the top: the processes that compile import this module too.

    if not torch.cuda.is_available():
        print("The elementwise benchmark needs a GPU that PyTorch can use.")
        return
    device = find_device("hip" if torch.version.hip else "cuda")
    library = Library(device=device.name)
    recipes = {
        key: [
            each.recipe() for each in library.select(graph_for(*key)).candidates[: None if options.every_kernel else 1]
        ]
        for key in product(CASES, options.dtype)
    }
    compile_all(chain.from_iterable(recipes.values()), device)

    rows = (
        (case, DTYPES[dtype], kernel, theirs, time, theirs / time)
        for (case, dtype), found in recipes.items()
        for theirs, ours in [contest(torch, device, found)]
        for kernel, time in ours.items()
    )
    print_table(
        f"Elementwise on {device.product}", ["Case", "Type", "Kernel", "PyTorch µs", "ukd µs", "Speed-up"], rows
    )
    print_table("Host time of a call", ["Call", "PyTorch µs", "ingestor.ops µs", "Speed-up"], host_times(torch))


if __name__ == "__main__":
    main()
