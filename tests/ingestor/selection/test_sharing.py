"""Graphs that differ only in names and uids share a selection, and nobody can tell."""

import numpy as np
import pytest
from msgspec.structs import fields, replace

from ingestor import Library, native
from ingestor.selection.filtering import KernelFilter
from ingestor.selection.sharing import structure_key
from tests.ingestor.authoring import names, negation
from tests.ingestor.selection.test_selection import with_tensor
from tests.kernels.conv.cases import CASES
from umd import GraphBuilder


def renamed(graph, uid=lambda old: 100 - old):
    def edges(uids):
        return {edge: uid(old) for edge, old in uids.items()}

    tensors = {uid(old): replace(each, uid=uid(old), name=f"my_{each.name}") for old, each in graph.tensors.items()}
    nodes = [replace(each, name="mine", inputs=edges(each.inputs), outputs=edges(each.outputs)) for each in graph.nodes]
    return replace(graph, name="other", id=bytes(16), tensors=dict(sorted(tensors.items())), nodes=tuple(nodes))


def told(selection):
    candidates = [(each.score, each.workspace_bytes, each.recipe()) for each in selection.candidates]
    return selection.graph, candidates, dict(selection.knobs), [each.reason for each in selection.declined]


@pytest.fixture
def filtered(monkeypatch):
    """The names of the graphs for which any pack was filtered."""
    seen, apply = set(), KernelFilter.apply
    monkeypatch.setattr(
        KernelFilter, "apply", lambda kernel_filter, query: seen.add(query.graph.name) or apply(kernel_filter, query)
    )
    return seen


@pytest.mark.parametrize("options", [{}, {"knobs": {"family": "winograd"}}, {"max_workspace": 0}])
def test_an_equal_layer_gets_what_it_would_alone_without_being_filtered(filtered, options):
    library, graph = Library(device="sm_90"), CASES["3x3"].graph()
    library.select(graph)
    first, second = library.select(graph, **options), library.select(renamed(graph), **options)
    assert filtered == {graph.name}
    assert told(second) == told(Library(device="sm_90").select(renamed(graph), **options))
    codes = [[launch.code for launch in each.best.recipe().launches] for each in (first, second)]
    assert codes[0] == codes[1]


def test_layers_of_equal_shapes_share_only_with_their_own_kind(engine, filtered):
    library, graphs = engine.library(), [negation(), negation(operation="ABS"), negation(dtype="HALF")]
    verdicts = [bool(library.select(graph)) for graph in (*graphs, *map(renamed, graphs))]
    assert verdicts == [True, False, False] * 2
    assert filtered == {"negation"}


def test_a_plan_takes_the_callers_own_names_and_uids(engine):
    library, graph, x = engine.library(), renamed(negation()), np.ones((4, 6), np.float32)
    library.plan(negation())
    for keys in (("my_x", "my_y"), (graph.inputs[0].uid, graph.outputs[0].uid)):
        y = np.zeros_like(x)
        library.plan(graph).execute(dict(zip(keys, (x, y), strict=True)))
        np.testing.assert_array_equal(y, -x)


def test_a_run_time_knob_is_set_in_the_callers_own_graph():
    builder, library = GraphBuilder(), Library(device="cpu")
    builder.output(builder.relu(builder.tensor("x", (8,))), "y")
    graph, knobs = builder.build(), {"negative_slope": 0.5}
    library.select(graph, knobs=knobs)
    assert told(library.select(renamed(graph), knobs=knobs)) == told(Library().select(renamed(graph), "cpu", knobs))


def test_criteria_that_read_a_uids_value_are_tested_again_for_other_uids_only(engine, filtered):
    engine.clauses.append({"<": ["$x.uid", "$y.uid"]})
    library = engine.library()
    assert library.select(negation())
    assert library.select(renamed(negation(), uid=int))
    assert filtered == {"negation"}
    assert not library.select(renamed(negation()))


def test_a_heuristic_that_reads_a_uid_ranks_again(engine):
    score = {"*": [{"-": ["$x.uid", 50]}, "$kernel.block"]}
    uhd = engine.add("uhd", "odd", adapter="formula", objective="max", formula={"score": score})
    engine.ued["heuristic"] = uhd["id"]
    library = engine.library()
    assert [names(library.select(each))[0] for each in (negation(), renamed(negation()))] == ["b64", "b256"]


def test_native_code_sees_each_graphs_names(engine):
    native("test.named")(lambda problem: problem.graph.name == "negation")
    engine.kdp["matchers"].append(engine.add("umd", "named", match_symbol="test.named")["id"])
    library = engine.library()
    assert library.select(negation())
    assert not library.select(replace(negation(), name="other"))


def test_the_key_covers_every_field_but_names_and_uids():
    graph = negation()
    x, node = graph.inputs[0], graph.nodes[0]

    def changed(part, ignored):
        others = {"dims": (4, 7), "strides": (7, 1), "ragged_offset_tensor_uid": x.uid}
        others |= {"inputs": {"in_1": x.uid}, "outputs": {}}
        return [{each.name: others.get(each.name, 5)} for each in fields(part) if each.name not in ignored]

    graphs = [graph, *(replace(graph, **each) for each in changed(graph, ("name", "id", "tensors", "nodes")))]
    graphs += [with_tensor(graph, "x", **each) for each in changed(x, ("name", "uid"))]
    graphs += [replace(graph, nodes=(replace(node, **each),)) for each in changed(node, ("name",))]
    assert len(set(map(structure_key, graphs))) == len(graphs)
    assert structure_key(renamed(graph)) == structure_key(graph)
