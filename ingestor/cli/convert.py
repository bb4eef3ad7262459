"""`ukd convert`: a graph between its two forms."""

from pathlib import Path
from typing import Annotated

import typer

from ingestor.cli.common import GraphFile, Json, say, say_json
from umd.errors import GraphError
from umd.graph import Graph

FORMS = {".json": "json", ".fb": "flatbuffer", ".bin": "flatbuffer"}


def command(
    source: GraphFile,
    target: Annotated[Path, typer.Argument(metavar="OUT", help="Ends in .json, or in .fb for a FlatBuffer.")],
    as_json: Json = False,
) -> None:
    """Convert a graph between JSON and the FlatBuffer form."""
    form = FORMS.get(target.suffix.lower())
    if form is None:
        raise GraphError(f"{target}: the name must end in .json, or in .fb or .bin for a FlatBuffer")
    graph = Graph.load(source)
    graph.save(target)
    if as_json:
        say_json({"file": str(target), "format": form, "nodes": len(graph.nodes), "tensors": len(graph.tensors)})
    else:
        say(f"wrote {target}")
