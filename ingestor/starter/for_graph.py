"""An engine that is filled in for a graph."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory

from ingestor.library import Library
from ingestor.starter.criteria import criteria
from ingestor.starter.naming import GraphNames
from ingestor.starter.parameters import parameters
from ingestor.starter.texts import graph_files
from umd import Graph, UkdError
from umd.files.diagnostics import errors_in
from umd.matching.pattern import MAX_NODES

# A reason may start with a place, in a file that the user will not get.
_PLACE = re.compile(r"^\S+\.json[:\d]*: ")


def graph_engine(engine: str, graph: Graph) -> dict[str, str]:
    """The text of each file of an engine that accepts this graph, and whose kernel has no body yet."""
    if not 1 <= len(graph.nodes) <= MAX_NODES:
        raise UkdError(f"a pattern has 1 to {MAX_NODES} nodes, and the graph has {len(graph.nodes)}")
    graph_text = graph.to_json()
    names = GraphNames.of(graph)
    texts = graph_files(engine, graph, names, criteria(graph, names), parameters(graph, names))
    _require_a_match(texts, engine, graph)
    return texts | {"graph.json": graph_text}


def _require_a_match(texts: dict[str, str], engine: str, graph: Graph) -> None:
    """Refuses a graph that every pack must decline, such as one with a negative stride, with the reason."""
    with TemporaryDirectory() as folder:
        for name, text in texts.items():
            Path(folder, name).write_text(text, "utf-8")
        library = Library(folder, builtin=False, device="cpu")
        selection = library.select(graph)
        if any(each.engine == engine for each in selection.candidates):
            return
        causes = [fault.message for fault in errors_in(library.diagnostics) if fault.file.startswith(folder)]
        causes += [_PLACE.sub("", each.reason) for each in selection.declined if each.name.startswith(f"{engine} /")]
    # There is no cause where UKD_DISABLE hides the engine.
    if causes:
        raise UkdError(f"no engine can be written for this graph: {causes[0]}")
