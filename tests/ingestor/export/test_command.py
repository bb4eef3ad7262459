"""`ukd export`: what it chooses, what it refuses, and what it writes."""

import pytest

from tests.ingestor.authoring import Authored
from tests.uhd.models.ranked import BLOCK, Ranked


def exported(folder):
    return sorted(path.stem.removeprefix("engine_") for path in folder.glob("generated/engine_*.cpp"))


def test_it_exports_the_engines_of_its_folders_or_else_the_built_in_ones(ukd, engine, tmp_path):
    out, other = tmp_path / "out", Authored(tmp_path / "other", "test:other").write()
    assert ukd("export", "-d", other, "--engine", "ukd:relu", "-o", out)[0] == 0 and exported(out) == ["ukd_relu"]
    (out / "build").mkdir()
    status, text = ukd("export", engine.write(), "-d", other, "-o", out)
    assert (status, text.splitlines()[0]) == (0, "test:neg: 1 pack, 2 kernels")
    assert exported(out) == ["test_neg"] and (out / "build").is_dir()
    assert ukd("export", "-d", other, "-o", out)[0] == 0
    assert "ukd_conv_fwd" in exported(out) and all(name.startswith("ukd_") for name in exported(out))


def test_a_matcher_is_a_function_with_each_clause_under_its_line(ukd, engine, tmp_path):
    def files(out):
        assert ukd("export", engine.write(), "--no-builtin", "-o", out)[0] == 0
        return {path.relative_to(out).as_posix(): path.read_bytes() for path in out.rglob("*") if path.is_file()}

    engine.umd["name"] = "a negation"
    written = files(tmp_path / "first")
    assert written == files(tmp_path / "second")
    assert not any(str(tmp_path).encode() in data for data in written.values())
    function = written["generated/engine_test_neg.cpp"].decode().partition("bool matcher_a_negation(Scope& s) {")[2]
    comment, test = function.partition("\n}")[0].splitlines()[-3:-1]
    file, line, clause = comment.removeprefix("    // ").split(":")
    assert clause == ' $neg.operation == "NEG"' and "&w_NEG" in test
    assert "$neg.operation" in "".join((engine.folder / file).read_text().splitlines()[int(line) - 1 :][:3])


def test_it_writes_over_nothing_but_an_export(ukd, engine):
    status, text = ukd("export", engine.write(), "-o", engine.folder)
    assert status == 2 and "neither an empty folder nor an earlier export" in text
    assert not (engine.folder / "generated").exists()
    # A provider's own project may hold a copy of the header.
    (engine.folder / "ukd_select.h").touch()
    assert ukd("export", engine.folder, "-o", engine.folder)[0] == 2


def test_exporting_again_keeps_the_user_s_files_and_changes(ukd, engine, tmp_path):
    command = "export", engine.write(), "--no-builtin", "-o", (out := tmp_path / "out")
    assert ukd(*command)[0] == 0
    own, built = [out / "notes.txt", out / "generated" / "mine.cpp"], out / "generated" / "engine_test_neg.cpp"
    for path in own:
        path.write_text("mine")
    written = built.stat().st_mtime_ns
    assert ukd(*command)[0] == 0 and built.stat().st_mtime_ns == written

    engine.ued["name"] = "test:renamed"
    engine.write()
    for path in (edited := [out / "CMakeLists.txt", built]):
        path.write_text("mine")
    status, text = ukd(*command)
    assert status == 2 and "CMakeLists.txt, generated/engine_test_neg.cpp" in text and exported(out) == ["test_neg"]
    assert {path.read_text() for path in own + edited} == {"mine"}
    for path in edited:
        path.unlink()
    assert ukd(*command)[0] == 0 and exported(out) == ["test_renamed"] and all(path.exists() for path in own)


def _native_matcher(engine):
    engine.kdp["matchers"].append(engine.add("umd", "native", match_symbol="my.match")["id"])


def _plan_builder(engine):
    engine.kdp["dispatch"] = engine.add("udd", "native", dispatch_symbol="my.plan")["id"]


def _library(engine):
    engine.rank_by_file("onnx", BLOCK, lambda *_: b"")
    uhd = engine.extra["uhd0.uhd.json"]
    del uhd["onnx"]
    uhd |= {"adapter": "custom_library", "custom_library": {"library": "my.so", "symbol": "f", "hash": "0" * 64}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_native_matcher, 'the native symbol "my.match" is Python, and cannot be exported'),
        (_plan_builder, 'the native symbol "my.plan" is Python, and cannot be exported'),
        (lambda engine: engine.ued.update(graph_match={"native": "my.graph"}), 'the native symbol "my.graph"'),
        (lambda engine: engine.rank_by("native", {"symbol": "my.score"}), 'the native symbol "my.score"'),
        (lambda engine: engine.rank_by_file("onnx", BLOCK, lambda *_: b""), 'the ONNX model "model.bin" cannot be'),
        (_library, 'the library "my.so" is machine code'),
        (
            lambda engine: engine.kernels[0]["kernel_source"].update(build={"flags": ["-mllvm=-x"]}),
            '"-mllvm=-x" of "b64"',
        ),
        (lambda engine: engine.rank_by_file("tree_data", BLOCK, lambda *_: b"cut short"), "model.bin"),
        (lambda engine: engine.kernels[0].update(kernel_source={"kind": "kpack"}), "build makes kpack kernels"),
        (lambda engine: engine.kernels[0].update(kernel_source={"kind": "rocke"}), "build makes rocke kernels"),
        (lambda engine: engine.clauses.append("$x.nothing"), '"nothing"'),
        (
            lambda engine: engine.kernels[0].update(kernel_source={"kind": "hsaco", "file": "neg.hip", "symbol": "f"}),
            "neg.hip: ",
        ),
    ],
)
def test_what_cannot_be_exported_is_refused_by_name(ukd, tmp_path, change, message):
    change(engine := Ranked(tmp_path / "engine"))
    status, text = ukd("export", engine.write(), "--no-builtin", "-o", tmp_path / "out")
    assert status == 2 and message in text and not (tmp_path / "out").exists()
