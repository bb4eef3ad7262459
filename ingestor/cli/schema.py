import click

from ingestor.cli.common import json_option, say_json
from ingestor.loading.formats import KINDS
from umd.files.errors import UkdError


@click.command()
@click.argument("kind", metavar="KIND", help=f"One of {', '.join(KINDS)}.")
@json_option
def command(kind: str, as_json: bool) -> None:
    """Print a descriptor's JSON Schema, for an editor."""
    from umd.files.schema import json_schema

    if kind.lower() not in KINDS:
        raise UkdError(f"{kind!r} is not a kind of descriptor; the kinds are {', '.join(KINDS)}")
    say_json(json_schema(KINDS[kind.lower()]))
