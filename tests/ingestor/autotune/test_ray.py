"""`--ray`, on a cluster that the test starts on this machine."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.ingestor.autotune.tunable import REFERENCE

# The first keeps Ray on loopback, where it would otherwise look for an outward address.
LOCAL = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "token"}

# The first kernel to run names its pool's process in a link, and then waits.
STALL = """
extern "C" int getppid(), pause();
extern "C" int symlink(const char*, const char*);
__device__ void stall_once() {
    char parent[20];
    __builtin_snprintf(parent, sizeof parent, "%d", getppid());
    if (symlink(parent, MARK) == 0) pause();
}
"""
# The process that computes the reference of one problem dies, as it would for lack of memory.
DIE = '    if edges["inputs[0]"].values.size == 9: __import__("os")._exit(7)\n'


@pytest.fixture
def cluster(monkeypatch):
    if find_spec("ray") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Ray is not installed")
    for name, value in (LOCAL | {"RAY_AUTH_TOKEN": os.urandom(16).hex()}).items():
        monkeypatch.setenv(name, value)
    # Ray's sockets need a shorter path than pytest's.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        monkeypatch.setenv("TMPDIR", folder)
        command = [sys.executable, Path(__file__).with_name("ray_head.py"), folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as head:
            address = head.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield address


def test_the_work_spreads_over_a_cluster_and_survives_a_killed_worker(engine, cluster, tmp_path):
    mark = tmp_path / "stalled"
    engine.serve_a_custom_op()
    (tmp_path / "negated.py").write_text(REFERENCE.replace("    return", DIE + "    return"))
    engine.offer("right", "first_half")
    engine.pose(*range(9, 20))
    engine.source = '#include "stall.h"\n' + engine.source.replace("const int i", "stall_once(); const int i")
    (engine.write() / "stall.h").write_text(STALL.replace("MARK", json.dumps(str(mark))))
    options = ("--ray", cluster, "--device", "cpu", "--no-train", "--json", "--timeout", 600)
    options += ("--import", tmp_path / "negated.py")
    command = [sys.executable, "-m", "ingestor.cli", *engine.command(*options)]
    journal = engine.output / ".autotune" / "journal"
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            # While one pool is stalled, only another can get anything done.
            while not (mark.is_symlink() and journal.exists()):
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.05)
            # The nodes have copies of the sources, and need no shared folder.
            assert list(Path(os.environ["TMPDIR"]).glob("ukd-*/**/stall.h"))
            assert list(Path(os.environ["TMPDIR"]).glob("ukd-*/**/negated.py"))
            os.kill(int(mark.readlink().name), signal.SIGKILL)
            printed, errors = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == 1, errors
    summary = json.loads(printed)
    assert (summary["measured"], summary["left"]) == (10, 0)
    assert summary["skipped"] == {"problems/9": "the worker process exited with status 7"}
    verdicts = [(row["kernel"], row["validation"].partition(":")[0]) for row in engine.rows()]
    assert sorted(verdicts) == [("first_half", "unwritten")] * 10 + [("right", "verified")] * 10
