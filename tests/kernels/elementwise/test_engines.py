import mmap

import numpy as np
import pytest

from ingestor import Library, NoKernelError
from ingestor.backends import find_device, find_target
from ingestor.runtime.arrays import ArrayError
from ingestor.runtime.launches import compile_launch
from ingestor.trial import Harness, TrialProblem
from tests.conftest import EXHAUSTIVE
from tests.kernels.elementwise.cases import CASES, MORE_CASES, add_graph, check_every_kernel, operand, relu_graph
from umd.files.errors import UkdError
from umd.graph import GraphBuilder

LIBRARY = Library(device="cpu")
CPU = find_device("cpu")
AMD = ("gfx90a", "gfx942", "gfx1100", "gfx1201")


def kernels(graph, **options):
    return [candidate.metadata for candidate in LIBRARY.select(graph, **options).candidates]


def recipes_by_kernel(device):
    return {each.kernel: each.recipe() for graph in CASES.values() for each in LIBRARY.select(graph, device).candidates}


@pytest.mark.parametrize("name", CASES)
def test_every_kernel_is_right(name):
    check_every_kernel(LIBRARY, CASES[name], CPU)


def test_the_cases_reach_every_kernel():
    packs = [pack for name in ("ukd:relu", "ukd:add") for pack in LIBRARY.engine(name).packs]
    assert recipes_by_kernel("cpu").keys() == {kernel.name for pack in packs for kernel in pack.kernels}


@pytest.mark.parametrize("name", MORE_CASES)
def test_the_best_kernel_is_right(name):
    graph = MORE_CASES[name]
    outcome = Harness(TrialProblem.prepare(graph, data="special"), CPU).check(LIBRARY.select(graph).best.recipe())
    assert (outcome.status, outcome.message) == ("verified", "")


@pytest.mark.parametrize("arch", [*AMD, "sm_90"])
def test_every_kernel_compiles_without_spills(request, arch):
    """NVRTC is quick, so it takes them all. The AMD archs share them out."""
    request.getfixturevalue("hiprtc" if "gfx" in arch else "nvrtc")
    recipes = [recipe for _, recipe in sorted(recipes_by_kernel(arch).items())]
    for recipe in recipes[AMD.index(arch) :: len(AMD)] if arch in AMD and not EXHAUSTIVE else recipes:
        assert not compile_launch(recipe.launches[0], find_target(arch)).scratch_bytes, recipe.kernel


@pytest.mark.parametrize(
    ("dims", "strides"), [((63, 1, 3, 3), (9, 1, 3, 1)), ((32, 3, 1, 1), (3, 1, 3, 3)), ((1, 5, 1), (0, 1, 77))]
)
def test_axes_of_size_one_do_not_hide_a_dense_layout(dims, strides):
    x = operand(dims, strides=strides)
    for layout in ("contiguous", "channels_last"):
        assert kernels(relu_graph(x, {"layout": layout}))[0]["family"] == "dense"
        assert kernels(add_graph(x, operand(dims), {"layout": layout}))[0]["family"] == "dense"


def test_one_dense_binary_serves_every_shape_and_slope():
    first = LIBRARY.select(relu_graph(operand((7,)))).best.recipe()
    second = LIBRARY.select(relu_graph(operand((2, 3, 4, 5), layout="nhwc"), slope=0.5)).best.recipe()
    assert first.launches[0].code == second.launches[0].code


@pytest.mark.parametrize(
    "x", [operand((2, 1024, 1024, 1024), "HALF"), operand((3, 1), strides=(2**30, 1))], ids=["packed", "far apart"]
)
def test_32_bit_kernels_decline_larger_offsets(x):
    small = operand((1,))
    for graph in (relu_graph(x), add_graph(x, small), add_graph(small, x), add_graph(x, 1.0)):
        assert {kernel["index_bits"] for kernel in kernels(graph)} == {64}


