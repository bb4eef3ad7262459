"""hipDNN's model file of small neural networks: a FlatBuffer with the identifier HMLP."""

import numpy as np
from numpy.typing import NDArray

from uhd.errors import ModelError
from uhd.models import flatbuffer
from uhd.models.flatbuffer import BufferTable, check_features, finite
from uhd.models.forest import Floats

IDENTIFIER = b"HMLP"
# These limits are hipDNN's.
MOST_NETWORKS, MOST_LAYERS, MOST_WIDTH = 64, 8, 512

# The weights, with a row for each output, and the biases.
Layer = tuple[NDArray[np.float32], NDArray[np.float32]]


class MlpModel:
    """Fully connected networks, whose mean is the logarithm of `metric`. They run in 32 bits, as in hipDNN."""

    def __init__(self, data: bytes) -> None:
        root = flatbuffer.Buffer(data, IDENTIFIER).root()
        self.feature_count: int = root.scalar(0, "i")
        self.metric, self.features_hash = root.text(1), root.text(2)
        inputs, flags = root.tables(3, MOST_WIDTH, "inputs"), root.vector(4, "<i4")
        self.width = len(inputs) + len(flags)
        if not 1 <= self.width <= MOST_WIDTH:
            raise ModelError(f"the networks have {self.width:,} inputs, and need from 1 to {MOST_WIDTH}")
        self.features = check_features([each.scalar(0, "i") for each in inputs], self.feature_count, "an input")
        check_features(flags.tolist(), self.feature_count, "a missing flag")
        self.mean = finite([each.scalar(1, "d") for each in inputs], "the mean of an input")
        self.scale = finite([each.scalar(2, "d", 1.0) for each in inputs], "the scale of an input")
        self.target = finite([root.scalar(6, "d"), root.scalar(7, "d", 1.0)], "the target's mean or scale")
        if (self.scale <= 0).any() or self.target[1] <= 0:
            raise ModelError("a scale is not positive")
        self.networks = [_layers(network, self.width) for network in root.tables(5, MOST_NETWORKS, "networks")]
        if not self.networks:
            raise ModelError("the model has no network")

    def predict(self, rows: Floats) -> Floats:
        values = rows[:, self.features]
        if not np.isfinite(values).all():
            raise ModelError("a feature is infinite, which no input of a network can stand for")
        # The flags of missing features stay 0, since a row with an unknown feature is never scored.
        inputs = np.zeros((len(rows), self.width), np.float32)
        with np.errstate(all="ignore"):
            inputs[:, : len(self.features)] = (np.sign(values) * np.log1p(abs(values)) - self.mean) / self.scale
            outputs = np.mean([_run(layers, inputs) for layers in self.networks], 0, np.float64)
            scores: Floats = self.target[0] + self.target[1] * outputs
        return scores


def _layers(network: BufferTable, width: int) -> list[Layer]:
    layers = []
    for layer in network.tables(0, MOST_LAYERS, "layers in a network"):
        inputs, outputs = layer.scalar(0, "i"), layer.scalar(1, "i")
        if inputs != width:
            raise ModelError(f"a layer takes {inputs} inputs, but is given {width}")
        if not 1 <= outputs <= MOST_WIDTH:
            raise ModelError(f"a layer has {outputs:,} outputs, and needs from 1 to {MOST_WIDTH}")
        weights, biases = finite(layer.vector(2, "<f4"), "a weight"), finite(layer.vector(3, "<f4"), "a bias")
        if (len(weights), len(biases)) != (inputs * outputs, outputs):
            raise ModelError(f"a layer needs {inputs * outputs} weights and {outputs} biases")
        layers.append((weights.reshape(outputs, inputs), biases))
        width = outputs
    if not layers or width != 1:
        raise ModelError("a network must end in a layer with one output")
    return layers


def _run(layers: list[Layer], values: NDArray[np.float32]) -> NDArray[np.float32]:
    for depth, (weights, biases) in enumerate(layers):
        if depth:
            values = values / (1 + np.exp(-values))
        # A BLAS product may round equal rows differently, and equal scores must go by priority and id.
        values = np.einsum("ri,oi->ro", values, weights) + biases
    return values[:, 0]
