"""One kernel, compiled and loaded for one graph on one device."""

from __future__ import annotations

import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import Any

from ingestor.arrays import ArrayError, ArrayView, is_torch_tensor
from ingestor.backends import Device, Memory
from ingestor.launches import LoadedLaunches, pack_scalar
from ingestor.operands import Buffers, Operand, check_workspace, refuse_overlap, same_elements
from ingestor.recipe import Pointer, Recipe, RuntimeScalar

MAX_STREAM_WORKSPACES = 8
# This one handle stands for a different stream in each thread.
_PER_THREAD_STREAM = 2

# A graph may be replayed at any time after its capture, so what it refers to is never released.
_captured_launches: set[LoadedLaunches] = set()
_captured_workspaces: dict[tuple[LoadedLaunches, int, int], Memory] = {}


class Plan:
    """Any number of threads and streams may share a plan. It needs nothing from the library that made it."""

    def __init__(self, recipe: Recipe, device: Device) -> None:
        self.recipe = recipe
        self.device = device
        self.engine = recipe.engine
        self.kernel = recipe.kernel
        self.workspace_bytes = recipe.workspace_bytes
        graph = recipe.graph
        arguments = [argument for launch in recipe.launches for argument in launch.arguments]
        self._uids = _buffer_uids(recipe)
        self._operands = [Operand(graph.tensors[uid], graph) for uid in self._uids]
        self._scalars = {
            argument.uid: Operand(graph.tensors[argument.uid], graph)
            for argument in arguments
            if isinstance(argument, RuntimeScalar)
        }
        self._hazards = _hazards(self._operands, recipe.in_place)
        self._loaded = LoadedLaunches(recipe.launches, device, self._uids)
        self._workspaces: OrderedDict[tuple[int, int], Memory] = OrderedDict()
        # Held while launching: the arguments are shared, and so is one stream's workspace.
        self._lock = threading.Lock()
        self._ordinal = int(device.name.partition(":")[2] or -1)
        self._torch_stream: Callable[[int], int] = _no_stream

    def __repr__(self) -> str:
        return f"<Plan {self.engine} / {self.kernel} on {self.device.name}>"

    def execute(self, buffers: Buffers, *, stream: Any = None, workspace: Any = None) -> None:
        """Checks the buffers, then enqueues the work; on a GPU it does not wait.

        `buffers` maps tensor names or uids to arrays, and to numbers for pass-by-value tensors. `stream` is a
        handle or a stream object: by default PyTorch's current stream if any buffer is PyTorch's, and else the
        default stream. Without a `workspace` array, the plan keeps one for each stream.
        """
        addresses = self._familiar_addresses(buffers) if workspace is None else None
        if addresses is None:
            self._check_and_run(buffers, stream, workspace)
        else:
            handle = self._torch_stream(self._ordinal) if stream is None else _stream_handle(stream)
            self._run(addresses, buffers, None, handle)

    def launch(self, addresses: Mapping[int, Any], workspace_address: int, stream: int = 0) -> None:
        """Checks nothing. `addresses` maps uids to addresses, and to numbers for pass-by-value tensors."""
        with self._lock:
            self._enqueue([addresses.get(uid, 0) for uid in self._uids], addresses, workspace_address, stream)

    def _familiar_addresses(self, buffers: Buffers) -> list[int] | None:
        """The quick way through, for PyTorch tensors like those that passed before. None when in any doubt."""
        addresses = []
        try:
            for operand in self._operands:
                tensor = buffers.get(operand.key)
                if tensor is None:
                    tensor = buffers[operand.tensor.uid]
                if type(tensor) is not operand.torch_type:
                    return None
                form = (tensor.dtype, tensor.shape, tensor.stride(), tensor.device, tensor.is_neg())
                address = tensor.data_ptr()
                if form != operand.torch_form or address % operand.alignment or not address:
                    return None
                addresses.append(address)
        except (AttributeError, KeyError, RuntimeError):
            return None
        for first, second, first_bytes, second_bytes, may_coincide in self._hazards:
            distance = addresses[second] - addresses[first]
            if -second_bytes < distance < first_bytes and (distance or not may_coincide):
                return None
        return addresses

    def _check_and_run(self, buffers: Buffers, stream: Any, workspace: Any) -> None:
        if not isinstance(buffers, Mapping):
            raise ArrayError(f"expected a dict from tensor names to arrays, found {type(buffers).__name__}")
        arrays = [operand.find(buffers) for operand in self._operands]
        from_torch = self._ordinal >= 0 and any(map(is_torch_tensor, [*arrays, workspace]))
        if from_torch and sys.modules["torch"].cuda.is_initialized():
            # The public current_stream() builds an object, which takes as long as a launch does.
            self._torch_stream = sys.modules["torch"]._C._cuda_getCurrentRawStream
        if stream is not None:
            handle = _stream_handle(stream)
        else:
            handle = self._torch_stream(self._ordinal) if from_torch else 0
        views = [
            operand.check(array, self.device.name, handle)
            for operand, array in zip(self._operands, arrays, strict=True)
        ]
        self._refuse_overlaps(views)
        scratch = None
        if workspace is not None and self.workspace_bytes:
            scratch = check_workspace(workspace, self.workspace_bytes, self.device.name, handle)
            labels = [operand.label for operand in self._operands]
            refuse_overlap("the workspace", scratch, zip(labels, views, strict=True))
        self._run([view.address for view in views], buffers, scratch.address if scratch else None, handle)

    def _refuse_overlaps(self, views: list[ArrayView]) -> None:
        for first, second, first_bytes, second_bytes, may_coincide in self._hazards:
            distance = views[second].address - views[first].address
            if -second_bytes < distance < first_bytes and (distance or not may_coincide):
                other = (self._operands[second].label, views[second])
                refuse_overlap(self._operands[first].label, views[first], [other])

    def _run(self, addresses: Sequence[int], buffers: Buffers, workspace: int | None, stream: int) -> None:
        # The default stream cannot be captured.
        capture = self.device.capture_id(stream) if stream else None
        with self._lock:
            if capture is not None:
                _captured_launches.add(self._loaded)
            if workspace is None:
                workspace = self._own_workspace(stream, capture).address if self.workspace_bytes else 0
            self._enqueue(addresses, buffers, workspace, stream)

    def _enqueue(self, addresses: Sequence[int], scalars: Buffers, workspace: int, stream: int) -> None:
        loaded = self._loaded
        loaded.set_addresses(*addresses, workspace)
        for argument, storage in loaded.scalars:
            operand = self._scalars[argument.uid]
            storage[:] = pack_scalar(argument.type, [operand.find(scalars)], operand.label)
        for launcher in loaded.launchers:
            launcher(stream)

    def _own_workspace(self, stream: int, capture: int | None) -> Memory:
        """Work on one stream runs in order and can share memory. Other streams and graphs cannot."""
        if capture is not None:
            captured = (self._loaded, capture, stream)
            if captured not in _captured_workspaces:
                _captured_workspaces[captured] = self.device.allocate(self.workspace_bytes)
            return _captured_workspaces[captured]
        key = (stream, threading.get_ident() if stream == _PER_THREAD_STREAM else 0)
        memory = self._workspaces.pop(key, None) or self.device.allocate(self.workspace_bytes)
        self._workspaces[key] = memory
        if len(self._workspaces) > MAX_STREAM_WORKSPACES:
            # Freeing waits for the work that uses it.
            self._workspaces.popitem(last=False)
        return memory


