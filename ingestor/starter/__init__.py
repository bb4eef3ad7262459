"""The engines that `ukd new` writes: a small one that works, or one that is filled in for a graph."""

import re
from collections import defaultdict
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

from ingestor.library import Library
from ingestor.starter.criteria import criteria
from ingestor.starter.naming import Names
from ingestor.starter.parameters import parameters
from ingestor.starter.texts import graph_files
from umd import Graph, GraphBuilder, UkdError
from umd.files.diagnostics import errors_in
from umd.matching.pattern import MAX_NODES

_PLACEHOLDER_ID = re.compile(r"00000000-0000-4000-8000-[0-9]{12}")


def product_engine(engine: str) -> dict[str, str]:
    """The text of each file of an engine that multiplies two tensors."""
    fresh_ids = defaultdict[str, str](lambda: str(uuid4()))
    stem = engine.partition(":")[2]
    texts = {}
    for template in files(__name__).iterdir():
        if template.name.startswith("starter."):
            text = _PLACEHOLDER_ID.sub(lambda found: fresh_ids[found[0]], template.read_text("utf-8"))
            text = re.sub("(local:)?starter", lambda found: engine if found[1] else stem, text)
            texts[template.name.replace("starter", stem)] = text
    builder = GraphBuilder("product")
    a, b = (builder.tensor(name, (2, 3, 100)) for name in "ab")
    builder.output(builder.pointwise("MUL", a, b), "y")
    return texts | {"graph.json": builder.build().to_json()}


def graph_engine(engine: str, graph: Graph) -> dict[str, str]:
    """The text of each file of an engine that accepts this graph, and whose kernel has no body yet."""
    if not 1 <= len(graph.nodes) <= MAX_NODES:
        raise UkdError(f"a pattern has 1 to {MAX_NODES} nodes, and the graph has {len(graph.nodes)}")
    graph_text = graph.to_json()
    names = Names.of(graph)
    texts = graph_files(engine, graph, names, criteria(graph, names), parameters(graph, names))
    _require_a_match(texts, engine, graph)
    return texts | {"graph.json": graph_text}


def _require_a_match(texts: dict[str, str], engine: str, graph: Graph) -> None:
    """Refuses a graph that every pack must decline, such as one with a negative stride, with the reason."""
    with TemporaryDirectory() as folder:
        for name, text in texts.items():
            Path(folder, name).write_text(text, "utf-8")
        library = Library(folder, builtin=False, device="cpu")
        causes = [fault.message for fault in errors_in(library.diagnostics) if fault.file.startswith(folder)]
        declined = library.select(graph).declined
        causes += [each.reason.partition(": ")[2] for each in declined if each.name.startswith(f"{engine} /")]
    if causes:
        raise UkdError(f"no engine can be written for this graph: {causes[0]}")
