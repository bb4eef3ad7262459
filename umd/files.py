"""Reading a file of unknown size, and writing one so that readers see all of it or none."""

import os
from functools import partial
from io import BufferedIOBase
from itertools import islice
from pathlib import Path

_PIECE = 1 << 16


def read_past(stream: BufferedIOBase, limit: int) -> bytes:
    """All of it, or else a little more than `limit` bytes. In pieces, since `read(n)` allocates n bytes first."""
    return b"".join(islice(iter(partial(stream.read, _PIECE), b""), limit // _PIECE + 1))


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
