"""Writes the convolutions that the built-in model is trained on, as graphs.

python -m benchmarks.tuning_shapes DIR [--count 1000] [--seed 0]

No layer of the held-out networks is among them, at any batch, type or layout.
"""

import argparse
import math
import random
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

from benchmarks.networks import CHOSEN_ON, HELD_OUT, layers_of
from umd.graph import GraphBuilder
from umd.graph.shapes import output_extent

# Each choice with its weight. Most of the weight is on what torch.compile asks for.
KINDS = {"1x1": 40, "dense": 24, "depthwise": 14, "grouped": 9, "stem": 5, "patch": 3, "dilated": 2, "1-D": 2, "3-D": 1}
FORMATS = {
    ("half", "channels_last"): 45,
    ("float", "channels_last"): 41,
    ("bfloat16", "channels_last"): 4,
    ("float", "contiguous"): 6,
    ("half", "contiguous"): 4,
}
BATCHES = {1: 32, 2: 4, 4: 5, 8: 8, 16: 32, 32: 12, 64: 4, 128: 2, 256: 1}
# Each tail in each type is also checked on hard data, which takes time, so there are few.
TAILS = {"norm relu": 45, "bias relu": 25, "norm residual relu": 18, "norm swish": 12}

# The reference then takes a few seconds at most, which is less than the problem's kernels take to compile.
MOST_ELEMENTS, MOST_WINDOW_ELEMENTS, MOST_FLOPS = 28e6, 250e6, 64e9
GENERATED = 3000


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

    def graph(self, batch, dtype, layout, tail):
        builder = GraphBuilder(dtype=dtype)
        x = builder.tensor("x", (batch, self.inputs, *self.size), layout=layout)
        w = builder.tensor("w", (self.outputs, self.inputs // self.groups, *self.taps), layout=layout)
        y = builder.conv(x, w, padding=self.padding, stride=self.stride, dilation=self.dilation)
        for step in tail.split():
            y = _add_step(builder, step, y, layout)
        builder.output(y, "y")
        return builder.build()


def _add_step(builder, step, y, layout):
    per_channel = (1, y.dims[1], *[1] * (len(y.dims) - 2))
    if step == "norm":
        sides = {name: builder.tensor(name, per_channel) for name in ("mean", "variance", "scale", "bias")}
        operands = {"x": y, **sides, "epsilon": builder.constant("epsilon", 1e-5)}
        normed = builder.tensor("normed", y.dims, layout=layout, virtual=True)
        builder.node("batchnorm_inference_variance_ext", operands, {"y": normed})
        return normed
    if step in ("bias", "residual"):
        return builder.add(y, builder.tensor(step, per_channel if step == "bias" else y.dims, layout=layout))
    return builder.pointwise(f"{step.upper()}_FWD", y)


def square(size, inputs, outputs, taps=1, stride=1, groups=1, dilation=1):
    return Shape((size, size), inputs, outputs, (taps, taps), stride, groups, dilation)


def pyramid(size, inputs, widths):
    """Pairs of 3x3 layers, between which pooling halves the image."""
    for width in widths:
        yield from (square(size, inputs, width, 3), square(size, width, width, 3))
        size, inputs = size // 2, width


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


def published() -> Iterator[Shape]:
    """The layers of well-known networks, and some after those of other kinds than classifiers."""
    yield from (square(*layer) for layer in layers_of(CHOSEN_ON))
    yield from (Shape((17, 17), width, 192, taps) for width in (128, 160) for taps in ((1, 7), (7, 1)))
    yield from pyramid(256, 3, (64, 128, 256, 512, 1024))
    yield from pyramid(64, 4, (320, 640, 1280, 1280))
    yield from (square(33, width, width, 3, dilation=rate) for width, rate in ((256, 2), (512, 4)))
    yield from (square(33, 2048, 256, 3, dilation=rate) for rate in (6, 12, 18))
    yield from (square(224, 3, 768, 16, 16), square(224, 3, 768, 32, 32), square(224, 3, 1024, 14, 14))
    yield from audio()
    yield from video()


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
        width = chance.choice((4, 8, 16, 24, 32, 48, 56, 64))
        yield chance.choice(
            (
                square(size, inputs, outputs, 1, chance.choices((1, 2), (6, 1))[0]),
                square(
                    size, inputs, chance.choice((inputs, outputs)), chance.choices((3, 5, 7), (20, 2, 1))[0], stride
                ),
                square(size, inputs, inputs, chance.choice((3, 3, 3, 5, 7)), stride, inputs),
                square(size, -inputs % groups + inputs, -outputs % groups + outputs, 3, stride, groups),
                square(size, -inputs % width + inputs, -inputs % width + inputs, 3, stride, -(-inputs // width)),
                square(size, inputs, inputs, 3, 1, chance.choice((1, 1, inputs)), chance.choice((2, 3, 4))),
                square(image, 3, chance.choice((16, 24, 32, 48, 64, 96)), *chance.choice(((3, 1), (3, 2), (7, 2)))),
            )
        )


def convolutions(count, seed):
    """Named graphs. Two thirds of each kind come from the published networks, as far as they have so many."""
    chance = random.Random(seed)
    seen = {square(*layer) for layer in layers_of(HELD_OUT)}
    pools = defaultdict(list)
    for is_real, shapes in ((True, published()), (False, generated(chance))):
        for shape in shapes:
            if shape not in seen and shape.is_cheap(1):
                seen.add(shape)
                pools[shape.kind, is_real].append(shape)
    for kind, weight in KINDS.items():
        quota = round(count * weight / sum(KINDS.values()))
        # A real layer may come twice, most likely at another batch or in another type.
        real, invented = (chance.sample(pool, len(pool)) for pool in (pools[kind, True], pools[kind, False]))
        for number, shape in enumerate(((real * 2)[: quota * 2 // 3] + invented + real * 9)[:quota]):
            batch, (dtype, layout), tail = (_draw(chance, each) for each in (BATCHES, FORMATS, TAILS))
            while not shape.is_cheap(batch):
                batch //= 2
            yield f"{kind}_{number:03}", shape.graph(batch, dtype, layout, tail)


def _draw(chance, weights):
    return chance.choices(list(weights), list(weights.values()))[0]


def write_problems(folder, count, seed):
    folder.mkdir(parents=True, exist_ok=True)
    for name, graph in convolutions(count, seed):
        graph.save(folder / f"{name}.json")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--count", type=int, default=1000, help="about so many convolutions")
    parser.add_argument("--seed", type=int, default=0)
    write_problems(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
