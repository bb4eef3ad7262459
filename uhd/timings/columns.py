"""Between expressions and the columns of a timing table, in both directions."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from uhd.models.features import check_feature
from uhd.models.forest import Floats, Indices
from uhd.models.format import Encoding
from uhd.timings.table import Timings, numbered
from umd.expr import (
    BOOL,
    NOWHERE,
    NUMBER,
    VALUE,
    Binding,
    Checker,
    Expr,
    Metadata,
    lower_rows,
    lower_values,
    references,
)
from umd.expr.tree import DEVICE_SLOT, FIRST_PATTERN_SLOT, GRAPH_SLOT, walk
from umd.files.diagnostics import DescriptorError, has_errors
from umd.files.documents import Expression
from umd.matching.pattern import Pattern
from umd.matching.scope import DEVICE_FIELDS, Scope

_TENSOR_FIELDS = ("dims", "strides", "dtype", "numel", "element_bytes", "packed", "alignment")
_GRAPH_FIELDS = ("node_count", "flops", "logical_bytes", "arithmetic_intensity")


class Recorder:
    """Gives the feature columns of a timing table's row, for the kernels of one pack."""

    def __init__(self, pack: Checker, pattern: Pattern) -> None:
        scope = cast(Scope, pack.scope)
        # What passes from one node to the next follows from the other tensors.
        inner = {link.slot for step in pattern.steps for link in step.inputs}
        inner |= {pattern.tail.operand} if pattern.tail else set()
        inner &= {link.slot for step in pattern.steps for link in step.outputs}
        tensors = [name for name, tensor in scope.tensors.items() if tensor.slot not in inner]
        self._names = [
            *(f"{name}.{field}" for name in tensors for field in _TENSOR_FIELDS),
            *(f"{id}.{name}" for id, node in scope.nodes.items() for name in node.readable),
            *(f"graph.{name}" for name in _GRAPH_FIELDS),
            *(f"device.{name}" for name in DEVICE_FIELDS if not name.startswith(("max_", "pci_"))),
            *(f"kernel.{name}" for name in scope.kernel or ()),
            *(f"let.{name}" for name, let in pack.lets().items() if let.type & VALUE),
        ]
        self._values = lower_values([pack.check_alone(f"${name}") for name in self._names])

    def __call__(self, binding: Binding, kernel: Metadata) -> dict[str, Any]:
        return dict(zip(self._names, self._values(binding, kernel), strict=True))


def table_checker(timings: Timings) -> Checker:
    """A checker whose symbols are the table's columns."""
    types = {name: frozenset(map(type, column)) - {type(None)} for name, column in timings.columns.items()}
    return Checker(Scope(symbols={name: type or NUMBER | BOOL for name, type in types.items()}), [])


def feature_matrix(timings: Timings, signature: Sequence[Expression], encoding: Encoding) -> Floats:
    """Each row's features, NaN where unknown. Each is worked out once per distinct value of the columns it reads."""
    checker = table_checker(timings)
    by_columns: dict[tuple[str, ...], dict[int, Expr]] = defaultdict(dict)
    for position, written in enumerate(signature):
        fork = checker.fork()
        expr = check_feature(fork, written, NOWHERE, encoding)
        if has_errors(fork.faults):
            raise DescriptorError(fork.faults)
        by_columns[tuple(sorted({name[1:] for name in references([expr])} & timings.columns.keys()))][position] = expr

    codes = {name: numbered(column) for name, column in timings.columns.items()}
    matrix = np.empty((len(timings), len(signature)), order="F")
    for names, exprs in by_columns.items():
        examples, example_of = _distinct([codes[name] for name in names] or [timings.problem])
        values = lower_values(list(exprs.values()))
        rows = [values([None, None, {name: timings.columns[name][row] for name in names}], {}) for row in examples]
        matrix[:, list(exprs)] = np.array(rows, np.float64)[example_of]
    return matrix


