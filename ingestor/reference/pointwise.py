"""The pointwise op's modes, with operands broadcast as NumPy does."""

import math
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from ingestor.reference.arithmetic import times
from ingestor.reference.dependent_inputs import NodeInputs, input_chooser
from ingestor.reference.evaluation import (
    FLOAT32_ROUNDING,
    FLOAT32_SMALLEST_NORMAL,
    Array,
    Estimate,
    Tensors,
    Uncovered,
    output_dims,
    reference,
    require_range,
    scaled_size,
)
from umd.graph import Node

Function = Callable[..., Any]

_erf = np.vectorize(math.erf, otypes=[np.float64])


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _gelu_tanh(x: Array) -> Any:
    return np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


def _gelu_tanh_slope(x: Array) -> Any:
    tanh = _gelu_tanh(x)
    return (1 + tanh) / 2 + x / 2 * (1 - tanh**2) * math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * x**2)


# For a backward mode, this table and the next hold the slope of the forward one.
_FUNCTIONS: dict[str, Function] = {
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "DIV": np.divide,
    "ADD_SQUARE": lambda a, b: a + b * b,
    "MIN_OP": np.minimum,
    "MAX_OP": np.maximum,
    "CMP_EQ": np.equal,
    "CMP_NEQ": np.not_equal,
    "CMP_GE": np.greater_equal,
    "CMP_GT": np.greater,
    "CMP_LE": np.less_equal,
    "CMP_LT": np.less,
    "LOGICAL_AND": np.logical_and,
    "LOGICAL_OR": np.logical_or,
    "IDENTITY": np.positive,
    "NEG": np.negative,
    "ABS": np.abs,
    "CEIL": np.ceil,
    "FLOOR": np.floor,
    "LOGICAL_NOT": np.logical_not,
    "RECIPROCAL": np.reciprocal,
    "SQRT": np.sqrt,
    "RSQRT": lambda x: 1 / np.sqrt(x),
    "EXP": np.exp,
    "LOG": np.log,
    "SIN": np.sin,
    "TAN": np.tan,
    "ERF": _erf,
    "TANH_FWD": np.tanh,
    "SIGMOID_FWD": _sigmoid,
    "GELU_FWD": lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))),
    "GELU_APPROX_TANH_FWD": lambda x: x / 2 * (1 + _gelu_tanh(x)),
    "BINARY_SELECT": lambda a, b, mask: np.where(mask != 0, a, b),
    "TANH_BWD": lambda x: 1 - np.tanh(x) ** 2,
    "SIGMOID_BWD": lambda x: _sigmoid(x) * _sigmoid(-x),
    "GELU_BWD": lambda x: (1 + _erf(x / math.sqrt(2))) / 2 + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi),
    "GELU_APPROX_TANH_BWD": _gelu_tanh_slope,
}
# Each takes the named attribute first, which is 1 when unset.
_PARAMETRIC: dict[str, tuple[str, Function]] = {
    "ELU_FWD": ("elu_alpha", lambda alpha, x: np.where(x > 0, x, alpha * np.expm1(x))),
    "SWISH_FWD": ("swish_beta", lambda beta, x: x * _sigmoid(beta * x)),
    "SOFTPLUS_FWD": ("softplus_beta", lambda beta, x: np.logaddexp(0, beta * x) / beta),
    "ELU_BWD": ("elu_alpha", lambda alpha, x: np.where(x > 0, 1, alpha * np.exp(x))),
    "SWISH_BWD": ("swish_beta", lambda beta, x: _sigmoid(beta * x) * (1 + beta * x * _sigmoid(-beta * x))),
    "SOFTPLUS_BWD": ("softplus_beta", lambda beta, x: _sigmoid(beta * x)),
}
# Their results are exact, unless an operand's error carries it over a step.
_STEPPED = ("LOGICAL_", "CEIL", "FLOOR", "BINARY_SELECT")
# Where a mode has its pole or its dip.
_TURNS = {
    "DIV": 0.0,
    "RECIPROCAL": 0.0,
    "SWISH_FWD": -1.2784645,
    "GELU_FWD": -0.7517915,
    "GELU_APPROX_TANH_FWD": -0.7524614,
}
_UNSETTLED = "the reference does not cover an operand whose error decides whether a pointwise result is finite"
# Their usual float32 formulas cancel near zero, so the error there does not shrink with the result.
_CANCELLING = ("_FWD", "ERF", "LOG", "SIN", "TAN")


