"""However a compile ends, it leaves no process and no file; and a fork inherits no lock that is held."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from ingestor.backends import CompileError
from ingestor.backends.child import Child, Lost
from ingestor.backends.compiler import compile_source
from tests.ingestor.authoring import Authored, negation
from tests.ingestor.backends.launching import write_source

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="processes are found through /proc")

# The preprocessor would take days over this, in little memory.
ENDLESS = "#define M0\n" + "".join(f"#define M{n + 1} M{n} M{n}\n" for n in range(45)) + "M45\n"


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """The temporary folder, which also marks each process that is started."""
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr("tempfile.tempdir", None)
    monkeypatch.setattr("ingestor.backends.child._spares", {})
    yield folder
    for pid in processes(folder):
        os.kill(pid, signal.SIGKILL)


def processes(folder):
    """The name of each process that was started with the folder, or with one inside it, by pid."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if f"TMPDIR={folder}".encode() in (process / "environ").read_bytes():
                found[int(process.name)] = (process / "comm").read_text().strip()
    return found


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def assert_nothing_is_left(folder):
    wait_for(lambda: not processes(folder))
    assert (processes(folder), list(folder.iterdir())) == ({}, [])


@pytest.mark.parametrize(
    ("command", "ending"),
    [("verify", signal.SIGINT), ("autotune", signal.SIGTERM), ("run", signal.SIGHUP), ("compile", signal.SIGKILL)],
)
def test_a_command_that_is_stopped_in_a_compile_leaves_nothing(tmp_path, temporary, command, ending):
    engine = Authored(tmp_path / "neg")
    engine.source += ENDLESS
    folder, graph = engine.write(), tmp_path / "graph.json"
    negation().save(graph)
    arguments = [folder] if command == "verify" else [graph, "-d", folder]
    arguments += ["-o", tmp_path / "tuned"] if command == "autotune" else []
    # A shell starts background jobs with some signals ignored.
    script = "import signal as s; s.signal(s.SIGINT, s.default_int_handler); s.signal(s.SIGHUP, s.SIG_DFL)\n"
    script += "from ingestor.cli import main; main()"

    def is_compiling():
        return any(ENDLESS in read(file) for file in temporary.glob("ukd-*/ukd-*/*neg.hip"))

    def read(file):
        with suppress(OSError):
            return file.read_text()
        return ""

    with subprocess.Popen([sys.executable, "-c", script, command, *arguments], stderr=subprocess.PIPE) as ukd:
        try:
            assert wait_for(lambda: is_compiling() and {"cc1plus", "clang", "c++"} & {*processes(temporary).values()})
            ukd.send_signal(ending)
            assert b"Traceback" not in ukd.communicate(timeout=60)[1]
        finally:
            ukd.kill()
    assert ukd.returncode != 0
    assert_nothing_is_left(temporary)


def test_a_compile_that_takes_too_long_leaves_nothing(target, tmp_path, temporary, monkeypatch):
    source = write_source(tmp_path, ENDLESS)
    if target.backend == "hip":
        # Its release is asked for once, and must not be hurried.
        compile_source(write_source(tmp_path, 'extern "C" __global__ void kernel() {}', name="quick.hip"), target)
    monkeypatch.setattr("ingestor.backends.compiler.MAX_COMPILE_SECONDS", 1)
    with pytest.raises(CompileError, match="did not finish in 1 s"):
        compile_source(source, target)
    assert_nothing_is_left(temporary)


def test_a_child_that_is_killed_takes_its_own_children_and_files_along(temporary):
    child = Child("os")
    with pytest.raises(Lost, match="Killed"):
        child.call(60, os.system, "touch $TMPDIR/left; sleep 600 & kill -9 $PPID")
    assert_nothing_is_left(temporary)


FORKING = """
import os, signal, sys
import numpy as np
from ingestor import Library, backends, bounded
from ingestor.backends import cpu
from ingestor.backends.child import call_apart
from tests.ingestor.authoring import negation

library = Library(sys.argv[1], builtin=False)
plan, spare = library.plan(negation()), call_apart(60, os.getpid)
held = [cpu._running, backends._opening, plan.device._loading, plan._lock, bounded._writing]
for lock in held:
    lock.acquire()
if os.fork() == 0:
    signal.alarm(60)
    for each in plan, library.plan(negation((2, 12))):
        shape = each.recipe.graph.outputs[0].dims
        x, y = np.ones(shape, np.float32), np.zeros(shape, np.float32)
        each.execute({"x": x, "y": y})
        assert (y == -1).all()
    sys.exit()
assert os.wait()[1] == 0
assert all(lock.locked() for lock in held) and call_apart(60, os.getpid) == spare
"""


def test_a_fork_runs_plans_whatever_its_parent_held_and_leaves_its_parent_s_children(tmp_path, temporary):
    command = [sys.executable, "-c", FORKING, Authored(tmp_path / "neg").write()]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[3])
    assert_nothing_is_left(temporary)
