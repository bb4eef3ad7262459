"""An engine's heuristics as C++: features are functions, and all else is data."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ingestor.export import models
from ingestor.export.files import Unit
from ingestor.export.kernels import places
from ingestor.loading.engine import Engine
from ingestor.loading.pack import Pack
from uhd.models.adapters import read_artifact
from uhd.models.features import Features
from uhd.models.forest import Forest
from uhd.models.heuristic import Heuristic
from uhd.models.linear_model import LinearModel
from uhd.models.mlp_model import MlpModel
from uhd.models.table_model import TableModel
from uhd.models.tree_model import TreeModel
from umd.expr import lower_rows
from umd.expr.cpp import described
from umd.expr.cpp_text import Code, Group, braced, comment, laid_out, number

# How each adapter's file is read, and how what it holds is written. Trees without groups have a faster form.
MODELS: dict[str, tuple[Callable[[bytes], Any], Callable[[Unit, str, Any], Code]]] = {
    "tree_data": (TreeModel, models.grouped_trees),
    "table": (TableModel, models.look_up),
    "linear_data": (LinearModel, models.linear),
    "mlp_data": (MlpModel, models.networks),
}
# The kernels' own features are applied to the trees ahead, unless the masks would take more than this.
_MOST_MASK_BYTES = 64 << 20


def heuristic_data(unit: Unit, engine: Engine, heuristic: Heuristic, bind: Callable[[Pack], None]) -> str:
    """The address of a `Heuristic`. `bind` binds the unit to a pack's pattern."""
    uhd, about, rows = heuristic.uhd, heuristic.uhd.name, []
    found = [heuristic.features_in(pack.checker) for pack in engine.packs if not uhd.static_order]
    features = [None if isinstance(each, str) else each for each in found]
    is_applied_ahead = False
    method: Code = "Formula{}"
    if uhd.static_order:
        keys = uhd.static_order.keys([(kernel.id, kernel.priority) for pack in engine.packs for kernel in pack.kernels])
        method = f"StaticOrder{{{unit.numbers('uint32_t', 'standings', about, places(keys))}}}"
    elif not uhd.formula:
        read, write = MODELS[uhd.adapter]
        model = read(read_artifact(uhd, heuristic.place.document.folder)[1])
        if isinstance(model, TreeModel) and not model.groups:
            method, is_applied_ahead = _trees(unit, engine, heuristic, model.forest, features)
        else:
            method = write(unit, about, model)
    for pack, own in zip(engine.packs, features, strict=False):
        bind(pack)
        rows.append(_pack_features(unit, pack, own, is_applied_ahead) if own else braced("false"))
    members = [
        method,
        number(uhd.prefers_low),
        f"Heuristic::{uhd.score.transform}",
        f"Heuristic::{uhd.score.quantity if uhd.score.calibrated else 'uncalibrated'}",
        str(1 if uhd.formula else len(uhd.features_signature)),
        unit.array("PackFeatures", "features", about, rows),
    ]
    return unit.constant("Heuristic", "heuristic", about, *members, note=f"{heuristic.place}: {about}")


def _pack_features(unit: Unit, pack: Pack, features: Features, is_applied_ahead: bool) -> Code:
    def written(about: str, positions: Sequence[int]) -> Code:
        def body() -> Iterator[str]:
            for position in positions:
                expr = features.every.exprs[position]
                yield comment(described(expr), 1)
                yield laid_out(Group(f"row[{position}] = feature(", [unit.value(expr)], ");"), 1)

        function = unit.function("void", "features", about, body, ", double* row") if positions else "nullptr"
        return braced(function, unit.span("uint32_t", "positions", about, positions))

    of_kernel = features.of_both.positions + ([] if is_applied_ahead else features.of_kernel.positions)
    return braced(
        "true",
        written("of graph", features.of_graph.positions),
        written(f"of {pack.name}", features.of_pack.positions),
        written(f"of {pack.name} kernel", of_kernel),
    )


def _trees(
    unit: Unit, engine: Engine, heuristic: Heuristic, forest: Forest, features: Sequence[Features | None]
) -> tuple[Code, bool]:
    """The members of `Trees`, and whether its masks have the kernels' own features applied."""
    about = heuristic.uhd.name
    # For each kernel, the positions and the values of its own features, or None if one is unknown.
    keys: list[tuple[tuple[int, ...], tuple[float, ...]] | None] = []
    for pack, own in zip(engine.packs, features, strict=True):
        rows = lower_rows(own.of_kernel.exprs if own else [])([], [kernel.metadata for kernel in pack.kernels])
        positions = tuple(own.of_kernel.positions if own else ())
        keys += [None if None in row or any(map(math.isnan, row)) else (positions, row) for row in rows]
    row_of = {key: row for row, key in enumerate(dict.fromkeys(filter(None, keys)))}
    if is_applied_ahead := 8 * forest.words * len(row_of) <= _MOST_MASK_BYTES:
        leaves = np.empty((len(row_of), forest.words), np.uint64)
        for positions in {positions for positions, _ in row_of}:
            alike = [key for key in row_of if key[0] == positions]
            values = np.array([row for _, row in alike], float)
            leaves[[row_of[key] for key in alike]] = forest.possible_leaves(positions, values)
    else:
        row_of, leaves = dict.fromkeys(row_of, 0), forest.all_leaves[None]
    demotions = "nullptr"
    if heuristic.may_skip_kernels:
        marks = [heuristic.demotions(pack.checker, [each.metadata for each in pack.kernels]) for pack in engine.packs]
        demotions = unit.numbers("uint32_t", "demotions", about, places([mark for own in marks for mark in own]))
    members = [
        models.forest_data(unit, about, forest),
        unit.numbers("uint32_t", "kernel_rows", about, [row_of[key] if key else 2**32 - 1 for key in keys]),
        unit.numbers("uint64_t", "kernel_leaves", about, models.masks(leaves)),
        demotions,
    ]
    return Group("Trees{", members, "}"), is_applied_ahead
