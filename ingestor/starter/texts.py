"""The files of an engine for a graph, laid out to be read and edited."""

import json
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any
from uuid import uuid4

from ingestor.starter.criteria import ClauseGroup
from ingestor.starter.naming import GraphNames, NamedTensor
from ingestor.starter.parameters import ParameterGroup
from umd import Graph
from umd.graph import OPS, Node
from umd.graph.spec import Edge

_WIDTH = 120
_HEADINGS = {
    "ued": "The engine: its name, its kernels' metadata, how they rank, and what a caller may set.",
    "kmd": 'The fields that tell kernels apart. A matcher must read each, unless it is a knob or is marked "tuning".',
    "uhd": "Which kernel comes first, until `ukd autotune` has measured them.",
    "umd": "When the kernels apply: so far, to graphs just like graph.json. Loosen a clause, then run `ukd verify`.",
    "udd": "How a kernel is launched. A graph for which a formula does not fit its type or the device is declined.",
    "kdp": "The pack joins the engine, and binds the matcher and the launch to a family of kernels.",
}
_INTS = """
template <int N>
struct Ints {
    i64 values[N];
    __device__ i64 operator[](int i) const { return values[i]; }
};
"""


class _Json(str):
    """JSON that is laid out already."""


def graph_files(
    engine: str, graph: Graph, names: GraphNames, criteria: list[ClauseGroup], groups: list[ParameterGroup]
) -> dict[str, str]:
    stem = engine.partition(":")[2]
    ids = {kind: str(uuid4()) for kind in _HEADINGS}
    outputs = [each for each in names.operands if each.tensor.uid in graph.output_uids]
    largest = max(outputs, key=lambda each: each.tensor.numel, default=None)
    count = f"{largest.reference}.numel" if largest else "1"
    parameters = [each for group in groups for each in group.parameters]
    arguments = [{"name": each.name, **each.argument} for each in parameters]
    arguments.append(
        {"name": "count", "kind": "scalar", "type": "i64", "source": {"from": "expr", "expr": "$let.count"}}
    )
    defines = {macro: value for each in parameters for macro, value in each.defines.items()}
    kernel = {
        "id": str(uuid4()),
        "name": stem,
        "kernel_source": {"kind": "hip", "source": f"{stem}.hip", "entry": "compute"},
        "variants": {"block_size": [64, 256]},
    }
    descriptors: dict[str, dict[str, Any]] = {
        "ued": {"name": engine, "metadata": ids["kmd"], "heuristic": ids["uhd"], "knobs": ["block_size"]},
        "kmd": {"name": f"{stem} fields", "fields": _list([{"name": "block_size", "type": "int"}])},
        "uhd": {
            "name": "fewest idle threads",
            "adapter": "formula",
            "objective": "min",
            "formula": {"score": "= $let.blocks * $kernel.block_size"},
        },
        "umd": _matcher(graph, names, criteria),
        "udd": {
            "name": "a thread for each element",
            "grid": {"x": "$let.blocks"},
            "block": {"x": "$kernel.block_size"},
            "args_signature": _list(arguments),
        },
        "kdp": {
            "name": stem,
            "engine": ids["ued"],
            "matchers": [ids["umd"]],
            "dispatch": ids["udd"],
            "let": _object({"count": f"= {count}", "blocks": "= max(ceil_div($let.count, $kernel.block_size), 1)"}),
            "defines": _object(defines | {"BLOCK_SIZE": "$kernel.block_size"}),
            "kernelDescriptors": _Json(f"[{_object(kernel)}]"),
        },
    }
    texts = {f"{stem}.hip": _kernel(graph, names, groups, largest)}
    for kind, keys in descriptors.items():
        text = _object({"schema": f"hipdnn.{kind}/v1", "id": ids[kind], **keys})
        texts[f"{stem}.{kind}.json"] = f"// {_HEADINGS[kind]}\n{text}\n"
    return texts


