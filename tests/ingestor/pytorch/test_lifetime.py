"""A compiled model over time: its weights change, its engines are tuned and edited, and it starts again."""

import csv

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.codecache import PyCodeCache
from torch.testing import assert_close

from ingestor.backends import cpu
from ingestor.pytorch import backend, choosing, engines, launching, report
from ingestor.runtime.plan import Plan
from tests.ingestor.authoring import Authored
from tests.ingestor.runtime.preparing import adding_engine


@pytest.fixture
def generated(tmp_path, monkeypatch):
    """Compiles to Inductor's own code. The models leave it no kernel to build, which would take many seconds."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.setattr("torch._inductor.fx_passes.joint_graph.lazy_init", lambda *_, **__: None)
    monkeypatch.setattr("torch._inductor.freezing.freezing_passes", lambda *_: None)
    options = {"pattern_matcher": False, "cpp.vec_isa_ok": False}
    with torch.no_grad():
        yield lambda model, *folders: torch.compile(model, backend=backend, options=options | {"descriptors": folders})


class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(1, 64))

    def forward(self, x):
        return x + self.weight


def test_a_frozen_weight_is_prepared_once_and_again_after_it_is_written(generated, tmp_path, monkeypatch):
    launched, enqueue = [], Plan.enqueue

    def spy(plan, *arguments):
        launched.extend(launch.code.entry for launch in plan.recipe.launches)
        enqueue(plan, *arguments)

    monkeypatch.setattr(Plan, "enqueue", spy)
    model, x = Shift(), torch.randn(1, 64)
    with torch._inductor.config.patch(freezing=True):
        run = generated(model, adding_engine(tmp_path / "engine").write())
        for _ in range(2):
            for _ in range(2):
                assert_close(run(x), model(x))
            model.load_state_dict(Shift().state_dict())
    assert launched == ["prepare", "finish", "finish"] * 2


def test_a_warm_start_compiles_nothing(generated, tmp_path, monkeypatch):
    folder, x = Authored(tmp_path / "engine").write(), torch.randn(4)
    generated(lambda x: -x, folder)(x)
    torch.compiler.reset()
    for memory in counters, choosing._compilations, engines._loaded, launching._taken:
        memory.clear()
    PyCodeCache.cache_clear()
    monkeypatch.setattr(cpu, "build", lambda *_: pytest.fail("a kernel was compiled"))
    assert_close(generated(lambda x: -x, folder)(x), -x)
    assert (len(report().taken), counters["inductor"]["fxgraph_cache_hit"]) == (1, 1)


def test_a_header_of_any_name_is_read_as_it_is_now(tmp_path, graphs):
    engine, x = Authored(tmp_path), torch.randn(4)
    engine.source = '#include "factor.hxx"' + engine.source.replace("-x[i]", "FACTOR * x[i]")
    options = {"descriptors": engine.write()}
    for factor in -1, 3:
        torch.compiler.reset()
        (tmp_path / "factor.hxx").write_text(f"#define FACTOR {factor}\n")
        assert_close(torch.compile(lambda x: -x, backend=backend, options=options)(x), factor * x)


def test_autotune_takes_the_dumped_regions(tmp_path, graphs, ukd):
    folder, options = Authored(tmp_path / "engine").write(), {"dump": tmp_path / "dump"}
    torch.compile(lambda x, y: (-x, -y), backend=backend, options=options)(torch.ones(4), torch.ones(2, 3))
    tuned = tmp_path / "tuned"
    status, printed = ukd("autotune", tmp_path / "dump", "-d", folder, "-o", tuned, "--no-train", "--device", "cpu")
    assert status == 0, printed
    (table,) = tuned.glob("*.csv")
    with table.open() as file:
        assert [row["validation"] for row in csv.DictReader(file)] == ["verified"] * 4
