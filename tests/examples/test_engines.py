from itertools import islice

import pytest

from benchmarks.faults import EXAMPLES, FAULTS, faulty_source, first_failure
from ingestor import Library
from ingestor.backends import find_device, find_target
from ingestor.trial import TrialProblem
from ingestor.trial.harness import Harness
from ingestor.verify.finding import GraphFinder
from ingestor.verify.rule import PackRule
from ingestor.verify.sizes import size_limits
from tests.conftest import EXHAUSTIVE
from umd import GraphBuilder

EVERY_FAULT = [(engine, fault) for engine, faults in FAULTS.items() for fault in faults]


def attention():
    """Has grouped queries, ragged tiles, a window, statistics, and queries that see no key."""
    builder = GraphBuilder(dtype="HALF")
    q, o = (builder.tensor(name, (1, 4, 90, 32), layout="bshd") for name in "qo")
    k, v = (builder.tensor(name, (1, 2, 75, 32)) for name in "kv")
    outputs = {"o": o, "stats": builder.tensor("stats", (1, 4, 90, 1), "FLOAT")}
    mask = {"causal_mask_bottom_right": True, "left_bound": 70}
    builder.node("sdpa_fwd", {"q": q, "k": k, "v": v}, outputs, attn_scale_value=0.2, **mask)
    return builder.build()


def norm():
    """Has a row of two axes that does not fill its last round of loads, a bias and statistics."""
    builder = GraphBuilder(dtype="BFLOAT16")
    x, y = (builder.tensor(name, (3, 30, 70)) for name in "xy")
    inputs = {name: builder.tensor(name, (1, 30, 70), "FLOAT") for name in ("scale", "bias")}
    inputs |= {"x": x, "epsilon": builder.constant("epsilon", 0.1, "DOUBLE")}
    outputs = {"y": y, "inv_rms": builder.tensor("inv_rms", (3, 1, 1), "FLOAT")}
    builder.node("rms_norm", inputs, outputs, forward_phase="TRAINING")
    return builder.build()


@pytest.mark.parametrize("engine", FAULTS)
def test_an_engine_is_sound_and_serves_its_table(ukd, engine):
    folder = EXAMPLES / engine
    assert ukd("check", "--strict", folder)[0] == 0
    assert ukd("coverage", folder / "shapes.csv", "-d", folder, "--no-builtin", "--device", "gfx942")[0] == 0


@pytest.mark.parametrize("device", ["cpu", "gfx942", "gfx1100", "gfx1201"] if EXHAUSTIVE else ["gfx942"])
@pytest.mark.parametrize(
    ("engine", "graph"), [("flash_attention", attention()), ("rms_norm", norm())], ids=["attention", "norm"]
)
def test_an_engine_is_right_on_an_awkward_graph(engine, graph, device):
    candidates = Library(EXAMPLES / engine, builtin=False).select(graph, device=device).candidates
    assert len(candidates) == 4
    harness = Harness(TrialProblem.prepare(graph), find_device(device))
    for candidate in candidates if EXHAUSTIVE else candidates[:1]:
        assert harness.check(candidate.recipe()).status == "verified"


@pytest.mark.parametrize("engine", FAULTS)
def test_an_engine_compiles_for_sm_90(ukd, nvrtc, engine):
    folder = EXAMPLES / engine
    assert ukd("compile", folder / "graph.json", "-d", folder, "--no-builtin", "--device", "sm_90")[0] == 0


def test_verify_soon_tries_attention_over_several_tiles_of_keys():
    """The loop over keys is in no formula, so only the aim at each long axis leads there."""
    target = find_target("cpu")
    (pack,) = Library(EXAMPLES / "flash_attention", builtin=False).engines[0].packs
    finder = GraphFinder(PackRule(pack, target), size_limits(target, None, 1), seed=0)
    assert finder.for_kernel(0)
    graphs = (case.graph for case in islice(finder.tiled_axes(), 10) if case and not finder.is_large(case))
    assert any(graph.tensors[graph.nodes[0].inputs["k"]].dims[2] > 64 for graph in graphs)


def test_each_fault_can_still_be_planted():
    assert len({faulty_source(*each) for each in EVERY_FAULT}) == 10


@pytest.mark.parametrize(("engine", "fault"), EVERY_FAULT if EXHAUSTIVE else EVERY_FAULT[:1])
def test_verify_finds_a_planted_fault(engine, fault):
    failure = first_failure(engine, fault, effort=None if EXHAUSTIVE else 0.05, jobs=None if EXHAUSTIVE else 1)
    assert failure.status in ("wrong", "race")
