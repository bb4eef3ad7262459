"""Runs each node's reference in turn, carrying a bound on the error along with the values."""

from collections.abc import Callable, Mapping
from functools import cache, lru_cache, partial, reduce
from inspect import signature
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ingestor.reference.number_types import INTEGERS, VALUE_TYPES, float_limits, value_range
from umd.files.errors import GraphError, UkdError
from umd.graph import Graph, Node, Tensor
from umd.graph.registry import require_op
from umd.graph.shapes.common import RULES, EdgeDims

Array = NDArray[Any]
# A node's inputs and outputs, by edge.
Tensors = Mapping[str, Tensor]

FLOAT32_ROUNDING = 2.0**-24
# Devices may flush what lies below this to zero.
FLOAT32_SMALLEST_NORMAL = 2.0**-126
# What is allowed for a reference that states no error, in roundings of its largest result.
_UNSTATED_ROUNDINGS = 256
# A negative error marks an element that is no part of a result. A kernel may write it or not, or else must not.
UNSPECIFIED, UNTOUCHED = -1e30, -np.inf


class Uncovered(UkdError):
    """There is no reference for something in the graph, so its result cannot be checked."""


class Malformed(UkdError):
    """The graph has no right result: its dims or attributes contradict each other."""


class BrokenReference(UkdError):
    """A reference could not be imported, raised an exception, or gave something other than arrays."""


class Estimate(NamedTuple):
    """Float64 values, and how far from each a sound float32 computation may end."""

    values: Array
    error: Array | float = 0.0

    @property
    def is_exact(self) -> bool:
        return isinstance(self.error, float) and self.error == 0


ReferenceFunction = Callable[..., Mapping[str, Estimate | Array]]
Reference = TypeVar("Reference", bound=ReferenceFunction)
_references: dict[tuple[str, str | None], ReferenceFunction] = {}
# The references that take ragged tensors, as they lie in memory, along with the edges of `ragged_offsets`.
READS_RAGGED: set[ReferenceFunction] = set()


def reference(op: str, operation: str | None = None) -> Callable[[Reference], Reference]:
    """Registers the reference for an op, or for one `operation` of it, in place of any earlier one.

    The function is called with the node, and with an `Estimate` for each input edge by name. It gives a map
    from output edge to an `Estimate`, or to a plain array, which is allowed 256 float32 roundings of its
    largest finite value. If it has a parameter `tensors`, that gets the `Tensor` of each input and output by edge.
    """
    opcode = require_op(op).opcode

    def register(function: Reference) -> Reference:
        _references[opcode, operation and operation.upper()] = function
        return function

    return register


def expected(graph: Graph, inputs: Mapping[int, ArrayLike], *, is_hard: bool = False) -> dict[int, Estimate]:
    """Each output by uid, in logical shape. Its error allows for rounding to the output's type as well.

    `is_hard` says that the inputs are hard data, which is `Uncovered` wherever a sound kernel might miss the bound.
    """
    steps = [(node, _reference_for(node, graph)) for node in graph.ordered_nodes]
    last_reader = {uid: node for node, _ in steps for uid in node.inputs.values()}
    known: dict[int, Estimate] = {}
    outputs: dict[int, Estimate] = {}
    with np.errstate(all="ignore"):
        for node, compute in steps:
            operands = {
                edge: known[uid] if uid in known else _given(graph.tensors[uid], inputs)
                for edge, uid in (node.inputs | ragged_offsets(graph, node)).items()
            }
            try:
                results = compute(node, **operands)
                if node.outputs and not any(edge in results for edge in node.outputs):
                    raise KeyError(f"it gives none of the outputs {', '.join(node.outputs)}")
                for edge, uid in node.outputs.items():
                    if edge not in results:
                        raise Uncovered(f'the reference for {node.op} does not give "{edge}"')
                    tensor = graph.tensors[uid]
                    result = _checked(results[edge], tensor, node)
                    if is_hard:
                        _require_firm_bound(results[edge], node, is_read_again=uid in last_reader)
                    if uid in last_reader:
                        known[uid] = _as_read(result, tensor.dtype)
                    if not tensor.virtual:
                        outputs[uid] = result
                    del result
            except (Uncovered, Malformed, MemoryError):
                raise
            except (Exception, SystemExit) as error:  # An author's function may raise anything.
                cause = f"{type(error).__name__}: {error}"
                raise BrokenReference(f"the reference for {node.op} failed: {cause}") from error
            del operands, results
            for uid in node.inputs.values():
                if last_reader[uid] is node:
                    known.pop(uid, None)
        return {tensor.uid: _stored(outputs[tensor.uid], tensor) for tensor in graph.outputs}


