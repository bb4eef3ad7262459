from typing import Annotated

import typer

from ingestor.cli.common import Json, say_json
from ingestor.loading.formats import KINDS
from umd.errors import UkdError


def command(
    kind: Annotated[str, typer.Argument(metavar="KIND", help=f"One of {', '.join(KINDS)}.")], as_json: Json = False
) -> None:
    """Print a descriptor's JSON Schema, for an editor."""
    from umd.schema import json_schema

    if kind.lower() not in KINDS:
        raise UkdError(f"{kind!r} is not a kind of descriptor; the kinds are {', '.join(KINDS)}")
    say_json(json_schema(KINDS[kind.lower()]))
