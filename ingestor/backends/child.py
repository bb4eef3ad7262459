"""A child process that calls functions for its parent, which outlives its crashes and hangs."""

import os
import pickle
import resource
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from typing import IO, Literal, TypeVar, cast

from ingestor.backends.errors import DeviceError
from umd.files.errors import UkdError

Result = TypeVar("Result")

_DYING_SECONDS = 10

# By their parent's pid, since a forked process must not talk to them.
_spares: dict[int, list["Child"]] = {}
_is_child = False


class Lost(DeviceError):
    """The child is gone."""

    def __init__(self, status: Literal["crash", "hang"], cause: str) -> None:
        super().__init__(f"the worker process {cause}")
        self.status, self.cause = status, cause


class Child:
    """For one thread at a time, though any may `kill` it. It ends when its parent does.

    It imports `module` at once, while the parent does something else.
    """

    def __init__(self, module: str, environment: Mapping[str, str] | None = None) -> None:
        # Not multiprocessing: forking is unsafe once a GPU is open, and spawning runs the caller's script again.
        program = (
            "import sys; sys.path[:] = sys.argv[3:]; from ingestor.backends.child import _serve; _serve(*sys.argv[1:3])"
        )
        self._process = subprocess.Popen(
            [sys.executable, "-c", program, str(os.getpid()), module, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **(environment or {})},
            # In a group of its own, Ctrl-C reaches only the parent.
            process_group=0,
        )
        self.pid = self._process.pid
        self.is_closed = False

    def call(self, seconds: float, function: Callable[..., Result], *arguments: object) -> Result:
        """Raises the function's own `UkdError`, `OSError` or `MemoryError`, or else `Lost`."""
        process = self._process
        if self.is_closed or not (process.stdin and process.stdout):
            raise DeviceError("the worker process has ended")
        try:
            _send(process.stdin, (function, arguments))
            replies = select.poll()
            replies.register(process.stdout, select.POLLIN)
            if not replies.poll(min(seconds * 1000, 2**31 - 1)):
                raise Lost("hang", f"did not finish in {seconds:.3g} s")
            result = pickle.load(process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            with suppress(subprocess.TimeoutExpired):
                process.wait(_DYING_SECONDS)
            self.close()
            raise Lost("crash", _cause_of_death(process.returncode)) from None
        except BaseException:
            # Its reply would be taken for the answer to the next call.
            self.close()
            raise
        if isinstance(result, Exception):
            raise result
        return cast(Result, result)

    def kill(self) -> None:
        """A call that is under way raises `Lost`."""
        self._process.kill()

    def close(self) -> None:
        self.is_closed = True
        with suppress(BrokenPipeError), self._process:
            self.kill()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def call_apart(seconds: float, function: Callable[..., Result], *arguments: object) -> Result:
    """As `Child.call`, for any thread, in a child that is kept for the next call. A child makes the call itself."""
    if _is_child:
        return function(*arguments)
    spares = _spares.setdefault(os.getpid(), [])
    try:
        child = spares.pop()
    except IndexError:
        child = Child(function.__module__)
    try:
        return child.call(seconds, function, *arguments)
    finally:
        if not child.is_closed:
            spares.append(child)


def _send(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def _cause_of_death(status: int) -> str:
    return f"crashed: {signal.strsignal(-status)}" if status < 0 else f"exited with status {status}"


def _serve(parent: str, module: str) -> None:
    global _is_child
    _is_child = True
    threading.Thread(target=_follow, args=[int(parent)], daemon=True).start()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Outside the terminal's foreground group, printing could otherwise stop this process.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    replies = os.fdopen(os.dup(1), "wb")
    # A kernel's printf must not land among the replies.
    os.dup2(2, 1)
    import_module(module)
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            try:
                result = function(*arguments)
            except (UkdError, OSError, MemoryError) as error:
                result = error
            _send(replies, result)
    os._exit(0)


def _follow(parent: int) -> None:
    """Ends this process with its parent, even in the middle of a kernel that never returns."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)
