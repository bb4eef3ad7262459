"""A plan runs on the caller's own memory, and refuses by name whatever would give a wrong result."""

import gc
import re
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from msgspec.structs import replace

from ingestor.backends import find_device
from ingestor.recipe import Pointer, Scalar
from ingestor.runtime.arrays import ArrayError, describe, numpy_dtype
from ingestor.runtime.launches import LaunchError
from ingestor.runtime.plan import Plan
from tests.ingestor.runtime.plans import SCALE, DlpackOnly, X, Y, scaled, scaling_recipe
from tests.ingestor.runtime.plans_in_pytorch import PlansInPyTorch


class TestInPyTorch(PlansInPyTorch):
    @pytest.fixture
    def torch(self):
        return pytest.importorskip("torch")

    @pytest.fixture
    def device(self):
        return find_device("cpu")


class OldDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = lambda stream: array.__dlpack__(), array.__dlpack_device__


def from_torch(array):
    return pytest.importorskip("torch").from_numpy(array)


@pytest.fixture(params=[np.asarray, from_torch, DlpackOnly, OldDlpack])
def wrap(request):
    """Presents a NumPy array's memory as another library would."""
    return request.param


def make_plan(**options):
    return Plan(scaling_recipe(**options), find_device("cpu"))


def ramp(count=8, dtype=np.float32):
    return np.arange(count, dtype=dtype)[None]


def test_runs_in_place_of_the_arrays_by_name_or_uid(wrap):
    plan, x, y = make_plan(), ramp(), ramp()
    plan.execute({"x": wrap(x), "y": wrap(y), "scale": 2})
    assert (y == scaled(x, 2)).all()
    plan.execute({X: wrap(x), Y: wrap(y), SCALE: np.float16(0.5)})
    assert (y == scaled(x, 0.5)).all()


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (ramp(dtype=np.float64), "has dtype DOUBLE; the plan needs FLOAT"),
        (ramp(dtype=np.complex64), "has dtype complex64"),
        (ramp(9), "has shape (1, 9); the plan needs (1, 8)"),
        (ramp()[0], "has shape (8,)"),
        (ramp(16)[:, ::2], "2); the plan needs (8, 1), in elements"),
        (ramp(9)[:, 1:], "is aligned to 4 bytes; the plan needs 16"),
    ],
)
def test_a_wrong_array_is_refused_even_after_a_right_one(wrap, x, message):
    plan, y = make_plan(), ramp()
    plan.execute({"x": wrap(ramp()), "y": wrap(ramp()), "scale": 1})
    with pytest.raises(ArrayError, match=r'tensor "x" \(uid 0\) .*' + re.escape(message)):
        plan.execute({"x": wrap(x), "y": wrap(y), "scale": 1})
    assert (y == ramp()).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": None, "X": ramp()}, '"x" (uid 0) is missing; is it misspelt as "X"?'),
        ({"scale": None}, '"scale" (uid 1) is missing'),
        ({"x": [1.0] * 8}, '"x" (uid 0): expected a NumPy, PyTorch or DLPack array, found list'),
        ({"x": ramp(dtype=">f4")}, "has dtype byte-swapped float32"),
        ({"x": np.zeros((1, 8), "f4,u1")["f0"]}, "are not whole elements"),
        ({"x": ramp(9)[:, :0:-1]}, "-1); the plan needs (8, 1)"),
        ({"y": np.broadcast_to(ramp(), (1, 8))}, '"y" (uid 2) is read-only'),
        ({"y": DlpackOnly(np.broadcast_to(ramp(), (1, 8)))}, '"y" (uid 2) is read-only'),
        ({"y": DlpackOnly(ramp(dtype=">f4"))}, '"y" (uid 2): it cannot be exported through DLPack'),
        ({"x": np.ma.masked_less(ramp(), 2)}, "a kernel would ignore the mask"),
        ({"scale": "2"}, "\"scale\" (uid 1) must be a number that fits f32, not '2'"),
        ({"scale": 1e39}, "must be a number that fits f32"),
    ],
)
def test_other_refusals(changes, message):
    with pytest.raises((ArrayError, LaunchError), match=re.escape(message)):
        make_plan().execute({"x": ramp(), "y": ramp(), "scale": 1} | changes)


