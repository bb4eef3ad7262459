import os
import shutil

import pytest


@pytest.fixture
def needs_flatc():
    if not shutil.which("flatc"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("flatc is not installed")
