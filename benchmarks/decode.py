"""Decoding a graph, beside the Python object API that flatc generates. Needs flatc."""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path

from benchmarks.measure import print_table, side_by_side
from codegen.emit import ROOT_SCHEMA
from umd.graph import Graph, GraphBuilder


def fused_layers(count: int) -> Graph:
    """A chain of convolutions, each with a bias and a ReLU."""
    builder = GraphBuilder("fused layers", dtype="HALF")
    x = builder.tensor("x", (32, 64, 56, 56), layout="nhwc")
    for layer in range(count):
        w = builder.tensor(f"w{layer}", (64, 64, 3, 3), layout="nhwc")
        bias = builder.tensor(f"bias{layer}", (1, 64, 1, 1))
        x = builder.relu(builder.add(builder.conv(x, w, padding=1), bias))
    builder.output(x, "y")
    return builder.build()


def flatc_decoder(folder: str) -> Callable[[bytes], object]:
    # flatc's Python has no unions of structs and no fixed arrays. These graphs use neither.
    schemas = sorted(ROOT_SCHEMA.parent.glob("*.fbs"), key=lambda path: (path == ROOT_SCHEMA, path.stem != "common"))
    sources = "".join(path.read_text() for path in schemas)
    sources = re.sub(r"struct (\w+Value)", r"table \1", re.sub(r'include ".*";', "", sources))
    schema = Path(folder, "graph.fbs")
    schema.write_text(sources.replace("[ubyte:16]", "ubyte"))
    subprocess.run(["flatc", "--python", "--gen-object-api", "--no-warnings", "-o", folder, schema], check=True)
    sys.path.insert(0, folder)
    module = import_module("hipdnn_flatbuffers_sdk.data_objects.Graph")
    return lambda data: module.GraphT.InitFromObj(module.Graph.GetRootAs(data))


def main() -> None:
    binary, text = [], []
    with tempfile.TemporaryDirectory() as folder:
        flatc = flatc_decoder(folder)
        for graph in map(fused_layers, (1, 10, 1000)):
            size = f"{len(graph.nodes)} nodes, {len(graph.tensors)} tensors"
            data, source = graph.to_bytes(), graph.to_json().encode()
            assert len(flatc(data).nodes) == len(graph.nodes)
            took = side_by_side(
                {
                    "binary": partial(Graph.from_bytes, data),
                    "flatc": partial(flatc, data),
                    "text": partial(Graph.from_bytes, source),
                    "json": partial(json.loads, source),
                }
            )
            binary.append((size, took["binary"], took["flatc"], took["flatc"] / took["binary"]))
            text.append((size, took["text"], took["json"], took["text"] / took["json"]))
    print_table("Decoding a FlatBuffer (µs)", ("Graph", "ukd, with checks", "flatc's object API", "Speed-up"), binary)
    print_table("Reading JSON (µs)", ("Graph", "ukd, with checks", "json.loads alone", "Times as long"), text)


if __name__ == "__main__":
    main()
