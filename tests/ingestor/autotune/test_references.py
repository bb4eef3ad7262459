"""Tuning an op that has no built-in reference."""

from pathlib import Path

import pytest

from ingestor import reference
from ingestor.trial import Outcome, Timing
from tests.ingestor.autotune.tunable import REFERENCE


@pytest.fixture(autouse=True)
def custom(engine, monkeypatch):
    """`--import` runs in this process too, and must leave no reference to other tests."""
    monkeypatch.setattr(reference.evaluation, "_references", dict(reference.evaluation._references))
    engine.serve_a_custom_op()
    engine.offer("slow_if_odd", "slow_if_even", "zeroes")
    engine.pose(10, 11)


def test_unchecked_kernels_are_not_trained_on_until_a_reference_has_checked_them(engine, tune, tmp_path):
    summary = tune(status=1)
    assert (summary["unverified"], summary["reports"]) == (2, [])
    assert not list(engine.output.glob("*.uhd.json"))
    assert tune("--no-train", status=1)["kernels_measured"] == 0
    summary = tune("--allow-unverified")
    assert (summary["kernels_measured"], summary["reused"], len(summary["reports"])) == (0, 2, 1)

    # The problem that is not given again is checked too.
    (tmp_path / "negated.py").write_text(REFERENCE)
    summary = tune("--import", tmp_path / "negated.py", problems=engine.problems / "10.json", status=1)
    assert (summary["kernels_measured"], summary["unverified"]) == (6, 0)
    assert [(each["kernel"], each["problems"]) for each in summary["failures"]] == [("zeroes", 2)]
    assert summary["reports"][0]["ranked_last"] == ["zeroes"]


@pytest.mark.parametrize("status", ["unverified", "wrong"])
def test_a_model_is_retired_when_its_rows_are_in_doubt(engine, tune, pool, status):
    pool.measure = lambda job: [(key, Outcome("unverified", timing=Timing(10 + key, 10))) for key in job.recipes]
    (report,) = tune("--allow-unverified")["reports"]
    model = {Path(file).name: Path(file).read_bytes() for file in report["files"]}
    pool.measure = lambda job: [(key, Outcome(status)) for key in job.recipes if status == "wrong"]
    retired = tune(status=1)["retired"]
    assert {Path(file).name.removesuffix(".1.bak"): Path(file).read_bytes() for file in retired} == model
    assert not list(engine.output.glob("*.json"))


def test_a_reference_that_raises_fails_the_run(engine, tune, tmp_path):
    raising = REFERENCE.replace("    return", '    assert len(edges["inputs[0]"].values) == 10, "odd"\n    return')
    (tmp_path / "negated.py").write_text(raising)
    engine.offer("slow_if_odd")
    summary = tune("--no-train", "--allow-unverified", "--import", tmp_path / "negated.py", status=1)
    assert summary["measured"] == 1
    assert "AssertionError: odd" in summary["skipped"]["problems/11"]
