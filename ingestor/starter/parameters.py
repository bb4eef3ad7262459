"""A new kernel's parameters, each as C++ declares it and as the launch passes it."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from ingestor.starter.naming import GraphNames, NamedTensor, Namespace, is_number
from umd import Graph
from umd.graph import OPS, Node, Tensor

_INTEGER_TYPES = ("INT8", "UINT8", "INT32", "INT64", "BOOLEAN")
# The types that ukd.h has. A tensor of any other is passed as bytes.
_NAMED_TYPES = ("FLOAT", "DOUBLE", "HALF", "BFLOAT16", *_INTEGER_TYPES)
_SCALAR_TYPES = {"i64": "i64", "f32": "float"}
# A GPU takes 4 KiB of parameters.
_MOST_WORDS = 500


class KernelParameter(NamedTuple):
    """`argument` is its entry in `args_signature`, but for the name. `defines` are the macros that `type` needs."""

    type: str
    name: str
    argument: dict[str, Any]
    defines: dict[str, str] = {}  # noqa: RUF012


class ParameterGroup(NamedTuple):
    """The parameters of one tensor or node."""

    comment: str
    parameters: list[KernelParameter]


def parameters(graph: Graph, names: GraphNames) -> list[ParameterGroup]:
    """Each tensor, with its dims and strides, and the attributes that are numbers.

    Where all that is too much for a GPU, it is the tensors alone. The criteria pin the rest.
    """
    operands = [each for each in names.operands if is_number(each.tensor) or not each.tensor.virtual]
    groups = [ParameterGroup(_comment(each), [_tensor(each, graph), *_shape(each, graph)]) for each in operands]
    groups += [
        ParameterGroup("", list(_attributes(node, id))) for node, id in zip(graph.nodes, names.nodes, strict=True)
    ]
    if sum(each.argument.get("length", 1) for group in groups for each in group.parameters) > _MOST_WORDS:
        groups = [ParameterGroup(_comment(each), [_tensor(each, graph)]) for each in operands]
    namespace = Namespace()
    return [
        ParameterGroup(comment, [each._replace(name=namespace.take(each.name)) for each in members])
        for comment, members in groups
        if members
    ]


def _comment(operand: NamedTensor) -> str:
    tensor, name, _ = operand
    # JSON's quotes and escapes keep any name inside one line of a comment.
    known_as = f", called {json.dumps(tensor.name[:80])}" if tensor.name.lower() not in ("", name) else ""
    return f"{name}: {tensor.dtype} {list(tensor.dims)}{known_as}"


def _tensor(operand: NamedTensor, graph: Graph) -> KernelParameter:
    """Its name has a suffix, so that it is no keyword or macro of any compiler."""
    tensor, name, reference = operand
    source = {"from": "tensor", "ref": reference}
    if is_number(tensor):
        type = "i64" if _is_whole(tensor) else "f32"
        return KernelParameter(_SCALAR_TYPES[type], f"{name}_value", {"kind": "scalar", "type": type, "source": source})
    macro = f"{name.upper()}_TYPE"
    is_named = tensor.dtype in _NAMED_TYPES
    element, defines = (f"ukd::{macro}", {macro: f"{reference}.dtype"}) if is_named else ("unsigned char", {})
    qualifier = "" if tensor.uid in graph.output_uids else "const "
    return KernelParameter(f"{qualifier}{element}*", f"{name}_ptr", {"kind": "pointer", "source": source}, defines)


def _is_whole(tensor: Tensor) -> bool:
    return tensor.dtype in _INTEGER_TYPES and float(tensor.value or 0).is_integer()


def _shape(operand: NamedTensor, graph: Graph) -> Iterator[KernelParameter]:
    tensor, name, reference = operand
    if tensor.rank and not is_number(tensor) and (tensor.numel != 1 or tensor.uid in graph.output_uids):
        for field in ("dims", "strides"):
            yield _formula(f"{name}_{field}", f"{reference}.{field}", "i64", tensor.rank)
    if tensor.ragged_offset_multiplier != 1:
        yield _formula(f"{name}_offset_multiplier", f"{reference}.ragged_offset_multiplier", "i64")


def _attributes(node: Node, id: str) -> Iterator[KernelParameter]:
    for name, attribute in OPS[node.op].attributes.items():
        value, reference = node.attributes[name], f"${id}.{name}"
        if attribute.kind == "ints" and value:
            yield _formula(f"{id}_{name}", reference, "i64", len(value))
        elif attribute.kind in ("int", "float32") and value is not None:
            yield _formula(f"{id}_{name}", reference, "i64" if attribute.kind == "int" else "f32")


def _formula(name: str, reference: str, type: str, length: int = 0) -> KernelParameter:
    argument = {"kind": "scalar", "type": type, **({"length": length} if length else {})}
    declared = f"Ints<{length}>" if length else _SCALAR_TYPES[type]
    return KernelParameter(declared, name, argument | {"source": {"from": "expr", "expr": reference}})
