"""How a generated tensor may differ from the plain one that its op asks for."""

from fractions import Fraction
from functools import cache
from math import ceil, prod

from msgspec.structs import replace

from umd.graph import ENUMS, GraphBuilder, Tensor
from umd.graph.layout import Ints, channels_last, is_order
from umd.graph.tensor import DEFAULT_ALIGNMENT
from umd.testing.choices import OFTEN, RARELY, SOMETIMES, Chooser
from umd.testing.generators import MOST_AXES
from umd.testing.sketch import FLOATS, NUMBER_KINDS

DTYPES = ENUMS["DataType"][1:]
# The first offsets that do not fit a 32-bit index, signed and unsigned.
FAR = (2**31, 2**32)

_ALIGNMENTS = (1, 2, 4, 8, 32, 256)
_INDEX_TYPES = ("INT32", "INT64")
_GAPS = (1, 3, 8)
_FORMS = ("channels", "last axis", "rows", "transposed", "flat", "trailing axis")


def choose_dims(choose: Chooser, name: str, dims: Ints, is_known: bool) -> Ints:
    """The dims, perhaps changed. `is_known` says that a generator gave them, so that any change is a defect."""
    match choose(f"{name}.form", "size", None, _FORMS, defect=is_known):
        case "channels":
            dims = tuple(size if axis == 1 else 1 for axis, size in enumerate(dims))
        case "last axis":
            dims = (1,) * len(dims[:-1]) + dims[-1:]
        case "rows":
            dims = (*dims[:-1], 1)
        case "transposed":
            dims = _transposed(dims)
        case "flat":
            dims = (prod(dims),)
        case "trailing axis":
            dims = (*dims, 1)
    ranks = (max(len(dims) - 1, 0), len(dims) + 1)
    rank = min(choose(f"{name}.rank", "size", len(dims), ranks, RARELY, int, 0, defect=is_known), MOST_AXES)
    # Leading axes are added or dropped to give that rank.
    dims = ((1,) * rank + dims)[len(dims) :]
    return tuple(
        choose(f"{name}.dim{axis}", "size", size, (1, size + 1, abs(size - 1)), RARELY, int, 0, defect=is_known)
        for axis, size in enumerate(dims)
    )


def choose_tensor(
    choose: Chooser, uid: int, name: str, dims: Ints, dtype: str, is_input: bool, is_index: bool
) -> Tensor:
    """A tensor of these dims. The graph's choices are its defaults, so tensors differ in only a few respects."""
    if is_index:
        dtype = choose(f"{name}.dtype", "dtype", "INT32", _INDEX_TYPES, wrong=["FLOAT", "INT8"])
    else:
        dtype = choose(f"{name}.dtype", "dtype", dtype, DTYPES, SOMETIMES / 2, wrong=["UNSET"])
    alignment = choose("graph.alignment", "alignment", DEFAULT_ALIGNMENT, _ALIGNMENTS, RARELY, int, 1)
    alignment = min(choose(f"{name}.alignment", "alignment", alignment, _ALIGNMENTS, RARELY, int, 1), 2**20)
    tensor = Tensor(
        uid, name, dtype, dims, _strides(choose, name, dims, is_input and not is_index), alignment=alignment
    )
    if not is_input:
        return tensor
    match choose(f"{name}.number", "kind", None, NUMBER_KINDS, defect=True):
        case "constant":
            value = choose(f"{name}.value", "kind", 1.0, FLOATS, OFTEN, float)
            held = GraphBuilder().constant(name, value if dtype.endswith(("FLOAT", "HALF", "16")) else 1, dtype)
            return replace(tensor, value_type=held.value_type, value=held.value)
        case "by value":
            return replace(tensor, is_runtime_pass_by_value=True)
    return tensor


def choose_ragged(choose: Chooser, tensor: Tensor, lengths: str | None) -> tuple[Tensor, int] | None:
    """The tensor's offsets and their multiplier, if it is to be ragged. That is a defect unless it has `lengths`.

    Tensors with the same lengths may get offsets of the same name, which are then one tensor.
    """
    name, row = tensor.name, sum(tensor.strides[2:3])
    is_usual = bool(lengths) and choose("graph.ragged", "kind", False, [True], SOMETIMES / 2)
    if not choose(f"{name}.ragged", "kind", is_usual, (False, True), defect=not lengths):
        return None
    usual = row if lengths and row > 0 and choose("graph.offsets_count_rows", "kind", False, [True], OFTEN) else 1
    multiplier = choose(f"{name}.ragged_offset_multiplier", "kind", usual, (1, 2), RARELY, int, 1)
    if lengths and choose("graph.shared_offsets", "uid", False, [True], OFTEN):
        name = f"{lengths} {Fraction(row, multiplier)}"
    dtype = choose(f"{name}.offset_type", "dtype", "INT32", _INDEX_TYPES)
    dims = (1 + sum(tensor.dims[:1]), 1, 1, 1)
    return Tensor(tensor.uid + 1, f"{name} offsets", dtype, dims, (1, 1, 1, 1)), multiplier


def _strides(choose: Chooser, name: str, dims: Ints, may_repeat: bool) -> Ints:
    orders = _orders(len(dims))
    shared = _fitted(choose("graph.order", "layout", orders[0], orders, OFTEN, tuple), len(dims))
    order = _fitted(choose(f"{name}.order", "layout", shared, orders, SOMETIMES / 2, tuple), len(dims))
    strides, step = [0] * len(dims), 1
    for axis in reversed(order):
        gap = choose(f"graph.gap{axis}", "layout", 0, _GAPS, RARELY / 2, int, 0)
        strides[axis] = step + choose(f"{name}.gap{axis}", "layout", gap, _GAPS, RARELY, int, 0, wrong=[-1])
        step = strides[axis] * max(dims[axis], 1)
    long_axes = [axis for axis in order if dims[axis] > 1]
    # The stride of an axis of size 1 means nothing, so frameworks leave anything there.
    if (unused := choose(f"{name}.unused_stride", "layout", None, (0, 1, 977))) is not None:
        strides = [unused if size == 1 else stride for size, stride in zip(dims, strides, strict=True)]
    if (repeated := choose(f"{name}.repeated_axis", "layout", None, long_axes, defect=not may_repeat)) is not None:
        strides[repeated] = 0
    if long_axes and (far := choose(f"{name}.far", "layout", 0, FAR, 0)):
        strides[long_axes[0]] += ceil(far / (dims[long_axes[0]] - 1))
    if long_axes and choose(f"{name}.reversed", "layout", False, [True], defect=True):
        strides[long_axes[0]] *= -1
    return tuple(strides)


@cache
def _orders(rank: int) -> tuple[Ints, ...]:
    """The orders of axes to try."""
    axes = tuple(range(rank))
    heads_inside = axes[:1] + axes[2:3] + axes[1:2] + axes[3:]
    others = (heads_inside, _transposed(axes), axes[::-1], axes[1:] + axes[:1])
    # Channels-last is listed three times, so that it is drawn more often.
    return (axes, *[channels_last(rank)] * 3, *others)


def _transposed(values: Ints) -> Ints:
    return values[:-2] + values[-2:][::-1]


@cache
def _fitted(order: Ints, rank: int) -> Ints:
    """An order of this rank, from one that may have been chosen for another."""
    if not is_order(order, len(order)):
        return tuple(range(rank))
    return (*(axis for axis in order if axis < rank), *range(len(order), rank))
