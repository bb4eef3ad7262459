"""The options and the printing that commands share."""

import json
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
import msgspec

from umd.files.diagnostics import errors_in, one_line
from umd.files.errors import UkdError

if TYPE_CHECKING:
    from ingestor.library import Library

NO = 1
UNUSABLE_INPUT = 2

Command = TypeVar("Command", bound=Callable[..., None])

PATH = click.Path(path_type=Path, readable=False)


def above_zero(_: click.Context, option: click.Parameter, value: float | None) -> float | None:
    """An option's callback. `click.FloatRange` would let NaN through."""
    if value is not None and not value > 0:
        raise UkdError(f"--{option.name} must be above 0, not {value:g}")
    return value


graph_argument = click.argument(
    "graph_file", type=PATH, metavar="GRAPH", help="A hipDNN graph, as JSON or as a FlatBuffer."
)
problems_argument = click.argument(
    "problems",
    nargs=-1,
    required=True,
    metavar="PROBLEMS...",
    help="Graphs, folders of them, tables, other tuners' lists, or MIOpenDriver commands.",
)
dtype_option = click.option(
    "--dtype", multiple=True, metavar="TYPE", help="For convolutions that name none. Default: float."
)
layout_option = click.option(
    "--layout", multiple=True, metavar="NAME", help="For convolutions that name none. Default: nchw."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
device_option = click.option(
    "--device", metavar="NAME", help="One that `ukd devices` lists. Default: the best one present."
)
engine_option = click.option("--engine", metavar="NAME", help="Prefer this engine.")
knobs_option = click.option("--knob", "knobs", multiple=True, metavar="NAME=VALUE", help="Set a knob; may be repeated.")
allow_option = click.option(
    "--allow", multiple=True, metavar="NAME", help="Also offer kernels with this relaxation; may be repeated."
)
import_option = click.option(
    "--import",
    "imports",
    multiple=True,
    type=PATH,
    metavar="FILE.py",
    help="Run this first, to register references or native symbols.",
)

timeout_option = click.option(
    "--timeout",
    type=float,
    callback=above_zero,
    metavar="SECONDS",
    help="When a kernel counts as hung. Default: 10, more for a large graph.",
)
jobs_option = click.option(
    "--jobs", "-j", type=click.IntRange(1, 1024), metavar="N", help="Processes that compile. Default: every core."
)

_MOST_LISTED = 10


def library_options(command: Command) -> Command:
    roots = click.option(
        "--descriptors",
        "-d",
        "roots",
        multiple=True,
        type=PATH,
        metavar="DIR",
        help="Add a folder of descriptors; may be repeated.",
    )
    return roots(click.option("--no-builtin", is_flag=True, help="Leave out the built-in engines.")(command))


def open_library(
    roots: Sequence[Path], no_builtin: bool, device: str | None = None, trusted: bool = False
) -> "Library":
    """Says on stderr what was quarantined, so that a missing engine is never a mystery."""
    from ingestor.library import Library

    library = Library(*roots, builtin=not no_builtin, device=device, trusted=trusted)
    if errors := errors_in(library.diagnostics):
        rest = f"\nand {len(errors) - 1} more; run `ukd check` for all" if len(errors) > 1 else ""
        say(f"{errors[0]}{rest}", to_stderr=True)
    return library


def note_forgotten_engine(library: "Library", graph_file: Path) -> None:
    """Without -d, a built-in kernel could pass for the one that `ukd new` put beside the graph."""
    from ingestor.library import default_roots

    folder = graph_file.parent
    if ued := next(folder.glob("*.ued.json"), None):
        roots = (Path(root).resolve() for root in (*library.roots, *default_roots()))
        if not any(map(ued.resolve().is_relative_to, roots)):
            say(
                f"The engine beside this graph is not loaded. To use it, add: -d {shlex.quote(str(folder))}",
                to_stderr=True,
            )


def refuse_overwriting(output: Path | None, *inputs: Path | None) -> None:
    if output and output.is_file() and any(map(output.samefile, filter(None, inputs))):
        raise UkdError(f"{output} is also an input, and would be lost; choose another name for the output")


def parse_settings(settings: Sequence[str]) -> dict[str, Any]:
    """Reads `name=value` pairs. A value is JSON where it can be, and text otherwise."""
    parsed = {}
    for setting in settings:
        name, equals, text = setting.partition("=")
        if not equals:
            raise UkdError(f"expected NAME=VALUE, found {setting!r}")
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            value = text
        parsed[name] = tuple(value) if isinstance(value, list) else value
    return parsed


def say(text: object = "", *, to_stderr: bool = False) -> None:
    """Prints text from any file safely: it can neither drive the terminal nor be read as markup."""
    stream = sys.stderr if to_stderr else sys.stdout
    shown = "\n".join(map(one_line, str(text).split("\n")))
    if stream:
        print(shown.encode(stream.encoding, "backslashreplace").decode(stream.encoding), file=stream)


def say_list(heading: str, lines: Sequence[str]) -> None:
    """The first few lines under the heading, or nothing if there are none."""
    if lines:
        say("\n  ".join([heading, *lines[:_MOST_LISTED]]))
    if len(lines) > _MOST_LISTED:
        say(f"  and {len(lines) - _MOST_LISTED:,} more; --json lists all")


def say_json(document: object) -> None:
    """Prints a document, which may hold structs and UUIDs. Infinities and NaN become null, as JSON has none."""
    # msgspec's own encoder refuses a path that is not UTF-8.
    text = json.dumps(msgspec.to_builtins(document, enc_hook=str))
    print(json.dumps(json.loads(text, parse_constant=lambda _: None), indent=2))


def say_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Plain columns that never wrap, so that names can be copied and lines searched."""
    lines = [list(header), *([one_line(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    say("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines))
