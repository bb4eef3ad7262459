"""Finding files, reading one of unknown size, and writing one so that readers see all of it or none."""

import json
import os
from collections.abc import Callable, Iterator
from functools import partial
from io import BufferedIOBase
from itertools import islice
from pathlib import Path

_PIECE = 1 << 16


def walk_files(folder: Path, enters: Callable[[str], bool]) -> Iterator[os.DirEntry[str]]:
    """In order of name. Hidden files are editors' and archivers' leavings, and links to folders may loop."""
    pending = _last_first(folder)
    while pending:
        child = pending.pop()
        if not child.is_dir(follow_symlinks=False):
            yield child
        elif enters(child.path):
            pending += _last_first(child.path)


def _last_first(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as scan:
        return sorted((child for child in scan if child.name[0] != "."), key=lambda child: child.name, reverse=True)


def read_past(stream: BufferedIOBase, limit: int) -> bytes:
    """All of it, or else a little more than `limit` bytes. In pieces, since `read(n)` allocates n bytes first."""
    return b"".join(islice(iter(partial(stream.read, _PIECE), b""), limit // _PIECE + 1))


def as_text(data: bytes, errors: str = "strict") -> str:
    return data.decode(json.detect_encoding(data), errors)


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """An `OSError` names `path`."""
    try:
        _write(Path(path), data)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _write(path: Path, data: bytes) -> None:
    if path.exists() and not path.is_file():  # a pipe or a device is written to, never replaced
        path.write_bytes(data)
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        draft.write_bytes(data)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
