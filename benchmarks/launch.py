"""Host time of one checked `plan.execute` on PyTorch tensors, beside Triton and PyTorch. Needs a GPU.

python -m benchmarks.launch

The problems are so small that the GPU keeps up, and what is timed is the call.
"""

from benchmarks.measure import print_table, side_by_side
from ingestor import Library
from ingestor.backends import find_device
from umd.graph import GraphBuilder

SHAPE = (1, 8, 8, 8)
BLOCK = 512


def relu_contenders(torch, library):
    import triton
    import triton.language as tl

    @triton.jit
    def triton_relu(x, y, count, block: tl.constexpr):
        i = tl.program_id(0) * block + tl.arange(0, block)
        tl.store(y + i, tl.maximum(tl.load(x + i, i < count), 0), i < count)

    builder = GraphBuilder()
    builder.output(builder.relu(builder.tensor("x", SHAPE)), "y")
    plan = library.plan(builder.build())
    x, y = torch.randn(SHAPE, device="cuda"), torch.empty(SHAPE, device="cuda")
    count = x.numel()
    plan.execute({"x": x, "y": y})
    torch.testing.assert_close(y, x.relu())
    return {
        "ukd": lambda: plan.execute({"x": x, "y": y}),
        "Triton": lambda: triton_relu[(count // BLOCK,)](x, y, count, BLOCK),
        "torch.relu_": y.relu_,
    }


def conv_contenders(torch, library):
    builder = GraphBuilder()
    shapes = {"x": SHAPE, "w": (8, 8, 1, 1), "bias": (1, 8, 1, 1)}
    operands = [builder.tensor(name, shape) for name, shape in shapes.items()]
    builder.output(builder.relu(builder.add(builder.conv(*operands[:2]), operands[2])), "y")
    plan = library.plan(builder.build())
    x, w, bias, y = (torch.randn(shape, device="cuda") for shape in (*shapes.values(), SHAPE))
    flat_bias, conv2d = bias.flatten(), torch.nn.functional.conv2d
    plan.execute({"x": x, "w": w, "bias": bias, "y": y})
    torch.testing.assert_close(y, conv2d(x, w, flat_bias).relu_())
    return {
        "ukd": lambda: plan.execute({"x": x, "w": w, "bias": bias, "y": y}),
        "conv2d(...).relu_()": lambda: conv2d(x, w, flat_bias).relu_(),
        "cudnn_convolution_relu": lambda: torch.cudnn_convolution_relu(x, w, flat_bias, (1, 1), (0, 0), (1, 1), 1),
    }


def main():
    device = find_device()
    if device.target.backend != "cuda":
        print("\nLaunch times need an NVIDIA GPU, with PyTorch and Triton.")
        return
    import torch

    torch.backends.cudnn.allow_tf32 = False
    library, rows = Library(), []
    for stream_name, stream in {"default": torch.cuda.default_stream(), "another": torch.cuda.Stream()}.items():
        for work, contenders in {"ReLU": relu_contenders, "convolution + bias + ReLU": conv_contenders}.items():
            with torch.cuda.stream(stream):
                times = side_by_side(contenders(torch, library))
            ours = times.pop("ukd")
            rows += [(work, stream_name, ours, peer, time, f"{time / ours:.2f}x") for peer, time in times.items()]
    header = ("Work", "Stream", "ukd, µs", "Peer", "Peer, µs", "Speed")
    print_table(f"Host time of a call, {device.product}", header, rows)


if __name__ == "__main__":
    main()
