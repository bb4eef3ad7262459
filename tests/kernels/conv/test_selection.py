"""What the engine accepts and declines. Nothing here is compiled."""

from statistics import geometric_mean

import pytest
from msgspec import structs

from benchmarks.conv import Contenders, Problem, replayed
from benchmarks.networks import Layer, layers_of
from ingestor import Library
from ingestor.archs import ARCHS
from ingestor.autotune.training import table_row
from ingestor.backends import find_target
from tests.conftest import REPOSITORY
from tests.kernels.conv.cases import CASES, LAST, SAME, Case
from umd.graph import Graph, GraphBuilder

LIBRARY = Library()
FUSED = Case((2, 8, 6, 6), (4, 4, 3, 3), conv=SAME).graph()
X, W, SUM, BIAS, BIASED, Y = range(6)


def families(graph, device="sm_90"):
    return {candidate.metadata["family"] for candidate in LIBRARY.select(graph, device=device).candidates}


def defines(candidate):
    return dict(candidate.recipe().launches[0].code.defines)


def with_tensors(*uids, **changes):
    tensors = {uid: structs.replace(each, **changes) if uid in uids else each for uid, each in FUSED.tensors.items()}
    return Graph("", tensors, FUSED.nodes)


def with_compute(index, dtype):
    nodes = [
        structs.replace(node, compute_data_type=dtype) if i == index else node for i, node in enumerate(FUSED.nodes)
    ]
    return Graph("", FUSED.tensors, tuple(nodes))


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        (with_tensors(SUM, BIASED, Y, dims=(2, 4, 5, 6)), "output_dims"),
        (with_tensors(BIASED, Y, dims=(2, 4, 6, 5)), "whose dims are not those of its operands"),
        (with_tensors(Y, dims=(2, 4, 6, 5)), "whose dims are not those of its operands"),
        (with_tensors(SUM, virtual=False), "virtual"),
        (with_tensors(BIASED, virtual=False), "virtual"),
        (with_tensors(X, dims=(2, 9, 6, 6)), "$let.groups"),
        (with_tensors(X, dims=(2, 12, 6, 6)), "divisible"),
        (with_tensors(W, dims=(4, 4, 3, 3, 1), strides=(36, 9, 3, 1, 1)), "$w.rank"),
        (with_tensors(W, dims=(4, 4, 0, 3)), "taps"),
        (with_tensors(X, W, dtype="DOUBLE"), "$x.dtype"),
        (with_tensors(W, dtype="HALF"), "$w.dtype"),
        (with_tensors(SUM, dtype="INT8"), "$sum.dtype"),
        (with_tensors(Y, dtype="INT8"), "$y.dtype"),
        (with_tensors(BIAS, dtype="INT32"), "which is INT32"),
        (with_tensors(BIAS, dims=(1, 2, 1, 1)), "whose dims do not fit"),
        (with_tensors(BIAS, dims=(1, 1, 4, 1, 1), strides=(4, 4, 1, 1, 1)), "whose dims do not fit"),
        (with_compute(0, "DOUBLE"), "compute_data_type"),
        (FUSED.with_attribute(0, "conv_mode", "UNSET"), "conv_mode"),
        (FUSED.with_attribute(0, "pre_padding", (-1, 1)), "pre_padding"),
        (FUSED.with_attribute(0, "post_padding", (1, 1, 1)), "post_padding"),
        (FUSED.with_attribute(0, "stride", (0, 1)), "stride"),
        (FUSED.with_attribute(0, "dilation", (1,)), "output_dims"),
        (FUSED.with_attribute(1, "operation", "NEG"), "NEG, which takes in_0"),
        (FUSED.with_attribute(2, "operation", "GEN_INDEX"), "cannot be a step"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_no_kernel_serves_is_declined(graph, reason):
    selection = LIBRARY.select(graph, device="cpu", engine="ukd:conv_fwd")
    assert not selection
    assert any(reason in each.reason for each in selection.declined), [each.reason for each in selection.declined]


def test_a_relu_before_the_bias_is_a_tail_like_any_other():
    builder = GraphBuilder()
    y = builder.relu(builder.conv(builder.tensor("x", (1, 2, 3)), builder.tensor("w", (2, 2, 1))))
    builder.output(builder.add(y, builder.tensor("bias", (2, 1))))
    assert LIBRARY.select(builder.build(), device="cpu")


def test_an_empty_output_launches_nothing():
    candidates = LIBRARY.select(Case((0, 3, 3, 3), (3, 3, 3, 3)).graph(), device="cpu").candidates
    assert {candidate.recipe().launches for candidate in candidates} == {()}


@pytest.mark.parametrize(
    ("x", "strides", "w"), [((63, 1, 3, 3), (9, 1, 3, 1), (8, 1, 3, 3)), ((32, 3, 1, 1), (3, 1, 3, 3), (8, 3, 1, 1))]
)
def test_strides_of_axes_of_size_one_change_nothing(x, strides, w):
    odd, packed = (LIBRARY.select(Case(x, w, layout=each).graph(), device="sm_90") for each in (strides, "contiguous"))
    assert list(map(defines, odd.candidates)) == list(map(defines, packed.candidates))
    assert "gemm" in families(odd.graph)


@pytest.mark.parametrize(("batch", "wide"), [(1, False), (4, True)])
def test_indices_widen_when_offsets_need_it(batch, wide):
    graph = Case((batch, 512, 1024, 1024), (8, 512, 1, 1), "HALF", LAST).graph()
    assert {defines(each)["WIDE_INDEX"] for each in LIBRARY.select(graph, device="sm_90").candidates} == {wide}


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
@pytest.mark.parametrize(
    "case",
    [
        Case((32768, 3, 14, 14), (1024, 3, 14, 14), conv={"stride": 14}),
        Case((75, 1, 572, 572), (1, 1, 51, 51)),
        Case((2, 1024, 1024, 1024), (4096, 1024, 1, 1), "HALF"),
    ],
)
def test_large_problems_have_launches_that_fit(arch, case):
    assert families(case.graph(), arch) > {"direct"}


@pytest.mark.parametrize(
    ("arch", "expected"),
    [
        ("gfx908", {"direct", "gemm"}),
        ("gfx942", {"direct", "mfma"}),
        ("gfx1030", {"direct", "gemm"}),
        ("gfx1151", {"direct", "wmma"}),
        ("gfx1201", {"direct", "wmma"}),
        ("sm_75", {"direct", "gemm"}),
        ("sm_89", {"direct", "mma", "sliced", "band"}),
        ("sm_90", {"direct", "mma", "sliced", "band", "tma"}),
    ],
)
def test_matrix_cores_are_used_where_they_exist(arch, expected):
    assert families(CASES["half 3x3 last"].graph(), arch) == expected


@pytest.mark.parametrize("arch", ["sm_90", "gfx942", "cpu"])
def test_winograd_is_offered_only_on_request_and_gemm_serves_all_that_it_does(arch):
    layers = layers_of(["resnet50", "vgg16"])
    graphs = [Problem("", layer, 8, "float").graph() for layer in layers] + [case.graph() for case in CASES.values()]
    served = [graph for graph in graphs if LIBRARY.select(graph, arch, {"family": "winograd"})]
    assert len(served) > 10
    for graph in served:
        assert "winograd" not in families(graph, arch)
        assert LIBRARY.select(graph, arch).best.metadata["family"] not in ("direct", "winograd")


@pytest.mark.parametrize("case", ["3x3 last", "half to float"])
@pytest.mark.parametrize("arch", ["sm_90", "gfx942", "gfx1100"])
def test_a_float_result_comes_from_matrix_cores_only_where_they_are_exact(arch, case):
    exact = {"mfma"} if (arch, case) == ("gfx942", "3x3 last") else set()
    assert families(CASES[case].graph(), arch) == {"direct", "gemm", *exact}


@pytest.mark.parametrize("arch", ARCHS)
def test_gemm_stands_aside_exactly_where_a_pack_has_the_arch_s_matrix_instruction(arch):
    tiled = families(CASES["half 3x3 last"].graph(), arch) - {"direct", "sliced", "band", "tma"}
    assert tiled == {find_target(arch).matrix_instruction or "gemm"}


@pytest.mark.parametrize(
    ("arch", "dtype"), [("gfx90a", "float"), ("gfx942", "float"), ("gfx950", "half"), ("gfx1201", "half")]
)
def test_amd_s_matrix_cores_lead_on_every_dense_layer(arch, dtype):
    dense = [layer for layer in layers_of(["resnet50", "mobilenetv2_100", "vgg16"]) if layer.groups == 1]
    picks = [
        LIBRARY.select(Problem("", layer, batch, dtype).graph(), arch).best for layer in dense for batch in (1, 32)
    ]
    assert {pick.metadata["family"] for pick in picks} - {"patch"} == {find_target(arch).matrix_instruction}


def test_costs_follow_a_target_s_published_rates():
    def cost(arch):
        return table_row(LIBRARY.select(FUSED, arch, {"block_size": 64}).best)["let.product_ps"]

    # An MI210's compute unit does 256 operations a cycle at 1.7 GHz, and an MI300X's at 2.1.
    assert cost("gfx90a") / cost("gfx942") == pytest.approx(2.1 / 1.7)
    assert cost("gfx1100") < cost("gfx942") < cost("sm_90") == cost("cpu")


def test_block_size_is_a_knob():
    best = LIBRARY.select(FUSED, device="gfx942", knobs={"block_size": 256}).best
    assert best.metadata["family"] == "direct"
    assert best.recipe().launches[0].block == (256, 1, 1)


@pytest.mark.parametrize(("arch", "launches"), [("sm_90", 1), ("sm_80", 2)])
def test_a_cluster_adds_its_own_splits(arch, launches):
    graph = Problem("", Layer(7, 2048, 512), 1, "half").graph()
    best = LIBRARY.select(graph, arch, {"family": "sliced", "split_to": 2}).best
    assert defines(best)["SPLITS"] > 1
    assert (len(best.recipe().launches), best.workspace_bytes > 0) == (launches, launches > 1)


def test_a_split_needs_a_workspace_and_a_cap_avoids_it():
    graph = Problem("", Layer(14, 512, 512, 3, 2), 1, "float").graph()
    best = LIBRARY.select(graph, device="sm_90").best
    assert [launch.code.entry for launch in best.recipe().launches] == ["conv_gemm", "conv_reduce"]
    assert best.workspace_bytes == 4 * defines(best)["SPLITS"] * graph.outputs[0].numel
    assert len(LIBRARY.select(graph, device="sm_90", max_workspace=0).best.recipe().launches) == 1


@pytest.mark.parametrize("arch", ["sm_90", "gfx1100", "gfx1250"])
def test_real_layers_get_a_short_catalog_led_by_a_fast_family(arch):
    for layer in layers_of(["resnet50", "convnext_tiny"]):
        for batch, dtype in ((1, "float"), (32, "half")):
            candidates = LIBRARY.select(Problem("", layer, batch, dtype).graph(), device=arch).candidates
            assert len(candidates) <= 25
            assert candidates[0].metadata["family"] != "direct"
            assert candidates[0].catalog.ranking.heuristic == (
                "ukd_conv_fwd-sm_90, trained" if arch == "sm_90" else "convolution by tile and wave fill"
            )


@pytest.mark.parametrize("name", ["3x3", "half 3x3 last", "depthwise last"])
def test_every_pack_gives_a_model_the_same_features(name):
    for candidate in LIBRARY.select(CASES[name].graph(), device="sm_90").candidates:
        row = table_row(candidate)
        assert 0 < row["let.tile_fill"] <= 1
        assert 0 < row["let.wave_fill"] <= 1
        assert (
            row["let.blocks"] * row["let.block_work"] * 2.25
            >= row["let.gemm_m"] * row["let.gemm_n"] * row["let.gemm_k"]
        )


def test_the_shipped_model_picks_well_on_stored_times_of_networks_that_it_never_saw():
    stored = replayed(REPOSITORY / "benchmarks" / "timings" / "networks_h100.csv.gz", Contenders())
    results = [result for result in stored if len(result.times) > 1]
    assert len(results) > 50
    assert geometric_mean(result.best / result.pick for result in results) > 0.95