@reference("pointwise")
def pointwise(node: Node, tensors: Tensors, **edges: Estimate) -> dict[str, Estimate]:
    mode = node.attributes["operation"]
    operands = _operands(node, tensors, edges)
    if mode.endswith("_BWD"):
        return {"out_0": _backward(node, *operands)}
    function = _function(node)
    if mode.startswith("CMP_"):
        a, b = operands
        margin = a.error + b.error
        is_uncertain = (np.abs(a.values - b.values) <= margin) & (margin > 0)
        return {"out_0": Estimate(function(a.values, b.values), is_uncertain * 1.0 if is_uncertain.any() else 0.0)}
    if mode.startswith(_STEPPED):
        return {"out_0": _propagate(function, operands, breaks_at=0.0)}
    if mode == "TAN" and not (x := operands[0]).is_exact and (np.abs(np.cos(x.values)) <= x.error).any():
        raise Uncovered(_UNSETTLED)
    turn = _TURNS.get(mode)
    if mode == "SWISH_FWD":
        turn = _TURNS[mode] / (_attribute(node, "swish_beta", 1.0) or 1.0)
    values, error = _propagate(function, [_rounded(x) for x in operands], turn)
    if mode == "SIN":  # It may turn between the ends of its operand's range.
        error = error + np.minimum(np.square(operands[0].error) / 2, 2)
    scale = np.abs(values) + (1 + np.abs(operands[0].values) if mode.endswith(_CANCELLING) else 0)
    # A result that is flushed to zero may be scaled up again by a later node.
    own_error = 8 * FLOAT32_ROUNDING * np.nan_to_num(scale, posinf=0) + FLOAT32_SMALLEST_NORMAL
    return {"out_0": Estimate(values, error + own_error)}


@reference("pointwise", "ADD")
def add(node: Node, tensors: Tensors, **edges: Estimate) -> dict[str, Estimate]:
    a, b = _operands(node, tensors, edges)
    values = a.values + b.values
    error = scaled_size(values, FLOAT32_ROUNDING)
    for operand in (a, b):
        if not operand.is_exact:
            error += operand.error
    return {"out_0": Estimate(values, error)}


@reference("pointwise", "MUL")
def multiply(node: Node, tensors: Tensors, **edges: Estimate) -> dict[str, Estimate]:
    """The bound that `pointwise` would find, in a fifth of the time."""
    a, b = _operands(node, tensors, edges)
    values = a.values * b.values
    if not (a.is_exact and b.is_exact) and not np.isfinite(values).all():
        return pointwise(node, tensors, **edges)
    error = scaled_size(values, 16 * FLOAT32_ROUNDING)
    error += FLOAT32_SMALLEST_NORMAL
    for operand, other in ((a, b), (b, a)):
        if not operand.is_exact:
            error += np.fmax(operand.error * np.abs(other.values), 0)
    if not (a.is_exact or b.is_exact):
        error += a.error * b.error
    return {"out_0": Estimate(values, error)}


@reference("pointwise", "RELU_FWD")
def relu(node: Node, tensors: Tensors, **edges: Estimate) -> dict[str, Estimate]:
    (x,) = _operands(node, tensors, edges)
    lower, upper, slope = _relu_attributes(node)
    if slope == 0 and lower <= upper:
        return {"out_0": Estimate(np.clip(x.values, lower, upper), x.error)}

    def activate(v: Array) -> Array:
        return np.where(v <= lower, slope * (v - lower) + lower if slope else lower, np.where(v >= upper, upper, v))

    values, error = _propagate(activate, [x], breaks_at=lower)
    terms = np.where(x.values <= lower, np.abs(slope * (x.values - lower)) + abs(lower), 0) if slope else 0.0
    return {"out_0": Estimate(values, error + 4 * FLOAT32_ROUNDING * terms)}


@reference("pointwise", "GEN_INDEX")
def index(node: Node, tensors: Tensors, **edges: Estimate) -> dict[str, Estimate]:
    dims, axis = output_dims(node, tensors)["out_0"], node.attributes["axis_tensor_uid"]
    if axis is None:
        raise Uncovered("the reference does not cover pointwise GEN_INDEX without an axis")
    return {"out_0": Estimate(np.broadcast_to(np.indices(dims, np.float64, sparse=True)[axis], dims))}


