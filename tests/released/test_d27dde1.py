"""What users stored with the first release still loads, ranks, resumes and trains."""

import csv
import json
import shutil
from pathlib import Path
from uuid import uuid4

import pytest

from ingestor import Library
from ingestor.autotune.training import engine_info
from ingestor.checking import check
from tests.ingestor.authoring import pointer
from tests.kernels.conv.tails import TAILS
from uhd.timings.table import read_timings
from umd import Graph

STORED = Path(__file__).with_name("d27dde1")
SCORES = json.loads((STORED / "scores.json").read_text())
RELEASED_LETS = json.loads((STORED / "lets.json").read_text())


def ranked(graph, arch, *folders):
    """The scores by kernel, the best first, and the file of the heuristic that gave them."""
    selection = Library(*folders).select(Graph.load(STORED / graph), arch)
    scores = {each.kernel: each.score for each in selection.candidates}
    return scores, Path(selection.catalogs[0].ranking.by.place.document.file)


def rows_of(table):
    with table.open(newline="") as stream:
        return list(csv.DictReader(stream))


def test_the_folders_have_no_faults():
    assert check([STORED / "mul", STORED / "tuned"], strict=True) == ([], 8)
    faults, files = check([STORED / "conv"])
    assert (files, [fault for fault in faults if fault.severity != "note"]) == (2, [])


@pytest.mark.usefixtures("without_builtin")
@pytest.mark.parametrize("graph", [graph for graph in SCORES if graph.startswith("graphs/")])
def test_a_tuned_folder_ranks_as_it_did(graph):
    scores, _ = ranked(graph, "cpu", STORED / "tuned", STORED / "mul")
    assert list(scores.items()) == list(SCORES[graph].items())


@pytest.mark.parametrize("graph", ["conv/graph.json", "conv/half.json"])
def test_a_model_of_a_built_in_engine_ranks_the_kernels_that_it_knows_as_it_did(graph):
    scores, heuristic = ranked(graph, "sm_90", STORED / "conv")
    assert heuristic.parent == STORED / "conv"
    known = [(kernel, score) for kernel, score in scores.items() if kernel in SCORES[graph]]
    assert known == [(kernel, score) for kernel, score in SCORES[graph].items() if kernel in scores]
    assert len(known) > len(SCORES[graph]) / 2


@pytest.mark.parametrize("graph", ["conv/graph.json", "conv/half.json"])
def test_later_kernels_keep_the_places_that_they_have_without_that_model(graph):
    graph = Graph.load(STORED / graph)
    tuned, shipped = (
        Library(*own).select(graph, "sm_90", allow=["tf32"]).candidates for own in ([STORED / "conv"], [])
    )
    assert sorted(each.id for each in tuned) == sorted(each.id for each in shipped)
    seen = json.loads((STORED / "conv" / "ukd_conv_fwd-sm_90.uhd.json").read_text())["categorical_encoding"]
    for ours, theirs in zip(tuned, shipped, strict=True):
        is_new = ours.metadata["family"] not in seen["$kernel.family"]
        assert (ours.score is None) == is_new
        assert not is_new or ours.id == theirs.id
    assert graph.inputs[0].dtype != "FLOAT" or any(each.relaxations for each in tuned)


def test_every_column_that_such_a_model_could_read_still_has_a_meaning():
    timings = read_timings([STORED / "conv" / "timings.csv.gz"])
    engine = engine_info(Library().engine("ukd:conv_fwd"))
    assert engine.unknown_columns(timings) == []
    assert [name for name in RELEASED_LETS if not engine.can_compute({"present": f"$let.{name}"}, {})] == []


def test_that_model_outlives_a_new_family(tmp_path):
    """The new pack lacks `let` names that the model and the engine's formula read."""
    shutil.copytree(STORED / "mul", tmp_path, ignore=shutil.ignore_patterns("*.json"), dirs_exist_ok=True)
    direct = next(pack for pack in Library().engine("ukd:conv_fwd").packs if pack.name == "direct")
    source = {"kind": "hip", "source": "mul.hip", "entry": "multiply"}
    kernel = {"id": str(uuid4()), "name": "new", "kernel_source": source, "metadata": {"family": "new"}}
    pack = {
        "schema": "hipdnn.kdp/v1",
        "id": str(uuid4()),
        "name": "new",
        "engine": "2ff3aae1-c32a-435a-9b9e-b0c7f27d953e",
        "matchers": [str(umd.descriptor.id) for umd in direct.matchers],
        "dispatch": str(uuid4()),
        "let": {"tiles": 1, "splits": 1},
        "kernelDescriptors": [kernel | {"priority": 1000}],
    }
    udd = {"schema": "hipdnn.udd/v1", "id": pack["dispatch"], "name": "new", "args_signature": [pointer("y")]}
    (tmp_path / "new.udd.json").write_text(json.dumps(udd | {"grid": {"x": 1}, "block": {"x": 1}}))
    (tmp_path / "new.kdp.json").write_text(json.dumps(pack))
    before, _ = ranked("conv/graph.json", "sm_90", STORED / "conv")
    after, _ = ranked("conv/graph.json", "sm_90", STORED / "conv", tmp_path)
    assert next(iter(after.items())) == ("new", None)
    known = [(kernel, score) for kernel, score in before.items() if score is not None]
    assert [(kernel, score) for kernel, score in after.items() if score is not None] == known
    # It knows of a bias and a ReLU alone, so it must not be given the tails that the engine has since learnt.
    library = Library(tmp_path)
    for graph in TAILS.values():
        families = {each.metadata["family"] for each in library.select(graph, "sm_90").candidates}
        assert "direct" in families and "new" not in families


def document(printed):
    """The JSON on stdout. On a slow machine, lines of progress from stderr follow it."""
    return json.JSONDecoder().raw_decode(printed)[0]


@pytest.mark.usefixtures("without_builtin")
def test_autotune_resumes(ukd, tmp_path):
    tuned = shutil.copytree(STORED / "tuned", tmp_path / "tuned")
    options = ["-d", STORED / "mul", "-o", tuned, "--device", "cpu", "-j", 1, "--json"]
    status, printed = ukd("autotune", STORED / "mul" / "graph.json", STORED / "tuned" / "graphs", *options)
    assert status == 0, printed
    before, after = rows_of(STORED / "tuned" / "timings.csv"), rows_of(tuned / "timings.csv")
    assert {(row["problem"], row["kernel_id"]) for row in before} < {
        (row["problem"], row["kernel_id"]) for row in after
    }
    # Each stored problem is reused, or measured again if the compiler or the headers have changed.
    assert document(printed)["reports"][0]["problems"] >= 7
    assert not list(tuned.glob("*.bak"))
    assert ranked("graphs/float_1.json", "cpu", tuned, STORED / "mul")[1].parent == tuned


@pytest.mark.parametrize(
    ("table", "graph", "arch", "problems"),
    [("tuned/timings.csv", "graphs/float_1.json", "cpu", 6), ("conv/timings.csv.gz", "conv/graph.json", "sm_90", 26)],
)
def test_a_timing_table_trains_again(ukd, tmp_path, table, graph, arch, problems):
    status, printed = ukd("train", STORED / table, "-o", tmp_path, "-d", STORED / "mul", "--max-trees", 5, "--json")
    assert status == 0, printed
    report = document(printed)
    assert report["problems"] == problems
    assert report["quality"]["model"]["geometric_mean"] > report["quality"]["static_order"]["geometric_mean"]
    assert ranked(graph, arch, tmp_path, STORED / "mul")[1].parent == tmp_path
