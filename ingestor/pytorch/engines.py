"""The engines that one compilation may use, and what their patterns have room for."""

import hashlib
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from ingestor.bounded import remember
from ingestor.library import Library, default_roots
from ingestor.loading.engine import Engine
from ingestor.loading.pack import Pack
from ingestor.pytorch.settings import Settings
from umd.files.disk import walk_files
from umd.matching.tails import STEP_EDGES

# What a run may write beside the descriptors. A source, a header or a model may have any other name.
_NOT_READ = (".csv", ".gz", ".log", ".out", ".md", ".html", ".py", ".pyc", ".pt", ".pth")
_DUMPED = re.compile(r"\w+-\d+-[0-9a-f]{12}\.json")
_MAX_LIBRARIES = 8

_log = logging.getLogger("ukd")
_loaded: dict[str, "Engines"] = {}


class Engines:
    """A library, in which the `authored` engines are those that did not come with ukd."""

    def __init__(self, settings: Settings, version: str) -> None:
        self.version = version
        self.library = Library(*settings.descriptors, trusted=settings.trusted, cache_size=4096)
        self.authored = [engine for engine in self.library.engines if not engine.ued.root.is_built_in]
        self.relaxations = {name for engine in self.library.engines for name in engine.relaxations}
        for fault in self.library.diagnostics:
            if fault.severity == "error":
                _log.error("%s", fault)


def load_engines(settings: Settings) -> Engines:
    """The engines as their files are now. They are loaded again only when a file has changed."""
    roots = [os.fspath(root) for root in (*settings.descriptors, *default_roots())]
    state = roots, [*map(_file_states, roots)], settings.trusted, os.environ.get("UKD_DISABLE")
    version = hashlib.sha256(repr(state).encode(errors="replace")).hexdigest()
    return _loaded.get(version) or remember(_loaded, version, Engines(settings, version), _MAX_LIBRARIES)


def have_room(engines: Sequence[Engine], ops: Iterable[str]) -> bool:
    """Whether some pack's pattern has nodes for these ops. It is a quick test, which may say yes in vain."""
    counts = Counter(ops)
    return any(_has_room(pack, counts) for engine in engines for pack in engine.packs)


def have_root(engines: Sequence[Engine], op: str) -> bool:
    """Whether some pack's pattern begins with the op."""
    patterns = [pack.pattern for engine in engines for pack in engine.packs]
    return any(not each.steps or op in (each.steps[0].opcodes or ()) for each in patterns)


def _has_room(pack: Pack, counts: Counter[str]) -> bool:
    steps, tail = pack.pattern.steps, pack.pattern.tail
    return not steps or all(
        (tail and (op == "pointwise" or op in STEP_EDGES))
        or sum(step.opcodes is None or op in step.opcodes for step in steps) >= count
        for op, count in counts.items()
    )


def _file_states(root: str) -> list[tuple[str, int, int]]:
    path = Path(root)
    files = (
        map(Path, walk_files(path.parent if path.is_file() else path, partial(os.access, mode=os.R_OK)))
        if path.exists()
        else ()
    )
    read = (file for file in files if file.suffix not in _NOT_READ and not _DUMPED.fullmatch(file.name))
    return [(str(file), (status := file.stat()).st_mtime_ns, status.st_size) for file in read if file.exists()]
