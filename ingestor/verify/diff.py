"""Comparing two matchers: alone if they have patterns, and else in each pack that lists one of them."""

from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from ingestor.backends import Target, find_target
from ingestor.library import Library
from ingestor.loading.files import Entry
from ingestor.loading.pack import Pack
from ingestor.verify.rule import PackRule
from umd.expr import Metadata
from umd.files.diagnostics import DescriptorError, Diagnostic, has_errors
from umd.files.errors import UkdError
from umd.matching.format import Umd
from umd.matching.matcher import Matcher
from umd.testing.comparing import Comparison, compare
from umd.testing.rule import Rule


def diff(
    matchers: Sequence[Matcher],
    open_library: Callable[[], Library],
    kernel: Metadata,
    device: str | None,
    seed: int = 0,
    effort: int = 1,
) -> Comparison:
    """Searches for a graph on which two matchers differ. It also chooses what `kernel` and `device` leave open."""
    if all(matcher.pattern.steps for matcher in matchers):
        first, second = map(Rule.of, matchers)
        return compare(first, second, [kernel], find_target(device) if device else None, seed=seed, effort=effort)
    target, found = find_target(device), []
    for one, other in _in_packs(matchers, open_library(), kernel, target):
        kernels = [each.metadata for each in one.kernels]
        found.append(compare(one, other, kernels, target, seed=seed, effort=effort))
        if found[-1].case:
            break
    if not found:
        file = next(matcher for matcher in matchers if not matcher.pattern.steps).place.document.file
        cause = f"no pack that lists either matcher has a kernel for {target.arch}"
        if kernel:
            cause += " with those fields"
        raise UkdError(
            f'{file}: the matcher has no "nodes", and {cause}; add its folder with -d, or name another --device'
        )
    return found[-1]._replace(
        graphs=sum(each.graphs for each in found), both_accepted=sum(each.both_accepted for each in found)
    )


def _in_packs(
    matchers: Sequence[Matcher], library: Library, fields: Metadata, target: Target
) -> Iterator[list[PackRule]]:
    ids = {matcher.descriptor.id for matcher in matchers}
    for pack in (pack for engine in library.engines for pack in engine.packs):
        if listed := next((entry for entry in pack.matchers if entry.descriptor.id in ids), None):
            rules = [PackRule(_swapped(pack, listed, matcher, fields), target) for matcher in matchers]
            if rules[0].kernels:
                yield rules


def _swapped(pack: Pack, listed: Entry[Umd], matcher: Matcher, fields: Metadata) -> Pack:
    swapped = replace(listed, descriptor=matcher.descriptor, place=matcher.place)
    entries = [swapped if entry is listed else entry for entry in pack.matchers]
    families = list({id(kernel.family): kernel.family for kernel in pack.kernels}.values())
    faults: list[Diagnostic] = []
    changed = Pack(pack.engine, pack.kdp, entries, pack.udd, families, faults, [])
    if has_errors(faults):
        raise DescriptorError(faults)
    changed.kernels = [kernel for kernel in changed.kernels if fields.items() <= kernel.metadata.items()]
    return changed
