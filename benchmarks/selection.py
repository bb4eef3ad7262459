"""Selecting from a graph's bytes: beside the best libraries joined, as the catalog grows, and when repeated."""

import json
import tempfile
from functools import partial
from pathlib import Path
from uuid import uuid4

import datalogic_py
import lightgbm
import numpy as np

from benchmarks import catalogs
from benchmarks.decode import flatc_decoder
from benchmarks.measure import print_table, side_by_side
from benchmarks.ranking import ONE_THREAD, compiled
from ingestor import Library
from uhd.models.format import features_hash
from uhd.models.tree_model import write_trees
from uhd.training.boosting import trees_of
from umd import Graph

PROBLEM_FEATURES = [f"${tensor}.dims[{axis}]" for tensor in "xwy" for axis in range(4)]
FEATURES = PROBLEM_FEATURES + [f"$kernel.{tile}" for tile in catalogs.TILES]


def trained():
    random = np.random.default_rng(0)
    rows = 2.0 ** random.integers(0, 9, (20_000, len(FEATURES)))
    misfit = np.abs(np.log2(rows[:, 0:12:4] * rows[:, 1:12:4]) / 2 - np.log2(rows[:, 12:])).sum(axis=1)
    return lightgbm.train({"num_leaves": 63, **ONE_THREAD}, lightgbm.Dataset(rows, -misfit), 100)


def ranked_engine(folder, count, booster):
    catalogs.write_engine(folder, "bench:conv", count)
    signature_hash = features_hash(FEATURES, {})
    (folder / "model.bin").write_bytes(write_trees(trees_of(booster), len(FEATURES), signature_hash))
    uhd = {"id": str(uuid4()), "name": "trees", "adapter": "tree_data", "tree_data": {"artifact": "model.bin"}}
    uhd |= {"attach": {"engine": "bench:conv"}, "features_signature": FEATURES, "features_hash": signature_hash}
    (folder / "trees.uhd.json").write_text(json.dumps(uhd))
    return folder


def joined_libraries(folder, count, booster):
    """flatc decodes, Python written for this one pattern binds, datalogic filters and lleaves ranks."""
    decode, model, logic = flatc_decoder(str(folder)), compiled(booster), datalogic_py.Engine()
    kernels = [{"index": index, **row} for index, row in enumerate(catalogs.metadata(count))]
    parsed_kernels, session = datalogic_py.DataHandle(json.dumps(kernels)), logic.session()
    tiles = np.array([[kernel[tile] for tile in catalogs.TILES] for kernel in kernels], float)
    wanted = {"add": 2, "relu": 34, "rank": 4, "same_types": True, "channels_last": True, "virtual": True}
    graph_rule = logic.compile({"and": [{"==": [{"var": name}, value]} for name, value in wanted.items()]})

    def select(data):
        graph = decode(data)
        tensors = {tensor.uid: tensor for tensor in graph.tensors}
        conv, add, relu = (node.attributes for node in graph.nodes)
        x, w, y = tensors[conv.xTensorUid], tensors[conv.wTensorUid], tensors[relu.out0TensorUid]
        (n, c, h, width), k = x.dims.tolist(), int(y.dims[1])
        facts = {
            "add": add.operation,
            "relu": relu.operation,
            "rank": len(x.dims),
            "same_types": x.dataType == w.dataType == y.dataType,
            "channels_last": x.strides.tolist() == [h * width * c, 1, width * c, c],
            "virtual": tensors[conv.yTensorUid].virtual,
        }
        assert session.evaluate(graph_rule, facts) and n
        fits = [
            {"==": [{"var": "filter"}, int(w.dims[2])]},
            {"==": [{"var": "dtype"}, "HALF" if x.dataType == 2 else "FLOAT"]},
            {"==": [{"%": [k, {"var": "tile_n"}]}, 0]},
            {"==": [{"%": [c, {"var": "tile_k"}]}, 0]},
        ]
        rule = logic.compile({"map": [{"filter": [{"var": ""}, {"and": fits}]}, {"var": "index"}]})
        alive = np.array(session.evaluate_data(rule, parsed_kernels))
        rows = np.empty((len(alive), len(FEATURES)))
        rows[:, :12], rows[:, 12:] = np.concatenate([x.dims, w.dims, y.dims]), tiles[alive]
        scores = model.predict(rows, n_jobs=1)
        return scores[np.argsort(-scores)]

    return select


def uncached(*folders, builtin=False, device="cpu"):
    library = Library(*folders, builtin=builtin, device=device, cache_size=0)
    return lambda data: library.select(data).best


def main():
    booster, data = trained(), catalogs.problem().to_bytes()
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        folders = {count: ranked_engine(root / str(count), count, booster) for count in (250, 1000, 10_000, 20_000)}
        for index in range(1000):
            catalogs.write_engine(root / "others" / str(index), f"other:e{index}", 4, op="matmul")
        contenders = {f"{count:,} kernels": uncached(folder) for count, folder in folders.items()}
        contenders["1,000 kernels, and 1,000 engines for other ops"] = uncached(folders[1000], root / "others")
        contenders["the built-in engines, for sm_90"] = uncached(builtin=True, device="sm_90")
        contenders["peers"] = joined_libraries(root, 1000, booster)
        library = Library(folders[1000], builtin=False, device="cpu")
        scores = [candidate.score for candidate in library.select(data).candidates]
        assert np.allclose(scores, contenders["peers"](data))
        took = side_by_side({name: partial(select, data) for name, select in contenders.items()})
    peers, base = took.pop("peers"), took["1,000 kernels"]
    print_table(
        f"Uncached selection from a graph's bytes: {len(scores)} kernels apply, ranked by 100 trees (µs)",
        ("Catalog", "ukd", "Against 1,000 kernels", "flatc + datalogic-py + lleaves", "Speed-up"),
        [
            (name, time, time / base, *((peers, peers / time) if time is base else ("", "")))
            for name, time in took.items()
        ],
    )
    remembered, graph = {data: None}, Graph.from_bytes(data)
    took = side_by_side(
        {
            "dict": partial(remembered.__getitem__, data),
            "the same bytes": partial(library.select, data),
            "the same Graph": partial(library.select, graph),
        }
    )
    lookup = took.pop("dict")
    rows = [(name, time, lookup, time / lookup) for name, time in took.items()]
    print_table("A repeated selection (µs)", ("From", "ukd", "A dict lookup on the bytes", "Times as long"), rows)


if __name__ == "__main__":
    main()
