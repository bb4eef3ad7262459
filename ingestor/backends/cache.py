"""A bounded store of bytes on disk, which any number of processes may share without a lock."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from umd.files.disk import write_atomically

_DIGEST_BYTES = 32
# Each shard is trimmed on its own, so that a write lists few files.
_SHARDS = 64
# The second is for a user with no home folder, as in many containers.
_NO_FOLDER = (OSError, RuntimeError)


def cache_folder() -> Path:
    import platformdirs

    return Path(os.environ.get("UKD_CACHE") or platformdirs.user_cache_path("ukd")).expanduser()


class DiskCache:
    """Bytes on disk, by key. A damaged entry is a miss, and so is one that could not be written."""

    def __init__(self, name: str, max_bytes: int) -> None:
        self._name = name
        self._max_bytes = max_bytes

    def get(self, key: str) -> bytes | None:
        try:
            path = self._path(key)
            entry = path.read_bytes()
        except _NO_FOLDER:
            return None
        value = entry[_DIGEST_BYTES:]
        if entry[:_DIGEST_BYTES] != _digest(key, value):
            return None
        with suppress(OSError):
            os.utime(path)
        return value

    def put(self, key: str, value: bytes) -> None:
        with suppress(*_NO_FOLDER):
            path = self._path(key)
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, _digest(key, value) + value)
            self._trim(path.parent)

    def _path(self, key: str) -> Path:
        name = hashlib.sha256(key.encode()).digest()
        return cache_folder() / self._name / f"{name[0] % _SHARDS:02}" / name.hex()

    def _trim(self, shard: Path) -> None:
        """Drops the entries that were used longest ago."""
        entries = []
        for path in shard.iterdir():
            with suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
        bytes_left = self._max_bytes // _SHARDS
        for _, size, path in sorted(entries, reverse=True):
            bytes_left -= size
            if bytes_left < 0:
                path.unlink(missing_ok=True)


def _digest(key: str, value: bytes) -> bytes:
    return hashlib.sha256(key.encode() + value).digest()
