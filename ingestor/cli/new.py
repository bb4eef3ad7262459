import re
import shlex
from pathlib import Path

import click

from ingestor.cli.common import PATH, json_option, say, say_json
from ingestor.starter import product_engine
from umd import Graph, UkdError
from umd.files.disk import write_atomically


@click.command()
@click.argument("name", metavar="NAME", help="NAME, NAMESPACE:NAME or a path that ends in one.")
@click.option("--output", "-o", type=PATH, metavar="DIR", help="The folder to write. Default: NAME.")
@click.option(
    "--from", "graph_file", type=PATH, metavar="GRAPH", help="Fill in all but the kernel's body for this graph."
)
@click.option("--op", metavar="OP", help="The same, for a sample graph of an op that `ukd ops` lists.")
@json_option
def command(name: str, output: Path | None, graph_file: Path | None, op: str | None, as_json: bool) -> None:
    """Write an engine to start from: a small one that works, or one for your graph."""
    namespace, _, stem = Path(name).name.rpartition(":")
    if not re.fullmatch(r"([\w.-]+:)?\w[\w.-]*", Path(name).name):
        raise UkdError(f"{name!r} cannot name an engine; use letters, digits, '_', '-' and '.'")
    folder, engine = output or Path(name).with_name(stem), f"{namespace or 'local'}:{stem}"
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UkdError(f"{folder} already exists; choose another name, or another folder with -o")
    texts = _texts(engine, graph_file, op)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        for file, text in texts.items():
            write_atomically(folder / file, text.encode())
    except OSError:
        for written in folder.iterdir():  # half an engine would be in the way of the next try
            if written.name in texts:
                written.unlink()
        raise
    if as_json:
        say_json({"engine": engine, "files": sorted(folder.iterdir())})
    else:
        where = shlex.quote(str(folder))
        next_step = f"Write the kernel's body in {stem}.hip, then try it" if graph_file or op else "Try it"
        say(f"Wrote the engine {engine} to {folder}. {next_step}:")
        say(f"  ukd check {where}\n  ukd run {where}/graph.json -d {where}\n  ukd verify {where}")


def _texts(engine: str, graph_file: Path | None, op: str | None) -> dict[str, str]:
    if graph_file is None and op is None:
        return product_engine(engine)
    # The loader and the generators would slow the plain command's start-up.
    from ingestor.starter.for_graph import graph_engine
    from ingestor.starter.samples import sample_graph

    if graph_file is None:
        return graph_engine(engine, sample_graph(op or ""))
    if op is not None:
        raise UkdError("give either --from or --op, not both")
    graph = Graph.load(graph_file)
    try:
        return graph_engine(engine, graph)
    except UkdError as error:
        raise UkdError(f"{graph_file}: {error}") from None
