"""`Library.plan(graph, measure=k)`"""

import shutil

import numpy as np
import pytest

from ingestor import NoKernelError
from ingestor.backends.cache import cache_folder
from ingestor.trial import winners
from tests.ingestor.authoring import negation
from tests.ingestor.autotune.tunable import MODES
from umd import GraphBuilder
from umd.files.errors import UkdError

ODD = negation((11,))


@pytest.fixture(autouse=True)
def store(monkeypatch, request):
    """Winners of this test alone, beside the binaries that all tests share."""
    name = f"winners-{request.node.name}"
    monkeypatch.setattr(winners, "_WINNERS", winners.DiskCache(name, 1 << 20))
    yield cache_folder() / name
    shutil.rmtree(cache_folder() / name, ignore_errors=True)


@pytest.fixture
def measured(monkeypatch):
    """The kernels that took part each time. The last always wins."""
    kernels = []

    def measure(recipes, device):
        kernels.append([recipe.kernel for recipe in recipes.values()])
        return max(recipes), None

    monkeypatch.setattr(winners, "_measure", measure)
    return kernels


def test_the_fastest_right_kernel_of_the_top_few_wins(engine):
    engine.offer("first_half", "slow_if_odd", "crashes", "slow_if_even", "right")
    plan = engine.library().plan(ODD, measure=4)
    assert plan.kernel == "slow_if_even"
    x, y = np.arange(11, dtype=np.float32), np.zeros(11, np.float32)
    plan.execute({"x": x, "y": y})
    np.testing.assert_array_equal(y, -x)


def test_two_kernels_that_each_write_half_both_fail(engine):
    engine.offer("first_half", "second_half")
    with pytest.raises(UkdError, match=r"failed:\n  first_half: unwritten.*\n  second_half: unwritten"):
        engine.library().plan(ODD, measure=2)


def test_a_kernel_that_is_wrong_on_hard_data_wins_only_with_a_relaxation(engine):
    engine.offer("hides_nan", "slow_if_odd")
    assert engine.library().plan(ODD, measure=2).kernel == "slow_if_odd"
    engine.kdp["relaxations"] = ["narrow", "fast"]
    assert engine.library().plan(ODD, measure=2, allow=["narrow", "fast"]).kernel == "slow_if_odd"
    engine.kdp["relaxations"] = ["finite"]
    assert engine.library().plan(ODD, measure=2, allow=["finite"]).kernel == "hides_nan"


def test_equal_layers_share_a_winner(engine, measured):
    engine.offer("right", "slow_if_odd")
    builder = GraphBuilder()
    builder.output(builder.pointwise("NEG", builder.tensor("input", (11,), uid=70)), "output")
    twin = builder.build()
    assert engine.library().plan(ODD, measure=2).kernel == "slow_if_odd"
    plan = engine.library().plan(twin, measure=2)
    assert (plan.kernel, len(measured)) == ("slow_if_odd", 1)
    x, y = np.arange(11, dtype=np.float32), np.zeros(11, np.float32)
    plan.execute({"input": x, "output": y})
    np.testing.assert_array_equal(y, -x)


def test_a_lone_kernel_is_checked_too(engine):
    engine.offer("zeroes")
    with pytest.raises(UkdError, match="zeroes: wrong"):
        engine.library().plan(ODD, measure=2)


def test_with_no_reference_the_ranking_stands_and_nothing_is_remembered(engine, store):
    engine.serve_a_custom_op()
    engine.offer("first_half", "slow_if_odd", "zeroes")
    with pytest.warns(UserWarning, match="no result was checked: the reference does not cover custom_op"):
        assert engine.library().plan(engine.graph((11,)), measure=3).kernel == "slow_if_odd"
    assert not list(store.glob("*/*"))


def test_a_winner_that_is_not_allowed_does_not_come_back(engine, measured):
    engine.offer("right", "slow_if_odd")
    rough = engine.kernel("rough", block=64, mode=0) | {"priority": -9}
    engine.add_pack("loose", rough, relaxations=["rough"])
    assert engine.library().plan(ODD, measure=3, allow=["rough"]).kernel == "rough"
    assert engine.library().plan(ODD, measure=3).kernel == "slow_if_odd"


def test_the_winner_is_kept_on_disk_for_that_graph(engine, measured, store):
    engine.offer("right", "slow_if_odd")
    assert [engine.library().plan(ODD, measure=2).kernel for _ in range(2)] == ["slow_if_odd"] * 2
    assert len(measured) == 1
    (entry,) = store.glob("*/*")
    entry.write_bytes(entry.read_bytes()[:-3])
    engine.library().plan(ODD, measure=2)
    engine.library().plan(negation((11,), strides=(2,)), measure=2)
    assert len(measured) == 3


def test_a_winner_is_matched_again(engine, measured):
    engine.offer("right", "slow_if_even", "slow_if_odd")
    assert engine.library().plan(ODD, measure=3).kernel == "slow_if_odd"
    engine.clauses.append({"!=": ["$kernel.mode", MODES.index("slow_if_odd")]})
    assert engine.library().plan(ODD, measure=3).kernel == "slow_if_even"
    engine.clauses.append({"<": ["$y.numel", 5]})
    with pytest.raises(NoKernelError):
        engine.library().plan(ODD, measure=3)


def test_a_changed_source_is_measured_again(engine, measured):
    engine.offer("right", "slow_if_odd")
    engine.library().plan(ODD, measure=2)
    engine.source += "// faster\n"
    engine.library().plan(ODD, measure=2)
    assert measured == [["right", "slow_if_odd"]] * 2


@pytest.mark.parametrize("count", [-1, True, 2.5, "3"])
def test_measure_is_a_count(engine, count):
    engine.offer("right")
    with pytest.raises(UkdError, match="how many kernels to time"):
        engine.library().plan(ODD, measure=count)
