"""What the back end did with each region."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from umd.graph import Graph
from umd.lazy import lazy

MAX_REGIONS = 100_000


class Region:
    """Some ops of a model, by their ATen names. `engine` and `kernel` are None unless it is `taken`.

    `graph` is the hipDNN graph that was offered, if the ops have one. `choices` grows as a taken region runs: by the
    shapes of its inputs, the engine and kernel that ran, or None where no pack accepted them and PyTorch's own did.
    """

    def __init__(
        self,
        ops: Sequence[str],
        graph: Graph | None,
        reason: Callable[[], str],
        engine: str | None = None,
        kernel: str | None = None,
    ) -> None:
        self.ops, self.graph, self.engine, self.kernel, self._reason = tuple(ops), graph, engine, kernel, reason
        self.taken = engine is not None
        # Where `dump` saved the graph.
        self.file: Path | None = None
        self.choices: dict[tuple[tuple[int, ...], ...], str | None] = {}

    @lazy
    def reason(self) -> str:
        """Why it was taken, or why not."""
        return self._reason()

    def __repr__(self) -> str:
        shapes = " ".join(f"{each.dtype} {list(each.dims)}" for each in self.graph.outputs[:1]) if self.graph else ""
        kernel = f"{self.engine} / {self.kernel}: " if self.taken else ""
        lines = [f"{', '.join(self.ops)}{shapes and ' -> '}{shapes}", f"{kernel}{self.reason}"]
        lines += [f"saved as {self.file}"] if self.file else []
        for dims, choice in list(self.choices.items()):
            if choice != f"{self.engine} / {self.kernel}":
                lines.append(f"for {list(dims[0])}: {choice or 'no pack accepts it, so PyTorch runs it'}")
        return "\n      ".join(lines)


class Report:
    """The regions of some compiled graphs, in order. Printing it lists them, with equal ones counted."""

    def __init__(self, regions: Iterable[Region]) -> None:
        self.regions = list(regions)
        self.taken = [region for region in self.regions if region.taken]
        self.declined = [region for region in self.regions if not region.taken]

    def __repr__(self) -> str:
        lines = [f"ukd took {len(self.taken)} of {len(self.regions)} regions"]
        for title, regions in (("Taken", self.taken), ("Left to Inductor", self.declined)):
            lines += [f"{title}:"] if regions else []
            lines += [f"{count:4}x {text}" for text, count in Counter(map(repr, regions)).items()]
        return "\n".join(lines)


_regions: deque[Region] = deque(maxlen=MAX_REGIONS)
record = _regions.append


def report(clear: bool = False) -> Report:
    """The regions that this process has compiled since `torch.compiler.reset()`, or since a call with `clear`."""
    found = Report(_regions)
    if clear:
        _regions.clear()
    return found
