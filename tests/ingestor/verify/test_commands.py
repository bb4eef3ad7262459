"""`ukd verify` and `ukd diff`."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from ingestor import Library
from ingestor.verify import Options, verify
from tests.ingestor.authoring import Authored
from tests.ingestor.verify.engines import starter
from tests.umd.testing.test_strategies import matcher_of
from umd import Graph, Matcher
from umd.files import jsonc

QUICK = ("--effort", 0.05, "-j", 1)
RELU = Path(__file__).parents[3] / "descriptors" / "relu"


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def report_of(printed):
    return json.JSONDecoder().raw_decode(printed)[0]


def test_a_new_engine_passes_and_its_coverage_is_shown(ukd):
    ukd("new", "mine")
    matcher = Path("mine/mine.umd.json")
    matcher.write_text(matcher.read_text().replace('"$y.packed",', '"$y.packed", {">=": ["$y.numel", 0]},'))
    status, printed = ukd("verify", "mine", "--strict", "--special-values", *QUICK)
    assert status == 0
    assert "4 of 4" in printed
    assert "1 of 1 packs passed" in printed
    assert printed.count("mine.umd.json:") == printed.count("$y.numel >= 0") == 1
    assert not Path("ukd-failures").exists()


@pytest.mark.usefixtures("without_builtin")
def test_a_failure_comes_with_the_command_that_shows_it(ukd):
    starter(Path("my engine"), ("if (i < count) ", ""))
    status, printed = ukd("verify", "my engine", "-o", "found", "--seed", 5, "--json", *QUICK)
    report = report_of(printed)
    (failure,) = report["failures"]
    assert (status, report["ok"], failure["kernel"]) == (1, False, "starter[dtype=FLOAT,block_size=64]")
    assert Graph.load(failure["graph"]).outputs[0].numel == 1
    status, printed = ukd(*shlex.split(failure["command"])[1:])
    assert status == 1
    assert failure["problem"] in printed


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda engine: engine.clauses.append({"<": ["$x.rank", 0]}), "$x.rank < 0 is false"),
        (lambda engine: engine.clauses.append({"==": ["$y.numel", 0]}), "only graphs that are empty"),
    ],
    ids=["impossible", "empty"],
)
@pytest.mark.usefixtures("without_builtin")
def test_a_pack_that_was_never_exercised_does_not_pass(ukd, monkeypatch, spoil, reason):
    monkeypatch.setattr("ingestor.verify.finding._PATIENCE", 10)
    engine = Authored(Path("engine"))
    del engine.kernels[1:]
    spoil(engine)
    status, printed = ukd("verify", engine.write(), *QUICK)
    assert status == 1
    assert "NOT EXERCISED" in printed
    assert reason in printed


@pytest.mark.usefixtures("without_builtin")
def test_a_pack_for_another_arch_neither_passes_nor_fails(ukd):
    engine = Authored(Path("engine/other"))
    engine.kdp.update(arch=["gfx942"])
    Path("engine").mkdir(exist_ok=True)
    status, printed = ukd("verify", engine.write(), *QUICK)
    assert status == 1
    assert "nothing was verified: there is no kernel for cpu" in printed
    starter(Path("engine/mine"))
    status, printed = ukd("verify", "engine", *QUICK)
    assert status == 0
    assert "for another device" in printed
    assert "1 of 1 packs passed" in printed


@pytest.mark.usefixtures("without_builtin")
def test_a_budget_that_ends_before_every_kernel_has_run_does_not_pass(ukd):
    status, printed = ukd("verify", starter(Path("engine")), "--budget", 1e-9, "-j", 1)
    assert status == 1
    assert "starter[dtype=FLOAT,block_size=64] never ran" in printed


@pytest.mark.usefixtures("without_builtin")
def test_a_kernel_without_its_source_does_not_pass(ukd):
    file = starter(Path("engine")) / "starter.kdp.json"
    pack = json.loads(file.read_text())
    lost = json.dumps(pack["kernelDescriptors"][0]).replace("starter.hip", "lost.hip").replace("[64]", "[128]")
    pack["kernelDescriptors"].append(json.loads(lost) | {"id": "5a0c1c52-58a1-4f0e-9d55-7b1f6f0d2a11"})
    file.write_text(json.dumps(pack))
    status, printed = ukd("verify", "engine", *QUICK)
    assert status == 1
    assert "1 of 2   INCOMPLETE" in printed
    assert "block_size=128] never ran" in printed


def test_winograd_fails_on_masked_data_unless_it_states_its_relaxation(ukd):
    folder = shutil.copytree(RELU.parent / "conv_fwd", Path("conv"), ignore=shutil.ignore_patterns("sm_90"))
    file = folder / "winograd.kdp.json"
    pack = jsonc.parse(file.read_bytes())
    del pack["kernelDescriptors"][0]["variants"][1:]
    file.write_text(json.dumps(pack))
    library = Library(folder, builtin=False, device="cpu")
    (relaxed,) = verify(library, Options(effort=0.001), packs=["winograd"], clauses=False).packs
    assert relaxed.ok
    assert "masked" in relaxed.not_held_to

    del pack["relaxations"]
    file.write_text(json.dumps(pack))
    library = Library(folder, builtin=False, device="cpu")
    (failure,) = verify(library, Options(effort=0.05, shrink=False), packs=["winograd"], clauses=False).failures
    assert (failure.status, failure.data) == ("wrong", "masked")
    failure.graph.save("graph.json")
    run = ("run", "graph.json", "--kernel", failure.kernel)
    status, printed = ukd(*run, "-d", folder, "--no-builtin")
    assert status == 1
    assert f"on masked data, {failure.problem}" in printed
    status, printed = ukd(*run)
    assert status == 0
    assert "data    ordinary; its relaxations are winograd" in printed


@pytest.mark.usefixtures("without_builtin")
def test_hard_data_is_in_the_command_and_a_relaxation_in_the_report(ukd):
    file = starter(Path("engine"), ("ukd::to_float(a[i])", "fmaxf(ukd::to_float(a[i]), -1e30f)")) / "starter.kdp.json"
    (failure,) = report_of(ukd("verify", "engine", "--json", *QUICK)[1])["failures"]
    assert failure["command"].endswith("--data special")
    status, printed = ukd(*shlex.split(failure["command"])[1:])
    assert status == 1
    assert failure["problem"] in printed

    file.write_text(json.dumps(json.loads(file.read_text()) | {"relaxations": ["finite"]}))
    status, printed = ukd("verify", "engine", *QUICK)
    assert status == 0
    assert "not held to special data, as it states finite" in printed
    assert [ukd("run", failure["graph"], "-d", "engine", *flags)[0] for flags in ([], ["--allow", "finite"])] == [1, 0]


@pytest.mark.usefixtures("without_builtin")
def test_descriptors_that_did_not_load_do_not_pass(ukd):
    folder = starter(Path("engine"))
    (folder / "other.kdp.json").write_text("{")
    status, printed = ukd("verify", folder, "--budget", 0.5, "-j", 1)
    assert status == 1
    assert "did not load" in printed


@pytest.mark.usefixtures("without_builtin")
def test_an_imported_file_gives_the_reference(ukd):
    Path("mine.py").write_text(
        "from ingestor.reference import reference\n"
        "reference('pointwise', 'MUL')(lambda node, in_0, in_1: {'out_0': in_0.values * in_1.values + 1})\n"
    )
    status, printed = ukd("verify", starter(Path("engine")), "--import", "mine.py", *QUICK)
    assert status == 1
    assert "FAILED (wrong)" in printed
    assert "--import mine.py" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "no such file or folder"),
        (["."], "has no usable pack"),
        (["--pack", "nothing*"], "that fits nothing*"),
        (["--pack", "dense", "--pack", "dnese"], "that fits dnese"),
        (["--budget", "0"], "--budget must be above 0"),
        (["--device", "gfx94z"], "is not cpu, hip"),
        (["--import", "missing.py"], "missing.py: cannot be imported"),
    ],
)
def test_unusable_input_is_refused(ukd, arguments, message):
    status, printed = ukd("verify", *arguments)
    assert status == 2
    assert message in printed


def written(name, *clauses):
    Path(name).write_text(json.dumps(matcher_of(*clauses)))
    return name


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"<=": ["$a.dims[-1]", 4096]}, {"<": ["$a.dims[-1]", 4096]}),
        ("$a.packed", {"and": ["$a.packed", {"!=": [{"*": ["$c.dims[0]", 3]}, 370371]}]}),
        ({"divisible": ["$b.dims[-1]", 64]}, {"divisible": ["$b.dims[-1]", 32]}),
        ({"<": ["$c.numel", 2147483648]}, {"<": ["$c.span", 2147483648]}),
        ({"in": ["$c.dtype", ["HALF", "BFLOAT16"]]}, {"==": ["$c.element_bytes", 1]}),
        ({"has_layout": ["$b", [1, 0]]}, {"==": ["$b.stride_order", [1, 0]]}),
    ],
    ids=["a limit", "one value", "a multiple", "span", "types", "layout"],
)
def test_diff_writes_a_graph_on_which_they_differ(ukd, first, second):
    files = written("a.umd.json", first), written("b.umd.json", second)
    status, printed = ukd("diff", *files, "-o", "graph.json", "--json")
    graph = Graph.load("graph.json")
    assert (status, report_of(printed)["differ"]) == (1, True)
    assert Graph.from_json(json.dumps(report_of(printed)["graph"])) == graph
    assert sorted(bool(Matcher.load(file).match(graph)) for file in files) == [False, True]


def test_diff_says_how_hard_it_looked(ukd):
    first = written("a.umd.json", {"<": ["$a.rank", 4]})
    status, printed = ukd("diff", first, written("b.umd.json", {"!": {">=": ["$a.rank", 4]}}), "--json")
    report = report_of(printed)
    assert (status, report["differ"], report["graph"], report["proved"]) == (0, False, None, False)
    assert report["graphs"] > report["both_accepted"] > 500


def test_diff_proves_matchers_equal_only_if_every_test_is_the_same(ukd):
    clauses = [{"<": ["$a.rank", 4]}, "$b.packed"]
    first, second = written("a.umd.json", {"and": clauses}), written("b.umd.json", {"and": clauses[::-1]})
    assert ukd("diff", first, second) == (0, "No difference: they have the same pattern and the same clauses.\n")
    Path(second).write_text(json.dumps(json.loads(Path(second).read_text()) | {"allow_override_shape": True}))
    for files in ((first, second), (second, first)):
        status, printed = ukd("diff", *files)
        assert (status, "is_override_shape_enabled" in printed) == (1, True)


def test_diff_does_not_pass_matchers_that_accept_nothing(ukd, monkeypatch):
    monkeypatch.setattr("umd.testing.explorer.PERSISTENT", 2)
    status, printed = ukd("diff", written("a.umd.json", {"==": ["$graph.node_count", 0]}), "a.umd.json")
    assert status == 1
    assert "Neither was seen to accept any graph" in printed


def test_diff_chooses_the_kernel_and_the_device_too(ukd):
    first, second = (
        written(name, {relation: ["$kernel.bytes", "$device.lds_size"]})
        for name, relation in (("a.umd.json", "<"), ("b.umd.json", "<="))
    )
    status, printed = ukd("diff", first, second, "--device", "gfx942")
    assert status == 1
    assert "$kernel.bytes = 65536" in printed


def test_diff_reads_a_matcher_without_nodes_in_its_pack(ukd):
    changed = Path("dense.umd.json")
    changed.write_text((RELU / changed).read_text().replace("$x.alignment, 16", "$x.alignment, 8"))
    status, printed = ukd("diff", RELU / changed, changed)
    assert status == 1
    assert "alignment 8" in printed
    status, printed = ukd("diff", RELU / changed, changed, "--no-builtin")
    assert status == 2
    assert "add its folder with -d" in printed
