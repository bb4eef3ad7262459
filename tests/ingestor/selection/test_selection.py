import gc
import math
import tracemalloc
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor
from uuid import UUID

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from ingestor import Library, NoKernelError
from ingestor.recipe import Pointer, RuntimeScalar, Scalar
from ingestor.selection.catalog import Knob
from tests.ingestor.authoring import NODE, Authored, names, negation, pointer, scalar
from umd import GraphBuilder, UkdError

BOTH = ["b64", "b256"]


def with_tensor(graph, name, **changes):
    tensors = {uid: replace(each, **changes) if each.name == name else each for uid, each in graph.tensors.items()}
    return replace(graph, tensors=tensors)


def test_ties_fall_to_priority_and_then_to_the_lower_id(engine):
    ids = {"low": "0" * 31 + "1", "high": "f" * 32, "first": "8" * 32}
    engine.kernels[:] = [engine.kernel(name, block=len(name)) | {"id": str(UUID(id))} for name, id in ids.items()]
    engine.kernels[2]["priority"] = 1
    engine.add_pack("second", engine.kernel("middle", block=6) | {"id": str(UUID("7" * 32))})
    assert engine.selected() == ["first", "low", "middle", "high"]


def test_engines_are_ordered_by_choice_then_root_then_name(tmp_path):
    for folder, name in (("near", "t:z"), ("far/b", "t:b"), ("far/a", "t:a")):
        Authored(tmp_path / folder, name).write()
    library = Library(tmp_path / "near", tmp_path / "far", builtin=False)

    def order(graph, **options):
        return [catalog.engine.name for catalog in library.select(graph, **options).catalogs]

    prefers_b = replace(negation(), preferred_engine_id=library.engine("t:b").id)
    assert order(negation()) == ["t:z", "t:a", "t:b"]
    assert order(prefers_b) == order(negation(), engine=library.engine("t:b").id) == ["t:b", "t:z", "t:a"]
    assert order(prefers_b, engine="t:a") == ["t:a", "t:z", "t:b"]
    with pytest.raises(UkdError, match='no engine "t:aa" is loaded; did you mean "t:a"'):
        order(negation(), engine="t:aa")


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        (negation(operation="ABS"), '$neg.operation == "NEG" is false   $neg.operation = "ABS"'),
        (negation(dtype="HALF"), '$x.dtype = "HALF", $kernel.dtype = "FLOAT"   (2 kernels)'),
        (with_tensor(negation(), "x", virtual=True), "is virtual"),
        (with_tensor(negation(), "y", virtual=True), "is virtual"),
        (with_tensor(negation((1,)), "x", value_type="Float32Value", value=1.0), "is a constant"),
        (with_tensor(negation((1,)), "x", is_runtime_pass_by_value=True), "is passed by value"),
        (negation(strides=(6, -1)), "has a negative stride"),
        (with_tensor(negation(), "x", ragged_offset_tensor_uid=1), "is ragged, and no criterion reads"),
        (negation(y_strides=(0, 1)), "is an output whose axes overlap"),
        (negation(y_strides=(5, 1)), "is an output whose axes overlap"),
        (negation((2**16, 2**15)), 'the argument "count" is 2147483648, which does not fit i32'),
        (replace(negation(), is_override_shape_enabled=True), "lacks allow_override_shape"),
        (replace(negation(), min_required_engine_api_version=(1, 5, 0)), "needs sdk_version 1.5"),
    ],
)
def test_a_kernel_that_cannot_be_launched_is_declined_with_the_reason(engine, graph, reason):
    engine.ued["sdk_version"] = "1.4.0"
    assert reason in engine.reasons(graph)
    with pytest.raises(NoKernelError, match="no kernel applies to this graph on cpu") as declined:
        engine.library().plan(graph)
    assert reason in str(declined.value)


def test_what_a_launch_can_take_is_accepted(engine):
    engine.umd["sdk_version"] = "1.3"
    engine.clauses.append({"or": ["$x.ragged", True]})
    assert engine.selected(with_tensor(negation(), "x", ragged_offset_tensor_uid=1)) == BOTH
    assert engine.selected(negation(strides=(0, 0), y_strides=(1, 8))) == BOTH
    assert engine.selected(negation((1, 6), y_strides=(0, 2))) == BOTH


