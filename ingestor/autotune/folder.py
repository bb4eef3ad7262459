"""The output folder: one run at a time, and nothing in it that the user made is overwritten."""

import fcntl
import hashlib
import shutil
from contextlib import AbstractContextManager
from itertools import count
from pathlib import Path

from umd.files.errors import UkdError


class Folder(AbstractContextManager["Folder"]):
    """A locked output folder. Drafts are made in `scratch`, which the loader skips and the next run empties."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_dir():
            raise UkdError(f"{path}: not a folder")
        self.path, self.private = path, path / ".autotune"
        self.private.mkdir(parents=True, exist_ok=True)
        # The digest of each file that was ever written here. It is the lock too, which dies with its process.
        self._ledger = (self.private / "written").open("ab+", buffering=0)
        try:
            fcntl.flock(self._ledger, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._ledger.close()
            raise UkdError(f"{path}: another ukd autotune is at work here; wait, or choose another folder") from None
        self.scratch = self.private / "scratch"
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir(exist_ok=True)
        self.backups: list[Path] = []

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        self._ledger.close()

    def publish(self, draft: Path) -> Path:
        """Moves a draft into the folder. A file in its way that we did not write, or that was edited, is kept."""
        target, digest = self.path / draft.name, _digest(draft)
        self._ledger.write(digest + b"\n")
        self._ledger.seek(0)
        if target.exists() and _digest(target) not in self._ledger.read():
            self.backups.append(_backup_of(target))
            shutil.copy2(target, self.backups[-1])
        return draft.replace(target)

    def retire(self, name: str) -> Path:
        """Gives a file a name that the loader passes over."""
        return (self.path / name).rename(_backup_of(self.path / name))


def _backup_of(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.{number}.bak") for number in count(1))
    return next(name for name in names if not name.exists())


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()
