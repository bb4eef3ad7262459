import json
import os
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ingestor import Library
from ingestor.checking import check
from ingestor.loading.engine import engine_id
from tests.ingestor.authoring import NODE, Authored, names, negation, pointer, scalar, uid
from umd import GraphBuilder, UkdError

BOTH, NONE = ["b64", "b256"], []


def change(kind, **members):
    return lambda engine: getattr(engine, kind).update(members)


def change_kernel(**members):
    return lambda engine: engine.kernels[0].update(members)


def define(value):
    return lambda engine: engine.kernels[0]["kernel_source"].update(build={"defines": {"A": value}})


def families(count, variants):
    return lambda engine: engine.kernels.extend(
        [engine.kernels[0] | {"id": uid(f"family {number}"), "variants": variants} for number in range(count)]
    )


def argument(written):
    return lambda engine: engine.udd["args_signature"].append(written)


def field(**members):
    return lambda engine: engine.kmd["fields"].append(members)


def knob(sets, range=(0, 1)):
    return change("ued", knobs=["block", {"name": "k", "sets": sets, "range": range}])


@pytest.mark.parametrize(
    ("bend", "message", "survivors"),
    [
        (change_kernel(metadata={"block": 64.0}), '"block" is of type int, but 64.0 is not', ["b256"]),
        (change_kernel(metadata={"block": True}), '"block" is of type int, but true is not', ["b256"]),
        (change_kernel(metadata={"blok": 64}), 'the KMD has no field "blok"; did you mean "block"?', ["b256"]),
        (change_kernel(metadata={}), 'the metadata lacks "block", for which the KMD has no default', ["b256"]),
        (change_kernel(metadata={"block": 256}), '"b256" has the same metadata as "b64" for every arch', ["b64"]),
        (change_kernel(priorty=1), 'unknown key "priorty"', ["b256"]),
        (change_kernel(id="1"), 'expected a UUID, found "1"', ["b256"]),
        (change_kernel(version="1.2"), "version 1.2 is not supported; the newest is 1.1", ["b256"]),
        (change_kernel(kernel_source={"kind": "hipp"}), 'found "hipp"; did you mean "hip"?', ["b256"]),
        (change_kernel(kernel_source=None), 'exactly one of "kernel_source" and "sources"', ["b256"]),
        (change_kernel(variants={"block": []}), "expected 1 to 100,000 variants, found 0", ["b256"]),
        (change_kernel(variants={"block": [1] * 400, "dtype": ["a"] * 400}), "found 160,000", ["b256"]),
        (families(11, {"block": [1] * 100, "dtype": ["a"] * 1000}), "1,100,000 variants in all", NONE),
        (change_kernel(variants={"block": [1, "2"]}), '"block" is of type int, but "2" is not', ["b256"]),
        (change_kernel(where="$x.packed"), '"where" may read only $kernel', ["b256"]),
        (define("$z.rank"), "$z is not bound by the pattern", ["b256"]),
        (define(None), "null is not a value", ["b256"]),
        (define("1; }"), "text may hold only names, numbers, brackets and operators", ["b256"]),
        (lambda engine: engine.kernels.append(uid("gone")), "no UKD has the id", BOTH),
        (change("kdp", dispatch=uid("gone")), "no UDD has the id", NONE),
        (change("kdp", dispatch=uid("test:negkmd")), "expected a UDD, but this is the id of", NONE),
        (change("kdp", schema="hipdnn.ued/v1"), 'expected "hipdnn.kdp/v1", found "hipdnn.ued/v1"', NONE),
        (change("kdp", let={"a": "$let.a"}), "cycle: a -> a", NONE),
        (lambda engine: engine.clauses.pop(0), "nothing says which whole graphs this pack serves", NONE),
        (lambda engine: engine.clauses.append("$kernel.block"), "$kernel.block is Int", NONE),
        (lambda engine: engine.clauses.append("$kernel.fast"), '$kernel has no field "fast"', NONE),
        (change("ued", knobs=[]), 'the kernels set "block", but no criterion reads $kernel.block', NONE),
        (change("ued", knobs=["block", "blocks"]), 'the KMD has no field "blocks"; did you mean "block"?', NONE),
        (change("ued", name="neg"), 'expected a name of the form "namespace:local", found "neg"', NONE),
        (change("ued", slots={}), "hipDNN's UED 1.1 form", NONE),
        (change("ued", sdk_version="1.7.0"), "sdk_version 1.7.0 is not supported; the newest is 1.6", NONE),
        (change("ued", graph_match={}), 'exactly one of "nodes" and "native"', NONE),
        (change("ued", graph_match={"nodes": [NODE | {"op": "matmul"}]}), "matmul has no operand", NONE),
        (knob("$x.rank"), "expected a numeric attribute of a pattern's node", NONE),
        (knob("$neg.operation"), "expected a number", NONE),
        (knob("$neg.relu_lower_clip", (1, 0)), "expected the lowest value, then the highest", NONE),
        (field(name="block", type="int"), 'the field "block" is repeated', NONE),
        (field(name="n", type="integer"), 'found "integer"', NONE),
        (field(name="n", type="int", default="1"), '"n" is of type int, but "1" is not', NONE),
        (change("udd", grid=None), '"grid" is required', NONE),
        (change("udd", grid={"x": "$x.packed"}), "expected a number, but $x.packed is Bool", NONE),
        (change("udd", dispatch_symbol="s"), '"grid" cannot stand beside "dispatch_symbol"', NONE),
        (argument(pointer("z")), "$z is not bound by the pattern", NONE),
        (argument(scalar("n", "i32", "$x.dims", length=2.0)), "expected a whole number, found 2.0", NONE),
        (argument(scalar("n", "i32", "$x.dims")), "$x.dims is IntArray", NONE),
        (argument(scalar("n", "i32", "$x.rank", length=4)), "expected IntArray, but $x.rank is Int", NONE),
    ],
)
def test_a_fault_is_named_and_costs_the_least_that_it_can(engine, tmp_path, bend, message, survivors):
    bend(engine)
    other = Authored(tmp_path / "other", "test:other").write()
    library = Library(engine.write(), other, builtin=False)
    assert any(message in fault.message for fault in library.diagnostics), library.diagnostics
    assert all(fault.severity == "error" and "engine" in fault.file for fault in library.diagnostics)
    assert names(library.select(negation())) == survivors + BOTH