def symbols_of(timings: Timings, row: int) -> dict[str, Any]:
    """A row's known values, and its arrays joined again, with `rank` and `numel` wherever there are `dims`."""
    symbols = {name: column[row] for name, column in timings.columns.items() if column[row] is not None}
    for array in [name.removesuffix("[0]") for name in symbols if name.endswith("[0]")]:
        items: list[int] = []
        while isinstance(item := symbols.get(f"{array}[{len(items)}]"), int):
            items.append(item)
        symbols[array] = tuple(items)
        if array.endswith(".dims"):
            tensor = array.removesuffix(".dims")
            symbols |= {f"{tensor}.rank": len(items), f"{tensor}.numel": math.prod(items)}
    return symbols


def with_lets(timings: Timings, kernels: Sequence[tuple[Checker, Metadata]]) -> Timings:
    """Works out each `let` from the other columns where they suffice, so that a new or changed one counts.

    `kernels` has each row's pack and metadata.
    """
    rows_of: dict[Checker, dict[int, dict[int, Metadata]]] = defaultdict(lambda: defaultdict(dict))
    for row, (pack, metadata) in enumerate(kernels):
        rows_of[pack][timings.problem[row]][row] = metadata
    recorded = {name.partition("[")[0] for name in timings.columns}
    columns: dict[str, list[Any]] = {}
    for pack, problems in rows_of.items():
        scope = cast(Scope, pack.scope)
        lets = {
            f"let.{name}": let
            for name, let in pack.lets().items()
            if let.type <= NUMBER | BOOL and _follows_from(recorded, let, scope)
        }
        for name in lets.keys() - columns.keys():
            columns[name] = list(timings.columns.get(name, [None] * len(timings)))
        values = lower_rows(list(lets.values()))
        for rows in problems.values():
            binding = _binding(scope, symbols_of(timings, next(iter(rows))))
            for row, found in zip(rows, values(binding, list(rows.values())), strict=True):
                for name, value in zip(lets, found, strict=True):
                    columns[name][row] = value
    return timings.with_columns(columns)


def _distinct(codes: list[Indices]) -> tuple[list[int], Indices]:
    """The first row with each combination of codes, and each row's combination."""
    _, examples, combination = np.unique(codes[0], return_index=True, return_inverse=True)
    for code in codes[1:]:
        joined = combination * (code.max() + 1) + code
        _, examples, combination = np.unique(joined, return_index=True, return_inverse=True)
    return examples.tolist(), combination


def _follows_from(recorded: set[str], let: Expr, scope: Scope) -> bool:
    def is_recorded(reference: str) -> bool:
        name = reference[1:].partition("[")[0].removesuffix(".present")
        root, _, field = name.partition(".")
        if name in scope.axes:
            return f"{scope.axes[name].tensor}.dims" in recorded
        if root in scope.tensors and field in ("", "rank", "numel"):
            return f"{root}.dims" in recorded
        if root in scope.nodes and not field:
            return f"{root}.compute_data_type" in recorded
        return name in recorded or root in ("kernel", "let", "_", "_i")

    needs_the_graph = any(expr.op == "has_layout" or expr.value == "by_position" for expr in walk([let]))
    return not needs_the_graph and not scope.is_open and all(map(is_recorded, references([let])))


def _binding(scope: Scope, symbols: Mapping[str, Any]) -> Binding:
    """A binding that stands in for the match that gave the row. What the row lacks is absent."""
    fields: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, value in symbols.items():
        root, _, field = name.partition(".")
        fields[root][field] = value
    slots = {"graph": GRAPH_SLOT, "device": DEVICE_SLOT}
    slots |= {name: tensor.slot for name, tensor in scope.tensors.items()}
    slots |= {name: node.slot for name, node in scope.nodes.items()}
    binding: Binding = [None] * max(FIRST_PATTERN_SLOT, 1 + max(slots.values()))
    for name in slots.keys() & fields.keys():
        binding[slots[name]] = SimpleNamespace(**fields[name] | {"attributes": fields[name]})
    return binding
