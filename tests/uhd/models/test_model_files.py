import random
import struct
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

from tests.uhd.models.writing import grouped_by, node_arrays, stump, table_file, tree_file
from uhd.errors import ModelError
from uhd.models.forest import Tree
from uhd.models.table_model import TableModel
from uhd.models.tree_model import TreeModel, write_trees

# 10 if the first feature is at most 1. Otherwise 20 if the second is below 5, and else 30.
NODES = {
    "feature_indices": [0, -1, 1, -1, -1],
    "thresholds": [1.0, 0.0, 5.0, 0.0, 0.0],
    "left_children": [1, -1, 3, -1, -1],
    "right_children": [2, -1, 4, -1, -1],
    "leaf_values": [0.0, 10.0, 0.0, 20.0, 30.0],
}
ROWS = np.array([[1, 9], [1.5, 4.9], [1.5, 5], [np.inf, np.inf], [-np.inf, 0]])


def union(name, type, values):
    return {f"{name}_type": type, name: {"values": values}}


def splits(features=(0, 1), thresholds=(1, 0), left=(-1, -2), right=(1, -3)):
    arrays = (
        (np.uint8(2), features, "u1"),
        (np.uint8(1), thresholds, "i1"),
        (np.uint8(3), left, "i2"),
        (np.uint8(5), right, "i4"),
    )
    tree = {18: np.uint8(2), 19: {0: np.array([10.0, 20, 30])}}
    for slot, (tag, values, dtype) in zip((7, 9, 11, 13), arrays, strict=True):
        tree |= {slot: tag, slot + 1: {0: np.array(values, dtype)}}
    return tree


def with_thresholds(*trees):
    return tree_file(list(trees), 2, more={13: np.uint8(2), 14: {0: np.array([5.0, 1.0])}})


def test_flatc_reads_what_we_write(flatc):
    assert flatc(write_trees([Tree(*map(np.array, NODES.values()))], 2, "sha256:0", 7, ["gfx942"])) == {
        "trees": [NODES | {"default_left": [False] * 5, "decision_lte": [True] * 5}],
        "num_features": 2,
        "features_hash": "sha256:0",
        "framework": "lightgbm",
        "num_training_samples": 7,
        "training_arches": ["gfx942"],
    }


def test_we_read_flatcs_node_arrays(flatc):
    tree = NODES | {"decision_lte": [True, True, False, True, True]}
    model = TreeModel(flatc({"trees": [tree], "num_features": 2, "base_score": 0.5, "learning_rate": 0.1}))
    assert model.forest.predict(ROWS).tolist() == [10.5, 20.5, 30.5, 30.5, 10.5]


@pytest.mark.parametrize(
    ("indices", "children", "reals"),
    [("UInt8s", "Int8s", "Floats"), ("UInt16s", "Int16s", "Doubles"), ("Int32s", "Int32s", "Floats")],
)
def test_we_read_flatcs_splits_and_leaves(flatc, indices, children, reals):
    tree = union("split_features", indices, [0, 1]) | union("split_thresholds", indices, [1, 0])
    tree |= union("split_left", children, [-1, -2]) | union("split_right", children, [1, -3])
    tree |= union("leaves", reals, [10, 20, 30]) | {"split_decision_lte": [True, False]}
    model = {"trees": [tree, union("leaves", reals, [0.25])], "num_features": 2}
    forest = TreeModel(flatc(model | union("threshold_table", reals, [5, 1]))).forest
    assert forest.predict(ROWS).tolist() == [10.25, 20.25, 30.25, 30.25, 10.25]


def test_we_read_flatcs_groups(flatc):
    groups = [{"value": 1.5, "trees": [NODES | {"leaf_values": [0, 0, 0, 2, 1]}]}, {"value": 1, "trees": []}]
    model = TreeModel(flatc({"trees": [NODES], "num_features": 2, "group_by_feature_index": 0, "groups": groups}))
    rows = np.array([[1, 0], [1.5, 0], [1.5, 9], [2, 9]])
    assert [each.tolist() for each in model.score_groups(rows, np.max)] == [[10, 2, 1, 30], [False, True, True, False]]
    assert [each.tolist() for each in model.score_groups(rows, np.min)] == [[10, 20, 30, 30], [True] + [False] * 3]


def test_we_read_flatcs_tables(flatc):
    buckets = [{"feature_index": 1, "boundaries": [5, 9]}, {"feature_index": 0, "boundaries": [1.5]}]
    entries = [{"bucket_key": key, "kernel_id": 3, "score": score} for key, score in (([2, 0], 7), ([1, 1], 8))]
    data = flatc({"num_features": 2, "buckets": buckets, "entries": entries}, "TableModel", "TABL")
    assert TableModel(data).predict(ROWS).tolist() == [7, -np.inf, 8, -np.inf, -np.inf]


