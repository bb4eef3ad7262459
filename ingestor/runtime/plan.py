"""One kernel, compiled and loaded for one graph on one device."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from ingestor.backends import Device, DeviceError, Target, find_device
from ingestor.backends.binary import Binary
from ingestor.backends.device import Memory
from ingestor.bounded import remember
from ingestor.locks import fork_safe_lock
from ingestor.recipe import Pointer, Recipe
from ingestor.runtime.arrays import is_torch_tensor
from ingestor.runtime.launches import LoadedLaunches, pack_scalar
from ingestor.runtime.operands import Buffers, Operand, Operands
from ingestor.runtime.views import ArrayError

if TYPE_CHECKING:
    from ingestor.runtime.pytorch import Recognizer

MAX_STREAM_WORKSPACES = 8
# This one handle stands for a different stream in each thread.
_PER_THREAD_STREAM = 2


class Plan:
    """A loaded kernel, which any number of threads and streams may share. It needs nothing from its library."""

    def __init__(
        self, recipe: Recipe, device: Device, binaries: Sequence[Binary] = (), prepared: Memory | None = None
    ) -> None:
        self.recipe = recipe
        self.device = device
        self.engine = recipe.engine
        self.kernel = recipe.kernel
        self.workspace_bytes = recipe.workspace_bytes
        self.operands = Operands(recipe, device.host)
        offset = recipe.workspace_bytes - recipe.prepared_bytes if recipe.prepared_bytes else None
        self._loaded = LoadedLaunches(recipe.launches, device, self.operands.uids, prepared or offset, binaries)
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
        self._well_placed: list[int] = []
        self._familiar_workspace: Recognizer | None = None

    def __repr__(self) -> str:
        return f"<Plan {self.engine} / {self.kernel} on {self.device.label}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # The binaries go too, since the sources may have changed or gone by the time that it is loaded.
        return _restored, (self.recipe, self.device.name, self.device.target, self._loaded.binaries)

    def with_constants(self, constants: Buffers, *, stream: Any = None) -> Plan:
        """A plan that has run the launches which depend only on `constants`, and keeps what they made.

        `constants` are inputs that will not change, keyed as for `execute`. It waits for that work. The result is this
        very plan if no launch depends on them alone, or if the stream is being captured.
        """
        operands = self.operands.inputs_among(constants)
        launches = self.recipe.launches[: self.recipe.preparing]
        needed = {each.uid for launch in launches for each in launch.arguments if isinstance(each, Pointer)} - {None}
        if not launches or not needed <= {operand.tensor.uid for operand in operands}:
            return self
        arrays = {operand: constants[operand.key_in(constants)] for operand in operands if operand.tensor.uid in needed}
        handle = _stream_handle((self._current_stream([*arrays.values()]) or 0) if stream is None else stream)
        if handle and self.device.capture_id(handle) is not None:
            return self
        addresses = {
            each.tensor.uid: each.check(array, self.device.host, handle).address for each, array in arrays.items()
        }
        memory = self.device.allocate(self.recipe.prepared_bytes)
        preparation = Plan(self.recipe.stages()[0], self.device, self._loaded.binaries[: len(launches)], memory)
        preparation.launch(addresses, 0, handle)
        self.device.finish(handle)
        return _PreparedPlan(self, memory, arrays, addresses)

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
        if addresses is None or (addresses != self._well_placed and not operands.well_placed(addresses)):
            return self._check_and_run(buffers, stream, workspace)
        self._well_placed = addresses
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

        With `keep`, what a graph that is being captured refers to is kept for as long as that graph.
        """
        # The default stream cannot be captured.
        capture = self.device.capture_id(stream) if stream and keep else None
        loaded = self._loaded
        with self._lock:
            if capture is not None:
                workspace = self._join_capture(stream, capture, workspace)
            elif workspace is None:
                workspace = self._own_workspace(stream).address if self.workspace_bytes else 0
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
        stream = self._current_stream(arrays) if stream is None else stream
        handle = 0 if stream is None else _stream_handle(stream)
        addresses, scratch = self._check(arrays, workspace, handle)
        self.enqueue(addresses, buffers, scratch, handle)
        if stream is None and self._ordinal >= 0:
            # The arrays' library may go on to read or free them on a stream that does not wait for this one.
            self.device.synchronize()

    def _current_stream(self, arrays: Sequence[Any]) -> Any:
        """The current stream of PyTorch or CuPy, if any of the arrays is theirs."""
        if any(map(is_torch_tensor, arrays)):
            from ingestor.runtime import pytorch

            return pytorch.stream_getter(self._ordinal)(self._ordinal)
        cupy = sys.modules.get("cupy")
        if self._ordinal >= 0 and cupy and any(isinstance(array, cupy.ndarray) for array in arrays):
            with cupy.cuda.Device(self._ordinal):
                return cupy.cuda.get_current_stream()
        return None

    def _check(self, arrays: Sequence[Any], workspace: Any, stream: int) -> tuple[list[int], int | None]:
        """The addresses of the arrays, and that of the caller's workspace if it is used."""
        views, scratch = self.operands.check(arrays, stream), None
        if workspace is not None and self.workspace_bytes:
            scratch = self.operands.check_workspace(workspace, self.workspace_bytes, views, stream).address
        return [view.address for view in views], scratch

    def _join_capture(self, stream: int, capture: int, workspace: int | None) -> int:
        """Has the graph keep the kernels and memory, since it may outlive the plan. Gives the workspace to use."""
        workspaces = self.device.kept_by_capture(stream, capture).setdefault(self._loaded, {})
        if workspace is not None or not self.workspace_bytes:
            return workspace or 0
        if stream not in workspaces:
            workspaces[stream] = self.device.allocate(self.workspace_bytes)
        return int(workspaces[stream].address)

    def _own_workspace(self, stream: int) -> Memory:
        """The workspace of a stream. Only work on one stream runs in order, and can share memory."""
        key = (stream, threading.get_ident() if stream == _PER_THREAD_STREAM else 0)
        if memory := self._workspaces.pop(key, None):
            self._workspaces[key] = memory
            return memory
        # Freeing the one that was used longest ago waits for the work that uses it.
        return remember(self._workspaces, key, self.device.allocate(self.workspace_bytes), MAX_STREAM_WORKSPACES)