def test_a_pack_must_account_for_every_node_edge_and_result(engine):
    engine.ued["graph_match"] = {"nodes": [NODE]}
    del engine.clauses[0]
    builder = GraphBuilder("two")
    builder.output(builder.relu(builder.pointwise("NEG", builder.tensor("x", (4,)))), "y")
    assert "the pattern does not cover the pointwise node" in engine.reasons(builder.build())
    builder = GraphBuilder("extra edge")
    builder.output(builder.pointwise("NEG", builder.tensor("x", (4,)), builder.tensor("z", (4,))), "y")
    assert "has a tensor on its edge in_1, which the pattern does not bind" in engine.reasons(builder.build())
    del engine.udd["args_signature"][1]
    assert "is a result that is not virtual, and no launch takes it" in engine.reasons()


@pytest.mark.parametrize(
    ("launch", "device", "reason"),
    [
        ({"grid": {"x": 1, "y": 65536}}, "sm_90", "grid.y is 65536, and must be a whole number from 1 to 65535"),
        ({"grid": {"x": 0}}, "cpu", "grid.x is 0"),
        ({"grid": {"x": "$x.dims[2]"}}, "cpu", "grid.x is unknown"),
        ({"grid": {"x": {"/": ["$x.dims[1]", 4]}}}, "cpu", "grid.x is unknown"),
        ({"grid": {"x": 2**26}}, "gfx942", "grid.x times block.x is 4294967296"),
        ({"block": {"x": 64, "y": 32}}, "cpu", "the number of threads in a block is 2048"),
        ({"block": {"x": 1, "z": 128}}, "sm_90", "block.z is 128"),
        ({"shared_mem_bytes": 65537}, "gfx942", "shared_mem_bytes is 65537"),
        ({"workspace_bytes": -1}, "cpu", "workspace_bytes is -1"),
        ({"args_signature": [pointer("y"), scalar("{n}", "u32", -1)]}, "cpu", '"{n}" is -1, which does not fit u32'),
        ({"args_signature": [pointer("y"), scalar("n", "f32", 1e39)]}, "cpu", "does not fit f32"),
        ({"args_signature": [pointer("y"), scalar("n", "f32", "$neg.relu_lower_clip")]}, "cpu", '"n" is unknown'),
        ({"args_signature": [pointer("y"), scalar("n", "i32", "$x.dims", length=1)]}, "cpu", "does not fit i32[1]"),
        ({"args_signature": [pointer("y"), scalar("n", "i32", [1, 2**31], length=2)]}, "cpu", "does not fit i32[2]"),
    ],
)
def test_a_launch_must_fit_the_device_and_its_types(engine, launch, device, reason):
    engine.udd |= launch
    assert engine.selected(device=device) == []
    assert reason in engine.reasons(device=device)


def test_limits_are_those_of_each_kernel_and_device(engine):
    engine.udd |= {"grid": {"x": {"/": [2**25, 2]}}, "shared_mem_bytes": {"*": ["$kernel.block", 512]}}
    assert engine.selected(device="sm_90") == BOTH
    assert engine.selected(device="gfx942") == ["b64"]


def test_an_empty_output_launches_nothing(engine):
    engine.udd["workspace_bytes"] = 64
    library, empty = engine.library(), np.zeros((0, 3), np.float32)
    best = library.select(negation((0, 3)), max_workspace=0).best
    assert (best.recipe().launches, best.workspace_bytes) == ((), 0)
    library.plan(negation((0, 3))).execute({"x": empty, "y": empty.copy()})


def test_the_workspace_cap_filters(engine):
    engine.udd["workspace_bytes"] = {"*": ["$kernel.block", "$x.rank"]}
    assert [each.workspace_bytes for each in engine.library().select(negation()).candidates] == [128, 512]
    assert engine.selected(max_workspace=128) == ["b64"]
    assert engine.selected(max_workspace=0) == []
    assert engine.reasons(max_workspace=128) == "it needs 512 bytes of workspace, and the cap is 128   (b256)"


def test_knobs_offer_what_this_graphs_catalog_has(engine):
    engine.kernels += [engine.kernel("half", block=128, dtype="HALF"), engine.kernel("b1", block=1)]
    library = engine.library()
    assert library.select(negation(dtype="HALF")).knobs == {"block": Knob(128, (128,))}
    narrowed = library.select(negation(), knobs={"block": 256})
    assert (names(narrowed), narrowed.knobs) == (["b256"], {"block": Knob(64, (1, 64, 256))})
    assert names(library.select(negation(), knobs={"block": 1})) == ["b1"]
    assert not library.select(negation(), knobs={"block": True})
    assert "the knob block is set to 128, of [1, 64, 256]" in engine.reasons(knobs={"block": 128})
    with pytest.raises(UkdError, match='no engine has a knob "blok"; did you mean "block"'):
        library.select(negation(), knobs={"blok": 1})


