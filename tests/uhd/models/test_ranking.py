"""Every adapter and every fallback, through the library."""

import hashlib
import json
import os
import subprocess
import sys
from functools import partial

import pytest

from ingestor import Library
from ingestor.selection import natives
from tests.ingestor.authoring import names, negation, uid
from tests.uhd.models.ranked import BIGGEST_FIRST, BLOCK, STATIC, Ranked
from tests.uhd.models.writing import grouped_by, stump, table_file, tree_file
from uhd.models.format import features_hash

CALIBRATED = {"metric": "tflops", "calibrated": True}


@pytest.fixture
def engine(tmp_path):
    return Ranked(tmp_path / "engine")


def test_the_hash_of_a_signature_is_hipdnns(shared_data):
    uhds = [json.loads(path.read_text()) for path in shared_data.glob("descriptor-sets/**/*.uhd.json")]
    hashed = [uhd for uhd in uhds if "features_hash" in uhd]
    assert len(hashed) == 2
    for uhd in hashed:
        assert features_hash(uhd["features_signature"], uhd.get("categorical_encoding", {})) == uhd["features_hash"]


def test_a_static_order_puts_listed_kernels_first(engine):
    order = engine.rank_by("static_order", {"order": []})["static_order"]["order"]
    assert engine.selected() == STATIC
    order += [engine.kernels[2]["id"].upper(), "priority", "id"]
    assert engine.selected() == ["b256", "b64", "b128"]
    order[:] = ["id", "priority"]
    assert (
        engine.selected()
        == [kernel["name"] for kernel in sorted(engine.kernels, key=lambda each: each["id"])]
        != STATIC
    )


def test_a_formula_reads_a_name_that_each_pack_defines(engine):
    engine.kdp["let"] = {"cost": {"floor_div": ["$kernel.block", 128]}}
    engine.add_pack("other", engine.kernel("b32", block=32) | {"priority": -200}, let={"cost": {"-": ["$x.rank", 1]}})
    engine.rank_by("formula", {"score": "$let.cost"}, objective="min")
    assert engine.scores() == [("b64", 0), ("b128", 1), ("b32", 1), ("b256", 2)]


def test_trees_read_the_problem_the_kernel_and_both(engine):
    signature = ["$x.dims[0]", "$kernel.block", {"divisible": ["$y.numel", "$kernel.block"]}, "$kernel.dtype"]
    trees = [stump(0, 4, 0, 100), stump(1, 64, 0, 1), stump(2, 0.5, 0, 10), stump(3, 6, 0.25, 0.5)]
    engine.rank_by_trees(trees, signature, encoding={"$kernel.dtype": {"HALF": 0, "FLOAT": 7}})
    assert engine.scores(negation((4, 16))) == [("b64", 10.5), ("b128", 1.5), ("b256", 1.5)]
    assert engine.scores(negation((8, 16))) == [("b128", 111.5), ("b64", 110.5), ("b256", 101.5)]
    assert engine.faults() == []


def test_catalogs_that_differ_do_not_share_their_scores(engine):
    engine.clauses.append({"!=": ["$kernel.block", "$x.dims[0]"]})
    engine.rank_by_trees()
    library = engine.library()
    ranked = [names(library.select(negation((size,)))) for size in (64, 256, 1)]
    assert ranked == [["b256", "b128"], ["b128", "b64"], STATIC[::-1]]


def test_a_feature_takes_its_default_in_a_pack_that_lacks_its_name(engine):
    engine.add_pack("other", engine.kernel("b32", block=32) | {"priority": -999}, let={"bonus": 5})
    engine.rank_by_trees([stump(0, 0, 0, 1)], [{"value_or_default": ["$let.bonus", -1]}])
    assert engine.selected() == ["b32", *STATIC]
    assert engine.faults() == []


@pytest.mark.parametrize(
    ("transform", "expected"),
    [("log", 7.389056), ("log1p", 6.389056), ("exp", 0.693147), ("sqrt", 4), ("identity", 2)],
)
def test_scores_have_their_transform_undone(engine, transform, expected):
    engine.rank_by_trees([stump(0, 64, 2, -1)], score={"transform": transform})
    best, worst = engine.scores()[0][1], engine.scores()[-1][1]
    assert best == pytest.approx(expected)
    assert (worst is None) == (transform in ("exp", "sqrt"))


def test_the_best_group_ranks_ahead_by_its_own_trees(engine):
    signature = ["$kernel.block", {">": ["$kernel.block", 64]}]
    groups = grouped_by(1, {1: [stump(0, 128, -1, -2)]})
    engine.rank_by_trees(BIGGEST_FIRST, signature, groups)
    assert engine.scores() == [("b128", -1), ("b256", -2), ("b64", 0)]


