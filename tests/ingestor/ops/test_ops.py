import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from ingestor import Library, NoKernelError, ops
from ingestor.ops import eager
from ingestor.runtime.arrays import ArrayError
from tests.ingestor.ops.like_pytorch import LikePyTorch
from tests.ingestor.ops.with_pytorch import WithPyTorch
from umd.files.errors import UkdError


class TestOnTheCpu(LikePyTorch, WithPyTorch):
    @pytest.fixture
    def where(self):
        return "cpu"


def numbers(*dims, dtype=np.float32):
    return np.random.default_rng(dims).integers(-9, 10, dims).astype(dtype)


VIEWS = {
    "transposed": lambda x: x.T,
    "reversed": lambda x: x[::-1, :, ::-1],
    "byte-swapped": lambda x: x.astype(">f4"),
    "off by a byte": lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    "a field of a record": lambda x: np.rec.fromarrays([x, x.astype("i1")])["f0"],
    "broadcast": lambda x: np.broadcast_to(x[0, :, :1], x.shape),
    "empty": lambda x: x[:, :0],
}


@pytest.mark.parametrize("view", VIEWS)
def test_any_numpy_view(view):
    x = VIEWS[view](numbers(2, 3, 4))
    np.testing.assert_array_equal(ops.relu(x), np.maximum(x, 0), strict=True)


def test_a_view_after_the_packed_tensor_of_the_same_dims():
    whole = numbers(2, 8, 2, 2)
    for x in (whole[:, :4].copy(), whole[:, :4]):
        np.testing.assert_array_equal(ops.relu(x), np.maximum(x, 0))


def test_relu_keeps_nan():
    x = np.array([np.nan, -1, 2, np.inf, -np.inf], ml_dtypes.bfloat16)
    np.testing.assert_array_equal(ops.relu(x).astype(float), [np.nan, 0, 2, np.inf, 0])


def test_broadcasting_is_not_ignored():
    assert ops.add(np.float32([[[1, 2], [3, 4]]]), np.float32([[[10], [20]]])).tolist() == [[[11, 12], [23, 24]]]


def test_a_new_number_needs_no_new_plan_and_old_plans_go(monkeypatch):
    monkeypatch.setattr(eager, "_plans", {})
    monkeypatch.setattr(eager, "MAX_PLANS", 2)
    x = numbers(8)
    assert ops.add(x, 1).tolist() == (x + 1).tolist()
    assert ops.add(np.float32(0.5), x).tolist() == (x + 0.5).tolist()
    assert len(eager._plans) == 1
    for size in range(1, 5):
        assert ops.relu(numbers(size)).shape == (size,)
    assert len(eager._plans) == 2


@pytest.mark.parametrize("out", [slice(0, 8), slice(4, 12), slice(7, None, -1), slice(16, 24)])
def test_out_may_lie_anywhere(out):
    whole, b = numbers(24), numbers(8)
    right = whole.copy()
    right[out] = whole[:8] + b
    target = whole[out]
    assert ops.add(whole[:8], b, out=target) is target
    np.testing.assert_array_equal(whole, right)


def test_relu_in_place_leaves_the_gaps():
    whole = -np.ones((2, 8, 2, 2), np.float32)
    ops.relu(whole[:, :4], inplace=True)
    assert whole.sum((0, 2, 3)).tolist() == [0] * 4 + [-8] * 4


def test_conv2d_pads_the_same_as_pytorch_and_takes_one_image():
    x, w = np.float32([[[1, 2, 3]]]), np.ones((1, 1, 1, 2), np.float32)
    assert ops.conv2d(x, w, padding="same").tolist() == [[[3, 5, 3]]]


