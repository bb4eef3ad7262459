"""What training needs to know of the engine that a model is for."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple
from uuid import UUID

import numpy as np

from uhd.errors import TrainingError
from uhd.models.features import check_feature, is_one_of
from uhd.models.forest import Floats
from uhd.models.format import Encoding, TrainedAgainst, Uhd
from uhd.timings.columns import feature_matrix, with_lets
from uhd.timings.table import Fields, Timings
from umd.expr import NOWHERE, Checker, Expr, Metadata
from umd.files.diagnostics import DescriptorError, has_errors, quoted
from umd.files.documents import Expression


class KernelInfo(NamedTuple):
    name: str
    id: UUID
    metadata: Metadata
    pack: Checker
    relaxations: frozenset[str]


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
        self._fields = {field for pack in self._packs for field in pack.scope.kernel or ()}
        self._named: dict[str, list[int]] = defaultdict(list)
        for position, kernel in enumerate(kernels):
            for label in (kernel.name, str(kernel.id)):
                self._named[label].append(position)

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

    def relaxations(self, timings: Timings) -> list[frozenset[str]]:
        """What each row's kernel needs to have allowed."""
        return [frozenset() if at is None else self._kernels[at].relaxations for at in self._positions(timings)]

    def needs(self, relaxations: frozenset[str]) -> Expression:
        """A feature that is true for the kernels with just these relaxations. It reads one field if that is enough."""
        own = [kernel.metadata for kernel in self._kernels if kernel.relaxations == relaxations]
        others = [kernel.metadata for kernel in self._kernels if kernel.relaxations != relaxations]
        choices = [
            [{field: value} for value in values]
            for field in sorted(self._fields)
            if (values := dict.fromkeys(each.get(field) for each in own))
            and not any(each.get(field) in values for each in others)
        ]
        return is_one_of(min(choices, key=len) if choices else own)

    def find(self, kernels: Mapping[str, Fields]) -> list[tuple[str, Metadata]]:
        """The engine's own name and whole metadata for those of a table's kernels that it has."""
        found = {position for label, cells in kernels.items() for position in self._matches(label, cells)[:1]}
        fields = dict.fromkeys(sorted({field for kernel in self._kernels for field in kernel.metadata}))
        own = [self._kernels[position] for position in sorted(found)]
        return [(kernel.name, {**fields, **kernel.metadata}) for kernel in own]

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
        """Each row's kernel."""
        columns = timings.kernel_columns()
        keys = list(zip(timings.kernel, *columns.values(), strict=True))
        matches = {key: self._matches(key[0], dict(zip(columns, key[1:], strict=True))) for key in set(keys)}
        return [matches[key][0] if matches[key] else None for key in keys]

    def _matches(self, label: str, cells: Fields) -> list[int]:
        """The kernels with that metadata: those of that name or id if there are any, and otherwise all."""
        cells = {name: cell for name, cell in cells.items() if name in self._fields}
        return [
            position
            for position in self._named.get(label) or range(len(self._kernels) if cells else 0)
            if all(_agrees(cell, self._kernels[position].metadata.get(name)) for name, cell in cells.items())
        ]


def _agrees(cell: object, value: object) -> bool:
    """Whether a cell fits a value. A table cannot tell the text "64" from the number."""
    return cell is None or cell == value or str(cell) == value
