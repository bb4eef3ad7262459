"""The built-in engines verify clean, and what verify once found in them stays mended."""

import math

from msgspec.structs import replace

from benchmarks import mutants
from ingestor import Library
from ingestor.backends import find_target
from ingestor.trial import Outcome
from ingestor.trial.pool import WorkerPool
from ingestor.verify import Options, verify
from ingestor.verify.finding import GraphFinder
from ingestor.verify.rule import PackRule
from ingestor.verify.shrinking import FailureShrinker
from ingestor.verify.sizes import size_limits
from tests.conftest import EXHAUSTIVE
from umd import Graph, GraphBuilder

LIBRARY = Library(device="cpu")
PACKS = [pack for engine in LIBRARY.engines for pack in engine.packs]


def test_packs_pass():
    """Most of the convolutions take many seconds each. CI verifies them all after the tests, with more effort."""
    packs = [pack.name for pack in PACKS if EXHAUSTIVE or pack.name in ("dense", "strided", "direct", "amd_matrix")]
    report = verify(LIBRARY, Options(effort=0.01), packs=packs, clauses=False)
    assert report.failures == []
    assert [pack.ok for pack in report.packs] == [name != "amd_matrix" for name in packs]
    assert report.ok


def test_every_kernel_that_is_meant_for_a_device_with_little_shared_memory_is_reached():
    target = find_target("gfx942")
    rule = PackRule(next(pack for pack in PACKS if pack.name == "winograd"), target)
    finder = GraphFinder(rule, size_limits(target, None, 2), seed=0)
    assert [bool(finder.for_kernel(rule.kernels.index(kernel))) for kernel in rule.meant_for_device()] == [True] * 4


def test_every_kernel_is_reached_on_a_large_gpu_and_so_are_far_offsets():
    # A pack for TF32 shares its matchers with one for 16 bits. The two slowest searches are left to CI's verify.
    for pack in (pack for pack in PACKS if EXHAUSTIVE or not pack.name.endswith(("_tf32", "tma", "band"))):
        target = find_target("gfx942" if pack.name == "amd_matrix" else "sm_90")
        rule = PackRule(pack, target)
        finder = GraphFinder(rule, size_limits(target, None, 2), seed=0)
        cases = [finder.for_kernel(index) for index in range(len(rule.kernels))]
        assert [case and rule.kernel_of(case) for case in cases] == [
            each for each in pack.kernels if each.metadata.get("family") != "wmma"
        ]
        if pack.name in ("strided", "direct"):
            far = filter(None, (finder.far() for _ in range(20)))
            assert any(tensor.span > 2**31 for case in far for tensor in case.graph.inputs)


def test_kernels_are_compiled_ahead_when_there_are_fewer_workers_than_jobs():
    builder = GraphBuilder()
    builder.output(builder.relu(builder.tensor("x", (5, 7))))
    graph = builder.build()
    problem = Options().problem(graph)
    with WorkerPool(["cpu"], cores=2) as pool:
        outcomes = [pool.check(problem, each.recipe()) for each in LIBRARY.select(graph).candidates[:2]]
        assert [outcome.result().status for outcome in outcomes] == ["verified"] * 2


def test_a_mutant_is_caught():
    _, (file, *_), matcher = next(each for each in mutants.mutants() if "relu/dense.umd.json [1]: drop" in each[0])
    with mutants.SparingPool() as pool:
        assert mutants.verdict(pool, file, matcher, far=False)[0] == "caught"


def test_a_failure_stands_though_it_does_not_recur():
    rule = PackRule(LIBRARY.engine("ukd:relu").packs[0], find_target("cpu"))
    case = rule.space.make({"kernel": 1, "relu.operation": "RELU_FWD", "relu.dim0": 9})
    with WorkerPool(["cpu"], cores=1) as pool:
        shrinker = FailureShrinker(rule, pool, Options(), math.inf)
        failure = shrinker.of_failure(case, rule.kernel_of(case), Outcome("wrong", "a race"), lambda _: False)
    assert (failure.graph, failure.problem) == (case.graph, "a race")


def changed(graph, name, **changes):
    tensors = {uid: replace(each, **changes) if each.name == name else each for uid, each in graph.tensors.items()}
    return Graph("", tensors, graph.nodes)


def test_a_sum_that_is_an_output_too_is_declined():
    builder = GraphBuilder()
    total = builder.conv(builder.tensor("x", (1, 1, 1)), builder.tensor("w", (1, 1, 1)))
    builder.output(total, "sum")
    builder.output(builder.add(total, total), "y")
    selection = LIBRARY.select(builder.build())
    assert not selection
    assert any("is not virtual, and no launch takes it" in each.reason for each in selection.declined)


def test_a_virtual_number_that_nobody_gives_is_declined():
    builder = GraphBuilder()
    builder.output(builder.add(builder.tensor("a", (3,)), builder.tensor("b", (1,))))
    by_value = changed(builder.build(), "b", is_runtime_pass_by_value=True)
    assert LIBRARY.select(by_value)
    assert not LIBRARY.select(changed(by_value, "b", virtual=True))
