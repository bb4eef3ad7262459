import json
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import click

from ingestor.cli.common import NO, PATH, json_option, library_options, open_library, parse_settings, say, say_json


@click.command()
@click.argument("first", type=PATH, metavar="A", help="A matcher.")
@click.argument("second", type=PATH, metavar="B", help="Another matcher.")
@click.option("--output", "-o", type=PATH, metavar="FILE", help="Write the graph here.")
@click.option("--kernel", multiple=True, metavar="NAME=VALUE", help="Fix a $kernel field. Default: any value.")
@click.option("--device", metavar="NAME", help="Fix $device, as cpu or gfx942. Default: any.")
@click.option("--seed", default=0, type=click.IntRange(0), metavar="N", help="Of the search.")
@click.option("--effort", default=1, type=click.IntRange(1), metavar="N", help="Scales the number of graphs.")
@library_options
@json_option
def command(
    first: Path,
    second: Path,
    output: Path | None,
    kernel: Sequence[str],
    device: str | None,
    seed: int,
    effort: int,
    roots: Sequence[Path],
    no_builtin: bool,
    as_json: bool,
) -> None:
    """Search for a graph on which two matchers disagree."""
    from ingestor.verify.diff import diff
    from umd import Matcher
    from umd.expr import show
    from umd.testing.summary import summary

    matchers, library = [Matcher.load(first), Matcher.load(second)], partial(open_library, roots, no_builtin, device)
    found = diff(matchers, library, parse_settings(kernel), device, seed, effort)
    case = found.case
    effort_made = {key: getattr(found, key) for key in ("graphs", "both_accepted", "clauses_aimed_at")}
    if case is None:
        if as_json:
            say_json({"differ": False, "graph": None, "proved": found.is_proof, **effort_made})
        elif found.is_proof:
            say("No difference: they have the same pattern and the same clauses.")
        else:
            say(f"No difference in {found.graphs:,} graphs, which is evidence and not proof.")
            say(f"Both accepted {found.both_accepted:,} of them. Clauses that only one has: {found.clauses_aimed_at}.")
        if not found.both_accepted:
            if not as_json:
                say("Neither was seen to accept any graph, so they may both be too strict.")
            sys.exit(NO)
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
    sys.exit(NO)
