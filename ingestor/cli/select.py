import sys
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import click

from ingestor.cli.common import (
    NO,
    allow_option,
    device_option,
    engine_option,
    graph_argument,
    json_option,
    knobs_option,
    library_options,
    note_forgotten_engine,
    open_library,
    parse_settings,
    say,
    say_json,
    say_table,
)
from ingestor.selection.catalog import Candidate, Catalog, EngineOrder, Knob, Selection
from umd import Graph
from umd.expr import show

_MOST_SHOWN = 10


@click.command()
@graph_argument
@knobs_option
@allow_option
@engine_option
@click.option("--explain", is_flag=True, help="Show every score, and why the rest declined.")
@click.option("--max-workspace", type=click.IntRange(0), metavar="BYTES", help="Cap the workspace.")
@click.option("--by-score", is_flag=True, help="Order engines by their top kernel's score.")
@click.option(
    "--trust", "trusted", is_flag=True, help="Let heuristics run their own machine code, or an unbounded ONNX model."
)
@library_options
@device_option
@json_option
def command(
    graph_file: Path,
    knobs: Sequence[str],
    allow: Sequence[str],
    engine: str | None,
    explain: bool,
    max_workspace: int | None,
    by_score: bool,
    trusted: bool,
    roots: Sequence[Path],
    no_builtin: bool,
    device: str | None,
    as_json: bool,
) -> None:
    """Rank the kernels that apply to a graph. Compiles nothing."""
    library = open_library(roots, no_builtin, device, trusted)
    note_forgotten_engine(library, graph_file)
    order: EngineOrder | None = "score" if by_score else None
    selection = library.select(Graph.load(graph_file), None, parse_settings(knobs), engine, max_workspace, order, allow)
    if as_json:
        say_json(_as_json(selection))
    else:
        for catalog in selection.catalogs:
            _say_catalog(catalog, explain)
        if not selection:
            say(f"No kernel applies to this graph on {selection.target.arch}.\n")
        if explain or not selection:
            _say_declines(selection, explain)
    if not selection:
        sys.exit(NO)


def _as_json(selection: Selection) -> dict[str, Any]:
    keys = ("engine", "kernel", "id", "score", "workspace_bytes")
    return {
        "candidates": [
            {key: getattr(each, key) for key in keys}
            | {"metadata": dict(each.metadata), "relaxations": sorted(each.relaxations)}
            for each in selection.candidates
        ],
        "declined": [{"name": each.name, "reason": each.reason} for each in selection.declined],
        "knobs": {name: knob._asdict() for name, knob in selection.knobs.items()},
        "notes": [note for catalog in selection.catalogs for note in catalog.ranking.notes],
    }


def _say_catalog(catalog: Catalog, explain: bool) -> None:
    candidates, ranking = catalog.candidates, catalog.ranking
    say(f"{catalog.engine.name} on {catalog.query.target.arch}, ranked by {ranking.heuristic or 'priority and id'}")
    shown = candidates if explain else candidates[:_MOST_SHOWN]
    columns: dict[str, Sequence[object]] = {
        "": range(1, len(shown) + 1),
        "kernel": [each.kernel for each in shown],
        "score": ["" if each.score is None else f"{each.score:.4g}" for each in shown],
        "workspace": [each.workspace_bytes for each in shown],
    }
    if explain:
        columns["tie"] = ["", *map(_tie, shown, shown[1:])]
    say_table(list(columns), zip(*columns.values(), strict=True))
    if len(shown) < len(candidates):
        say(f"and {len(candidates) - len(shown)} more; --explain shows all")
    for name, knob in catalog.knobs.items():
        say(f"knob {name}: {_legal(knob)}; default {'unset' if knob.default is None else show(knob.default)}")
    for note in ranking.notes if explain else ():
        say(f"note: {note}")
    say()


def _tie(before: Candidate, candidate: Candidate) -> str:
    was_placed_by_another_heuristic = candidate.score is None and candidate.catalog.ranking.raw
    if before.score != candidate.score or was_placed_by_another_heuristic:
        return ""
    if before.definition.static_order_key > candidate.definition.static_order_key:
        return "listed order"
    return "id" if before.definition.priority == candidate.definition.priority else "priority"


def _legal(knob: Knob) -> str:
    return "{:g} to {:g}".format(*knob.range) if knob.range else ", ".join(map(show, knob.values))


def _say_declines(selection: Selection, all_of_them: bool) -> None:
    from ingestor.selection.declines import briefly

    declined = briefly(selection.declined, all_of_them)
    for (name, where), group in groupby(declined, lambda each: (each.name, each.decline.where)):
        say(f"{name}   declined{f' at {where}' if where else ''}")
        for each in group:
            say(f"  {each.decline.detail}{each.which}")
