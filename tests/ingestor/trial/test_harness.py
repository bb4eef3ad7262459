import ctypes

import numpy as np
import pytest

from ingestor.backends import DeviceError, find_device
from ingestor.recipe import Recipe
from ingestor.runtime.arrays import numpy_dtype
from ingestor.trial import Harness, TrialProblem
from ingestor.trial.guarded import INPUT_POISON, OUTPUT_POISON, WORKSPACE_POISON, GuardedBuffer
from ingestor.trial.probes import Expectation, Probes
from tests.ingestor.trial.faulty import FINDINGS, copy_graph, recipe
from umd.files.errors import UkdError
from umd.graph import GraphBuilder, Tensor

CPU = find_device("cpu")
NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize(("fault", "status", "message"), FINDINGS)
def test_each_fault_is_found_and_located_and_leaves_no_trace(fault, status, message):
    graph = copy_graph()
    harness = Harness(TrialProblem.prepare(graph), CPU)
    assert harness.check(recipe(graph)).status == "verified"
    outcome = harness.check(recipe(graph, fault))
    assert not outcome
    assert outcome.status == status
    assert message in outcome.message
    assert harness.check(recipe(graph)).status == "verified"


def test_buffers_have_the_promised_alignment_and_no_more():
    probes = Probes(CPU, 1)
    for alignment in (4, 16, 48, 4096):
        tensor = Tensor(0, "x", "FLOAT", (3,), (1,), alignment=alignment)
        assert GuardedBuffer(probes, tensor, INPUT_POISON).address % (2 * alignment) == alignment
    aligned, unaligned = copy_graph(alignment=16), copy_graph(alignment=8)
    assert Harness(TrialProblem.prepare(aligned), CPU).check(recipe(aligned, "ASSUMES_ALIGNMENT"))
    with pytest.raises(DeviceError, match="align"):
        Harness(TrialProblem.prepare(unaligned), CPU).check(recipe(unaligned, "ASSUMES_ALIGNMENT"))


@pytest.mark.parametrize("dtype", ["HALF", "BFLOAT16", "FLOAT", "DOUBLE"])
def test_poison_is_nan_in_every_float_type(dtype):
    words = np.array([INPUT_POISON, OUTPUT_POISON, WORKSPACE_POISON], np.uint64)
    with np.errstate(invalid="ignore"):
        assert np.isnan(words.view(numpy_dtype(dtype))).all()


@pytest.mark.parametrize(
    ("dtype", "found", "value", "bound", "right"),
    [
        ("FLOAT", NAN, NAN, 0, True),
        ("FLOAT", 0, NAN, 0, False),
        ("FLOAT", NAN, 0, INF, False),
        ("FLOAT", INF, INF, 0, True),
        ("FLOAT", -INF, INF, 0, False),
        ("FLOAT", 3e38, INF, 0, False),
        ("HALF", INF, 70000, 70, True),
        ("HALF", -INF, 70000, 70, False),
        ("HALF", 65504, 70000, 70, False),
        ("HALF", INF, 65500, 70, True),
        ("HALF", INF, 60000, 70, False),
        ("BFLOAT16", 1.5, 1.51, 0.02, True),
        ("BFLOAT16", 1.5, 1.53, 0.02, False),
        ("DOUBLE", -2.5, -2.5, 0, True),
        ("INT32", -7, -7, 0, True),
        ("INT64", -7, 7, 1, False),
        ("INT8", -11, -11, 0, True),  # the very bits of poison
        ("FP8_E4M3", 1.75, 1.7, 0.1, True),
        ("FP8_E5M2", 1.75, 1.5, 0.1, False),
        ("BOOLEAN", 1, 1, 0, True),
    ],
)
def test_what_the_device_takes_as_agreement(dtype, found, value, bound, right):
    probes = Probes(CPU, 1)
    buffer = GuardedBuffer(probes, Tensor(0, "y", dtype, (1,), (1,)), OUTPUT_POISON)
    buffer.write(np.array([found], numpy_dtype(dtype)))
    expectation = Expectation(CPU, dtype, (np.float32([value]), np.float32([bound])))
    probes.inspect(buffer.elements, buffer.poison, expectation)
    (tally,) = probes.collect()
    assert (tally.wrong, tally.unwritten) == (not right, 0)


def test_an_unwritten_element_does_not_pass_for_an_expected_nan():
    graph = copy_graph()
    harness = Harness(TrialProblem.prepare(graph, inputs={0: np.full((4, 5), NAN)}), CPU)
    assert harness.check(recipe(graph)).status == "verified"
    assert harness.check(recipe(graph, "HALF_WRITTEN")).status == "unwritten"


def test_without_a_reference_memory_is_still_watched():
    graph = copy_graph("GEN_INDEX")
    harness = Harness(TrialProblem.prepare(graph), CPU)
    outcome = harness.check(recipe(graph, "WRONG_VALUE"))
    assert outcome
    assert outcome.status == "unverified"
    assert outcome.message == "the reference does not cover pointwise GEN_INDEX without an axis"
    assert harness.check(recipe(graph, "HALF_WRITTEN")).status == "unwritten"
    assert harness.check(recipe(graph, "INTO_A_GAP")).status == "out_of_bounds"
    assert harness.problem.max_error(harness.outputs()) is None