def test_a_64_bit_kernel_reads_and_writes_past_2_to_the_32():
    graph = relu_graph(operand((3, 1), "HALF", strides=(2**31, 1)), {"strides": (2**31, 1)})
    # Only the pages that are touched take memory.
    pages = mmap.mmap(-1, 2**33 + 4096, flags=mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0))
    x = np.ndarray((3, 1), np.float16, pages, strides=(2**32, 2))
    x[:] = [[1], [2], [-3]]
    LIBRARY.plan(graph).execute({"x": x, "y": x})
    assert x.tolist() == [[1], [2], [0]]


@pytest.mark.parametrize("device", ["sm_90", "gfx942"])
@pytest.mark.parametrize("dims", [(65536, 1, 1, 1), (2**33,)])
def test_the_grid_fits(device, dims):
    assert kernels(relu_graph(operand(dims, "HALF", alignment=2), {"alignment": 2}), device=device)


def test_execute_refuses_a_view_that_breaks_the_promised_alignment():
    whole = np.zeros(9, np.float32)
    with pytest.raises(ArrayError, match="aligned to 4 bytes"):
        LIBRARY.plan(relu_graph(operand((8,)))).execute({"x": whole[1:], "y": whole[1:].copy()})
    assert not any(kernel["vectorized"] for kernel in kernels(relu_graph(operand((8,)), {"alignment": 4})))


def test_an_empty_tensor_launches_nothing():
    for graph in (relu_graph(operand((0, 3))), add_graph(operand((0, 3)), operand((1, 3)))):
        recipe = LIBRARY.select(graph).best.recipe()
        assert recipe.launches == ()
        assert Harness(TrialProblem.prepare(graph), CPU).check(recipe).status == "verified"


def test_the_negative_slope_knob():
    graph, x, y = relu_graph(operand((2,))), np.float32([-2, 3]), np.empty(2, np.float32)
    LIBRARY.plan(graph, knobs={"negative_slope": 0.25}).execute({"x": x, "y": y})
    assert y.tolist() == [-0.5, 3]
    with pytest.raises(UkdError, match="from 0 to 1"):
        LIBRARY.select(graph, knobs={"negative_slope": 1.5})


def pointwise(operation, *inputs, y, dtype="FLOAT", **y_options):
    """A node that the builder would not have made."""
    builder = GraphBuilder()
    edges = {f"in_{index}": builder.tensor(f"x{index}", dims, dtype) for index, dims in enumerate(inputs)}
    builder.node("pointwise", edges, {"out_0": builder.tensor("y", y, **y_options)}, operation=operation)
    return builder.build()


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        (pointwise("RELU_FWD", (2, 3), y=(3, 2)), "$x.dims == $y.dims"),
        (pointwise("RELU_FWD", (2,), (2,), y=(2,)), "in_1"),
        (pointwise("RELU_FWD", (2,), y=(2,), dtype="INT32"), '$x.dtype = "INT32"'),
        (pointwise("RELU_FWD", (2, 2), y=(2, 2), strides=(1, 1)), "overlap"),
        (pointwise("SIGMOID_FWD", (2,), y=(2,)), "SIGMOID_FWD"),
        (pointwise("SUB", (2,), (2,), y=(2,)), "SUB"),
        (pointwise("ADD", (2,), y=(2,)), "$b.dtype"),
        (pointwise("ADD", (2,), (2,), y=(2,), dtype="DOUBLE"), "DOUBLE"),
        (pointwise("ADD", (2,), (3,), y=(3,)), "$let.b"),
        (pointwise("ADD", (2, 1), (2, 1), y=(2, 2)), "$let.broadcast_dims"),
        (pointwise("ADD", (4, 2), (2,), y=(2,)), "$y.rank"),
        (pointwise("ADD", (0,), (2,), y=(0,)), "$let.b"),
    ],
)
def test_what_the_kernels_cannot_serve_is_declined_with_a_reason(graph, reason):
    with pytest.raises(NoKernelError) as declined:
        LIBRARY.plan(graph)
    assert reason in str(declined.value)
