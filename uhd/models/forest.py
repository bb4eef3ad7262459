"""Sums of decision trees, by leaf masks (QuickScorer).

Each tree is a 64-bit word with a bit for each leaf, or several words if it is large. For each feature, a table
gives the leaves that are still possible at each value. The AND over all features leaves one bit in each tree,
and the order of the ANDs is free: so a kernel's features are applied once, and a problem's once for all kernels.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import repeat
from operator import iand
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from uhd.errors import ModelError

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]
Words = NDArray[np.uint64]

MOST_LEAVES = 4096
MOST_TABLE_BYTES = 512 << 20

_LARGEST_LEAF = 1e280
# Multiplying by a de Bruijn sequence brings a different 6-bit number to the top for each single bit. An empty
# word gives the same number as bit 0, so that bit holds no leaf, and is worth 0.
_DE_BRUIJN = np.array(0x03F79D71B4CB0A89, np.uint64)
_TOP_SIX_BITS = np.array(58, np.uint64)
_LEAVES_PER_WORD = 63
# Candidates are scored in blocks that stay in the processor's cache.
_BLOCK_WORDS = 1 << 15
_FEW_KERNELS = 32


class Tree(NamedTuple):
    """A tree as arrays over its nodes, root first. `left` is -1 at a leaf. A value at the threshold goes left."""

    feature: NDArray[Any]
    threshold: NDArray[Any]
    left: NDArray[Any]
    right: NDArray[Any]
    value: NDArray[Any]


class Forest:
    def __init__(
        self, trees: Sequence[Tree], feature_count: int, base: float = 0.0, most_bytes: int = MOST_TABLE_BYTES
    ) -> None:
        nodes, roots = _joined(trees or [Tree(*np.array([[0], [0], [-1], [-1], [0]]))], feature_count)
        first, count = _leaf_ranges(nodes, roots)
        leaves, splits = np.flatnonzero(nodes.left < 0), np.flatnonzero(nodes.left >= 0)

        word, place = np.divmod(first[leaves], _LEAVES_PER_WORD)
        bit = np.uint64(2) << place.astype(np.uint64)
        self.feature_count = feature_count
        self.base = base
        self.words = int(word.max()) + 1
        self.all_leaves: Words = np.zeros(self.words, np.uint64)
        np.bitwise_or.at(self.all_leaves, word, bit)
        self.leaf_values = np.zeros(64 * self.words)
        self.leaf_values[64 * word + leaf_slots(bit)] = nodes.value[leaves]

        # A feature's rows are one for each of its thresholds, which ends that row's values, and one for the rest.
        by_feature = splits[np.argsort(nodes.feature[splits].astype(np.uint16), kind="stable")]
        splits_of = np.split(by_feature, np.searchsorted(nodes.feature[by_feature], range(1, feature_count)))
        self.bounds = [_distinct_then_infinity(nodes.threshold[own]) for own in splits_of]
        self.starts: list[int] = np.cumsum([0, *map(len, self.bounds)]).tolist()
        # Complex numbers sort by their real part first, so one search finds the rows of many features.
        self.keys = np.arange(feature_count, dtype=np.complex128).repeat(np.diff(self.starts))
        self.keys.imag = np.concatenate(self.bounds)
        self.all_bounds: list[float] = self.keys.imag.tolist()
        if 8 * self.starts[-1] * self.words > most_bytes:
            raise ModelError(f"the trees need more than {most_bytes >> 20} MiB of look-up tables")

        self.table: Words = np.zeros((self.starts[-1], self.words), np.uint64)
        self.tables = np.split(self.table, self.starts[1:-1])
        scratch = np.empty_like(max(self.tables, key=len))
        for own, bounds, ruled_out in zip(splits_of, self.bounds, self.tables, strict=True):
            row, left, right = bounds.searchsorted(nodes.threshold[own]), nodes.left[own], nodes.right[own]
            backwards = scratch[: len(bounds)]
            backwards.fill(0)
            _set_from_row_on(backwards, len(bounds) - 1 - row, first[right], count[right])
            _set_from_row_on(ruled_out, row + 1, first[left], count[left])
            ruled_out |= backwards[::-1]
            np.invert(ruled_out, out=ruled_out)

    def possible_leaves(self, features: Sequence[int], rows: Floats) -> Words:
        """For each row of values of those features, a row of words. Unused bits may be set."""
        found = (
            self.tables[feature].take(self.bounds[feature].searchsorted(values), 0)
            for feature, values in zip(features, rows.T, strict=True)
        )
        return reduce(iand, found) if features else np.full((len(rows), self.words), ~np.uint64())

    def leaves_at(self, features: Sequence[int]) -> Callable[[Sequence[float]], Words]:
        """A function that gives the possible leaves for one row of values of those features."""
        starts, ends = [self.starts[each] for each in features], [self.starts[each + 1] for each in features]
        bounds, take, all_of = repeat(self.all_bounds), self.table.take, np.bitwise_and.reduce
        return lambda row: all_of(take([*map(bisect_left, bounds, row, starts, ends)], 0))

    def predict(self, rows: Floats) -> Floats:
        features = range(self.feature_count)
        blocks = np.split(rows, range(1024, len(rows), 1024))
        return np.concatenate([Scorer(self, features, block).score(()) for block in blocks])


class Scorer:
    """A forest with the features of some kernels applied, ready for any problem.

    The lists of features say which the kernel decides, which the problem, and which both together.
    """

    def __init__(
        self,
        forest: Forest,
        of_kernel: Sequence[int],
        kernels: Floats,
        of_problem: Sequence[int] = (),
        of_both: Sequence[int] = (),
    ) -> None:
        self._forest = forest
        # With few kernels, the time goes on calls of NumPy and not on their work.
        is_small = 0 < len(kernels) * len(of_both) * forest.words <= 2 * _BLOCK_WORDS and len(kernels) <= _FEW_KERNELS
        self._keys = np.array([of_both] * len(kernels), np.complex128).T.copy() if is_small else None
        self._mixed_bounds = [forest.bounds[feature] for feature in of_both]
        self._mixed_tables = [forest.tables[feature] for feature in of_both]
        self._leaves_at = forest.leaves_at(of_problem)
        width = max(120, _BLOCK_WORDS // forest.words)
        spans = [slice(start, start + width) for start in range(0, len(kernels), width)]
        blocks = [(forest.possible_leaves(of_kernel, kernels[span]) & forest.all_leaves).T.copy() for span in spans]
        # Written out in full, since NumPy adds arrays of one shape twice as fast as it broadcasts.
        column = 64 * np.arange(forest.words)[:, None]
        offsets = {count: column.repeat(count, 1) for count in {block.shape[1] for block in blocks}}
        self._blocks = [(span, block, offsets[block.shape[1]]) for span, block in zip(spans, blocks, strict=True)]

    def score(self, problem: Sequence[float], mixed: Floats | None = None, possible: Words | None = None) -> Floats:
        """Each kernel's score. `mixed` has a row for each kernel, of the features that both decide.

        `possible` has the leaves that any further features of the problem leave.
        """
        forest = self._forest
        if possible is None:
            possible = self._leaves_at(problem)
        elif problem:
            possible = possible & self._leaves_at(problem)
        tables, sums = self._mixed_tables, []
        if mixed is not None and self._keys is None:
            bins: list[Any] = [*map(np.ndarray.searchsorted, self._mixed_bounds, mixed.T)]
            # The problem's leaves go into whichever is smaller: one feature's table, or the candidates' masks.
            if is_folded := len(tables[0]) < len(mixed):
                tables = [tables[0] & possible, *tables[1:]]
        for span, block, offsets in self._blocks:
            if mixed is None:
                masks = possible.repeat(block.shape[1]).reshape(block.shape)
            elif self._keys is not None:
                keys = self._keys.copy()
                keys.imag = mixed.T
                masks = np.bitwise_and.reduce(forest.table.take(forest.keys.searchsorted(keys), 0))
                masks &= possible
                masks = masks.T.copy()
            else:
                own_bins = bins if len(self._blocks) == 1 else [each[span] for each in bins]
                masks = reduce(iand, map(np.ndarray.take, tables, own_bins, repeat(0)))
                if not is_folded:
                    masks &= possible
                masks = masks.T.copy()
            masks &= block
            slots = leaf_slots(masks)
            slots += offsets
            leaves = forest.leaf_values.take(slots)
            # Trees are added in order, as LightGBM adds them. NumPy would add a lone column pairwise.
            sums.append(np.add.reduce(leaves) if leaves.size > forest.words else leaves.cumsum()[-1:])
        scores: Floats = sums[0] if len(sums) == 1 else np.concatenate(sums)
        return scores + forest.base if forest.base else scores


def leaf_slots(bits: Words) -> NDArray[np.int64]:
    """For each word with one bit set, that bit's index among the leaf values. It overwrites its argument."""
    bits *= _DE_BRUIJN
    bits >>= _TOP_SIX_BITS
    return bits.view(np.int64)


