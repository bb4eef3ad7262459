"""Measuring a region's top kernels, and racing the winner against Inductor. Both results are remembered on disk."""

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
from ingestor.runtime.plan import Plan
from ingestor.selection.catalog import Candidate, Catalog
from ingestor.trial.fingerprints import DeviceKind, Fingerprints, graph_id
from ingestor.trial.problem import MAX_ELEMENTS
from ingestor.trial.winners import fastest

_TIMES = DiskCache("regions", max_bytes=4 << 20)
_CALLS_IN_A_GRAPH, _REPEATS = 10, 5


def choose(chooser: KernelChooser, catalog: Catalog) -> Candidate:
    """The fastest of the top kernels that gives the right result, or the top one if nothing is to be measured."""
    count, tensors = chooser.settings.measure, catalog.query.graph.tensors.values()
    # No result that large can be checked, and an unchecked time favours a kernel that does too little.
    if count and len(catalog.candidates) > 1 and all(tensor.numel <= MAX_ELEMENTS for tensor in tensors):
        return fastest(catalog.candidates, count, find_device(chooser.device))
    assert catalog.best
    return catalog.best


def race(chooser: KernelChooser, kernel: Candidate, offer: Offer) -> Times:
    """The times of a kernel and of what Inductor would run, on the same tensors and by the same clock."""
    recipe, kind = kernel.recipe(), DeviceKind.of(find_device(chooser.device))
    rival = torch.__version__, offer.needs_pass, chooser.tf32, torch.backends.cudnn.benchmark
    key = repr((graph_id(offer.graph), kind.product, rival, Fingerprints(kind)(recipe)))
    if not (stored := _TIMES.get(key)):
        with outside_tracing(), torch.no_grad(), torch.autocast(offer.device.type, enabled=False):
            stored = msgspec.json.encode(_times(chooser.load(recipe), offer))
        _TIMES.put(key, stored)
    ours, theirs = msgspec.json.decode(stored)
    return Times(ours, theirs, "measured")


def _times(plan: Plan, offer: Offer) -> list[float]:
    # The user's own random numbers must not depend on what was measured.
    generator = torch.Generator(offer.device).manual_seed(0)
    tensors = [_random(form, generator) for form in offer.forms]
    workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device=offer.device)
    addresses = [tensors[offer.places[uid]].data_ptr() for uid in plan.operands.uids]
    runs = partial(_launch, plan, addresses, workspace), _like_inductor(offer, tensors)
    return [microseconds(offer.device, run) for run in runs]


def _launch(plan: Plan, addresses: Sequence[int], workspace: Any) -> None:
    stream = torch.cuda.current_stream(workspace.device).cuda_stream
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
    """The least of a few times. The calls are replayed as a graph, so that the host's time does not count."""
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
