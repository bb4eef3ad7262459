"""Builds a graph in a few lines."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec import structs

from umd.files.errors import GraphError, did_you_mean
from umd.graph.layout import LAYOUTS, Ints, channels_last, dense_strides, is_order
from umd.graph.model import Graph
from umd.graph.numbers import DTYPE_BITS, GRAPH_DTYPES
from umd.graph.registry import (
    TABLES,
    VALUE_ARMS,
    checked,
    checked_attributes,
    enum_value,
    flatten_edge,
    integer,
    integers,
    refuse_unknown,
    require_op,
)
from umd.graph.shapes.common import RULES, broadcast, can_broadcast
from umd.graph.shapes.convolution import WINDOW, convolution_groups, output_extents
from umd.graph.spec import Edge
from umd.graph.structure import Node, repeated_uid
from umd.graph.tensor import TENSOR_OPTIONS, Tensor

# A graph's name for a type, such as "HALF", or a NumPy or PyTorch dtype.
DType = object
Layout = str | Sequence[int]
PerAxis = int | Sequence[int]
Edges = Mapping[str, Tensor | Sequence[Tensor] | None]

_TENSOR = TABLES["TensorAttributes"]
_ARMS = {
    "FLOAT": "Float32Value",
    "HALF": "Float16Value",
    "BFLOAT16": "BFloat16Value",
    "DOUBLE": "Float64Value",
    "INT32": "Int32Value",
    "INT64": "Int64Value",
    "BOOLEAN": "BoolValue",
}


class GraphBuilder:
    """A graph under construction. A result is virtual, and of the intermediate type, until `output` is called on it.

    A layout is an alias such as "nhwc", "contiguous" or "channels_last", or the axes, outermost first.
    """

    def __init__(
        self, name: str = "", *, dtype: DType = "FLOAT", compute: DType = "FLOAT", intermediate: DType = "FLOAT"
    ) -> None:
        self._name = name
        self._dtype, self._compute, self._intermediate = map(_data_type, (dtype, compute, intermediate))
        self._tensors: dict[int, Tensor] = {}
        self._nodes: list[Node] = []
        self._next_uid = 0

    def tensor(
        self,
        name: str,
        dims: Sequence[int],
        dtype: DType = None,
        *,
        layout: Layout = "contiguous",
        strides: Sequence[int] | None = None,
        uid: int | None = None,
        virtual: bool = False,
        **options: Any,
    ) -> Tensor:
        """Adds a tensor, dense in `layout` unless it has `strides`. Options are other fields of `Tensor`."""
        refuse_unknown(options, TENSOR_OPTIONS, "a tensor has no option")
        while self._next_uid in self._tensors:
            self._next_uid += 1
        dims = checked(_TENSOR["dims"], dims)
        default_dtype = self._intermediate if virtual else self._dtype
        tensor = Tensor(
            self._next_uid if uid is None else integer(uid),
            checked(_TENSOR["name"], name),
            _data_type(dtype) if dtype else default_dtype,
            dims,
            _strides(dims, layout, strides),
            bool(virtual),
            **{option: checked(_TENSOR[option], value) for option, value in options.items()},
        )
        if self._tensors.setdefault(tensor.uid, tensor) is not tensor:
            raise repeated_uid(self._tensors[tensor.uid], tensor)
        return tensor

    def constant(self, name: str, value: float, dtype: DType = "FLOAT") -> Tensor:
        """Adds a scalar that the graph itself holds. For an 8-bit type, the value is its bits, 0 to 255."""
        arm = _ARMS.get(_data_type(dtype), "Float8Value")
        if arm == "Float8Value" and DTYPE_BITS.get(_data_type(dtype)) != 8:
            raise GraphError(f"a tensor of type {dtype} cannot hold a constant")
        value = checked(VALUE_ARMS[arm], value)
        return self._replace(self.tensor(name, (1,), dtype), value_type=arm, value=value)

    def output(
        self,
        tensor: Tensor,
        name: str | None = None,
        dtype: DType = None,
        *,
        layout: Layout | None = None,
        strides: Sequence[int] | None = None,
        alignment: int | None = None,
    ) -> Tensor:
        """Makes a result one that the caller receives. What is not given stays as it was inferred."""
        tensor = self._own(tensor)
        keeps_strides = layout is None and strides is None
        return self._replace(
            tensor,
            virtual=False,
            name=name or tensor.name,
            dtype=_data_type(dtype or (self._dtype if tensor.virtual else tensor.dtype)),
            strides=tensor.strides if keeps_strides else _strides(tensor.dims, layout or (), strides),
            alignment=tensor.alignment if alignment is None else integer(alignment),
        )

    def node(
        self,
        op: str,
        inputs: Edges,
        outputs: Edges,
        *,
        name: str = "",
        compute: DType = None,
        **attributes: Any,
    ) -> Node:
        """Adds a node of any op, between tensors that are already there."""
        spec = require_op(op)
        node = Node(
            name or f"{spec.opcode}_{len(self._nodes)}",
            spec.opcode,
            _data_type(compute) if compute else self._compute,
            self._uids(f"{spec.opcode} has no input", spec.inputs, inputs),
            self._uids(f"{spec.opcode} has no output", spec.outputs, outputs),
            checked_attributes(spec, attributes),
        )
        self._nodes.append(node)
        return node

    def conv(
        self,
        x: Tensor,
        w: Tensor,
        *,
        padding: PerAxis = 0,
        post_padding: PerAxis | None = None,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        mode: str = "CROSS_CORRELATION",
    ) -> Tensor:
        """A forward convolution, whose groups follow from the dims. The result has the layout of x."""
        convolution_groups(x.dims, w.dims)
        given = (padding, padding if post_padding is None else post_padding, stride, dilation)
        window: dict[str, Any] = {
            name: _per_axis(name, value, x.rank - 2) for name, value in zip(WINDOW, given, strict=True)
        }
        extents = output_extents(x.dims[2:], w.dims[2:], *window.values())
        y = self._result("y", (x.dims[0], w.dims[0], *extents), x.stride_order)
        self.node("convolution_fwd", {"x": x, "w": w}, {"y": y}, conv_mode=mode, **window)
        return y

    def pointwise(self, operation: str, *operands: Tensor, **attributes: Any) -> Tensor:
        """An elementwise op, which broadcasts as NumPy does. The result has the first full-size operand's layout."""
        if not 1 <= len(operands) <= 3:
            raise GraphError(f"pointwise takes 1 to 3 operands, not {len(operands)}")
        operand_dims = [operand.dims for operand in operands]
        if not can_broadcast(*operand_dims):
            raise GraphError(f"the dims do not broadcast: {_dims_of(*operands)}")
        dims = broadcast(*operand_dims)
        order = next((operand.stride_order for operand in operands if operand.dims == dims), "contiguous")
        result = self._result("out_0", dims, order)
        inputs = {f"in_{index}": operand for index, operand in enumerate(operands)}
        self.node("pointwise", inputs, {"out_0": result}, operation=operation, **attributes)
        return result

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return self.pointwise("ADD", a, b)

    def relu(
        self,
        x: Tensor,
        *,
        lower_clip: float | None = None,
        upper_clip: float | None = None,
        slope: float | None = None,
    ) -> Tensor:
        return self.pointwise(
            "RELU_FWD", x, relu_lower_clip=lower_clip, relu_upper_clip=upper_clip, relu_lower_clip_slope=slope
        )

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """A matrix product. The axes before the last two broadcast."""
        if min(a.rank, b.rank) < 2:
            raise GraphError(f"matmul needs dims that end in M, K and K, N: {_dims_of(a, b)}")
        c = self._result("c", RULES["matmul"]({"a": a.dims, "b": b.dims}, {}, {})["c"], "contiguous")
        self.node("matmul", {"a": a, "b": b}, {"c": c})
        return c

    def build(self, **settings: Any) -> Graph:
        """The finished graph. Settings are other fields of `Graph`, such as `preferred_engine_id`."""
        nodes, tensors = tuple(self._nodes), dict(self._tensors)
        graph = Graph(self._name, tensors, nodes, self._compute, self._intermediate, self._dtype, **settings)
        if nodes and not graph.outputs:
            raise GraphError("every result is virtual: call output() on those that the caller receives")
        return graph

    def _own(self, tensor: Tensor) -> Tensor:
        """The tensor as it is now, since `output` replaces it."""
        known = self._tensors.get(tensor.uid)
        if known is None or known.dims != tensor.dims:
            raise GraphError(f"{tensor.label} is not from this builder")
        return known

    def _uids(self, complaint: str, edges: dict[str, Edge], given: Edges) -> dict[str, int]:
        refuse_unknown(given, edges, complaint)
        uids = {}
        for name, edge in edges.items():
            match given.get(name):
                case Tensor() as tensor if not edge.vector:
                    uids[name] = self._own(tensor).uid
                case [*tensors] if edge.vector:
                    uids |= flatten_edge(edge, [self._own(tensor).uid for tensor in tensors])
                case None if edge.optional:
                    pass
                case _:
                    raise GraphError(f'the edge "{name}" needs {"a list of tensors" if edge.vector else "a tensor"}')
        return uids

    def _result(self, edge: str, dims: Ints, layout: Layout) -> Tensor:
        return self.tensor(f"{edge}_of_{len(self._nodes)}", dims, layout=layout, virtual=True)

    def _replace(self, tensor: Tensor, **changes: Any) -> Tensor:
        changed = self._tensors[tensor.uid] = structs.replace(tensor, **changes)
        return changed


