"""Which kernel runs a region's graph on a device, if any should."""

import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import torch

from ingestor.backends import CompileError, Target, find_device, find_target
from ingestor.backends.child import usable_cores
from ingestor.bounded import remember
from ingestor.loading.engine import Engine
from ingestor.pytorch.costs import inductor_us, shortest_kernel_us
from ingestor.pytorch.engines import Engines, have_room
from ingestor.pytorch.settings import Settings
from ingestor.recipe import Recipe
from ingestor.runtime.launches import LaunchError, compile_launch
from ingestor.runtime.plan import Plan
from ingestor.selection.catalog import Candidate, Catalog, Selection
from ingestor.selection.declines import briefly
from umd.graph import Graph

MAX_PLANS = 1024

_compilations: dict[Any, Future[Any]] = {}


class Times(NamedTuple):
    """A region's time with a built-in kernel and with Inductor, in microseconds."""

    ours: float
    inductor: float
    how: str


class KernelChooser:
    """The engines and settings of one compilation, on one device."""

    def __init__(self, engines: Engines, settings: Settings, device: Any, tf32: bool) -> None:
        self.settings, self.tf32, self._engines = settings, tf32, engines
        on_gpu = device.type == "cuda"
        # PyTorch calls AMD's GPUs cuda too.
        self.device = f"{'hip' if torch.version.hip else 'cuda'}:{device.index}" if on_gpu else "cpu"
        self.allow = frozenset(settings.allow) | ({"tf32"} & engines.relaxations if tf32 else set())
        self.authored = engines.authored
        uses_built_in = settings.builtin == "always" or (settings.builtin == "faster" and on_gpu)
        self.built_in = [each for each in engines.library.engines if uses_built_in and each not in self.authored]
        self.identity = engines.version, self.device, sorted(self.allow), settings.builtin
        self._plans: dict[Any, Plan] = {}

    def select(self, graph: Graph) -> Selection:
        return self._engines.library.select(graph, self.device, allow=self.allow)

    def catalog(self, graph: Graph, among: Sequence[Engine]) -> Catalog | None:
        """The kernels of the first of these engines that accepts the graph."""
        if not have_room(among, (node.op for node in graph.nodes)):
            return None
        return next((each for each in self.select(graph).catalogs if each.engine in among), None)

    def usable(self, graph: Graph) -> Catalog | None:
        return self.catalog(graph, self.authored) or self.catalog(graph, self.built_in)

    def estimate(self, catalog: Catalog, needs_pass: bool) -> Times | None:
        """What the engine's trained model and the rates of the vendor's kernels foresee, if both know the arch."""
        graph, arch, tflops = catalog.query.graph, catalog.query.target.arch, catalog.tflops("score")
        theirs = inductor_us(graph, arch, self.tf32, needs_pass)
        if not (tflops and graph.flops) or theirs is None:
            return None
        # A model gives a problem that is smaller than any it has seen the same rate, and so too short a time.
        return Times(max(graph.flops / tflops / 1e6, shortest_kernel_us(arch)), theirs, "estimated")

    def start_compiling(self, recipe: Recipe) -> list[Future[Any]]:
        """Compiles a recipe's kernels in the background, into the cache on disk."""
        target = find_target(self.device)
        return [_compilation(launch, target, self._engines.version) for launch in recipe.launches]

    def load(self, recipe: Recipe) -> Plan:
        try:
            for compilation in self.start_compiling(recipe):
                compilation.exception()
            return Plan(recipe, find_device(self.device))
        except (CompileError, LaunchError) as error:
            raise type(error)(f'the kernel "{recipe.kernel}" of {recipe.engine} cannot be used: {error}') from None

    def plan(self, kernel: Candidate) -> Plan:
        """A plan that equal layers share."""
        key = kernel.catalog.query.graph, kernel.id
        return self._plans.get(key) or remember(self._plans, key, self.load(kernel.recipe()), MAX_PLANS)

    def why_declined(self, graph: Graph) -> str:
        op, allowed = graph.ordered_nodes[0].op, [*self.authored, *self.built_in]
        if names := {engine.name for engine in allowed if have_room([engine], [op])}:
            near = briefly([each for each in self.select(graph).declined if each.engine in names])
            return "; ".join(list(dict.fromkeys(f"{each.engine}: {each.reason}" for each in near))[:3])
        if not have_room(self._engines.library.engines, [op]):
            return f"no engine has the op {op}"
        return 'builtin is "never"' if self.settings.builtin == "never" else "built-in engines are used only on a GPU"


def _compilation(launch: Any, target: Target, version: str) -> Future[Any]:
    key = launch.code, target, version, os.getpid()
    if key not in _compilations:
        # The binary is not kept here. A failure is raised when the plan is made.
        return remember(_compilations, key, _pool(os.getpid()).submit(_compile, launch, target), MAX_PLANS)
    return _compilations[key]


def _compile(launch: Any, target: Target) -> None:
    compile_launch(launch, target)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Each thread waits for a compiler in a process of its own. A forked process has none of its parent's threads."""
    return ThreadPoolExecutor(min(usable_cores(), 16), "ukd-compile")
