"""The published networks that kernels are chosen on, those that they are judged on, and their convolutions.

python -m benchmarks.networks    # lists the layers again in networks.csv, which needs timm and torchvision
"""

import csv
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from uhd.timings.csv_files import write_csv

TABLE = Path(__file__).with_suffix(".csv")
# These serve to choose kernels, to fit costs and to train the model. The names are timm's, or else torchvision's.
CHOSEN_ON = (
    *("resnet50", "mobilenetv2_100", "convnext_tiny", "vgg16", "efficientnet_b0", "resnext50_32x4d", "regnetx_008"),
    *("resnet34", "wide_resnet50_2", "efficientnet_b3", "mobilenetv1_100", "mobilenetv3_large_100", "densenet121"),
    *("inception_v3", "alexnet"),
)
# These have no part in any choice.
HELD_OUT = (
    *("darknet53", "vovnet39a", "squeezenet1_1", "regnety_016"),
    *("mnasnet_100", "tf_efficientnetv2_b0", "convnext_nano"),
)
# A precision is a type, and whether both sides may round floats to TF32, as PyTorch does by default.
PRECISIONS = {
    "half": ("half", True),
    "bfloat16": ("bfloat16", True),
    "float": ("float", True),
    "exact": ("float", False),
}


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

    @property
    def filters(self) -> tuple[int, ...]:
        return self.outputs, self.inputs // self.groups, self.filter, self.filter

    @property
    def kind(self) -> str:
        return "dense" if self.groups == 1 else "depthwise" if self.groups == self.inputs else "grouped"

    def __str__(self) -> str:
        groups = f" in {self.groups} groups" if self.groups > 1 else ""
        return f"{self.size}x{self.size} {self.inputs}>{self.outputs} {self.filter}x{self.filter}/{self.stride}{groups}"


def build(name):
    """The network with random weights, and the dims of the image that it was designed for."""
    import timm
    import torchvision

    if not timm.is_model(name):
        return torchvision.models.get_model(name), (3, 224, 224)
    network = timm.create_model(name)
    return network, network.default_cfg["input_size"]


def layers_of(names):
    """The distinct layers of these networks, each with the first network that has it."""
    by_network = defaultdict(list)
    with TABLE.open(newline="") as file:
        for row in csv.DictReader(file):
            by_network[row["network"]].append(Layer(*(int(row[field]) for field in Layer._fields)))
    layers = {}
    for name in names:
        for layer in by_network[name]:
            layers.setdefault(layer, name)
    return layers


def _trace(name):
    import torch

    network, image = build(name)
    layers = []

    def note(conv, inputs, _):
        if isinstance(conv, torch.nn.Conv2d) and len(set(conv.kernel_size)) == 1:
            channels = (conv.in_channels, conv.out_channels)
            layers.append(Layer(inputs[0].shape[-1], *channels, conv.kernel_size[0], conv.stride[0], conv.groups))

    with torch.nn.modules.module.register_module_forward_hook(note):
        network.eval().to("meta")(torch.empty(1, *image, device="meta"))
    return ({"network": name, **layer._asdict()} for layer in dict.fromkeys(layers))


if __name__ == "__main__":
    write_csv(TABLE, (row for name in CHOSEN_ON + HELD_OUT for row in _trace(name)))
