from pathlib import Path

import click

from ingestor.cli.common import PATH, graph_argument, json_option, refuse_overwriting, say, say_json
from umd.files.errors import GraphError
from umd.graph import Graph

FORMS = {".json": "json", ".fb": "flatbuffer", ".bin": "flatbuffer"}


@click.command()
@graph_argument
@click.argument("target", type=PATH, metavar="OUT", help="Ends in .json, or in .fb for a FlatBuffer.")
@json_option
def command(graph_file: Path, target: Path, as_json: bool) -> None:
    """Convert a graph between JSON and the FlatBuffer form."""
    form = FORMS.get(target.suffix.lower())
    if form is None:
        raise GraphError(f"{target}: the name must end in .json, or in .fb or .bin for a FlatBuffer")
    graph = Graph.load(graph_file)
    refuse_overwriting(target, graph_file)
    graph.save(target)
    if as_json:
        say_json({"file": str(target), "format": form, "nodes": len(graph.nodes), "tensors": len(graph.tensors)})
    else:
        say(f"wrote {target}")