def test_an_engine_without_the_knob_declines(engine, tmp_path):
    other = Authored(tmp_path / "other", "test:other")
    other.ued["knobs"], other.kmd["fields"][1]["tuning"] = [], True
    selection = Library(other.write(), engine.write(), builtin=False).select(negation(), knobs={"block": 64})
    assert [each.engine for each in selection.candidates] == ["test:neg"]
    assert selection.declined[0].reason == 'the engine has no knob "block"'


def test_a_run_time_knob_reaches_the_criteria_the_launch_and_the_reference(engine):
    engine.ued["knobs"].append({"name": "clip", "sets": "$neg.relu_lower_clip", "range": [0, 1]})
    engine.clauses.append({"<": ["$neg.relu_lower_clip", 0.75]})
    engine.udd["args_signature"].append(scalar("clip", "f32", "$neg.relu_lower_clip"))
    library = engine.library()
    assert not library.select(negation())
    assert not library.select(negation(), knobs={"clip": 1})
    selection = library.select(negation(), knobs={"clip": 0.5})
    assert selection.knobs["clip"] == Knob(0.5, range=(0, 1))
    assert selection.best.recipe().launches[0].arguments[-1] == Scalar("clip", "f32", 0.5)
    assert selection.best.recipe().graph.nodes[0].attributes["relu_lower_clip"] == 0.5
    for value in (1.5, math.nan, True, "0.5"):
        with pytest.raises(UkdError, match='the knob "clip" takes a number from 0 to 1'):
            library.select(negation(), knobs={"clip": value})


def test_a_recipe_holds_every_kind_of_define_and_argument(engine):
    engine.umd |= {"nodes": [NODE | {"operands": {"in_0": "$x", "in_1": "$c?", "in_2": "$z?"}}], "sdk_version": "1.2"}
    engine.ued["defines"] = {"A": "engine", "B": "engine", "C": "engine", "PACKED": "$x.packed", "GONE": "$z.rank"}
    engine.kdp["defines"] = {"B": "pack", "C": "pack", "DIMS": "$x.dims", "T": "$x.dtype", "HALF": 0.5}
    engine.kernels[0]["kernel_source"]["build"] = {"defines": {"C": "$kernel.block"}}
    engine.udd["args_signature"] = [
        pointer("y") | {"in_place": ["$x", "$z"]},
        pointer("z"),
        {"name": "c", "kind": "scalar", "type": "i32", "source": {"from": "tensor", "ref": "$c"}},
        {"name": "d", "kind": "scalar", "type": "u32", "source": {"from": "dim", "ref": "$x", "axis": -1}},
        {"name": "s", "kind": "scalar", "type": "f32", "source": {"from": "stride", "ref": "$x", "axis": 0}},
        scalar("dims", "i64", "$x.dims", length=4),
        scalar("flag", "i32", "$x.packed"),
    ]
    builder = GraphBuilder("constant")
    builder.output(builder.pointwise("NEG", builder.tensor("x", (4, 6)), builder.tensor("c", (1,))), "y")
    graph = with_tensor(builder.build(), "c", value_type="Float32Value", value=3.0)
    recipe = engine.library().select(graph).best.recipe()
    defines = {"A": "engine", "B": "pack", "C": 64, "PACKED": True, "DIMS": (4, 6), "T": "FLOAT", "HALF": 0.5}
    assert dict(recipe.launches[0].code.defines) == defines
    assert recipe.in_place == {(2, 0)}
    assert recipe.launches[0].arguments == (
        Pointer("y", 2),
        Pointer("z", None),
        Scalar("c", "i32", 3),
        Scalar("d", "u32", 6),
        Scalar("s", "f32", 6.0),
        Scalar("dims", "i64", (4, 6, 0, 0)),
        Scalar("flag", "i32", 1),
    )
    by_value = engine.library().select(with_tensor(graph, "c", is_runtime_pass_by_value=True)).best.recipe()
    assert by_value.launches[0].arguments[2] == RuntimeScalar("c", "i32", 1)
    assert "does not fit i32" in engine.reasons(with_tensor(graph, "c", value=0.5))
    assert "is neither a constant nor passed by value" in engine.reasons(builder.build())


