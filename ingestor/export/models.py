"""Models as C++ data, in the shapes of `select/tables.h`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ingestor.export.files import Unit
from uhd.models.forest import Floats, Forest, Words, leaf_slots
from uhd.models.linear_model import LinearModel
from uhd.models.mlp_model import MlpModel
from uhd.models.table_model import TableModel
from uhd.models.tree_model import TreeModel
from umd.expr.cpp_text import Code, Group, braced, number

# `Forest::block` in C++.
_BLOCK = 4
_TOP_BIT = np.uint64(1 << 63)


def masks(words: Words) -> Words:
    """Rows of leaf masks as C++ has them: the bit that holds no leaf is the top one and is set, and rows are padded."""
    return np.pad(words >> np.uint64(1), [(0, 0), (0, -words.shape[1] % _BLOCK)]) | _TOP_BIT


def leaf_values(forest: Forest) -> Floats:
    """For each word of those masks, the value of each bit."""
    leaves = np.zeros((forest.words + -forest.words % _BLOCK, 64))
    slots = leaf_slots(np.uint64(2) << np.arange(63, dtype=np.uint64))
    leaves[: forest.words, :63] = forest.leaf_values.reshape(-1, 64)[:, slots]
    return leaves


def forest_data(unit: Unit, about: str, forest: Forest) -> str:
    """The address of a `Forest`."""
    all_leaves = masks(forest.all_leaves[None])
    members = [
        str(all_leaves.size),
        number(float(forest.base)),
        unit.span("uint32_t", "starts", about, forest.starts),
        unit.numbers("double", "bounds", about, forest.all_bounds),
        unit.numbers("uint64_t", "masks", about, masks(forest.table)),
        unit.numbers("uint64_t", "all_leaves", about, all_leaves),
        unit.numbers("double", "leaves", about, leaf_values(forest)),
    ]
    return unit.constant("Forest", "forest", about, *members)


def grouped_trees(unit: Unit, about: str, model: TreeModel) -> Code:
    groups = _keys(unit, about, [model.group_feature], {(group,): index for index, group in enumerate(model.groups)})
    forests = [forest_data(unit, about, forest) for forest in model.groups.values()]
    members = [forest_data(unit, about, model.forest), groups, unit.array("const Forest*", "forests", about, forests)]
    return Group("GroupedTrees{", members, "}")


def look_up(unit: Unit, about: str, model: TableModel) -> Code:
    ends = [unit.span("double", "boundaries", about, boundaries) for _, boundaries in model.buckets]
    entries = {tuple(np.frombuffer(key, "<u4").tolist()): index for index, key in enumerate(model.scores)}
    keys = _keys(unit, about, [feature for feature, _ in model.buckets], entries)
    scores = unit.numbers("double", "scores", about, list(model.scores.values()))
    return Group("LookUp{", [unit.array("Span<double>", "buckets", about, ends), keys, scores], "}")


def linear(unit: Unit, about: str, model: LinearModel) -> Code:
    terms = _terms(unit, about, model.features, model.takes_log, model.mean, model.scale, model.low, model.high)
    levels = unit.array("Keys", "levels", about, [_keys(unit, about, *level) for level in model.levels])
    lines = unit.numbers("double", "lines", about, np.column_stack([model.floors, model.lines]))
    return Group("Linear{", [terms, levels, lines, str(len(model.lines) - 1)], "}")


def networks(unit: Unit, about: str, model: MlpModel) -> Code:
    def layer(weights: Any, biases: Any) -> Code:
        return braced(unit.numbers("float", "weights", about, weights), unit.span("float", "biases", about, biases))

    inputs = _terms(unit, about, model.features, [True] * len(model.features), model.mean, model.scale)
    rows = [unit.array("Layer", "layers", about, [layer(*each) for each in layers]) for layers in model.networks]
    listed = unit.array("Span<Layer>", "networks", about, rows)
    return Group("Networks{", [inputs, str(model.width), listed, *map(number, model.target.tolist())], "}")


def _terms(unit: Unit, about: str, *columns: Any) -> str:
    rows = zip(*(np.asarray(column).tolist() for column in columns), strict=True)
    return unit.array("Term", "terms", about, (braced(*map(number, row)) for row in rows))


def _keys(unit: Unit, about: str, features: Sequence[int], values: Mapping[tuple[float, ...], int]) -> Code:
    # A key with a NaN equals nothing, and has no place in an order.
    keys = sorted(key for key in values if not np.isnan(key).any())
    return braced(
        unit.span("uint32_t", "key_features", about, features),
        unit.numbers("double", "keys", about, keys),
        unit.span("uint32_t", "key_values", about, [values[key] for key in keys]),
    )
