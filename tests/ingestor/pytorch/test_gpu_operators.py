"""Operators that PyTorch runs only on a GPU. They can be traced anywhere, and the reference stands in for kernels."""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from ingestor.pytorch import report
from tests.ingestor.pytorch.engines import write_training_engines

aten = torch.ops.aten

ATTENTION = {
    "flash": lambda *qkv: aten._scaled_dot_product_flash_attention(*qkv, 0.0, True, scale=0.2),
    "efficient": lambda *qkv: aten._scaled_dot_product_efficient_attention(*qkv, None, True, 0.0, True, scale=0.2),
    "cudnn": lambda *qkv: aten._scaled_dot_product_cudnn_attention(*qkv, None, True, 0.0, True, scale=0.2),
}


@pytest.mark.parametrize("kernel", ATTENTION)
def test_attention_and_its_gradients(compiled, tmp_path, kernel):
    write_training_engines(tmp_path)
    inputs, dy = [torch.randn(1, 2, 32, 8, requires_grad=True) for _ in range(3)], torch.randn(1, 2, 32, 8)
    ours = compiled(lambda *qkv: ATTENTION[kernel](*qkv)[0])(*inputs)
    theirs = F.scaled_dot_product_attention(*inputs, is_causal=True, scale=0.2)
    assert_close(*([y, *torch.autograd.grad(y, inputs, dy)] for y in (ours, theirs)))
    assert [each.engine for each in report().taken] == ["test:sdpa_fwd", "test:sdpa_bwd"]


def test_the_gradients_of_rms_norm(compiled, tmp_path):
    write_training_engines(tmp_path)
    x, weight, dy = torch.randn(3, 8, requires_grad=True), torch.randn(8, requires_grad=True), torch.randn(3, 8)
    wanted = torch.autograd.grad(F.rms_norm(x, [8], weight, 0.1), [x, weight], dy)
    with torch.no_grad():
        inverse = (x.square().mean(-1, keepdim=True) + 0.1).rsqrt()
        run = compiled(lambda *given: aten._fused_rms_norm_backward(dy, given[0], [8], *given[1:], [True, True]))
        assert_close(run(x, inverse, weight), wanted)
    assert [each.engine for each in report().taken] == ["test:rms_norm_bwd"]
