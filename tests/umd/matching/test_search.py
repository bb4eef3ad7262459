"""The search against an oracle that tries every way of laying a pattern on a graph."""

from itertools import product
from random import Random

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.umd.matching.writing import matcher, node
from umd import Graph, GraphBuilder
from umd.matching import search

randoms = st.integers(0, 2**64).map(Random)
SIDES = ("inputs", "outputs")
EDGES = {"pointwise": (["in_0", "in_1"], "out_0"), "matmul": (["a", "b"], "c"), "any": (["one", "two"], "out")}


def random_graph(random):
    builder = GraphBuilder()
    tensors = [builder.tensor(name, (2, 2)) for name in "ab"]
    for operation in random.choices(["ADD", "SUB", "RELU_FWD", "matmul"], k=random.randint(1, 4)):
        operands = [tensors[-1], random.choice(tensors)][:: random.choice([1, 1, -1])]
        if operation == "matmul":
            tensors.append(builder.matmul(*operands))
        else:
            tensors.append(builder.pointwise(operation, *operands[: 1 if operation == "RELU_FWD" else 2]))
    builder.output(tensors[-1])
    graph = builder.build()
    return replace(graph, nodes=tuple(random.sample(graph.nodes, len(graph.nodes))))


def random_pattern(random):
    nodes, last = [], "$v0"
    for index in range(random.randint(1, 3)):
        op = random.choice(["pointwise"] * 3 + ["matmul"] + ["any"] * bool(index))
        (first, second), result = EDGES[op]
        optional = index > 0 and random.random() < 0.4
        operands = {first: last if optional or random.random() < 0.8 else "$v1"}
        if random.random() < 0.8:
            operands[second] = random.choice([f"$u{index}"] * 3 + ["$v1", "$v0"]) + "?" * (op == "pointwise")
        last = f"$r{index}"
        nodes.append(node(f"n{index}", op, operands, {result: last}, optional=optional))
    return nodes


def placements(pattern_node, graph):
    """Each graph node that it may be, with the uid or None that each of its variables would then hold."""
    operands, results = (list(pattern_node[side].items()) for side in ("operands", "results"))
    variables = [variable for _, variable in operands + results]
    for index, each in enumerate(graph.nodes):
        if pattern_node["op"] == "any":
            members = [list(dict.fromkeys(each.inputs.values()))] * len(operands)
            choices = list(product(*members, each.outputs.values()))
        else:
            inputs = [each.inputs]
            if each.attributes.get("operation") == "ADD" and len(set(each.inputs.values())) == 2:
                inputs.append({"in_0": each.inputs["in_1"], "in_1": each.inputs["in_0"]})
            choices = [[(uids | each.outputs).get(edge) for edge, _ in operands + results] for uids in inputs]
        for uids in choices if pattern_node["op"] in ("any", each.op) else ():
            yield index, [(variable.strip("$?"), uid) for variable, uid in zip(variables, uids, strict=True)]
    if pattern_node["optional"]:
        yield None, []


def covers(pattern_node, graph_node, held):
    if pattern_node["op"] == "any":
        return {*graph_node.inputs.values()} <= {uid for _, uid in held}
    return graph_node.inputs.keys() <= pattern_node["operands"].keys()


def oracle(nodes, variables, graph, whole):
    for chosen in product(*(list(placements(each, graph)) for each in nodes)):
        placed = [(each, index, held) for each, (index, held) in zip(nodes, chosen, strict=True) if index is not None]
        pairs = {pair for _, _, held in placed for pair in held}
        for each, (index, _) in zip(nodes, chosen, strict=True):
            if index is None:
                operand, result = (next(iter(each[side].values()))[1:] for side in ("operands", "results"))
                pairs.add((result, dict(pairs)[operand]))
        is_consistent = len(dict(pairs)) == len(pairs) and len({index for _, index, _ in placed}) == len(placed)
        is_whole = len(placed) == len(graph.nodes) and all(covers(a, graph.nodes[i], held) for a, i, held in placed)
        if is_consistent and (is_whole or not whole):
            names = [None if index is None else graph.nodes[index].name for index, _ in chosen]
            yield names, [dict(pairs).get(variable) for variable in variables]


def found_by_search(pattern, graph, whole):
    for binding in search.Search(pattern, graph, None, whole=whole):
        names = [binding[step.slot] and binding[step.slot].name for step in pattern.steps]
        yield names, [tensor and tensor.uid for tensor in binding[-len(pattern.variables) :]]


@given(randoms)
def test_the_search_finds_what_the_oracle_does_in_the_same_order(random):
    nodes = random_pattern(random)
    pattern = matcher(nodes=nodes).pattern
    for graph, whole in product([random_graph(random) for _ in range(5)], (False, True)):
        assert list(found_by_search(pattern, graph, whole)) == list(oracle(nodes, pattern.variables, graph, whole))


@given(randoms)
def test_the_index_of_a_large_graph_changes_nothing(random):
    pattern, graph = matcher(nodes=random_pattern(random)).pattern, random_graph(random)
    unrelated = replace(graph.nodes[0], op="custom_op", inputs={}, outputs={})
    large = replace(graph, nodes=graph.nodes + (unrelated,) * 20)
    assert list(found_by_search(pattern, large, False)) == list(found_by_search(pattern, graph, False))


@given(randoms)
def test_reordering_tensors_and_renaming_uids_changes_no_verdict(random):
    compiled = matcher(random.choice(["$r0.virtual", {"!": "$r0.virtual"}]), random_pattern(random))
    graph = random_graph(random)
    uids = dict(zip(graph.tensors, random.sample(range(-99, 99), len(graph.tensors)), strict=True))
    shuffled = random.sample(list(graph.tensors.values()), len(uids))
    nodes = [
        replace(each, **{side: {edge: uids[uid] for edge, uid in getattr(each, side).items()} for side in SIDES})
        for each in graph.nodes
    ]
    renamed = Graph("", {uids[each.uid]: replace(each, uid=uids[each.uid]) for each in shuffled}, tuple(nodes))
    before, after = compiled.match(graph), compiled.match(renamed)
    assert before.reason == after.reason
    assert not before or before["$r0"].name == after["$r0"].name
