"""What import-linter cannot check about the source tree."""

import re
import tomllib
from collections import Counter

from tests.conftest import REPOSITORY

MODULES = [path for top in ("umd", "uhd", "ingestor") for path in (REPOSITORY / top).rglob("*.py")]


def test_no_two_classes_share_a_name():
    names = Counter(name for path in MODULES for name in re.findall(r"(?m)^class _?(\w+)", path.read_text()))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_wheel_has_every_package():
    listed = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(REPOSITORY).parts) for path in MODULES}
    assert found - set(listed) == set()
