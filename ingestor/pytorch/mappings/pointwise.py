"""Pointwise operators, each in the fewest steps."""

from functools import partial
from typing import Any

import numpy as np

from ingestor.pytorch.draft import FLOATS, GraphDraft, Input
from ingestor.pytorch.mappings import table
from ingestor.pytorch.mappings.table import require
from ingestor.runtime.arrays import numpy_dtype

maps = partial(table.maps, main_op="pointwise", elementwise=True)

_DIRECT = {
    "ABS": "abs",
    "CEIL": "ceil",
    "ERF": "erf",
    "EXP": "exp",
    "FLOOR": "floor",
    "LOG": "log",
    "NEG": "neg",
    "RECIPROCAL": "reciprocal",
    "RSQRT": "rsqrt",
    "SIN": "sin",
    "SQRT": "sqrt",
    "TAN": "tan",
    "RELU_FWD": "relu",
    "SIGMOID_FWD": "sigmoid",
    "SWISH_FWD": "silu",
    "SWISH_BWD": "silu_backward",
    "TANH_FWD": "tanh",
    "MUL": "mul.Tensor mul.Scalar",
    "DIV": "div.Tensor div.Scalar",
    "MAX_OP": "maximum",
    "MIN_OP": "minimum",
    "LOGICAL_AND": "logical_and",
    "LOGICAL_OR": "logical_or",
    "LOGICAL_NOT": "logical_not",
}
_COMPARISONS = {"CMP_EQ": "eq", "CMP_NEQ": "ne", "CMP_GE": "ge", "CMP_GT": "gt", "CMP_LE": "le", "CMP_LT": "lt"}


def _direct(operation: str, draft: GraphDraft, *operands: Any) -> Any:
    return draft.pointwise(operation, *operands)


def _compare(operation: str, draft: GraphDraft, a: Any, b: Any) -> Any:
    """PyTorch first rounds a number, or a tensor with no axes, to the type of the other operand."""
    if isinstance(a, Input) and a.form.dtype in FLOATS and isinstance(b, int | float):
        with np.errstate(over="ignore"):
            b = float(np.float64(b).astype(numpy_dtype(FLOATS[a.form.dtype])))
    elif isinstance(a, Input) and isinstance(b, Input) and bool(a.dims) != bool(b.dims):
        require(a.form.dtype == b.form.dtype, "comparison that rounds an operand")
    return draft.pointwise(operation, a, b)


for _operation, _names in _DIRECT.items():
    maps(_names)(partial(_direct, _operation))
for _operation, _name in _COMPARISONS.items():
    maps(f"{_name}.Tensor {_name}.Scalar")(partial(_compare, _operation))


def scaled(draft: GraphDraft, x: Any, factor: float) -> Any:
    if factor == 1:
        return x
    return x * factor if isinstance(x, int | float) else draft.pointwise("MUL", x, factor)


@maps("add.Tensor add.Scalar")
def add(draft: GraphDraft, a: Any, b: Any, alpha: float = 1) -> Any:
    return draft.pointwise("ADD", a, scaled(draft, b, alpha))


@maps("sub.Tensor sub.Scalar")
def subtract(draft: GraphDraft, a: Any, b: Any, alpha: float = 1) -> Any:
    return draft.pointwise("SUB", a, scaled(draft, b, alpha))


@maps("rsub.Tensor rsub.Scalar")
def subtract_from(draft: GraphDraft, a: Any, b: Any, alpha: float = 1) -> Any:
    return subtract(draft, b, a, alpha)


@maps("addcmul")
def add_product(draft: GraphDraft, a: Any, b: Any, c: Any, value: float = 1) -> Any:
    return add(draft, a, draft.pointwise("MUL", b, c), value)


@maps("pow.Tensor_Scalar")
def power(draft: GraphDraft, x: Any, exponent: float) -> Any:
    require(exponent in (2, 3), "power other than a square or a cube")
    square = draft.pointwise("MUL", x, x)
    return square if exponent == 2 else draft.pointwise("MUL", square, x)


