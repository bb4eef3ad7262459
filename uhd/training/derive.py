"""The features that training tries, as expressions over a table's columns. Nothing here knows any op."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import combinations, islice, product
from typing import Any

from uhd.models.features import literal
from uhd.models.format import Encoding, ValueRange
from uhd.timings.table import Timings
from umd.files.documents import Expression

MOST_CATEGORIES = 32
MOST_TILINGS = 60

_MOST_PAIRS = 28
_ABSENT = -1
_WIDEST_ALIGNMENT = 256
_AXIS = re.compile(r"(.+)\.dims\[(\d+)\]")
_NOT_FEATURES = (".uid", "device.arch")


def candidates(timings: Timings, has_tilings: bool = False) -> tuple[list[Expression], Encoding]:
    """The features to try, the plainest first, and the codes of their strings.

    All but a kernel's own fields have a default, so that they serve graphs of any rank.
    `has_tilings` says that `let` names already relate the kernel to the problem.
    """
    seen = {name: set(column) for name, column in timings.columns.items() if not name.endswith(_NOT_FEATURES)}
    features: list[Expression] = []
    encoding: Encoding = {}
    for name in sorted((name for name in seen if len(seen[name]) > 1), key=lambda name: name.startswith("let.")):
        reference, known = f"${name}", seen[name] - {None}
        is_certain = name.startswith("kernel.") and None not in seen[name]
        if _all(known, str):
            if is_certain:
                features.append(reference)
                encoding[reference] = {category: code for code, category in enumerate(sorted(known))}
            common = Counter(filter(None, timings.columns[name])).most_common(MOST_CATEGORIES)
            tests = ({"==": [reference, literal(text)]} for text, _ in common)
            features += [_or(test, False) for test in tests]
        else:
            features.append(reference if is_certain else _or(reference, False if _all(known, bool) else _ABSENT))

    whole = [name for name in seen if _all(seen[name] - {None}, int)]
    tensors = _tensors(whole, seen)
    derived = [*_sizes(tensors, "graph.flops" in seen), *_of_named_sizes(whole, seen)]
    if not has_tilings:
        derived += _tilings(tensors, whole, seen)
    return features + [_or(feature, _ABSENT) for feature in derived], encoding


def training_range(timings: Timings, rows: list[int]) -> dict[str, ValueRange | list[str]]:
    """The shapes, sizes and types of the problems of those rows."""
    ranges: dict[str, ValueRange | list[str]] = {}
    ranks: dict[str, list[int]] = defaultdict(lambda: [0] * len(rows))
    for name, column in timings.columns.items():
        if name.startswith(("kernel.", "let.", "device.")) or re.search(r"\.(strides\[|uid$|alignment$)", name):
            continue
        values = [column[row] for row in rows]
        known = set(values) - {None}
        if _all(known, int):
            ranges[f"${name}"] = ValueRange(min=min(known), max=max(known))
        elif _all(known, str) and len(known) <= MOST_CATEGORIES:
            ranges[f"${name}"] = sorted(known)
        if axis := _AXIS.fullmatch(name):
            ranks[axis[1]] = [rank + (value is not None) for rank, value in zip(ranks[axis[1]], values, strict=True)]
    present = {tensor: set(found) - {0} for tensor, found in ranks.items()}
    return {
        f"${name}.rank": ValueRange(min=min(found), max=max(found)) for name, found in present.items() if found
    } | ranges


def _tensors(whole: list[str], seen: dict[str, set[Any]]) -> list[list[Expression]]:
    """The axes of each tensor. One that some problems lack counts as 1."""
    axes: dict[str, dict[int, Expression]] = defaultdict(dict)
    for name in whole:
        if axis := _AXIS.fullmatch(name):
            axes[axis[1]][int(axis[2])] = _or(f"${name}", 1) if None in seen[name] else f"${name}"
    return [[dims[index] for index in sorted(dims)] for dims in axes.values()]


def _sizes(tensors: list[list[Expression]], has_flops: bool) -> Iterator[Expression]:
    counts = [_product(dims) for dims in tensors]
    for dims in tensors:
        yield from _extents(dims)
        yield from ({"gcd": [extent, _WIDEST_ALIGNMENT]} for extent in (*dims[:2], *_extents(dims)[:2]))
    for (one, count), (other, other_count) in islice(combinations(zip(tensors, counts, strict=True), 2), _MOST_PAIRS):
        yield {"/": [count, other_count]}
        yield from ({"/": list(pair)} for pair in zip(one[1:2], other[1:2], strict=False))
    if tensors:
        yield (total := {"+": counts} if len(counts) > 1 else counts[0])
        if has_flops:
            # Work per element: over the result, it is the length of the reduction.
            yield from ({"/": ["$graph.flops", count]} for count in (*counts, total))
            yield from ({"/": ["$graph.flops", _product(dims[:2])]} for dims in tensors)


def _named_sizes(whole: list[str], seen: dict[str, set[Any]]) -> list[str]:
    """The problem's columns that look like sizes, such as `m`, `n` and `k`, where no tensor has `dims`."""
    if any(map(_AXIS.fullmatch, whole)):
        return []
    names = [name for name in whole if not name.startswith(("kernel.", "device.", "graph.", "let."))]
    return [name for name in names if _is_size(seen[name])]


