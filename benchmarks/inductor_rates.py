"""Fits the rates in ingestor/pytorch/costs.py, by timing what Inductor runs for a convolution on this GPU.

python -m benchmarks.inductor_rates        # needs PyTorch

The layers are those of the networks that the built-in kernels are tuned on, with channels last, at batch 1 and 16.
"""

from collections import defaultdict
from functools import partial
from itertools import product

import numpy as np
import torch

from benchmarks.networks import CHOSEN_ON, layers_of
from ingestor.pytorch.costs import convolution_kind
from ingestor.pytorch.measuring import microseconds

LAYERS = layers_of(CHOSEN_ON[:7])


def time_layer(device, precision, batch, layer):
    """The flops, bytes and microseconds of the convolution, and of one pass over its result."""
    image = layer.inputs, layer.size, layer.size
    torch.backends.cudnn.allow_tf32 = precision == "tf32"
    form = {"dtype": torch.half if precision == "16-bit" else torch.float, "memory_format": torch.channels_last}
    x, w = (torch.rand(dims, device=device).to(**form) for dims in ((batch, *image), layer.filters))
    convolve = partial(torch.conv2d, x, w, None, layer.stride, layer.padding, 1, layer.groups)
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
    for layer, precision, batch in product(LAYERS, ("16-bit", "tf32", "float"), (1, 16)):
        convolution, one_pass = time_layer(device, precision, batch, layer)
        samples[convolution_kind(layer.inputs, layer.filters), precision].append(convolution)
        samples["pass", "any"].append(one_pass)
    for key, each in sorted(samples.items()):
        rates, (low, high) = fit(each)
        numbers = ", ".join(f"{rate:.3g}" for rate in rates)
        print(f"{key}: Rates({numbers}),  # {len(each)} layers, {low:.2f} to {high:.2f}")


if __name__ == "__main__":
    main()
