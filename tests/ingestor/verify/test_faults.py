"""Verify finds each kind of fault, and shrinks it."""

import math
import shutil
import sys

import numpy as np
import pytest

from ingestor import Library, native
from ingestor.reference import Uncovered, reference
from ingestor.trial import Outcome
from ingestor.trial.pool import WorkerPool
from ingestor.verify import Options, verify
from ingestor.verify.sizes import SizeLimit, SizeLimits
from tests.ingestor.authoring import Authored, scalar
from tests.ingestor.selection.test_natives import CONVOLUTION
from tests.ingestor.verify.engines import CONSISTENT, engine_of, matmul, numbered, starter, verified
from umd.files.errors import UkdError
from umd.testing import generator


def sizes(graph):
    return {tensor.name: tensor.numel for tensor in graph.tensors.values()}


@pytest.mark.parametrize(
    ("edit", "statuses", "elements"),
    [
        (("if (i < count) ", ""), {"out_of_bounds"}, 1),
        (("i < count", "i < count && i != 300"), {"unwritten"}, 301),
        (("i < count", "i < count && (count % 64 != 1 || i < 64)"), {"unwritten"}, 65),
        (("b[i]", "b[i % 32]"), {"wrong"}, 33),
        (("    if (i <", "    if (i == 5 && count > 5) *(ukd::T*)a = 9;\n    if (i <"), {"input_changed", "wrong"}, 6),
        (("    if (i <", "    if (count > 1) __builtin_trap();\n    if (i <"), {"crash"}, 2),
        (("y[i] =", "y[i] = missing +"), {"refused"}, 1),
    ],
    ids=["no bounds check", "a skipped element", "one past a block", "wrong index", "spoilt input", "crash", "typo"],
)
def test_a_fault_in_a_kernel_is_shrunk_to_the_least_size(tmp_path, edit, statuses, elements):
    (failure,) = verified(starter(tmp_path, edit), effort=1).failures
    assert failure.status in statuses
    assert sizes(failure.graph)["y"] == elements


def test_a_hang_is_found(tmp_path):
    folder = starter(tmp_path, ("    if (i <", "    for (volatile int spin = 1; spin;);\n    if (i <"))
    (failure,) = verified(folder, timeout=0.3, effort=0.01).failures
    assert (failure.status, sizes(failure.graph)["y"]) == ("hang", 1)


@pytest.mark.parametrize(("seconds", "statuses"), [(2, []), (math.inf, ["hang"])], ids=["slow", "hung"])
def test_a_run_that_is_cut_short_on_a_large_graph_gets_the_full_time(tmp_path, monkeypatch, seconds, statuses):
    usual, large = SizeLimit(300, 1 << 20, 1 << 20), SizeLimit(30_000, 1 << 20, 1 << 20)
    monkeypatch.setattr("ingestor.verify.pack.size_limits", lambda *_: SizeLimits(usual, large, large))
    # Shrinking gets next to no time, as on a busy machine.
    monkeypatch.setattr("ingestor.verify.shrinking._SHRINK_SECONDS", 0.5)
    limits = []

    def check(self, problem, recipe, timeout):
        is_large = problem.graph.outputs[0].numel > usual.elements
        limits.extend([timeout] * is_large)
        return Outcome("hang" if is_large and seconds > (timeout or 10) else "verified")

    monkeypatch.setattr(WorkerPool, "_check", check)
    report = verified(starter(tmp_path), effort=0.2)
    assert [failure.status for failure in report.failures] == statuses
    assert None in limits
    assert statuses or report.too_slow == len(limits) - 2


@pytest.mark.parametrize(
    ("clause", "shows_it"),
    [
        ({"has_layout": ["$b", "$y.stride_order"]}, lambda a, b, y, node: not (a.packed and a.strides == b.strides)),
        ("$y.packed", lambda a, b, y, node: not y.packed),
        ({"==": ["$b.dtype", "$y.dtype"]}, lambda a, b, y, node: a.dtype != b.dtype),
        ({"==": ["$mul.operation", "MUL"]}, lambda a, b, y, node: node.attributes["operation"] != "MUL"),
    ],
    ids=["ignored strides", "gaps in the output", "another type", "another operation"],
)
def test_a_clause_that_is_left_out_is_found(tmp_path, clause, shows_it):
    (failure,) = verified(starter(tmp_path, without=clause), effort=1).failures
    graph = failure.graph
    assert shows_it(*graph.tensors.values(), *graph.nodes)
    assert sizes(graph)["y"] <= 4


def test_a_tiled_matmul_fails_until_its_matcher_asks_for_whole_tiles(tmp_path):
    (failure,) = verified(matmul(tmp_path, *CONSISTENT).write()).failures
    assert sizes(failure.graph) == {"a": 1, "b": 1, "c": 1}
    mended = verified(matmul(tmp_path, *CONSISTENT, {"divisible": ["$a.k", 16]}).write())
    assert mended.ok
    assert mended.verified > 20


