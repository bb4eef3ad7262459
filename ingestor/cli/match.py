from pathlib import Path
from typing import Annotated

import typer

from ingestor.backends import find_target
from ingestor.cli.common import NO, DeviceName, GraphFile, Json, parse_settings, say, say_json
from umd import Graph, Match, Matcher
from umd.expr import show

_ALWAYS_SHOWN = ("dtype", "dims", "strides")


def command(
    umd: Annotated[Path, typer.Argument(help="A matcher.")],
    graph: GraphFile,
    kernel: Annotated[list[str] | None, typer.Option("--kernel", metavar="F=V", help="Set a $kernel field.")] = None,
    device: DeviceName = None,
    as_json: Json = False,
) -> None:
    """Run one matcher on one graph: show the bindings, or the clause that declined."""
    matcher = Matcher.load(umd)
    for warning in matcher.diagnostics:
        say(warning, to_stderr=True)
    settings = parse_settings(kernel)
    match = matcher.match(Graph.load(graph), settings, find_target(device))
    if as_json:
        say_json({"matched": bool(match), "reason": match.reason, "bindings": match.bindings})
    elif match.decline:
        say(f"{matcher.name}   declined{f' at {match.decline.where}' if match.decline.where else ''}")
        say(f"  {match.decline.detail}")
        if unset := [name for name in sorted(matcher.kernel_fields - settings.keys()) if name in match.decline.detail]:
            say(f"  give the kernel's metadata with --kernel {unset[0]}=VALUE")
    else:
        say(f"{matcher.name}   matched")
        _say_bindings(matcher, match)
    if not match:
        raise typer.Exit(NO)


def _say_bindings(matcher: Matcher, match: Match) -> None:
    """One line for each tensor and node, with what the criteria read of it."""
    lines: dict[str, list[str]] = {}
    for name, value in match.bindings.items():
        root, _, field = name.partition(".")
        is_read = any(symbol.partition("[")[0] == f"${name}" for symbol in matcher.symbols)
        is_named = name in matcher.scope.axes or root == "let"
        if is_read or is_named or field in _ALWAYS_SHOWN or (field == "present" and not value):
            lines.setdefault(root, []).append(f"{field} = {show(value)}".lstrip())
    width = max(map(len, lines), default=0)
    for root, values in lines.items():
        say(f"  ${root:<{width}}  {', '.join(values)}")
