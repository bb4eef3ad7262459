"""One kernel, compiled and loaded for one graph on one device."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from ingestor.backends import Device
from ingestor.backends.device import Memory
from ingestor.bounded import remember
from ingestor.locks import fork_safe_lock
from ingestor.recipe import Recipe
from ingestor.runtime.arrays import is_torch_tensor
from ingestor.runtime.launches import LoadedLaunches, pack_scalar
from ingestor.runtime.operands import Buffers, Operand, Operands
from ingestor.runtime.views import ArrayError

if TYPE_CHECKING:
    from ingestor.runtime.pytorch import Recognizer

MAX_STREAM_WORKSPACES = 8
# This one handle stands for a different stream in each thread.
_PER_THREAD_STREAM = 2

# A graph may be replayed at any time after its capture, so what it refers to is never released.
_captured_launches: set[LoadedLaunches] = set()
_captured_workspaces: dict[tuple[LoadedLaunches, int, int], Memory] = {}


class Plan:
    """A loaded kernel, which any number of threads and streams may share. It needs nothing from its library."""

    def __init__(self, recipe: Recipe, device: Device) -> None:
        self.recipe = recipe
        self.device = device
        self.engine = recipe.engine
        self.kernel = recipe.kernel
        self.workspace_bytes = recipe.workspace_bytes
        self.operands = Operands(recipe, device.host)
        self._loaded = LoadedLaunches(recipe.launches, device, self.operands.uids)
        self._scalars = [
            (Operand(recipe.graph.tensors[argument.uid], recipe.graph), argument.type, storage)
            for argument, storage in self._loaded.scalars
        ]
        self._workspaces: dict[tuple[int, int], Memory] = {}
        # Held while launching: the arguments are shared, and so is one stream's workspace.
        self._lock = fork_safe_lock()
        self._ordinal = int(device.host.partition(":")[2] or -1)
        # Replaced before its first use, when a PyTorch tensor arrives.
        self._torch_stream: Callable[[int], int] = lambda ordinal: 0
        # PyTorch tensors that are like those of the last call skip most of the checks.
        self._familiar: tuple[Callable[[Buffers], Any], Recognizer, Callable[[Any], None]] | None = None
        self._familiar_workspace: Recognizer | None = None

    def __repr__(self) -> str:
        return f"<Plan {self.engine} / {self.kernel} on {self.device.label}>"

    def execute(self, buffers: Buffers, *, stream: Any = None, workspace: Any = None) -> None:
        """Checks the buffers, then enqueues the work.

        `buffers` maps tensor names or uids to arrays, and to numbers for pass-by-value tensors. `stream` is a
        handle or a stream object: by default the current stream of PyTorch or CuPy, whichever has a buffer here.
        With neither of them and no `stream`, the call waits for the work. Without a `workspace` array, the plan keeps
        one for each stream.
        """
        if self._familiar is None:
            return self._check_and_run(buffers, stream, workspace)
        fetch, addresses_of, note_writes = self._familiar
        try:
            tensors = fetch(buffers)
        except (LookupError, TypeError):
            return self._check_and_run(buffers, stream, workspace)
        addresses, operands, scratch = addresses_of(tensors), self.operands, None
        if addresses is None or not operands.well_placed(addresses):
            return self._check_and_run(buffers, stream, workspace)
        written = tensors[: operands.output_count]
        if workspace is not None and self.workspace_bytes:
            found = self._familiar_workspace and self._familiar_workspace((workspace,))
            if not (found and operands.workspace_well_placed(found[0], self.workspace_bytes, addresses)):
                return self._check_and_run(buffers, stream, workspace)
            scratch, written = found[0], (*written, workspace)
        note_writes(written)
        handle = self._torch_stream(self._ordinal) if stream is None else _stream_handle(stream)
        return self.enqueue(addresses, buffers, scratch, handle)

    def launch(self, addresses: Mapping[int, Any], workspace_address: int, stream: int = 0) -> None:
        """Enqueues the work unchecked. `addresses` maps uids to addresses, and to numbers for pass-by-value tensors."""
        self.enqueue([addresses.get(uid, 0) for uid in self.operands.uids], addresses, workspace_address, stream, False)

    def enqueue(
        self, addresses: Sequence[int], scalars: Buffers, workspace: int | None, stream: int, keep: bool = True
    ) -> None:
        """Enqueues the work unchecked, on addresses in the order of `operands`.

        With `keep`, what a graph that is being captured refers to is kept for good.
        """
        # The default stream cannot be captured.
        capture = self.device.capture_id(stream) if stream and keep else None
        loaded = self._loaded
        with self._lock:
            if capture is not None:
                _captured_launches.add(loaded)
            if workspace is None:
                workspace = self._own_workspace(stream, capture).address if self.workspace_bytes else 0
            loaded.set_addresses(*addresses, workspace)
            for operand, scalar_type, storage in self._scalars:
                storage[:] = pack_scalar(scalar_type, [scalars[operand.key_in(scalars)]], operand.tensor.label)
            for launcher in loaded.launchers:
                launcher(stream)

    def _check_and_run(self, buffers: Buffers, stream: Any, workspace: Any) -> None:
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_dynamo_compiling():
            # The launch then runs between two compiled graphs, on real tensors.
            torch.compiler.disable(self.execute)(buffers, stream=stream, workspace=workspace)
            return None
        keys = self.operands.keys_in(buffers)
        arrays = [buffers[key] for key in keys]
        if not any(map(is_torch_tensor, [*arrays, workspace])):
            return self._run_without_pytorch(arrays, buffers, stream, workspace)

        from ingestor.runtime import pytorch

        pytorch.refuse_tracing()
        self._torch_stream = pytorch.stream_getter(self._ordinal)
        handle = self._torch_stream(self._ordinal) if stream is None else _stream_handle(stream)
        addresses, scratch = self._check(arrays, workspace, handle)
        labelled, count = list(zip(self.operands.labels, arrays, strict=True)), self.operands.output_count
        pytorch.tell_autograd(labelled[:count], labelled[count:], None if scratch is None else workspace)
        if len(keys) > 1 and (recognizer := pytorch.recognizer(arrays)):
            self._familiar = itemgetter(*keys), recognizer, pytorch.version_bumper()
        if scratch is not None:
            self._familiar_workspace = pytorch.recognizer([workspace])
        return self.enqueue(addresses, buffers, scratch, handle)

    def _run_without_pytorch(self, arrays: Sequence[Any], buffers: Buffers, stream: Any, workspace: Any) -> None:
        on_gpu, cupy = self._ordinal >= 0, sys.modules.get("cupy")
        if stream is None and on_gpu and cupy and any(isinstance(array, cupy.ndarray) for array in arrays):
            with cupy.cuda.Device(self._ordinal):
                stream = cupy.cuda.get_current_stream()
        handle = 0 if stream is None else _stream_handle(stream)
        addresses, scratch = self._check(arrays, workspace, handle)
        self.enqueue(addresses, buffers, scratch, handle)
        if stream is None and on_gpu:
            # The arrays' library may go on to read or free them on a stream that does not wait for this one.
            self.device.synchronize()

    def _check(self, arrays: Sequence[Any], workspace: Any, stream: int) -> tuple[list[int], int | None]:
        """The addresses of the arrays, and that of the caller's workspace if it is used."""
        views, scratch = self.operands.check(arrays, stream), None
        if workspace is not None and self.workspace_bytes:
            scratch = self.operands.check_workspace(workspace, self.workspace_bytes, views, stream).address
        return [view.address for view in views], scratch

    def _own_workspace(self, stream: int, capture: int | None) -> Memory:
        """The workspace of a stream or a capture. Only work on one stream runs in order, and can share memory."""
        if capture is not None:
            captured = (self._loaded, capture, stream)
            if captured not in _captured_workspaces:
                _captured_workspaces[captured] = self.device.allocate(self.workspace_bytes)
            return _captured_workspaces[captured]
        key = (stream, threading.get_ident() if stream == _PER_THREAD_STREAM else 0)
        if memory := self._workspaces.pop(key, None):
            self._workspaces[key] = memory
            return memory
        # Freeing the one that was used longest ago waits for the work that uses it.
        return remember(self._workspaces, key, self.device.allocate(self.workspace_bytes), MAX_STREAM_WORKSPACES)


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