def test_a_narrow_matcher_is_reached_and_its_loose_clause_found(tmp_path):
    narrow = [
        {"==": ["$a.m", 128]},
        {"divisible": ["$b.n", 192]},
        {"==": [{"%": ["$a.k", 8]}, 0]},
        {">": ["$a.k", 100]},
    ]
    (failure,) = verified(matmul(tmp_path, *CONSISTENT, *narrow).write(), effort=1).failures
    a, b, _ = failure.graph.tensors.values()
    assert (a.dims[0], b.dims[1] % 192, a.dims[1] % 16) == (128, 0, 8)


def test_a_pack_that_takes_only_large_graphs_gets_them(tmp_path):
    assert verified(matmul(tmp_path, *CONSISTENT, {"==": ["$a.k", 1 << 18]}).write(), effort=0.01).ok


def test_a_malformed_graph_is_a_failure(tmp_path):
    (failure,) = verified(matmul(tmp_path, {"divisible": ["$a.k", 16]}).write(), effort=0.15).failures
    assert failure.status == "malformed"
    assert "no right result" in failure.problem


@pytest.mark.parametrize(
    ("old", "new", "data"),
    [
        ("ukd::to_float(a[i])", "fmaxf(ukd::to_float(a[i]), -1e30f)", "special"),
        ("ukd::to_float(a[i])", "(a[i] < -1e6f && a[i] > -1e30f ? -1e6f : a[i])", "masked"),
        ("ukd::to_float(a[i])", "(fabsf(a[i]) < 1e-7f ? 0 * a[i] : a[i])", "wide"),
    ],
)
def test_hard_data_is_tried_unasked(tmp_path, old, new, data):
    (failure,) = verified(starter(tmp_path, (old, new))).failures
    assert (failure.status, failure.data) == ("wrong", data)


def test_a_plain_array_holds_a_kernel_to_no_extreme_sizes(tmp_path):
    reference("pointwise", "MUL")(lambda node, in_0, in_1: {"out_0": in_0.values * in_1.values})
    report = verified(starter(tmp_path), effort=0.01)
    assert report.ok
    assert "gives a plain array" in report.unchecked.most_common(1)[0][0]


def raise_(error):
    raise error


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda: raise_(ValueError("a slip")), "ValueError: a slip"),
        (lambda: raise_(UkdError("a slip")), "UkdError: a slip"),
        (lambda: sys.exit(0), "SystemExit"),
        (lambda: None, "TypeError"),
        (lambda: {"out_0": "text"}, "ValueError"),
        (dict, "none of the outputs out_0"),
    ],
)
def test_a_reference_that_breaks_on_some_graphs_is_a_failure(tmp_path, slip, message):
    @reference("pointwise", "MUL")
    def product(node, in_0, in_1):
        return slip() if in_0.values.size > 8 else {"out_0": in_0.values * in_1.values}

    (failure,) = verified(starter(tmp_path)).failures
    assert (failure.status, sizes(failure.graph)["y"]) == ("broken_reference", 9)
    assert message in failure.problem


def test_a_reference_may_leave_some_graphs_uncovered(tmp_path):
    @reference("pointwise", "MUL")
    def product(node, in_0, in_1):
        return raise_(Uncovered("too large")) if in_0.values.size > 64 else {"out_0": in_0.values * in_1.values}

    report = verified(starter(tmp_path))
    assert report.ok
    assert report.unchecked["too large"]


def test_a_kernel_that_runs_only_on_uncovered_graphs_does_not_pass(tmp_path):
    @reference("pointwise", "MUL")
    def product(node, in_0, in_1):
        return raise_(Uncovered("too large")) if in_0.values.size > 64 else {"out_0": in_0.values * in_1.values}

    report = verified(numbered(tmp_path, [8, 100], {"==": ["$y.numel", "$kernel.n"]}), effort=0.01)
    assert (report.ok, report.failures, report.unreached) == (False, [], [])
    assert report.unverified == ["starter[n=100,dtype=FLOAT,block_size=64]"]


def test_every_kernel_runs_at_any_effort(tmp_path):
    edit = ("i < count", "i < count && count != 23")
    folder = numbered(tmp_path, range(1, 31), {"==": ["$y.numel", "$kernel.n"]}, edit)
    report = verified(folder, effort=0.001)
    assert [sizes(failure.graph)["y"] for failure in report.failures] == [23]
    assert (len(report.passed), report.unverified) == (29, [])


