"""Writes the problems that the built-in engines' models are trained on.

python -m benchmarks.tuning_shapes DIR [--count 1000] [--seed 0]

DIR/conv.csv is a shape table, and DIR/pointwise holds ReLU and add graphs. No layer of benchmarks/networks.py is among
them, at any batch, type or layout: those networks are the test.
"""

import argparse
import math
import random
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

from benchmarks.networks import NETWORKS
from uhd.timings.csv_files import write_csv
from umd.graph import GraphBuilder
from umd.graph.shapes import output_extent

# Each choice with its weight. Most of the weight is on what benchmarks/conv.py measures.
KINDS = {"1x1": 34, "dense": 26, "depthwise": 16, "stem": 7, "patch": 3, "grouped": 5, "dilated": 4, "1-D": 3, "3-D": 2}
FORMATS = {
    ("float", "nchw"): 38,
    ("half", "nhwc"): 30,
    ("bfloat16", "nhwc"): 16,
    ("float", "nhwc"): 7,
    ("half", "nchw"): 6,
    ("bfloat16", "nchw"): 3,
}
BATCHES = {1: 36, 2: 2, 4: 3, 8: 4, 16: 4, 32: 40, 64: 5, 128: 3, 256: 3}
EPILOGUES = {(1, 1): 85, (0, 0): 9, (1, 0): 3, (0, 1): 3}

# The reference then takes a few seconds at most, which is less than the problem's kernels take to compile.
MOST_ELEMENTS, MOST_WINDOW_ELEMENTS, MOST_FLOPS = 40e6, 500e6, 64e9
GENERATED = 3000
PADS = ("pad_d", "pad_h", "pad_w")


