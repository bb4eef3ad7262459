"""Sharing a selection between twins: graphs that differ only in names and uids, as a network's equal layers do."""

import re
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import json, msgpack, structs

from ingestor.loading.engine import Engine
from ingestor.loading.pack import Pack
from ingestor.selection.ranking import Offer
from umd.expr import Expr
from umd.expr.tree import walk
from umd.graph import Graph

# What an engine's verdicts and ranking may rest on. Native code is given the graph itself, and so can read its names.
Dependence = Literal["structure", "uids", "names"]


def structure_key(graph: Graph) -> bytes:
    """Everything in the graph but its names and its id, with each uid replaced by its place in `uids_in_order`."""
    places = {uid: place for place, uid in enumerate(uids_in_order(graph))}
    rows: list[Any] = [structs.astuple(graph)[3:-1]]
    for uid in places:
        tensor = graph.tensors[uid]
        offsets = tensor.ragged_offset_tensor_uid
        tensor = tensor if offsets is None else structs.replace(tensor, ragged_offset_tensor_uid=places[offsets])
        rows.append(structs.astuple(tensor)[2:])
    for node in graph.nodes:
        edges = [places[uid] for uid in (*node.inputs.values(), *node.outputs.values())]
        rows.append((node.op, node.compute_data_type, [*node.inputs], [*node.outputs], edges, node.attributes))
    return msgpack.encode(rows)


def uids_in_order(graph: Graph) -> list[int]:
    """Each uid once: in the order in which the nodes mention them, and then those that no node does."""
    mentioned = [uid for node in graph.nodes for edges in (node.inputs, node.outputs) for uid in edges.values()]
    return list(dict.fromkeys([*mentioned, *graph.tensors]))


def rebound(offers: Sequence[Offer], twin: Graph, graph: Graph) -> list[Offer]:
    """The offers that were made for `twin`, bound to the nodes and tensors of `graph` instead."""
    own = dict(zip(map(id, _parts(twin)), _parts(graph), strict=True))
    return [offer._replace(binding=[own.get(id(part), part) for part in offer.binding]) for offer in offers]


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
        any(map(_is_uid, expr.args)) and not (expr.op in ("==", "!=") and all(map(_is_uid, expr.args)))
        for expr in walk([*pack.clauses, *pack.lets.values(), *launch])
    )


def _is_uid(expr: Expr) -> bool:
    return expr.op == "field" and expr.value == "uid"
