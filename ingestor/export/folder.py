"""Writing a project into its folder, where the user may keep files of their own."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from umd.files.disk import write_atomically
from umd.files.errors import UkdError

# It has a line with the hash and the path of each file that an export wrote. Only such a file is replaced or removed.
_MANIFEST = ".ukd-export"


def check_folder(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and ((folder / _MANIFEST).is_file() or not any(folder.iterdir()))):
        raise UkdError(f"{folder} is neither an empty folder nor an earlier export; choose another")


def write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """Raises UkdError, and writes nothing, if that would lose a file or a change that no export made."""
    manifest = folder / _MANIFEST
    old = set(manifest.read_text("ascii", "replace").splitlines()) if manifest.exists() else set()
    new = {name: _line(name, data) for name, data in files.items()}
    listed = {line.partition("  ")[2] for line in old}
    names = new.keys() | {name for name in listed if (folder / name).resolve().is_relative_to(folder.resolve())}
    found = {name: _line(name, (folder / name).read_bytes()) for name in sorted(names) if (folder / name).is_file()}
    if changed := [name for name, line in found.items() if line not in old and line != new.get(name)]:
        cause = (
            "exporting again would lose what was changed by hand in these files; move them, or choose another folder"
        )
        raise UkdError(f"{folder}: {cause}: {', '.join(changed)}")

    folder.mkdir(parents=True, exist_ok=True)
    # An export that is cut short leaves files of both, and the next one must know them all.
    _write_lines(manifest, old | set(new.values()))
    for name in found.keys() - new.keys():
        (folder / name).unlink()
    for name, data in files.items():
        # A file that has not changed keeps its time, so that the next build is short.
        if found.get(name) != new[name]:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / name, data)
    _write_lines(manifest, set(new.values()))


def _line(name: str, data: bytes) -> str:
    return f"{hashlib.sha256(data).hexdigest()}  {name}"


def _write_lines(path: Path, lines: set[str]) -> None:
    write_atomically(path, "".join(f"{line}\n" for line in sorted(lines)).encode())
