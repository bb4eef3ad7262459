"""The cpu back end finds races on shared memory, and varies the order of threads and blocks."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

from ingestor.backends import DeviceError, find_device
from ingestor.recipe import Source
from tests.ingestor.backends.launching import run

RACES = Path(__file__).with_name("races.hip")

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="races are looked for on Linux only")


def run_case(name, case, seed=0):
    device = find_device(name)
    with device.finding_races(seed):
        arrays = np.int32([case]), np.zeros(256, np.int32)
        return run(device, Source(RACES, "cases"), *arrays, block=(128, 1, 1), shared=2048)[1][128:].tolist()


def marked(mark):
    return {number for number, line in enumerate(RACES.read_text().splitlines(), 1) if line.endswith(f"// {mark}")}


@pytest.mark.parametrize("name", ["cpu", "gfx942"])
@pytest.mark.parametrize("case", range(9))
def test_a_race_is_an_error_with_both_lines(name, case):
    for seed in range(2):
        with pytest.raises(DeviceError, match=f"^{name}: cases: a race on shared memory in block") as raised:
            run_case(name, case, seed)
        lines = set(map(int, re.findall(r"races\.hip:(\d+)", str(raised.value))))
        assert lines - marked("put") == marked(case), raised.value


@pytest.mark.parametrize("name", ["cpu", "gfx942"])
@pytest.mark.parametrize("case", range(20, 26))
def test_accesses_that_are_in_order_pass(name, case):
    for seed in range(4):
        assert run_case(name, case, seed) == list(range(128))


@pytest.mark.parametrize(("right", "wrong"), [(("gfx942", 30), ("cpu", 30)), (("cpu", 31), ("cpu", 32))])
def test_a_meeting_orders_only_the_lanes_that_take_part(right, wrong):
    assert run_case(*right) == list(range(128))
    with pytest.raises(DeviceError, match="a race"):
        run_case(*wrong)


def test_a_plain_launch_looks_for_no_race():
    arrays = np.int32([2]), np.ones(256, np.int32)
    assert not run(find_device("cpu"), Source(RACES, "cases"), *arrays, block=(128, 1, 1), shared=2048)[1][128:].any()


def test_the_seed_picks_the_order_and_every_thread_runs_once():
    device = find_device("cpu")

    def turns():
        arrays = np.zeros(1, np.int32), np.zeros((12, 70), np.int32)
        return run(device, Source(RACES, "order"), *arrays, grid=(3, 2, 2), block=(70, 1, 1))[1]

    orders = []
    for seed in (0, 0, *range(1, 9)):
        with device.finding_races(seed):
            orders.append(turns())
        assert sorted(orders[-1].flat) == list(range(840))
    assert (orders[0] == orders[1]).all()
    assert len({tuple(order[:, 0] // 70) for order in orders}) > 4
    assert len({tuple(order[0] % 70) for order in orders}) == 9
    assert turns().ravel().tolist() == list(range(840))
