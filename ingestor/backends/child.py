"""A child process that calls functions for its parent, which outlives its crashes and hangs.

A child has a process group and a temporary folder of its own. However it ends, or its parent does, the processes
that it started end too, and the folder is removed.
"""

import gc
import os
import pickle
import resource
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import IO, Literal, TypeVar, cast

from ingestor.backends.errors import DeviceError
from umd.files.errors import UkdError

Result = TypeVar("Result")

_DYING_SECONDS = 10
_OUTPUT_FILE = "output"
# Imports make many objects and little garbage, so `_serve` turns collection on only after them.
_PROGRAM = """import gc, sys
gc.disable()
sys.path[:] = sys.argv[4:]
{prologue}
from ingestor.backends.child import _serve
_serve(*sys.argv[1:4])"""

# Idle children, by their prologue and their parent's pid. A forked process must not talk to its parent's.
_spares: dict[tuple[str, int], list["Child"]] = {}
_is_child = False


class Lost(DeviceError):
    """The error for a child that crashed or hung. `output` is what it printed after `capture_output`."""

    def __init__(self, status: Literal["crash", "hang"], cause: str, output: str = "") -> None:
        super().__init__(f"the worker process {cause}")
        self.status, self.cause, self.output = status, cause, output

    def __reduce__(self) -> tuple[object, ...]:
        # A cluster sends it back pickled, which by default would pass only the message.
        return Lost, (self.status, self.cause, self.output)


class Child:
    """A child process that is started when it is needed, and again once it is lost. One thread at a time may call it.

    It imports `module` as it starts. `prologue` is Python that runs before that, and before ukd loads any native
    library.
    """

    def __init__(self, module: str, prologue: str = "") -> None:
        self._module, self._program = module, _PROGRAM.format(prologue=prologue)
        self._process: subprocess.Popen[bytes] | None = None
        self._is_closed = False
        self._in_use = threading.RLock()

    def start(self) -> subprocess.Popen[bytes]:
        """Starts the process unless it is running, and does not wait for it."""
        if self._process is None and not self._is_closed:
            self._process = self._spawn()
        if self._process is None or self._is_closed:
            raise CancelledError
        return self._process

    def call(self, seconds: float, function: Callable[..., Result], *arguments: object) -> Result:
        """Calls the function in the child. Raises its own `UkdError`, `OSError` or `MemoryError`, or else `Lost`."""
        with self._in_use:
            process = self.start()
            requests, replies = cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout)
            try:
                _send(requests, (function, arguments))
                readable = select.poll()
                readable.register(replies, select.POLLIN)
                if not readable.poll(min(seconds * 1000, 2**31 - 1)):
                    raise Lost("hang", f"did not finish in {seconds:.3g} s")
                result = pickle.load(replies)
            except (EOFError, BrokenPipeError, pickle.UnpicklingError):
                if self._is_closed:
                    raise CancelledError from None
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_DYING_SECONDS)
                output = self._captured_output()
                self.stop()
                raise Lost("crash", _cause_of_death(process.returncode), output) from None
            except BaseException:
                # Its reply would be taken for the answer to the next call.
                self.stop()
                raise
        if isinstance(result, Exception):
            raise result
        return cast(Result, result)

    def stop(self) -> None:
        """Ends the process and all that it started. The next call starts another."""
        with self._in_use:
            if self._process:
                self._process = None
                self._end()

    def close(self) -> None:
        """Ends it for good, from any thread. A call that is under way, and any later one, raises `CancelledError`."""
        self._is_closed = True
        if process := self._process:
            _kill(process)
        self.stop()

    def _spawn(self) -> subprocess.Popen[bytes]:
        self._folder, environment = "", dict(os.environ)
        # NVRTC works without a temporary folder, and whatever needs one says so itself.
        with suppress(OSError):
            self._folder = environment["TMPDIR"] = tempfile.mkdtemp(prefix="ukd-")
        try:
            # Not multiprocessing: forking is unsafe once a GPU is open, and spawning runs the caller's script again.
            process = subprocess.Popen(
                [sys.executable, "-c", self._program, str(os.getpid()), self._folder, self._module, *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=environment,
                # Ctrl-C then reaches only the parent. A child's own child stays in its group, and so dies with it.
                process_group=None if _is_child else 0,
            )
        except BaseException:
            _remove(self._folder)
            raise
        # This also runs at exit, and when the child is dropped without being closed.
        self._end = weakref.finalize(self, _end, process, self._folder, os.getpid())
        return process

    def _captured_output(self) -> str:
        with suppress(OSError):
            if self._folder:
                return Path(self._folder, _OUTPUT_FILE).read_text(errors="replace")
        return ""


@contextmanager
def temporary_folder(parent: Path | None = None) -> Iterator[Path]:
    """A folder that is removed even if this process is killed. A shell does that, once its input ends."""
    folder = Path(tempfile.mkdtemp(prefix="ukd-", dir=parent)).absolute()
    # The second try removes what a child wrote in its last moments.
    script = 'exec >/dev/null 2>&1; read line; rm -rf "$0" || { sleep 1; rm -rf "$0"; }'
    remover = subprocess.Popen(["/bin/sh", "-c", script, folder], stdin=subprocess.PIPE, process_group=0)
    try:
        yield folder
    finally:
        remover.communicate(b"\n")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def call_apart(
    seconds: float, function: Callable[..., Result], *arguments: object, prologue: str = "", reuse: bool = True
) -> Result:
    """Calls the function in a child, which is kept for the next call if `reuse`. Safe to call from any thread.

    A process that is a child already makes the call itself, unless the function needs a prologue.
    """
    if _is_child and not prologue:
        return function(*arguments)
    spares = _spares.setdefault((prologue, os.getpid()), []) if reuse else []
    try:
        child = spares.pop()
    except IndexError:
        child = Child(function.__module__, prologue=prologue)
    try:
        return child.call(seconds, function, *arguments)
    finally:
        if reuse:
            spares.append(child)
        else:
            child.close()


def capture_output() -> None:
    """Keeps what this child prints from now on off the terminal, for the `Lost` that a crash would raise."""
    with Path(tempfile.gettempdir(), _OUTPUT_FILE).open("wb") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)