@pytest.mark.parametrize(
    ("objective", "expected"),
    [("max", [("b256", 7), ("b128", -5), ("b64", None)]), ("min", [("b128", -5), ("b256", 7), ("b64", None)])],
)
def test_a_key_that_a_table_lacks_ranks_last(engine, objective, expected):
    engine.rank_by_file(
        "table", BLOCK, lambda *header: table_file({0: [128, 256]}, {(1,): -5, (2,): 7}, *header), objective=objective
    )
    assert engine.scores() == expected


def test_a_key_that_a_table_lacks_has_no_score_under_any_transform(engine):
    write = partial(table_file, {0: [256]}, {(1,): 0})
    engine.rank_by_file("table", BLOCK, write, score={"transform": "log"})
    assert engine.scores() == [("b256", 1), ("b64", None), ("b128", None)]


def test_a_table_that_lacks_every_key_falls_back(engine):
    engine.rank_by_file("table", BLOCK, partial(table_file, {0: [512]}, {(1,): 5}))
    engine.rank_by("formula", {"score": "$kernel.block"})
    assert engine.scores() == [("b256", 256), ("b128", 128), ("b64", 64)]


def test_a_native_scorer_serves_once_it_is_registered(engine):
    engine.rank_by("native", {"symbol": "test.score"})
    library = engine.library()
    assert names(library.select(negation())) == STATIC
    assert engine.faults() == ['note: the native symbol "test.score" is not registered']
    natives.native("test.score")(lambda problem: problem.kernel["block"] * problem["$x.dims[0]"])
    assert library.select(negation()).best.score == 1024
    for broken in (lambda problem: 1 / 0, lambda problem: "fast", lambda problem: float("nan")):
        natives.native("test.score")(broken)
        assert library.select(negation()).best.score is None


def test_a_custom_library_runs_only_when_trusted(engine, tmp_path):
    marker, library = tmp_path / "loaded", engine.folder / "score.so"
    source = f"""#include <stdio.h>
        static int loaded = fclose(fopen("{marker}", "w"));
        extern "C" double score(const double* features, size_t count) {{ return features[1] + count; }}"""
    compiler = [os.environ.get("CXX", "c++"), "-shared", "-fPIC", "-xc++", "-", "-o", library]
    subprocess.run(compiler, input=source.encode(), check=True)
    body = {"library": "score.so", "symbol": "score", "hash": "0" * 64}
    signature = ["$x.rank", *BLOCK]
    engine.rank_by("custom_library", body, features_signature=signature, features_hash=features_hash(signature, {}))
    assert engine.scores(trusted=True)[0] == ("b64", None)
    body["hash"] = hashlib.sha256(library.read_bytes()).hexdigest()
    assert (engine.selected(), engine.faults(), marker.exists()) == (STATIC, [], False)
    assert engine.scores(trusted=True) == [("b256", 258), ("b128", 130), ("b64", 66)]
    assert marker.exists()

    subprocess.run(compiler, input=source.replace("+ count", "* count").encode(), check=True)
    body["hash"] = hashlib.sha256(library.read_bytes()).hexdigest()
    assert engine.scores(trusted=True)[0] == ("b256", 512)


def with_signature(*signature, encoding=None):
    def change(engine, uhd):
        engine.extra.clear()
        engine.ued.pop("sort_kernel_catalog")
        engine.rank_by_trees(signature=list(signature), encoding=encoding)

    return change


def with_file(write):
    return lambda engine, uhd: (engine.folder / "model.bin").write_bytes(write(uhd["features_hash"]))


def through_a_link(engine, uhd):
    (engine.folder / "model.bin").rename(engine.folder.parent / "model.bin")
    (engine.folder / "model.bin").symlink_to("../model.bin")


def against(kind, id, revision):
    recorded = {"id": uid(id), "revision": revision}
    return lambda engine, uhd: uhd.update(trained_against={kind: [recorded] if kind == "umd" else recorded})