def test_every_fault_of_a_pack_is_reported_at_once_on_its_line(engine):
    engine.kdp["matcher"] = []
    engine.kernels[0]["metadata"] = {"block": "a"}
    engine.kernels[1]["arch"] = "cpu"
    lines = (engine.write() / "neg.kdp.json").read_text().splitlines()
    faults = Library(engine.folder, builtin=False).diagnostics
    assert [(fault.path, lines[fault.line - 1].strip().partition(":")[0]) for fault in faults] == [
        ("kernelDescriptors[0].metadata.block", '"block"'),
        ("kernelDescriptors[1].arch", '"arch"'),
        ("matcher", '"matcher"'),
    ]


def test_extension_keys_are_passed_over_but_a_macro_may_start_with_an_underscore(engine):
    for members in (
        engine.ued,
        engine.udd["grid"],
        engine.kernels[0],
        engine.kernels[0]["metadata"],
        engine.clauses[1],
    ):
        members.update({"$schema": "s", "provenance": {"a": 1}, "x-team": [], "_why": "because"})
    engine.kdp["defines"] = {"_MATH": 1, "x-note": "a note"}
    library = engine.library()
    assert not library.diagnostics
    assert library.select(negation()).best.recipe().launches[0].code.defines == (("_MATH", 1),)


def test_a_tuning_field_needs_no_criterion(engine):
    engine.ued["knobs"] = []
    engine.kmd["fields"][1]["tuning"] = True
    assert engine.selected() == BOTH


def test_metadata_of_every_type_is_filled_in(engine):
    engine.kmd["fields"] += [
        {"name": "scale", "type": "float", "default": 2},
        {"name": "tile", "type": "int_list", "default_value": [4, 8]},
        {"name": "fast", "type": "bool", "optional": True},
    ]
    metadata = engine.library().select(negation()).best.metadata
    assert metadata == {"dtype": "FLOAT", "block": 64, "scale": 2.0, "tile": (4, 8)}
    assert isinstance(metadata["scale"], float)


def test_variants_expand_with_ids_that_outlast_new_ones(engine):
    family = engine.kernel("family") | {"variants": {"block": [32, 64, 96], "dtype": ["FLOAT", "HALF"]}}
    engine.kernels[:] = [family | {"where": {"!=": ["$kernel.block", 64]}}]
    before = {each.kernel: each.id for each in engine.library().select(negation()).candidates}
    assert sorted(before) == ["family[dtype=FLOAT,block=32]", "family[dtype=FLOAT,block=96]"]
    engine.kernels[:] = [family | {"variants": [{"dtype": "FLOAT", "block": size} for size in (8, 96, 32)]}]
    after = {each.id for each in engine.library().select(negation()).candidates}
    assert len(after) == 3
    assert after > set(before.values())