def _matcher(graph: Graph, names: GraphNames, criteria: list[ClauseGroup]) -> dict[str, Any]:
    keys: dict[str, Any] = {"name": ", ".join(names.nodes)}
    if graph.version_floor > (1, 0):
        keys["sdk_version"] = ".".join(map(str, graph.version_floor))
    if graph.is_override_shape_enabled:
        keys["allow_override_shape"] = True
    keys["nodes"] = _list(_node(node, id, names) for node, id in zip(graph.nodes, names.nodes, strict=True))
    clauses = ",\n\n".join(map(_clauses, criteria))
    return keys | {"criteria": _Json(f'{{"and": {_block("[", [clauses], "]")}}}')}


def _clauses(group: ClauseGroup) -> str:
    lines = ",\n".join(_json(f"= {each}" if isinstance(each, str) else each) for each in group.clauses)
    return f"// {group.comment}\n{lines}" if group.comment else lines


def _node(node: Node, id: str, names: GraphNames) -> _Json:
    def bindings(uids: Mapping[str, int], edges: Mapping[str, Edge]) -> dict[str, str]:
        marks = {name: "?" if edge.optional or edge.vector else "" for name, edge in edges.items()}
        return {edge: f"${names.variables[uid]}{marks[edge.partition('[')[0]]}" for edge, uid in uids.items()}

    op = OPS[node.op]
    sides = {"operands": bindings(node.inputs, op.inputs), "results": bindings(node.outputs, op.outputs)}
    lines = [f'"{side}": {_json(edges)}' for side, edges in sides.items()]
    lines = [
        line if len(line) < _WIDTH - 5 else f'"{side}": {_object(sides[side])}'.replace("\n", "\n ")
        for side, line in zip(sides, lines, strict=True)
    ]
    return _Json(",\n ".join([f'{{"kind": "op", "id": "{id}", "op": "{node.op}"', *lines]) + "}")


def _kernel(graph: Graph, names: GraphNames, groups: list[ParameterGroup], largest: NamedTensor | None) -> str:
    heading = "".join(_equation(node, id, names) for node, id in zip(graph.nodes, names.nodes, strict=True))
    declared = "".join(map(_declarations, groups))
    task = f"Compute element i of {largest.name}" if largest else "Do the work"
    others = ", and the other outputs," if len(graph.output_uids) > 1 else ""
    return f"""{heading}// The macros are the pack's defines. ukd::to_float and ukd::from_float<T> convert elements.
#include "ukd.h"
using ukd::i64;
{_INTS if "Ints<" in declared else ""}
extern "C" __global__ void __launch_bounds__(BLOCK_SIZE) compute(
{declared}    i64 count) {{
    const i64 i = i64(blockIdx.x) * BLOCK_SIZE + threadIdx.x;
    if (i >= count) return;
    // {task}{others} here.
}}
"""


def _equation(node: Node, id: str, names: GraphNames) -> str:
    operands, results = (
        ", ".join(names.variables[uid] for uid in side.values()) for side in (node.inputs, node.outputs)
    )
    equation = f"{results} = {id}({operands})" if results else f"{id}({operands})"
    return textwrap.fill(equation, _WIDTH, initial_indent="// ", subsequent_indent="//     ") + "\n"


def _declarations(group: ParameterGroup) -> str:
    lines = [f"// {group.comment}"] if group.comment else []
    line = ""
    for parameter in group.parameters:
        declared = f"{parameter.type} {parameter.name},"
        if line and len(line + declared) > _WIDTH - 5:
            lines.append(line)
            line = ""
        line = f"{line} {declared}".lstrip()
    return "".join(f"    {each}\n" for each in [*lines, line])


def _json(value: object) -> str:
    return value if isinstance(value, _Json) else json.dumps(value)


def _block(opening: str, items: Iterable[str], closing: str) -> _Json:
    return _Json("\n".join([opening, textwrap.indent(",\n".join(items), "  "), closing]))


def _list(items: Iterable[object]) -> _Json:
    return _block("[", map(_json, items), "]")


def _object(keys: Mapping[str, object]) -> _Json:
    return _block("{", (f"{_json(key)}: {_json(value)}" for key, value in keys.items()), "}")
