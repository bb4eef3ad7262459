"""Launches that prepare: what a caller with constants saves, and what their author is held to."""

import copy
import gc
import pickle
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from msgspec.structs import replace

from ingestor.backends import DeviceError, find_device
from ingestor.runtime.arrays import ArrayError
from ingestor.trial import Harness, TrialProblem
from tests.ingestor.authoring import pointer
from tests.ingestor.runtime.preparing import adding_engine, addition


@pytest.fixture
def engine(tmp_path):
    return adding_engine(tmp_path / "engine")


def full(value):
    return np.full((1, 64), value, np.float32)


def result(plan, x, w, **options):
    plan.execute({"x": full(x), "w": w, "y": (y := full(0))}, **options)
    (value,) = set(y.flat)
    return value


def test_only_a_caller_with_constants_prepares_once(engine):
    whole, weights = engine.library().plan(addition()), [full(1), full(2)]
    plans = [whole.with_constants({"w": w}) for w in weights]
    assert (whole.workspace_bytes, plans[0].workspace_bytes) == (512, 256)
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(result, plans * 2, [10, 20, 30, 40], weights * 2)) == [11, 22, 31, 42]
    # Breaking the promise shows that the preparing launch does not run again.
    weights[0][...] = 5
    assert result(plans[0], 10, weights[0], workspace=full(0)) == 11
    assert result(whole, 10, weights[0]) == result(whole, 10, weights[0], workspace=np.empty(128, "f")) == 15
    assert result(plans[0].with_constants({1: weights[0]}), 10, weights[0]) == 15


def test_a_plan_with_nothing_to_prepare_is_given_back(engine):
    plan = engine.library().plan(addition())
    assert plan.with_constants({"x": full(1)}) is plan
    engine.udd["launches"][0]["when"] = "= $y.numel > 64"
    plan = engine.library().plan(addition())
    assert plan.with_constants({"w": full(1)}) is plan


def test_wrong_constants_are_refused(engine):
    whole = engine.library().plan(addition())
    for constants, cause in [
        ({"y": full(1)}, "'y' is not the name or the uid of an input"),
        ({"w": full(1)[:, :8]}, '"w" .* has shape'),
        ([full(1)], "expected a dict"),
    ]:
        with pytest.raises(ArrayError, match=cause):
            whole.with_constants(constants)
    with pytest.raises(ArrayError, match=r'"w" .* has changed since'):
        result(whole.with_constants({"w": full(1)}), 1, full(2))


def test_a_tensor_that_pytorch_saw_change_is_refused(engine):
    w = pytest.importorskip("torch").ones(1, 64)
    plan = engine.library().plan(addition()).with_constants({"w": w})
    assert result(plan, 1, w.detach()) == 2
    with pytest.raises(ArrayError, match="has changed since"):
        result(plan, 1, w.add_(1))


def test_the_prepared_memory_goes_with_its_plan(engine):
    plan = (whole := engine.library().plan(addition())).with_constants({"w": full(1)})
    memory = weakref.ref(plan._loaded._held[0])
    gc.disable()
    try:
        del plan
        assert memory() is None and result(whole, 1, full(2)) == 3
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda udd: udd["launches"][0]["args_signature"].append(pointer("y")), "$y is a result"),
        (lambda udd: udd["launches"][0]["args_signature"].append({"name": "s", "kind": "workspace"}), "only inputs"),
        (lambda udd: udd["launches"][0]["args_signature"].pop(1), 'needs an argument of the kind "prepared"'),
        (lambda udd: udd["launches"].reverse(), "come first"),
        (lambda udd: udd.pop("prepared_bytes"), "need each other"),
        (lambda udd: udd["launches"][0].pop("prepares"), "need each other"),
    ],
)
def test_a_launch_that_could_depend_on_more_is_an_error(engine, change, cause):
    change(engine.udd)
    assert cause in " ".join(engine.errors())


def test_a_launch_that_prepares_cannot_take_the_result_of_a_tail(engine):
    engine.umd["nodes"].append({"kind": "tail", "id": "tail", "operand": "$y", "result": "$last"})
    engine.udd["launches"][0]["args_signature"].append(pointer("last"))
    assert "$last is a result" in " ".join(engine.errors())


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [
        ("", "", "verified"),
        ("- kept[i];", "- kept[i];\n    kept[i] = x[i];", "input_changed"),
        ("- kept[i];", "- scratch[64 + i];", "wrong"),
        ("kept[i] = -w[i];", "kept[i] = kept[i - 64] = -w[i];", "out_of_bounds"),
    ],
)
def test_a_kernel_that_is_right_only_in_one_call_fails(engine, old, new, status):
    engine.source = engine.source.replace(old, new)
    recipe = engine.library().select(addition()).best.recipe()
    harness = Harness(TrialProblem.prepare(addition()), find_device("cpu"))
    assert harness.check(replace(recipe, preparing=0))
    outcome = harness.check(recipe)
    assert outcome.status == status and ("prepared once" in outcome.message) == (not outcome)


def test_autotune_says_that_its_times_include_preparing(engine, ukd, tmp_path):
    addition().save(graph := tmp_path / "graph.json")
    status, printed = ukd("autotune", graph, "-d", engine.write(), "--no-builtin", "-o", tmp_path / "out", "--no-train")
    assert status == 0 and "The times include the launches that prepare" in printed


def test_copies_work_after_use_and_need_no_files(engine):
    library, w = engine.library(cache_size=7), full(1)
    plan = library.plan(addition()).with_constants({"w": w})
    assert result(plan, 1, w) == 2
    stored = pickle.dumps((library, plan, addition()))
    script = """
import pickle, sys, numpy
library, plan, graph = pickle.load(sys.stdin.buffer)
plans = plan, library.plan(graph)
for plan in plans:
    plan.execute({"x": (x := numpy.ones((1, 64), "f")), "w": 2 * x, "y": (y := 0 * x)})
    print(y.max())
"""
    assert subprocess.check_output([sys.executable, "-c", script], input=stored, cwd="/") == b"3.0\n3.0\n"
    shutil.rmtree(engine.folder)
    for twin in copy.deepcopy(plan), pickle.loads(pickle.dumps(plan)):
        assert result(twin, 1, full(4)) == result(twin.with_constants({"w": w}), 4, w) == 5
    assert copy.deepcopy(library).select(addition()).best.kernel == "b64"


def test_a_pickle_for_another_kind_of_device_is_refused(engine):
    restore, (recipe, _, target, binaries) = engine.library().plan(addition()).__reduce__()
    with pytest.raises(DeviceError, match=r"made for cpu .* and gfx942 is gfx942 with"):
        restore(recipe, "gfx942", target, binaries)
