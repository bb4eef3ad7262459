"""ONNX models. One is a program, so it runs untrusted only if its time and memory are bounded before it starts."""

import math
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from graphlib import CycleError, TopologicalSorter
from itertools import islice
from typing import Any

import numpy as np
import onnx  # type: ignore[import-not-found, unused-ignore]
import onnxruntime

from uhd.errors import ModelError
from uhd.models.forest import MOST_LEAVES, Floats
from umd.files.diagnostics import quoted

# The limits of an untrusted model. The last two are for one batch.
MOST_BYTES = 16 << 20
MOST_NODES = 4096
MOST_ELEMENTS = 1 << 24
MOST_OPERATIONS = 1 << 28

_BATCH = 64
_MOST_RANK = 8
_MOST_MESSAGES = 200_000
# Inference reads the values of shapes and axes, which are short.
_LONGEST_SHAPE_DATA = 2 * _MOST_RANK
_PRODUCTS = {"Gemm", "LinearRegressor", "MatMul"}
# The onnx package infers no shapes for these.
_ROW_WISE = {"LinearRegressor", "Normalizer", "Scaler", "TreeEnsembleRegressor"}
# The work of each follows from the sizes of its operands.
_BOUNDED_OPS = _PRODUCTS | _ROW_WISE | {
    "Abs", "Add", "And", "ArgMax", "ArgMin", "ArrayFeatureExtractor", "BatchNormalization", "Binarizer", "Cast", "Ceil",
    "Clip", "Concat", "Constant", "Div", "Elu", "Equal", "Erf", "Exp", "Flatten", "Floor", "Gather", "Gelu", "Greater",
    "GreaterOrEqual", "HardSigmoid", "HardSwish", "Identity", "LayerNormalization", "LeakyRelu", "Less", "LessOrEqual",
    "Log", "LogSoftmax", "Max", "Mean", "Min", "Mul", "Neg", "Not", "Or", "PRelu", "Pow", "Reciprocal",
    "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum", "Relu", "Reshape", "Round", "Selu",
    "Sigmoid", "Sign", "Slice", "Softmax", "Softplus", "Split", "Sqrt", "Squeeze", "Sub", "Sum", "Tanh", "Transpose",
    "Unsqueeze", "Where",
}  # fmt: skip


