"""Problems on which every kernel of ukd:relu and ukd:add is checked, on the CPU and on a GPU."""

from ingestor.trial import Harness, TrialProblem
from umd.graph import GraphBuilder


def operand(dims, dtype="FLOAT", **options):
    return {"dims": dims, "dtype": dtype, **options}


def relu_graph(x, y=None, **attributes):
    builder = GraphBuilder()
    result = builder.relu(builder.tensor("x", **x), **attributes)
    builder.output(result, "y", **{"dtype": x["dtype"], **(y or {})})
    return builder.build()


def add_graph(a, b, y=None):
    """A float in place of an operand is a constant."""
    builder = GraphBuilder()
    operands = [
        builder.constant(name, x) if isinstance(x, float) else builder.tensor(name, **x)
        for name, x in {"a": a, "b": b}.items()
    ]
    builder.output(builder.add(*operands), "y", **{"dtype": operands[0].dtype, **(y or {})})
    return builder.build()


def check_every_kernel(library, graph, device):
    """Gives the kernels' names."""
    candidates = library.select(graph, device=device.name).candidates
    assert candidates
    harness = Harness(TrialProblem.prepare(graph, data="special"), device)
    outcomes = {candidate.kernel: harness.check(candidate.recipe()) for candidate in candidates}
    assert {kernel: outcome for kernel, outcome in outcomes.items() if outcome.status != "verified"} == {}
    return set(outcomes)


# Odd sizes leave a tail, and the larger ones take several blocks.
CASES = {
    "relu, dense": relu_graph(operand((3, 5, 31, 37), layout="nhwc"), lower_clip=-1, upper_clip=2, slope=0.25),
    "relu, rows with gaps": relu_graph(operand((67, 136), "BFLOAT16", strides=(144, 1)), {"dtype": "FLOAT"}),
    "relu, rank 9 into a view": relu_graph(
        operand((2, 1, 3, 2, 1, 2, 3, 2, 2), "HALF", layout=(8, 0, 7, 1, 6, 2, 5, 3, 4), alignment=2),
        {"strides": (600, 7, 200, 100, 0, 50, 12, 5, 2), "alignment": 2},
    ),
    "add, dense": add_graph(operand((9001,), "HALF"), operand((9001,), "BFLOAT16")),
    "add, a row and a column": add_graph(operand((24,), "BFLOAT16"), operand((5, 33, 1)), {"dtype": "BFLOAT16"}),
    "add, a bias on odd planes": add_graph(operand((2, 5, 7, 7)), operand((5, 1, 1), strides=(3, 1, 1))),
    "add, a constant first": add_graph(2.5, operand((3, 43))),
}

MORE_CASES = {
    "relu, no axes": relu_graph(operand(())),
    "relu, crossed clips": relu_graph(operand((99,), "HALF"), lower_clip=1, upper_clip=-1),
    "relu, infinite clips": relu_graph(operand((99,)), lower_clip=float("-inf"), upper_clip=float("inf")),
    "relu, rows off the vector grid": relu_graph(operand((9, 16), strides=(18, 1))),
    "relu, unaligned input": relu_graph(operand((4099,), "BFLOAT16", alignment=2)),
    "relu, float to half": relu_graph(operand((4099,)), {"dtype": "HALF"}),
    "add, overlapping windows": add_graph(operand((8, 8), strides=(1, 1)), operand((8, 8), strides=(0, 1))),
    "add, transposed": add_graph(operand((3, 8, 4, 4), "HALF"), operand((3, 8, 4, 4), "HALF", layout="nhwc")),
    "add, a bias on channels last": add_graph(operand((2, 16, 5, 5), layout="nhwc"), operand((1, 16, 1, 1))),
    "add, passed by value": add_graph(
        operand((130,), "HALF"), operand((130,), "BFLOAT16", is_runtime_pass_by_value=True)
    ),
}
