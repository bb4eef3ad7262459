import json

import pytest

from tests.ingestor.authoring import names, negation
from umd import UkdError

STRICT = ["b64", "b256"]


@pytest.fixture
def relaxed(engine):
    """Adds a pack that would come first, with one relaxation, and a pack with two."""
    engine.kmd["fields"].append({"name": "mode", "type": "string", "default_value": "exact"})
    engine.ued["knobs"].append("mode")
    engine.add_pack("one", engine.kernel("fast", block=32, mode="fast") | {"priority": 3}, relaxations=["fast"])
    both = engine.kernel("both", block=128, mode="fast") | {"priority": 2}
    engine.add_pack("two", both, relaxations=["fast", "narrow"])
    return engine


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, STRICT),
        ({"allow": ["fast"]}, ["fast", *STRICT]),
        ({"allow": "fast"}, ["fast", *STRICT]),
        ({"allow": {"narrow"}}, STRICT),
        ({"allow": ("narrow", "fast")}, ["fast", "both", *STRICT]),
        ({"knobs": {"mode": "fast"}}, ["fast"]),
        ({"knobs": {"mode": "fast"}, "allow": ["narrow"]}, ["fast", "both"]),
        ({"knobs": {"block": 32}}, []),
    ],
)
def test_each_relaxation_must_be_allowed_or_be_a_knobs_value(relaxed, options, expected):
    assert relaxed.selected(**options) == expected


def test_a_call_overrides_the_librarys_default(relaxed):
    library = relaxed.library(allow=["fast"])
    assert names(library.select(negation())) == ["fast", *STRICT]
    assert names(library.select(negation(), allow=())) == STRICT
    assert [library.plan(negation(), allow=allow).kernel for allow in (None, ())] == ["fast", "b64"]


def test_a_name_that_no_pack_states_is_an_error(relaxed):
    for attempt in (relaxed.library, relaxed.selected):
        with pytest.raises(UkdError, match='no pack has a relaxation "fats"; did you mean "fast"'):
            attempt(allow=["fats"])


def test_a_decline_says_what_to_allow_only_where_that_would_help(relaxed):
    assert '--allow fast --allow narrow, or allow=["fast", "narrow"]' in relaxed.reasons()
    assert "--allow fast" not in relaxed.reasons(allow=["fast"])
    assert "--allow" not in relaxed.reasons(negation(dtype="HALF"))


def test_a_knobs_default_is_what_setting_no_knob_gives(relaxed):
    library = relaxed.library()
    assert library.select(negation()).knobs["mode"][:2] == ("exact", ("exact",))
    assert library.select(negation(), knobs={"mode": "fast"}).knobs["mode"][:2] == ("exact", ("exact", "fast"))
    assert library.select(negation(), allow=["fast"]).knobs["mode"][:2] == ("fast", ("exact", "fast"))


def test_the_commands_take_and_show_relaxations(relaxed, ukd, tmp_path):
    negation().save(graph := tmp_path / "graph.json")
    options = ("-d", relaxed.write(), "--no-builtin")
    selected = json.loads(ukd("select", graph, *options, "--allow", "fast", "--json")[1])
    assert [each["relaxations"] for each in selected["candidates"]] == [["fast"], [], []]
    assert json.loads(ukd("compile", graph, *options, "--allow", "fast", "--json")[1])["kernel"] == "fast"
    assert "relaxations: fast, narrow" in ukd("list", *options)[1]
