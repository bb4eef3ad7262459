import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from uuid import uuid4

import click

from ingestor.cli.common import PATH, json_option, say, say_json
from umd import Graph, GraphBuilder, UkdError
from umd.files.disk import write_atomically

_PLACEHOLDER_ID = re.compile(r"00000000-0000-4000-8000-[0-9]{12}")


@click.command()
@click.argument("name", metavar="NAME", help="NAME, NAMESPACE:NAME or a path that ends in one.")
@click.option("--output", "-o", type=PATH, metavar="DIR", help="The folder to write. Default: NAME.")
@json_option
def command(name: str, output: Path | None, as_json: bool) -> None:
    """Write a small working engine to start from."""
    namespace, _, stem = Path(name).name.rpartition(":")
    if not re.fullmatch(r"([\w.-]+:)?\w[\w.-]*", Path(name).name):
        raise UkdError(f"{name!r} cannot name an engine; use letters, digits, '_', '-' and '.'")
    folder, engine = output or Path(name).with_name(stem), f"{namespace or 'local'}:{stem}"
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UkdError(f"{folder} already exists; choose another name, or another folder with -o")
    folder.mkdir(parents=True, exist_ok=True)
    texts = {**dict(_starter_files(engine, stem)), "graph.json": _example().to_json()}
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
        say(f"Wrote the engine {engine} to {folder}. Try it:")
        say(f"  ukd check {where}\n  ukd run {where}/graph.json -d {where}\n  ukd verify {where}")


def _starter_files(engine: str, stem: str) -> Iterator[tuple[str, str]]:
    fresh_ids = defaultdict[str, str](lambda: str(uuid4()))
    for template in files("ingestor").joinpath("starter").iterdir():
        text = _PLACEHOLDER_ID.sub(lambda found: fresh_ids[found[0]], template.read_text("utf-8"))
        text = re.sub("(local:)?starter", lambda found: engine if found[1] else stem, text)
        yield template.name.replace("starter", stem), text


def _example() -> Graph:
    builder = GraphBuilder("product")
    a, b = (builder.tensor(name, (2, 3, 100)) for name in "ab")
    builder.output(builder.pointwise("MUL", a, b), "y")
    return builder.build()