def _buffer_uids(recipe: Recipe) -> list[int]:
    """The tensors that live in memory, outputs first."""
    supplied = [
        tensor.uid
        for tensor in (*recipe.graph.outputs, *recipe.graph.inputs)
        if tensor.value is None and not tensor.is_runtime_pass_by_value
    ]
    pointed_to = [
        argument.uid
        for launch in recipe.launches
        for argument in launch.arguments
        if isinstance(argument, Pointer) and argument.uid is not None
    ]
    return list(dict.fromkeys(supplied + pointed_to))


def _hazards(operands: list[Operand], in_place: frozenset[tuple[int, int]]) -> list[tuple[int, int, int, int, bool]]:
    """Each output against each other operand: their places, their sizes, and whether they may be the same."""
    return [
        (
            i,
            j,
            output.nbytes,
            other.nbytes,
            (output.tensor.uid, other.tensor.uid) in in_place and same_elements(output.tensor, other.tensor),
        )
        for (i, output), (j, other) in combinations(enumerate(operands), 2)
        if output.written and output.nbytes and other.nbytes
    ]


def _stream_handle(stream: Any) -> int:
    if type(stream) is int and 0 <= stream < 2**64:
        return stream
    # PyTorch's and CuPy's names, then the protocol that NVIDIA's libraries share.
    for name in ("cuda_stream", "ptr"):
        if isinstance(handle := getattr(stream, name, None), int):
            return handle
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    raise ArrayError(f"expected a stream or its handle, found {stream!r:.60}")


def _no_stream(ordinal: int) -> int:
    return 0
