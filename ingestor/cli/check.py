import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import click

from ingestor.checking import check
from ingestor.cli.common import NO, PATH, json_option, library_options, say, say_json
from umd.files.diagnostics import counted, folded, has_errors

_MOST_SHOWN = 200
_JSON_KEYS = ("severity", "file", "line", "path", "message")


@click.command()
@click.argument(
    "paths", nargs=-1, type=PATH, metavar="[PATH...]", help="Files or folders. Default: all that would be loaded."
)
@click.option("--strict", is_flag=True, help="Count warnings and notes as errors.")
@click.option("--all", "unfold", is_flag=True, help="Show each fault, where many of one kind would be one message.")
@library_options
@json_option
def command(
    paths: Sequence[Path], strict: bool, unfold: bool, roots: Sequence[Path], no_builtin: bool, as_json: bool
) -> None:
    """Find every fault in descriptor files."""
    faults, file_count = check(paths, roots, not no_builtin, strict)
    if as_json:
        listed = [{key: getattr(fault, key) for key in _JSON_KEYS} for fault in faults]
        say_json({"ok": not has_errors(faults), "diagnostics": listed})
    else:
        errors_first = sorted(faults, key=lambda fault: fault.severity != "error")
        for message in errors_first if unfold else folded(errors_first)[:_MOST_SHOWN]:
            say(message)
        counts = Counter(fault.severity for fault in faults)
        found = ", ".join(counted(count, severity) for severity, count in counts.items())
        say(f"{counted(file_count, 'file')} checked: {found or 'no faults'}")
    if has_errors(faults):
        sys.exit(NO)
