"""The grouped matrix products of a mixture of experts, and their routing."""

from itertools import pairwise
from operator import itemgetter

import numpy as np

from ingestor.reference.arithmetic import rearranged
from ingestor.reference.dependent_inputs import NodeInputs, input_chooser
from ingestor.reference.evaluation import Estimate, Malformed, Tensors, output_dims, reference
from ingestor.reference.indices import random_cuts, require_index_types, whole_numbers
from ingestor.reference.matmul import sum_of_products
from umd.graph import Node
from umd.graph.shapes.experts import ROUTING


@reference("moe_grouped_matmul")
def forward(node: Node, tensors: Tensors, token: Estimate, weight: Estimate, **edges: Estimate) -> dict[str, Estimate]:
    dims, mode, top_k = output_dims(node, tensors)["output"], node.attributes["mode"], node.attributes["top_k"]
    require_index_types(tensors, *ROUTING[mode])
    (_, rows, depth), sources = token.values.shape, np.arange(dims[1])
    targets = sources
    if mode == "GATHER":
        sources = whole_numbers("token_index", edges["token_index"].values, rows - 1)
    elif mode == "SCATTER":
        slots = whole_numbers("token_ks", edges["token_ks"].values, top_k - 1)
        targets = whole_numbers("token_index, as a row,", edges["token_index"].values.ravel() * top_k + slots, rows - 1)
        if np.unique(targets).size < rows:
            raise Malformed("token_index and token_ks send two rows to one place")
    values, error = np.zeros(dims), np.zeros(dims)
    for group, part in enumerate(_groups(tensors, edges["first_token_offset"], dims[1])):
        tokens = rearranged(token, itemgetter((0, sources[part])))
        expert = rearranged(weight, itemgetter(group % len(weight.values)))
        values[0, targets[part]], error[0, targets[part]] = sum_of_products(np.matmul, tokens, expert, depth)
    return {"output": Estimate(values, error)}


@reference("moe_grouped_matmul_bwd")
def backward(
    node: Node, tensors: Tensors, doutput: Estimate, token: Estimate, first_token_offset: Estimate
) -> dict[str, Estimate]:
    dims = output_dims(node, tensors)["dweight"]
    values, error = np.zeros(dims), np.zeros(dims)
    for expert, part in enumerate(_groups(tensors, first_token_offset, token.values.shape[1])):
        tokens, gradients = (rearranged(each, itemgetter((0, part))) for each in (token, doutput))
        values[expert], error[expert] = sum_of_products(lambda a, b: a.T @ b, tokens, gradients, len(tokens.values))
    return {"dweight": Estimate(values, error)}


@input_chooser("moe_grouped_matmul", "moe_grouped_matmul_bwd")
def routing(inputs: NodeInputs) -> None:
    tensors, mode = inputs.tensors, inputs.node.attributes.get("mode")
    rows = tensors["token"].dims[1]
    routed = tensors["token_index"].numel if mode == "GATHER" else rows
    starts = random_cuts(inputs.random("first_token_offset"), tensors["first_token_offset"].numel, routed)
    inputs.set_indices("first_token_offset", starts)
    if mode == "GATHER":
        inputs.set_indices("token_index", inputs.random("token_index").integers(0, max(rows, 1), routed))
    elif mode == "SCATTER":
        tokens, slots = np.divmod(inputs.random("token_index").permutation(rows), inputs.node.attributes["top_k"])
        inputs.set_indices("token_index", tokens)
        inputs.set_indices("token_ks", slots)


def _groups(tensors: Tensors, first_token_offset: Estimate, rows: int) -> list[slice]:
    require_index_types(tensors, "first_token_offset")
    starts = whole_numbers("first_token_offset", first_token_offset.values, rows)
    if (np.diff(starts) < 0).any():
        raise Malformed("first_token_offset must not fall")
    return [slice(*ends) for ends in pairwise([*starts, rows])]