def _distinct_then_infinity(values: Floats) -> Floats:
    """The sorted distinct values, then infinity. `np.unique` would import `numpy.ma`, which is slow to load."""
    values = np.sort(values)
    return np.concatenate([values[:1], values[1:][values[1:] != values[:-1]], [np.inf]])


def _joined(trees: Sequence[Tree], feature_count: int) -> tuple[Tree, Indices]:
    """All nodes in one set of arrays, checked, and the index of each root."""
    sizes = np.array([len(tree.left) for tree in trees])
    if not 0 < sizes.min() <= sizes.max() < 2 * MOST_LEAVES:
        raise ModelError(f"a tree must have 1 to {MOST_LEAVES} leaves")
    if any(len(array) != len(tree.left) for tree in trees for array in tree):
        raise ModelError("the arrays of a tree differ in length")
    kinds = (np.intp, np.float64, np.intp, np.intp, np.float64)
    feature, threshold, left, right, value = (
        np.concatenate(arrays, dtype=kind) for arrays, kind in zip(zip(*trees, strict=True), kinds, strict=True)
    )
    is_split = left != -1
    if (is_split & ((np.minimum(left, right) < 0) | (np.maximum(left, right) >= sizes.repeat(sizes)))).any():
        raise ModelError("a child index is outside its tree")
    if (is_split & ((feature < 0) | (feature >= feature_count))).any():
        raise ModelError(f"a split reads a feature outside the {feature_count} that the model has")
    if not np.isfinite(np.where(is_split, threshold, value)).all():
        raise ModelError("a threshold or a leaf is not finite")
    if np.abs(value[~is_split]).max(initial=0) > _LARGEST_LEAF:
        raise ModelError("a leaf is so large that sums could overflow")
    roots = sizes.cumsum() - sizes
    shift = roots.repeat(sizes) * is_split
    return Tree(feature, threshold, left + shift, right + shift, value), roots


