"""Selection in exported C++: a rule, ranking, whole selections, and the build. All in processor time."""

import ctypes
import json
import os
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import catalogs, criteria, ranking, selection
from benchmarks.measure import print_table
from ingestor import Library
from ingestor.export.models import leaf_values, masks
from ingestor.export.project import export
from uhd.models.tree_model import TreeModel, write_trees
from uhd.training.boosting import trees_of

HARNESS = Path(__file__).with_suffix(".cpp")


def run(*command):
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def side_by_side(contenders, rounds=15):
    """The best microseconds of each, which is a function that does its work some number of times."""

    def seconds(work, count):
        start = time.process_time()
        work(count)
        return time.process_time() - start

    counts = {name: next(4**n for n in range(30) if seconds(work, 4**n) > 0.004) for name, work in contenders.items()}
    taken = [{name: seconds(work, counts[name]) for name, work in contenders.items()} for _ in range(rounds)]
    return {name: min(each[name] for each in taken) / counts[name] * 1e6 for name in contenders}


def repeated(work):
    return lambda count: [work() for _ in range(count)]


def native(library, name, *arguments):
    """One of the harness's functions, with all but its count given."""
    function = library[name]
    function.restype = ctypes.c_double
    converted = [
        each.ctypes if isinstance(each, np.ndarray) else ctypes.c_long(each) if isinstance(each, int) else each
        for each in arguments
    ]
    return lambda count: function(ctypes.c_long(count), *converted)


def build_built_ins(project):
    export(Library().engines, project)
    before, start = os.times(), time.monotonic()
    run("cmake", "-S", project, "-B", project / "build")
    run("cmake", "--build", project / "build", "--parallel", "2")
    after, has_plugin = os.times(), (project / "build" / "libukd_engines.so").exists()
    used = after.children_user + after.children_system - before.children_user - before.children_system
    what = "The plugin, the library and ukd-select" if has_plugin else "The library and ukd-select, with no ROCm"
    print_table(
        "Building the built-in engines with two jobs (s)",
        ["", "Elapsed", "Processor"],
        [(what, time.monotonic() - start, used)],
    )


def harness(built, folder=None):
    """The harness with the engines of a folder, or with the built-in ones. All share the handwritten code's object."""
    project, sources = built, [HARNESS]
    if folder:
        export(Library(folder, builtin=False).engines, project := folder / "out")
        sources += project.glob("generated/*.cpp")
    (project / "all.cpp").write_text("".join(f'#include "{source}"\n' for source in sources))
    flags = "-std=c++17", "-O2", "-ffp-contract=off", "-shared", "-fPIC", "-fvisibility=hidden", f"-I{project}"
    run("c++", *flags, project / "all.cpp", built / "build" / "libukd_select.a", "-o", project / "harness.so")
    return ctypes.CDLL(project / "harness.so")


def time_the_rule(built, folder):
    catalogs.write_engine(folder, "bench:rule", 2)
    for kind, change in (
        ("umd", {"criteria": {"and": criteria.CLAUSES}}),
        ("ued", {"graph_match": {"nodes": criteria.DESCRIPTOR["nodes"]}, "knobs": list(catalogs.metadata(2)[0])}),
    ):
        (path,) = folder.glob(f"*.{kind}.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
    library, data = harness(built, folder), criteria.fused_layer("HALF").to_bytes()
    rules = {"ours": native(library, "exportedRule", data, len(data)), "hand": native(library, "ruleByHand")}
    assert all(rule(3) for rule in rules.values())
    ours, hand = (1000 * each for each in side_by_side(rules, 50).values())
    print_table(
        "The 25-clause rule on bound values (ns)", ["Exported", "By hand", "Times as long"], [(ours, hand, ours / hand)]
    )


def time_ranking(library):
    random, table = np.random.default_rng(0), []
    for with_mixed in (False, True):
        for trees in (100, 500):
            booster = ranking.trained(np.random.default_rng(trees), trees, with_mixed)
            forest = TreeModel(write_trees(trees_of(booster), booster.num_feature(), "")).forest
            peer = partial(ranking.compiled(booster).predict, n_jobs=1)
            for count in (16, 256, 2048):
                problems, kernels = ranking.draw(random, max(4, 2048 // count))[0], ranking.draw(random, count)[1]
                rows = np.array([ranking.table(each[None].repeat(count, 0), kernels, with_mixed) for each in problems])
                scores = np.empty(rows.shape[:2])
                contenders = {
                    "ours": _ranker(library, forest, kernels, rows, scores),
                    "lleaves": repeated(lambda peer=peer, rows=rows: list(map(peer, rows))),
                }
                ours, theirs = (each / len(problems) for each in side_by_side(contenders, 7).values())
                assert np.array_equal(scores[0], booster.predict(rows[0], **ranking.ONE_THREAD))
                table.append([len(ranking.MIXED) * with_mixed, trees, count, ours, theirs, theirs / ours])
    header = ["Mixed features", "Trees", "Candidates", "Exported", "lleaves", "Speed-up"]
    print_table("Scoring a catalog with trees of 63 leaves (µs)", header, table)


def _ranker(library, forest, kernels, rows, scores):
    all_leaves, of_kernels = masks(forest.all_leaves[None]), masks(forest.possible_leaves(ranking.KERNEL, kernels))
    tables = np.array(forest.starts, np.uint32), np.array(forest.all_bounds), masks(forest.table), all_leaves
    shape = len(ranking.PROBLEM), ranking.MIXED.start, *scores.shape
    sizes = all_leaves.size, forest.feature_count
    return native(library, "rankCatalogs", *sizes, *tables, leaf_values(forest), of_kernels, *shape, rows, scores)


def time_selection(built, root, built_ins):
    booster, data = selection.trained(), catalogs.problem().to_bytes()
    folders = {f"{n:,} kernels": selection.ranked_engine(root / str(n), n, booster) for n in (1000, 10_000)}
    pairs = {name: (harness(built, each), selection.uncached(each, device="sm_90")) for name, each in folders.items()}
    pairs["The built-in engines, for sm_90"] = built_ins, selection.uncached(builtin=True, device="sm_90")
    contenders = {}
    for name, (library, in_python) in pairs.items():
        contenders[name, "C++"] = native(library, "selectFromBytes", data, len(data))
        contenders[name, "Python"] = repeated(partial(in_python, data))
        assert contenders[name, "C++"](1) == in_python(data).score
    took = side_by_side(contenders, 40)
    ours, python = ([took[name, language] for name in pairs] for language in ("C++", "Python"))
    rows = [(name, a, a / ours[0], b, b / a) for name, a, b in zip(pairs, ours, python, strict=True)]
    header = ["Catalog", "Exported", "Against 1,000 kernels", "Python", "Speed-up"]
    print_table("Uncached selection from a graph's bytes (µs)", header, rows)


def main():
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        build_built_ins(built := root / "built-in")
        built_ins = harness(built)
        time_the_rule(built, root / "rule")
        time_selection(built, root, built_ins)
        time_ranking(built_ins)


if __name__ == "__main__":
    main()
