"""Tests of `ingestor.ops` under PyTorch's autograd, tracers, modes and subclasses. A subclass says on which device."""

import pytest

from ingestor import ops
from ingestor.runtime.arrays import ArrayError
from tests.ingestor.runtime.plans_in_pytorch import EitherCalls

X, W, BIAS = (2, 4, 5, 6), (4, 2, 2, 3), (4,)
# The last is channels last.
RESHAPES = (lambda x: x[..., 0], lambda x: x[:, :, :, None].movedim(1, -1).contiguous().movedim(-1, 1))


def same_conv(functions, x, w, bias):
    return functions.conv2d(x, w, bias, padding="same", groups=2, relu=True)


def network(functions, x, w, bias):
    y = functions.add(same_conv(functions, x, w, bias), x)
    return functions.relu(functions.add(y, -1), inplace=True, negative_slope=0.25)


def signals(functions, x, w, bias):
    """Convolves a batch of images as volumes, and then as lines. Both pad one end more than the other."""
    y = functions.conv3d(x[:, :, :, None], w[..., None], bias, padding="same", groups=2, relu=True)
    return functions.conv1d(y.flatten(2), w[:, :, :, 0], padding="same", groups=2)


# Each is a function of `ops` or its stand-in, and the shapes of its operands.
CASES = {
    "relu": (lambda f, x: x + f.relu(x), [X]),
    "a slope": (lambda f, x: f.relu(x, negative_slope=0.25), [X]),
    "in place": (lambda f, x: f.relu(x * 2, inplace=True), [X]),
    "in place on a view": (lambda f, x: (y := x * 2) + f.relu(y[:1], inplace=True), [X]),
    "broadcasting": (lambda f, x, y: f.add(x, y), [(4, 1), (2, 1, 3)]),
    "a number": (lambda f, x: f.add(2, x), [X]),
    "out": (lambda f, x: f.add(x, x, out=x * 3), [X]),
    "same padding, fused": (same_conv, [X, W, BIAS]),
    "no bias, one image": (lambda f, x, w: f.conv2d(x, w, stride=2, padding=1, groups=2), [X[1:], W]),
    "three axes, then one": (signals, [X, W, BIAS]),
}