def test_a_kernel_gets_the_largest_graphs_if_it_needs_them_and_does_not_pass_beyond(tmp_path, monkeypatch):
    limits = SizeLimits(*(SizeLimit(elements, 1 << 30, 1 << 30) for elements in (100, 1000, 10_000)))
    monkeypatch.setattr("ingestor.verify.pack.size_limits", lambda *_: limits)
    monkeypatch.setattr("ingestor.verify.finding._PATIENCE", 4)
    report = verified(numbered(tmp_path, [1, 2000, 20_000], {">": ["$y.numel", "$kernel.n"]}), effort=0.01)
    assert (report.ok, report.failures) == (False, [])
    assert report.unverified == report.unreached == ["starter[n=20000,dtype=FLOAT,block_size=64]"]


def test_a_kernel_that_the_devices_facts_rule_out_does_not_count(tmp_path):
    report = verified(numbered(tmp_path, [1, 1 << 40], {"<": ["$kernel.n", "$device.lds_size"]}), effort=0.01)
    assert report.ok
    assert list(report.kernels.values()) == ["starter[n=1,dtype=FLOAT,block_size=64]"]


def test_a_seed_gives_the_same_run_whatever_the_jobs(tmp_path):
    library = Library(starter(tmp_path), builtin=False, device="cpu")
    one, two, other = (
        verify(library, Options(seed, 0.03), jobs=jobs, clauses=False).packs for seed, jobs in ((1, 1), (1, 2), (2, 1))
    )
    assert one == two != other


def test_an_interrupted_run_keeps_what_it_found_and_does_not_pass(tmp_path):
    def interrupt(packs):
        if packs[0].passed:
            raise KeyboardInterrupt

    library = Library(starter(tmp_path), builtin=False, device="cpu")
    report = verify(library, Options(budget=600), jobs=1, clauses=False, progress=interrupt)
    assert (report.ok, report.is_interrupted, report.packs[0].ok) == (False, True, True)


def test_an_op_of_ones_own_passes_only_with_a_reference(tmp_path):
    source = """extern "C" __global__ void negate(const float* x, float* y, int rows, int columns) {
        const int row = blockIdx.x * blockDim.x + threadIdx.x;
        float sum = 0;
        for (int i = 0; row < rows && i < columns && i < 20; ++i) sum += x[row * columns + i];
        if (row < rows) y[row] = sum;
    }"""
    clauses = [{"==": ["$node.custom_op_id", "row_sum"]}, {"has_layout": ["$x", [0, 1]]}, "$y.packed"]
    clauses.append({"==": ["$y.dims", ["$x.dims[0]"]]})
    engine = engine_of(tmp_path, "custom_op", {"inputs[0]": "$x?"}, {"outputs[0]": "$y?"}, clauses, source)
    engine.udd["args_signature"] += [scalar("rows", "i32", "$x.dims[0]"), scalar("columns", "i32", "$x.dims[1]")]

    @generator("custom_op")
    def shapes(node):
        rows = node.size("rows")
        return {"inputs[0]": (rows, node.size("columns")), "outputs[0]": (rows,)}

    unchecked = verified(engine.write(), effort=0.01)
    assert not unchecked.ok
    assert unchecked.unexercised == "the reference does not cover custom_op"

    reference("custom_op")(lambda node, **edges: {"outputs[0]": np.sum(edges["inputs[0]"].values, axis=1)})
    (failure,) = verified(tmp_path, effort=1).failures
    assert [tensor.dims for tensor in failure.graph.tensors.values()] == [(1, 21), (1,)]


def test_a_pack_with_a_native_graph_match_is_reached_by_chance(tmp_path):

    @native("test.match")
    def match(graph, device):
        tensors, (node, *others) = list(graph.tensors.values()), graph.nodes
        if not others and node.attributes.get("operation") == "NEG" and len(tensors) == 2:
            return {"x": tensors[0], "y": tensors[1], "neg": node}
        return None

    engine = Authored(tmp_path)
    engine.ued["graph_match"] = {"native": "test.match"}
    del engine.umd["nodes"]
    (failure,) = verified(engine.write(), effort=1, most_failures=1).failures
    assert failure.graph.nodes[0].attributes["operation"] == "NEG"
    assert max(sizes(failure.graph).values()) <= 4


def test_hipdnns_declarative_convolution_accepts_more_than_it_computes(shared_data, tmp_path):
    folder = shutil.copytree(shared_data / "descriptor-sets" / "conv_fwd_declarative", tmp_path / "set")
    folder.chmod(0o755)
    (folder / "kernels").mkdir()
    (folder / "kernels" / "ConvFwd.cpp").write_text(CONVOLUTION)
    library = Library(folder, builtin=False, device="cpu")
    assert "is not registered" in verify(library).packs[0].unexercised

    @native("hipkernel.conv_fwd.kernel_match")
    def takes_floats(problem):
        return all(problem[f"${name}.dtype"] == "FLOAT" == problem.kernel["dtype"] for name in "xwy")

    (pack,) = verify(library, Options(most_failures=1), jobs=1).packs
    assert sum(sizes(pack.failures[0].graph).values()) <= 12
    assert pack.unreached == ["conv_fwd_declarative.f16_block64"]
