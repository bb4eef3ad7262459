from contextlib import closing

import pytest

from ingestor import Library
from ingestor.trial import Harness, TrialProblem
from ingestor.trial.worker import Worker
from tests.ingestor.trial.faulty import FINDINGS, copy_graph, recipe
from tests.kernels.elementwise.cases import CASES, MORE_CASES, check_every_kernel, operand, relu_graph

LIBRARY = Library()


@pytest.mark.parametrize("name", CASES | MORE_CASES)
def test_every_kernel_is_right(gpu, name):
    check_every_kernel(LIBRARY, (CASES | MORE_CASES)[name], gpu)


def test_offsets_past_32_bits(gpu):
    graph = relu_graph(operand((3, 1), "HALF", strides=(2**31, 1)))
    assert all("index_bits=64" in kernel for kernel in check_every_kernel(LIBRARY, graph, gpu))


@pytest.mark.parametrize(("fault", "status", "message"), FINDINGS)
def test_the_harness_finds_each_fault(gpu, fault, status, message):
    outcome = Harness(TrialProblem.prepare(copy_graph()), gpu).check(recipe(copy_graph(), fault))
    assert outcome.status == status
    assert message in outcome.message


def test_the_worker_outlives_a_sticky_error_and_a_hang(gpu):
    graph = copy_graph()
    with closing(Worker(gpu.name, timeout=0.5)) as worker:
        worker.load(TrialProblem.prepare(graph))
        assert worker.attempt(recipe(graph, "WILD_WRITE")).status in ("fault", "crash")
        assert worker.attempt(recipe(graph, "HANGS")).status == "hang"
        assert worker.attempt(recipe(graph), timed=True).timing.time_us > 0
