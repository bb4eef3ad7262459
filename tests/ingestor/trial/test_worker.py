import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from ingestor.trial import TrialProblem
from ingestor.trial.worker import Worker, _check
from tests.ingestor.trial.faulty import copy_graph, recipe
from umd.files.errors import UkdError

GRAPH = copy_graph(alignment=4)


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    saved = tmp_path_factory.mktemp("problems") / "copy"
    TrialProblem.prepare(GRAPH).save(saved)
    with closing(Worker("cpu")) as worker:
        worker.load(saved)
        yield worker


@pytest.mark.parametrize(
    ("arguments", "statuses", "message"),
    [
        (["WILD_WRITE"], ("crash", "fault"), ""),
        (["ASSUMES_ALIGNMENT"], ("fault",), "align"),
        (["PAST_THE_END"], ("out_of_bounds",), "past the end"),
        (["NONE", "no_such_entry"], ("refused",), "no_such_entry"),
        (["PRINTS"], ("verified",), ""),
    ],
)
def test_the_run_goes_on_whatever_a_kernel_does(worker, arguments, statuses, message):
    outcome = worker.attempt(recipe(GRAPH, *arguments), timed=True)
    assert outcome.status in statuses
    assert message in outcome.message
    assert (outcome.timing is not None) == bool(outcome)
    assert worker.attempt(recipe(GRAPH)).status == "verified"


def test_checks_of_a_kernel_that_has_run_take_one_call_and_miss_nothing(monkeypatch):
    problem, negation = TrialProblem.prepare(GRAPH), TrialProblem.prepare(copy_graph("NEG"))
    with closing(Worker("cpu")) as worker:
        assert worker.check(problem, recipe(GRAPH)).status == "verified"
        with monkeypatch.context() as patched:
            patched.delattr(Worker, "load")
            assert worker.check(problem, recipe(GRAPH, "WRONG_VALUE")).status == "wrong"
            assert worker.check(negation, recipe(negation.graph)).status == "wrong"
            assert worker.check(problem, recipe(GRAPH)).status == "verified"
            assert worker.check(problem, recipe(GRAPH, "HANGS"), timeout=0.2).status == "hang"
        assert worker.check(problem, recipe(GRAPH)).status == "verified"


def test_a_killed_worker_is_a_crash_and_restarts(worker):
    os.kill(worker.start().pid, signal.SIGKILL)
    assert worker.attempt_once(recipe(GRAPH)).message == "crashed: Killed"
    assert worker.attempt(recipe(GRAPH))


def test_a_kernel_is_not_blamed_for_one_kill(worker):
    os.kill(worker.start().pid, signal.SIGKILL)
    assert worker.attempt(recipe(GRAPH)).status == "verified"


def test_a_hang_is_ended_and_the_next_kernel_runs():
    x = np.arange(20.0).reshape(4, 5)
    with closing(Worker("cpu", timeout=1)) as worker:
        worker.load(TrialProblem.prepare(GRAPH, inputs={0: x}))
        outcome = worker.attempt(recipe(GRAPH, "HANGS"))
        assert (outcome.status, outcome.message) == ("hang", "did not finish in 1 s")
        assert worker.attempt(recipe(GRAPH))
        np.testing.assert_array_equal(worker.outputs()[1], x)


def test_time_without_the_processor_is_no_hang(worker):
    assert worker.attempt(recipe(GRAPH))
    process = worker.start()
    process.send_signal(signal.SIGSTOP)
    threading.Timer(0.4, process.send_signal, [signal.SIGCONT]).start()
    assert worker._launch(0.3, _check, False).status == "verified"


def test_a_missing_device_is_an_error_and_not_an_outcome():
    with closing(Worker("gfx94z")) as worker, pytest.raises(UkdError, match="is not cpu, hip"):
        worker.load(TrialProblem.prepare(GRAPH))


UNGUARDED_SCRIPT = """
import sys
sys.path.insert(0, sys.argv[1])
from ingestor.trial import TrialProblem
from ingestor.trial.worker import Worker
from tests.ingestor.trial.faulty import copy_graph, recipe

graph = copy_graph()
worker = Worker("cpu", timeout=600)
worker.load(TrialProblem.prepare(graph))
print(worker.attempt(recipe(graph)).status, flush=True)
worker.attempt(recipe(graph, "HANGS"))
"""


def test_a_script_needs_no_main_guard_and_its_worker_dies_with_it(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(UNGUARDED_SCRIPT)
    command = [sys.executable, script, Path(__file__).parents[3]]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as parent:
        assert parent.stdout.readline() == "verified\n"
        time.sleep(0.2)
        parent.kill()
        # The worker holds the other end of stderr, so this returns only once it is gone too.
        assert parent.communicate(timeout=60) == ("", "")
