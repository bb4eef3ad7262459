"""Which devices an `arch` list names, and how closely."""

import re
from collections.abc import Iterable, Sequence

from ingestor.archs import GENERICS, without_features
from umd.files.diagnostics import Diagnostic, Place, quoted

_SPELLING = re.compile(r"cpu|gfx[0-9a-f]{3,4}(:\S+)?|sm_[0-9]{2,3}\+?")
_OR_LATER = re.compile(r"sm_([0-9]{2,3})\+")

NO_MATCH, ANY_ARCH, _GENERIC, _NAMED = 0, 1, 2, 10_000


def closeness(entries: Sequence[str], arch: str) -> int:
    """How closely a list names an arch: by name, then by a generic, then as any. Of two `sm_N+`, the later wins."""
    return max(_closeness(entry, without_features(arch)) for entry in entries) if entries else ANY_ARCH


def covers(wider: Sequence[str], entry: str) -> bool:
    if not wider or entry in wider:
        return True
    if _OR_LATER.fullmatch(entry):
        return closeness([each for each in wider if each.endswith("+")] or [""], entry[:-1]) > NO_MATCH
    return all(closeness(wider, arch) for arch in GENERICS.get(entry, [entry]))


def check_spelling(entries: Iterable[tuple[str, Place]], faults: list[Diagnostic]) -> None:
    for entry, place in entries:
        if entry not in GENERICS and not _SPELLING.fullmatch(entry):
            examples = "gfx942, gfx11-generic, gfx12-generic, sm_90, sm_80+ or cpu"
            faults.append(place.report("warning", f"{quoted(entry)} matches no device; an arch is like {examples}"))


def _closeness(entry: str, arch: str) -> int:
    if without_features(entry) == arch:
        return _NAMED
    if (oldest := _OR_LATER.fullmatch(entry)) and re.fullmatch("sm_[0-9]+", arch):
        return _GENERIC + int(oldest[1]) if int(arch[3:]) >= int(oldest[1]) else NO_MATCH
    return _GENERIC if arch in GENERICS.get(entry, ()) else NO_MATCH
