"""The exported plugin, with the real HIPRTC and a stand-in for the HIP runtime."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from ingestor import Library
from tests.ingestor.export.building import HERE, export, run


@pytest.fixture(autouse=True)
def needs_cmake():
    if not shutil.which("cmake"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("cmake is not installed")


@pytest.mark.usefixtures("hiprtc", "needs_flatc")
def test_a_host_drives_the_plugin():
    # conda-forge's HIPRTC needs its own C++ library, which must be loaded before NumPy loads the system's.
    own = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib", "libstdc++.so.6")
    preload = {"LD_PRELOAD": str(own)} if own.exists() else {}
    run(sys.executable, "-m", "pytest", "-q", HERE / "plugin_cases.py", env=os.environ | preload)


def test_without_rocm_the_plugin_is_skipped_with_a_message(engine, tmp_path):
    project = export(Library(engine.write(), builtin=False), tmp_path / "out [1]")
    nowhere = f"-DCMAKE_FIND_ROOT_PATH={tmp_path}", "-DCMAKE_FIND_ROOT_PATH_MODE_LIBRARY=ONLY"
    assert "Skipping the hipDNN plugin" in run("cmake", "-S", project, "-B", project / "build", *nowhere)
    targets = run("cmake", "--build", project / "build", "--target", "help")
    assert "ukd-select" in targets and "ukd_select" in targets and "ukd_plugin" not in targets
    assert "engine_test_neg.cpp" in "".join(path.read_text() for path in project.rglob("unity_*.cxx"))
