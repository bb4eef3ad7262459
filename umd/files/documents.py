"""What every descriptor file has in common, and reading one into its typed struct."""

import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar
from uuid import UUID

import msgspec
from msgspec import Meta, Struct

from umd.files import jsonc
from umd.files.diagnostics import DescriptorError, Diagnostic, Document, Place, one_line, quoted
from umd.files.disk import read_past
from umd.files.jsonc import EXTENSION_KEY

Expression = Any
Version = Annotated[str, Meta(pattern=r"^[0-9]{1,9}\.[0-9]{1,9}$(?!\n)", description='a string "major.minor"')]
Identifier = Annotated[
    str,
    Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$(?!\n)", description="a name of letters, digits and underscores"),
]

_MAY_HAVE_EXTENSIONS = re.compile(rb'"(?:x-|_|\$schema"|provenance"|\x00)')
# Maps whose keys are the user's own text: a macro may well start with an underscore.
_VERBATIM = ("defines", "categorical_encoding")


class Strict(Struct, forbid_unknown_fields=True, kw_only=True, omit_defaults=True):
    """Base of every object in a descriptor."""


class Header(Strict, kw_only=True):
    kind: ClassVar[str]
    newest_version: ClassVar[str] = "1.0"

    schema: str | None = None
    id: UUID
    name: str
    version: Version = "1.0"

    @classmethod
    def refuse_other_forms(cls, members: dict[str, Any]) -> str | None:
        """Why the file cannot be read, when it is in a form of hipDNN's that we know and do not take."""
        return None

    def check(self, place: Place, faults: list[Diagnostic]) -> None:
        """Adds the faults that types cannot express and that need no other file."""


Descriptor = TypeVar("Descriptor", bound=Header)


def version_pair(version: str) -> tuple[int, int]:
    major, minor = version.split(".")[:2]
    return int(major), int(minor)


def check_ceiling(version: str, newest: str, place: Place, faults: list[Diagnostic]) -> None:
    (major, minor), (our_major, our_minor) = version_pair(version), version_pair(newest)
    if major != our_major or minor > our_minor:
        faults.append(place.error(f"{place.path[-1]} {version} is not supported; the newest is {newest}"))


def read(file: str | Path) -> Document:
    try:
        with open(file, "rb") as stream:  # noqa: PTH123 - a Path costs as much as the read, for a small file
            return Document(str(file), read_past(stream, jsonc.MAX_BYTES))
    except OSError as error:
        raise DescriptorError([Diagnostic("error", str(file), 1, "", f"cannot be read: {error.strerror}")]) from None


def parse(document: Document) -> dict[str, Any]:
    """The document's members, without the extension keys at any depth."""
    try:
        members = jsonc.parse(document.data)
    except jsonc.JsonError as error:
        raise DescriptorError([Diagnostic("error", document.file, error.line, "", str(error))]) from None
    if not isinstance(members, dict):
        raise DescriptorError([Place(document).error(f"expected an object, found {quoted(members)}")])
    document.has_schema = members.get("schema") is not None
    if _MAY_HAVE_EXTENSIONS.search(document.data):
        return dict(_without_extensions(members))
    return members


def decode(
    members: dict[str, Any], kind: type[Descriptor], place: Place, faults: list[Diagnostic]
) -> Descriptor | None:
    """Adds what is wrong to `faults`. Even then it gives a descriptor where it can, so that checking can go on."""
    if cause := kind.refuse_other_forms(members):
        faults.append(place.error(cause))
        return None
    try:
        descriptor = msgspec.convert(members, kind)
    except msgspec.ValidationError as error:
        from umd.files.schema import salvage

        salvaged = salvage(members, kind, error, place, faults)
        if salvaged is None:
            return None
        descriptor = salvaged
    # Names are printed in many places, and none of them should have to guard against a forged line.
    if not descriptor.name.isprintable():
        descriptor.name = one_line(descriptor.name)
    _check_header(descriptor, place, faults)
    return descriptor


def _check_header(header: Header, place: Place, faults: list[Diagnostic]) -> None:
    if header.schema is not None and header.schema != (expected := f"hipdnn.{header.kind}/v1"):
        faults.append((place / "schema").error(f'expected "{expected}", found {quoted(header.schema)}'))
    if header.version != "1.0":
        check_ceiling(header.version, header.newest_version, place / "version", faults)
    header.check(place, faults)


def is_extension(key: str, owner: str | int = "") -> bool:
    """Whether loading ignores this key of the object that stands under `owner`."""
    return key.startswith("x-") if owner in _VERBATIM else EXTENSION_KEY.match(key) is not None


def _without_extensions(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_extensions(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: {name: item for name, item in member.items() if not is_extension(name, key)}
        if key in _VERBATIM and isinstance(member, dict)
        else _without_extensions(member)
        for key, member in value.items()
        if not EXTENSION_KEY.match(key)
    }