class _PreparedPlan(Plan):
    """A plan less its preparing launches. It refuses to run on other constants than those that it was made from."""

    def __init__(
        self, whole: Plan, memory: Memory, arrays: Mapping[Operand, Any], addresses: Mapping[int, int]
    ) -> None:
        super().__init__(
            whole.recipe.stages()[1], whole.device, whole._loaded.binaries[whole.recipe.preparing :], memory
        )
        self._whole = whole
        # Holding the arrays keeps their addresses from being used for others.
        self._constants = [
            (self.operands.uids.index(uid := each.tensor.uid), addresses[uid], array, _version(array))
            for each, array in arrays.items()
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy is run on copies of the constants, which may have been changed since.
        return self._whole.__reduce__()

    def with_constants(self, constants: Buffers, *, stream: Any = None) -> Plan:
        return self._whole.with_constants(constants, stream=stream)

    def enqueue(
        self, addresses: Sequence[int], scalars: Buffers, workspace: int | None, stream: int, keep: bool = True
    ) -> None:
        for place, address, array, version in self._constants:
            if addresses[place] != address or (version is not None and array._version != version):
                label = self.operands.labels[place]
                raise ArrayError(f"{label} has changed since the plan was prepared from it; call with_constants again")
        super().enqueue(addresses, scalars, workspace, stream, keep)


def _version(array: Any) -> int | None:
    """How often PyTorch has seen a tensor written, where it counts that."""
    return array._version if is_torch_tensor(array) and not array.is_inference() else None


def _restored(recipe: Recipe, name: str, target: Target, binaries: Sequence[Binary]) -> Plan:
    device = find_device(name)
    made_for, found = (f"{each.arch} with {each.cu_count} compute units" for each in (target, device.target))
    if made_for != found and name != "cpu":
        raise DeviceError(f"the plan was made for {made_for}, and {name} is {found}; make it again from its library")
    return Plan(recipe, device, binaries)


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
