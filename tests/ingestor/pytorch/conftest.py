from types import SimpleNamespace

import pytest

pytest.importorskip("torch")

import torch
from functorch.compile import make_boxed_func

from ingestor.pytorch import backend, internals, report
from ingestor.pytorch.choosing import KernelChooser
from ingestor.pytorch.launching import Launcher
from tests.ingestor.pytorch.engines import run_reference


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.manual_seed(0)
    report(clear=True)
    yield
    torch.compiler.reset()


@pytest.fixture
def graphs(monkeypatch):
    """Stops short of Inductor's code generation, and runs the graphs that it would be given. They are listed here."""
    seen = []

    def interpret(module, *_, **__):
        seen.append(module)
        return make_boxed_func(module.forward)

    monkeypatch.setattr(internals, "compile_fx_inner", interpret)
    # Tracing Inductor's own patterns takes seconds.
    with torch._inductor.config.patch(pattern_matcher=False):
        monkeypatch.setattr("torch._inductor.fx_passes.joint_graph.lazy_init", lambda *_, **__: None)
        yield seen


@pytest.fixture
def launches(monkeypatch):
    """Runs the reference in the place of each kernel. The recipes that were launched are listed here."""
    seen = []

    def run_plan(self, plan, places, *_):
        def run(tensors, addresses):
            seen.append(plan.recipe)
            run_reference(plan.recipe.graph, places, tensors)

        return run

    monkeypatch.setattr(KernelChooser, "start_compiling", lambda *_: [])
    monkeypatch.setattr(KernelChooser, "load", lambda _, recipe: SimpleNamespace(recipe=recipe))
    monkeypatch.setattr(Launcher, "_run_plan", run_plan)
    return seen


@pytest.fixture
def compiled(tmp_path, graphs, launches):
    """Compiles with the engines in the test's folder."""

    def compile(model, dynamic=None, **options):
        return torch.compile(model, backend=backend, dynamic=dynamic, options={"descriptors": tmp_path, **options})

    return compile