class OnnxModel:
    """A model with one input, of candidates by features. It takes `feature_count` features unless it says otherwise."""

    def __init__(self, data: bytes, feature_count: int, trusted: bool) -> None:
        self._trusted = trusted
        try:
            self._load(data, feature_count)
        except ModelError:
            raise
        except Exception as error:  # The errors of onnx and onnxruntime share no narrower base.
            raise ModelError(f"not a usable ONNX model: {error}") from None

    def predict(self, rows: Floats) -> Floats:
        # An untrusted model sees only the batch size that it was checked for, so the last batch is filled up.
        batch = self._batch or len(rows)
        batches = np.resize(rows.astype(self._dtype), (-(-len(rows) // batch), batch, self.feature_count))
        run = self._run_interruptibly if self._trusted else self._run
        try:
            scores = np.array([run(each) for each in batches], np.float64)
            return scores.reshape(len(batches) * batch)[: len(rows)]
        except Exception as error:
            raise ModelError(f"the ONNX model did not give one score for each candidate: {error}") from None

    def _load(self, data: bytes, feature_count: int) -> None:
        if not self._trusted and len(data) > MOST_BYTES:
            raise _needs_trust(f"is larger than {MOST_BYTES >> 20} MiB")
        model = onnx.load_model_from_string(data)
        _check_contents(model, self._trusted)
        constants = {tensor.name for tensor in model.graph.initializer}
        inputs = [each for each in model.graph.input if each.name not in constants]
        if len(inputs) != 1 or len(inputs[0].type.tensor_type.shape.dim) != 2:
            raise ModelError("an ONNX model must have one input, of candidates by features")
        self._input, tensor = inputs[0].name, inputs[0].type.tensor_type
        self._dtype = np.float64 if tensor.elem_type == onnx.TensorProto.DOUBLE else np.float32
        height, width = tensor.shape.dim
        self._batch: int = height.dim_value or (0 if self._trusted else _BATCH)
        self.feature_count: int = width.dim_value or feature_count
        self.features_hash = next((each.value for each in model.metadata_props if each.key == "features_hash"), None)
        if not self._trusted:
            height.dim_value, width.dim_value = self._batch, self.feature_count
            # The shapes that the file claims are not believed.
            model.graph.ClearField("value_info")
            _check_bounds(model, inputs[0])

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        # Folding constants would run a part of the model here, where nothing can stop it.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # Otherwise it guesses the format, and could read the bytes as another model than the one that was checked.
        options.add_session_config_entry("session.load_model_format", "ONNX")
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def _run(self, batch: Floats, options: Any = None) -> Any:
        return self._session.run(None, {self._input: batch}, options)[0]

    def _run_interruptibly(self, batch: Floats) -> Any:
        """Python handles Ctrl-C only between its own steps, so another thread makes the call that may never end."""
        options = onnxruntime.RunOptions()
        with ThreadPoolExecutor(1) as pool:
            try:
                return pool.submit(self._run, batch, options).result()
            finally:
                options.terminate = True


def _check_contents(model: Any, trusted: bool) -> None:
    """Looks at every tensor: those of attributes, subgraphs, functions and sparse tensors too."""
    messages = _messages_in(model)
    for message in islice(messages, None if trusted else _MOST_MESSAGES):
        if isinstance(message, onnx.TensorProto) and (message.data_location or message.external_data):
            raise ModelError(
                f'the tensor {quoted(message.name)} is external data, which the "hash" does not cover; '
                "save the model as one file"
            )
    if next(messages, None) is not None:
        raise _needs_trust(f"has more than {_MOST_MESSAGES:,} parts")


def _messages_in(message: Any) -> Iterator[Any]:
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _messages_in(child)


def _check_bounds(model: Any, features: Any) -> None:
    """Works out every shape, one node at a time, and stops at the first that passes a limit."""
    graph = model.graph
    if unbounded := [node.op_type for node in graph.node if node.op_type not in _BOUNDED_OPS]:
        raise _needs_trust(f"has the operator {quoted(unbounded[0])}, whose work has no known bound")
    if model.functions or graph.sparse_initializer:
        raise _needs_trust("has functions or sparse tensors")
    if len(graph.node) > MOST_NODES:
        raise _needs_trust(f"has more than {MOST_NODES:,} nodes")
    onnx.checker.check_model(model)
    versions = {each.domain: each.version for each in model.opset_import}
    values = {tensor.name: tensor for tensor in graph.initializer}
    types = {name: onnx.helper.make_tensor_type_proto(each.data_type, each.dims) for name, each in values.items()}
    types[features.name] = features.type
    shapes = {name: _shape(name, type) for name, type in types.items()}
    elements, operations = sum(map(math.prod, shapes.values())), 0
    for node in graph.node:
        operands = {name: types[name] for name in node.input if name}
        short = {n: values[n] for n in operands.keys() & values.keys() if math.prod(shapes[n]) <= _LONGEST_SHAPE_DATA}
        if node.op_type in _ROW_WISE:
            results = _row_wise_result(node, shapes[node.input[0]])
        else:
            schema = onnx.defs.get_schema(node.op_type, versions[node.domain], node.domain)
            results = onnx.shape_inference.infer_node_outputs(schema, node, operands, short)
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            values[node.output[0]] = node.attribute[0].t
        for name in filter(None, node.output):
            types[name] = results.get(name, onnx.TypeProto())
            shapes[name] = _shape(name, types[name])
        written = sum(math.prod(shapes[name]) for name in node.output if name)
        elements += written
        operations += _operations(node, [shapes[name] for name in node.input if name], written)
        if elements > MOST_ELEMENTS or operations > MOST_OPERATIONS:
            raise _needs_trust(f"needs more than {MOST_ELEMENTS:,} numbers or {MOST_OPERATIONS:,} operations")


def _row_wise_result(node: Any, operand: list[int]) -> dict[str, Any]:
    if len(operand) != 2:
        return {}
    targets = next((each.i for each in node.attribute if each.name in ("targets", "n_targets")), 1)
    shape = [operand[0], targets] if node.op_type.endswith("Regressor") else operand
    return {node.output[0]: onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, shape)}


def _shape(name: str, type: Any) -> list[int]:
    tensor = type.tensor_type
    shape = [dim.dim_value for dim in tensor.shape.dim]
    # An unknown extent reads as 0, and a string may have any length.
    is_known = tensor.HasField("shape") and all(extent > 0 for extent in shape)
    if not is_known or len(shape) > _MOST_RANK or tensor.elem_type == onnx.TensorProto.STRING:
        raise _needs_trust(f"has the tensor {quoted(name)}, whose size has no known bound")
    return shape


def _operations(node: Any, operands: list[list[int]], written: int) -> int:
    read = sum(map(math.prod, operands))
    if node.op_type == "TreeEnsembleRegressor":
        return read + written + operands[0][0] * _tree_steps(node)
    # A product sums along one of the last two axes of its first operand.
    return read + written * (max(operands[0][-2:]) if node.op_type in _PRODUCTS else len(operands))


def _tree_steps(node: Any) -> int:
    """The most steps that one row takes through an ensemble, once it is known that every path ends."""
    lists = {each.name: each.ints or each.strings for each in node.attribute}
    keys = ("treeids", "nodeids", "modes", "truenodeids", "falsenodeids")
    trees, ids, modes, lefts, rights = (lists[f"nodes_{key}"] for key in keys)
    if max(Counter(trees).values()) >= 2 * MOST_LEAVES:
        raise _needs_trust(f"has a tree with more than {MOST_LEAVES:,} leaves")
    children = TopologicalSorter[tuple[int, int]]()
    for tree, id, mode, left, right in zip(trees, ids, modes, lefts, rights, strict=True):
        if mode != b"LEAF":
            children.add((tree, id), (tree, left), (tree, right))
    try:
        children.prepare()
    except CycleError:
        raise ModelError("a tree has a cycle") from None
    return len(ids) + len(lists["target_ids"])


def _needs_trust(cause: str) -> ModelError:
    return ModelError(f"the ONNX model {cause}, so it runs only with --trust or Library(trusted=True)")
