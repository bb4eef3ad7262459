"""Which regions are taken, and that the model still computes the same. The reference stands in for the kernels."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from ingestor.pytorch import report
from tests.ingestor.pytorch.engines import CONV, CONV_BIAS_RELU, MATMUL, node, pointwise, write_engine

pytestmark = pytest.mark.usefixtures("no_grad")

NORM = "_native_batch_norm_legit_no_training"
LINEAR = [MATMUL, pointwise("ADD", "biased", "product", "bias")]


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def taken():
    return [" ".join(region.ops) for region in report().taken]


def conv_norm(**options):
    model = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3, **options)).eval()
    for tensor in (*model[1].parameters(), model[1].running_mean, model[1].running_var):
        tensor.data.uniform_(0.5, 2)
    return model


def agree(compiled, model, *inputs, **options):
    result, wanted = compiled(model, **options)(*inputs), model(*inputs)
    assert_close(result, wanted, check_stride=True, rtol=1e-4, atol=1e-4)


def test_a_tail_takes_live_norm_parameters_and_ends_at_a_value_with_another_user(compiled, launches):
    block = conv_norm()

    def model(x):
        y = F.hardswish(block(x) + x)
        return y, y.sigmoid()

    agree(compiled, model, torch.randn(1, 3, 4, 4), builtin="always")
    assert taken() == [f"convolution {NORM} add hardswish"]
    assert "batchnorm_inference_variance_ext" in [each.op for each in launches[0].graph.nodes]


def test_a_norm_is_folded_for_a_pack_without_one_and_is_never_stale(compiled, tmp_path):
    write_engine(tmp_path, "fused", *CONV_BIAS_RELU)
    model, x = nn.Sequential(conv_norm(), nn.ReLU(), nn.Tanh()), torch.randn(1, 3, 4, 4)
    run = compiled(model)
    assert_close(run(x), model(x))
    for tensor in (*model.parameters(), model[0][1].running_var):
        tensor.data.copy_(torch.rand_like(tensor))
    assert_close(run(x), model(x))
    assert taken() == [f"convolution {NORM} relu"]


def test_a_bare_op_leaves_its_bias_to_inductor(compiled, tmp_path):
    write_engine(tmp_path, "conv", CONV)
    write_engine(tmp_path, "matmul", MATMUL)
    agree(compiled, nn.Sequential(nn.Conv1d(2, 3, 2), nn.ReLU(), nn.Linear(4, 5)), torch.randn(2, 2, 5))
    assert taken() == ["convolution", "addmm"]


def test_batch_norm_is_offered_with_an_inverse_variance_and_with_ones_for_a_missing_scale(compiled, tmp_path):
    edges = {name: name for name in ("x", "mean", "inv_variance", "scale", "bias")}
    write_engine(tmp_path, "norm", node("batchnorm_inference", {"y": "y"}, **edges))
    agree(compiled, conv_norm(affine=False), torch.randn(1, 3, 4, 4))
    assert taken() == [NORM]


def test_views_between_two_linear_layers_and_around_a_residual_are_strides(compiled, tmp_path, launches):
    second = [node("matmul", {"c": "second"}, a="hidden", b="w2"), pointwise("MUL", "scaled", "second", "gamma")]
    write_engine(
        tmp_path,
        "mlp",
        *LINEAR,
        pointwise("GELU_FWD", "hidden", "biased"),
        *second,
        pointwise("ADD", "y", "scaled", "skip"),
    )
    up, down, gamma = nn.Linear(3, 8), nn.Linear(8, 3, bias=False), torch.randn(3, 1, 1)

    def model(x):
        return gamma * down(F.gelu(up(x.permute(0, 2, 3, 1)))).permute(0, 3, 1, 2) + x

    agree(compiled, model, torch.randn(2, 3, 3, 3).contiguous(memory_format=torch.channels_last))
    assert taken() == ["addmm gelu mm mul add"]
    assert {each.name: each.strides for each in launches[0].graph.inputs}["b"] == (1, 3)


def test_two_products_of_one_input_join_in_a_gated_unit(compiled, tmp_path):
    gate = [MATMUL, pointwise("SWISH_FWD", "gate", "product"), node("matmul", {"c": "up"}, a="a", b="b2")]
    write_engine(tmp_path, "gated", *gate, pointwise("MUL", "y", "gate", "up"))
    gate, up = nn.Linear(4, 6, bias=False), nn.Linear(4, 6, bias=False)
    agree(compiled, lambda x: F.silu(gate(x)) * up(x), torch.randn(2, 3, 4))
    assert taken() == ["mm silu mm mul"]


def test_an_operand_that_depends_on_the_region_keeps_it_short(compiled, tmp_path):
    write_engine(tmp_path, "with_add", *LINEAR)
    write_engine(tmp_path, "matmul", MATMUL)

    def model(a, b):
        product = a @ b
        return product + product.cumsum(0)

    agree(compiled, model, torch.randn(3, 4), torch.randn(4, 5))
    assert taken() == ["mm"]


def test_an_input_that_is_overwritten_is_read_first(compiled, tmp_path):
    write_engine(tmp_path, "with_add", *LINEAR)

    def model(a, b):
        product = a @ b
        a.mul_(2)
        return product + a

    a, b = torch.randn(3, 3), torch.randn(3, 3)
    same = a.clone()
    assert_close((compiled(model)(a, b), a), (model(same, b), same))
    assert taken() == ["mm add"]


def test_an_authors_pointwise_engine_comes_before_a_built_in_tail(compiled, tmp_path):
    write_engine(tmp_path, "tanh", pointwise("TANH_FWD", "y", "x"))
    agree(compiled, nn.Sequential(nn.Conv2d(3, 3, 1), nn.ReLU(), nn.Tanh()), torch.randn(1, 3, 2, 2), builtin="always")
    assert [(each.ops, each.engine) for each in report().taken] == [
        (("convolution", "relu"), "ukd:conv_fwd"),
        (("tanh",), "test:tanh"),
    ]


def test_rms_norm_is_found_in_the_ops_that_it_is_made_of(compiled, tmp_path):
    write_engine(tmp_path, "rms", node("rms_norm", {"y": "y"}, x="x", scale="scale", epsilon="epsilon"))
    weight = torch.randn(8).bfloat16()

    def model(x):
        wide = x.float()
        by_hand = weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
        over_rows = weight * (x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-6))
        return by_hand, F.rms_norm(x, [8], weight), over_rows

    x = torch.randn(8, 8).bfloat16()
    assert_close(compiled(model)(x), model(x), rtol=0.03, atol=0.01)
    assert [[each.dtype for each in region.graph.outputs] for region in report().taken] == [["BFLOAT16"]] * 2


@pytest.mark.parametrize("norm_first", [False, True])
def test_pytorchs_fused_transformer_layers_are_opened(compiled, tmp_path, norm_first):
    write_engine(tmp_path, "attention", node("sdpa_fwd", {"o": "o"}, q="q", k="k", v="v"))
    layer = nn.TransformerEncoderLayer(
        8, 2, 4, activation="gelu" if norm_first else "relu", batch_first=True, norm_first=norm_first
    ).eval()
    for tensor in layer.parameters():
        tensor.normal_()

    def model(x, padding):
        return layer.self_attn(x, x, x, padding, need_weights=False)[0].contiguous(), layer(
            layer(x), src_key_padding_mask=padding
        )

    agree(compiled, model, torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False] * 3]))
    assert len(taken()) == 1
    assert sum("attn_mask" in region.reason for region in report().declined) == 2


def test_training_uses_engines_in_both_passes(compiled, tmp_path):
    write_engine(tmp_path, "fused", *CONV_BIAS_RELU)
    write_engine(tmp_path, "filter", node("convolution_bwd_filter", {"dw": "dw"}, x="x", dy="dy"))
    statistics = {"y": "y", "mean": "mean", "inv_variance": "inverse"}
    write_engine(tmp_path, "norm", node("layernorm", statistics, x="x", scale="scale", bias="bias", epsilon="epsilon"))
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.ReLU(), nn.BatchNorm2d(3), nn.LayerNorm(3), nn.GELU())
    x = torch.randn(2, 2, 4, 4, requires_grad=True)
    with torch.enable_grad():
        ours, theirs = (
            torch.autograd.grad(run(x).square().sum(), [x, *model.parameters()]) for run in (compiled(model), model)
        )
    assert_close(ours, theirs, rtol=1e-3, atol=1e-3)
    assert taken() == ["convolution relu", "native_layer_norm", "convolution_backward"]


def test_autocast_decides_the_types(compiled, tmp_path, launches):
    write_engine(tmp_path, "fused", *CONV_BIAS_RELU)
    model, x = nn.Sequential(nn.Conv2d(2, 3, 1), nn.ReLU()), torch.randn(1, 2, 3, 3)
    with torch.autocast("cpu"):
        assert_close(compiled(model)(x), model(x))
    assert {each.dtype for each in (*launches[0].graph.inputs, *launches[0].graph.outputs)} == {"BFLOAT16"}


def test_tf32_follows_the_flags_of_the_device_after_compiling(compiled, tmp_path, launches, request):
    write_engine(tmp_path, "conv", CONV, relaxations=["tf32"])
    write_engine(tmp_path, "matmul", MATMUL, relaxations=["tf32"])
    run, flags = compiled(lambda x, w: F.conv1d(x, w)[0] @ w[0]), torch.backends.mkldnn
    request.addfinalizer(lambda: [setattr(each, "fp32_precision", "none") for each in (flags.conv, flags.matmul)])

    def engines():
        launches.clear()
        run(torch.randn(1, 2, 3), torch.randn(2, 2, 2))
        return [recipe.engine for recipe in launches]

    assert torch.backends.cudnn.allow_tf32 and engines() == []
    flags.matmul.fp32_precision = "tf32"
    assert engines() == ["test:matmul"]
    flags.conv.fp32_precision = "tf32"
    assert engines() == ["test:conv", "test:matmul"]


def test_each_dynamic_shape_gets_its_own_choice(compiled, tmp_path, launches, graphs):
    write_engine(tmp_path, "few", *LINEAR, criteria=["= $a.dims[0] <= 4"])
    write_engine(tmp_path, "many", *LINEAR, criteria=["= $a.dims[0] >= 40"])
    model = nn.Linear(3, 5)
    run = compiled(model, dynamic=True)
    for rows in 7, 2, 20, 9:
        x = torch.randn(2, rows, 3)
        assert_close(run(x), model(x))
    assert len(graphs) == 1
    assert [recipe.engine for recipe in launches] == ["test:few", "test:many"]
    assert "no pack accepts it" in str(report())


def test_reading_a_dynamic_size_does_not_end_a_region(compiled, tmp_path, graphs):
    write_engine(tmp_path, "fused", *CONV_BIAS_RELU)
    conv = nn.Conv2d(3, 4, 3, 2)
    agree(compiled, lambda x: conv(x).relu().flatten(2), torch.randn(2, 3, 9, 11), dynamic=True)
    assert taken() == ["convolution relu"]
    assert "convolution" not in graphs[0].code


def test_the_layout_that_a_pack_needs_is_supplied(compiled, tmp_path, launches):
    write_engine(tmp_path, "conv", CONV, criteria=["= has_layout($x, 'nhwc') and has_layout($sum, 'nhwc')"])
    agree(compiled, nn.Conv2d(2, 3, 2, bias=False), torch.randn(2, 2, 4, 4))
    assert len(launches) == 1


def test_what_is_not_taken_is_decomposed_as_inductor_would(compiled, graphs):
    def model(x, flag):
        return torch.cond(flag, F.silu, F.gelu, (F.layer_norm(x, [3]),))

    agree(compiled, model, torch.randn(2, 3), torch.tensor(True))
    ops = {str(each.target) for module in graphs[0].modules() for each in module.graph.nodes}
    assert "aten.erf.default" in ops
    assert not ops & {"aten.silu.default", "aten.gelu.default", "aten.native_layer_norm.default"}


def test_the_operator_passes_opcheck(compiled, tmp_path, graphs):
    write_engine(tmp_path, "matmul", MATMUL)
    inputs = [torch.randn(3, 4), torch.randn(4, 5)]
    compiled(lambda a, b: a @ b)(*inputs)
    (call,) = graphs[0].graph.find_nodes(op="call_function", target=torch.ops.ukd.region.default)
    torch.library.opcheck(torch.ops.ukd.region.default, (inputs, call.args[1]))


def test_a_cast_that_truncates_is_no_part_of_rms_norm(compiled, tmp_path):
    write_engine(tmp_path, "rms", node("rms_norm", {"y": "y"}, x="x", scale="scale", epsilon="epsilon"))

    def model(x, weight):
        return (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)).int() * weight

    agree(compiled, model, torch.randn(2, 8), torch.randn(8))


def test_a_view_that_changes_type_promotion_ends_a_region(compiled, tmp_path):
    write_engine(tmp_path, "fused", pointwise("EXP", "power", "x"), pointwise("ADD", "y", "power", "other"))
    agree(compiled, lambda x, other: x.exp().view(1) + other, torch.zeros(()).half(), torch.ones(()))
