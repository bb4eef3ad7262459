"""The back end's options, its report, and real kernels in Inductor's own code."""

import tomllib
from collections import defaultdict
from math import inf

import pytest
import torch
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torch.testing import assert_close

from ingestor import Library
from ingestor.backends import CompileError
from ingestor.pytorch import backend, internals, report
from ingestor.pytorch.choosing import KernelChooser
from ingestor.pytorch.costs import RATES, Rates
from tests.conftest import REPOSITORY
from tests.ingestor.authoring import Authored
from tests.ingestor.pytorch.engines import CONV_BIAS_RELU, write_engine
from umd import Graph


def negate(x):
    return -x


def with_engine(engine, function=negate, **options):
    return torch.compile(function, backend=backend, options={"descriptors": [engine.write()], **options})


def test_the_entry_point_names_the_back_end():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    assert project["entry-points"]["torch_dynamo_backends"] == {"ukd": f"ingestor.pytorch:{backend.__name__}"}


def test_mode_and_other_options_reach_inductor(monkeypatch):
    seen = []
    monkeypatch.setattr(internals, "compile_fx", lambda module, *arguments: seen.append(arguments[2]) or module)
    torch.compile(negate, backend=backend, mode="reduce-overhead")(torch.ones(1))
    torch.compile(negate, backend=backend, options={"mode": "max-autotune", "builtin": "never", "dce": True})(
        torch.ones(1)
    )
    assert seen[0]["triton.cudagraphs"]
    assert seen[1]["max_autotune"] and seen[1]["dce"] and "builtin" not in seen[1]


def test_a_wrapper_in_cpp_leaves_all_to_inductor(monkeypatch):
    seen = []
    monkeypatch.setattr(
        internals, "compile_fx", lambda module, _, config_patches: seen.append(config_patches) or module
    )
    with pytest.warns(UserWarning, match="takes no region.*cpp_wrapper"):
        torch.compile(negate, backend=backend, options={"cpp_wrapper": True})(torch.ones(1))
    assert seen == [{"cpp_wrapper": True}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"builtin": "sometimes"}, r"sometimes.*builtin"),
        ({"descriptors": ["/no/such/folder"]}, "no such file or folder"),
        ({"allow": "winogard"}, "did you mean"),
        ({"measure": -1}, "how many kernels"),
        ({"descriptor": "."}, "Unexpected optimization option descriptor"),
    ],
)
def test_a_wrong_option_is_refused(options, message):
    with pytest.raises(BackendCompilerFailed, match=message):
        torch.compile(negate, backend=backend, options=options)(torch.ones(1))


def test_the_report_says_why_and_the_dump_holds_every_candidate(compiled, tmp_path):
    write_engine(tmp_path, "fused", *CONV_BIAS_RELU, criteria=["= $x.dtype == 'HALF'"])
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.ReLU(), nn.MaxPool2d(2), nn.MaxPool2d(2, dilation=2))
    with torch.no_grad():
        compiled(model, dump=tmp_path / "dump")(torch.randn(1, 2, 8, 8))
    conv, pool, dilated = report().declined
    assert conv.ops == ("convolution", "relu") and "test:fused" in conv.reason and "HALF" in conv.reason
    assert (pool.reason, dilated.reason) == ("no engine has the op resample_fwd", "hipDNN has no dilated pooling")
    graphs = [Graph.load(path) for path in sorted((tmp_path / "dump").iterdir())]
    assert [len(graph.nodes) for graph in graphs] == [1, 2, 3, 1]
    assert Graph.load(conv.file) == conv.graph and Library().select(conv.graph)
    assert f"saved as {pool.file}" in repr(report()) and dilated.file is None
    torch.compiler.reset()
    assert not report().regions


