"""A model that ukd trained, among kernels that it cannot score."""

import pytest

from tests.ingestor.authoring import names, negation
from tests.uhd.models.ranked import BIGGEST_FIRST, BLOCK, Ranked
from tests.uhd.models.writing import stump
from uhd.models.format import Artifact, trained_id

TRAINED = {"training_range": {"$x.rank": {"min": 1, "max": 4}}}
FAMILY = {"signature": [*BLOCK, "$kernel.family"], "encoding": {"$kernel.family": {"old": 0}}}
# The opposite of the model's order.
SMALLEST_FIRST = {"score": {"-": [0, "$kernel.block"]}}


@pytest.fixture
def engine(tmp_path):
    engine = Ranked(tmp_path / "engine")
    engine.kmd["fields"].append({"name": "family", "type": "string", "default_value": "old", "tuning": True})
    return engine


@pytest.mark.parametrize("in_new_pack", [False, True])
@pytest.mark.parametrize(("block", "place"), [(32, 0), (96, 1), (192, 2), (512, 3)])
def test_the_next_heuristic_places_a_new_family(engine, caplog, block, place, in_new_pack):
    new = engine.kernel("new", block=block, family="new")
    engine.add_pack("other", new) if in_new_pack else engine.kernels.append(new)
    engine.rank_by_trees(**FAMILY, **TRAINED)
    engine.rank_by("formula", SMALLEST_FIRST)
    expected = [("b256", 2), ("b128", 1), ("b64", 0)]
    expected.insert(place, ("new", None))
    assert engine.scores() == expected
    assert (engine.faults(), caplog.messages) == ([], [])


def test_explain_says_what_placed_the_kernel(engine, ukd, tmp_path):
    engine.kernels.append(engine.kernel("new", block=32, family="new"))
    engine.rank_by_trees(**FAMILY, **TRAINED)
    engine.rank_by("formula", SMALLEST_FIRST)
    negation().save(tmp_path / "graph.json")
    _, printed = ukd("select", tmp_path / "graph.json", "-d", engine.write(), "--no-builtin", "--explain")
    assert "ranked by uhd0" in printed
    assert 'note: "uhd1" places 1 kernel that "uhd0" cannot score: $kernel.family is "new", which the' in printed


def test_only_ukds_own_model_ranks_in_part(engine):
    engine.kernels.append(engine.kernel("new", block=32, family="new") | {"priority": -999})
    uhd = engine.rank_by_trees(**FAMILY)
    assert engine.selected() == ["b64", "b128", "b256", "new"]
    uhd["id"] = engine.ued["sort_kernel_catalog"]["default"][0] = str(trained_id(Artifact(**uhd["tree_data"])))
    assert engine.selected() == ["b256", "b128", "b64", "new"]


def test_a_new_pack_and_matcher_that_lack_a_feature_cost_only_their_own_kernels(engine):
    engine.kdp["let"] = {"size": "$kernel.block"}
    recorded = {"umd": [{"id": engine.umd["id"], "revision": "1.0"}]}
    engine.rank_by_trees(signature=["$let.size"], trained_against=recorded, **TRAINED)
    engine.kdp["matchers"].append(engine.add("umd", "own", criteria=True)["id"])
    pack = engine.add_pack("other", engine.kernel("new", block=32) | {"priority": -100})
    assert engine.selected() == ["b256", "new", "b128", "b64"]
    assert [fault.partition(":")[0] for fault in engine.faults()] == ["note"]

    pack["let"] = {"size": "$x.dims[2]"}
    library = engine.library()
    assert names(library.select(negation())) == ["b256", "new", "b128", "b64"]
    assert names(library.select(negation((1, 1, 1)))) == ["b256", "b128", "b64", "new"]


def test_a_model_that_knows_no_candidate_is_passed_over(engine, caplog):
    engine.kmd["fields"][-1]["default_value"] = "new"
    engine.rank_by_trees(**FAMILY, **TRAINED)
    engine.rank_by("formula", SMALLEST_FIRST)
    assert engine.scores() == [("b64", -64), ("b128", -128), ("b256", -256)]
    assert ["is passed over" in message for message in caplog.messages] == [True]


def test_a_known_kernel_that_failed_stays_behind_the_new_ones(engine):
    failed = {"or": [False, {"==": ["$kernel.block", 256]}]}
    trees = [*BIGGEST_FIRST, stump(2, 0.5, 0, -1000)]
    engine.kernels.append(engine.kernel("new", block=512, family="new") | {"priority": -999})
    engine.rank_by_trees(trees, [*FAMILY["signature"], failed], encoding=FAMILY["encoding"], **TRAINED)
    assert engine.selected() == ["b128", "b64", "new", "b256"]
