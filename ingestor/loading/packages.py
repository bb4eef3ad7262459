"""The descriptor folders that are installed: ukd's own, and those in the entry point group `ukd.descriptors`."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from umd.files.diagnostics import one_line

GROUP = "ukd.descriptors"

_log = logging.getLogger("ukd")


def built_in_folder() -> Path:
    return Path(next(iter(import_module("ingestor.descriptors").__path__)))


def offered_folders() -> list[Path]:
    """The folders, by the names of their packages. An entry that is broken is logged and left out."""
    folders = []
    for package, name, target in sorted(_entry_points()):
        try:
            folders.append(_folder(target))
        except (Exception, SystemExit) as error:
            entry = f'{package}: the {GROUP} entry "{name} = {target}"'
            _log.warning(one_line(f"warning: {entry} is left out: {type(error).__name__}: {error}"))
    return folders


def _entry_points() -> Iterator[tuple[str, str, str]]:
    """Each entry's package, name and target. importlib.metadata would add a fifth to the time of `ukd select`."""
    packages: dict[str, str] = {}
    for folder in sys.path:
        with suppress(OSError), os.scandir(folder or ".") as children:
            for child in children:
                if child.name.endswith((".dist-info", ".egg-info")):
                    packages.setdefault(child.name.rpartition(".")[0].partition("-")[0].lower(), child.path)
    for package, info in packages.items():
        with suppress(OSError), open(f"{info}/entry_points.txt", "rb") as file:  # noqa: PTH123
            section = file.read().decode(errors="replace").partition(f"[{GROUP}]")[2]
            for line in map(str.strip, section.splitlines()):
                if line.startswith("["):
                    break
                if line and not line.startswith(("#", ";")):
                    name, _, target = line.partition("=")
                    yield package, name.strip(), target.strip()


def _folder(target: str) -> Path:
    """The folder of `package.folder`, for which no code is run, or the path that `module:name` holds or returns."""
    if ":" in target:
        from pkgutil import resolve_name

        named = resolve_name(target)
        places = [Path(named() if callable(named) else named)]
    else:
        top, *inner = target.split(".")
        spec = find_spec(top)
        places = [Path(place, *inner) for place in (spec and spec.submodule_search_locations) or ()]
    for place in filter(Path.is_dir, places):
        # A folder that cannot be listed must fail here, where it costs no other.
        os.scandir(place).close()
        return place
    raise FileNotFoundError(f"{places[0]} is not a folder" if places else "no package has that name")
