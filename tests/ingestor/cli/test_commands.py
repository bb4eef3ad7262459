import json
import re
import resource
import subprocess
import sys
from importlib.metadata import version

import pytest
from jsonschema import Draft202012Validator

from ingestor.cli import COMMANDS
from tests.ingestor.authoring import negation


@pytest.fixture
def graph(tmp_path):
    negation().save(tmp_path / "graph.json")
    return tmp_path / "graph.json"


def test_help_names_every_command(ukd):
    status, printed = ukd("--help")
    assert status == 0
    assert all(f" {name} " in printed for name in COMMANDS)


def test_version_is_the_package_s(ukd):
    assert ukd("--version") == (0, f"ukd {version('ukd')}\n")


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_no_python_type_for_an_option(ukd, name):
    status, printed = ukd(name, "-h")
    assert status == 0
    assert not re.findall(r"INTEGER|FLOAT|TEXT|PATH", printed.partition("Options:")[2])


@pytest.mark.parametrize("name", ["mine", "acme:starter", "my dir/naïve"])
def test_a_new_engine_passes_check_and_runs_at_once(ukd, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    folder = name.removeprefix("acme:")
    assert ukd("new", name)[0] == 0
    assert ukd("check", "--strict", folder) == (0, "6 files checked: no faults\n")
    status, printed = ukd("run", f"{folder}/graph.json", "-d", folder, "--json")
    assert (status, json.loads(printed)["verified"]) == (0, True)


def test_new_gives_fresh_ids_and_overwrites_nothing(ukd, tmp_path):
    assert ukd("new", tmp_path / "a")[0] == ukd("new", "b", "-o", tmp_path / "b")[0] == 0
    ids = [set(re.findall(r"[0-9a-f-]{36}", (tmp_path / name / f"{name}.kdp.json").read_text())) for name in "ab"]
    assert (len(ids[0]), ids[0] & ids[1]) == (5, set())
    assert ukd("new", tmp_path / "a") == (
        2,
        f"error: {tmp_path / 'a'} already exists; choose another name, or another folder with -o\n",
    )
    assert ukd("new", 'a"b')[0] == 2


def test_new_can_be_tried_again_after_a_write_fails(ukd, tmp_path):
    def allow_only_small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (800, 800))

    command = [sys.executable, "-B", "-m", "ingestor.cli", "new", tmp_path / "mine"]
    failed = subprocess.run(command, capture_output=True, text=True, preexec_fn=allow_only_small_files)
    assert failed.returncode == 2
    assert re.fullmatch(r"error: .*\.json: File too large\n", failed.stderr)
    assert ukd("new", tmp_path / "mine")[0] == 0


def test_check_gives_each_fault_as_json(ukd, engine):
    engine.clauses[1] = {"==": ["$neg.operation", "NEGG"]}
    status, printed = ukd("check", engine.write() / "neg.umd.json", "--json")
    report = json.loads(printed)
    (fault,) = report["diagnostics"]
    assert (status, report["ok"], fault["severity"], fault["path"]) == (1, False, "error", "criteria.and[1].==[1]")
    assert '"NEGG"' in (engine.folder / "neg.umd.json").read_text().splitlines()[fault["line"] - 1]


def test_strict_makes_errors_of_warnings(ukd, engine):
    (engine.write() / "neg.hip").unlink()
    assert (ukd("check", engine.folder)[0], ukd("check", "--strict", engine.folder)[0]) == (0, 1)


def test_a_file_may_rely_on_its_schema_alone(ukd, engine, tmp_path):
    (tmp_path / "rule.json").write_text(json.dumps(engine.umd))
    assert ukd("check", tmp_path / "rule.json")[0] == 0
    (tmp_path / "rule.json").write_text("{}")
    assert "its kind is not known" in ukd("check", tmp_path / "rule.json")[1]


def test_checking_nothing_is_not_a_pass(ukd, tmp_path):
    assert ukd("check", tmp_path / "absent")[0] == ukd("check", tmp_path)[0] == 2


def test_select_explains_scores_ties_and_declines(ukd, engine, graph):
    engine.kernels += [engine.kernel("half", block=64, dtype="HALF"), engine.kernel("b2048", block=2048)]
    status, printed = ukd("select", graph, "-d", engine.write(), "--no-builtin", "--explain")
    assert status == 0
    assert re.search(r"2  b256 +0 +priority\n", printed)
    assert "knob block: 64, 256; default 64" in printed
    assert re.search(
        r"test:neg / kdp   declined at neg.umd.json:\d+\n"
        r'  \$x.dtype == \$kernel.dtype is false   \$x.dtype = "FLOAT", \$kernel.dtype = "HALF"   \(half\)',
        printed,
    )
    assert "block.x is 2048, and must be a whole number from 1 to 1024   (b2048)" in printed