def test_an_engines_pattern_and_its_matchers_are_read_as_one(engine):
    engine.ued |= {"graph_match": {"nodes": [NODE]}, "let": {"rows": "$x.n"}}
    shape = engine.add("umd", "shape", criteria={"shape": ["$x", ["n", "c"]]})
    loader_form = engine.add("umd", "rows", scope="graph", criteria={"and": [{"==": ["$let.rows", 4]}]})
    del loader_form["schema"]
    engine.kdp["matchers"] += [shape["id"], loader_form["id"]]
    assert engine.selected(negation((4, 6))) == BOTH
    assert engine.selected(negation((5, 6))) == engine.selected(negation((4, 6, 1))) == NONE


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ("gfx942:sramecc+:xnack-", "named"),
        ("gfx1100", "named"),
        ("gfx1151", "generic"),
        ("gfx1201", "any"),
        ("sm_75", "any"),
        ("sm_86", "ampere"),
        ("sm_120", "hopper"),
        ("cpu", "any"),
    ],
)
def test_for_equal_metadata_the_closest_arch_wins(engine, device, expected):
    archs = {"any": [], "generic": ["gfx11-generic"], "named": ["gfx942", "gfx1100"], "ampere": ["sm_80+"]}
    engine.kernels[:] = [engine.kernel(name, block=64) | {"arch": arch} for name, arch in archs.items()]
    engine.add_pack("newer", engine.kernel("hopper", block=64), arch=["sm_90+"])
    assert engine.errors() == []
    assert engine.selected(device=device) == [expected]


def test_a_kernels_arch_can_only_narrow_its_packs(engine):
    engine.kdp["arch"] = ["gfx11-generic", "sm_80+"]
    engine.kernels[0]["arch"] = ["gfx1101", "sm_90+", "sm_86"]
    engine.kernels[1]["arch"] = ["sm_75+"]
    assert engine.errors() == ['"sm_75+" is not among the pack\'s archs, gfx11-generic, sm_80+']
    assert (engine.selected(device="gfx1101"), engine.selected(device="gfx1100")) == (["b64"], NONE)


def test_one_id_twice(engine, tmp_path):
    copy = shutil.copytree(engine.write(), tmp_path / "copy")
    assert not Library(tmp_path, builtin=False).diagnostics
    engine.clauses.append({"==": ["$x.rank", 3]})
    engine.write()
    in_one_root = Library(tmp_path, builtin=False)
    assert {fault.file for fault in in_one_root.diagnostics if "content differs" in fault.message} == {
        str(folder / "neg.umd.json") for folder in (copy, engine.folder)
    }
    assert not in_one_root.select(negation((1, 2, 3)))
    in_two = Library(copy, engine.folder, builtin=False)
    assert [fault.severity for fault in in_two.diagnostics] == ["warning"]
    assert names(in_two.select(negation())) == BOTH


def test_two_engines_cannot_share_a_name(engine, tmp_path):
    twin = Authored(tmp_path / "twin", "test:twin")
    twin.ued["name"] = "test:neg"
    roots = engine.write(), twin.write()
    assert Library(tmp_path, builtin=False).engines == []
    assert [each.ued.descriptor.id.hex for each in Library(*roots, builtin=False).engines] == [
        engine.ued["id"].replace("-", "")
    ]


