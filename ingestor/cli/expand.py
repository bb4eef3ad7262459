import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from ingestor.cli.common import PATH
from ingestor.loading.tensor_maps import MapFormulas
from umd.expr import expand
from umd.files import documents, jsonc
from umd.files.diagnostics import DescriptorError, Diagnostic, Place

_WIDTH = 120
_KERNEL = ("where", "kernel_source/build/defines/*", "sources/*/build/defines/*")
_LAUNCH: tuple[str, ...] = ("when", "grid/*", "block/*", "shared_mem_bytes", "args_signature/*/source/expr")
_LAUNCH += tuple(f"args_signature/*/{key}" for key in MapFormulas._fields)
# Where expressions stand. A star is every member of a list or a map. No kind has another use for these keys.
_EXPRESSIONS = (
    *("let/*", "criteria", "defines/*", "workspace_bytes", "prepared_bytes", "formula/score", "features_signature/*"),
    *(f"{owner}{path}" for owner in ("", "kernelDescriptors/*/") for path in _KERNEL),
    *(f"{owner}{path}" for owner in ("", "launches/*/") for path in _LAUNCH),
)


@click.command()
@click.argument("file", type=PATH, metavar="FILE", help="A descriptor of any kind.")
def command(file: Path) -> None:
    """Print a descriptor in plain JSON, with JsonLogic in place of its infix."""
    document = documents.read(file)
    documents.parse(document)  # It refuses what is no JSON object, with the line.
    members, faults = jsonc.parse(document.data), list[Diagnostic]()
    for path in _EXPRESSIONS:
        for owner, key, place in _members_at(members, path.split("/"), Place(document)):
            owner[key] = expand(owner[key], place, faults)
    if faults:
        raise DescriptorError(faults)
    click.echo(_laid_out(members))


def _members_at(owner: Any, steps: list[str], place: Place) -> Iterator[tuple[Any, str | int, Place]]:
    step, *rest = steps
    keys: list[str | int] = []
    if isinstance(owner, list) and step == "*":
        keys += range(len(owner))
    elif isinstance(owner, dict):
        keys += [key for key in owner if step in ("*", key) and not documents.is_extension(key, *place.path[-1:])]
    for key in keys:
        yield from _members_at(owner[key], rest, place / key) if rest else [(owner, key, place / key)]


def _laid_out(value: Any, margin: str = "", taken: int = 0) -> str:
    """JSON in which whatever fits on its line stays there."""
    text = json.dumps(value)
    if not isinstance(value, list | dict) or not value or len(margin) + taken + len(text) < _WIDTH:
        return text
    inner = margin + "  "
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + _laid_out(item, inner) for item in value) + f"\n{margin}]"
    members = [(f"{json.dumps(key)}: ", item) for key, item in value.items()]
    if len(members) == 1:  # An operation's list opens on the operator's line.
        return f"{{{members[0][0]}{_laid_out(members[0][1], margin, _WIDTH)}}}"
    lines = (inner + key + _laid_out(item, inner, len(key)) for key, item in members)
    return "{\n" + ",\n".join(lines) + f"\n{margin}}}"
