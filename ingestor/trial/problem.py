"""The host's half of a trial: inputs and expected outputs. It needs no device, so it can be made ahead."""

import pickle
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import ArrayLike

from ingestor.reference import Uncovered, expected
from ingestor.reference.dependent_inputs import agreeing, choose_dependent_inputs
from ingestor.reference.evaluation import Array
from ingestor.reference.inputs import Data, random_values
from ingestor.reference.tf32 import allowing_tf32
from ingestor.runtime.arrays import numpy_dtype
from umd.files.errors import UkdError
from umd.graph import Graph, Tensor

# The reference holds several float64 copies of a tensor.
MAX_ELEMENTS = 1 << 28


class TrialProblem(Struct, frozen=True, eq=False):
    """A graph with its inputs and expected outputs. Arrays are keyed by uid, and are flat, in memory order."""

    graph: Graph
    inputs: dict[int, Array]
    # Each output's values and the bound on its error, as float32.
    expected: dict[int, tuple[Array, Array]]
    # Why nothing is expected, when the reference does not cover the graph.
    uncovered: str | None = None
    data: Data = "ordinary"
    # The same problem with TF32's bounds, if that was made ahead.
    tf32: "TrialProblem | None" = None

    @classmethod
    def prepare(
        cls,
        graph: Graph,
        *,
        seed: int = 0,
        inputs: Mapping[int, ArrayLike] | None = None,
        data: Data = "ordinary",
        relaxations: Collection[str] = (),
    ) -> "TrialProblem":
        """Makes the problem. `inputs` are in logical shape, and the others are random `data` of that kind.

        The bounds for kernels with any of `relaxations` are made now too.
        Raises `Malformed` for a graph that has no right result.
        """
        for tensor in (*graph.inputs, *graph.outputs):
            _check_limits(tensor)
        stored = {}
        for tensor in graph.inputs:
            if inputs and tensor.uid in inputs:
                stored[tensor.uid] = supplied(tensor, np.asarray(inputs[tensor.uid]))
            else:
                drawn = logical(tensor, random_values(graph, tensor, seed, data))
                stored[tensor.uid] = _flat(tensor, agreeing(tensor, drawn), tensor.dtype)
        values = {uid: logical(graph.tensors[uid], flat) for uid, flat in stored.items()}
        choose_dependent_inputs(graph, values, inputs or (), seed, data)
        problem = cls._solved(graph, stored, data)
        return replace(problem, tf32=problem.relaxed(relaxations)) if "tf32" in relaxations else problem

    def relaxed(self, relaxations: Collection[str]) -> "TrialProblem":
        """The problem with the bounds that hold for a kernel with these relaxations."""
        if "tf32" not in relaxations or self.uncovered:
            return self
        with allowing_tf32():
            return self.tf32 or self._solved(self.graph, self.inputs, self.data)

    @classmethod
    def _solved(cls, graph: Graph, stored: dict[int, Array], data: Data) -> "TrialProblem":
        values = {uid: logical(graph.tensors[uid], flat) for uid, flat in stored.items()}
        try:
            results = expected(graph, values, is_hard=data not in ("ordinary", "special"))
        except Uncovered as error:
            return cls(graph, stored, {}, str(error), data)
        narrowed = {
            uid: (_flat(graph.tensors[uid], result, "FLOAT"), _flat(graph.tensors[uid], bound, "FLOAT"))
            for uid, (result, bound) in results.items()
        }
        return cls(graph, stored, narrowed, None, data)

    @classmethod
    def if_covered(
        cls, graph: Graph, data: Data, seed: int = 0, relaxations: Collection[str] = ()
    ) -> "TrialProblem | None":
        """The problem with that kind of random data, unless the reference does not cover it."""
        problem = cls.prepare(graph, seed=seed, data=data, relaxations=relaxations)
        return None if problem.uncovered else problem

    def save(self, path: Path) -> None:
        """Writes a pickle, to hand to another process of this run."""
        with path.open("wb") as file:
            pickle.dump(self, file, pickle.HIGHEST_PROTOCOL)

    @classmethod
    def load(cls, path: Path) -> "TrialProblem":
        with path.open("rb") as file:
            problem: TrialProblem = pickle.load(file)
        return problem

    def max_error(self, outputs: Mapping[int, Array]) -> float | None:
        """The largest finite difference between outputs in logical shape and the reference, if there is one."""
        if self.uncovered:
            return None
        worst = 0.0
        with np.errstate(all="ignore"):
            for uid, (values, bounds) in self.expected.items():
                errors = np.abs(_flat(self.graph.tensors[uid], outputs[uid], "FLOAT") - values)
                worst = max(worst, float(errors.max(where=np.isfinite(errors) & ~(bounds < 0), initial=0)))
        return worst


def label(tensor: Tensor) -> str:
    return f'"{tensor.name}"' if tensor.name else f"tensor {tensor.uid}"


def logical(tensor: Tensor, flat: Array) -> Array:
    """A view of a flat array in the tensor's logical shape."""
    order = tensor.stride_order
    return flat.reshape([tensor.dims[axis] for axis in order]).transpose(
        sorted(range(len(order)), key=order.__getitem__)
    )


def coordinates(tensor: Tensor, index: int) -> list[int]:
    """Where an element of a flat array is in the tensor."""
    order = tensor.stride_order
    stored = np.unravel_index(index, [tensor.dims[axis] for axis in order])
    return [int(stored[place]) for place in np.argsort(order)]


def _flat(tensor: Tensor, values: ArrayLike, dtype: str) -> Array:
    with np.errstate(all="ignore"):
        stored = np.transpose(values, tensor.stride_order)
        return stored.astype(numpy_dtype(dtype), order="C", copy=False).reshape(-1)


def _check_limits(tensor: Tensor) -> None:
    if tensor.element_bytes is None:
        raise UkdError(f"cannot make test data for {label(tensor)}, whose type is {tensor.dtype}")
    if tensor.numel > MAX_ELEMENTS or tensor.rank > 32:
        raise UkdError(
            f"{label(tensor)} has {tensor.numel:,} elements on {tensor.rank} axes; "
            f"a checked run takes at most {MAX_ELEMENTS:,} on 32"
        )
    if min(tensor.strides, default=0) < 0:
        raise UkdError(f"{label(tensor)} has a negative stride, which no kernel is given")


def supplied(tensor: Tensor, values: Array) -> Array:
    """A flat array from a caller's one in logical shape, which is checked against the tensor."""
    if values.shape != tensor.dims and not values.size == tensor.numel == 1:
        raise UkdError(f"{label(tensor)} has dims {list(tensor.dims)}, but its array has {list(values.shape)}")
    if not np.can_cast(values.dtype, np.float64, "same_kind"):
        raise UkdError(f"{label(tensor)} needs real numbers, but its array holds {values.dtype}")
    flat = _flat(tensor, values.reshape(tensor.dims), tensor.dtype)
    if flat.dtype.kind in "biu" and not np.array_equal(logical(tensor, flat), values.reshape(tensor.dims)):
        raise UkdError(f"{label(tensor)} is {tensor.dtype}, which cannot hold the values of its array")
    stored = logical(tensor, flat)
    if (shared := agreeing(tensor, stored)) is not stored and shared.tobytes() != stored.tobytes():
        raise UkdError(f"elements of {label(tensor)} share memory, but their values differ")
    return flat
