"""Small model files, written slot by slot."""

import numpy as np

from uhd.models import flatbuffer


def stump(feature, threshold, low, high):
    return node_arrays([feature, -1, -1], [threshold, 0, 0], [1, -1, -1], [2, -1, -1], [0, low, high])


def node_arrays(*arrays):
    return {slot: np.array(arrays[slot], dtype) for slot, dtype in enumerate(("i4", "f8", "i4", "i4", "f8"))}


def tree_file(trees, feature_count, features_hash="", more=()):
    return flatbuffer.build({0: trees, 1: np.int32(feature_count), 2: features_hash, **dict(more)}, b"HGBM")


def grouped_by(feature, groups):
    return {11: np.int32(feature), 12: [{0: np.float64(value), 1: trees} for value, trees in groups.items()]}


def table_file(boundaries, scores, feature_count, features_hash=""):
    buckets = [{0: np.uint32(feature), 1: np.array(each, "f8")} for feature, each in boundaries.items()]
    entries = [{0: np.array(key, "u4"), 2: np.float64(score)} for key, score in scores.items()]
    return flatbuffer.build({0: np.uint32(feature_count), 1: features_hash, 2: buckets, 3: entries}, b"TABL")
