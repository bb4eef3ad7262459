"""The whole loop, with real kernels on the cpu."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ingestor import Library
from tests.ingestor.authoring import negation
from tests.ingestor.backends.test_processes import wait_for
from uhd.timings.table import read_timings
from umd import Graph, GraphBuilder


def test_the_trained_folder_picks_the_faster_kernel(engine, tune, ukd, tmp_path):
    engine.offer("slow_if_odd", "slow_if_even")
    engine.kdp["let"]["suits"] = {"%": [{"+": ["$y.numel", "$kernel.mode"]}, 2]}
    engine.pose(*range(10, 26))
    summary = tune()
    assert (summary["measured"], summary["kernels_measured"], summary["failures"]) == (16, 32, [])
    assert summary["reports"][0]["quality"]["model"]["top1"] == 1

    def picks(folder):
        library = Library(folder, engine.folder, builtin=False)
        assert not library.diagnostics
        return [library.select(negation((size,))).best.kernel for size in (7, 30)]

    assert picks(engine.output) == ["slow_if_even", "slow_if_odd"]
    assert {path.name for path in engine.output.glob("*.*")} == {
        *map(os.path.basename, summary["reports"][0]["files"]),
        "timings.csv",
        ".autotune",
    }
    row = engine.rows()[0]
    assert (row["kernel.block"], row["let.odd"]) == ("32", str(int(row["x.dims[0]"]) % 2))
    assert 0 < float(row["minTimeMs"]) <= float(row["avgTimeMs"])
    assert int(row["iters"]) > 1

    table = shutil.copy(summary["table"], tmp_path / "elsewhere.csv")
    assert ukd("train", table, "-d", engine.folder, "-o", tmp_path / "again")[0] == 0
    assert picks(tmp_path / "again") == ["slow_if_even", "slow_if_odd"]


def test_the_model_ranks_a_kernel_that_failed_last(engine, tune):
    engine.offer("first_half", "slow_if_odd", "slow_if_even")
    engine.kernels.append(engine.kernel("unbuilt", block=64, mode=0))
    engine.kernels[-1]["kernel_source"]["entry"] = "missing"
    engine.pose(*range(10, 14))
    assert sorted(tune(status=1)["reports"][0]["ranked_last"]) == ["first_half", "unbuilt"]
    library = Library(engine.output, engine.folder, builtin=False)
    for size in (1, 11, 500):
        assert {each.kernel for each in library.select(negation((size,))).candidates[2:]} == {"first_half", "unbuilt"}


def test_problems_span_the_built_in_engines(ukd, tmp_path, monkeypatch):
    # Its many kernels would each be compiled.
    monkeypatch.setenv("UKD_DISABLE", "gemm")
    (tmp_path / "shapes.csv").write_text("n,c,h,w,k,r,s,bias,relu\n1,2,4,4,2,2,2,1,1\n")
    builder = GraphBuilder()
    builder.output(builder.relu(builder.tensor("x", (5, 3), strides=(4, 1))), "y")
    builder.build().save(tmp_path / "relu.fb")
    negation().save(tmp_path / "unserved.json")
    problems = [tmp_path / name for name in ("shapes.csv", "relu.fb", "unserved.json")]
    status, printed = ukd("autotune", *problems, "-o", tmp_path / "out", "--no-train")
    assert status == 0
    assert "on 2 problems" in printed
    assert "`ukd coverage` says why:\n  unserved" in printed
    assert "failed" not in printed
    for name, benchmark in (("ukd:conv_fwd", "shapes/1x2x4x4_k2x2x2_float_nchw_bias_relu"), ("ukd:relu", "relu")):
        assert set(read_timings([tmp_path / "out" / "timings.csv"], name).benchmark) == {benchmark}


def test_each_bad_kernel_is_recorded_and_the_run_goes_on(engine, tune):
    engine.offer("first_half", "second_half", "crashes", "overruns", "hangs", "right", "slow_if_even")
    engine.kernels.append(engine.kernel("unbuilt", block=64, mode=0))
    engine.kernels[-1]["kernel_source"]["entry"] = "missing"
    engine.pose(10)
    summary = tune("--no-train", "--timeout", 1, status=1)
    verdicts = {row["kernel"]: row["validation"].partition(":")[0] for row in engine.rows()}
    assert verdicts == {
        **dict.fromkeys(("first_half", "second_half"), "unwritten"),
        **dict.fromkeys(("right", "slow_if_even"), "verified"),
        "crashes": "crash",
        "overruns": "out_of_bounds",
        "hangs": "hang",
        "unbuilt": "refused",
    }
    assert read_timings([Path(summary["table"])]).kernel == ["right", "slow_if_even"]
    assert len(summary["failures"]) == 6
    assert Graph.load(summary["failures"][0]["graph"]) == negation((10,))
    assert tune("--no-train", status=1)["kernels_measured"] == 0


def test_a_kernel_that_is_wrong_on_hard_data_fails_unless_it_is_relaxed(engine, tune):
    engine.offer("hides_nan", "right")
    engine.pose(*range(10, 15))
    (failure,) = tune("--no-train", status=1)["failures"]
    assert (failure["kernel"], failure["problems"]) == ("hides_nan", 1)
    assert failure["reason"].startswith("wrong: on special data, ")
    engine.kdp["relaxations"] = ["finite"]
    assert tune("--no-train", "--allow", "finite")["failures"] == []


def test_a_hopeless_kernel_is_launched_once(engine, tune):
    engine.offer("right", "hopeless")
    engine.pose(10)
    tune("--no-train")
    assert [(row["cut_off"], row["iters"] == "1") for row in engine.rows()] == [("False", False), ("True", True)]


def test_a_problem_that_cannot_be_tried_is_skipped(engine, tune):
    engine.offer("right")
    engine.pose(10, 2**29)
    summary = tune("--no-train", status=1)
    assert summary["measured"] == 1
    assert "a checked run takes at most" in summary["skipped"][f"problems/{2**29}"]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "kill -9"])
def test_an_interrupted_run_resumes(engine, tune, ukd, ending):
    engine.offer("right", "slow_if_odd", "hangs")
    engine.pose(10, 11)
    # With no hard data to wait for, each row is written at once.
    engine.kdp["relaxations"] = ["finite", "narrow"]
    allow = ("--allow", "finite", "--allow", "narrow")
    command = [sys.executable, "-m", "ingestor.cli", *engine.command("-j", 1, "--timeout", 600, *allow)]
    journal = engine.output / ".autotune" / "journal"
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, preexec_fn=_hear_interrupts
    ) as process:
        try:
            while not (journal.exists() and journal.read_text().count("}") == 2):
                assert process.poll() is None, process.stdout.read()
                time.sleep(0.02)
            finished = [json.loads(line) for line in journal.read_text().split("\n")[1:]]
            status, printed = ukd(*engine.command())
            assert (status, "another ukd autotune is at work here" in printed) == (2, True)
            process.send_signal(ending)
            # The pipe closes only once the hanging worker and the compilers have ended too.
            printed = process.communicate(timeout=60)[0]
        finally:
            process.kill()
    if ending == signal.SIGINT:
        assert (process.returncode, len(engine.rows())) == (130, 2)
        assert "Stopped with 2 problems left" in printed
    assert "Traceback" not in printed
    assert wait_for(lambda: not list(engine.output.glob(".autotune/scratch/*")))

    engine.offer("right", "slow_if_odd")
    assert tune("--no-train", *allow)["kernels_measured"] == 2
    assert [float(row["avgTimeMs"]) for row in engine.rows()[:2]] == [row["avgTimeMs"] for row in finished]
    assert [path.name for path in (engine.output / ".autotune").iterdir()] == ["written"]


def _hear_interrupts():
    """A shell starts background jobs with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--budget", "0"], "--budget must be above 0"),
        (["--timeout", "nan"], "--timeout must be above 0"),
        (["--engine", "test:nag"], 'did you mean "test:neg"?'),
        (["--device", "gfx942"], "gfx942 is only imitated here"),
        (["--dtype", "flaot"], 'did you mean "FLOAT"?'),
        (["--hold-out", "vgg/*"], 'no benchmark matches "vgg/*"'),
        (["--ray", "auto", "--device", "cuda:1"], "the only --device that it takes is cpu"),
    ],
)
def test_bad_options_are_refused(engine, ukd, options, message):
    engine.offer("right")
    engine.pose(10)
    status, printed = ukd(*engine.command(*options))
    assert (status, message in printed) == (2, True), printed