def test_launches_run_in_order_over_one_workspace(engine):
    def launch(name, arguments, **more):
        shape = {key: engine.udd[key] for key in ("grid", "block")}
        return {"name": name, **shape, "args_signature": [*arguments, engine.udd["args_signature"][2]], **more}

    scratch = {"name": "scratch", "kind": "workspace"}
    launches = [
        launch("out", [pointer("x"), scratch]),
        launch("again", [scratch, scratch], when={"==": ["$kernel.block", 64]}),
        launch("back", [scratch, pointer("y")]),
    ]
    engine.udd = engine.descriptor("udd", launches=launches, workspace_bytes={"*": ["$x.numel", 4]})
    assert 'the pack\'s UDD needs "sources" with out, again, back' in engine.errors()
    for kernel in engine.kernels:
        kernel["sources"] = dict.fromkeys(("out", "again", "back"), kernel.pop("kernel_source"))
    x, y = np.arange(24, dtype=np.float32).reshape(4, 6), np.empty((4, 6), np.float32)
    for block, expected in ((64, -x), (256, x)):
        engine.library().plan(negation(), knobs={"block": block}).execute({"x": x, "y": y})
        np.testing.assert_array_equal(y, expected)


def test_a_kernel_that_only_hipdnn_can_launch_is_ranked_but_not_planned(engine):
    engine.kernels[0]["kernel_source"] = {"kind": "kpack", "library": "a.kpack", "toc_key": "k"}
    assert engine.selected() == BOTH
    with pytest.raises(UkdError, match="b64 cannot be launched here"):
        engine.library().plan(negation())


def test_a_kernel_that_fails_to_compile_is_an_error_not_a_move_to_the_next(engine):
    engine.source = "#if BROKEN\nnonsense\n#endif" + engine.source
    engine.kernels[0]["kernel_source"]["build"] = {"defines": {"BROKEN": 1}}
    with pytest.raises(UkdError, match=r"neg\.hip:2"):
        engine.library().plan(negation())


def test_the_cache_tells_apart_all_that_a_verdict_depends_on(engine):
    engine.clauses += ["$x.packed", {"!=": ["$device.arch", "gfx942"]}]
    library, packed = engine.library(cache_size=4), negation()
    first = library.select(packed.to_bytes())
    assert library.select(packed.to_bytes()) is first
    assert library.select(packed) is library.select(negation())
    assert not library.select(negation(strides=(12, 1)))
    assert not library.select(packed, device="gfx942")
    assert names(library.select(packed, knobs={"block": 256})) == ["b256"]
    assert library.select(packed.to_bytes()) is not first


def test_a_running_library_picks_up_changes_and_old_plans_keep_working(engine, tmp_path):
    engine.write()
    library = Library(tmp_path, builtin=False)
    plan = library.plan(negation())
    engine.clauses.append({"==": ["$x.rank", 3]})
    engine.write()
    library.reload()
    assert not library.select(negation())
    other = Authored(tmp_path / "other", "test:other").write()
    library.reload()
    assert library.select(negation()).best.engine == "test:other"
    (other / "neg.kdp.json").unlink()
    library.reload()
    assert not library.select(negation())
    del library
    gc.collect()
    x, y = np.ones((4, 6), np.float32), np.empty((4, 6), np.float32)
    plan.execute({"x": x, "y": y})
    np.testing.assert_array_equal(y, -x)


def test_eight_threads_under_constant_eviction_and_reloading(engine):
    engine.clauses.append({"<=": ["$kernel.block", {"*": ["$x.numel", 64]}]})
    library = engine.library(cache_size=2)

    def work(thread):
        for step in range(40):
            size = 1 + (thread + step) % 7
            if (thread, step % 8) == (0, 0):
                library.reload()
            selection = library.select(negation((size,)))
            assert (names(selection), len(selection.declined)) == ((BOTH, 0) if size >= 4 else (["b64"], 1))
            x, y = np.full(size, thread + step, np.float32), np.empty(size, np.float32)
            library.plan(negation((size,))).execute({"x": x, "y": y})
            np.testing.assert_array_equal(y, -x)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@pytest.fixture(scope="module")
def many_kernels(tmp_path_factory):
    engine = Authored(tmp_path_factory.mktemp("many"))
    engine.kmd["fields"] += [{"name": "m", "type": "int"}, {"name": "n", "type": "int"}]
    variants = {"block": [32, 512, 2048], "m": list(range(7)), "n": [1, 2, 3, 8], "dtype": ["FLOAT", "HALF"]}
    engine.kernels[:] = [engine.kernel("k") | {"variants": variants}]
    engine.kdp["let"] = {"area": {"*": ["$kernel.m", "$kernel.n"]}}
    engine.clauses += [{"divisible": ["$x.dims[0]", "$kernel.m"]}, {"<=": ["$let.area", "$x.dims[1]"]}]
    return engine.library()