def _leaf_ranges(nodes: Tree, roots: Indices) -> tuple[Indices, Indices]:
    """Numbers the leaves left to right, each tree from a new word. Gives each node's first leaf and leaf count."""
    is_split = nodes.left >= 0
    reached = np.concatenate([roots, nodes.left[is_split], nodes.right[is_split]])
    if np.bincount(reached).max() > 1:
        raise ModelError("a tree has a cycle, or a node with two parents")
    levels, level = [], roots
    while len(level := level[is_split[level]]):
        levels.append((level, nodes.left[level], nodes.right[level]))
        level = np.concatenate(levels[-1][1:])
    count = np.ones(len(is_split), np.intp)
    for level, left, right in reversed(levels):
        count[level] = count[left] + count[right]
    if (2 * count[roots] - 1).sum() != len(count):
        raise ModelError("a tree has a cycle, or a node that its root does not lead to")

    words = -(-count[roots] // _LEAVES_PER_WORD)
    first = np.zeros_like(count)
    first[roots] = (words.cumsum() - words) * _LEAVES_PER_WORD
    for level, left, right in levels:
        first[left] = first[level]
        first[right] = first[level] + count[left]
    return first, count


def _set_from_row_on(table: Words, row: Indices, first: Indices, count: Indices) -> None:
    """Sets each range of leaves in its row of an empty table, and in every row after it."""
    while len(row):
        word, place = np.divmod(first, _LEAVES_PER_WORD)
        fits = np.minimum(count, _LEAVES_PER_WORD - place)
        bits = ((np.uint64(1) << fits.astype(np.uint64)) - np.uint64(1)) << (place + 1).astype(np.uint64)
        np.bitwise_or.at(table.reshape(-1), row * table.shape[1] + word, bits)
        rest = count > fits
        row, first, count = row[rest], (first + fits)[rest], (count - fits)[rest]
    np.bitwise_or.accumulate(table, out=table)
