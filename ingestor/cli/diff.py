"""`ukd diff`"""

import json
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from ingestor.cli.common import NO, Json, NoBuiltin, Roots, open_library, parse_settings, say, say_json


def command(
    first: Annotated[Path, typer.Argument(metavar="A", help="A matcher.")],
    second: Annotated[Path, typer.Argument(metavar="B", help="Another matcher.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write the graph here.")] = None,
    kernel: Annotated[
        list[str] | None, typer.Option(metavar="F=V", help="Fix a $kernel field. Default: any value.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="Fix $device, as cpu or gfx942. Default: any.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Of the search.")] = 0,
    effort: Annotated[int, typer.Option(min=1, help="Scales the number of graphs.")] = 1,
    roots: Roots = None,
    no_builtin: NoBuiltin = False,
    as_json: Json = False,
) -> None:
    """Hunt for a graph on which two matchers disagree."""
    from ingestor.verify.diff import diff
    from umd import Matcher
    from umd.expr import show
    from umd.testing.summary import summary

    matchers, library = [Matcher.load(first), Matcher.load(second)], partial(open_library, roots, no_builtin, device)
    found = diff(matchers, library, parse_settings(kernel), device, seed, effort)
    case, effort_made = (
        found.case,
        {key: getattr(found, key) for key in ("graphs", "both_accepted", "clauses_aimed_at")},
    )
    if case is None:
        if as_json:
            say_json({"differ": False, "graph": None, **effort_made})
        else:
            say(f"No difference in {found.graphs:,} graphs, which is evidence and not proof.")
            say(f"Both accepted {found.both_accepted:,} of them. Clauses that only one has: {found.clauses_aimed_at}.")
            if not found.both_accepted:
                say("Neither was seen to accept any graph, so they may both be too strict.")
        return
    if output:
        case.graph.save(output)
    read = sorted({symbol for matcher in matchers for symbol in matcher.symbols})
    settings = {
        f"{root}.{name}": case.kernel.get(name) if root == "$kernel" else getattr(case.device, name, None)
        for root, _, name in (symbol.partition("[")[0].partition(".") for symbol in read)
        if root in ("$kernel", "$device")
    }
    if as_json:
        graph = json.loads(case.graph.to_json())
        details = {"file": output, "reasons": found.reasons, "settings": settings}
        say_json({"differ": True, "graph": graph, **details, **effort_made})
    else:
        for path, reason in zip((first, second), found.reasons, strict=True):
            say(f"{path} declines: {reason}" if reason else f"{path} accepts")
        lines = [f"{symbol} = {show(value)}" for symbol, value in settings.items()]
        say("\n".join(f"  {line}" for line in [*summary(case.graph), *lines]))
        say(f"Wrote the graph to {output}" if output else "Write the graph to a file with -o FILE")
    raise typer.Exit(NO)
