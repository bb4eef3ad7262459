"""`torch.compile(backend="ukd")` on whole networks, against eager PyTorch in float."""

from copy import deepcopy

import pytest

from tests.conftest import REPOSITORY

EXAMPLES = [REPOSITORY / "examples" / name for name in ("flash_attention", "rms_norm")]


@pytest.fixture
def torch(gpu):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    yield torch
    torch.compiler.reset()


def compiled(torch, model, dynamic=None, **options):
    from ingestor.pytorch import backend

    return torch.compile(model, backend=backend, dynamic=dynamic, options=options)


def taken():
    from ingestor.pytorch import report

    return report().taken


def error(result, wanted):
    return float((result.float() - wanted).norm() / wanted.norm())


def assert_as_close_as_eager(torch, run, model, x):
    """The error from exact float is no more than twice that of eager PyTorch in the same types."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        wanted = deepcopy(model).float()(x.float())
    result, eager = run(x), model(x)
    assert result.stride() == eager.stride()
    assert error(result, wanted) <= 2 * error(eager, wanted) + (1e-3 if x.itemsize == 4 else 0)


def lively(torch, model):
    """The model for inference, with norms that have real statistics and layer scales that hide nothing."""
    for name, tensor in model.named_parameters():
        if "layer_scale" in name:
            tensor.data.fill_(0.5)
    with torch.no_grad():
        model.cuda().train()(torch.randn(8, 3, 64, 64, device="cuda"))
    return model.eval()


def small_network(torch):
    nn = torch.nn

    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = nn.Conv2d(32, 16, 1), nn.Conv2d(32, 16, 3, padding=1)

        def forward(self, x):
            return torch.cat([self.left(x).relu(), self.right(x).relu()], 1)

    layers = nn.Conv2d(3, 32, 3, bias=False), nn.BatchNorm2d(32), nn.SiLU(), Branches(), nn.Conv2d(32, 8, 3)
    return lively(torch, nn.Sequential(*layers))


def transformer(torch):
    nn, functional = torch.nn, torch.nn.functional

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.RMSNorm(256), nn.RMSNorm(256)
            self.qkv, self.out = nn.Linear(256, 768), nn.Linear(256, 256)
            self.mlp = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256))

        def forward(self, x):
            q, k, v = self.qkv(self.first(x)).unflatten(-1, (3, 4, 64)).permute(2, 0, 3, 1, 4)
            x = x + self.out(
                functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
            )
            return x + self.mlp(self.second(x))

    return nn.Sequential(Block(), Block()).cuda().bfloat16()


@pytest.mark.parametrize(
    ("name", "dtype", "layout", "freezing", "convolutions"),
    [
        ("resnet50", "float16", "contiguous_format", False, 53),
        ("mobilenet_v2", "float32", "channels_last", True, 52),
        ("convnext_tiny", "bfloat16", "channels_last", False, 22),
    ],
)
def test_network(torch, name, dtype, layout, freezing, convolutions):
    model = lively(torch, getattr(pytest.importorskip("torchvision").models, name)())
    form = {"dtype": getattr(torch, dtype), "memory_format": getattr(torch, layout)}
    model, x = model.to(**form), torch.randn(4, 3, 224, 224, device="cuda").to(**form)
    with torch.no_grad(), torch._inductor.config.patch(freezing=freezing):
        assert_as_close_as_eager(torch, compiled(torch, model, builtin="always"), model, x)
    assert len(taken()) == convolutions


def test_transformer_uses_the_example_engines_for_any_length(torch):
    model = transformer(torch)
    run = compiled(torch, model, dynamic=True, descriptors=EXAMPLES)
    with torch.no_grad():
        for length in 128, 77:
            assert_as_close_as_eager(torch, run, model, torch.randn(2, length, 256, device="cuda").bfloat16())
    assert [each.engine for each in taken()] == ["example:rms_norm", "example:flash_attention", "example:rms_norm"] * 2
    assert all(len(each.choices) == 2 and all(each.choices.values()) for each in taken())


@pytest.mark.parametrize("name", ["transformer", "convolutions"])
def test_training_gives_the_gradients_of_eager(torch, name):
    if name == "transformer":
        model, x, count = transformer(torch), torch.randn(2, 128, 256, device="cuda").bfloat16(), 6
    else:
        model, x, count = small_network(torch).train(), torch.randn(4, 3, 16, 16, device="cuda"), 4

    def gradients(run, model, x):
        found = torch.autograd.grad(run(x).float().square().mean(), [*model.parameters()])
        return torch.cat([each.flatten() for each in found])

    exact = deepcopy(model).float()
    wanted, eager = gradients(exact, exact, x.float()), gradients(model, model, x)
    result = gradients(compiled(torch, model, descriptors=EXAMPLES, builtin="always"), model, x)
    assert error(result, wanted) <= 2 * error(eager, wanted) + 2e-3
    assert len(taken()) == count


def test_replayed_graphs_see_changed_weights(torch):
    model = small_network(torch).half()
    run = compiled(torch, model, builtin="always", mode="reduce-overhead")
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    with torch.no_grad():
        for _ in range(4):
            assert_as_close_as_eager(torch, run, model, torch.randn(2, 3, 16, 16, device="cuda").half())
            for tensor in model[0].weight, model[1].running_var:
                tensor.data.copy_(torch.rand_like(tensor))
    assert len(taken()) == 4 and torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


def test_tf32_can_be_turned_off_after_compiling(torch):
    model, x = small_network(torch), torch.randn(8, 3, 32, 32, device="cuda")
    run = compiled(torch, model, builtin="always")
    with torch.no_grad():
        assert error(run(x), deepcopy(model).double()(x.double())) < 3e-3
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            assert error(run(x), deepcopy(model).double()(x.double())) < 2e-6


@pytest.mark.parametrize(("options", "how"), [({}, "estimated"), ({"measure": 2}, "measured")])
def test_a_built_in_engine_is_taken_only_if_it_is_faster(torch, gpu, options, how):
    from ingestor.pytorch import report
    from ingestor.pytorch.costs import RATES

    if how == "estimated" and gpu.target.arch not in RATES:
        pytest.skip("this arch has no estimates")
    model = small_network(torch).half()
    with torch.no_grad():
        assert_as_close_as_eager(
            torch, compiled(torch, model, **options), model, torch.randn(2, 3, 16, 16).cuda().half()
        )
    convolutions = [each for each in report().regions if each.ops[0] == "convolution"]
    assert len(convolutions) == 4
    for region in convolutions:
        words = region.reason.split()
        ours, theirs = float(words[2]), float(words[5])
        assert words[0] == how and (ours <= theirs if region.taken else ours >= theirs)


@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_backward_passes_get_what_pytorchs_own_kernels_would(torch, tmp_path, monkeypatch, kernel):
    """No engine ships for these, so the reference stands in. It reads the statistics that PyTorch's kernels saved."""
    from torch.nn import attention, functional

    from ingestor.pytorch.launching import Launcher
    from tests.ingestor.pytorch.engines import run_reference, write_training_engines

    def run_plan(self, plan, places, *_):
        return lambda tensors, addresses: run_reference(plan.recipe().graph, places, tensors)

    def model(q, k, v, weight):
        q = functional.rms_norm(q, [64], weight, 1e-3)
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.1)

    monkeypatch.setattr("ingestor.pytorch.choosing.KernelChooser.start_compiling", lambda *_: [])
    monkeypatch.setattr("ingestor.pytorch.choosing.KernelChooser.plan", lambda _, kernel: kernel)
    monkeypatch.setattr(Launcher, "_run_plan", run_plan)
    write_training_engines(tmp_path)
    shapes = [(2, 2, 64, 64)] * 3 + [(64,)]
    inputs = [torch.randn(shape, device="cuda").half().requires_grad_() for shape in shapes]
    dy = torch.randn_like(inputs[0])
    run = compiled(torch, model, descriptors=[tmp_path / "sdpa_bwd", tmp_path / "rms_norm_bwd"])
    with attention.sdpa_kernel(getattr(attention.SDPBackend, kernel)):
        ours, theirs = (torch.autograd.grad(each(*inputs), inputs, dy) for each in (run, model))
    assert max(error(one, other.float()) for one, other in zip(ours, theirs, strict=True)) < 5e-3
    assert [each.engine for each in taken()] == ["test:sdpa_bwd", "test:rms_norm_bwd"]


def test_a_frozen_model_follows_load_state_dict(torch):
    model, x = small_network(torch).half(), torch.randn(2, 3, 16, 16, device="cuda").half()
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        run = compiled(torch, model, builtin="always")
        for _ in range(2):
            assert error(run(x), model(x).float()) < 5e-3
            model.load_state_dict(small_network(torch).state_dict())


def test_each_gpu_runs_its_own_regions(torch):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is only one GPU")
    first, second = small_network(torch), small_network(torch).to("cuda:1")

    def model(x):
        return first(x).to("cuda:1") + second(x.to("cuda:1"))

    x = torch.randn(2, 3, 16, 16, device="cuda:0")
    with torch.no_grad():
        assert error(compiled(torch, model, builtin="always")(x), model(x)) < 3e-3
    assert len(taken()) == 8
