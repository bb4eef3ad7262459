"""Timing a region's top kernels, and what Inductor would run in their place. The times are remembered on disk."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgspec
import torch

from ingestor.backends import find_device
from ingestor.backends.cache import DiskCache
from ingestor.pytorch.choosing import KernelChooser, Times
from ingestor.pytorch.forms import Form
from ingestor.pytorch.internals import outside_tracing
from ingestor.pytorch.offers import Offer
from ingestor.pytorch.program import AtenProgram, Value
from ingestor.recipe import Recipe
from ingestor.selection.catalog import Candidate, Catalog
from ingestor.trial.fingerprints import DeviceKind, Fingerprints, graph_id

_TIMES = DiskCache("regions", max_bytes=4 << 20)
_CALLS_IN_A_GRAPH, _REPEATS = 10, 5


def measure(chooser: KernelChooser, catalog: Catalog, offer: Offer, with_inductor: bool) -> tuple[Candidate, Times]:
    """The fastest of the top kernels. Inductor's time is infinite unless it is asked for."""
    candidates = catalog.candidates[: chooser.settings.measure]
    recipes = [candidate.recipe() for candidate in candidates]
    kind = DeviceKind.of(find_device(chooser.device))
    rival = with_inductor and (torch.__version__, offer.needs_pass, chooser.tf32, torch.backends.cudnn.benchmark)
    key = repr((graph_id(offer.graph), kind.product, rival, [*map(Fingerprints(kind), recipes)]))
    if not (stored := _TIMES.get(key)):
        with outside_tracing(), torch.no_grad(), torch.autocast(offer.device.type, enabled=False):
            stored = msgspec.json.encode(_times(chooser, recipes, offer, with_inductor))
        _TIMES.put(key, stored)
    ours, theirs = msgspec.json.decode(stored)
    return candidates[ours.index(min(ours))], Times(min(ours), theirs or float("inf"), "measured")


def _times(chooser: KernelChooser, recipes: Sequence[Recipe], offer: Offer, with_inductor: bool) -> tuple[Any, ...]:
    for recipe in recipes:
        chooser.start_compiling(recipe)
    # The user's own random numbers must not depend on what was measured.
    generator = torch.Generator(offer.device).manual_seed(0)
    tensors = [_random(form, generator) for form in offer.forms]
    buffers = {uid: tensors[place] for uid, place in offer.places.items()}
    timed, ours = partial(microseconds, offer.device), []
    for plan in map(chooser.load, recipes):
        workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device=offer.device)
        addresses = [buffers[uid].data_ptr() for uid in plan.operands.uids]
        ours.append(timed(partial(_launch, plan, addresses, workspace)))
    return ours, timed(_like_inductor(offer, tensors)) if with_inductor else None


def _launch(plan: Any, addresses: Sequence[int], workspace: Any) -> None:
    stream = torch.cuda.current_stream(workspace.device).cuda_stream if workspace.is_cuda else 0
    plan.enqueue(addresses, {}, workspace.data_ptr(), stream, keep=False)


def _like_inductor(offer: Offer, tensors: Sequence[Any]) -> Callable[[], None]:
    """PyTorch's kernel for the first op, then one pass over the result, as Inductor fuses all the other ops."""
    first = offer.source.program.calls[0]
    if first.op is torch.ops.aten.convolution.default:
        first = first._replace(args=(*first.args[:2], None, *first.args[3:]))
    main, output = AtenProgram((first,), (Value(0, 0),)), tensors[len(offer.source.inputs)]
    sides = [each for each in tensors[2 : len(offer.source.inputs)] if each.shape == output.shape]
    fused = torch.empty_like(output)

    def run() -> None:
        main.run(tensors)
        if offer.needs_pass and sides:
            torch.add(output, sides[0], out=fused)
        elif offer.needs_pass:
            torch.neg(output, out=fused)

    return run


def _random(form: Form, generator: Any) -> Any:
    span = 1 + sum((size - 1) * stride for size, stride in zip(form.dims, form.strides, strict=True))
    values = torch.rand(span, generator=generator, device=generator.device).to(getattr(torch, form.dtype))
    return values.as_strided(form.dims, form.full_strides(prefers_channels_last=True))


def microseconds(device: Any, run: Callable[[], None]) -> float:
    """The least of a few times. On a GPU the calls are replayed as a graph, so that the host's time does not count."""
    if device.type == "cpu":
        return min(_host_microseconds(run) for _ in range(_REPEATS))
    with torch.cuda.device(device):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            run()
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                for _ in range(_CALLS_IN_A_GRAPH):
                    run()
            finally:
                graph.capture_end()
            events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPEATS + 1)]
            for event in events:
                graph.replay()
                event.record()
            events[-1].synchronize()
    return 1e3 * float(min(map(torch.cuda.Event.elapsed_time, events, events[1:]))) / _CALLS_IN_A_GRAPH


def _host_microseconds(run: Callable[[], None]) -> float:
    start = time.perf_counter()
    run()
    return 1e6 * (time.perf_counter() - start)
