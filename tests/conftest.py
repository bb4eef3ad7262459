import gc
import os
import shutil
import signal
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, settings

from ingestor.reference import evaluation
from ingestor.selection import natives
from umd.testing import space

REPOSITORY = Path(__file__).parents[1]
SHARED_DATA = Path(os.environ.get("UKD_SHARED_DATA", REPOSITORY.parent / "shared" / "data"))
NO_SHARED_DATA = f"hipDNN's sample data is not in {SHARED_DATA}"
# Tests that take a sample of kernels, cases or archs then take them all. That takes many minutes.
EXHAUSTIVE = bool(os.environ.get("UKD_TEST_EXHAUSTIVE"))
# CI has no GPU, but installs all else. So there a skip is a failure, unless its reason has one of these.
EXCUSES = [
    "there is no GPU",
    "needs a GPU",
    "Clang does not check",
    "paths here cannot be so long",
    NO_SHARED_DATA,
    # CI has ROCm 6.3.
    "this HIPRTC is older than gfx950",
    # ROCm is built only for x86-64.
    *(["compiling for AMD GPUs needs"] if os.uname().machine != "x86_64" else []),
]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Keeps the user's own cache and settings out of the tests, and out of the processes that they start."""
    for name in ("UKD_PATH", "UKD_DISABLE"):
        os.environ.pop(name, None)
    os.environ["UKD_CACHE"] = str(REPOSITORY / ".pytest_cache" / "ukd")
    os.environ["UKD_DEVICE"] = "cpu"
    if (REPOSITORY / ".rocm").is_dir():
        os.environ.setdefault("ROCM_PATH", str(REPOSITORY / ".rocm"))
    # Each core has a worker already, and the idle threads of NumPy, PyTorch and LightGBM spin.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # The tests have Inductor compile a few tiny loops, for which probing the compiler and precompiling never pay.
    os.environ |= {"TORCHINDUCTOR_VEC_ISA_OK": "0", "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0"}
    # Many containers set this, and then each of hundreds of processes would compile all that it imports.
    if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
        sys.pycache_prefix = os.environ["PYTHONPYCACHEPREFIX"] = str(REPOSITORY / ".pytest_cache" / "bytecode")
        sys.dont_write_bytecode = False
    # A shell's background jobs ignore Ctrl-C, and the tests that send it would then wait for ever.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # As the command line does. Importing the tests makes many objects and little garbage.
    gc.set_threshold(100_000)


def _fail_if_skipped_in_ci(report):
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if not any(excuse in reason for excuse in EXCUSES):
            report.outcome, report.longrepr = "failed", f"CI must run this. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped_in_ci((yield))


@pytest.fixture(autouse=True)
def forget_registrations():
    """No test sees the references, generators or native symbols that another registered."""
    with patch.dict(evaluation._references), patch.dict(space.GENERATORS), patch.dict(natives._registered):
        yield


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        # A folder that was asked for by name must be there.
        (pytest.fail if "UKD_SHARED_DATA" in os.environ else pytest.skip)(NO_SHARED_DATA)
    return SHARED_DATA


def _need_compiler(arch):
    from ingestor.backends import CompileError, find_target
    from ingestor.backends.compiler import source_key
    from ingestor.recipe import Source

    try:
        source_key(Source(REPOSITORY / "kernels" / "common" / "ukd.h", "any"), find_target(arch))
    except CompileError as missing:
        pytest.skip(str(missing))


@pytest.fixture(scope="session")
def hiprtc():
    """Skips a test where the real HIPRTC is missing."""
    _need_compiler("gfx942")


@pytest.fixture(scope="session")
def nvrtc():
    """Skips a test where NVRTC is missing."""
    _need_compiler("sm_90")


@pytest.fixture
def needs_flatc():
    if not shutil.which("flatc"):
        pytest.skip("flatc is not installed")


@pytest.fixture
def without_builtin(monkeypatch, tmp_path_factory):
    """Hides the built-in engines, for a test of other ones. Loading them takes longer than most commands do."""
    empty = tmp_path_factory.mktemp("builtin")
    monkeypatch.setattr("ingestor.library.built_in_folder", lambda: empty)


@pytest.fixture
def ukd(capsys):
    """Runs the command line in this process. Gives the exit status, and all that it printed."""
    from ingestor.cli import main

    def run(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        return stopped.value.code, printed.out + printed.err

    return run