def _is_size(values: set[Any]) -> bool:
    return len(known := values - {None}) > 1 and min(known) > 0 and max(known) >= 8


def _of_named_sizes(whole: list[str], seen: dict[str, set[Any]]) -> Iterator[Expression]:
    """Any two may be the sides of a matrix, and all together may count the work."""
    sizes = [_or(f"${name}", 1) if None in seen[name] else f"${name}" for name in _named_sizes(whole, seen)]
    pairs = [*map(list, islice(combinations(sizes, 2), _MOST_PAIRS))]
    yield from ({"gcd": [size, _WIDEST_ALIGNMENT]} for size in sizes)
    yield from ({operator: pair} for pair in pairs for operator in "*/")
    if len(sizes) > 2:
        yield _product(sizes)
        yield {"/": [_product(sizes), {"+": [*map(_product, pairs)]}]}


def _extents(dims: list[Expression]) -> list[Expression]:
    """The products by which kernels flatten a tensor."""
    parts = (dims[2:], dims[:1] + dims[2:], dims[1:], dims[:2], dims[:-1], dims)
    return [_product(part) for part in parts if part]


def _tilings(tensors: list[list[Expression]], whole: list[str], seen: dict[str, set[Any]]) -> Iterator[Expression]:
    """How many tiles each of a kernel's sizes would cut each of the problem's into, and how full they would be."""
    sizes = [name for name in whole if _is_size(seen[name])]
    tiles = [f"${name}" for name in sizes if name.startswith("kernel.")]
    extents = [extent for dims in tensors for extent in (*dims[1:2], *_extents(dims)[1:2], dims[0], _product(dims))]
    extents = extents or [f"${name}" for name in sizes if not name.startswith(("kernel.", "device.", "graph."))]
    for extent, tile in islice(product(extents, tiles), MOST_TILINGS):
        yield (count := {"ceil_div": [extent, tile]})
        yield {"/": [extent, {"*": [count, tile]}]}
    # Where names pair them, as in `m` and `tile_m`, two such counts may span the grid.
    paired = [
        {"ceil_div": [f"${name}", tile]}
        for name, tile in product(_named_sizes(whole, seen), tiles)
        if tile.casefold().endswith("_" + name.rpartition(".")[2].casefold())
    ]
    yield from ({"*": list(pair)} for pair in islice(combinations(paired, 2), _MOST_PAIRS))


def _product(factors: list[Expression]) -> Expression:
    return {"*": factors} if len(factors) > 1 else factors[0]


def _or(feature: Expression, default: int) -> Expression:
    return {"value_or_default": [feature, default]}


def _all(values: set[Any], kind: type) -> bool:
    return {type(value) for value in values} == {kind}
