"""hipDNN's tree model file: a FlatBuffer with the identifier HGBM."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uhd.errors import ModelError
from uhd.models import flatbuffer
from uhd.models.flatbuffer import BufferTable
from uhd.models.forest import MOST_LEAVES, MOST_TABLE_BYTES, Floats, Forest, Mask, Tree
from uhd.models.format import MOST_FEATURES

IDENTIFIER = b"HGBM"
MOST_TREES = 20_000
MOST_GROUPS = 256
MOST_NODES = 4_000_000

_NODE_ARRAYS = ("<i4", "<f8", "<i4", "<i4", "<f8")
_INTEGER_ARRAYS = {1: "i1", 2: "u1", 3: "<i2", 4: "<u2", 5: "<i4"}
_REAL_ARRAYS = {1: "<f4", 2: "<f8"}


class TreeModel:
    def __init__(self, data: bytes) -> None:
        root = flatbuffer.Buffer(data, IDENTIFIER).root()
        self.feature_count: int = root.scalar(1, "i")
        self.features_hash = root.text(2)
        self.group_feature: int = root.scalar(11, "i", -1)
        base, groups = root.scalar(3, "d"), root.tables(12, MOST_GROUPS, "groups")
        thresholds = _union(root, 13, _REAL_ARRAYS).astype(np.float64)
        if not 0 < self.feature_count <= MOST_FEATURES:
            raise ModelError(f"the model has {self.feature_count} features; it must have 1 to {MOST_FEATURES}")
        if groups and not 0 <= self.group_feature < self.feature_count:
            raise ModelError(f"the grouping feature, {self.group_feature}, is not one of the model's")
        flatbuffer.finite([base, *(group.scalar(0, "d") for group in groups)], "the base score or the value of a group")

        nodes = 0

        def forest(tables: list[BufferTable]) -> Forest:
            nonlocal nodes
            trees = []
            for table in tables:
                trees.append(_tree(table, thresholds))
                # A node takes many times more memory than it does in the file.
                nodes += len(trees[-1].left)
                if nodes > MOST_NODES:
                    raise ModelError(f"the trees have more than the limit of {MOST_NODES:,} nodes")
            return Forest(trees, self.feature_count, base, MOST_TABLE_BYTES // (1 + len(groups)))

        self.forest = forest(root.tables(0, MOST_TREES, "trees"))
        self.groups: dict[float, Forest] = {}
        for group in groups:
            trees = group.tables(1, 4 * MOST_TREES // max(4, len(groups)), "trees in a group")
            self.groups.setdefault(group.scalar(0, "d"), forest(trees) if trees else self.forest)

    def score_groups(self, rows: Floats, best_of: Callable[[Floats], Any]) -> tuple[Floats, Mask]:
        """Scores, and which rows are in the group of the best one. Those are scored by that group's own trees."""
        scores, group_of = self.forest.predict(rows), rows[:, self.group_feature]
        # The lowest group wins a tie, so that the order of the rows does not matter.
        group = group_of[scores == best_of(scores)].min()
        ahead = group_of == group
        scores[ahead] = self.groups.get(group, self.forest).predict(rows[ahead])
        return scores, ahead


def write_trees(
    trees: Sequence[Tree], feature_count: int, features_hash: str, samples: int = 0, arches: Sequence[str] = ()
) -> bytes:
    """A model file in the node-array form. It holds no date, so equal training gives equal files."""
    tables = [
        {slot: np.asarray(tree[slot], dtype) for slot, dtype in enumerate(_NODE_ARRAYS)}
        | {5: np.zeros(len(tree.left), bool), 6: np.ones(len(tree.left), bool)}
        for tree in trees
    ]
    root = {0: tables, 1: np.int32(feature_count), 2: features_hash, 5: "lightgbm", 7: np.int64(samples)}
    return flatbuffer.build(root | {9: list(arches)}, IDENTIFIER)


def from_splits(
    feature: NDArray[Any], threshold: Floats, left: NDArray[Any], right: NDArray[Any], leaves: NDArray[Any]
) -> Tree:
    """A tree, from the form in which a child is a split's index, or the complement of a leaf's."""
    if not len(feature) == len(threshold) == len(left) == len(right):
        raise ModelError("the arrays of a tree differ in length")
    children = np.array([left, right], np.int64)
    if (children >= len(left)).any():
        raise ModelError("a child index is outside its tree")
    left, right = np.where(children < 0, len(left) + ~children, children)
    unused = np.full(len(leaves), -1)
    splits = (np.concatenate([array, unused]) for array in (feature, threshold, left, right))
    return Tree._make([*splits, np.concatenate([np.zeros(len(feature)), leaves])])


def _tree(table: BufferTable, thresholds: Floats) -> Tree:
    if not table.scalar(18, "B"):
        feature, threshold, left, right, value = map(table.vector, range(5), _NODE_ARRAYS)
        return Tree(feature, _inclusive(threshold, table.vector(6, "u1")), left, right, value)
    feature, index, left, right = (_union(table, slot, _INTEGER_ARRAYS) for slot in (7, 9, 11, 13))
    leaves = _union(table, 18, _REAL_ARRAYS)
    if max(map(len, (feature, index, left, right, leaves))) > MOST_LEAVES:
        raise ModelError(f"a tree must have 1 to {MOST_LEAVES} leaves")
    if ((index < 0) | (index >= len(thresholds))).any():
        raise ModelError("a threshold index is outside the threshold table")
    threshold = _inclusive(thresholds[index], table.vector(16, "u1"))
    return from_splits(feature, threshold, left, right, leaves)


def _inclusive(threshold: Floats, is_inclusive: NDArray[np.uint8]) -> Floats:
    """The thresholds as `<=` tests them, since `<` is `<=` on the next lower double."""
    if len(is_inclusive) not in (0, len(threshold)):
        raise ModelError("the arrays of a tree differ in length")
    if b"\0" not in is_inclusive.tobytes():
        return threshold
    return np.where(is_inclusive | ~np.isfinite(threshold), threshold, np.nextafter(threshold, -np.inf))


def _union(table: BufferTable, slot: int, members: dict[int, str]) -> NDArray[Any]:
    tag = table.scalar(slot, "B")
    if not tag:
        return np.empty(0, np.intp)
    member = table.table(slot + 1)
    if member is None or tag not in members:
        raise ModelError(f"an array is missing, or has the unknown type {tag}")
    return member.vector(0, members[tag])
