"""docs/python.md lists just the names that the packages export, and the manual imports no other."""

import re
from importlib import import_module

import pytest

from tests.docs.pages import PAGES, REPOSITORY, fences

_, *SECTIONS = (REPOSITORY / "docs" / "python.md").read_text("utf-8").split("\n## ")
LISTED = {
    section.split("`")[1]: set(re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\|([^|]*)", section))))
    for section in SECTIONS
}


@pytest.mark.parametrize("module", LISTED)
def test_the_page_lists_what_is_exported(module):
    imported = import_module(module)
    assert LISTED[module] == set(imported.__all__)
    assert [name for name in imported.__all__ if not hasattr(imported, name)] == []


def test_samples_import_only_public_names():
    code = [fence.content for page in PAGES for fence in fences(page)]
    code += [file.read_text("utf-8") for file in (REPOSITORY / "examples").glob("*.py")]
    imports = re.findall(r"(?m)^from ((?:umd|uhd|ingestor)[\w.]*) import (.*)", "\n".join(code))
    used = {f"{module}.{name}" for module, names in imports for name in names.split(", ")}
    public = {*LISTED, *(f"{module}.{name}" for module, names in LISTED.items() for name in names)}
    assert "umd.Graph" in used
    assert used <= public
