"""What training needs to know of the engine that a model is for."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np

from uhd.errors import TrainingError
from uhd.models.features import check_feature, literal
from uhd.models.forest import Floats
from uhd.models.format import Encoding, TrainedAgainst, Uhd
from uhd.timings.columns import feature_matrix, with_lets
from uhd.timings.table import Timings
from umd.expr import NOWHERE, Checker, Expr, Metadata
from umd.files.diagnostics import DescriptorError, has_errors, quoted
from umd.files.documents import Expression


class KernelInfo(NamedTuple):
    name: str
    id: UUID
    metadata: Metadata
    pack: Checker


class EngineInfo:
    """An engine as training sees it. `kernels` come by priority and id, and `heuristics` gives those for an arch."""

    def __init__(
        self,
        name: str,
        revisions: TrainedAgainst,
        kernels: Sequence[KernelInfo],
        heuristics: Callable[[str], Iterable[Uhd]],
    ) -> None:
        self.name, self.revisions, self._kernels, self._heuristics = name, revisions, kernels, heuristics
        self._packs = list(dict.fromkeys(kernel.pack for kernel in kernels))

    @property
    def has_tilings(self) -> bool:
        return any(let.kernel_fields and let.reads_problem for pack in self._packs for let in pack.lets().values())

    def with_lets(self, timings: Timings) -> Timings:
        """The timings with each `let` worked out, less the kernels that the engine lacks and so can never pick."""
        positions = enumerate(self._positions(timings))
        kernel_of = {row: self._kernels[position] for row, position in positions if position is not None}
        if not kernel_of:
            raise TrainingError(f"{self.name} has none of the table's kernels, such as {quoted(timings.kernel[0])}")
        timings = timings.only(kernel_of, f"not a kernel of {self.name}")
        return with_lets(timings, [(kernel.pack, kernel.metadata) for kernel in kernel_of.values()])

    def formula(self, timings: Timings, arch: str) -> tuple[Uhd, Floats] | None:
        """The engine's first formula that the table's columns suffice for, and its score in each row."""
        for uhd in self._heuristics(arch):
            with suppress(DescriptorError):
                if uhd.formula and self.can_compute(uhd.formula.score, {}):
                    scores = feature_matrix(timings, [uhd.formula.score], {})[:, 0]
                    if np.isfinite(scores).all():
                        return uhd, scores
        return None

    def static_scores(self, timings: Timings) -> Floats:
        return -np.array(self._positions(timings), np.float64)

    def failed(self, timings: Timings) -> list[KernelInfo]:
        return [kernel for kernel in self._kernels if {kernel.name, str(kernel.id)} & timings.failed]

    def kernels_of(self, timings: Timings) -> list[KernelInfo]:
        timed = set(self._positions(timings))
        return [kernel for position, kernel in enumerate(self._kernels) if position in timed]

    def is_one_of(self, kernels: Sequence[KernelInfo]) -> Expression:
        """A feature that is true for these kernels alone, since metadata is unique in an engine."""
        fields = sorted({field for kernel in self._kernels for field in kernel.metadata})

        def has(field: str, value: Any) -> Expression:
            if value is None:
                return {"not_present": f"$kernel.{field}"}
            return {"value_or_default": [{"==": [f"$kernel.{field}", literal(value)]}, False]}

        tests = [{"and": [True, *(has(field, each.metadata.get(field)) for field in fields)]} for each in kernels]
        return {"or": [False, *tests]}

    def unknown_columns(self, timings: Timings) -> list[str]:
        # A table of several engines leaves the others' columns empty.
        filled = [name for name, cells in timings.columns.items() if cells.count(None) < len(cells)]
        return [name for name in filled if not self.can_compute({"present": f"${name}"}, {})]

    def can_compute(self, written: Expression, encoding: Encoding) -> bool:
        return next(self._checked(written, encoding), None) is not None

    def reads(self, written: Expression, encoding: Encoding) -> tuple[bool, bool]:
        """Whether, in any pack, the feature reads the kernel, and the problem."""
        exprs = list(self._checked(written, encoding))
        return any(expr.kernel_fields for expr in exprs), any(expr.reads_problem for expr in exprs)

    def _checked(self, written: Expression, encoding: Encoding) -> Iterator[Expr]:
        for pack in self._packs:
            checker = pack.fork()
            expr = check_feature(checker, written, NOWHERE, encoding)
            if not has_errors(checker.faults):
                yield expr

    def _positions(self, timings: Timings) -> list[int | None]:
        """Each row's kernel: the one of that name or id, or else the first with that metadata."""
        named: dict[str, list[int]] = defaultdict(list)
        for position, kernel in enumerate(self._kernels):
            for label in (kernel.name, str(kernel.id)):
                named[label].append(position)
        columns = {
            name.removeprefix("kernel."): column
            for name, column in timings.columns.items()
            if any(name.removeprefix("kernel.") in (pack.scope.kernel or ()) for pack in self._packs)
        }

        def find(label: str, *values: Any) -> int | None:
            found = [
                position
                for position in named.get(label) or range(len(self._kernels))
                if all(map(_agrees, values, map(self._kernels[position].metadata.get, columns)))
            ]
            return found[0] if found and (columns or label in named) else None

        keys = list(zip(timings.kernel, *columns.values(), strict=True))
        positions = {key: find(*key) for key in set(keys)}
        return [positions[key] for key in keys]


def _agrees(cell: object, value: object) -> bool:
    """A table cannot tell the text "64" from the number."""
    return cell is None or cell == value or str(cell) == value