@pytest.mark.filterwarnings(
    "ignore:Using padding='same'", "ignore:.*torch.jit.*deprecated", "ignore:Converting a tensor"
)
class WithPyTorch(EitherCalls):
    @pytest.fixture
    def theirs(self, torch):
        functional = torch.nn.functional

        class Theirs:
            def relu(x, inplace=False, negative_slope=0):
                return functional.leaky_relu(x, negative_slope, inplace)

            def add(x, y, out=None):
                return x + y if out is None else out.copy_(x + y)

            def conv2d(*operands, relu=False, **options):
                y = getattr(functional, f"conv{operands[1].ndim - 2}d")(*operands, **options)
                return y.relu() if relu else y

            conv1d = conv3d = conv2d

        return Theirs

    @pytest.fixture
    def whole(self, torch, where):
        """Makes small whole numbers, on which every order of summing gives the same result."""
        torch.manual_seed(0)
        return lambda *shapes: [torch.randint(-2, 3, dims, device=where).float() for dims in shapes]

    @pytest.mark.parametrize("case", CASES)
    def test_first_and_second_derivatives(self, torch, theirs, whole, case):
        function, shapes = CASES[case]
        operands = [each.requires_grad_() for each in whole(*shapes)]

        def derivatives(functions):
            with torch.no_grad():
                plain = function(functions, *operands)
            y = function(functions, *operands)
            first = torch.autograd.grad(y.square().sum(), operands, create_graph=True)
            return plain, y, first, torch.autograd.grad(sum(each.square().sum() for each in first), operands)

        torch.testing.assert_close(derivatives(ops), derivatives(theirs), rtol=5e-3, atol=1e-3)

    def test_gradients_have_their_operands_types(self, torch, whole):
        x, y = whole(X, ())
        x, y = x.half().requires_grad_(), y.requires_grad_()
        total = ops.add(x, y)
        total.sum().backward()
        assert (total.dtype, x.grad.dtype, y.grad.item()) == (torch.half, torch.half, x.numel())

    def test_a_wrong_out_is_refused_when_gradients_are_recorded(self, whole):
        x, wide = whole((4,), (2, 4))
        for out, message in (wide, "out has shape"), (x.int(), "cannot hold"):
            with pytest.raises(ArrayError, match=message):
                ops.add(x.requires_grad_(), 1, out=out)

    def test_transforms(self, torch, theirs, whole):
        xs, w, bias = whole((3, *X), W, BIAS)

        def gradients_of_each_sample(functions):
            gradients = torch.func.grad(lambda *operands: network(functions, *operands).sum(), (0, 1, 2))
            return torch.vmap(gradients, (0, None, None))(xs, w, bias)

        torch.testing.assert_close(gradients_of_each_sample(ops), gradients_of_each_sample(theirs))
        assert torch.equal(torch.vmap(ops.relu, 1, 1)(xs), xs.relu())

    def test_forward_mode_is_refused(self, torch, whole, either_calls):
        (x,), forward_ad = whole(X), torch.autograd.forward_ad
        ops.relu(x)
        with forward_ad.dual_level(), pytest.raises(ArrayError, match="no forward-mode"):
            ops.relu(forward_ad.make_dual(x, x))
        for relu in ops.relu, lambda x: torch.ops.ukd.relu(x, 0.0):
            with pytest.raises(ArrayError, match="no forward-mode"):
                torch.func.jvp(relu, (x,), (x,))

    @pytest.mark.parametrize("tracer", ["real", "pre_dispatch", "jit", "export", "compile"])
    def test_a_trace_replays_on_other_data(self, torch, theirs, whole, tracer, either_calls):
        from torch.fx.experimental.proxy_tensor import make_fx

        class Network(torch.nn.Module):
            def forward(self, x, w, bias):
                return network(ops, x, w, bias)

        example, others = tuple(whole(X, W, BIAS)), whole(X, W, BIAS)
        Network()(*example)
        traced = {
            "real": lambda: make_fx(Network())(*example),
            "pre_dispatch": lambda: make_fx(Network(), pre_dispatch=True)(*example),
            "jit": lambda: torch.jit.trace(Network(), example),
            "export": lambda: torch.export.export(Network(), example).module(),
            "compile": lambda: torch.compile(Network(), fullgraph=True, backend="aot_eager"),
        }[tracer]()
        assert torch.equal(traced(*others), network(theirs, *others))

    def test_one_and_three_axes_are_traced_for_any_size(self, torch, theirs, whole):
        class Signals(torch.nn.Module):
            def forward(self, x, w, bias):
                return signals(ops, x, w, bias)

        example, others = tuple(whole(X, W, BIAS)), [each.requires_grad_() for each in whole((3, *X[1:]), W, BIAS)]
        exported = torch.export.export(Signals(), example, dynamic_shapes=({0: torch.export.Dim.DYNAMIC}, None, None))
        compiled = torch.compile(Signals(), fullgraph=True, dynamic=True, backend="aot_eager")
        results = [run(*others) for run in (exported.module(), compiled, lambda *given: signals(theirs, *given))]
        *ours, right = [(y, torch.autograd.grad(y.sum(), others)) for y in results]
        torch.testing.assert_close(ours, [right, right])

    def test_fake_and_meta_tensors_leave_no_trace(self, torch, theirs, whole, either_calls):
        from torch._subclasses import FakeTensorMode

        operands = whole(X, W, BIAS)
        for _ in range(2):
            with FakeTensorMode(allow_non_fake_inputs=True) as mode:
                fakes = [network(ops, *map(mode.from_tensor, operands)), ops.relu(operands[0])]
            assert [(type(each).__name__, each.shape) for each in fakes] == [("FakeTensor", X)] * 2
            assert network(ops, *(each.to("meta") for each in operands)).shape == X
            assert torch.equal(network(ops, *operands), network(theirs, *operands))
            assert torch.equal(ops.relu(operands[0]), operands[0].relu())

    def test_a_meta_tensor_does_not_mix_with_a_real_one(self, whole):
        (x,) = whole(X)
        with pytest.raises(ArrayError, match="different devices"):
            ops.add(x, x.to("meta"))
        with pytest.raises(ArrayError, match="out is on meta"):
            ops.add(x, x, out=x.to("meta"))

    def test_autocast(self, torch, theirs, whole, where):
        x, w, bias = whole(X, W, BIAS)
        same_conv(ops, x, w, bias)
        w.requires_grad_()
        with torch.autocast(where, torch.bfloat16):
            results = [same_conv(functions, x, w, bias) for functions in (ops, theirs)]
            assert ops.relu(x).dtype == torch.float32
        torch.testing.assert_close(*[(y, torch.autograd.grad(y.sum(), w)) for y in results])

    def test_subclasses_and_function_modes_have_their_turn(self, torch, whole, where):
        from torch.testing._internal.two_tensor import TwoTensor

        class Doubled(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, arguments=(), options=None):
                with torch._C.DisableTorchFunctionSubclass():
                    return 2 * function(*arguments, **options)

        class Tagged(torch.Tensor):
            pass

        (x,) = whole(X)
        right = ops.relu(x)
        assert torch.equal(ops.relu(x.as_subclass(Doubled)), 2 * right)
        assert type(tagged := ops.relu(x.as_subclass(Tagged))) is Tagged and torch.equal(tagged, right)
        pair = ops.relu(TwoTensor(x, -x))
        assert torch.equal(pair.a - pair.b, x)
        with torch.device("meta"):
            assert torch.equal(ops.relu(x), right)

    def test_lazy_negations_and_zeros(self, torch, whole, where, either_calls):
        (x,) = whole(X)
        for _ in range(2):
            assert torch.equal(ops.add(x, x.clone()), 2 * x)
            assert not ops.add(x, x._neg_view()).any()
            assert torch.equal(ops.add(x, torch._efficientzerotensor(X, device=where)), x)
        with pytest.raises(ArrayError, match="not a dense tensor"):
            ops.add(x, x.to_sparse())

    def test_familiar_calls_are_right_and_note_their_writes(self, torch, theirs, whole, either_calls, monkeypatch):
        network(ops, *whole(X, W, BIAS))
        ops.add(*whole(X, X), out=whole(X)[0])
        monkeypatch.delattr("ingestor.ops.eager.call")
        operands = whole(X, W, BIAS)
        assert torch.equal(network(ops, *operands), network(theirs, *operands))
        x, y, out = whole(X, X, X)
        version = out._version
        assert torch.equal(ops.add(x, y, out=out), x + y) and out._version > version

    def test_the_operators_pass_pytorch_s_checks(self, torch, whole):
        ops.relu(*whole(X))
        x, w, bias = (each.requires_grad_() for each in whole(X, W, BIAS))
        check, operators = torch.library.opcheck, torch.ops.ukd
        check(operators.relu, (x, 0.25))
        check(operators.add, (x, bias.detach()[:, None, None].requires_grad_()))
        check(operators.add_number, (x, 2.0))
        check(operators.conv2d, (x, w, bias, [1, 1], [0, 1], [1, 1], [1, 1], 2, True, ""))
        line, volume = ([reshape(each).detach().requires_grad_() for each in (x, w)] for reshape in RESHAPES)
        check(operators.conv1d, (*line, None, [1], [0], [1], [1], 2, False, ""))
        check(operators.conv3d, (*volume, bias, [1, 1, 1], [0, 0, 1], [1, 0, 1], [1, 1, 1], 2, True, ""))