def test_tensors_that_only_pytorch_has_are_refused():
    torch = pytest.importorskip("torch")
    plan, good = make_plan(), {"x": torch.ones(1, 8), "y": torch.ones(1, 8), "scale": 1}
    plan.execute(good)
    for x, message in [
        (torch.ones(1, 8, device="meta"), "is on meta; the plan runs on cpu"),
        (torch.ones(1, 8).to_sparse(), "not a dense tensor"),
        (torch.ones(1, 8)._neg_view(), "negation is pending"),
    ]:
        with pytest.raises(ArrayError, match=message):
            plan.execute(good | {"x": x})


def test_the_stride_of_an_axis_of_size_1_does_not_matter():
    x, y = np.lib.stride_tricks.as_strided(ramp(), (1, 8), (3, 4)), ramp()
    make_plan().execute({"x": x, "y": y, "scale": 3})
    assert (y == scaled(ramp(), 3)).all()


@pytest.mark.parametrize(("in_place", "shift"), [(False, 0), (False, 4), (True, 4), (True, -4)])
def test_an_output_may_not_overlap_an_input(wrap, in_place, shift):
    plan, memory = make_plan(in_place=in_place), ramp(24)
    plan.execute({"x": wrap(memory[:, :8]), "y": wrap(memory[:, 8:16]), "scale": 1})
    with pytest.raises(ArrayError, match=r'"y" \(uid 2\) overlaps tensor "x"'):
        plan.execute({"x": wrap(memory[:, 8:16]), "y": wrap(memory[:, 8 + shift : 16 + shift]), "scale": 1})


def test_in_place_where_the_recipe_allows_it(wrap):
    plan, x = make_plan(in_place=True), ramp()
    for _ in range(2):
        plan.execute({"x": wrap(x), "y": wrap(x), "scale": 2})
    assert (x == scaled(scaled(ramp(), 2), 2)).all()


def test_views_that_interleave_do_not_overlap(wrap):
    memory = ramp(16)
    make_plan(stride=2, alignment=4).execute({"x": wrap(memory[:, ::2]), "y": wrap(memory[:, 1::2]), "scale": 2})
    assert (memory[:, 1::2] == scaled(ramp(16)[:, ::2], 2)).all()


def test_a_name_that_two_tensors_share_identifies_neither():
    plan, y = make_plan(names=("t", "t")), ramp()
    with pytest.raises(ArrayError, match="is missing"):
        plan.execute({"t": y, "scale": 1})
    plan.execute({X: ramp(), Y: y, "scale": 1})
    assert (y == scaled(ramp(), 1)).all()


def test_empty_tensors_are_checked_and_nothing_is_launched(wrap):
    plan = make_plan(count=0)
    plan.execute({"x": wrap(ramp(0)), "y": wrap(ramp(0))})
    with pytest.raises(ArrayError, match="has shape"):
        plan.execute({"x": wrap(ramp(0)), "y": wrap(ramp(1))})


def test_the_caller_s_workspace_is_checked_and_used(wrap):
    plan, memory = make_plan(), ramp(12)
    buffers = {"x": wrap(memory[:, :8]), "y": wrap(ramp()), "scale": 5}
    for workspace in ramp(12), ramp(12):
        plan.execute(buffers, workspace=wrap(workspace[:, :10]))
        assert workspace.tolist() == [[0, 5, 10, 15, 20, 25, 30, 35, 8, 9, 10, 11]]
    for wrong, message in [
        (ramp(7), "has 28 bytes; the plan needs 32"),
        (ramp(16)[:, ::2], "is not contiguous"),
        (ramp(12)[:, 1:11], "is aligned to 4 bytes"),
        (memory[:, :10], 'overlaps tensor "x"'),
    ]:
        with pytest.raises(ArrayError, match=f"the workspace {message}"):
            plan.execute(buffers, workspace=wrap(wrong))


