"""What a verification found, and how much it covered."""

from collections import Counter
from collections.abc import Sequence
from uuid import UUID

from msgspec import Struct, field

from ingestor.loading.kernel import Kernel
from ingestor.loading.pack import Pack
from ingestor.reference.inputs import Data
from ingestor.trial.relaxations import excused_from
from umd.files.diagnostics import Diagnostic
from umd.graph import Graph

TOO_SLOW = "a large graph took too long on this device"


class Counterexample(Struct):
    """A graph on which a kernel failed, as do the kernels in `also`. `status` is that of `ukd run`."""

    kernel: str
    graph: Graph
    status: str
    problem: str
    data: Data = "ordinary"
    also: list[str] = field(default_factory=list)


class PackReport(Struct):
    """What was found for one pack. `accepted` counts distinct graphs, and `runs` the launches of each kernel."""

    engine: str
    pack: str
    # The kernels that are meant for the device. Names need not be unique.
    kernels: dict[UUID, str]
    relaxations: list[str]
    generated: int = 0
    accepted: int = 0
    runs: Counter[str] = field(default_factory=Counter)
    # Runs whose values were compared with the reference, and were right.
    verified: int = 0
    # The kernels that were right on some graph, with each kind of data that they are held to there.
    passed: set[UUID] = field(default_factory=set)
    failures: list[Counterexample] = field(default_factory=list)
    # How many graphs or runs went unchecked, for each reason.
    unchecked: Counter[str] = field(default_factory=Counter)
    # On an imitation, the kernels that the real compiler gives scratch memory, with the most that it gave a thread.
    scratch_bytes: dict[str, int] = field(default_factory=dict)
    why_idle: str = "the run ended first"

    @classmethod
    def of(cls, pack: Pack, kernels: Sequence[Kernel]) -> "PackReport":
        names = {kernel.id: kernel.name for kernel in kernels}
        runs = Counter(dict.fromkeys(names.values(), 0))
        return cls(pack.engine.name, pack.name, names, sorted(pack.relaxations), runs=runs)

    @property
    def name(self) -> str:
        return f"{self.engine} / {self.pack}"

    @property
    def unreached(self) -> list[str]:
        return [kernel for kernel, runs in self.runs.items() if not runs]

    @property
    def unverified(self) -> list[str]:
        """The kernels that have neither passed nor failed, whether or not they ran."""
        failed = {name for failure in self.failures for name in (failure.kernel, *failure.also)}
        return [name for id, name in self.kernels.items() if id not in self.passed and name not in failed]

    @property
    def not_held_to(self) -> tuple[Data, ...]:
        """The kinds of data that the pack's relaxations excuse it from."""
        return excused_from(self.relaxations)

    @property
    def too_slow(self) -> int:
        """How many runs were given up, with no telling whether the kernel was slow or hung."""
        return self.unchecked[TOO_SLOW]

    @property
    def unexercised(self) -> str | None:
        """Why no result was compared with the reference, if none was."""
        if self.verified or self.failures:
            return None
        return self.unchecked.most_common(1)[0][0] if self.unchecked else self.why_idle

    @property
    def ok(self) -> bool:
        return bool(self.kernels) and not self.failures and not self.unverified


class VerifyReport(Struct):
    """What was found for all packs. `undecided` are the clauses that never were the only one to decline a graph."""

    device: str
    packs: list[PackReport]
    undecided: list[str]
    # What was quarantined while loading, and so could not be verified.
    errors: list[Diagnostic]
    is_interrupted: bool = False

    @property
    def failures(self) -> list[Counterexample]:
        return [failure for pack in self.packs for failure in pack.failures]

    @property
    def for_device(self) -> list[PackReport]:
        """The packs that have a kernel for the device. The others neither pass nor fail."""
        return [pack for pack in self.packs if pack.kernels]

    @property
    def ok(self) -> bool:
        packs = self.for_device
        return bool(packs) and all(pack.ok for pack in packs) and not self.errors and not self.is_interrupted
