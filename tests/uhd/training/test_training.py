import json
import random
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

from ingestor import Library
from ingestor.autotune.training import engine_info, table_row
from ingestor.checking import check
from tests.ingestor.authoring import Authored, negation
from uhd.models.tree_model import TreeModel
from uhd.timings.columns import feature_matrix
from uhd.timings.csv_files import write_csv
from uhd.timings.table import read_timings
from uhd.training.contests import contests
from uhd.training.fitting import FittingJob
from uhd.training.objective import merit, ranking_gradient
from uhd.training.quality import Quality, best_static_order, picks
from uhd.training.train import train

HOSTILE = '<script>alert("x")</script>'


def milliseconds(count, block):
    """Large blocks are the fastest, unless they are mostly empty. Blocks of 8 never are."""
    return -(-count // block) * (block + 32) * (3 if block == 8 else 1) * 1e-6


def problems(seed, count):
    chance = random.Random(seed)
    return [negation([chance.randint(1, 9) for _ in range(chance.randint(1, 3))]) for _ in range(count)]


def timed(library, graphs):
    return [
        {"benchmark": f"{'odd' if number % 2 else 'even'}/{number}{HOSTILE}", "device": "here"}
        | {"avgTimeMs": milliseconds(graph.inputs[0].numel, candidate.metadata["block"])}
        | table_row(candidate)
        for number, graph in enumerate(graphs)
        for candidate in library.select(graph).candidates
    ]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    engine = Authored(tmp_path_factory.mktemp("engine"))
    engine.kernels[:] = [engine.kernel(f"b{block}", block=block) for block in (32, 128, 512)]
    engine.ued["let"] = {"fill": {"/": ["$y.numel", {"*": ["$let.tiles", "$kernel.block"]}]}}
    engine.kdp["let"] = {"tiles": {"ceil_div": [{"*": "$y.dims"}, "$kernel.block"]}, "last": "$x.dims[-1]"}
    engine.add_pack("tiny", engine.kernel(HOSTILE, block=8), let={"tiles": {"ceil_div": ["$x.span", 8]}})
    return engine


@pytest.fixture(scope="module")
def rows(engine):
    return timed(engine.library(), problems(0, 200))


@pytest.fixture(scope="module")
def trained(engine, rows, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    write_csv(folder / "timings.csv", rows)
    subject = engine_info(engine.library().engines[0])
    return folder, train(read_timings([folder / "timings.csv"]), folder, subject, most_trees=100)


@pytest.fixture
def run(ukd, tmp_path):
    """Gives the report, or the error."""

    def run(rows, *arguments, output="out"):
        write_csv(tmp_path / "timings.csv", rows)
        common = ["-o", tmp_path / output, "--max-trees", 30, "--no-builtin", "--json"]
        status, printed = ukd("train", tmp_path / "timings.csv", *common, *arguments)
        assert status in (0, 2)
        return printed if status else json.loads(printed)

    return run


def test_the_folder_drops_in_and_picks_well_on_new_problems(engine, trained, caplog):
    folder, report = trained
    assert check([folder], [engine.folder], builtin=False, strict=True) == ([], 2)
    library, efficiencies, errors = Library(folder, engine.folder, builtin=False), [], []
    for graph in problems(1, 60):
        selection, count = library.select(graph), graph.inputs[0].numel
        best = min(milliseconds(count, each.metadata["block"]) for each in selection.candidates)
        efficiencies.append(best / milliseconds(count, selection.best.metadata["block"]))
        errors.append(selection.catalogs[0].tflops("estimate") * best * 1e9 / count)
    assert Quality.of(np.array(efficiencies)).geometric_mean > 0.98
    assert np.median(errors) == pytest.approx(1, abs=0.1)
    assert report.quality["model"].geometric_mean > 0.98 > 0.95 > report.quality["static_order"].geometric_mean
    assert not caplog.messages


def test_ranking_scores_a_candidate_exactly_as_training_did(engine, trained):
    folder, _ = trained
    uhd, timings = json.loads((folder / "test_neg-cpu.uhd.json").read_text()), read_timings([folder / "timings.csv"])
    assert "$let.fill" in json.dumps(uhd["features_signature"])
    assert uhd["attach"] == {"engine": "test:neg", "arch": "cpu"}
    assert uhd["trained_against"]["umd"] == [{"id": engine.umd["id"], "revision": "1.0"}]
    matrix = feature_matrix(timings, uhd["features_signature"], {})
    in_training = TreeModel((folder / "test_neg-cpu.bin").read_bytes()).forest.predict(matrix)
    library = Library(folder, engine.folder, builtin=False)
    in_ranking = [each.score for graph in problems(0, 200) for each in library.select(graph).candidates]
    assert sorted(in_ranking) == sorted(in_training)


def test_a_problem_of_an_unseen_rank_is_ranked_with_a_note(engine, trained):
    ranking = Library(trained[0], engine.folder, builtin=False).select(negation((2, 2, 2, 2))).catalogs[0].ranking
    assert ranking.heuristic == "test_neg-cpu, trained"
    assert "$x.rank = 4 (trained on 1 to 3)" in ranking.notes[0]


def test_the_page_is_self_contained_and_escaped(trained):
    folder, report = trained
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed((folder / "test_neg-cpu.html").read_text())
    assert not {"script", "link"} & {tag for tag, _ in tags}
    assert [dict(attributes)["src"][:19] for tag, attributes in tags if tag == "img"] == ["data:image/svg+xml;"]
    assert report.never_win == [HOSTILE]
    assert {HOSTILE, *report.importance, *(pick.benchmark for pick in report.worst_picks)} <= set(texts)


def test_lets_are_worked_out_from_the_other_columns(engine, rows, tmp_path):
    subject = engine_info(engine.library().engines[0])
    write_csv(tmp_path / "whole.csv", rows)
    write_csv(tmp_path / "stale.csv", [{**row, "let.tiles": -5, "let.last": None, "kernel": ""} for row in rows])
    whole, stale = (subject.with_lets(read_timings([tmp_path / name])) for name in ("whole.csv", "stale.csv"))

    def lets(timings):
        return sorted(zip(*(timings.columns[name] for name in ("kernel.block", "let.tiles", "let.last")), strict=True))

    # The tiny pack's count reads a span, which no column records.
    assert lets(stale) == [(block, -5 if block == 8 else tiles, last) for block, tiles, last in lets(whole)]


def test_columns_by_position_train_a_model_that_ranks(tmp_path):
    engine, numel = Authored(tmp_path / "engine"), "graph.nodes[0].in_0.numel"
    engine.kernels[:] = [engine.kernel(f"b{block}", block=block) for block in (32, 128, 512)]
    engine.kdp["let"] = {"count": f"${numel}"}
    kept = ("benchmark", "kernel", "kernel.block", "avgTimeMs", "let.count")
    rows = timed(engine.library(), problems(0, 60))
    write_csv(tmp_path / "t.csv", [{key: row[key] for key in kept} | {numel: row["x.numel"]} for row in rows])
    timings, subject = read_timings([tmp_path / "t.csv"]), engine_info(engine.library().engines[0])
    assert subject.with_lets(timings).columns["let.count"] == timings.columns[numel]
    train(timings, tmp_path / "tuned", subject, most_trees=30)
    assert numel in next((tmp_path / "tuned").glob("*.uhd.json")).read_text()
    library = Library(tmp_path / "tuned", engine.folder, builtin=False)
    assert [library.select(negation(dims)).candidates[0].kernel for dims in ([3], [5, 5, 4])] == ["b32", "b128"]


def test_the_columns_alone_suffice_and_a_seed_gives_the_same_files(rows, run, tmp_path):
    bare = [{name: cell for name, cell in row.items() if not name.startswith("let.")} for row in rows]
    first, again, other = (run(bare, "--seed", seed, output=name) for seed, name in ((1, "a"), (1, "b"), (2, "c")))
    contents = [[Path(file).read_bytes() for file in report["files"]] for report in (first, again, other)]
    assert contents[0] == contents[1] != contents[2]
    assert first["quality"]["model"]["geometric_mean"] > 0.97
    assert "attach" not in json.loads(contents[0][1])
    assert check([tmp_path / "a"], builtin=False, strict=True) == ([], 2)


def noise(names):
    """Times that the features cannot predict, and can be learnt by heart."""
    chance = random.Random(0)
    times = {(size, tile): chance.uniform(1, 2) for size in range(100) for tile in (1, 2)}
    return [
        {"benchmark": f"{name}{size}", "avgTimeMs": time, "x.n": size, "kernel.tile": tile}
        for name in names
        for (size, tile), time in times.items()
    ]


def test_a_problem_under_several_names_is_held_out_whole(run):
    report = run(noise("abcdef"), "--max-trees", 100)
    assert report["held_out"] == 600
    assert report["quality"]["model"]["top1"] < 0.65


def test_an_easy_table_gets_a_small_model(run):
    report = run([row | {"avgTimeMs": row["kernel.tile"]} for row in noise("a")], "--max-trees", 200)
    assert (report["trees"], report["quality"]["model"]["worst"], report["estimate"]) == (5, 1, None)


def test_two_kernels_that_each_win_half_of_the_problems_are_told_apart(run):
    rows = [
        {"benchmark": size, "avgTimeMs": 1 + 99 * ((size + tile) % 2), "x.dims[0]": size, "kernel.tile": tile}
        for size in range(10, 30)
        for tile in (8, 9)
    ]
    assert run(rows)["quality"]["model"]["top1"] >= 0.9


def test_sizes_need_not_be_dims(run):
    """The winner depends on a product, which trees cannot build from so few problems."""
    chance = random.Random(0)
    sizes = [[round(2 ** chance.uniform(3, 12)) for _ in "mnk"] for _ in range(100)]
    rows = [
        {"benchmark": number, "avgTimeMs": 1 + ((m * n > 30_000) != (tile == 2)), "kernel.tile": tile}
        | {"gemm.m": m, "gemm.n": n, "gemm.k": k}
        for number, (m, n, k) in enumerate(sizes)
        for tile in (1, 2)
    ]
    report = run(rows)
    assert report["quality"]["model"]["top1"] >= 0.9
    assert "$gemm.m * $gemm.n" in list(report["importance"])[:2]


def test_a_report_on_screened_problems_alone_says_that_it_flatters(run):
    rows = [row | {"screened": row["x.n"] >= 10} for row in noise("a")]
    fair, flattering = run(rows), run(rows, "--hold-out", "a9?")
    assert (fair["held_out"], fair["screened"], fair["is_optimistic"]) == (10, 90, False)
    assert (flattering["held_out"], flattering["is_optimistic"]) == (10, True)


def test_training_starts_from_the_engines_formula(engine, rows, run, tmp_path):
    """One tree is too few to learn with, so what the model knows is the formula's."""
    cost = {"*": ["$let.tiles", {"+": ["$kernel.block", 32]}, {"if": [{"==": ["$kernel.block", 8]}, 3, 1]}]}
    uhd = engine.descriptor("uhd", "cost", adapter="formula", formula={"score": cost}, objective="min")
    (tmp_path / "cost.uhd.json").write_text(json.dumps(uhd | {"attach": {"engine": engine.name}}))
    patterns = ["--hold-out", "odd/*", "--hold-out", "*/1[0-9][0-9]<*"]
    report = run(rows, "-d", engine.folder, "-d", tmp_path, *patterns, "--max-trees", 1)
    assert report["quality"]["cost"]["top1"] == 1
    assert report["quality"]["model"]["geometric_mean"] > 0.995 > report["quality"]["static_order"]["geometric_mean"]


def test_reserved_benchmarks_do_not_change_the_model(engine, rows, run):
    changed = [row | {"avgTimeMs": 1 / row["avgTimeMs"]} if row["benchmark"].startswith("odd") else row for row in rows]
    one, other = (
        run(table, "-d", engine.folder, "--hold-out", "odd/*", output=name)
        for table, name in ((rows, "a"), (changed, "b"))
    )
    assert Path(one["files"][0]).read_bytes() == Path(other["files"][0]).read_bytes()
    assert one["quality"]["model"]["top1"] > 0.8 > other["quality"]["model"]["top1"]


def test_another_heuristic_is_judged_on_the_same_problems(engine, rows, ukd, tmp_path):
    score = {"*": [{"ceil_div": [{"*": "$y.dims"}, "$kernel.block"]}, {"+": ["$kernel.block", 32]}]}
    score = {"*": [score, {"if": [{"==": ["$kernel.block", 8]}, 3, 1]}]}
    oracle = engine.descriptor("uhd", "oracle", adapter="formula", formula={"score": score}, objective="min")
    (tmp_path / "oracle.uhd.json").write_text(json.dumps(oracle))
    gone = rows[0] | {"kernel": "gone", "kernel.block": 7, "q.only_here": 1}
    write_csv(tmp_path / "timings.csv", [rows[0] | {"q.size": 1}, *rows[1:], gone])
    options = ["-d", engine.folder, "--no-builtin", "--max-trees", 5, "--compare", tmp_path / "oracle.uhd.json"]
    status, printed = ukd("train", tmp_path / "timings.csv", "-o", tmp_path / "out", *options)
    assert status == 0
    assert ["oracle", "1.000", "1.000", "1.000", "0.0%", "100.0%"] in map(str.split, printed.splitlines())
    assert "Left out 1 row: not a kernel of test:neg." in printed
    assert "so these are not used: q.size." in printed


def test_tables_that_teach_nothing_are_refused(engine, rows, run, tmp_path):
    assert "at least 2 different problems" in run(rows[:4])
    assert "nothing tells the kernels apart" in run([row | {"kernel": row.pop("kernel.tile")} for row in noise("a")])
    assert 'no benchmark with 2 or more kernels matches "z*"' in run(rows, "--hold-out", "z*")
    assert "has none of the table's kernels" in run(noise("a"), "-d", engine.folder)
    assert not (tmp_path / "out").exists()
    assert run(noise("a")[:4])["held_out"] == 2


def test_unverified_timings_teach_nothing_unless_allowed(engine, rows, run, tmp_path):
    def marked(is_unverified):
        return [row | {"validation": "unverified: no reference" if is_unverified(row) else "verified"} for row in rows]

    def ranked(folder):
        library = Library(tmp_path / folder, engine.folder, builtin=False)
        return [each.kernel for each in library.select(negation((8, 8, 8))).candidates]

    assert "every timing is unverified" in run(marked(lambda row: True))
    assert "--allow-unverified" in run(marked(lambda row: row["kernel"] != "b32"))
    assert not (tmp_path / "out").exists()

    table = marked(lambda row: row["kernel"] == "b512" or row["benchmark"].startswith("odd"))
    report = run(table, "-d", engine.folder)
    assert (report["left_out"], report["unverified"]) == ({"unverified": 500}, ["b512"])
    assert ranked("out")[-1] == "b512"
    report = run(table, "-d", engine.folder, "--allow-unverified", output="allowed")
    assert (report["left_out"], report["unverified"]) == ({}, [])
    assert ranked("allowed")[0] == "b512"


def test_a_trained_model_outlives_a_new_family_and_keeps_a_failed_one_last(run, tmp_path):
    engine = Authored(tmp_path / "engine")
    engine.kmd["fields"].append({"name": "family", "type": "string", "tuning": True})
    engine.kernels[:] = [engine.kernel(family, family=family, block=64) for family in ("a", "b", "c", "wrong")]
    times = {"a": 2, "b": 3, "c": 1, "wrong": None}
    rows = [
        row | {"avgTimeMs": times[row["kernel"]], "skip_reason": "wrong: 1 is not 2" * (row["kernel"] == "wrong")}
        for row in timed(engine.library(), problems(0, 20))
    ]
    run(rows, "-d", engine.folder)
    engine.kernels[3]["priority"] = 2
    engine.kernels.append(engine.kernel("new", family="new", block=64) | {"priority": 1})
    selection = Library(tmp_path / "out", engine.write(), builtin=False).select(negation())
    assert [each.kernel for each in selection.candidates] == ["new", "c", "a", "b", "wrong"]


@pytest.mark.parametrize("with_engine", [False, True])
def test_a_kernel_that_was_wrong_once_ranks_last_even_without_a_name(engine, rows, run, tmp_path, with_engine):
    table = [row | {"kernel": "", "numerically_valid": "Unknown"} for row in rows[:200]]
    next(row for row in table if row["kernel.block"] == 32)["numerically_valid"] = False
    report = run(table, *["-d", engine.folder] * with_engine)
    assert report["ranked_last"] == ["b32" if with_engine else "block=32 dtype=FLOAT"]
    path = Path(report["files"][1])
    path.write_text(json.dumps(json.loads(path.read_text()) | {"attach": {"engine": engine.name}}))
    candidates = Library(tmp_path / "out", engine.folder, builtin=False).select(negation((2, 2))).candidates
    assert candidates[-1].kernel == "b32"
    assert candidates[-1].score < -900 < candidates[-2].score


def test_quality_is_best_time_over_chosen_time():
    quality = Quality.of(np.array([1, 1, 0.5, 0.125]))
    assert (quality.geometric_mean, quality.worst, quality.mean_slowdown, quality.top1) == (
        pytest.approx(0.5),
        0.125,
        2,
        0.5,
    )


def test_the_static_order_is_searched_for(tmp_path):
    """`a` has the lower mean loss, thanks to problems on which it has no good rival, yet `b` beats it."""
    times = [{"a": 1.5, "b": 1}, {"b": 4, "c": 1}, {"a": 1, "d": 9}, {"a": 1, "d": 9}]
    rows = [{"benchmark": n, "kernel": k, "avgTimeMs": t} for n, each in enumerate(times) for k, t in each.items()]
    write_csv(tmp_path / "table.csv", rows)
    timings = read_timings([tmp_path / "table.csv"])
    chosen = picks(timings.problem, best_static_order(timings, np.arange(len(timings))))
    assert [timings.kernel[row] for row in chosen] == list("bcaa")


def test_contenders_and_disasters_weigh_more_than_the_merely_slow():
    efficiency, problem = np.array([1, 0.95, 0.2, 0.001, 0.2, 1]), np.array([3, 3, 3, 3, 7, 7])
    gradient = ranking_gradient(contests(efficiency, problem), np.zeros(6), seed=0)
    slope, (best, contender, slow, disaster, *_) = gradient(merit(efficiency) + problem, None)
    assert slope == pytest.approx(0, abs=0.01)
    assert disaster > best > contender > 5 * slow
    assert gradient(merit(efficiency) + 2 * (efficiency == 0.2), None)[1][2] > 5 * slow


@pytest.mark.parametrize("by_one_field", [True, False])
def test_the_estimate_is_that_of_the_kernels_that_are_allowed(tmp_path, by_one_field):
    engine = Authored(tmp_path / "engine")
    engine.kmd["fields"].append({"name": "mode", "type": "string", "default_value": "exact", "tuning": True})
    engine.add_pack("rough", engine.kernel("rough", block=64, mode="rough"), relaxations=["rough"])
    if not by_one_field:
        engine.kernels.append(engine.kernel("b512", block=512, mode="rough"))

    def time(graph, candidate):
        return milliseconds(graph.inputs[0].numel, candidate.metadata["block"]) / (4 if candidate.relaxations else 1)

    library = engine.library(allow=["rough"])
    rows = [
        {"benchmark": str(number), "device": "here", "avgTimeMs": time(graph, each)} | table_row(each)
        for number, graph in enumerate(problems(0, 100))
        for each in library.select(graph).candidates
    ]
    write_csv(table := tmp_path / "timings.csv", rows)
    train(read_timings([table]), tmp_path / "out", engine_info(library.engines[0]), most_trees=5)
    library = Library(tmp_path / "out", engine.folder, builtin=False)
    for allow in [], ["rough"]:
        errors = []
        for graph in problems(1, 30):
            selection = library.select(graph, allow=allow)
            best = min(time(graph, each) for each in selection.candidates)
            errors.append(selection.catalogs[0].tflops("estimate") * best * 1e9 / graph.flops)
        assert np.median(errors) == pytest.approx(1, abs=0.1)


def test_a_model_knows_that_a_category_is_new_although_no_tree_reads_it(tmp_path):
    engine = Authored(tmp_path / "engine")
    engine.kmd["fields"].append({"name": "family", "type": "string", "default_value": "a", "tuning": True})
    # The block then says all that the family would.
    engine.kernels[1]["metadata"]["family"] = "b"
    write_csv(table := tmp_path / "timings.csv", timed(engine.library(), problems(0, 12)))
    report = train(read_timings([table]), tmp_path / "out", engine_info(engine.library().engines[0]), most_trees=5)
    assert "$kernel.family" not in report.importance
    engine.kernels.append(engine.kernel("new", block=64, family="c"))
    candidates = Library(tmp_path / "out", engine.write(), builtin=False).select(negation()).candidates
    assert [each.kernel for each in candidates if each.score is None] == ["new"]


@pytest.mark.parametrize(("flops", "growth"), [((1e3, 1e6), 2**0.1), ((1000, 1001), 2)])
def test_an_estimate_follows_the_flops_but_never_outgrows_them(flops, growth):
    """The second problem is twice as fast as the first. `growth` is the gain from doubling the flops beyond both."""
    job = FittingJob(np.array(flops, float)[:, None], np.log([1, 2]), None, np.ones(1), 5, 3, seed=0, formula=0)
    large, larger = job.fit(np.ones(2, bool), 5).predict(np.array([[2.0], [4.0]]) * flops[1])
    assert np.exp(larger - large) == pytest.approx(growth, rel=0.02)
