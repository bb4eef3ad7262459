"""Each op means what PyTorch's does. Its float32 kernel passes on all data, and fails once an option is changed."""

import numpy as np
import pytest

from tests.ingestor.reference.checking import Checked, fails_on, one_node, passes

torch = pytest.importorskip("torch")
F = torch.nn.functional


def gradients(function, dy, *operands):
    operands = [operand.requires_grad_() for operand in operands]
    function(*operands).mul(dy).sum().backward()
    return tuple(operand.grad for operand in operands)


def convolve(x, w, pad=(0, 3, 1, 2), flip=()):
    return F.conv2d(F.pad(x, pad), w.flip(flip), None, (2, 3), 0, (2, 1), groups=2)


def data_gradient(dy, w, **options):
    return gradients(lambda x: convolve(x, w, **options), dy, dy.new_zeros(CONV["x"]))


def filter_gradient(x, dy, **options):
    return gradients(lambda w: convolve(x, w, **options), dy, dy.new_zeros(CONV["w"]))


def batchnorm(x, scale, bias, epsilon, prev_running_mean, prev_running_variance, momentum, keep=lambda share: share):
    running = prev_running_mean.flatten(), prev_running_variance.flatten()
    options = (True, keep(momentum.item()), epsilon.item())
    return *torch.native_batch_norm(x, scale.flatten(), bias.flatten(), *running, *options), *running


def batchnorm_inference(x, mean, scale, bias, inv_variance=None, variance=None, epsilon=None, times=1):
    variance, epsilon = (inv_variance**-2 - 0.125, 0.125) if variance is None else (variance, epsilon.item())
    return F.batch_norm(x, *(each.flatten() for each in (mean, variance, scale, bias)), eps=epsilon * times)


def batchnorm_bwd(dy, x, scale, eps=1e-5, **_):
    return gradients(lambda *x: F.batch_norm(x[0], None, None, *x[1:], True, 0, eps), dy, x, *weights(scale.flatten()))


def layernorm(x, scale, bias, epsilon, times=1):
    return torch.native_layer_norm(x, (5, 7), scale.reshape(5, 7), bias.reshape(5, 7), epsilon.item() * times)


def layernorm_bwd(dy, x, scale, epsilon=1e-5, times=1, **_):
    return gradients(lambda x, *w: F.layer_norm(x, (5, 7), *w, float(epsilon) * times), dy, x, *weights(scale))


def rms_norm(x, scale, bias, epsilon=1e-5, times=1):
    return F.rms_norm(x, (5, 7), None, float(epsilon) * times) * scale + bias


def rms_norm_bwd(dy, x, scale, inv_rms, times=1):
    return gradients(lambda *operands: rms_norm(*operands, times=times), dy, x, *weights(scale))


def weights(scale):
    return scale, torch.zeros_like(scale)


def max_pool(x, padding=1):
    return tuple(each[..., :3, :4] for each in F.max_pool2d(x, (3, 2), 2, padding, return_indices=True))


def unpool(dy, index, reduce="sum"):
    return dy.new_zeros(2, 3, 35).scatter_reduce(2, index.long().flatten(2), dy.flatten(2), reduce)


def avg_pool(x, include):
    return F.avg_pool2d(x, (3, 2), 2, 1, count_include_pad=include)


def avg_pool_bwd(dy, include):
    return gradients(lambda x: avg_pool(x, include), dy, dy.new_zeros(X))


def slope(function):
    return lambda in_0, in_1, more=1: gradients(function, in_0, in_1 * more)


X, CHANNELS, POOLED = (2, 3, 5, 7), (1, 3, 1, 1), (2, 3, 3, 4)
CONV = {"x": (2, 4, 9, 8), "w": (6, 2, 3, 2), "dy": (2, 6, 4, 4)}
WINDOW = {"pre_padding": (1, 0), "post_padding": (2, 3), "stride": (2, 3), "dilation": (2, 1)}
POOL = {"pre_padding": (1, 1), "post_padding": (1, 1), "stride": (2, 2), "window": (3, 2)}
MAX_POOL = {**POOL, "resample_mode": "MAXPOOL", "padding_mode": "NEG_INF_PAD"}
RUNNING = "prev_running_mean prev_running_variance next_running_mean next_running_variance"
REDUCTIONS = {
    "ADD": lambda x: x.sum(1),
    "AVG": lambda x: x.mean(1),
    "MUL": lambda x: x.prod(1),
    "MUL_NO_ZEROS": lambda x: x.where(x != 0, 1).prod(1),
    "MIN_OP": lambda x: x.amin(1),
    "MAX_OP": lambda x: x.amax(1),
    "AMAX": lambda x: x.abs().amax(1),
    "NORM1": lambda x: x.norm(1, 1),
    "NORM2": lambda x: x.norm(2, 1),
}
ACTIVATIONS = {
    "RELU_BWD": lambda x: F.leaky_relu(x, 0.25).clamp(max=3),
    "ELU_BWD": lambda x: F.elu(x, 0.5),
    "GELU_BWD": F.gelu,
    "GELU_APPROX_TANH_BWD": lambda x: F.gelu(x, approximate="tanh"),
    "SIGMOID_BWD": torch.sigmoid,
    "SOFTPLUS_BWD": lambda x: F.softplus(x, 2, threshold=80),
    "SWISH_BWD": lambda x: F.silu(1.5 * x) / 1.5,
    "TANH_BWD": torch.tanh,
}
ACTIVATION = {"elu_alpha": 0.5, "softplus_beta": 2, "swish_beta": 1.5, "relu_lower_clip_slope": 0.25}