def _data_type(dtype: DType) -> str:
    array_name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    return GRAPH_DTYPES.get(array_name) or enum_value("DataType", dtype)


def _dims_of(*tensors: Tensor) -> str:
    return ", ".join(f"{tensor.name or tensor.label} is {list(tensor.dims)}" for tensor in tensors)


def _strides(dims: Ints, layout: Layout, strides: Sequence[int] | None) -> Ints:
    return integers(dense_strides(dims, _axis_order(layout, len(dims))) if strides is None else strides)


def _axis_order(layout: Layout, rank: int) -> Ints:
    aliases = LAYOUTS | {"contiguous": tuple(range(rank)), "channels_last": channels_last(rank)}
    order = aliases.get(layout.lower()) if isinstance(layout, str) else integers(layout)
    if order is None:
        raise GraphError(f'"{layout}" is not a layout{did_you_mean(str(layout), aliases)}')
    if not is_order(order, rank):
        raise GraphError(f"the layout {layout!r} is not an order of {rank} axes")
    return order


def _per_axis(attribute: str, value: PerAxis, axes: int) -> Ints:
    keyword, least = attribute.removeprefix("pre_"), WINDOW[attribute]
    values = integers(value if isinstance(value, Iterable) else [value] * axes)
    if len(values) != axes or min(values) < least:
        raise GraphError(f"{keyword} must be one integer or {axes}, each {least} or more; found {value!r}")
    return values
