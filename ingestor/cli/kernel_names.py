"""The kernel that `--kernel` names."""

from typing import TYPE_CHECKING

from umd.files.diagnostics import quoted
from umd.files.errors import UkdError, did_you_mean

if TYPE_CHECKING:
    from ingestor import Candidate, Library, Selection


def relaxations_of(name: str | None, library: "Library") -> set[str]:
    """The relaxations of the packs that have a kernel of this name or id."""
    relaxed = [pack for engine in library.engines for pack in engine.packs if pack.relaxations]
    homes = [pack for pack in relaxed if any(name in (kernel.name, str(kernel.id)) for kernel in pack.kernels)]
    return {relaxation for pack in homes for relaxation in pack.relaxations}


def named_candidate(name: str, selection: "Selection", library: "Library") -> "Candidate":
    from ingestor.selection.catalog import NoKernelError

    for candidate in selection.candidates:
        if name in (candidate.kernel, str(candidate.id)):
            return candidate
    homes = [(engine, pack, kernel) for engine in library.engines for pack in engine.packs for kernel in pack.kernels]
    for engine, pack, kernel in homes:
        if name in (kernel.name, str(kernel.id)):
            reasons = "".join(
                f"\n  {each.name}: {each.reason}"
                for each in selection.declined
                if each.engine == engine.name
                and each.pack in (pack.name, None)
                and (kernel in each.kernels or not each.kernels)
            )
            raise NoKernelError(f"{kernel.name} does not apply to this graph:{reasons}")
    raise UkdError(f"no kernel {quoted(name)} is loaded{did_you_mean(name, (kernel.name for *_, kernel in homes))}")
