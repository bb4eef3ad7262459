import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click
from msgspec.structs import asdict

from ingestor.cli.common import (
    NO,
    allow_option,
    device_option,
    dtype_option,
    json_option,
    layout_option,
    library_options,
    open_library,
    problems_argument,
    say,
    say_json,
    say_list,
    say_table,
)
from umd.files.diagnostics import counted

if TYPE_CHECKING:
    from ingestor.coverage import Coverage, Reason

_MOST_KERNELS = 3


@click.command()
@problems_argument
@dtype_option
@layout_option
@allow_option
@library_options
@device_option
@json_option
def command(
    problems: Sequence[str],
    dtype: Sequence[str],
    layout: Sequence[str],
    allow: Sequence[str],
    roots: Sequence[Path],
    no_builtin: bool,
    device: str | None,
    as_json: bool,
) -> None:
    """Show which problems the engines serve, and why they miss the rest. Compiles nothing."""
    from ingestor.coverage import coverage
    from ingestor.problems.reading import Problems

    found = Problems(problems, dtype or ["float"], layout or ["nchw"])
    for note in found.notes():
        say(note, to_stderr=True)
    report = coverage(open_library(roots, no_builtin, device), found.benchmarks.values(), allow)
    # A file that is no graph is no problem either, but a row or a command is one that nothing is known to serve.
    passed_over = sum(count for (noun, _), count in found.skipped.items() if noun != "file")
    if as_json:
        say_json(asdict(report) | {"passed_over": passed_over})
    else:
        _render(report, passed_over)
    if report.served < report.problems or passed_over:
        sys.exit(NO)


def _render(report: "Coverage", passed_over: int) -> None:
    def share(count: int) -> str:
        # Rounding must make neither a few look like none, nor most look like all.
        part = count / report.problems
        if 0 < part < 1:
            part = min(max(part, 0.001), 0.999)
        return f"{count:,} ({part:.1%})"

    unread = f", and {passed_over:,} more could not be read as graphs" if passed_over else ""
    say(f"Served on {report.target}: {share(report.served)} of {counted(report.problems, 'problem')}{unread}.")
    rows = []
    for engine in report.engines:
        packs = [pack for pack in engine.packs if pack.served or not pack.built_in]
        if packs or not engine.built_in:
            rows.append((engine.name, share(engine.served), share(engine.chosen)))
            rows += [(f"  {pack.name}", share(pack.served), share(pack.chosen)) for pack in packs if engine.served]
    if rows:
        say()
        say_table(("engine and pack", "serves", "is chosen"), rows)
    say_list("\nThe commonest reasons for a decline:", [_reason(each) for each in report.declined])
    say_list("\nKernels that are never chosen:", _unused(report))
    say_list(
        "\nPacks that tie, so that an id or a name decides:",
        [
            f"{' and '.join(tie.packs)}, on {counted(len(tie.problems), 'problem')}, such as {tie.problems[0]}"
            for tie in report.ties
        ],
    )


def _reason(reason: "Reason") -> str:
    lines = [
        f"{counted(reason.count, 'problem')}: {reason.reason}",
        " at ".join(filter(None, [reason.pack, reason.where])),
    ]
    values = reason.detail.removeprefix(reason.reason).strip()
    lines.append(f"such as {reason.example}{f': {values}' if values else ''}")
    return "\n    ".join(filter(None, lines))


def _unused(report: "Coverage") -> list[str]:
    """A line for each pack's kernels that apply, and one for those that do not.

    The table shows idle engines, and the built-in packs are not the user's to prune.
    """
    listed = {
        (engine.name, pack.name)
        for engine in report.engines
        for pack in engine.packs
        if engine.served and not pack.built_in
    }
    names = defaultdict(list)
    for each in report.never_chosen:
        if (each.engine, each.pack) in listed:
            names[not each.applies, f"{each.engine} / {each.pack}"].append(each.kernel)
    return [
        f"{pack}: {counted(len(kernels), 'kernel')} {'with no problem to serve' if never else 'always outranked'}: "
        + ", ".join(kernels if len(kernels) <= _MOST_KERNELS else [*kernels[:_MOST_KERNELS], "..."])
        for (never, pack), kernels in sorted(names.items(), key=lambda item: item[0][0])
    ]