@maps("where.self")
def where(draft: GraphDraft, mask: Any, a: Any, b: Any) -> Any:
    return draft.pointwise("BINARY_SELECT", a, b, mask)


@maps("_to_copy", main_op=None)
def cast(draft: GraphDraft, x: Any, dtype: Any = None, **_: Any) -> Any:
    """No step at all. As in Inductor's own kernels, values stay wide until they are stored."""
    require(dtype is None or dtype.is_floating_point, "cast to a type that is not floating-point")
    require(draft.is_double or dtype is None or dtype.itemsize < 8, "double values in a graph that computes in float")
    return x


@maps("clone", main_op=None)
def clone(draft: GraphDraft, x: Any, memory_format: Any = None) -> Any:
    """What dropout leaves in inference."""
    return x


@maps("clamp clamp_min")
def clamp(draft: GraphDraft, x: Any, min: float | None = None, max: float | None = None) -> Any:
    if min is None or min == float("-inf"):
        return x if max is None else clamp_max(draft, x, max)
    require(min == min and (max is None or min <= max), "clamp with bounds that are out of order")
    return draft.pointwise("RELU_FWD", x, relu_lower_clip=min or None, relu_upper_clip=max)


@maps("clamp_max")
def clamp_max(draft: GraphDraft, x: Any, max: float | None) -> Any:
    return draft.pointwise("MIN_OP", x, max)


@maps("hardtanh")
def hardtanh(draft: GraphDraft, x: Any, min_val: float = -1, max_val: float = 1) -> Any:
    return clamp(draft, x, min_val, max_val)


@maps("leaky_relu")
def leaky_relu(draft: GraphDraft, x: Any, negative_slope: float = 0.01) -> Any:
    return draft.pointwise("RELU_FWD", x, relu_lower_clip_slope=negative_slope)


@maps("hardsigmoid")
def hardsigmoid(draft: GraphDraft, x: Any) -> Any:
    return scaled(draft, clamp(draft, add(draft, x, 3), 0, 6), 1 / 6)


@maps("hardswish")
def hardswish(draft: GraphDraft, x: Any) -> Any:
    return draft.pointwise("MUL", x, hardsigmoid(draft, x))


@maps("gelu")
def gelu(draft: GraphDraft, x: Any, approximate: str = "none") -> Any:
    return draft.pointwise("GELU_FWD" if approximate == "none" else "GELU_APPROX_TANH_FWD", x)


@maps("elu")
def elu(draft: GraphDraft, x: Any, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    require(input_scale == 1, "ELU that scales its input")
    return scaled(draft, draft.pointwise("ELU_FWD", x, elu_alpha=alpha), scale)


@maps("softplus")
def softplus(draft: GraphDraft, x: Any, beta: float = 1, threshold: float = 20) -> Any:
    # Past 20, the function and the straight line that PyTorch puts in its place are the same in float.
    require(threshold >= 20, "softplus with a threshold")
    return draft.pointwise("SOFTPLUS_FWD", x, softplus_beta=beta)


@maps("mish")
def mish(draft: GraphDraft, x: Any) -> Any:
    return draft.pointwise("MUL", x, draft.pointwise("TANH_FWD", softplus(draft, x)))


@maps("threshold_backward")
def relu_backward(draft: GraphDraft, dy: Any, x: Any, threshold: float) -> Any:
    return draft.pointwise("RELU_BWD", dy, x, relu_lower_clip=threshold or None)


@maps("leaky_relu_backward")
def leaky_relu_backward(draft: GraphDraft, dy: Any, x: Any, negative_slope: float, self_is_result: bool) -> Any:
    return draft.pointwise("RELU_BWD", dy, x, relu_lower_clip_slope=negative_slope)


@maps("gelu_backward")
def gelu_backward(draft: GraphDraft, dy: Any, x: Any, approximate: str = "none") -> Any:
    return draft.pointwise("GELU_BWD" if approximate == "none" else "GELU_APPROX_TANH_BWD", dy, x)
