"""One kernel, compiled and loaded for one graph on one device."""

from __future__ import annotations

import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ingestor.backends import Device
from ingestor.backends.device import Memory
from ingestor.recipe import Recipe
from ingestor.runtime.arrays import ArrayError, is_torch_tensor
from ingestor.runtime.launches import LoadedLaunches, pack_scalar
from ingestor.runtime.operands import Buffers, Operand, Operands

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
        self._operands = Operands(recipe, device.name)
        self._loaded = LoadedLaunches(recipe.launches, device, self._operands.uids)
        self._scalars = [
            (Operand(recipe.graph.tensors[argument.uid], recipe.graph), argument.type, storage)
            for argument, storage in self._loaded.scalars
        ]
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
        addresses = self._operands.familiar_addresses(buffers)
        scratch = None
        if addresses is not None and workspace is not None and self.workspace_bytes:
            scratch = self._operands.familiar_workspace(workspace, self.workspace_bytes, addresses)
            if scratch is None:
                addresses = None
        if addresses is None:
            self._check_and_run(buffers, stream, workspace)
        else:
            handle = self._torch_stream(self._ordinal) if stream is None else _stream_handle(stream)
            self._run(addresses, buffers, scratch, handle)

    def launch(self, addresses: Mapping[int, Any], workspace_address: int, stream: int = 0) -> None:
        """Checks nothing. `addresses` maps uids to addresses, and to numbers for pass-by-value tensors."""
        with self._lock:
            self._enqueue([addresses.get(uid, 0) for uid in self._operands.uids], addresses, workspace_address, stream)

    def _check_and_run(self, buffers: Buffers, stream: Any, workspace: Any) -> None:
        keys = self._operands.keys_in(buffers)
        arrays = [buffers[key] for key in keys]
        from_torch = any(map(is_torch_tensor, [*arrays, workspace]))
        if from_torch and self._ordinal >= 0 and sys.modules["torch"].cuda.is_initialized():
            # The public current_stream() builds an object, which takes as long as a launch does.
            self._torch_stream = sys.modules["torch"]._C._cuda_getCurrentRawStream
        default = self._torch_stream(self._ordinal) if from_torch else 0
        handle = default if stream is None else _stream_handle(stream)
        views = self._operands.check(arrays, handle)
        self._operands.remember(keys, arrays)
        scratch = None
        if workspace is not None and self.workspace_bytes:
            scratch = self._operands.check_workspace(workspace, self.workspace_bytes, views, handle)
        self._run([view.address for view in views], buffers, scratch.address if scratch else None, handle)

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
        self._loaded.set_addresses(*addresses, workspace)
        for operand, scalar_type, storage in self._scalars:
            storage[:] = pack_scalar(scalar_type, [scalars[operand.key_in(scalars)]], operand.tensor.label)
        for launcher in self._loaded.launchers:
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
