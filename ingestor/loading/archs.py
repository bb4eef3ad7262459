"""Which devices an `arch` list names, and how closely."""

import re
from collections.abc import Iterable, Sequence

from umd.files.diagnostics import Diagnostic, Place, quoted

_GENERICS = {
    "gfx11-generic": ("gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153"),
    "gfx12-generic": ("gfx1200", "gfx1201"),
}
_SPELLING = re.compile(r"cpu|gfx[0-9a-f]{3,4}(:\S+)?|sm_[0-9]{2,3}\+?")
_OR_LATER = re.compile(r"sm_([0-9]{2,3})\+")

NO_MATCH, ANY_ARCH, _GENERIC, _NAMED = 0, 1, 2, 10_000


def closeness(entries: Sequence[str], arch: str) -> int:
    """A named arch beats a generic, which beats any. Of two `sm_N+`, the later is the closer."""
    return max(_closeness(entry, arch.partition(":")[0]) for entry in entries) if entries else ANY_ARCH


def covers(wider: Sequence[str], entry: str) -> bool:
    if not wider or entry in wider:
        return True
    if _OR_LATER.fullmatch(entry):
        return closeness([each for each in wider if each.endswith("+")] or [""], entry[:-1]) > NO_MATCH
    return all(closeness(wider, arch) for arch in _GENERICS.get(entry, [entry]))


def check_spelling(entries: Iterable[tuple[str, Place]], faults: list[Diagnostic]) -> None:
    for entry, place in entries:
        if entry not in _GENERICS and not _SPELLING.fullmatch(entry):
            examples = f"gfx942, {', '.join(_GENERICS)}, sm_90, sm_80+ or cpu"
            faults.append(place.report("warning", f"{quoted(entry)} matches no device; an arch is like {examples}"))


def _closeness(entry: str, arch: str) -> int:
    if entry.partition(":")[0] == arch:
        return _NAMED
    if (oldest := _OR_LATER.fullmatch(entry)) and re.fullmatch("sm_[0-9]+", arch):
        return _GENERIC + int(oldest[1]) if int(arch[3:]) >= int(oldest[1]) else NO_MATCH
    return _GENERIC if arch in _GENERICS.get(entry, ()) else NO_MATCH
