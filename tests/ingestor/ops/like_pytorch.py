"""Tests of `ingestor.ops` on PyTorch's tensors. A subclass says on which device."""

import pytest

from ingestor import ops
from ingestor.runtime.arrays import ArrayError
from ingestor.runtime.operands import Operands


class LikePyTorch:
    @pytest.fixture
    def torch(self):
        return pytest.importorskip("torch")

    @pytest.fixture
    def random(self, torch, where):
        torch.manual_seed(0)
        return lambda *dims, dtype=None: torch.randn(dims, dtype=dtype, device=where)

    def test_relu_keeps_the_layout_and_reads_an_unaligned_view(self, torch, random):
        x = random(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
        torch.testing.assert_close(ops.relu(x), x.relu(), check_stride=True)
        torch.testing.assert_close(ops.relu(x, negative_slope=0.1), torch.nn.functional.leaky_relu(x, 0.1))
        whole = random(42, dtype=torch.bfloat16)
        for view in (whole[:-1], whole[1:]):
            assert torch.equal(ops.relu(view), view.relu())

    def test_add_broadcasts_and_promotes(self, torch, random):
        a = random(3, 1, 8, dtype=torch.half)
        for b in (random(5, 1).expand(5, 8), random(), 2):
            torch.testing.assert_close(ops.add(a, b), a + b, atol=2e-3, rtol=1e-3)

    def test_conv2d(self, torch, random):
        x = random(2, 4, 9, 16)[..., ::2].permute(0, 1, 3, 2)
        w, bias = random(6, 2, 2, 3), random(12)[::2]
        doubles = (x.double(), w.double(), bias.double())
        options = {"padding": (0, 2), "stride": [2, 1], "dilation": 2, "groups": 2}
        torch.testing.assert_close(
            ops.conv2d(x, w, bias, relu=True, **options), torch.conv2d(*doubles, **options).relu().float()
        )

    def test_conv1d_and_conv3d_give_pytorch_s_layouts(self, torch, random):
        line, w = random(2, 9, 4).transpose(1, 2), random(6, 4, 3)
        right = torch.conv1d(line.double(), w.double(), stride=2).float()
        torch.testing.assert_close(ops.conv1d(line, w, stride=[2]), right, check_stride=True)
        volume, w, bias = random(2, 3, 4, 5, 4).movedim(-1, 1), random(6, 4, 2, 1, 3), random(6)
        right = torch.conv3d(volume.double(), w.double(), bias.double(), padding=(1, 0, 2)).float()
        for needs_grad in False, True:
            y = ops.conv3d(volume, w.requires_grad_(needs_grad), bias, padding=(1, 0, 2))
            torch.testing.assert_close(y, right)
            assert y.is_contiguous(memory_format=torch.channels_last_3d)

    def test_repeated_calls_in_place_skip_the_full_checks(self, torch, random, monkeypatch):
        x = random(8)
        right = 4 * x
        ops.add(x, x, out=x)
        monkeypatch.delattr(Operands, "check")
        assert torch.equal(ops.add(x, x, out=x), right)

    def test_a_plan_made_in_inference_mode_serves_outside_it(self, torch, random):
        with torch.inference_mode():
            assert (ops.relu(ops.relu(random(11)), inplace=True) >= 0).all()
        assert not ops.relu(random(11)).is_inference()

    def test_autograd_learns_of_a_write_in_place(self, torch, random):
        x, weight = random(8), random(8).requires_grad_()
        product = (x * weight).sum()
        assert ops.relu(x, inplace=True) is x
        assert (x >= 0).all()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.backward()
        with pytest.raises(ArrayError, match="requires grad"):
            ops.relu(weight, inplace=True)