@input_chooser("pointwise")
def finite_gradients(inputs: NodeInputs) -> None:
    """Leaves a backward mode only the zeros of special data, and puts the bounds of a ReLU in place of the others."""
    if inputs.node.attributes["operation"].endswith("_BWD") and inputs.data == "special":
        lower, upper, _ = np.clip(_relu_attributes(inputs.node), -100, 100)
        for edge in inputs.node.inputs:
            if (values := inputs.get(edge)) is not None:
                inputs.set(edge, np.nan_to_num(values, neginf=lower, posinf=upper))


def _backward(node: Node, dy: Estimate, x: Estimate) -> Estimate:
    """The gradient dy, times the slope of the forward mode at its input x."""
    if not (np.isfinite(dy.values).all() and np.isfinite(x.values).all()):
        raise Uncovered("the reference does not cover NaN or an infinity in a backward pointwise mode")
    if node.attributes["operation"] == "RELU_BWD":
        lower, upper, slope = _relu_attributes(node)
        return times(dy, _propagate(lambda v: np.where(v <= lower, slope, v <= upper), [x], breaks_at=upper))
    slopes, error = _propagate(_function(node), [_rounded(x)])
    if not x.is_exact:  # A slope may turn between the ends of a wide range, though only near zero.
        error = error + np.where(np.abs(x.values) - x.error < 100, np.minimum(np.square(x.error), 1.3), 0)
    # The usual formulas take a tanh or a sigmoid from 1, and may then multiply what is left by 10 or so.
    return times(dy, Estimate(slopes, error + FLOAT32_ROUNDING * (64 + 8 * np.abs(slopes))))


def _function(node: Node) -> Function:
    mode = node.attributes["operation"]
    if mode in _PARAMETRIC:
        attribute, general = _PARAMETRIC[mode]
        return partial(general, _attribute(node, attribute, 1.0))
    return _FUNCTIONS[mode]


def _rounded(x: Estimate) -> Estimate:
    """The operand as a float32 formula sees it, after scaling it a few times."""
    return Estimate(x.values, x.error + 4 * FLOAT32_ROUNDING * np.abs(x.values))


def _relu_attributes(node: Node) -> tuple[float, ...]:
    defaults = {"relu_lower_clip": 0.0, "relu_upper_clip": math.inf, "relu_lower_clip_slope": 0.0}
    return tuple(_attribute(node, name, default) for name, default in defaults.items())


def _attribute(node: Node, name: str, default: float) -> float:
    value = node.attributes[name]
    return default if value is None else float(value)


def _operands(node: Node, tensors: Tensors, edges: dict[str, Estimate]) -> list[Estimate]:
    """The operands in order, once the node is known to be well formed."""
    output_dims(node, tensors)
    if node.attributes["operation"] not in ("ADD", "RELU_FWD"):
        for edge, operand in edges.items():
            if not operand.is_exact and tensors[edge].dtype != "DOUBLE":
                require_range(operand.values, "FLOAT")
    return [edges[name] for name in sorted(edges)]


def _propagate(function: Function, operands: list[Estimate], breaks_at: float | None = None) -> Estimate:
    """The function's values, and how far they move when the operands move by their errors.

    `breaks_at` is where the function has a step, a pole or a dip, which the ends of a range may not show.
    """
    values = np.asarray(function(*(operand.values for operand in operands)), np.float64)
    if all(operand.is_exact for operand in operands):
        return Estimate(values)
    error = np.zeros_like(values)
    for points in product(*(_extremes(operand, breaks_at) for operand in operands)):
        other = function(*points)
        moved = np.abs(other - values)
        if not np.isfinite(moved).all():
            are_alike = (other == values) | (np.isnan(other) & np.isnan(values))
            if not (np.isfinite(moved) | are_alike).all():
                raise Uncovered(_UNSETTLED)
        error = np.fmax(error, moved)
    return Estimate(values, error)


def _extremes(x: Estimate, breaks_at: float | None) -> list[Array]:
    if x.is_exact:
        return [x.values]
    error = np.where(np.isfinite(x.values), x.error, 0)
    low, high = x.values - error, np.where(error == 0, x.values, x.values + error)
    if breaks_at is None or not (holds_it := (low <= breaks_at) & (high >= breaks_at) & (error > 0)).any():
        return [low, high]
    return [low, high, np.where(holds_it, breaks_at, low)]
