"""Fits the rates in ingestor/pytorch/costs.py, by timing what Inductor runs for a convolution on this GPU.

python -m benchmarks.inductor_rates        # needs PyTorch and torchvision

The layers are those of the networks that the built-in kernels are tuned on, with channels last, at batch 1 and 16.
"""

from collections import defaultdict
from functools import partial
from itertools import product

import numpy as np
import torch
import torchvision

from ingestor.pytorch.costs import convolution_kind
from ingestor.pytorch.measuring import microseconds

NETWORKS = "resnet50 mobilenet_v2 convnext_tiny vgg16 efficientnet_b0 resnext50_32x4d regnet_x_800mf"


def layers():
    found = {}

    def note(layer, inputs, _):
        found[inputs[0].shape[1:], layer.weight.shape, layer.stride, layer.padding, layer.groups] = None

    for name in NETWORKS.split():
        model = getattr(torchvision.models, name)().eval().to("meta")
        for layer in model.modules():
            if isinstance(layer, torch.nn.Conv2d):
                layer.register_forward_hook(note)
        model(torch.empty(1, 3, 224, 224, device="meta"))
    return list(found)


def time_layer(device, precision, batch, layer):
    """The flops, bytes and microseconds of the convolution, and of one pass over its result."""
    image, filters, stride, padding, groups = layer
    torch.backends.cudnn.allow_tf32 = precision == "tf32"
    form = {"dtype": torch.half if precision == "16-bit" else torch.float, "memory_format": torch.channels_last}
    x, w = (torch.rand(dims, device=device).to(**form) for dims in ((batch, *image), filters))
    convolve = partial(torch.conv2d, x, w, None, stride, padding, 1, groups)
    y = convolve()
    convolution = 2 * y.numel() * w[0].numel(), x.nbytes + w.nbytes + y.nbytes, microseconds(device, convolve)
    return convolution, (0, 2 * y.nbytes, microseconds(device, y.neg_))


def fit(samples):
    """The launch time, TFLOPS and TB/s with the least relative error, and the 10th and 90th percentiles of that."""
    flops, moved, times = np.array(samples).T
    terms = np.stack([np.ones_like(times), flops / 1e6, moved / 1e6], 1) / times[:, None]
    used = terms.any(0)
    while (costs := np.linalg.lstsq(terms * used, np.ones_like(times))[0])[used].min() < 0:
        used[costs.argmin()] = False
    rates = [costs[0], *(1 / cost if use else np.inf for cost, use in zip(costs[1:], used[1:], strict=True))]
    return rates, np.percentile(terms @ costs, [10, 90])


def main():
    samples, device = defaultdict(list), torch.device("cuda", 0)
    for layer, precision, batch in product(layers(), ("16-bit", "tf32", "float"), (1, 16)):
        convolution, one_pass = time_layer(device, precision, batch, layer)
        samples[convolution_kind(layer[0][0], layer[1]), precision].append(convolution)
        samples["pass", "any"].append(one_pass)
    for key, each in sorted(samples.items()):
        rates, (low, high) = fit(each)
        numbers = ", ".join(f"{rate:.3g}" for rate in rates)
        print(f"{key}: Rates({numbers}),  # {len(each)} layers, {low:.2f} to {high:.2f}")


if __name__ == "__main__":
    main()
