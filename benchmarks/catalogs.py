"""Generated descriptor folders of any size, for a fused convolution."""

import itertools
import json
from pathlib import Path
from typing import Any
from uuid import NAMESPACE_OID, uuid5

from umd import Graph, GraphBuilder

TILES = {"tile_m": (16, 32, 64, 128, 256), "tile_n": (16, 32, 64, 128, 256), "tile_k": (8, 16, 32, 64, 128)}
GRAPH_CLAUSES = [
    {"==": ["$add.operation", "ADD"]},
    {"==": ["$relu.operation", "RELU_FWD"]},
    {"==": ["$x.rank", 4]},
    {"==": ["$w.dtype", "$x.dtype"]},
    {"==": ["$y.dtype", "$x.dtype"]},
    {"==": ["$x.stride_order", "nhwc"]},
    "$x.packed",
    "$acc.virtual",
]
KERNEL_CLAUSES = [
    {"==": ["$x.dtype", "$kernel.dtype"]},
    {"==": ["$w.dims[2]", "$kernel.filter"]},
    {"divisible": ["$y.dims[1]", "$kernel.tile_n"]},
    {"divisible": ["$x.dims[1]", "$kernel.tile_k"]},
]


def problem() -> Graph:
    builder = GraphBuilder("layer", dtype="HALF")
    x, w = builder.tensor("x", (32, 64, 56, 56), layout="nhwc"), builder.tensor("w", (128, 64, 1, 1), layout="nhwc")
    builder.output(builder.relu(builder.add(builder.conv(x, w), builder.tensor("bias", (1, 128, 1, 1)))), "y")
    return builder.build()


def metadata(count: int) -> list[dict[str, Any]]:
    """From 250 kernels up, the same 80 apply to `problem`; the rest are for other types and filters."""
    rows = itertools.product(range(1, count), ("HALF", "FLOAT"), *TILES.values())
    return [dict(zip(("filter", "dtype", *TILES), row, strict=True)) for row in itertools.islice(rows, count)]


def write_engine(folder: Path, name: str, count: int, op: str = "convolution_fwd", file_each: bool = False) -> Path:
    """Every kernel is written out in full, as hipDNN's generators do."""

    def descriptor(kind: str, label: str = "", **members: Any) -> dict[str, Any]:
        id = str(uuid5(NAMESPACE_OID, name + kind + label))
        return {"schema": f"hipdnn.{kind}/v1", "id": id, "name": label or name, **members}

    def save(members: dict[str, Any]) -> str:
        kind = members["schema"][7:10]
        (folder / f"{members['name'].replace(':', '_')}.{kind}.json").write_text(json.dumps(members, indent=2))
        return str(members["id"])

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "conv.hip").touch()
    fields = [{"name": field, "type": "string" if field == "dtype" else "int"} for field in metadata(2)[0]]
    kmd = save(descriptor("kmd", fields=fields))
    ued = save(descriptor("ued", metadata=kmd, knobs=list(TILES), graph_match={"nodes": pattern(op)}))
    umd = save(descriptor("umd", criteria={"and": GRAPH_CLAUSES + KERNEL_CLAUSES}))
    pointers = [
        {"name": tensor, "kind": "pointer", "source": {"from": "tensor", "ref": f"${tensor}"}}
        for tensor in ("x", "w", "bias", "y")
    ]
    grid = {"x": {"ceil_div": ["$y.numel", {"*": ["$kernel.tile_n", 64]}]}}
    udd = save(descriptor("udd", grid=grid, block={"x": 256}, args_signature=pointers))
    kernels = [
        descriptor("ukd", f"kernel{index}", kernel_source=_source(row), metadata=row, priority=0)
        for index, row in enumerate(metadata(count))
    ]
    listed = list(map(save, kernels)) if file_each else kernels
    save(descriptor("kdp", engine=ued, dispatch=udd, matchers=[umd], kernelDescriptors=listed))
    return folder


def _source(row: dict[str, Any]) -> dict[str, Any]:
    defines = {name.upper(): value for name, value in row.items()}
    return {"kind": "hip", "source": "conv.hip", "entry": "conv", "build": {"defines": defines}}


def pattern(op: str) -> list[dict[str, Any]]:
    edges = ("x", "w", "y") if op == "convolution_fwd" else ("a", "b", "c")
    nodes = [
        ("first", op, {edges[0]: "$x", edges[1]: "$w"}, {edges[2]: "$acc"}),
        ("add", "pointwise", {"in_0": "$acc", "in_1": "$bias?"}, {"out_0": "$sum"}),
        ("relu", "pointwise", {"in_0": "$sum"}, {"out_0": "$y"}),
    ]
    return [{"kind": "op", **dict(zip(("id", "op", "operands", "results"), node, strict=True))} for node in nodes]