@settings(max_examples=30)
@given(st.integers(1, 12), st.integers(1, 30), st.sampled_from(["FLOAT", "HALF", "BFLOAT16"]))
def test_each_kernel_is_offered_as_plain_python_would_or_else_explained(many_kernels, rows, columns, dtype):
    def applies(block, m, n, **more):
        return more["dtype"] == dtype and block <= 1024 and m and rows % m == 0 and m * n <= columns

    kernels = many_kernels.engines[0].packs[0].kernels
    selection = many_kernels.select(negation((rows, columns), dtype))
    assert names(selection) == [kernel.name for kernel in kernels if applies(**kernel.metadata)]
    explained = [kernel.name for each in selection.declined for kernel in each.kernels]
    assert sorted(explained + names(selection)) == sorted(kernel.name for kernel in kernels)


def test_a_path_is_not_taken_for_a_graph():
    with pytest.raises(TypeError, match=r"expected a Graph, from Graph.load\(\) .* not str"):
        Library(builtin=False).select("graph.json")


def test_knobs_may_be_numpy_numbers_in_any_mapping(engine):
    class Settings(UserDict):
        __repr__ = object.__repr__

    library, knobs = engine.library(), Settings()
    for block in (256, 64):
        knobs["block"] = np.int64(block)
        assert names(library.select(negation(), knobs=knobs)) == [f"b{block}"]
    assert not library.select(negation(), knobs={"block": np.array([64, 256])})
    relu = Library().select(negation(operation="RELU_FWD"), knobs={"negative_slope": np.float32(0.25)})
    assert relu.knobs["negative_slope"].default == 0.25


def test_an_alignment_never_excuses_a_split_element(engine):
    engine.umd["sdk_version"] = "1.3"
    plan, memory = engine.library().plan(negation((4,), alignment=6)), np.zeros(32, np.uint8)
    x = memory[(6 - memory.ctypes.data) % 12 :][:16].view(np.float32)
    with pytest.raises(UkdError, match="is aligned to 2 bytes; the plan needs 12"):
        plan.execute({"x": x, "y": np.zeros(4, np.float32)})


def test_a_value_with_no_element_is_declined():
    builder = GraphBuilder()
    builder.output(builder.add(builder.tensor("a", (0,)), builder.tensor("b", (0,))), "y")
    selection = Library().select(with_tensor(builder.build(), "b", is_runtime_pass_by_value=True), "cpu")
    assert not selection
    assert any("is passed by value, and has no element" in each.reason for each in selection.declined)


def with_a_kernel_for_each_size(engine, count):
    engine.kmd["fields"][2:] = [{"name": "size", "type": "int"}]
    engine.clauses[3:] = [{"divisible": ["$kernel.size", "$y.numel"]}]
    engine.kernels[:] = [engine.kernel("sized") | {"variants": {"block": [64, 2048], "size": [*range(1, count + 1)]}}]
    return engine.library()


def test_kernels_that_all_differ_are_filtered_and_explained(engine):
    selection = with_a_kernel_for_each_size(engine, 1100).select(negation((100,)), "sm_90")
    found = sorted((each.metadata["block"], each.metadata["size"]) for each in selection.candidates)
    assert found == [(64, size) for size in range(100, 1101, 100)]
    assert sum(len(each.kernels) for each in selection.declined) == 2200 - len(found)


def test_memory_grows_in_step_with_kernels_that_all_differ(engine):
    peaks = []
    for count in (2000, 8000):
        library = with_a_kernel_for_each_size(engine, count)
        tracemalloc.start()
        assert library.select(negation((1000,)), "sm_90")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 5 * peaks[0]


@pytest.mark.parametrize("rows", [(2, 3), (3, 2)])
def test_a_clause_about_the_first_node_is_tried_on_each_node_that_could_be_it(engine, rows):
    engine.umd["nodes"] = [
        {"kind": "op", "id": f"m{y}", "op": "matmul", "operands": {"a": f"${x}", "b": "$w"}, "results": {"c": f"${y}"}}
        for x, y in ("xy", "uv")
    ]
    engine.clauses[:2] = [{"==": ["$graph.node_count", 2]}, {"==": ["$x.dims[0]", 3]}]
    engine.udd["args_signature"] = list(map(pointer, "xywuv"))
    builder = GraphBuilder()
    w = builder.tensor("w", (4, 4))
    for count in rows:
        builder.output(builder.matmul(builder.tensor(f"x{count}", (count, 4)), w), f"y{count}")
    assert engine.selected(builder.build()) == BOTH