class Shape(NamedTuple):
    size: tuple[int, ...]
    inputs: int
    outputs: int
    taps: tuple[int, ...]
    stride: int = 1
    groups: int = 1
    dilation: int = 1

    @property
    def padding(self):
        """A filter that is no longer than its stride cuts the input into patches."""
        return tuple(self.dilation * (taps - 1) // 2 if taps > self.stride else 0 for taps in self.taps)

    @property
    def kind(self):
        tests = {
            f"{len(self.size)}-D": len(self.size) != 2,
            "dilated": self.dilation > 1,
            "depthwise": 1 < self.groups == self.inputs,
            "grouped": self.groups > 1,
            "stem": self.inputs <= 4,
            "1x1": max(self.taps) == 1,
            "patch": self.taps[0] == self.stride > 1,
        }
        return next((kind for kind, holds in tests.items() if holds), "dense")

    def is_cheap(self, batch):
        axes = zip(self.size, self.padding, self.taps, strict=True)
        pixels = batch * math.prod(output_extent(n, t, p, p, self.stride, self.dilation) for n, p, t in axes)
        windows = pixels * self.inputs * math.prod(self.taps)
        elements = batch * self.inputs * math.prod(self.size) + pixels * self.outputs
        flops = 2 * windows * self.outputs / self.groups
        return elements <= MOST_ELEMENTS and windows <= MOST_WINDOW_ELEMENTS and flops <= MOST_FLOPS


def square(size, inputs, outputs, taps=1, stride=1, groups=1, dilation=1):
    return Shape((size, size), inputs, outputs, (taps, taps), stride, groups, dilation)


def bottlenecks(size, inputs, stages):
    """A stage is its inner width, its outer width, its stride and its groups."""
    for inner, outer, stride, groups in stages:
        yield from (square(size, inputs, inner), square(size, inner, inner, 3, stride, groups))
        yield square(size, inputs, outer, 1, stride)
        size, inputs = size // stride, outer
        yield from (square(size, inner, outer), square(size, outer, inner), square(size, inner, inner, 3, 1, groups))


def inverted_residuals(size, inputs, blocks):
    """A block is its hidden width, its outputs, its filter and its stride."""
    for hidden, outputs, taps, stride in blocks:
        if hidden != inputs:
            yield square(size, inputs, hidden)
        yield square(size, hidden, hidden, taps, stride, hidden)
        size, inputs = -(-size // stride), outputs
        yield square(size, hidden, outputs)


def efficientnet(size, widths):
    yield square(size, 3, widths[0], 3, 2)
    blocks = [(widths[0], widths[1], 3, 1)]
    windows = ((3, 2), (5, 2), (3, 2), (5, 1), (5, 2), (3, 1))
    for inputs, outputs, (taps, stride) in zip(widths[1:-1], widths[2:], windows, strict=True):
        blocks += [(6 * inputs, outputs, taps, stride), (6 * outputs, outputs, taps, 1)]
    yield from inverted_residuals(size // 2, widths[0], blocks)


def mobilenet_v1():
    size, inputs = 112, 32
    for outputs, stride in ((64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), (512, 1), (1024, 2), (1024, 1)):
        yield from inverted_residuals(size, inputs, [(inputs, outputs, 3, stride)])
        size, inputs = size // stride, outputs


def mobilenet_v3():
    yield square(224, 3, 16, 3, 2)
    hidden = (16, 64, 72, 72, 120, 240, 200, 184, 480, 672, 672, 960)
    outputs = (16, 24, 24, 40, 40, 80, 80, 80, 112, 112, 160, 160)
    taps, strides = (3, 3, 3, 5, 5, 3, 3, 3, 3, 3, 5, 5), (1, 2, 1, 2, 1, 2, 1, 1, 1, 1, 2, 1)
    yield from inverted_residuals(112, 16, zip(hidden, outputs, taps, strides, strict=True))


def densenet121():
    for size, first, last in ((56, 64, 256), (28, 128, 512), (14, 256, 1024), (7, 512, 1024)):
        yield from (square(size, inputs, 128) for inputs in range(first + 32, last, 160))
        yield from (square(size, 128, 32, 3), square(size, last, last // 2))


def googlenet():
    modules = ((28, 192, 96, 128, 16, 32), (28, 256, 128, 192, 32, 96), (14, 480, 96, 208, 16, 48))
    for size, inputs, a, b, c, d in (*modules, (14, 528, 160, 320, 32, 128), (7, 832, 192, 384, 48, 128)):
        yield from (square(size, inputs, a), square(size, a, b, 3), square(size, inputs, c), square(size, c, d, 5))
    yield square(56, 64, 192, 3)


def inception_v3():
    yield from (square(299, 3, 32, 3, 2), square(147, 32, 64, 3), square(73, 64, 80), square(35, 288, 384, 3, 2))
    yield from (square(35, 288, 64), square(35, 96, 96, 3), square(17, 768, 192), square(8, 2048, 320))
    yield from (Shape((17, 17), width, 192, taps) for width in (128, 160) for taps in ((1, 7), (7, 1)))
    yield from (square(8, 448, 384, 3), Shape((8, 8), 384, 384, (1, 3)))


def pyramid(size, inputs, widths, stride):
    """Pairs of 3x3 layers. Between them the image is halved, by a stride or by pooling."""
    for width in widths:
        yield square(size, inputs, width, 3, stride)
        size //= stride
        yield square(size, width, width, 3)
        size, inputs = size * stride // 2, width


def patch_stages(size, widths, taps):
    """A hierarchy that merges patches between stages, and mixes pixels with large depthwise filters."""
    yield square(size, 3, widths[0], 4, 4)
    for stage, width in enumerate(widths):
        side = size // 4 >> stage
        yield from (square(side, width, width, taps, groups=width), square(side, width, 4 * width))
        if stage < 3:
            yield square(side, width, 2 * width, 2, 2)


def audio():
    yield from (Shape((3000,), 80, 512, (3,)), Shape((3000,), 512, 512, (3,), 2), Shape((16000,), 1, 512, (10,), 5))
    yield from (Shape((3199,), 512, 512, (3,), 2), Shape((500,), 256, 256, (31,), groups=256))
    yield from (Shape((500,), 512, 1024, (1,)), Shape((1024,), 512, 512, (33,), groups=512))
    yield from (Shape((8192,), 64, 128, (3,), dilation=dilation) for dilation in (1, 4, 64))


def video():
    stages = ((16, 112, 3, 64), (16, 56, 64, 128), (8, 28, 128, 256), (4, 14, 256, 512), (2, 7, 512, 512))
    for (frames, size, inputs, outputs), taps in product(stages, ((3, 3, 3), (1, 3, 3), (3, 1, 1))):
        yield Shape((frames, size, size), inputs, outputs, taps)


def published() -> Iterator[tuple[str, Shape]]:
    """Layers after those of well-known networks."""
    strides = (1, 2, 2, 2)
    networks = {
        "alexnet": [square(224, 3, 64, 11, 4), square(27, 64, 192, 5), square(13, 192, 384, 3)],
        "resnet34": pyramid(56, 64, (128, 256, 512), 2),
        "resnext50": bottlenecks(56, 64, [(128 << i, 256 << i, strides[i], 32) for i in range(4)]),
        "wide_resnet50": bottlenecks(56, 64, [(128 << i, 256 << i, strides[i], 1) for i in range(4)]),
        "regnet_x_800mf": bottlenecks(112, 32, [(width, width, 2, width // 16) for width in (64, 128, 288, 672)]),
        "efficientnet_b0": efficientnet(224, (32, 16, 24, 40, 80, 112, 192, 320)),
        "efficientnet_b3": efficientnet(300, (40, 24, 32, 48, 96, 136, 232, 384)),
        "mobilenet_v1": mobilenet_v1(),
        "mobilenet_v3": mobilenet_v3(),
        "densenet121": densenet121(),
        "googlenet": googlenet(),
        "inception_v3": inception_v3(),
        "unet": pyramid(256, 3, (64, 128, 256, 512, 1024), 1),
        "latent_diffusion": pyramid(64, 4, (320, 640, 1280, 1280), 1),
        "deeplab_v3": [
            *(square(33, width, width, 3, dilation=rate) for width, rate in ((256, 2), (512, 4))),
            *(square(33, 2048, 256, 3, dilation=rate) for rate in (6, 12, 18)),
            square(33, 960, 960, 3, groups=960, dilation=2),
        ],
        "vit": [square(224, 3, 768, 16, 16), square(224, 3, 768, 32, 32), square(224, 3, 1024, 14, 14)],
        "audio": audio(),
        "video": video(),
    }
    return ((name, shape) for name, shapes in networks.items() for shape in shapes)


def generated(chance: random.Random) -> Iterator[Shape]:
    """As in real networks, channels grow as the image shrinks."""
    for width, size, taps in product((64, 80, 128), (192, 256, 288), (5, 7, 9)):
        yield from patch_stages(size, [width << stage for stage in range(4)], taps)
    for _ in range(GENERATED):
        size = chance.choice((6, 7, 7, 8, 10, 12, 13, 14, 14, 16, 20, 24, 26, 28, 28, 32, 40, 52, 56, 64, 96, 112, 200))

        def channels(size=size):
            step = chance.choices((1, 8, 16, 32, 64), (4, 12, 14, 30, 40))[0]
            return min(max(round(4500 / size * 2 ** chance.uniform(-2.3, 1.7) / step) * step, 16), 2560)

        inputs, outputs, stride = channels(), channels(), chance.choices((1, 2), (3, 1))[0]
        groups, image = chance.choice((2, 4, 8, 32)), chance.choice((96, 128, 160, 192, 240, 256, 320, 384, 512))
        yield chance.choice(
            (
                square(size, inputs, outputs, 1, chance.choices((1, 2), (6, 1))[0]),
                square(
                    size, inputs, chance.choice((inputs, outputs)), chance.choices((3, 5, 7), (20, 2, 1))[0], stride
                ),
                square(size, inputs, inputs, chance.choice((3, 3, 3, 5, 7)), stride, inputs),
                square(size, -inputs % groups + inputs, -outputs % groups + outputs, 3, stride, groups),
                square(size, inputs, inputs, 3, 1, chance.choice((1, 1, inputs)), chance.choice((2, 3, 4))),
                square(image, 3, chance.choice((16, 24, 32, 48, 64, 96)), *chance.choice(((3, 1), (3, 2), (7, 2)))),
            )
        )


def convolution_rows(count, seed):
    """Half of each kind comes from the published networks, as far as they have so many."""
    chance = random.Random(seed)
    held_out, seen = {square(*layer) for layers in NETWORKS.values() for layer in layers}, set()
    pools = {(kind, is_real): [] for kind in KINDS for is_real in (True, False)}
    for source, shape in (*published(), *(("generated", shape) for shape in generated(chance))):
        if shape._replace(dilation=1) not in held_out and shape not in seen and shape.is_cheap(1):
            seen.add(shape)
            pools[shape.kind, source != "generated"].append((source, shape))
    for kind, weight in KINDS.items():
        quota = round(count * weight / sum(KINDS.values()))
        real, invented = (chance.sample(pool, len(pool)) for pool in (pools[kind, True], pools[kind, False]))
        for source, shape in (real[: quota // 2] + invented + real[quota // 2 :])[:quota]:
            batch, (dtype, layout), (bias, relu) = (_draw(chance, each) for each in (BATCHES, FORMATS, EPILOGUES))
            while not shape.is_cheap(batch):
                batch //= 2
            row = {"source": source, "n": batch, "c": shape.inputs, "k": shape.outputs}
            for letters, values in (("dhw", shape.size), ("trs", shape.taps), (PADS, shape.padding)):
                row |= dict(zip(letters, (None, None, *values)[-3:], strict=True))
            window = {"stride": shape.stride, "dil": shape.dilation, "groups": shape.groups}
            yield row | window | {"dtype": dtype, "layout": layout, "bias": bias, "relu": relu}


def pointwise_graphs(seed):
    """From a thousand elements to thirty million, for each pack of ukd:relu and ukd:add."""
    chance = random.Random(seed)
    forms = ("relu", "relu", "relu_strided", "add", "add", "add_bias", "add_strided", "add_number")
    for number, (scale, form) in enumerate(product((10, 14, 17, 19, 21, 23, 24.5), forms)):
        (dtype, layout), side, channels = _draw(chance, FORMATS), chance.choice((7, 14, 28)), chance.choice((24, 64))
        batch = 2 ** (scale + chance.uniform(-0.5, 0.5)) / (channels * side * side)
        dims = (max(round(batch), 1), channels if batch >= 1 else max(round(batch * channels), 2), side, side)
        builder = GraphBuilder(dtype=dtype)
        other_layout = {"nchw": "nhwc", "nhwc": "nchw"}[layout]
        x = builder.tensor("x", dims, layout=other_layout if form.endswith("strided") else layout)
        if form.startswith("relu"):
            y = builder.relu(x)
        elif form == "add_number":
            y = builder.add(x, builder.constant("b", 0.5))
        else:
            y = builder.add(x, builder.tensor("b", (1, dims[1], 1, 1) if form == "add_bias" else dims, layout=layout))
        builder.output(y, "y", layout=layout)
        yield f"{number:02}_{form}_{'x'.join(map(str, dims))}_{dtype}_{layout}", builder.build()


def _draw(chance, weights):
    return chance.choices(list(weights), list(weights.values()))[0]


def write_problems(folder, count, seed):
    (folder / "pointwise").mkdir(parents=True, exist_ok=True)
    write_csv(folder / "conv.csv", convolution_rows(count, seed))
    for name, graph in pointwise_graphs(seed):
        graph.save(folder / "pointwise" / f"{name}.json")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--count", type=int, default=1000, help="about so many convolutions")
    parser.add_argument("--seed", type=int, default=0)
    write_problems(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
