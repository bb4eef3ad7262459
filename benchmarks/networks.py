"""The distinct convolutions of five published networks, worked out from their papers' tables."""

from collections.abc import Iterator
from typing import NamedTuple


class Layer(NamedTuple):
    """A square filter over a square image."""

    size: int
    inputs: int
    outputs: int
    filter: int = 1
    stride: int = 1
    groups: int = 1

    @property
    def padding(self) -> int:
        # The even filters here cut the image into patches.
        return self.filter // 2 if self.filter % 2 else 0

    def __str__(self) -> str:
        channels = f"{self.inputs} depthwise" if self.groups > 1 else f"{self.inputs}>{self.outputs}"
        return f"{self.size}x{self.size} {channels} {self.filter}x{self.filter}/{self.stride}"


def _resnet50() -> Iterator[Layer]:
    """Version 1.5, which strides in the 3x3 layer."""
    yield Layer(224, 3, 64, 7, 2)
    size, inputs = 56, 64
    for width, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        yield Layer(size, inputs, width)
        yield Layer(size, width, width, 3, stride)
        yield Layer(size, inputs, 4 * width, 1, stride)
        size, inputs = size // stride, 4 * width
        yield Layer(size, width, inputs)
        yield Layer(size, inputs, width)
        yield Layer(size, width, width, 3)


def _mobilenet_v2() -> Iterator[Layer]:
    yield Layer(224, 3, 32, 3, 2)
    size, inputs = 112, 32
    stages = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))
    for expansion, outputs, repeats, first_stride in stages:
        for stride in (first_stride, *[1] * (repeats - 1)):
            hidden = inputs * expansion
            if expansion > 1:
                yield Layer(size, inputs, hidden)
            yield Layer(size, hidden, hidden, 3, stride, groups=hidden)
            size, inputs = size // stride, outputs
            yield Layer(size, hidden, outputs)
    yield Layer(size, inputs, 1280)


def _convnext_tiny() -> Iterator[Layer]:
    """Without its linear layers."""
    size, inputs = 224, 3
    for width, patch in ((96, 4), (192, 2), (384, 2), (768, 2)):
        yield Layer(size, inputs, width, patch, patch)
        size, inputs = size // patch, width
        yield Layer(size, width, width, 7, groups=width)


def _vgg16() -> Iterator[Layer]:
    inputs = 3
    for size, width in ((224, 64), (112, 128), (56, 256), (28, 512), (14, 512)):
        yield Layer(size, inputs, width, 3)
        yield Layer(size, width, width, 3)
        inputs = width


def _yolo_v3_tiny() -> Iterator[Layer]:
    inputs = 3
    for size, width in ((416, 16), (208, 32), (104, 64), (52, 128), (26, 256), (13, 512), (13, 1024)):
        yield Layer(size, inputs, width, 3)
        inputs = width
    yield from (Layer(13, 1024, 256), Layer(13, 512, 255))
    yield from (Layer(13, 256, 128), Layer(26, 384, 256, 3), Layer(26, 256, 255))


NETWORKS = {
    name: tuple(dict.fromkeys(layers))
    for name, layers in {
        "resnet50": _resnet50(),
        "mobilenet_v2": _mobilenet_v2(),
        "convnext_tiny": _convnext_tiny(),
        "vgg16": _vgg16(),
        "yolo_v3_tiny": _yolo_v3_tiny(),
    }.items()
}