def _end(process: subprocess.Popen[bytes], folder: str, parent: int) -> None:
    if os.getpid() == parent:
        # Leaving the block closes the pipes.
        with suppress(BrokenPipeError), process:
            _kill(process)
        process.wait()
        _remove(folder)


def _kill(process: subprocess.Popen[bytes]) -> None:
    # The group may be gone, or may never have been its own. macOS refuses a group that has only zombies.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()


def _remove(folder: str) -> None:
    """Removes a folder in a few passes, since a compiler may write to it until it is gone."""
    for _ in range(3):
        shutil.rmtree(folder, ignore_errors=True)


def _send(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def _cause_of_death(status: int) -> str:
    return f"crashed: {signal.strsignal(-status)}" if status < 0 else f"exited with status {status}"


def _serve(parent: str, folder: str, module: str) -> None:
    global _is_child
    _is_child = True
    threading.Thread(target=_follow, args=[int(parent), folder], daemon=True).start()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Outside the terminal's foreground group, printing could otherwise stop this process.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    replies = os.fdopen(os.dup(1), "wb")
    # A kernel's printf must not land among the replies.
    os.dup2(2, 1)
    import_module(module)
    gc.freeze()
    gc.enable()
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            try:
                result = function(*arguments)
            except (UkdError, OSError, MemoryError) as error:
                result = error
            _send(replies, result)
    _leave(folder)


def _follow(parent: int, folder: str) -> None:
    """Ends this process with its parent, even in the middle of a kernel that never returns."""
    while os.getppid() == parent:
        time.sleep(0.2)
    _leave(folder)


def _leave(folder: str) -> None:
    """Does for this child what its parent no longer can."""
    _remove(folder)
    with suppress(ProcessLookupError):
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)
