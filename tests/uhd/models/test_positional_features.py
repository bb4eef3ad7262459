"""References by position, and a ragged tensor's offsets, in a whole engine."""

import logging

from msgspec.structs import replace

from tests.ingestor.authoring import names, negation, pointer
from tests.uhd.models.ranked import STATIC, Ranked
from tests.uhd.models.writing import stump
from umd import GraphBuilder


def renumbered(graph):
    """The twin of a negation, with its uids and the order of its tensors turned round."""
    tensors = {1 - uid: replace(tensor, uid=1 - uid) for uid, tensor in reversed(graph.tensors.items())}
    return replace(graph, tensors=tensors, nodes=(replace(graph.nodes[0], inputs={"in_0": 1}, outputs={"out_0": 0}),))


def test_twins_rank_alike_unless_the_model_reads_their_uids(tmp_path):
    graph = negation(strides=(12, 2))
    for field, expected in (("strides[1]", ["b256", "b256"]), ("uid", ["b64", "b256"])):
        engine = Ranked(tmp_path / field)
        engine.rank_by_trees(
            [stump(0, 200, 0, 1)], [{"*": ["$kernel.block", {"min": [1, f"$graph.tensors[0].{field}"]}]}]
        )
        library = engine.library()
        assert [names(library.select(each))[0] for each in (graph, renumbered(graph))] == expected
        assert engine.faults() == []


def test_a_feature_that_the_graph_lacks_makes_the_ranking_fall_back(tmp_path, caplog):
    engine = Ranked(tmp_path / "engine")
    engine.rank_by_trees(signature=["$kernel.block", "$graph.nodes[0].q.data_type"])
    with caplog.at_level(logging.ERROR, "ukd"):
        assert engine.selected() == STATIC
    assert "$graph.nodes[0].q.data_type is unknown" in caplog.text


def test_a_launch_can_take_the_offsets_of_a_ragged_tensor(tmp_path):
    engine, builder = Ranked(tmp_path / "engine"), GraphBuilder()
    engine.umd["sdk_version"] = engine.ued["sdk_version"] = "1.3"
    engine.clauses.append("$x.ragged")
    engine.udd["args_signature"].append(pointer("offsets") | {"source": {"from": "tensor", "ref": "$x.ragged_offset"}})
    builder.tensor("offsets", (5,), "INT32", uid=40)
    builder.output(builder.pointwise("NEG", builder.tensor("x", (4, 6), ragged_offset_tensor_uid=40)), "y")
    (launch,) = engine.library().select(builder.build()).candidates[0].recipe().launches
    assert launch.arguments[-1].uid == 40