def test_an_engine_for_other_ops_is_explained_once_and_last(ukd, engine, graph):
    engine.kernels.append(engine.kernel("half", block=64, dtype="HALF"))
    printed = ukd("select", graph, "-d", engine.write(), "--explain")[1]
    assert printed.count("ukd:conv_fwd") == 1
    assert printed.endswith(
        'ukd:conv_fwd   declined\n  the node "conv" needs convolution_fwd, and the graph has pointwise\n'
    )
    assert "ukd:conv_fwd" not in ukd("select", graph)[1]


@pytest.mark.parametrize(("dtype", "meant"), [("FLOAT16", "HALF"), ("float", "FLOAT")])
def test_metadata_that_can_equal_no_data_type_is_a_warning(ukd, engine, dtype, meant):
    engine.kernels.append(engine.kernel("misspelt", block=64, dtype=dtype))
    status, printed = ukd("check", engine.write())
    assert status == 0
    assert (
        f'warning: "{dtype}" is not a data type; did you mean "{meant}"? (at kernelDescriptors[2].metadata.dtype)'
        in printed
    )


def test_an_id_that_is_missing_points_to_the_file_that_cannot_be_read(ukd, engine, graph):
    matcher = engine.write() / "neg.umd.json"
    matcher.write_text(matcher.read_text()[:-5])
    assert f"unless {matcher} does, which cannot be read" in ukd("check", engine.folder)[1]
    assert ukd("select", graph, "-d", engine.folder)[1].count(f"{matcher}:") == 1


@pytest.mark.parametrize("command", ["select", "run", "compile"])
def test_an_engine_beside_the_graph_that_is_not_loaded_is_pointed_out(ukd, engine, command):
    negation().save(graph := engine.write() / "graph.json")
    assert f"add: -d {engine.folder}" in ukd(command, graph)[1]
    assert "add: -d" not in ukd("select", graph, "-d", engine.folder.parent)[1]


def test_the_one_error_that_a_command_shows_is_the_cause(ukd, engine, graph):
    engine.kmd["fields"][0]["type"] = "INT"
    printed = ukd("select", graph, "-d", engine.write())[1]
    assert 'did you mean "int"?' in printed and "and 2 more" in printed


def test_compile_gives_the_defines_that_a_kernel_gets(ukd, tmp_path):
    ukd("new", folder := tmp_path / "mine")
    printed = ukd("compile", folder / "graph.json", "-d", folder, "--knob", "block_size=64", "--json")[1]
    assert json.loads(printed)["launches"][0]["defines"] == {"T": "FLOAT", "BLOCK_SIZE": 64}


def test_list_says_when_nothing_is_loaded(ukd):
    assert ukd("list", "--no-builtin") == (0, "No engine is loaded.\n")


def test_select_as_json(ukd, engine, graph):
    status, printed = ukd("select", graph, "-d", engine.write(), "--knob", "block=256", "--json")
    report = json.loads(printed)
    assert (status, report["candidates"]) == (
        0,
        [
            {
                "engine": "test:neg",
                "kernel": "b256",
                "id": engine.kernels[1]["id"],
                "score": None,
                "metadata": {"dtype": "FLOAT", "block": 256},
                "relaxations": [],
                "workspace_bytes": 0,
            }
        ],
    )
    assert all(each.keys() == {"name", "reason"} for each in report["declined"])
    assert ukd("select", graph, "--json")[0] == 1
    assert ukd("select", graph, "--knob", "block")[0] == ukd("select", graph, "--device", "tpu")[0] == 2


def test_list_shows_what_loaded_and_what_was_quarantined(ukd, engine):
    engine.kernels[0]["metadata"]["block"] = "wide"
    engine.kdp["name"] = "[bold]\x1b[2J"
    status, printed = ukd("list", "-d", engine.write(), "--no-builtin", "--kernels")
    assert status == 0
    assert "knobs: block\n  [bold]\\x1b[2J   1 kernel\n    b256\n\nQuarantined:" in printed
    report = json.loads(ukd("list", "-d", engine.folder, "--no-builtin", "--json")[1])
    assert [each["reason"] for each in report["quarantined"]] == ['"block" is of type int, but "wide" is not']


@pytest.mark.parametrize("kind", ["ued", "kmd", "umd", "udd", "kdp"])
def test_a_schema_takes_a_good_file_and_refuses_an_unknown_key(ukd, engine, kind):
    validator = Draft202012Validator(json.loads(ukd("schema", kind)[1]))
    assert validator.is_valid(getattr(engine, kind) | {"$schema": "s.json", "x-owner": "me"})
    assert not validator.is_valid(getattr(engine, kind) | {"owner": "me"})


def test_select_imports_nothing_heavy(engine, graph):
    command = [sys.executable, "-X", "importtime", "-m", "ingestor.cli", "select", graph, "-d", engine.write()]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert not re.search(
        r"\| +(lightgbm|jsonschema|hypothesis|matplotlib|torch|cuda|hip|rich\.console)$", imported, re.M
    )
