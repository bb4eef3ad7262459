"""A tail: the elementwise steps that follow a kernel's own work, and the numbers that describe them to `tail.h`."""

import struct
from collections.abc import Iterator, Sequence
from math import gcd

from msgspec import Struct

from umd.expr import ARRAY, INT, show
from umd.graph import ENUMS, OPS, Graph, Node, Tensor
from umd.graph.layout import Ints
from umd.graph.shapes.common import broadcast
from umd.graph.shapes.pointwise import pointwise_operands
from umd.lazy import lazy

MAX_TAIL_STEPS = 16
TAIL_FIELDS = {"step_count": INT, "side_count": INT, "side_bytes": INT, "side_span": INT, "code": ARRAY}

FLOAT_TYPES = ("FLOAT", "HALF", "BFLOAT16")
SIDE_TYPES = (*FLOAT_TYPES, "BOOLEAN")
# The input edges of each step, by its pointwise operation or else its op, in the order in which its record lists them.
STEP_EDGES = {
    **{mode: pointwise_operands(mode) for mode in ENUMS["PointwiseMode"] if mode not in ("UNSET", "GEN_INDEX")},
    "batchnorm_inference": ("x", "mean", "inv_variance", "scale", "bias"),
    "batchnorm_inference_variance_ext": ("x", "mean", "variance", "scale", "bias", "epsilon"),
}
_BY_CHANNEL = ("mean", "variance", "inv_variance", "scale", "bias")
# These steps give only 0 and 1, so their results may be BOOLEAN.
TESTS = ("CMP_", "LOGICAL_")
# The number that starts each kind of record in `Tail.code`. Those of pointwise operations are hipDNN's own.
RECORDS = {name: number for number, name in enumerate(ENUMS["PointwiseMode"])} | {
    "constant": 100, "by value": 101, "in memory": 102,
    "batchnorm_inference": 103, "batchnorm_inference_variance_ext": 104,
}  # fmt: skip
STEP_ATTRIBUTES = tuple(name for name, each in OPS["pointwise"].attributes.items() if each.kind == "float32")


class Tail(Struct, frozen=True, dict=True):
    """The tail of one graph. It names nodes by index, and so also serves any graph that differs only in its uids."""

    graph: Graph
    start: Tensor
    result: Tensor
    # The nodes, each after those that it reads.
    order: list[int]
    # The node and the edge of each side input that a launch passes: all but the constants.
    passed: list[tuple[int, str]]
    step_count: int
    side_count: int
    side_bytes: int
    side_span: int

    def __repr__(self) -> str:
        return " -> ".join(kind_of(self.graph.nodes[index]) for index in self.order) or "no steps"

    def sides_in(self, graph: Graph) -> list[Tensor]:
        return [graph.tensors[graph.nodes[index].inputs[edge]] for index, edge in self.passed]

    @lazy
    def code(self) -> Ints:
        """The rank, and then a record for each value after the start: its kind, a count, and so many numbers.

        A step's numbers are those of the values that it reads, where the start is 0, and then its float attributes.
        """
        tensors, rank = self.graph.tensors, len(self.start.dims)
        records: list[tuple[str, Sequence[int]]] = []
        values = {self.start.uid: 0}
        for node in map(self.graph.nodes.__getitem__, self.order):
            operands = []
            for edge in STEP_EDGES[kind_of(node)]:
                if (uid := node.inputs[edge]) not in values:
                    records.append(_side_record(tensors[uid], edge, rank))
                operands.append(values.get(uid, len(records)))
            attributes = (_bits(node.attributes[name]) for name in STEP_ATTRIBUTES if node.op == "pointwise")
            records.append((kind_of(node), (*operands, *attributes)))
            values |= dict.fromkeys(node.outputs.values(), len(records))
        return rank, *(number for kind, numbers in records for number in (RECORDS[kind], len(numbers), *numbers))


class NotATail(Exception):
    """Some nodes are not a tail. The message says why."""


def kind_of(node: Node) -> str:
    return node.attributes["operation"] if node.op == "pointwise" else node.op