def test_roots_are_the_callers_then_the_environments_then_ours(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("UKD_PATH", os.pathsep + str(Authored(tmp_path / "a", "a:first").write()))
    engines = [each.name for each in Library(engine.write()).engines]
    assert engines[:2] == ["test:neg", "a:first"]
    assert "ukd:relu" in engines[2:]


@pytest.mark.parametrize(
    ("disabled", "survivors"),
    [
        ("b64", ["b256"]),
        (f"nothing, {uid('test:negb256').upper()}", ["b64"]),
        ("kdp", NONE),
        ("test:neg", NONE),
        (str(engine_id("test:neg")), NONE),
        (f"0x{engine_id('test:neg') % 2**64:016X}", NONE),
    ],
)
def test_the_environment_disables_by_name_or_id(engine, monkeypatch, disabled, survivors):
    monkeypatch.setenv("UKD_DISABLE", disabled)
    assert engine.selected() == survivors


def test_the_engine_id_is_hipdnns():
    assert engine_id("hipkernel:Gfx950AttentionDense") == 0x89C9139111D7C3A5 - 2**64


@pytest.mark.parametrize("source", ["../outside.hip", "link.hip", "absent.hip", "{outside}", "a\0b", "x" * 5000])
def test_a_source_cannot_leave_its_root(engine, tmp_path, source):
    (tmp_path / "outside.hip").write_text(engine.source)
    (engine.write() / "link.hip").symlink_to(tmp_path / "outside.hip")
    engine.kernels[0]["kernel_source"]["source"] = source.format(outside=tmp_path / "outside.hip")
    assert [fault.severity for fault in engine.library().diagnostics] == ["warning"]
    assert engine.selected() == ["b256"]


def test_an_embedded_source_is_found_under_kernels(engine, tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels" / "mine.hip").write_text(engine.source)
    engine.kernels[0]["kernel_source"] = {"kind": "embedded_source", "source_file": "mine.hip", "entry_point": "negate"}
    assert engine.selected() == ["b256"]
    (launch,) = Library(tmp_path, builtin=False).select(negation()).best.recipe().launches
    assert launch.code.path == tmp_path / "kernels" / "mine.hip"


def test_a_folders_leavings_are_passed_over(engine):
    folder = engine.write()
    (folder / "._neg.ued.json").write_bytes(b"\0\5\26\7")
    (folder / "notes.json").write_text("not a descriptor")
    (folder / "loop").symlink_to(folder)
    os.mkfifo(folder / "pipe.ued.json")
    assert not Library(folder, builtin=False).diagnostics


def test_a_root_that_does_not_exist_is_an_error(tmp_path):
    with pytest.raises(UkdError, match="absent: no such file or folder"):
        Library(tmp_path / "absent")


def test_hipdnns_own_sets_pass_unedited(shared_data):
    sets = shared_data / "descriptor-sets"
    for path in (sets, *sets.iterdir(), *sets.rglob("*.json")):
        faults, _ = check([path], builtin=False)
        assert not [fault for fault in faults if fault.severity == "error"]
    notes = [fault.message for fault in check([sets / "conv_fwd_declarative"])[0] if fault.severity == "note"]
    assert sorted(notes) == [
        f'the native symbol "hipkernel.conv_fwd.{name}" is not registered' for name in ("kernel_match", "score")
    ]


def test_the_built_in_engines_have_no_fault():
    assert check([], strict=True)[0] == []


def _containers(value):
    children = value.values() if isinstance(value, dict) else value
    return [value, *(each for child in children if isinstance(child, dict | list) for each in _containers(child))]


JUNK = [
    None,
    True,
    0,
    -1,
    2**70,
    0.5,
    "",
    "$x",
    "$neg",
    "$kernel.block",
    "{}",
    uid("test:negumd"),
    [],
    [[]],
    {},
    {"a": 1},
]


@settings(max_examples=150)
@given(st.data())
def test_mutated_descriptors_raise_only_our_own_errors(tmp_path_factory, data):
    engine = Authored(tmp_path_factory.getbasetemp() / "mutant")
    engine.umd["nodes"] = json.loads(json.dumps(engine.umd["nodes"]))
    engine.ued["knobs"].append({"name": "k", "sets": "$neg.relu_lower_clip", "range": [0, 1]})
    engine.kernels[1] |= {"variants": {"block": [1, 2]}, "where": True, "arch": ["cpu"]}
    engine.kdp |= {"defines": {"A": "$x.dims"}, "let": {"a": 1}}
    containers = _containers([engine.ued, engine.kmd, engine.umd, engine.udd, engine.kdp])[1:]
    for container in data.draw(st.lists(st.sampled_from(containers), min_size=1, max_size=2)):
        key = data.draw(
            st.sampled_from(list(container if isinstance(container, dict) else range(len(container))) or [None])
        )
        if key is not None and data.draw(st.integers(0, 4)):
            container[key] = data.draw(st.sampled_from(JUNK))
        elif key is not None:
            del container[key]
    library = engine.library()
    selection = library.select(negation())
    assert selection or selection.declined or library.diagnostics
    assert all(candidate.recipe().launches for candidate in selection.candidates)
    assert all(each.reason for each in selection.declined)


def test_variants_are_counted_before_any_is_built(engine, monkeypatch):
    for number in range(11):
        blocks = list(range(number * 91_000, (number + 1) * 91_000))
        engine.add_pack(f"pack{number}", engine.kernel(f"family{number}") | {"variants": {"block": blocks}})
    built = []
    monkeypatch.setattr("ingestor.loading.kernel._derived", lambda ukd, *_: built.append(ukd.name) or (ukd.id, ""))
    library = Library(engine.write())
    assert len(library.diagnostics) == 11
    assert all("have 1,001,000 variants in all" in fault.message for fault in library.diagnostics)
    assert not [name for name in built if name.startswith("family")]
    # The root's plain kernels, and the variants under other roots, are not to blame.
    assert names(library.select(negation())) == BOTH
    builder = GraphBuilder()
    builder.output(builder.relu(builder.tensor("x", (8,))), "y")
    assert library.select(builder.build())