def output_dims(node: Node, tensors: Tensors) -> EdgeDims:
    """The dims of the node's outputs, by the rule of its op. Raises `Malformed` if the node breaks that rule."""
    inputs, declared = ({edge: tensors[edge].dims for edge in side} for side in (node.inputs, node.outputs))
    try:
        return RULES[node.op](inputs, node.attributes, declared)
    except GraphError as error:
        raise Malformed(f'{node.op} "{node.name}": {error}') from None


def ragged_offsets(graph: Graph, node: Node) -> dict[str, int]:
    """The uid of the offsets of each ragged edge, under a name such as `q.offsets`."""
    uids = {edge: graph.tensors[uid].ragged_offset_tensor_uid for edge, uid in (node.inputs | node.outputs).items()}
    return {f"{edge}.offsets": uid for edge, uid in uids.items() if uid is not None}


def require_range(values: Array, dtype: str) -> None:
    """Raises `Uncovered` if a finite value is beyond the type, since kernels differ in what they then go on with."""
    lowest, highest = value_range(dtype)
    is_finite = np.isfinite(values)
    if values.min(where=is_finite, initial=highest) < lowest or values.max(where=is_finite, initial=lowest) > highest:
        raise Uncovered(f"an intermediate result overflows {VALUE_TYPES[dtype]}")


def scaled_size(values: Array, scale: float) -> Array:
    """`scale * abs(values)` in float32, which is enough for a bound, and with no temporary array."""
    scaled = np.multiply(values, scale, out=np.empty_like(values, np.float32), casting="same_kind")
    return np.abs(scaled, out=scaled)


def _reference_for(node: Node, graph: Graph) -> ReferenceFunction:
    operation = node.attributes.get("operation")
    _import_installed_references()
    found = _references.get((node.op, operation)) or _references.get((node.op, None))
    if found is None:
        raise Uncovered(f"the reference does not cover {node.op} {operation or ''}".rstrip())
    offsets = ragged_offsets(graph, node)
    if offsets and found not in READS_RAGGED:
        raise Uncovered(f"the reference for {node.op} does not cover ragged tensors")
    if _takes_tensors(found):
        edges = {**node.inputs, **node.outputs, **offsets}
        return partial(found, tensors={edge: graph.tensors[uid] for edge, uid in edges.items()})
    return found


@lru_cache(256)
def _takes_tensors(function: ReferenceFunction) -> bool:
    return "tensors" in signature(function).parameters


@cache
def _import_installed_references() -> None:
    """Imports the modules that installed packages name under the entry point group `ukd.references`."""
    from importlib.metadata import entry_points

    for entry in entry_points(group="ukd.references"):
        try:
            entry.load()
        except Exception as error:
            raise BrokenReference(f"cannot import the references in {entry.value}: {error!r}") from error


def _given(tensor: Tensor, inputs: Mapping[int, ArrayLike]) -> Estimate:
    if tensor.virtual and tensor.value_f32 is None:
        raise Malformed(f'"{tensor.name}" is virtual, but no node gives it')
    value = inputs.get(tensor.uid, tensor.value_f32)
    if value is None:
        raise UkdError(f'no values were given for "{tensor.name}" (uid {tensor.uid})')
    return Estimate(np.broadcast_to(np.asarray(value, np.float64), tensor.dims))


