"""Descriptor folders that installed packages offer."""

import sys
from importlib.metadata import entry_points

import pytest

from ingestor import Library
from ingestor.loading import packages
from tests.ingestor.authoring import Authored


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(name, target, code=""):
        (tmp_path / f"{name}-1.0.dist-info").mkdir()
        entries = f"[console_scripts]\na = b:c\n\n[ukd.descriptors]\n# Ours.\nkernels = {target}\n\n[other]\nd = e\n"
        (tmp_path / f"{name}-1.0.dist-info" / "entry_points.txt").write_text(entries)
        engine = Authored(tmp_path / name / "kernels", f"{name}:neg")
        engine.write()
        (tmp_path / name / "__init__.py").write_text(code)
        monkeypatch.syspath_prepend(tmp_path)
        return engine

    yield install
    for name in ("acme", "broken"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("target", "code"),
    [
        ("acme.kernels", "raise SystemExit"),
        ("acme", "raise SystemExit"),
        ("acme:FOLDER", "FOLDER = __path__[0] + '/kernels'"),
        ("acme:folder", "def folder(): return __path__[0]"),
    ],
)
def test_a_package_offers_a_folder(install, target, code):
    install("acme", target, code)
    assert [engine.name for engine in Library(builtin=False).engines] == ["acme:neg"]


def test_entries_are_read_as_the_standard_library_reads_them(install):
    install("acme", "acme.kernels")
    standard = [(each.name, each.value) for each in entry_points(group=packages.GROUP)]
    assert [entry[1:] for entry in packages._entry_points()] == standard == [("kernels", "acme.kernels")]


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("broken.lost", "lost is not a folder"),
        ("absent", "no package has that name"),
        ("broken:x", "ZeroDivisionError"),
    ],
)
def test_a_broken_package_costs_only_its_own_folder(install, caplog, target, cause):
    install("acme", "acme.kernels")
    install("broken", target, "1 / 0")
    assert [engine.name for engine in Library(builtin=False).engines] == ["acme:neg"]
    assert f'broken: the ukd.descriptors entry "kernels = {target}" is left out' in caplog.text and cause in caplog.text


def test_list_and_check_see_the_folder(install, ukd):
    engine = install("acme", "acme.kernels")
    assert "acme:neg" in ukd("list", "--no-builtin")[1]
    engine.clauses.append({"==": ["$x.colour", 1]})
    engine.write()
    status, printed = ukd("check", "--no-builtin")
    assert status == 1 and "colour" in printed