def test_a_fault_far_into_a_channels_last_tensor_is_named_by_its_logical_place():
    builder = GraphBuilder()
    builder.output(builder.relu(builder.tensor("x", (3, 5, 40, 41), layout="nhwc")), "y")
    graph = builder.build()
    harness = Harness(TrialProblem.prepare(graph), CPU)
    y = np.maximum(harness.problem.inputs[0], 0)
    y[((2 * 40 + 7) * 41 + 9) * 5 + 4] = -1

    harness._outputs[1].fill_with_poison()
    harness._outputs[1].write(y)
    assert '1 of 24600 elements of "y" are wrong: [2, 4, 7, 9] is -1' in harness._judge().message


def test_outputs_come_back_in_logical_shape():
    graph = copy_graph()
    x = np.arange(20.0).reshape(4, 5)
    harness = Harness(TrialProblem.prepare(graph, inputs={0: x}), CPU)
    harness.check(recipe(graph, "WRONG_VALUE"))
    np.testing.assert_allclose(harness.outputs()[1], x, rtol=2e-4)
    assert harness.problem.max_error(harness.outputs()) == pytest.approx(11e-4, rel=0.01)


def test_a_recipe_for_another_graph_is_refused():
    with pytest.raises(UkdError, match="another graph"):
        Harness(TrialProblem.prepare(copy_graph()), CPU).check(Recipe("e", "k", copy_graph("ABS"), ()))


def test_a_hopeless_kernel_is_launched_once(monkeypatch):
    graph = copy_graph()
    harness, launches = Harness(TrialProblem.prepare(graph), CPU), []

    def scripted_time(enqueue, repeats):
        enqueue(0)
        launches.append(repeats)
        return 1500.0

    monkeypatch.setattr(CPU, "time", scripted_time)
    assert harness.check(recipe(graph), in_place=False)
    timing = harness.time(recipe(graph), best_us=5)
    assert (timing.cut_off, timing.time_us, launches) == (True, 1500, [1])
    assert not harness.time(recipe(graph), best_us=500).cut_off


def test_a_cold_start_is_left_out_of_the_time(monkeypatch):
    graph = copy_graph()
    times = iter([90.0, 30.0, 10.0, 10.0, 9.0, 10.0, 11.0, 10.0, 10.0])
    monkeypatch.setattr(CPU, "time", lambda enqueue, repeats: next(times))
    timing = Harness(TrialProblem.prepare(graph), CPU).time(recipe(graph))
    assert (timing.time_us, timing.min_us, timing.iterations) == (10, 9, 100)
    assert timing.stddev_us == pytest.approx(0.5**0.5)


@pytest.mark.parametrize(("alignment", "remainder"), [(16, 0), (8, 8)])
def test_a_kernel_is_timed_on_the_same_data_where_an_allocator_would_put_it(monkeypatch, alignment, remainder):
    graph, launches = copy_graph(alignment=alignment), []
    harness, (x,) = Harness(TrialProblem.prepare(graph), CPU), graph.inputs
    assert harness.check(recipe(graph))
    monkeypatch.setattr(harness.plan(recipe(graph)), "launch", lambda addresses, *_: launches.append(addresses))
    harness.time(recipe(graph))
    (address,) = {addresses[x.uid] for addresses in launches}
    assert address % (2 * remainder or 256) == remainder
    assert ctypes.c_float.from_address(address).value == harness.problem.inputs[x.uid][0]


def relu_graph(dims, dtype="FLOAT", **options):
    builder = GraphBuilder(dtype=dtype)
    builder.output(builder.relu(builder.tensor("x", dims, **options), upper_clip=6), "y", layout="contiguous")
    return builder.build()


def test_inputs_follow_the_seed_and_reach_both_clips():
    first, again, other = (TrialProblem.prepare(relu_graph((99,)), seed=seed).inputs[0] for seed in (1, 1, -2))
    assert first.tobytes() == again.tobytes() != other.tobytes()
    assert first.min() < 0 < 6 < first.max() < INF
    special = TrialProblem.prepare(relu_graph((99,)), data="special").inputs[0]
    assert (np.isnan(special).sum(), np.isinf(special).sum()) == (1, 2)


def test_elements_that_share_an_address_share_a_value():
    graph = relu_graph((3, 3), strides=(1, 1))
    x = TrialProblem.prepare(graph).inputs[0].reshape(3, 3)
    assert x[0, 2] == x[1, 1] == x[2, 0] != x[0, 1]
    with pytest.raises(UkdError, match="share memory"):
        TrialProblem.prepare(graph, inputs={0: np.arange(9).reshape(3, 3)})


@pytest.mark.parametrize(
    ("graph", "given", "message"),
    [
        (relu_graph((2, 3)), np.zeros((3, 2)), r"has dims \[2, 3\], but its array has \[3, 2\]"),
        (relu_graph((1,)), np.array(["a"]), "needs real numbers"),
        (relu_graph((1,)), np.array([1j]), "needs real numbers"),
        (relu_graph((1,), "INT8"), np.array([300]), "cannot hold"),
        (relu_graph((2**20, 2**20)), None, "a checked run takes at most"),
        (relu_graph((2,), "INT4"), None, "whose type is INT4"),
        (relu_graph((2,), strides=(-1,)), None, "negative stride"),
    ],
)
def test_problems_that_cannot_be_made(graph, given, message):
    with pytest.raises(UkdError, match=message):
        TrialProblem.prepare(graph, inputs=None if given is None else {0: given})