def _checked(result: Estimate | Array, tensor: Tensor, node: Node) -> Estimate:
    values = np.asarray(result.values if isinstance(result, Estimate) else result, np.float64)
    if values.shape != tensor.dims:
        raise Malformed(
            f'{node.op} "{node.name}" gives dims {list(values.shape)}, but "{tensor.name}" has dims {list(tensor.dims)}'
        )
    finite = np.isfinite(values)
    if not isinstance(result, Estimate):
        largest = np.abs(values).max(where=finite, initial=0)
        result = Estimate(values, _UNSTATED_ROUNDINGS * FLOAT32_ROUNDING * largest)
    np.broadcast_to(result.error, values.shape)  # A bound of another shape raises here, where it is blamed rightly.
    # An infinity is exact. Were its error infinite, any result would pass after a ReLU.
    return Estimate(values, result.error if finite.all() else np.where(finite, result.error, 0))


def _require_firm_bound(result: Estimate | Array, node: Node, is_read_again: bool) -> None:
    """Raises `Uncovered` unless the result's bound holds on hard data."""
    if not isinstance(result, Estimate):
        raise Uncovered(f"the reference for {node.op} gives a plain array, whose bound holds only on ordinary data")
    if is_read_again:
        require_range(np.asarray(result.values, np.float64), "FLOAT")


def _as_read(result: Estimate, dtype: str) -> Estimate:
    """A result as a later node reads it, from a tensor of this type."""
    values, error = result
    if np.min(error, initial=0) < 0:
        raise Uncovered("a node reads a result that is only partly written")
    if dtype in ("FLOAT", "DOUBLE", "UNSET"):
        return result
    if dtype == "BOOLEAN":
        is_uncertain = (np.abs(values) <= error) & (error > FLOAT32_SMALLEST_NORMAL)
        return Estimate(np.asarray(values != 0, np.float64), is_uncertain * 1.0 if is_uncertain.any() else 0.0)
    require_range(values, dtype)
    may_stay_float = dtype in ("HALF", "BFLOAT16")
    if not (may_stay_float or np.isfinite(values).all()):
        raise Uncovered(f"the reference does not cover NaN or an infinity in an intermediate result of type {dtype}")
    if dtype in INTEGERS:
        # A cast may truncate or round. Arithmetic on whole numbers is exact, whatever a float's error would be.
        error = np.where((values == np.rint(values)) & (error < 0.5), 0, error)
        ends = [cast(values + sign * error) for cast in (np.trunc, np.rint) for sign in (-1, 1)]
        values = np.trunc(values)
    else:
        ends = [_nearest(values + sign * error, dtype) for sign in (-1, 1)]
        # A fused kernel may keep a 16-bit result in float32. A narrower type quantizes, which is part of the meaning.
        values = values if may_stay_float else _nearest(values, dtype)
    moved = reduce(np.fmax, (np.abs(end - values) for end in ends), np.asarray(error if may_stay_float else 0.0))
    # A kernel that rounds lies at the very end of this range, and later bounds are computed in float32.
    return Estimate(values, moved * 1.001 if moved.any() else 0.0)


def _nearest(values: Array, dtype: str) -> Array:
    """The nearest value of the type to each finite value."""
    nearest = np.asarray(np.clip(values, *value_range(dtype))).astype(VALUE_TYPES[dtype]).astype(np.float64)
    return np.where(np.isfinite(values), nearest, values)


def _stored(result: Estimate, tensor: Tensor) -> Estimate:
    """Adds one unit in the last place of the output's type, which is two of its roundings."""
    if tensor.dtype not in VALUE_TYPES:
        raise UkdError(f'"{tensor.name}" has no type')
    if tensor.dtype in (*INTEGERS, "BOOLEAN"):
        # A cast to an integer may truncate or round.
        relative, absolute = 0.0, np.where(result.values == np.rint(result.values), 0.0, 1.0)
    elif tensor.dtype == "FP8_E8M0":
        # Its last place is a factor of two, which would excuse a wrong exponent.
        relative, absolute = 0.0, np.where(np.frexp(result.values)[0] == 0.5, 0.0, np.abs(result.values))
    else:
        limits = float_limits(tensor.dtype)
        relative, absolute = float(limits.eps), np.array(float(limits.smallest_subnormal))
    bound = scaled_size(result.values, relative + FLOAT32_ROUNDING)
    bound += absolute + FLOAT32_SMALLEST_NORMAL
    bound += result.error
    bound *= 1 + relative
    bound[~np.isfinite(result.values)] = 0
    return Estimate(result.values, bound)
