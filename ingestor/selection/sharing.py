"""Sharing a selection between graphs that differ only in names and uids, as a network's equal layers do."""

import re
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import json, msgpack
from msgspec.structs import astuple, replace

from ingestor.loading.engine import Engine
from ingestor.loading.pack import Pack
from ingestor.selection.ranking import PackMatch
from umd.expr import Expr
from umd.expr.tree import walk
from umd.graph import Graph

# What an engine's verdicts and ranking may rest on. Native code is given the graph itself, and so can read its names.
Dependence = Literal["structure", "uids", "names"]


def structure_key(graph: Graph) -> bytes:
    """Everything in the graph but its names and its id, with each uid replaced by its place in `uids_in_order`."""
    # Every graph whose shapes were seen before pays for this, so it is one flat list that plain loops fill.
    places: dict[int, int] = {}
    row: list[Any] = [astuple(graph)[3:-1], len(graph.nodes)]
    for node in graph.nodes:
        row += node.op, node.compute_data_type, node.attributes, len(node.inputs), len(node.outputs)
        for edges in (node.inputs, node.outputs):
            for edge, uid in edges.items():
                row += edge, places.setdefault(uid, len(places))
    for uid in graph.tensors:
        places.setdefault(uid, len(places))
    for tensor in map(graph.tensors.__getitem__, places):
        if (offsets := tensor.ragged_offset_tensor_uid) is not None:
            tensor = replace(tensor, ragged_offset_tensor_uid=places[offsets])
        row.append(astuple(tensor)[2:])
    return msgpack.encode(row)


def uids_in_order(graph: Graph) -> list[int]:
    """Each uid once: in the order in which the nodes mention them, and then those that no node does."""
    mentioned = [uid for node in graph.nodes for edges in (node.inputs, node.outputs) for uid in edges.values()]
    return list(dict.fromkeys([*mentioned, *graph.tensors]))


def rebound(matches: Sequence[PackMatch], earlier: Graph, graph: Graph) -> list[PackMatch]:
    """The matches that were made for `earlier`, bound to the nodes and tensors of `graph` instead."""
    own = dict(zip(map(id, _parts(earlier)), _parts(graph), strict=True))
    return [match._replace(binding=[own.get(id(part), part) for part in match.binding]) for match in matches]


def dependence_of(engine: Engine) -> Dependence:
    heuristics = [entry.descriptor for listed in engine.heuristics.values() for _, entry in listed]
    if any(pack.symbols for pack in engine.packs) or any(uhd.native for uhd in heuristics):
        return "names"
    # A heuristic's expressions are checked only when it first ranks, so its text is searched.
    if any(map(_reads_uids, engine.packs)) or re.search(rb"\.uid\b", json.encode(heuristics)):
        return "uids"
    return "structure"


def _parts(graph: Graph) -> list[object]:
    return [graph, *graph.nodes, *map(graph.tensors.__getitem__, uids_in_order(graph))]


def _reads_uids(pack: Pack) -> bool:
    """Whether a uid's value can matter. Comparing two of them only asks whether two tensors are the same one."""
    launch = [*(limit.test for limit in pack.dispatch.limits), *(use.tensor for use in pack.dispatch.tensors)]
    return any(
        any(map(_is_uid, expr.args)) and not _compares_uids(expr)
        for expr in walk([*pack.clauses, *pack.lets.values(), *launch])
    )


def _compares_uids(expr: Expr) -> bool:
    if expr.op == "in":
        return (expr.args[1].op, expr.args[1].value) == ("field", "output_uids")
    return expr.op in ("==", "!=") and all(map(_is_uid, expr.args))


def _is_uid(expr: Expr) -> bool:
    return expr.op == "field" and expr.value == "uid"
