"""Launches that start before the one ahead of them has ended."""

import numpy as np
import pytest

from ingestor.recipe import Launch, Pointer
from ingestor.runtime.launches import LoadedLaunches
from ingestor.runtime.plan import Plan
from tests.ingestor.backends.launching import write_source
from tests.kernels.conv.cases import LAST, SAME, Case, one_of_each_family
from tests.kernels.conv.like_any_device import LIBRARY

# The first kernel notes whether the second has begun, and the second copies that note.
SOURCE = """
#include "ukd.h"
extern "C" __global__ void first(volatile int* notes) {
    ukd::admit_next_launch();
    for (int turn = 0; turn < 200000 && !notes[0];) ++turn;
    notes[1] = 10 + notes[0];
}
extern "C" __global__ void second(volatile int* notes) {
    notes[0] = 1;
    ukd::await_earlier_launches();
    notes[2] = notes[1];
}
"""


@pytest.mark.parametrize(("starts_early", "timed"), [(True, False), (False, False), (True, True)])
def test_a_launch_starts_early_if_it_says_so_and_is_not_being_timed(device, tmp_path, starts_early, timed):
    launches = [
        Launch(write_source(tmp_path, SOURCE, entry), (1, 1, 1), (1, 1, 1), 0, (Pointer("notes", 0),), early)
        for entry, early in (("first", False), ("second", starts_early))
    ]
    loaded, memory, notes = LoadedLaunches(launches, device, [0]), device.allocate(12), np.zeros(3, np.int32)
    loaded.set_addresses(memory.address, 0)
    device.upload(memory.address, notes)

    def enqueue(stream):
        for launcher in loaded.launchers:
            launcher(stream)

    with device.current():
        device.time(enqueue, 1) if timed else enqueue(0)
    device.download(memory.address, notes)
    is_able = device.target.backend == "cuda" and int(device.target.arch[3:]) >= 90
    assert notes[2] == 10 + (starts_early and not timed and is_able)


@pytest.mark.parametrize("dtype", ["HALF", "FLOAT"])
@pytest.mark.parametrize(("w", "conv"), [((256, 256, 1, 1), {}), *(((256, c, 3, 3), SAME) for c in (256, 8, 1))])
def test_a_replayed_chain_of_convolutions_gives_what_they_give_one_at_a_time(gpu, dtype, w, conv):
    """Each call takes its x, its residual and its filters from the last, and overwrites what that one read."""
    torch = pytest.importorskip("torch")
    graph = Case((1, 256, 24, 24), w, dtype, LAST, conv=conv, bias="full", relu=None).graph()
    uids, start = {each.name: uid for uid, each in graph.tensors.items()}, torch.rand(2, 256 * 48 * 48, device="cuda")
    start = (start * 0.02 - 0.01).to(getattr(torch, dtype.lower()))

    def run(plan, buffers, workspace, between):
        buffers.copy_(start)
        for turn in range(6):
            old, new = buffers[turn % 2].data_ptr(), buffers[1 - turn % 2].data_ptr()
            addresses = {uids["x"]: old, uids["w"]: old, uids["bias"]: old, uids["y"]: new}
            plan.launch(addresses, workspace.data_ptr(), torch.cuda.current_stream().cuda_stream)
            between()

    for candidate in one_of_each_family(LIBRARY, graph, gpu.name).values():
        plan, (expected, found) = Plan(candidate.recipe(), gpu), start.new_empty(2, *start.shape)
        workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device="cuda")
        run(plan, expected, workspace, torch.cuda.synchronize)
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            run(plan, found, workspace, lambda: None)
        captured.replay()
        assert torch.equal(found, expected), candidate.kernel
