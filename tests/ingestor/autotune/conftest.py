import json
import math

import pytest

from ingestor.autotune import tuning
from ingestor.backends import find_device
from ingestor.cli import main
from ingestor.trial import Outcome, Timing
from ingestor.trial.fingerprints import DeviceKind
from tests.ingestor.autotune.tunable import Tunable


@pytest.fixture
def engine(tmp_path):
    return Tunable(tmp_path)


@pytest.fixture
def tune(engine, capsys):
    """Runs `ukd autotune --json` on the engine, and gives what it printed."""

    def run(*options, status=0, problems=None):
        with pytest.raises(SystemExit) as stopped:
            main(engine.command("--json", "-j", 1, *options, problems=problems))
        printed = capsys.readouterr()
        assert stopped.value.code == status, printed
        return json.loads(printed.out)

    return run


class PretendPool:
    """Launches nothing, for tests of what is measured and kept. A kernel takes 10 us and its mode."""

    def __init__(self, *_):
        self.device_kind, self.slots, self.jobs = DeviceKind.of(find_device("cpu")), 2, []

    def measure(self, job):
        self.jobs.append(job)
        for key, recipe in job.recipes.items():
            time_us = 10 + math.pi * recipe.launches[0].arguments[-1].value
            yield key, Outcome("verified", timing=Timing(time_us, time_us, 0.1, 50))

    def close(self):
        pass


@pytest.fixture
def pool(monkeypatch):
    pool = PretendPool()
    monkeypatch.setattr(tuning, "WorkerPool", lambda *_: pool)
    return pool
