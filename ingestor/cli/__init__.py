"""The `ukd` command. Each subcommand is a module that parses, calls and renders."""

import atexit
import gc
import logging
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

import click

from ingestor.cli.common import UNUSABLE_INPUT, say
from umd.files.errors import UkdError, did_you_mean

# Each is the module of that name, whose click command is `command`.
COMMANDS = (
    "new",
    "check",
    "match",
    "select",
    "coverage",
    "run",
    "compile",
    "verify",
    "diff",
    "autotune",
    "train",
    "export",
    "list",
    "devices",
    "ops",
    "schema",
    "convert",
    "expand",
)

# These start processes, and wait for them in Python, where a signal's handler can run.
_WITH_CHILDREN = ("run", "compile", "verify", "diff", "autotune")

_EPILOG = """Start with `ukd new NAME`. `ukd COMMAND --help` shows a command's options.

The exit status is 0 for yes, 1 for no (a decline, a fault or a wrong result) and 2 for input that cannot be used.

\b
UKD_PATH     Folders of descriptors, as if given with -d, separated by colons.
UKD_DISABLE  Engines, packs and kernels to leave out, separated by commas.
UKD_DEVICE   The default of --device.
UKD_CACHE    Where compiled kernels are kept.
"""


class _Commands(click.Group):
    """The subcommands. Only the one that runs is imported, which keeps start-up short."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*COMMANDS]  # `list` is a module of this package

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in COMMANDS:
            ctx.fail(f"there is no command {cmd_name!r}{did_you_mean(cmd_name, COMMANDS)}")
        command: click.Command = import_module(f"{__name__}.{cmd_name}").command
        return command


@click.group(cls=_Commands, epilog=_EPILOG)
@click.version_option(package_name="ukd", message="ukd %(version)s")
@click.pass_context
def _ukd(context: click.Context) -> None:
    """Check, explain, run, test and tune GPU kernels that are described in JSON."""
    if context.invoked_subcommand in _WITH_CHILDREN and threading.current_thread() is threading.main_thread():
        context.with_resource(_exiting_on_signals())


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Turns SIGTERM and SIGHUP into an exit that ends the children and removes the temporary files."""

    def leave(number: int, frame: object) -> None:
        # A second signal ends the process at once.
        signal.signal(number, signal.SIG_DFL)
        sys.exit(128 + number)

    # One that is ignored, as under nohup, stays so.
    caught = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in caught:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in caught:
            signal.signal(number, signal.SIG_DFL)


def main(arguments: Sequence[str] | None = None) -> None:
    # Loading makes many objects and little garbage.
    gc.set_threshold(100_000)
    # Python would otherwise walk all of them once more as it exits.
    atexit.register(gc.freeze)
    logging.basicConfig(format="%(message)s")
    try:
        _ukd(arguments, "ukd", help_option_names=["-h", "--help"], terminal_width=120, show_default=True)
    except (UkdError, OSError, MemoryError) as error:
        say(_message(error), to_stderr=True)
        sys.exit(UNUSABLE_INPUT)


def _message(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"error: {error.filename}: {error.strerror}"
    message = str(error) or "out of memory"
    return message if ": error: " in message.partition("\n")[0] else f"error: {message}"