def chain(count):
    """A tree that is as deep as it can be."""
    is_split = np.arange(2 * count - 1) % 2 == 0
    is_split[-1] = False
    at = np.arange(len(is_split))
    return node_arrays(at * 0, at // 2, np.where(is_split, at + 1, -1), at + 2, at // 2)


def test_the_deepest_tree_is_evaluated():
    assert TreeModel(tree_file([chain(4096)], 1)).forest.predict(np.array([[0], [62.5], [1e9]])).tolist() == [
        0,
        63,
        4095,
    ]


def shared_trees(count):
    """A list of trees whose entries all point to one."""
    data = bytearray(tree_file([chain(1000), *[stump(0, 0, 0, 0)] * (count - 1)], 1))
    start = data.index(struct.pack("<I", count)) + 4
    (first,) = struct.unpack_from("<I", data, start)
    struct.pack_into(f"<{count}I", data, start, *(first - 4 * index for index in range(count)))
    return bytes(data)


def one_tree(left, right):
    return tree_file([node_arrays([0] * len(left), [0] * len(left), left, right, [0] * len(left))], 1)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "identifier is not HGBM"),
        (table_file({}, {}, 1), "identifier is not HGBM"),
        (tree_file([stump(0, 1, 2, 3)], 1)[:-12], "cut short"),
        (one_tree([1, 0, -1], [2, 2, -1]), "cycle"),
        (one_tree([-1, 1, -1], [-1, 2, -1]), "cycle"),
        (one_tree([1, -1], [1, -1]), "two parents"),
        (one_tree([1, -1, -1], [3, -1, -1]), "child index"),
        (one_tree([-2, -1, -1], [2, -1, -1]), "child index"),
        (one_tree([1, -1, -1], [2, -1]), "differ in length"),
        (one_tree([], []), "1 to 4096 leaves"),
        (tree_file([chain(4097)], 1), "1 to 4096 leaves"),
        (tree_file([stump(1, 0, 0, 0)], 1), "feature outside"),
        (tree_file([stump(-1, 0, 0, 0)], 1), "feature outside"),
        (tree_file([stump(0, np.inf, 0, 0)], 1), "not finite"),
        (tree_file([stump(0, 0, np.nan, 0)], 1), "not finite"),
        (tree_file([stump(0, 0, 1e308, 0)] * 2, 1), "overflow"),
        (tree_file([], 1, more={3: np.float64("inf")}), "not finite"),
        (tree_file([], 2**31 - 1), "must have 1 to 4096"),
        (tree_file([], 1, more=grouped_by(1, {0: []})), "grouping feature"),
        (tree_file([], 1, more=grouped_by(0, dict.fromkeys(range(257), []))), "257 groups"),  # noqa: RUF024
        (with_thresholds(splits(thresholds=(2, 0))), "threshold index"),
        (with_thresholds(splits(right=(2, -3))), "child index"),
        (with_thresholds(splits(right=(1, -4))), "child index"),
        (with_thresholds(splits(features=(0,))), "differ in length"),
        (with_thresholds(splits() | {7: np.uint8(6)}), "unknown type 6"),
        (with_thresholds(splits(features=[0] * 5000)), "1 to 4096 leaves"),
        (shared_trees(77), "claims more data"),
        (tree_file([chain(4096) | {1: np.arange(8191.0) + n / 20} for n in range(20)], 1), "512 MiB"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_faulty_tree_model_is_refused(data, cause):
    with pytest.raises(ModelError, match=cause):
        TreeModel(data)


def test_the_nodes_of_all_groups_count_towards_one_limit(monkeypatch):
    monkeypatch.setattr("uhd.models.tree_model.MOST_NODES", 10)
    TreeModel(tree_file([chain(3)] * 2, 1))
    with pytest.raises(ModelError, match="limit of 10 nodes"):
        TreeModel(tree_file([chain(3)] * 2, 1, more=grouped_by(0, {1: [chain(2)]})))


@pytest.mark.parametrize(
    ("boundaries", "scores", "cause"),
    [
        ({1: [0]}, {}, "feature outside"),
        ({0: [np.nan]}, {}, "not finite"),
        ({0: [0]}, {(0,): np.inf}, "not finite"),
        ({0: [0]}, {(0, 0): 1}, "2 numbers for 1"),
    ],
)
def test_a_faulty_table_model_is_refused(boundaries, scores, cause):
    with pytest.raises(ModelError, match=cause):
        TableModel(table_file(boundaries, scores, 1))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("data", "score"),
    [
        (with_thresholds(splits(), stump(1, 2, 3, 4)), lambda model, rows: model.forest.predict(rows)),
        (
            tree_file([stump(0, 1, 2, 3)], 2, more=grouped_by(0, {1: [chain(3)]})),
            lambda model, rows: model.score_groups(rows, np.max)[0],
        ),
        (table_file({0: [1, 2], 1: [3]}, {(1, 0): 5, (2, 1): 6}, 2), TableModel.predict),
    ],
    ids=["trees", "groups", "table"],
)
def test_a_damaged_file_is_refused_or_gives_finite_scores(data, score):
    chance, load, scored = (
        random.Random(0),
        partial(TableModel, missing=0) if score is TableModel.predict else TreeModel,
        0,
    )
    for _ in range(1000):
        damaged = bytearray(data[: chance.choice([len(data)] * 9 + [chance.randrange(1, len(data))])])
        for _ in range(chance.randint(1, 3)):
            damaged[chance.randrange(len(damaged))] = chance.choice([0, 1, 127, 128, 255, chance.randrange(256)])
        with suppress(ModelError):
            model = load(bytes(damaged))
            if model.feature_count == 2:
                assert np.isfinite(score(model, ROWS)).all()
                scored += 1
    assert 50 < scored < 950
