"""The commands where paths, folders and streams are not as they should be."""

import json
import os
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from ingestor.backends.cache import DiskCache
from ingestor.problems.reading import Problems
from umd.files.disk import write_atomically

pytestmark = pytest.mark.usefixtures("without_builtin")


@pytest.fixture
def engine(ukd, tmp_path):
    ukd("new", "product", "-o", tmp_path / "product")
    return tmp_path / "product"


def test_no_command_writes_over_its_own_input(ukd, engine):
    graph, arrays, link = engine / "graph.json", engine / "arrays.npz", engine / "link.json"
    np.savez(arrays, a=np.ones((2, 3, 100)))
    link.symlink_to(graph)
    before = {file: file.read_bytes() for file in engine.iterdir()}
    for arguments in [
        ("convert", graph, link),
        ("compile", graph, "-d", engine, "-o", graph),
        ("compile", graph, "-d", engine, "-o", engine / "product.hip"),
        ("run", graph, "-d", engine, "--outputs", graph),
        ("run", graph, "-d", engine, "--inputs", arrays, "--outputs", arrays),
    ]:
        status, printed = ukd(*arguments)
        assert status == 2 and f"{arguments[-1]} is also an input" in printed
    assert {file: file.read_bytes() for file in engine.iterdir()} == before


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_json_gives_back_a_path_that_is_not_utf8(ukd, engine):
    target = engine / os.fsdecode(b"caf\xe9.fb")
    status, printed = ukd("convert", engine / "graph.json", target, "--json")
    assert (status, Path(json.loads(printed)["file"])) == (0, target)


@pytest.mark.parametrize("name", ["file/out", "missing/out", "."])
def test_a_failed_write_names_the_file_and_leaves_no_draft(tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(OSError) as raised:
        write_atomically(tmp_path / name, b"data")
    assert (raised.value.filename, os.listdir(tmp_path)) == (str(tmp_path / name), ["file"])  # noqa: PTH208


def test_an_output_folder_that_is_a_loop_of_links_is_an_error(ukd, engine):
    (engine / "loop").symlink_to("loop")
    assert ukd("autotune", engine / "graph.json", "-o", engine / "loop")[0] == 2


def test_a_user_with_no_home_has_no_cache(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("UKD_CACHE", "~no-such-user/cache")
    cache = DiskCache("test", 1 << 20)
    cache.put("key", b"value")
    assert cache.get("key") is None and not any(tmp_path.iterdir())


def test_a_command_runs_with_no_stdout(ukd, engine, monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    assert ukd("check", engine) == (0, "")


def test_a_cxx_with_an_open_quote_is_an_error(ukd, engine, monkeypatch):
    monkeypatch.setenv("CXX", "'g++")
    assert ukd("compile", engine / "graph.json", "-d", engine) == (
        2,
        "error: CXX is not a command: No closing quotation\n",
    )


def test_folders_nested_past_the_recursion_limit_are_searched(ukd, engine, tmp_path, request):
    # Inductor doubles the limit for good, and no path can be that deep.
    request.addfinalizer(partial(sys.setrecursionlimit, sys.getrecursionlimit()))
    sys.setrecursionlimit(1000)
    deep = tmp_path / "top"
    deep.mkdir()
    try:
        for _ in range(sys.getrecursionlimit()):
            (deep := deep / "d").mkdir()
    except OSError:
        os.removedirs(deep.parent)
        pytest.skip("paths here cannot be so long")
    moved = engine.rename(deep / "e")
    try:
        assert ukd("check", tmp_path / "top") == (0, "6 files checked: no faults\n")
        assert len(Problems([str(tmp_path / "top")]).benchmarks) == 1
    finally:  # pytest's own cleaning recurses
        moved.rename(engine)
        os.removedirs(deep)


def test_inputs_from_a_device_are_refused_unread(ukd, engine):
    status, printed = ukd("run", engine / "graph.json", "-d", engine, "--inputs", os.devnull)
    assert status == 2 and "not a regular file" in printed
