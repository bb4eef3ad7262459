"""What a verification found, and how much it covered."""

from collections import Counter

from msgspec import Struct, field

from umd.files.diagnostics import Diagnostic
from umd.graph import Graph


class Failure(Struct):
    """`status` is that of `ukd run`. The kernels in `also` fail on the same graph."""

    kernel: str
    graph: Graph
    status: str
    problem: str
    also: list[str] = field(default_factory=list)


class PackReport(Struct):
    """`accepted` counts distinct graphs, and `runs` the launches of each kernel that the device can run."""

    engine: str
    pack: str
    generated: int = 0
    accepted: int = 0
    runs: dict[str, int] = field(default_factory=dict)
    # Runs whose values were compared with the reference, and were right.
    verified: int = 0
    failures: list[Failure] = field(default_factory=list)
    # The first graph that the pack accepts though it has no right result, unless that counts as a failure.
    malformed: Failure | None = None
    # How many graphs or runs went unchecked, for each reason.
    unchecked: Counter[str] = field(default_factory=Counter)
    why_idle: str = "the run ended first"

    @property
    def name(self) -> str:
        return f"{self.engine} / {self.pack}"

    @property
    def unreached(self) -> list[str]:
        return [kernel for kernel, runs in self.runs.items() if not runs]

    @property
    def unexercised(self) -> str | None:
        """Why no result was compared with the reference, if none was."""
        if self.verified or self.failures:
            return None
        return self.unchecked.most_common(1)[0][0] if self.unchecked else self.why_idle

    @property
    def ok(self) -> bool:
        return self.verified > 0 and not self.failures


class Report(Struct):
    """`undecided` are the clauses that never were the only one to decline a graph, in any pack."""

    device: str
    packs: list[PackReport]
    undecided: list[str]
    # What was quarantined while loading, and so could not be verified.
    errors: list[Diagnostic]
    is_interrupted: bool = False

    @property
    def failures(self) -> list[Failure]:
        return [failure for pack in self.packs for failure in pack.failures]

    @property
    def ok(self) -> bool:
        return not (self.errors or self.is_interrupted) and all(pack.ok for pack in self.packs)
