from functools import partial

import pytest

from ingestor import ops
from ingestor.runtime.arrays import ArrayError
from tests.ingestor.ops.like_pytorch import LikePyTorch
from tests.ingestor.ops.with_pytorch import BIAS, W, WithPyTorch, X, network


class TestOnAGpu(LikePyTorch, WithPyTorch):
    @pytest.fixture
    def where(self, gpu, torch):
        if not torch.cuda.is_available():
            pytest.skip("this PyTorch cannot use the GPU")
        return "cuda"

    def test_calls_can_be_captured(self, torch, random):
        x, bias = random(4, 64), random(64)
        # The first call of each kind is made during the capture, and the second is familiar.
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = ops.relu(ops.relu(ops.add(x, bias)))
        x.neg_()
        graph.replay()
        assert torch.equal(y, (x + bias).relu())

    def test_inductor_compiles_a_training_step_with_dynamic_shapes(self, torch, theirs, whole):
        compiled = torch.compile(partial(network, ops), fullgraph=True, dynamic=True)
        for batch, layout in (2, torch.contiguous_format), (3, torch.channels_last):
            x, w, bias = whole((batch, *X[1:]), W, BIAS)
            operands = [each.requires_grad_() for each in (x.contiguous(memory_format=layout), w, bias)]
            results = compiled(*operands), network(theirs, *operands)
            torch.testing.assert_close(*[(y, torch.autograd.grad(y.sum(), operands)) for y in results])

    def test_operands_on_different_devices_are_refused(self, random):
        with pytest.raises(ArrayError, match="is on cpu"):
            ops.add(random(4), random(4).cpu())

    def test_more_elements_than_32_bits_can_count(self, torch, where):
        x = torch.ones(2, 1024, 1024, 1024, dtype=torch.half, device=where)
        ops.add(x, torch.tensor([1, 2], dtype=torch.half, device=where).view(2, 1, 1, 1), out=x)
        assert (x.amin((1, 2, 3)).tolist(), x.amax((1, 2, 3)).tolist()) == ([2, 3], [2, 3])
