"""A hipDNN graph under construction, as the functions in `mappings` see it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ingestor.pytorch.forms import Form
from umd.files.errors import GraphError
from umd.graph import Graph, GraphBuilder, Tensor
from umd.graph.layout import Ints

FLOATS = {"float16": "HALF", "bfloat16": "BFLOAT16", "float32": "FLOAT", "float64": "DOUBLE"}


class Unmapped(GraphError):
    """The call has no counterpart in hipDNN."""


class Input(NamedTuple):
    """An input of the region. It becomes a tensor of the graph when an op says which dims it has there."""

    place: int
    form: Form

    @property
    def dims(self) -> Ints:
        return self.form.dims


class Squeezed(NamedTuple):
    """A result whose axes of size 1 differ from PyTorch's. It can leave the region, but feed no other op."""

    tensor: Tensor


class Translation(NamedTuple):
    """A region's graph. `places` gives, for each uid in memory, its place among the inputs and then the outputs."""

    graph: Graph
    places: dict[int, int]


class GraphDraft:
    """`used` holds the results of the current call that something reads."""

    def __init__(self, forms: Sequence[Form], channels_last: bool) -> None:
        self.is_double = any(form.dtype == "float64" for form in forms)
        wide = "DOUBLE" if self.is_double else "FLOAT"
        dtype = next((form.dtype for form in forms if form.dtype in FLOATS), wide)
        self.builder = GraphBuilder(dtype=dtype, compute=wide, intermediate=wide)
        self.used: set[int] = set()
        self._wide, self._channels_last = wide, channels_last
        self._places: dict[int, int] = {}
        self._inputs: dict[tuple[int, Ints], Tensor] = {}
        self._names: set[str] = set()

    def read(self, value: Any, name: str, dims: Sequence[int] | None = None) -> Tensor:
        """An operand as a tensor of the graph. `dims` may add axes of size 1, or drop them."""
        if isinstance(value, int | float):
            return self.builder.constant(self._name(name), float(value), self._wide)
        if not isinstance(value, Input | Tensor):
            raise Unmapped(f"hipDNN needs a tensor for {name}")
        dims = tuple(value.dims if dims is None else dims) or (1,)
        if isinstance(value, Tensor):
            if value.dims != dims:
                raise Unmapped("a value inside the region would change its rank")
            return value
        if value.form.dtype not in (*FLOATS, "bool"):
            raise Unmapped(f"{name} has the type {value.form.dtype}, and only floating-point operands are offered")
        if (value.place, dims) not in self._inputs:
            form, strides = value.form, self._strides(value.form, dims)
            tensor = self.builder.tensor(self._name(name), dims, form.dtype, strides=strides, alignment=form.alignment)
            self._inputs[value.place, dims], self._places[tensor.uid] = tensor, value.place
        return self._inputs[value.place, dims]

    def result(self, dims: Sequence[int], like: Tensor | None = None) -> Tensor:
        layout = like.stride_order if like and like.rank == len(dims) else "contiguous"
        return self.builder.tensor(self._name("t"), dims, layout=layout, virtual=True)

    def node(self, op: str, inputs: dict[str, Any], outputs: dict[str, Any], **attributes: Any) -> None:
        self.builder.node(op, inputs, outputs, **attributes)

    def pointwise(self, operation: str, *operands: Any, **attributes: Any) -> Tensor:
        """A pointwise node. An input of lower rank gets leading axes of size 1."""
        rank = max(len(getattr(each, "dims", ())) for each in operands)
        tensors = [
            self.read(each, "in", padded(each.dims, rank) if isinstance(each, Input) else None) for each in operands
        ]
        return self.builder.pointwise(operation, *tensors, **attributes)

    def finish(self, results: Sequence[Any], forms: Sequence[Form]) -> Translation:
        """The graph, given its results and the forms of all inputs and outputs."""
        for place, result in enumerate(results, len(forms) - len(results)):
            tensor, form = result.tensor if isinstance(result, Squeezed) else result, forms[place]
            if not isinstance(tensor, Tensor) or tensor.uid in self._places:
                raise Unmapped("hipDNN does not give one of the results that are used")
            strides = self._strides(form, tensor.dims)
            self.builder.output(tensor, self._name("y"), form.dtype, strides=strides, alignment=form.alignment)
            self._places[tensor.uid] = place
        return Translation(self.builder.build(), self._places)

    def _strides(self, form: Form, dims: Ints) -> Ints:
        if [size for size in dims if size != 1] != [size for size in form.dims if size != 1] or min(dims) < 1:
            raise Unmapped(f"a tensor of shape {list(form.dims)} cannot stand for dims {list(dims)}")
        steps = (stride for size, stride in zip(form.dims, form.strides, strict=True) if size != 1)
        reshaped = form._replace(dims=dims, strides=tuple(0 if size == 1 else next(steps) for size in dims))
        return reshaped.full_strides(self._channels_last and dims == form.dims)

    def _name(self, stem: str) -> str:
        name, count = stem, 1
        while name in self._names:
            name, count = f"{stem}_{count + 1}", count + 1
        self._names.add(name)
        return name


def padded(dims: Ints, rank: int) -> Ints:
    return (1,) * (rank - len(dims)) + dims
