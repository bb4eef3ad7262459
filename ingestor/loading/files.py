"""Finding descriptor files under roots, and reading them into one table by id."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar
from uuid import UUID

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ingestor.loading.formats import KINDS, Kdp, Ukd
from ingestor.loading.packages import built_in_folder
from umd.files import documents
from umd.files.diagnostics import DescriptorError, Diagnostic, Document, Place, Severity, has_errors
from umd.files.disk import walk_files
from umd.files.documents import Header
from umd.files.errors import UkdError

Descriptor = TypeVar("Descriptor", bound=Header, covariant=True)

_SUFFIXES = {f".{name}.json": kind for name, kind in KINDS.items()}
_SCHEMAS = {f"hipdnn.{name}/v1": kind for name, kind in KINDS.items()}
_NO_ID = UUID(int=0)


class Root(Struct, frozen=True):
    """A folder of descriptors. No source or model outside it is opened. The lower `rank` wins."""

    folder: Path
    rank: int
    files: tuple[str, ...]

    @classmethod
    def at(cls, path: str | os.PathLike[str], rank: int) -> "Root":
        path = Path(path)
        if path.is_file():
            return cls(path.parent, rank, (str(path),))
        if not path.is_dir():
            raise UkdError(f"{path}: no such file or folder")
        return cls(path, rank, tuple(find_files(path)))

    @property
    def is_built_in(self) -> bool:
        return self.folder == built_in_folder()


class Entry(Struct, Generic[Descriptor]):
    """A descriptor and its place. One that is not `sound` is kept only so that the rest of its faults can be found."""

    descriptor: Descriptor
    place: Place
    root: Root
    sound: bool = True


class DescriptorTable:
    """Every descriptor under the roots, by the number of its id. A pack's inline kernels are entries too."""

    def __init__(self, roots: Sequence[Root]) -> None:
        self.faults: list[Diagnostic] = []
        self.entries: dict[int, Entry[Any]] = {}
        # Ids that were seen in a file that cannot be used.
        self.refused: dict[int, str] = {}
        # For each kind, a file whose id is not known, since it cannot be parsed.
        self._unreadable: dict[type[Header] | None, str] = {}
        for root in roots:
            for file in root.files:
                try:
                    self._read(documents.read(file), root)
                except DescriptorError as error:
                    self.faults += error.diagnostics
                    self._unreadable.setdefault(_kind_by_name(file), file)

    def of_kind(self, kind: type[Descriptor]) -> list[Entry[Descriptor]]:
        return [entry for entry in self.entries.values() if type(entry.descriptor) is kind]

    def find(self, id: UUID, kind: type[Descriptor]) -> Entry[Descriptor] | None:
        entry = self.entries.get(id.int)
        return entry if entry and type(entry.descriptor) is kind else None

    def why_missing(self, id: UUID, kind: type[Header], place: Place, severity: Severity) -> Diagnostic:
        entry, name = self.entries.get(id.int), kind.kind.upper()
        if entry and entry.descriptor.kind != kind.kind:
            return place.report(severity, f"expected a {name}, but this is the id of {entry.place.document.file}")
        if file := (entry.place.document.file if entry else self.refused.get(id.int)):
            message = f"this {name} cannot be used; see the faults of {file}"
        elif file := self._unreadable.get(kind):
            message = f"no {name} has the id {id}, unless {file} does, which cannot be read"
        else:
            return place.report(severity, f"no {name} has the id {id}")
        return replace(place.report(severity, message), follows=True)

    def _read(self, document: Document, root: Root) -> None:
        members, place = documents.parse(document), Place(document)
        kind = _kind_by_name(document.file) or _SCHEMAS.get(str(members.get("schema")))
        if kind is None:
            cause = f'its kind is not known: name it <stem>.<kind>.json, or give "schema"; kinds are {", ".join(KINDS)}'
            raise DescriptorError([place.error(cause)])
        if kind is Kdp:
            self._read_pack(members, place, root)
        else:
            self._decode(members, kind, place, root)

    def _decode(self, members: dict[str, Any], kind: type[Header], place: Place, root: Root) -> Header | None:
        faults: list[Diagnostic] = []
        descriptor = documents.decode(members, kind, place, faults)
        self.faults += faults
        if descriptor and not faults:
            self._add(Entry(descriptor, place, root))
        elif descriptor:
            descriptor.id = _written_id(members) or descriptor.id
            self._add(Entry(descriptor, place, root, sound=not has_errors(faults)))
        elif id := _written_id(members):
            self.refused[id.int] = place.document.file
        return descriptor

    def _read_pack(self, members: dict[str, Any], place: Place, root: Root) -> None:
        """Reads a pack. Inline kernels become entries of their own, so that a fault in one costs only that one."""
        listed = members.get("kernelDescriptors")
        for index, kernel in enumerate(listed if isinstance(listed, list) else ()):
            if isinstance(kernel, dict):
                ukd = self._decode(kernel, Ukd, Place(place.document, ("kernelDescriptors", index)), root)
                members["kernelDescriptors"][index] = kernel["id"] if ukd and ukd.id.int else str(_NO_ID)
        self._decode(members, Kdp, place, root)

    def _add(self, entry: Entry[Any]) -> None:
        id = entry.descriptor.id.int
        first = self.entries.setdefault(id, entry)
        if first is entry or first.descriptor == entry.descriptor:
            return
        cause = "the id is also that of {0.place.document.file}, whose content differs"
        if id == _NO_ID.int:  # both already have a fault in their id
            self.entries[-len(self.entries)] = entry
        elif first.root.rank < entry.root.rank:
            self.faults.append((entry.place / "id").report("warning", cause.format(first) + " and which is used"))
        else:
            first.sound = False
            self.faults += [
                (first.place / "id").error(cause.format(entry)),
                (entry.place / "id").error(cause.format(first)),
            ]


def find_files(folder: Path, recursive: bool = True) -> Iterator[str]:
    for child in walk_files(folder, lambda path: recursive and os.access(path, os.R_OK)):
        if _kind_by_name(child.name) and (child.is_file() or not Path(child.path).exists()):
            yield child.path


def _kind_by_name(file: str) -> type[Header] | None:
    return _SUFFIXES.get(file[-len(".umd.json") :].lower())


def _written_id(members: dict[str, Any]) -> UUID | None:
    try:
        return msgspec.convert(members.get("id"), UUID)
    except msgspec.ValidationError:
        return None