def test_a_dump_opens_a_fused_layer_before_any_engine_has_its_ops(compiled, tmp_path):
    layer, x = nn.MultiheadAttention(8, 2, batch_first=True).eval(), torch.randn(2, 3, 8)
    with torch.no_grad():
        compiled(lambda x: layer(x, x, x, need_weights=False)[0], dump=tmp_path / "dump")(x)
    assert {path.name.partition("-")[0] for path in (tmp_path / "dump").iterdir()} >= {"matmul", "sdpa_fwd"}


def test_built_in_engines_stay_off_the_cpu(compiled):
    with torch.no_grad():
        compiled(nn.Conv2d(2, 2, 1))(torch.randn(1, 2, 2, 2))
    assert [region.reason for region in report().regions] == ["built-in engines are used only on a GPU"]


@pytest.mark.parametrize(
    ("arch", "launch_us", "is_taken", "words"),
    [("sm_90", 1e3, True, "against 2000.0"), ("sm_90", 0, False, "against 0.0"), ("gfx942", 1e3, False, "nothing")],
)
def test_a_built_in_engine_must_be_known_to_win(compiled, monkeypatch, arch, launch_us, is_taken, words):
    make = KernelChooser.__init__

    def on_a_gpu(self, engines, *arguments):
        make(self, engines, *arguments)
        self.device, self.built_in = arch, engines.library.engines

    monkeypatch.setattr(KernelChooser, "__init__", on_a_gpu)
    monkeypatch.setitem(RATES, "sm_90", defaultdict(lambda: Rates(launch_us, inf, inf)))
    with torch.no_grad():
        compiled(nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU()))(torch.randn(1, 8, 4, 4))
    (region,) = report().regions
    assert region.taken == is_taken and words in region.reason


def test_a_kernel_that_does_not_compile_is_named(tmp_path, graphs):
    engine = Authored(tmp_path)
    engine.source = engine.source.replace("-x[i]", "-z[i]")
    with pytest.raises(CompileError, match=r'"b64" of test:neg.*neg\.hip'):
        with_engine(engine)(torch.ones(4))


def test_measuring_picks_a_kernel_that_is_right_and_remembers(tmp_path, graphs, monkeypatch):
    monkeypatch.setenv("UKD_CACHE", str(tmp_path / "cache"))
    engine, x = Authored(tmp_path / "engine"), torch.randn(4)
    engine.source = engine.source.replace("i < count", "i < count && blockDim.x > 64")
    for _ in range(2):
        torch.compiler.reset()
        assert_close(with_engine(engine, mode="max-autotune")(x), -x)
        assert [(each.kernel, *each.choices.values()) for each in report().taken] == [("b256", "test:neg / b256")]
        monkeypatch.setattr("ingestor.trial.winners._measure", None)


def test_inductor_calls_kernels_directly_and_its_cache_follows_the_descriptors(tmp_path, monkeypatch):
    """The graph leaves Inductor no kernel of its own to compile, which would take many seconds."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.setattr("torch._inductor.fx_passes.joint_graph.lazy_init", lambda *_, **__: None)
    engine, options = Authored(tmp_path / "engine"), {"pattern_matcher": False, "cpp.vec_isa_ok": False}
    engine.clauses.append("= $x.packed and $y.packed and $x.alignment == 16")
    engine.write()
    # The pack takes neither an unaligned input nor a slice of the result, so these go through copies.
    x, y = torch.randn(9)[1:].view(2, 4), torch.randn(2, 4)

    def run():
        torch.compiler.reset()
        counters.clear()
        model = torch.compile(joined, backend=backend, options=options | {"descriptors": engine.folder})
        result, (code,) = run_and_get_code(model, x, y)
        assert len(report().taken) == 2 and "ukd_launcher" in code and "cpp_fused" not in code
        return result, counters["inductor"]["fxgraph_cache_hit"]

    def joined(x, y):
        return torch.cat([-x, -y], 1)

    assert_close(run(), (joined(x, y), 0))
    assert_close(run(), (joined(x, y), 1))
    engine.source = engine.source.replace("-x[i]", "-2 * x[i]")
    engine.write()
    assert_close(run()[0], 2 * joined(x, y))
