"""The order of the work, the budget, lost pools and cold devices, on clocks and devices that are pretended."""

import threading
from collections import Counter, namedtuple
from concurrent.futures import CancelledError, ThreadPoolExecutor
from itertools import count
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from ingestor.autotune import scheduler, tuning
from ingestor.backends import find_device
from ingestor.cli import autotune, progress
from ingestor.problems.convolutions import Convolution
from ingestor.problems.reading import Problems
from ingestor.trial import Outcome, Timing
from ingestor.trial.comparing import measure_recipes
from ingestor.trial.pool import Job, WorkerPool, _Allowance
from tests.ingestor.authoring import negation
from tests.ingestor.autotune.tunable import Tunable

Device = namedtuple("Device", "name product")


def test_the_budget_ends_the_run_after_whole_problems(engine, tune, pool, monkeypatch):
    engine.offer("right", "slow_if_odd", "slow_if_even")
    engine.pose(*range(10, 60))
    clock = SimpleNamespace(now=scheduler.time.monotonic())
    started, record = clock.now, scheduler.Scheduler._record

    def record_slowly(*arguments):
        clock.now += 0.7
        record(*arguments)

    monkeypatch.setattr(scheduler, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(scheduler.Scheduler, "_record", record_slowly)
    pool.slots = 1
    summary = tune("--no-train", "--budget", 60)
    assert 57 <= clock.now - started <= 60
    assert (summary["measured"], summary["left"]) == (28, 22)
    sizes = Counter(int(row["x.numel"]) for row in engine.rows())
    assert set(sizes.values()) == {3}
    # Each fifth of the list has its share.
    assert len({size // 10 for size in sizes}) == 5
    assert tune("--no-train")["measured"] == 22


def test_a_row_becomes_a_graph_only_when_its_turn_comes(ukd, pool, monkeypatch, tmp_path):
    (tmp_path / "rows.csv").write_text("n,c,h,w,k,r,s\n" + "".join(f"{n},2,4,4,2,1,1\n" for n in range(1, 1001)))
    clock, build = SimpleNamespace(now=scheduler.time.monotonic(), built=0), Convolution.graph

    def build_slowly(convolution):
        clock.now, clock.built = clock.now + 10, clock.built + 1
        return build(convolution)

    monkeypatch.setattr(scheduler, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(Convolution, "graph", build_slowly)
    timed = Outcome("verified", timing=Timing(10, 10))
    pool.slots, pool.measure = 1, lambda job: [(key, timed) for key in job.recipes]
    status, printed = ukd("autotune", tmp_path / "rows.csv", "-o", tmp_path / "out", "--no-train", "--budget", 95)
    assert (status, clock.built, "on 9 problems" in printed, "991 problems left" in printed) == (0, 10, True, True)


def test_a_row_and_a_file_with_one_graph_are_measured_once(ukd, pool, tmp_path):
    (tmp_path / "rows.csv").write_text("n,c,h,w,k,r,s\n1,2,4,4,2,1,1\n")
    (benchmark,) = Problems([str(tmp_path / "rows.csv")]).benchmarks.values()
    benchmark.graph.save(tmp_path / "same.fb")
    pool.measure = lambda job: [(key, Outcome("verified", timing=Timing(10, 10))) for key in job.recipes]
    printed = ukd("autotune", tmp_path / "rows.csv", tmp_path / "same.fb", "-o", tmp_path / "out", "--no-train")[1]
    assert "on 1 problem." in printed


def test_the_budget_does_not_wait_for_a_kernel_that_hangs(engine, tune):
    engine.offer("hangs")
    engine.pose(10)
    summary = tune("--no-train", "--budget", 1.5, "--timeout", 3600, status=1)
    assert (summary["left"], summary["failures"]) == (1, [])


def test_a_budget_that_is_too_short_is_kept_all_the_same(engine, ukd, pool):
    engine.offer("right", "slow_if_odd")
    engine.pose(10, 11, 12)
    status, printed = ukd(*engine.command("--budget", 1e-6))
    assert (status, pool.jobs, "3 problems left" in printed, "too short" in printed) == (1, [], True, True)


@pytest.mark.parametrize("first_ending", ["wrong", "unverified", "refused", "stopped"])
def test_nothing_is_verified_before_its_hard_data(engine, monkeypatch, first_ending):
    """The first job holds the kernel to hard data. The second ends meanwhile, and takes over if it must."""
    engine.offer("right")
    first, second = (
        Job({0: engine.library().select(negation((size,))).best.recipe()}, held={0: ["special"]}) for size in (10, 11)
    )
    has_begun, is_overtaken, log = threading.Event(), threading.Event(), []

    def measure(job, held):
        yield 0, Outcome(first_ending if job is first and first_ending in ("unverified", "refused") else "verified")
        if job is first:
            has_begun.set()
            is_overtaken.wait()
            if first_ending == "stopped":
                raise CancelledError
            if first_ending == "wrong":
                yield 0, Outcome("wrong")
        elif held:
            log.append("hard data")
        is_overtaken.set()

    with WorkerPool(["cpu"], 1) as pool, ThreadPoolExecutor() as threads:
        monkeypatch.setattr(pool, "_measure", measure)
        threads.submit(log.extend, (outcome.status for _, outcome in pool.measure(first)))
        has_begun.wait()
        log.extend(outcome.status for _, outcome in pool.measure(second))
    before = {"wrong": ["wrong"], "unverified": ["unverified", "hard data"], "stopped": ["hard data"]}
    before["refused"] = ["refused", "hard data"]
    assert log == [*before[first_ending], "verified"]


@pytest.mark.parametrize(("difference", "checks"), [("size", 1), ("kinds of data", 2), ("kernel", 2)])
def test_hard_data_is_skipped_only_where_the_same_kernel_has_met_it(engine, tune, monkeypatch, difference, checks):
    """Two elements have no place for NaN and both infinities. Two kernels may have one name."""
    engine.offer("right")
    engine.pose(2 if difference == "kinds of data" else 10, 11)
    if difference == "kernel":
        engine.offer("right", "first_half")
        engine.kernels[1]["name"] = "right"
        engine.clauses.append({"==": ["$kernel.mode", {"%": ["$y.numel", 2]}]})
    held_to = []

    def measure(pool, job, held):
        held_to.extend(held.values())
        return ((key, Outcome("verified", timing=Timing(1, 1))) for key in job.recipes)

    monkeypatch.setattr(WorkerPool, "_measure", measure)
    assert tune("--no-train")["measured"] == 2
    assert len(held_to) == checks and any("special" in kinds for kinds in held_to)


def test_engines_take_turns(engine, tune, pool, tmp_path):
    other = Tunable(tmp_path / "other", "test:abs")
    other.clauses[1] = {"==": ["$neg.operation", "ABS"]}
    for each in (engine, other):
        each.offer("right")
    engine.pose(*range(10, 30))
    for size in (1, 2):
        negation((size,), operation="ABS").save(engine.problems / f"abs{size}.json")
    pool.slots = 1
    tune("--no-train", "-d", other.write())
    assert Counter(job.recipes[0].engine for job in pool.jobs[:4]) == {"test:neg": 2, "test:abs": 2}


@pytest.mark.parametrize(("losses", "skipped"), [(2, {}), (3, {"problems/10": "gone"})])
def test_a_lost_job_is_tried_again_but_not_for_ever(engine, tune, pool, monkeypatch, losses, skipped):
    engine.offer("right")
    engine.pose(10)
    calls, measure = count(), pool.measure

    def unreliable(job):
        if next(calls) < losses:
            raise CancelledError("gone")
        return measure(job)

    monkeypatch.setattr(pool, "measure", unreliable)
    assert tune("--no-train", status=len(skipped))["skipped"] == skipped


def test_every_gpu_is_used_and_each_kind_gets_a_pool(monkeypatch, tmp_path):
    devices = [Device(f"cuda:{number}", product) for number, product in enumerate(("A100", "H100", "A100"))]
    monkeypatch.delenv("UKD_DEVICE")
    monkeypatch.setattr(tuning, "list_devices", lambda: [*devices, find_device("cpu")])
    monkeypatch.setattr(tuning, "WorkerPool", lambda *given: SimpleNamespace(given=given[:2], close=list))
    with tuning.open_pools([], None, 16, None, tmp_path) as pools:
        assert [pool.given for pool in pools] == [(["cuda:0", "cuda:2"], 8), (["cuda:1"], 8)]


def test_a_kernel_that_hangs_holds_up_only_its_own_device(engine, tmp_path):
    engine.offer("hangs", "right")
    hangs, right = (candidate.recipe() for candidate in engine.library().select(negation()).candidates)
    pool = WorkerPool(["cpu", "cpu"], 1, tmp_path, timeout=3600)
    stuck = pool.measure(Job({0: right, 1: hangs}))
    assert next(stuck)[1].timing
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(next, stuck)
        try:
            assert dict(pool.measure(Job({0: right})))[0].timing
        finally:
            pool.close()
    assert isinstance(waiting.exception(), CancelledError)
    assert not list(tmp_path.glob("ukd-*"))


def test_problems_wait_for_room_and_a_huge_one_goes_alone():
    allowance, entered = _Allowance(10), threading.Event()

    def huge():
        with allowance.taken(1000):
            entered.set()

    with allowance.taken(6), allowance.taken(4):
        threading.Thread(target=huge).start()
        assert not entered.wait(0.05)
    assert entered.wait(30)


@pytest.mark.parametrize("cold", [(), (3,), (3, 2, 1.1)])
def test_one_kernel_timed_first_and_last_gets_one_time(cold):
    slowdowns, attempts = iter(cold), []

    def attempt(time_us, best_us):
        attempts.append(time_us)
        return Outcome("verified", timing=Timing(time_us * next(slowdowns, 1), time_us, 0.1, 50))

    kernels = dict(enumerate((10, 14, 12, 20, 10)))
    assert {key: outcome.timing.time_us for key, outcome in measure_recipes(attempt, kernels)} == kernels
    assert len(attempts) == len(kernels) + len(cold) + 1


def test_a_kernel_that_fails_when_it_is_timed_again_has_failed():
    passed = Outcome("verified", timing=Timing(10, 10, 0.1, 50))
    outcomes = iter([passed, replace(passed, status="wrong", timing=None)])
    assert dict(measure_recipes(lambda *_: next(outcomes), {0: None}))[0].status == "wrong"


def test_progress_shows_the_time_left(monkeypatch, capsys):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    for module in (autotune, progress):
        monkeypatch.setattr(module, "time", clock)
    counts = {"problems_measured": 5, "problems_left": 45, "kernels_measured": 100, "kernels_left": 900}
    with progress.Display() as display:
        for clock.now in (20, 21, 590):
            autotune.show_progress(display, 600, SimpleNamespace(**counts, kernels_failed=2, skipped={}))
    line = "5 of 50 problems, 100 of 1,000 kernels, 2 failed, {} left\n"
    assert capsys.readouterr().err == line.format("0:03:00") + line.format("0:00:10")
