"""Infix in every kind of descriptor, and `ukd expand`."""

import json

import pytest
from click.testing import CliRunner

from ingestor import Library
from ingestor.cli import expand
from tests.ingestor.authoring import negation, scalar
from tests.uhd.models.ranked import Ranked
from tests.uhd.models.writing import stump
from uhd.models.features import literal
from umd import DescriptorError


@pytest.fixture
def engine(tmp_path):
    return Ranked(tmp_path / "engine")


def expanded(file):
    return CliRunner().invoke(expand.command, [str(file)], catch_exceptions=False).output


def offered(folder):
    library = Library(folder, builtin=False)
    assert library.diagnostics == []
    return [(each.kernel, each.score, each.recipe().launches) for each in library.select(negation()).candidates]


@pytest.mark.parametrize("has_launches", [False, True])
def test_every_kind_of_descriptor_takes_infix_and_expands_to_the_same(engine, has_launches):
    engine.ued |= {"let": {"tiles(t)": "= ceil_div(t.numel, $kernel.block)"}, "defines": {"_RANK": "= $x.rank"}}
    engine.kdp |= {"let": {"count": "= product($y.dims)"}, "defines": {"TYPE": "= 'float'", "INIT": "$= 0"}}
    engine.umd |= {"let": {"same": "= $x.dims == $y.dims"}}
    engine.clauses.append("= $let.same")
    launch = {"grid": {"x": "= $let.tiles($y) + 1"}, "block": {"x": "= $kernel.block"}, "shared_mem_bytes": "= 2 ** 4"}
    launch["args_signature"] = [*engine.udd["args_signature"][:2], scalar("count", "i32", "= $let.count")]
    kernel = engine.kernel("b") | {"variants": {"block": [32, 64, 128]}, "where": "= $kernel.block > 32"}
    kernel["kernel_source"]["build"] = {"defines": {"HALF": "= $kernel.block // 2"}}
    engine.kernels[:] = [kernel]
    if has_launches:
        launch = {"launches": [{"name": "only", "when": "= $y.numel > 0", **launch}]}
        kernel["sources"] = {"only": kernel.pop("kernel_source")}
        engine.kernels[:] = [engine.add("ukd", "b", **kernel)["id"]]
    engine.udd = engine.descriptor("udd", workspace_bytes="= 0 * 4", **launch)
    engine.rank_by("formula", {"score": "= 1 + $kernel.block"})

    before = offered(engine.write())
    name, score, (first,) = before[0]
    assert (len(before), name, score, first.grid, first.shared_mem_bytes) == (2, "b[block=128]", 129, (2, 1, 1), 16)
    assert dict(first.code.defines) == {"_RANK": 2, "TYPE": "float", "INIT": "= 0", "HALF": 64}
    for file in engine.folder.glob("*.json"):
        file.write_text(expanded(file))
        assert '"= ' not in file.read_text()
    assert offered(engine.folder) == before


def test_a_model_with_infix_features_outlasts_expansion(engine):
    engine.kdp["let"] = {"twice(n)": "= 2 * n"}
    engine.add_pack("other", engine.kernel("b32", block=32), let={"twice(n)": "= 100 * n"})
    engine.add_pack("lacking", engine.kernel("b512", block=512))
    signature = ["= value_or_default($let.twice($kernel.block), 0)", "= $x.dtype"]
    engine.rank_by_trees([stump(0, 300, 0, 1)], signature, encoding={"$x.dtype": {"FLOAT": 1}})
    before = offered(engine.write())
    assert {name: score for name, score, _ in before} == {"b32": 1, "b256": 1, "b64": 0, "b128": 0, "b512": 0}
    for file in engine.folder.glob("*.uhd.json"):
        file.write_text(expanded(file))
    assert offered(engine.folder) == before


def test_text_stays_text(engine):
    engine.kmd["fields"].append({"name": "note", "type": "string", "default_value": "= 1 +"})
    engine.clauses.append({"==": ["$kernel.note", literal("= 1 +")], "x-why": "= 1 +"})
    engine.umd |= {"name": "= 1 +", "let": {"_note": "= 1 +"}}
    assert engine.selected() == ["b64", "b128", "b256"]
    for file in engine.folder.glob("*.json"):
        assert json.loads(expanded(file)) == json.loads(file.read_text())


def test_infix_cannot_carry_code_into_a_define_or_stand_for_a_tensor(engine):
    engine.kdp["defines"] = {"A": "= '1; abort()'"}
    engine.udd["args_signature"][0]["source"]["ref"] = "= $x if $x.packed else $y"
    assert sorted(engine.errors()) == [
        'expected a reference such as "$x"; to choose between tensors, name the choice in `let`',
        "in a define, text may hold only names, numbers, brackets and operators",
    ]


def test_expand_reports_every_string_that_it_cannot_parse(engine):
    engine.clauses += ["= 1 +", "= a && b"]
    with pytest.raises(DescriptorError) as refusal:
        expanded(engine.write() / "neg.umd.json")
    assert [fault.path for fault in refusal.value.diagnostics] == ["criteria.and[3]", "criteria.and[4]"]


@pytest.mark.parametrize("sets", ["= $neg.elu_alpha", "= 3"])
def test_a_knob_sets_a_reference_and_no_expression(engine, sets):
    engine.ued["knobs"].append({"name": "alpha", "sets": sets, "range": [0, 1]})
    assert engine.errors() == ['expected a numeric attribute of a pattern\'s node, such as "$node.alpha"']