def cases():
    """Each is a graph, its kernel, the kernel's right options, and a change of them that makes it wrong."""
    for mode, flip in (("CROSS_CORRELATION", ()), ("CONVOLUTION", (2, 3))):
        edges = {"dy": CONV["dy"], "w": CONV["w"], "dx": CONV["x"]}
        graph = one_node("convolution_bwd_data", edges, conv_mode=mode, **WINDOW)
        yield graph, data_gradient, {"flip": flip}, {"pad": (0, 3, 2, 1)}
        edges = {"dy": CONV["dy"], "x": CONV["x"], "dw": CONV["w"]}
        graph = one_node("convolution_bwd_filter", edges, conv_mode=mode, **WINDOW)
        yield graph, filter_gradient, {"flip": flip}, {"flip": (3,)}

    edges = {"x y": X, f"scale bias mean inv_variance {RUNNING}": CHANNELS, "epsilon momentum": (1,)}
    yield one_node("batchnorm", edges), batchnorm, {}, {"keep": lambda share: 1 - share}
    edges = {"x y": X, "mean inv_variance scale bias": CHANNELS}
    yield one_node("batchnorm_inference", edges), batchnorm_inference, {}, {"times": 1.001}
    edges = {"x y": X, "mean variance scale bias": CHANNELS, "epsilon": (1,)}
    yield one_node("batchnorm_inference_variance_ext", edges), batchnorm_inference, {}, {"times": 1.001}
    for saved in ("", "mean inv_variance"):
        edges = {"dy x dx": X, f"scale dscale dbias {saved}": CHANNELS}
        yield one_node("batchnorm_bwd", edges), batchnorm_bwd, {}, {"eps": 1e-3}
    for scale, statistics, count in (((5, 7), (2, 3), 0), ((1, 1, 5, 7), (2, 3, 1, 1), 2)):
        edges = {"x y": X, "scale bias": scale, "epsilon": (1,), "mean inv_variance": statistics}
        yield one_node("layernorm", edges, normalized_dim_count=count), layernorm, {}, {"times": 1.001}
    for more in ({"epsilon": (1,)}, {"mean inv_variance": (2, 3)}):
        edges = {"dy x dx": X, "scale dscale dbias": (5, 7), **more}
        yield one_node("layernorm_bwd", edges, normalized_dim_count=2), layernorm_bwd, {}, {"times": 20}
    edges = {"x y": X, "scale bias": (1, 1, 5, 7), "epsilon": (1,)}
    yield one_node("rms_norm", edges), rms_norm, {}, {"times": 1.001}
    edges = {"dy x dx": X, "scale dscale dbias": (1, 1, 5, 7), "inv_rms": (2, 3, 1, 1)}
    yield one_node("rms_norm_bwd", edges), rms_norm_bwd, {}, {"times": 20}

    index = {"index": ("INT32", *POOLED)}
    graph = one_node("resample_fwd", {"x": X, "y": POOLED, **index}, **MAX_POOL)
    yield graph, lambda x, shift=0: max_pool(x.roll(shift, 3)), {}, {"shift": 1}
    yield one_node("resample_bwd", {"dy": POOLED, "dx": X, **index}, **MAX_POOL), unpool, {}, {"reduce": "amax"}
    for mode, include in (("AVGPOOL_INCLUDE_PADDING", True), ("AVGPOOL_EXCLUDE_PADDING", False)):
        options = {"include": include}, {"include": not include}
        yield one_node("resample_fwd", {"x": X, "y": POOLED}, resample_mode=mode, **POOL), avg_pool, *options
        yield one_node("resample_bwd", {"dx": X, "dy": POOLED}, resample_mode=mode, **POOL), avg_pool_bwd, *options

    for mode, reduce in REDUCTIONS.items():
        graph = one_node("reduction", {"in": (20, 37, 10), "out": (20, 1, 10)}, mode=mode)
        yield graph, lambda start=0, reduce=reduce, **edges: reduce(edges["in"][:, start:]), {}, {"start": 3}
    for mode, function in ACTIVATIONS.items():
        graph = one_node("pointwise", {"in_0 in_1 out_0": (2000,)}, operation=mode, relu_upper_clip=3, **ACTIVATION)
        yield graph, slope(function), {}, {"more": 1.02 if mode == "RELU_BWD" else 1.0001}
    graph = one_node("pointwise", {"in_0 out_0": X, "in_1": (7,), "in_2": ("BOOLEAN", 5, 1)}, operation="BINARY_SELECT")
    yield graph, lambda in_0, in_1, in_2, on=1: in_0.where(in_2 == on, in_1), {}, {"on": 0}


def label(case):
    (node,) = case[0].nodes
    return node.attributes.get("operation") or node.attributes.get("mode") or node.op


def on_arrays(kernel, options):
    def call(**arrays):
        results = kernel(**{name: torch.tensor(array) for name, array in arrays.items()}, **options)
        return tuple(each.detach().numpy() for each in (results if isinstance(results, tuple) else (results,)))

    return call


@pytest.mark.parametrize("case", list(cases()), ids=label)
def test_an_op_against_pytorchs(case):
    graph, kernel, right, wrong = case
    checked = Checked(graph)
    for values, found in zip(checked.values.values(), on_arrays(kernel, right)(**checked.inputs), strict=True):
        # Saved statistics are rounded to float32, where PyTorch's are not.
        np.testing.assert_allclose(values.ravel(), found.ravel(), rtol=2e-7, atol=2e-6)
    assert fails_on(graph, on_arrays(kernel, right)) == []
    assert not passes(graph, on_arrays(kernel, right | wrong))
