from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from ingestor.checking import check
from ingestor.cli.common import NO, Json, NoBuiltin, Roots, say, say_json
from umd.diagnostics import has_errors

_MOST_SHOWN = 200
_JSON_KEYS = ("severity", "file", "line", "path", "message")


def command(
    paths: Annotated[
        list[Path] | None, typer.Argument(metavar="PATH", help="Files or folders. Default: all that would be loaded.")
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Count warnings and notes as errors.")] = False,
    roots: Roots = None,
    no_builtin: NoBuiltin = False,
    as_json: Json = False,
) -> None:
    """Find every fault in descriptor files."""
    faults, file_count = check(paths or (), roots or (), not no_builtin, strict)
    if as_json:
        listed = [{key: getattr(fault, key) for key in _JSON_KEYS} for fault in faults]
        say_json({"ok": not has_errors(faults), "diagnostics": listed})
    else:
        for fault in sorted(faults, key=lambda fault: fault.severity != "error")[:_MOST_SHOWN]:
            say(fault)
        counts = Counter(fault.severity for fault in faults)
        found = ", ".join(f"{count} {severity}{'s' * (count > 1)}" for severity, count in counts.items())
        say(f"{file_count} file{'s' * (file_count != 1)} checked: {found or 'no faults'}")
    if has_errors(faults):
        raise typer.Exit(NO)