X, W = numbers(1, 4, 5, 5), numbers(2, 4, 3, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.relu([1.0]), "input must be a NumPy array or a PyTorch tensor, not list"),
        (lambda: ops.relu(np.zeros(3)), "DOUBLE"),
        (lambda: ops.relu(np.zeros(3, np.int16)), "int16"),
        (lambda: ops.add(1, 2), "input must be"),
        (lambda: ops.add(numbers(2), numbers(3)), "do not broadcast"),
        (lambda: ops.add(numbers(2), 1, out=numbers(3)), r"out has shape \(3,\), but the result has \(2,\)"),
        (lambda: ops.conv2d(X[0, 0], W), "3 or 4 axes"),
        (lambda: ops.conv1d(X, W), "conv1d needs an input of 2 or 3 axes and a weight of 3"),
        (lambda: ops.conv3d(X, W, padding="same"), "conv3d needs an input of 4 or 5 axes and a weight of 5"),
        (lambda: ops.conv3d(X, W, stride=(1, 1)), "stride must be one integer or three"),
        (lambda: ops.conv2d(X, W, groups=2), "needs 8 input channels, not 4"),
        (lambda: ops.conv2d(X, W[:, :2]), "needs 2 input channels, not 4"),
        (lambda: ops.conv2d(X, W, numbers(1)), "bias has 1 elements, but there are 2"),
        (lambda: ops.conv2d(X, W, numbers(2, 1)), "one axis"),
        (lambda: ops.conv2d(X, W, stride=1.5), "stride must be one integer or two"),
        (lambda: ops.conv2d(X, W, stride=0), "stride must be"),
        (lambda: ops.conv2d(X, W, stride=2, padding="same"), "with a stride of 1"),
        (lambda: ops.conv2d(X, W, dilation=3), "larger than the padded input"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(UkdError, match=message):
        call()


def test_only_a_caller_who_allows_a_relaxation_gets_it(monkeypatch):
    asked, plan = [], Library.plan
    monkeypatch.setattr(eager, "_plans", {})
    monkeypatch.setattr(Library, "checked_relaxations", lambda self, allow: frozenset(allow))
    monkeypatch.setattr(Library, "plan", lambda *given, allow, **more: asked.append(allow) or plan(*given, **more))
    for options in {}, {"allow": ["winograd", "tf32"]}, {"allow": "winograd"}, {}:
        ops.conv2d(X[0], W, **options)
    assert asked == [[], ["winograd", "tf32"], ["winograd"]]


def test_a_gradient_is_not_lost_in_a_numpy_result():
    torch = pytest.importorskip("torch")
    x, array = torch.ones(8, requires_grad=True), np.ones(8, np.float32)
    for operands, out in ((array, x), None), ((x, x), array):
        with pytest.raises(ArrayError, match="a NumPy result would lose"):
            ops.add(*operands, out=out)
    with torch.no_grad():
        assert ops.add(array, x).tolist() == [2] * 8


def test_a_mask_or_a_unit_is_refused_even_after_a_plain_array():
    class Metres(np.ndarray):
        def __array_ufunc__(self, *arguments, **options):
            return NotImplemented

    x = numbers(8)
    for odd, message in (np.ma.masked_less(x, 0), "masked array"), (x.view(Metres), "Metres has arithmetic of its own"):
        for view in slice(None), slice(None, None, -1):
            ops.add(x, x[view], out=ops.add(x, x[view]))
            with pytest.raises(ArrayError, match=message):
                ops.add(x, odd[view])
            with pytest.raises(ArrayError, match=message):
                ops.add(x, x, out=odd[view])


def test_other_subclasses_give_what_a_ufunc_gives(tmp_path):
    x = numbers(2, 4)
    mapped = np.memmap(tmp_path / "x", x.dtype, "w+", shape=x.shape)
    for other in x.view(np.matrix), mapped:
        assert type(ops.add(x, other)) is type(np.add(x, other))
        np.testing.assert_array_equal(ops.add(x, other), x + other)


def test_numpy_callers_never_import_pytorch():
    script = "import sys, numpy; from ingestor import ops; ops.relu(numpy.ones(8, 'f')); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_a_read_only_array_is_not_overwritten():
    x = numbers(8)
    x.flags.writeable = False
    for view in (x, x[::-1]):
        with pytest.raises(ArrayError, match="read-only"):
            ops.relu(view, inplace=True)


def test_a_number_beyond_float32_is_infinite():
    assert (ops.add(numbers(8), -1e300) == -np.inf).all()


def test_an_integer_out_is_refused_whatever_its_strides():
    x, out = np.full(4, 0.75, np.float32), np.zeros(4, np.int32)
    for view in (out, out[::-1]):
        with pytest.raises(NoKernelError):
            ops.add(x, x, out=view)
