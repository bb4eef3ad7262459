"""The `ukd` command. Each subcommand is a module that parses, calls and renders."""

import logging
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from ingestor.cli.common import UNUSABLE_INPUT, say
from umd.errors import UkdError

# Each is the module of that name, whose typer function is `command`.
COMMANDS = (
    "new",
    "check",
    "match",
    "select",
    "run",
    "compile",
    "verify",
    "diff",
    "autotune",
    "train",
    "list",
    "devices",
    "ops",
    "schema",
    "convert",
)

_EPILOG = """Start with `ukd new NAME`. `ukd COMMAND --help` shows a command's options.

The exit status is 0 for yes, 1 for no (a decline, a fault or a wrong result) and 2 for input that cannot be used.

\b
UKD_PATH     Folders of descriptors, as if given with -d, separated by colons.
UKD_DISABLE  Engines, packs and kernels to leave out, separated by commas.
UKD_DEVICE   The default of --device.
UKD_CACHE    Where compiled kernels are kept.
"""


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "terminal_width": 120},
    )
    app.callback(epilog=_EPILOG)(_overview)
    # Importing only the command that runs keeps start-up short.
    for name in [name for name in arguments[:1] if name in COMMANDS] or COMMANDS:
        app.command(name)(import_module(f"{__name__}.{name}").command)
    logging.basicConfig(format="%(message)s")
    try:
        app(arguments, prog_name="ukd")
    except (UkdError, OSError, MemoryError) as error:
        say(_message(error), to_stderr=True)
        sys.exit(UNUSABLE_INPUT)


def _say_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        say(f"ukd {version('ukd')}")
        raise typer.Exit


def _overview(
    version: Annotated[
        bool, typer.Option("--version", callback=_say_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Check, explain, run, test and tune GPU kernels that are described in JSON."""


def _message(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"error: {error.filename}: {error.strerror}"
    message = str(error) or "out of memory"
    return message if ": error: " in message.partition("\n")[0] else f"error: {message}"