def read_tail(graph: Graph, start: Tensor, indices: list[int]) -> Tail:
    """These nodes as the tail that follows `start`. Raises NotATail."""
    if len(indices) > MAX_TAIL_STEPS:
        raise NotATail(f"it would have {len(indices)} steps, and the limit is {MAX_TAIL_STEPS}")
    tensors, full, result = graph.tensors, start.dims, start
    is_read, order, passed, side_bytes, side_span = {start.uid: False}, [], [], 0, 0
    for index in _in_order(graph, indices):
        node = graph.nodes[index]
        shapes = []
        for edge in _edges_of(node):
            operand = tensors[node.inputs[edge]]
            is_value = operand.uid in is_read
            if not (
                _broadcasts(operand.dims, full)
                if node.op == "pointwise"
                else _fits_norm(operand.dims, edge, full, is_value)
            ):
                raise NotATail(f"{show(node)} reads {show(operand)}, whose dims do not fit {list(full)}")
            shapes.append(operand.dims)
            if is_value:
                is_read[operand.uid] = True
            elif fault := _side_fault(graph, operand):
                raise NotATail(f"{show(node)} reads {show(operand)}, which {fault}")
            elif operand.is_runtime_pass_by_value:
                passed.append((index, edge))
            elif operand.value is None:
                passed.append((index, edge))
                side_bytes += operand.numel * (operand.element_bytes or 0)
                side_span = max(side_span, operand.span)
        (uid,) = node.outputs.values()
        result, is_read[uid] = tensors[uid], False
        order.append(index)
        if result.dims != (full if full in shapes or node.op != "pointwise" else broadcast(*shapes)):
            raise NotATail(f"{show(node)} gives {show(result)}, whose dims are not those of its operands")
        if len(order) < len(indices) and (fault := _intermediate_fault(node, result)):
            raise NotATail(f"{show(node)} gives {show(result)}, which is not the last result, and {fault}")
    for uid, was_read in is_read.items():
        if not was_read and uid != result.uid:
            raise NotATail(f"no step reads {show(tensors[uid])}")
    return Tail(graph, start, result, order, passed, len(order), len(passed), side_bytes, side_span)


def _in_order(graph: Graph, indices: list[int]) -> Iterator[int]:
    """The nodes, taking each time the first that reads no result which is still to come."""
    pending, producer = indices.copy(), graph.producers.get
    while pending:
        for index in pending:
            for uid in graph.nodes[index].inputs.values():
                if producer(uid) in pending:
                    break
            else:
                break
        pending.remove(index)
        yield index


def _edges_of(node: Node) -> tuple[str, ...]:
    if (edges := STEP_EDGES.get(kind := kind_of(node))) is None:
        raise NotATail(f"{show(node)} is {kind}, which cannot be a step")
    if tuple(node.inputs) != edges and node.inputs.keys() != set(edges):
        raise NotATail(f"{show(node)} is {kind}, which takes {', '.join(edges)}")
    if node.compute_data_type not in FLOAT_TYPES:
        raise NotATail(f"{show(node)} computes in {node.compute_data_type}")
    return edges


def _fits_norm(dims: Ints, edge: str, full: Ints, is_value: bool) -> bool:
    if edge == "x":
        return dims == full
    if edge == "epsilon":
        return dims.count(1) == len(dims)
    # A side input may have any number of trailing axes. A step's result is broadcast as any other is.
    rank = len(full) if is_value else len(dims)
    return len(full) > 1 and dims == (1, full[1]) + (1,) * (rank - 2)


def _broadcasts(dims: Ints, full: Ints) -> bool:
    if dims == full or (axis := len(full) - len(dims)) < 0:
        return dims == full
    for size in dims:
        if size != 1 and size != full[axis]:
            return False
        axis += 1
    return True


def _side_fault(graph: Graph, side: Tensor) -> str | None:
    if side.uid in graph.producers:
        return "the kernel itself computes"
    if side.value is not None and not side.is_runtime_pass_by_value:
        return None if side.value_f32 is not None else "has no value as a float"
    if side.virtual:
        return "is virtual, and so is not given"
    if side.is_runtime_pass_by_value:
        return None
    if side.dtype not in SIDE_TYPES:
        return f"is {side.dtype}"
    if side.ragged:
        return "is ragged"
    return "has a negative stride" if side.strides and min(side.strides) < 0 else None


def _intermediate_fault(node: Node, result: Tensor) -> str | None:
    if not result.virtual:
        return "is not virtual"
    is_float = result.dtype in FLOAT_TYPES or (result.dtype == "BOOLEAN" and kind_of(node).startswith(TESTS))
    return None if is_float else f"is {result.dtype}"


def _side_record(side: Tensor, edge: str, rank: int) -> tuple[str, Sequence[int]]:
    if side.is_runtime_pass_by_value:
        return "by value", ()
    if side.value is not None:
        return "constant", (_bits(side.value_f32),)
    strides = [0 if size == 1 else stride for size, stride in zip(side.dims, side.strides, strict=True)]
    strides = (strides + [0] * rank)[:rank] if edge in _BY_CHANNEL else ([0] * rank + strides)[len(strides) :]
    return "in memory", (SIDE_TYPES.index(side.dtype), gcd(side.alignment, 16), *strides)


def _bits(value: float | None) -> int:
    """The bits of a 32-bit float, with one pattern for every NaN. An attribute that is not set is -1."""
    if value is None:
        return -1
    return int.from_bytes(struct.pack(">f", value), "big") if value == value else 0x7FC00000
