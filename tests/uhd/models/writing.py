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


def linear_onnx(weights, features_hash):
    """One MatMul, in protobuf's wire format. Field numbers are those of onnx.proto."""

    def varint(number):
        return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)

    def message(*fields):
        return b"".join(
            varint(tag << 3) + varint(value)
            if isinstance(value, int)
            else varint(tag << 3 | 2) + varint(len(value)) + value
            for tag, value in fields
        )

    def matrix(name, columns):
        shape = message((1, message((2, b"rows"))), (1, message((1, columns))))
        return message((1, name), (2, message((1, message((1, 1), (2, shape))))))

    node = message((1, b"features"), (1, b"weights"), (2, b"scores"), (4, b"MatMul"))
    constant = message((1, len(weights)), (1, 1), (2, 1), (8, b"weights"), (9, np.float32(weights).tobytes()))
    graph = message(
        (1, node), (2, b"g"), (5, constant), (11, matrix(b"features", len(weights))), (12, matrix(b"scores", 1))
    )
    metadata = message((1, b"features_hash"), (2, features_hash.encode()))
    return message((1, 8), (7, graph), (8, message((2, 13))), (14, metadata))
