"""Tests of `Plan.execute` under PyTorch's autograd, tracers and subclasses. A subclass says on which device."""

import copy

import pytest

from ingestor.runtime.arrays import ArrayError
from ingestor.runtime.operands import Operands
from ingestor.runtime.plan import Plan
from tests.ingestor.runtime.plans import scaled, scaling_recipe


class EitherCalls:
    @pytest.fixture(params=[True, False], ids=["private calls", "public calls"])
    def either_calls(self, request, torch, monkeypatch):
        from ingestor.runtime import pytorch

        monkeypatch.setattr(pytorch, "PRIVATE_CALLS", pytorch.PRIVATE_CALLS and request.param)
        monkeypatch.setattr("ingestor.ops.pytorch._shortcuts", {})


@pytest.mark.usefixtures("either_calls")
class PlansInPyTorch(EitherCalls):
    @pytest.fixture
    def ones(self, torch, device):
        return lambda **options: torch.ones(1, 8, device="cpu" if device.name == "cpu" else "cuda", **options)

    @pytest.fixture
    def execute(self, device, ones):
        """Runs a plan to which plain tensors are already familiar, and gives its output."""
        plan = Plan(scaling_recipe(), device)

        def execute(x, y, workspace=None):
            plan.execute({"x": x, "y": y, "scale": 2}, workspace=workspace)
            return y

        execute(ones(), ones(), ones())
        return execute

    def test_a_module_that_holds_a_used_plan_is_copied_and_saved(self, torch, device, ones, tmp_path):
        module = torch.nn.Module()
        module.plan = Plan(scaling_recipe(), device)
        module.plan.execute({"x": ones(), "y": (right := ones()), "scale": 2})
        torch.save(module, tmp_path / "module")
        for twin in copy.deepcopy(module), torch.load(tmp_path / "module", weights_only=False):
            twin.plan.execute({"x": ones(), "y": (y := ones()), "scale": 2})
            assert torch.equal(y, right)

    @pytest.mark.parametrize("familiar", [False, True])
    @pytest.mark.parametrize("written", ["y", "workspace"])
    def test_autograd_learns_of_each_write(self, execute, ones, familiar, written, monkeypatch):
        tensors = {"x": ones(), "y": ones(), "workspace": ones()}
        products = {name: (ones(requires_grad=True) * tensor).sum() for name, tensor in tensors.items()}
        if familiar:
            monkeypatch.delattr(Operands, "check")
        else:
            tensors["x"] = tensors["x"].as_strided((1, 8), (1, 1))
        assert execute(**tensors).tolist() == scaled([[1] * 8], 2).tolist()
        products["x"].backward()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            products[written].backward()

    def test_a_leaf_is_overwritten_only_under_no_grad(self, torch, execute, ones):
        leaf = ones(requires_grad=True)
        for y, workspace in (leaf, None), (leaf[:], None), (ones(), leaf):
            with torch.no_grad():
                execute(ones(), y, workspace)
                leaf.fill_(1)
            with pytest.raises(ArrayError, match=r"requires grad"):
                execute(ones(), leaf[:] if y._is_view() else y, workspace)
            assert (leaf == 1).all()

    def test_a_gradient_is_never_dropped(self, torch, execute, ones):
        weight, y = torch.nn.Parameter(ones()), ones()
        with torch.no_grad():
            assert not execute(weight, y).requires_grad
        for x, output in (weight, y), (weight, y), (ones(), weight * 3):
            assert execute(x, output).tolist() == scaled([[1] * 8], 2).tolist()
            with pytest.raises(ArrayError, match=r'"y" .* has no derivative'):
                (weight + output).sum().backward()
        assert not execute(ones(), y).requires_grad

    def test_inside_an_autograd_function(self, torch, execute, ones):
        class Scale(torch.autograd.Function):
            forward = staticmethod(lambda context, x: execute(x, ones()))
            backward = staticmethod(lambda context, grad: 2 * grad)
            jvp = backward

        x, forward_ad = ones(requires_grad=True), torch.autograd.forward_ad
        (x + Scale.apply(x)).sum().backward()
        assert (x.grad == 3).all()
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(ones(), ones())
            assert (forward_ad.unpack_dual(Scale.apply(dual)).tangent == 2).all()
            with pytest.raises(ArrayError, match="forward-mode tangent"):
                execute(dual, ones())

    def test_inference_tensors(self, torch, execute, ones):
        weight = torch.nn.Parameter(ones())
        with torch.inference_mode():
            for _ in range(2):
                assert execute(weight, ones()).tolist() == scaled([[1] * 8], 2).tolist()

    @pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
    def test_tracers_are_refused_outside_a_custom_op(self, torch, execute, ones):
        from torch._subclasses import FakeTensorMode
        from torch.fx.experimental.proxy_tensor import make_fx

        x, y = ones(), ones()
        for trace in (
            lambda: make_fx(lambda x, y: execute(x, y))(x, y),
            lambda: make_fx(lambda x, y: execute(x, y), pre_dispatch=True)(x, y),
            lambda: torch.jit.trace(lambda x, y: execute(x, y), (x, y)),
        ):
            with pytest.raises(ArrayError, match="cannot be seen by"):
                trace()
        with FakeTensorMode(), pytest.raises(ArrayError, match="cannot be seen by"):
            execute(x, y)
        assert (y == 1).all()
        scale = torch.library.custom_op(
            "ukd_tests::scale", lambda x: execute(x, ones()), mutates_args=(), schema="(Tensor x) -> Tensor"
        )
        assert make_fx(lambda x: scale(x))(x)(3 * x).tolist() == scaled([[3] * 8], 2).tolist()

    @pytest.mark.filterwarnings("error:Dynamo does not know")
    def test_torch_compile_runs_it_between_graphs(self, torch, execute, ones):
        compiled = torch.compile(lambda x: execute(x + 1, torch.empty_like(x)) + 1, backend="aot_eager")
        for value in 1, 2:
            assert compiled(value * ones()).tolist() == (scaled([[value + 1] * 8], 2) + 1).tolist()

    def test_a_subclass_with_operators_of_its_own_is_refused(self, torch, execute, ones):
        class Tagged(torch.Tensor):
            pass

        class Metres(Tagged):
            __torch_function__ = classmethod(lambda *arguments: NotImplemented)

        assert execute(ones().as_subclass(Tagged), ones()).tolist() == scaled([[1] * 8], 2).tolist()
        with pytest.raises(ArrayError, match="Metres has operators of its own"):
            execute(ones().as_subclass(Metres), ones())