@pytest.mark.parametrize(
    ("change", "cause", "severity"),
    [
        (lambda engine, uhd: (engine.folder / "model.bin").unlink(), '"model.bin" is missing', "warning"),
        (lambda engine, uhd: uhd["tree_data"].update(hash="0" * 64), "has the SHA-256", "error"),
        (lambda engine, uhd: uhd["tree_data"].update(artifact="../model.bin"), "outside the folder", "error"),
        (lambda engine, uhd: uhd["tree_data"].update(artifact="a\0b"), "cannot be read", "error"),
        (through_a_link, "outside the folder", "error"),
        (with_file(lambda contract: tree_file(BIGGEST_FIRST, 1, contract)[:40]), "cut short", "error"),
        (with_file(lambda contract: tree_file(BIGGEST_FIRST, 1, "sha256:0")), "trained on the features", "error"),
        (with_file(lambda contract: tree_file(BIGGEST_FIRST, 2, contract)), "takes 2 features", "error"),
        (against("ued", "another", "1.0"), "which this engine does not have", "error"),
        (against("kmd", "test:negkmd", "1.1"), "revision 1.1 of the KMD", "error"),
        (against("umd", "test:negumd", "0.0"), "revision 0.0 of the UMD", "error"),
        (lambda engine, uhd: uhd.update(trained_against={"feature_semantics_revision": 2}), "semantics 2", "error"),
        (with_signature("$kernel.blocks"), 'did you mean "block"', "error"),
        (with_signature({"value_or_default": ["$let.nowhere", 0]}), 'no name "nowhere"', "error"),
        (with_signature("$kernel.dtype"), "$kernel.dtype is a string", "error"),
        (with_signature("$x.dims[2]"), "$x.dims[2] is unknown", None),
        (with_signature({"*": ["$x.dims[2]", "$kernel.block"]}), "is unknown, as $x.dims[2] is", None),
        (with_signature("$x.dtype", encoding={"$x.dtype": {"HALF": 0}}), '"FLOAT", which the model has not', None),
    ],
)
def test_a_bad_model_logs_one_error_and_falls_back(engine, caplog, change, cause, severity):
    change(engine, engine.rank_by_trees())
    library = engine.library()
    selections = [library.select(negation((size, 3))) for size in (1, 2)]
    assert list(map(names, selections)) == [STATIC, STATIC]
    assert [cause in message for message in caplog.messages] == [True]
    assert cause in selections[1].catalogs[0].ranking.notes[0]
    assert [(fault.partition(":")[0], cause in fault) for fault in engine.faults()] == [(severity, True)] * bool(
        severity
    )


def test_a_later_minor_revision_keeps_its_model(engine):
    against("kmd", "test:negkmd", "1.9")(engine, engine.rank_by_trees())
    engine.kmd["revision"] = "1.10"
    assert engine.selected() == STATIC[::-1]


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"features_signature": ["$x.rank"]}, '"features_hash" must be that of the signature'),
        ({"features_signature": []}, 'needs "features_signature"'),
        ({"adapter": "table"}, 'needs its body, under the key "table"'),
        ({"formula": {"score": 1}}, "has no effect"),
        ({"objective": "max", "score": {"units": "ms"}}, "slowest first"),
        ({"score": {"calibrated": True}}, 'needs a "metric"'),
        ({"static_order": {"order": ["b64"]}}, "expected a kernel's id"),
    ],
)
def test_a_faulty_uhd_costs_only_itself(engine, members, cause):
    engine.rank_by_trees().update(members)
    assert cause in "\n".join(engine.errors())
    assert engine.selected() == STATIC


def test_the_earlier_form_is_named(engine):
    engine.add("uhd", "old").update(kind="native", payload="test.score")
    assert ["earlier UHD form" in error for error in engine.errors()] == [True]


def test_the_chain_goes_from_attached_to_the_arch_to_the_default(engine):
    def preferring(block):
        return {"score": {"/": [1, {"abs": {"-": ["$kernel.block", block]}}]}}

    default = engine.rank_by("formula", preferring(250))
    for_arch = engine.rank_by("formula", preferring(130), arch="cpu")
    engine.rank_by("formula", preferring(60), arch="gfx942")
    attached = engine.add("uhd", "tuned", adapter="formula", formula=preferring(100))
    attached["attach"] = {"engine": engine.name, "arch": "cpu"}
    for uhd in (attached, for_arch, default):
        assert engine.library().select(negation()).catalogs[0].ranking.heuristic == uhd["name"]
        uhd["formula"] = preferring(64)
    ranking = engine.library().select(negation()).catalogs[0].ranking
    assert (ranking.heuristic, len(ranking.notes)) == (None, 3)


def test_a_single_candidate_needs_no_model(engine, caplog):
    engine.rank_by_trees()["tree_data"]["artifact"] = "absent.bin"
    del engine.kernels[1:]
    assert (engine.selected(), caplog.messages) == (["b64"], [])


