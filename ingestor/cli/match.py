import sys
from collections.abc import Sequence
from pathlib import Path

import click

from ingestor.backends import find_target
from ingestor.cli.common import (
    NO,
    PATH,
    device_option,
    graph_argument,
    json_option,
    parse_settings,
    say,
    say_json,
)
from umd import Graph, Match, Matcher
from umd.expr import show
from umd.files.diagnostics import folded

_ALWAYS_SHOWN = ("dtype", "dims", "strides")


@click.command()
@click.argument("umd", type=PATH, metavar="MATCHER", help="A *.umd.json file.")
@graph_argument
@click.option("--kernel", multiple=True, metavar="NAME=VALUE", help="Set $kernel.NAME; may be repeated.")
@device_option
@json_option
def command(umd: Path, graph_file: Path, kernel: Sequence[str], device: str | None, as_json: bool) -> None:
    """Run one matcher on one graph: show the bindings, or the clause that declined."""
    matcher = Matcher.load(umd)
    for warning in folded(matcher.diagnostics):
        say(warning, to_stderr=True)
    settings = parse_settings(kernel)
    needs_device = device or any(symbol.startswith("$device.") for symbol in matcher.symbols)
    match = matcher.match(Graph.load(graph_file), settings, find_target(device) if needs_device else None)
    if as_json:
        say_json({"matched": bool(match), "reason": match.reason, "bindings": match.bindings})
    elif decline := match.decline:
        say(f"{matcher.name}   declined{f' at {decline.where}' if decline.where else ''}")
        say(f"  {decline.detail}")
        unset = " ".join(f"--kernel {name}=VALUE" for name in sorted(matcher.kernel_fields - settings.keys()))
        if decline.is_unknown and not matcher.pattern.steps:
            say("  the matcher has no pattern, so only its pack can bind what it reads; use `ukd select`")
        elif decline.is_unknown and unset:
            say(f"  give the kernel's metadata with {unset}")
    else:
        say(f"{matcher.name}   matched")
        _say_bindings(matcher, match)
    if not match:
        sys.exit(NO)


def _say_bindings(matcher: Matcher, match: Match) -> None:
    """One line for each tensor and node, with what the criteria read of it."""
    lines: dict[str, list[str]] = {}
    read = {symbol[1:].partition("[")[0] for symbol in matcher.symbols}
    for name, value in match.bindings.items():
        root, _, field = name.partition(".")
        is_named = name in matcher.scope.axes or root == "let"
        if name in read or is_named or field in _ALWAYS_SHOWN or (field == "present" and not value):
            lines.setdefault(root, []).append(f"{field} = {show(value)}".lstrip())
    width = max(map(len, lines), default=0)
    for root, values in lines.items():
        say(f"  ${root:<{width}}  {', '.join(values)}")
