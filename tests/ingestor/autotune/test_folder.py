"""What a run measures again, and what it keeps."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from ingestor.autotune.table import TimingTable
from ingestor.trial import Outcome
from tests.ingestor.authoring import negation
from uhd.timings.table import read_timings


@pytest.fixture(autouse=True)
def tuned(engine, pool, tune):
    engine.offer("right", "slow_if_odd")
    engine.pose(10, 11, 12)
    assert tune("--no-train")["kernels_measured"] == 6
    return engine.output / "timings.csv"


def test_the_same_command_measures_nothing_and_changes_nothing(engine, tune, tuned):
    before = tuned.read_bytes()
    summary = tune("--no-train")
    assert (summary["kernels_measured"], summary["reused"], summary["backups"]) == (0, 3, [])
    assert tuned.read_bytes() == before


def test_only_new_problems_and_new_kernels_are_measured(engine, tune, pool):
    engine.pose(13)
    assert tune("--no-train")["kernels_measured"] == 2
    engine.offer("right", "slow_if_odd", "hopeless")
    assert tune("--no-train")["kernels_measured"] == 4
    assert pool.jobs[-1].best_us == 10


def test_a_moved_engine_or_a_new_let_needs_no_measuring(engine, tune, tmp_path):
    engine.folder = tmp_path / "moved"
    engine.kdp["let"] = {"double": {"*": ["$y.numel", 2]}}
    assert tune("--no-train")["kernels_measured"] == 0
    assert engine.column("let.double")["11", "right"] == "22"
    assert "let.odd" not in engine.rows()[0]


@pytest.mark.parametrize("change", ["source", "header", "define", "launch", "compiler"])
def test_timings_of_a_changed_kernel_are_not_reused(engine, tune, pool, change):
    header = engine.folder / "extra.h"
    header.write_text("")
    engine.source += '#include "extra.h"\n'
    assert tune("--no-train")["kernels_measured"] == 6
    match change:
        case "source":
            engine.source += "// faster\n"
        case "header":
            header.write_text("// faster\n")
        case "define":
            engine.kdp["defines"] = {"UNROLL": 4}
        case "launch":
            engine.udd["shared_mem_bytes"] = 64
        case "compiler":
            pool.device_kind = replace(pool.device_kind, toolchain="newer")
    assert tune("--no-train")["kernels_measured"] == 6
    assert len(engine.rows()) == 6


def test_stale_rows_of_earlier_problems_are_kept_out_of_training(engine, tune, tuned):
    source = engine.source
    engine.source += "// faster\n"
    tune("--no-train", problems=engine.problems / "10.json")
    timings = read_timings([tuned])
    assert (set(timings.benchmark), timings.left_out) == ({"10"}, {"stale": 4})
    engine.source = source
    assert tune("--no-train")["kernels_measured"] == 2
    assert len(read_timings([tuned])) == 6


def test_a_tightened_matcher_makes_rows_stale(engine, tune, tuned):
    engine.clauses.append({"!=": ["$y.numel", 11]})
    assert tune("--no-train")["declined"] == ["problems/11"]
    assert set(read_timings([tuned]).benchmark) == {"problems/10", "problems/12"}


def test_an_edited_graph_is_another_problem(engine, tune, tuned):
    negation((50,)).save(engine.problems / "10.json")
    assert tune("--no-train")["kernels_measured"] == 2
    assert len(read_timings([tuned]).starts) == 4


def test_another_kind_of_device_has_rows_of_its_own(tune, pool, tuned):
    pool.device_kind = replace(pool.device_kind, product="another processor")
    assert tune("--no-train")["kernels_measured"] == 6
    assert len(read_timings([tuned])) == 12


def test_rows_of_an_engine_that_is_not_loaded_are_left_alone(engine, ukd, tuned):
    before = engine.rows()
    assert ukd("autotune", engine.problems, "-o", engine.output, "--no-train")[0] == 1
    assert engine.rows() == before


def test_kernels_with_a_relaxation_are_measured_only_if_it_is_allowed(engine, tune, tuned):
    engine.add_pack("loose", engine.kernel("rough", block=64, mode=0), relaxations=["rough"])
    assert tune("--no-train")["kernels_measured"] == 0
    assert tune("--no-train", "--allow", "rough")["kernels_measured"] == 3
    before = engine.rows()
    tune("--no-train")
    assert engine.rows() == before
    engine.source += "// faster\n"
    assert tune("--no-train")["kernels_measured"] == 6
    assert read_timings([tuned]).left_out == {"stale": 3}


def test_rows_that_the_budget_did_not_reach_are_checked_all_the_same(engine, tune, tuned):
    engine.clauses.append({"!=": ["$y.numel", 11]})
    engine.pose(13)
    summary = tune("--no-train", "--budget", 1e-9)
    assert (summary["kernels_measured"], summary["reused"], summary["left"]) == (0, 2, 1)
    assert read_timings([tuned]).left_out == {"stale": 2}


def test_failed_kernels_are_tried_again_on_request(engine, tune, pool, monkeypatch):
    engine.pose(13)
    with monkeypatch.context() as patch:
        patch.setattr(pool, "measure", lambda job: [(key, Outcome("hang", "stuck")) for key in job.recipes])
        tune("--no-train", status=1)
    assert len(tune("--no-train", status=1)["failures"]) == 2
    summary = tune("--no-train", "--retry-failed")
    assert (summary["kernels_measured"], summary["failures"]) == (2, [])


@pytest.mark.parametrize("cells", [1, 6, 13, 17, 22])
def test_a_torn_last_row_of_the_table_is_mended(engine, tune, tuned, cells):
    before = engine.column("avgTimeMs"), engine.column("let.odd")
    *whole, last = tuned.read_text().splitlines()
    tuned.write_text("\n".join([*whole, ",".join(last.split(",")[:cells])[:-2]]))
    assert tune("--no-train")["kernels_measured"] == (cells <= 17)
    assert len(read_timings([tuned])) == 6
    assert before[0].items() <= engine.column("avgTimeMs").items()
    assert before[1].items() <= engine.column("let.odd").items()


def test_a_torn_last_row_of_the_journal_is_measured_again(engine, tune, monkeypatch):
    journal = engine.output / ".autotune" / "journal"
    with monkeypatch.context() as patch:
        patch.setattr(TimingTable, "save", lambda self: None)
        engine.pose(13)
        tune("--no-train")
        journal.write_bytes(journal.read_bytes()[:-30])
        assert tune("--no-train")["kernels_measured"] == 1
    assert tune("--no-train")["kernels_measured"] == 0
    assert (len(engine.rows()), journal.exists()) == (8, False)


def test_the_table_alone_resumes_after_a_spreadsheet_saved_it(engine, tune, tuned):
    times = engine.column("avgTimeMs")
    rows = [row | {"avgTimeMs": row["avgTimeMs"].replace(".", ","), "note": "007"} for row in engine.rows()]
    for row in rows:
        row |= {name: row[name].replace(".", ",") for name in ("minTimeMs", "stddevMs")} | {"is_valid": "TRUE"}
    shutil.rmtree(engine.output)
    engine.output.mkdir()
    with tuned.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=";")
        writer.writeheader()
        writer.writerows(rows[:-1])
    edited = tuned.read_bytes()
    summary = tune("--no-train")
    assert summary["kernels_measured"] == 1
    assert engine.column("avgTimeMs") == times
    assert [row["note"] for row in engine.rows()] == ["007"] * 5 + [""]
    assert [Path(backup).read_bytes() for backup in summary["backups"]] == [edited]


def test_nothing_of_the_users_is_lost(engine, tune):
    theirs = {"notes.txt": "mine", "test_neg-cpu.html": "my page", "test_neg-cpu.html.1.bak": "my older page"}
    for name, text in theirs.items():
        (engine.output / name).write_text(text)
    tune()
    descriptor = engine.output / "test_neg-cpu.uhd.json"
    edited = json.dumps(json.loads(descriptor.read_text()) | {"name": "mine"})
    descriptor.write_text(edited)
    assert tune()["backups"] == [f"{descriptor}.1.bak"]
    assert {*theirs.values(), edited} <= {path.read_text() for path in engine.output.glob("*.*[kt]")}


def test_somebody_elses_table_is_refused(engine, ukd, tuned):
    tuned.write_text("benchmark,avgTimeMs\nmine,1\n")
    status, printed = ukd(*engine.command())
    assert (status, "not a table that ukd autotune wrote" in printed) == (2, True)
    assert tuned.read_text() == "benchmark,avgTimeMs\nmine,1\n"


def test_too_few_problems_give_a_table_and_no_model(engine, tune):
    shutil.rmtree(engine.output)
    summary = tune(problems=engine.problems / "10.json", status=1)
    assert "at least 2 different problems" in summary["untrained"]["test:neg"]
    assert len(engine.rows()) == 2


def test_kernels_of_one_name_are_told_apart(engine, tune, tuned):
    engine.kernels[1]["name"] = "right"
    assert tune()["reports"][0]["kernels"] == 2


def test_the_report_compares_the_engines_formula_on_the_held_out_problems(engine, tune):
    formula = engine.add("uhd", "by mode", adapter="formula", objective="max", formula={"score": "$kernel.mode"})
    engine.ued["heuristic"] = formula["id"]
    (report,) = tune("--hold-out", "*/12")["reports"]
    assert (report["held_out"], report["quality"]["by mode"]["top1"]) == (1, 0)
    formula["formula"]["score"] = {"*": ["$kernel.mode", "$x.uid"]}
    assert "by mode" not in tune()["reports"][0]["quality"]