def test_ranking_never_imports_lightgbm(engine):
    engine.rank_by_trees()
    script = f"""import sys, ingestor
from tests.ingestor.authoring import negation
library = ingestor.Library({str(engine.write())!r}, builtin=False)
print(library.select(negation()).best.kernel, "lightgbm" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "b256 False\n"


def test_a_uhd_that_no_engine_uses_is_checked_too(engine):
    engine.rank_by_trees()["tree_data"]["hash"] = "0" * 64
    del engine.ued["sort_kernel_catalog"]
    assert ["has the SHA-256" in fault for fault in engine.faults()] == [True]


def test_engines_are_ordered_by_estimate_or_by_calibrated_score(tmp_path):
    engines = [Ranked(tmp_path / name, f"test:{name}") for name in "abcd"]
    engines[0].rank_by("formula", {"score": 99}, role="predict_engine")
    engines[1].rank_by("formula", {"score": 1}, role="predict_engine", score=CALIBRATED)
    engines[2].rank_by("formula", {"score": 2}, role="predict_engine", score=CALIBRATED)
    engines[1].rank_by("formula", {"score": "$kernel.block"}, score=CALIBRATED)
    # The graph has 24 flops, so these milliseconds are 128 TFLOPS at best.
    engines[3].rank_by(
        "formula", {"score": {"/": [48e-9, "$kernel.block"]}}, score={"metric": "time", "calibrated": True}
    )
    for engine in engines:
        engine.write()
    library = Library(tmp_path, builtin=False)
    order = {
        by: [each.engine.name[-1] for each in library.select(negation(), order=by).catalogs]
        for by in ("estimate", "score")
    }
    assert order == {"estimate": list("cbad"), "score": list("bdca")}
    assert engines[0].faults()[0].startswith("warning: an estimate orders engines only if")


def test_explain_says_that_a_problem_is_outside_the_training_range(engine, ukd, tmp_path):
    engine.rank_by_trees(training_range={"$x.dims[0]": {"min": 1, "max": 64}, "$x.dtype": ["HALF"], "$w.rank": ["?"]})
    negation((572, 2)).save(tmp_path / "graph.json")
    status, printed = ukd("select", tmp_path / "graph.json", "-d", engine.write(), "--no-builtin", "--explain")
    assert status == 0
    assert 'training range: $x.dims[0] = 572 (trained on 1 to 64), $x.dtype = "FLOAT" (trained on HALF)\n' in printed


def test_an_earlier_root_comes_before_a_closer_arch(engine, tmp_path):
    def attached(name, arch):
        attach = {"engine": engine.name, "arch": arch}
        return engine.descriptor("uhd", name, adapter="formula", formula={"score": 1}, attach=attach)

    engine.extra["shipped.uhd.json"] = attached("shipped", "sm_90")
    (tmp_path / "own.uhd.json").write_text(json.dumps(attached("own", "sm_80+")))
    library = Library(tmp_path / "own.uhd.json", engine.write(), builtin=False)
    assert library.select(negation(), "sm_90").catalogs[0].ranking.heuristic == "own"


def test_disabling_a_pack_keeps_the_model_for_the_rest(engine, monkeypatch):
    umd = engine.add("umd", "own", criteria=True)
    engine.add_pack("other", engine.kernel("b32", block=32), let={"bonus": 5}, matchers=[engine.umd["id"], umd["id"]])
    signature = [*BLOCK, {"value_or_default": ["$let.bonus", -1]}]
    engine.rank_by_trees(signature=signature, trained_against={"umd": [{"id": umd["id"], "revision": "1.0"}]})
    monkeypatch.setenv("UKD_DISABLE", "other")
    assert engine.selected() == STATIC[::-1]


def test_the_reserved_role_is_checked_and_not_used(engine):
    engine.rank_by_trees(role="predict_applicable_kernels", trained_against={"selector_revision": "any"})
    assert (engine.selected(), engine.faults()) == (STATIC, [])
    (engine.folder / "model.bin").write_bytes(b"torn")
    assert [fault.partition(":")[0] for fault in engine.faults()] == ["error"]


@pytest.mark.parametrize(("seen", "tflops"), [(1, 2), (2, 1)])
def test_an_estimate_yields_to_one_that_has_seen_more_packs(engine, seen, tflops):
    newer = engine.add("umd", "newer", nodes=engine.umd["nodes"], criteria=engine.umd["criteria"])
    engine.add_pack("newer", engine.kernel("b128", block=128), matchers=[newer["id"]])
    matchers = [{"id": each["id"], "revision": "1.0"} for each in (engine.umd, newer)]
    for score, umd in (1, matchers[:seen]), (2, matchers):
        engine.rank_by("formula", {"score": score}, "predict_engine", score=CALIBRATED, trained_against={"umd": umd})
    assert engine.library().select(negation()).catalogs[0].tflops("estimate") == tflops