def test_a_wrong_stream_or_container_is_refused():
    with pytest.raises(ArrayError, match="expected a stream or its handle, found 'main'"):
        make_plan().execute({"x": ramp(), "y": ramp(), "scale": 5}, stream="main")
    with pytest.raises(ArrayError, match="expected a dict"):
        make_plan().execute([ramp(), ramp()])


def test_launch_takes_bare_addresses():
    x, y, workspace = ramp(), ramp(), ramp()
    make_plan().launch({X: x.ctypes.data, Y: y.ctypes.data, SCALE: 4}, workspace.ctypes.data, 0)
    assert (y == scaled(x, 4)).all()


def changed_first_launch(**changes):
    recipe = scaling_recipe()
    return replace(recipe, launches=(replace(recipe.launches[0], **changes),))


@pytest.mark.parametrize(
    ("place", "argument", "message"),
    [
        (5, Pointer("extra", X), "stage takes 5 parameters, but args_signature lists 6"),
        (2, Scalar("n", "i64", 1), "a 32-bit integer as parameter 3, but args_signature passes n, a 64-bit integer"),
        (2, Scalar("n", "f32", 1), "a 32-bit integer as parameter 3, but args_signature passes n, a 32-bit float"),
        (1, Scalar("n", "i64", 1), "takes a pointer as parameter 2"),
        (2, Scalar("n", "i32", 2**31), "the argument n must be a number that fits i32, not 2147483648"),
    ],
)
def test_arguments_must_fit_the_real_parameters(place, argument, message):
    arguments = list(scaling_recipe().launches[0].arguments)
    arguments[place : place + 1] = [argument]
    with pytest.raises(LaunchError, match=re.escape(message)):
        Plan(changed_first_launch(arguments=tuple(arguments)), find_device("cpu"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shared_mem_bytes": 232449}, "needs 232449 bytes of shared memory .* cpu has 232448; use smaller"),
        ({"block": (64, 32, 1)}, "2048 threads in a block, and can have 1024"),
    ],
)
def test_a_launch_must_fit_the_device(changes, message):
    with pytest.raises(LaunchError, match=message):
        Plan(changed_first_launch(**changes), find_device("cpu"))


def test_threads_share_a_plan_while_its_kernels_are_evicted(monkeypatch):
    monkeypatch.setattr("ingestor.backends.device.MAX_LOADED_KERNELS", 1)
    shared = make_plan(count=5000)

    def work(thread):
        x, y = ramp(5000) + thread, ramp(5000)
        for step in range(12):
            plan = shared if step % 3 else make_plan(count=5000, tag=thread % 2)
            plan.execute({"x": x, "y": y, "scale": step}, stream=step % 2 * (100 + thread + step))
            assert (y == scaled(x, step)).all()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_an_evicted_kernel_is_unloaded_with_its_last_plan(monkeypatch):
    monkeypatch.setattr("ingestor.backends.device.MAX_LOADED_KERNELS", 1)
    plan = make_plan(tag=1)
    kernel = weakref.ref(next(reversed(plan.device._loaded.values())))
    make_plan()
    assert kernel() is not None
    del plan
    gc.collect()
    assert kernel() is None


@pytest.mark.parametrize("name", ["HALF", "BFLOAT16", "INT64", "UINT8", "BOOLEAN", "FP8_E4M3", "FP8_E5M2"])
def test_libraries_agree_on_dtypes_and_strides(name):
    torch = pytest.importorskip("torch")
    array = np.zeros((3, 4), numpy_dtype(name))
    tensor = torch.zeros(3, 4, dtype=getattr(torch, array.dtype.name))
    views = [describe(each) for each in (array.T[1:], tensor.T[1:], DlpackOnly(tensor.T[1:]))]
    assert {(view.dtype, view.element_bytes, view.dims, view.strides) for view in views} == {
        (name, array.itemsize, (3, 3), (1, 4))
    }
    assert views[1].address == views[2].address == tensor.data_ptr() + array.itemsize
