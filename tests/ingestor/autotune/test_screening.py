"""Leaving sure losers untimed, on a device that is pretended."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from ingestor import Library
from ingestor.autotune import screens
from ingestor.backends.child import Child
from ingestor.trial import Outcome, Timing
from tests.ingestor.authoring import negation
from uhd.errors import TrainingError

SIZES = range(100, 180)
SLOW = [f"slow{mode}" for mode in range(2, 6)]


def microseconds(kernel, size):
    if kernel in ("even", "odd"):
        return 10 if (kernel == "odd") == size % 2 else 11
    return {"rough": 2, "rougher": 3, "new": 5}.get(kernel, 40)


class Awaited(ThreadPoolExecutor):
    """A pretended device is so fast that it would be done before the first model."""

    def submit(self, *arguments):
        wait([future := super().submit(*arguments)])
        return future


@pytest.fixture(autouse=True)
def _tunable(engine, pool, monkeypatch, request):
    def measure(job):
        for key, recipe in job.recipes.items():
            time = microseconds(recipe.kernel, recipe.graph.inputs[0].numel)
            yield (
                key,
                Outcome("fault") if recipe.kernel == "broken" else Outcome("verified", timing=Timing(time, time, 0.1)),
            )

    engine.kernels[:] = [engine.kernel(name, block=32, mode=mode) for mode, name in enumerate(["even", "odd", *SLOW])]
    engine.pose(*SIZES)
    pool.slots, pool.measure = 1, measure
    monkeypatch.setattr(screens, "ThreadPoolExecutor", Awaited)
    if "child" not in request.node.name:
        monkeypatch.setattr(Child, "call", lambda child, seconds, function, *arguments: function(*arguments))


def tried(engine):
    return Counter(row["kernel"] for row in engine.rows() if not row["validation"].startswith("untimed"))


def test_sure_losers_are_left_out_for_good_by_a_model_from_a_child_unless_all_are_asked_for(engine, tune):
    summary = tune("--no-train")
    counts, whole = tried(engine), {row["benchmark"] for row in engine.rows() if row["screened"] == "False"}
    assert counts == {"even": 80, "odd": 80} | dict.fromkeys(SLOW, len(whole))
    assert 24 < len(whole) < 40
    assert (summary["measured"], summary["kernels_untimed"], summary["failures"]) == (80, 4 * (80 - len(whole)), [])

    before, summary = engine.rows(), tune()
    (report,) = summary["reports"]
    assert (summary["kernels_measured"], summary["reused"]) == (0, 80)
    assert engine.rows() == before
    assert (report["held_out"], report["screened"], report["ranked_last"]) == (len(whole), 80 - len(whole), [])

    assert tune("--no-train", "--time-all")["kernels_measured"] == 4 * (80 - len(whole))
    assert {row["screened"] for row in engine.rows()} == {"False"}


def test_exact_kernels_are_timed_and_learnt_though_relaxed_ones_beat_them(engine, tune):
    relaxed = [engine.kernel(name, block=64, mode=mode) for mode, name in enumerate(["rough", "rougher"])]
    engine.add_pack("loose", *relaxed, relaxations=["rough"])
    (report,) = tune("--allow", "rough")["reports"]
    assert tried(engine)["even"] == tried(engine)["odd"] == 80 > tried(engine)["slow2"]
    assert report["quality"]["model"]["top1"] == report["quality"]["model_without_relaxations"]["top1"] == 1
    assert report["never_win"] == ["rougher", *SLOW]
    for allow, winners in (([], ["even", "odd"]), (["rough"], ["rough", "rough"])):
        library = Library(engine.output, engine.folder, builtin=False, allow=allow)
        assert [library.select(negation((size,))).best.kernel for size in (500, 501)] == winners


def test_a_new_kernel_is_explored_though_it_looks_like_a_loser(engine, tune):
    tune("--no-train")
    engine.kernels += [engine.kernel("new", block=32, mode=6), engine.kernel("dud", block=32, mode=7)]
    assert tune("--no-train")["left"] == 0
    assert tried(engine)["new"] == 80 > 50 > tried(engine)["dud"] >= 12


def test_losers_get_another_chance_when_the_winners_go(engine, tune):
    tune("--no-train")
    del engine.kernels[:2]
    tune("--no-train")
    timed = Counter(row["benchmark"] for row in engine.rows() if row["is_valid"] == "True")
    assert len(timed) == 80 and min(timed.values()) >= 2


def test_held_out_problems_are_timed_whole(engine, tune):
    tune("--no-train", "--hold-out", "*0")
    assert {row["screened"] for row in engine.rows() if row["benchmark"].endswith("0")} == {"False"}


def test_a_kernel_that_keeps_faulting_is_given_up_until_it_is_retried(engine, tune):
    engine.kernels.append(engine.kernel("broken", block=64, mode=0))
    assert [each["problems"] for each in tune("--no-train", status=1)["failures"]] == [3]
    assert tune("--no-train", status=1)["kernels_measured"] == 0
    assert tune("--no-train", "--retry-failed", status=1)["kernels_measured"] >= 3


def test_nothing_waits_for_a_model(tune, monkeypatch):
    ended = threading.Event()
    monkeypatch.setattr(screens, "ThreadPoolExecutor", ThreadPoolExecutor)
    monkeypatch.setattr(Child, "call", lambda *_: ended.wait(60))
    summary = tune("--no-train")
    ended.set()
    assert (summary["kernels_measured"], summary["unscreened"]) == (480, None)


def test_without_a_model_everything_is_timed_and_the_user_is_told(tune, monkeypatch):
    def fit(lessons):
        raise TrainingError("training needs LightGBM")

    monkeypatch.setattr(screens.screening, "fit", fit)
    summary = tune("--no-train")
    assert (summary["kernels_measured"], summary["unscreened"]) == (480, "training needs LightGBM")
