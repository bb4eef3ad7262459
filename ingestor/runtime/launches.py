"""A recipe's launches, compiled, checked against the real kernels, and loaded with their arguments."""

import ctypes
import math
import operator
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ingestor.backends import CompileError, Device, Target
from ingestor.backends.binary import Binary, Parameter
from ingestor.backends.compiler import compile_source
from ingestor.backends.device import TENSOR_MAP_BYTES, Enqueue, Memory
from ingestor.recipe import (
    Argument,
    CodeObject,
    Launch,
    Pointer,
    Prepared,
    RuntimeScalar,
    Scalar,
    ScalarType,
    Sides,
    TensorMap,
)
from umd.files.errors import UkdError

_FORMATS = {"i32": "i", "u32": "I", "i64": "q", "f32": "f"}
_WORD = 8
_TAIL_HINT = 'take a `ukd::Tail` there, with "TAIL": "$tail.code" as a define, or give the pack a UDD without a tail'


class LaunchError(UkdError):
    """A launch does not fit the kernel that it names."""


def compile_launch(launch: Launch, target: Target) -> Binary:
    """Compiles a launch's kernel, with no device. Raises unless the launch fits the kernel as it was compiled."""
    if isinstance(launch.code, CodeObject):
        if target.backend != "hip":
            where = "the CPU" if target.backend == "cpu" else target.arch
            raise CompileError(f"{launch.code.path} is an AMD code object, and cannot run on {where}")
        from ingestor.backends.code_object import read_code_object

        binary = read_code_object(launch.code, target)
    else:
        binary = compile_source(launch.code, target)
    if fault := _signature_fault(launch, binary) or _resource_fault(launch, binary, target):
        raise LaunchError(f"{launch.code.path}: {launch.code.entry} {fault}")
    return binary


class LoadedLaunches:
    """Launches that are loaded on a device, with their arguments.

    What changes between calls sits in one array, into which every launch's arguments point. `set_addresses` takes
    an address for each of `uids`, in order, and then the workspace's. `prepared` is the prepared memory, or how far
    into the workspace that is. `binaries` are compiled unless they are given.
    """

    def __init__(
        self,
        launches: Sequence[Launch],
        device: Device,
        uids: list[int],
        prepared: Memory | int | None = None,
        binaries: Sequence[Binary] = (),
    ) -> None:
        self.binaries = binaries or [compile_launch(launch, device.target) for launch in launches]
        self._prepared = ctypes.c_uint64(prepared.address if isinstance(prepared, Memory) else 0)
        # The addresses of a tail's side inputs must lie together, so they are written again after the others.
        self._side_starts: dict[Sides, int] = {}
        sources = list(range(len(uids) + 1))
        for sides in (each for launch in launches for each in launch.arguments if isinstance(each, Sides)):
            if sides.parts and sides not in self._side_starts:
                self._side_starts[sides] = len(sources)
                sources += [uids.index(part.uid) if part.uid in uids else 0 for part in sides.parts]
        self._slots = (ctypes.c_uint64 * len(sources))()
        write = partial(struct.Struct(f"{len(sources)}Q").pack_into, self._slots, 0)
        pick = operator.itemgetter(*sources)
        self.set_addresses: Callable[..., None] = (lambda *given: write(*pick(given))) if self._side_starts else write
        self.scalars: list[tuple[RuntimeScalar, memoryview]] = []
        self._uids = uids
        # All that the launchers point to.
        self._held: list[object] = [prepared]
        self.launchers = [self._load(*each, device) for each in zip(launches, self.binaries, strict=True)]
        if isinstance(prepared, int):
            # As a step of its own, this costs nothing where there is no prepared memory.
            self.launchers.insert(0, partial(_follow_workspace, self._prepared, self._slots, len(uids), prepared))

    def _load(self, launch: Launch, binary: Binary, device: Device) -> Enqueue:
        kernel = device.load(binary)
        if fault := _thread_fault(launch, kernel.max_threads_per_block):
            raise LaunchError(f"{launch.code.path}: {launch.code.entry} {fault}")
        places = [self._place(argument) for argument in launch.arguments]
        pointers = (ctypes.c_void_p * (len(places) + 1))(*places)
        self._held += [kernel, pointers]
        make_launcher = kernel.early_launcher if launch.starts_early else kernel.launcher
        launcher = make_launcher(launch.grid, launch.block, launch.shared_mem_bytes, ctypes.addressof(pointers))
        for argument, place in zip(launch.arguments, places, strict=True):
            if isinstance(argument, TensorMap) and argument.uid is not None:
                launcher = self._encoding(device.map_encoder(argument.layout, place), argument.uid, launcher)
        return launcher

    def _encoding(self, encode: Callable[[int], None], uid: int, launcher: Enqueue) -> Enqueue:
        """The launcher, preceded by encoding a tensor map whenever its tensor has moved."""
        slots, slot, encoded = self._slots, self._uids.index(uid), None

        def launch(stream: int) -> None:
            nonlocal encoded
            if (address := slots[slot]) != encoded:
                encode(address)
                encoded = address
            launcher(stream)

        return launch

    def _place(self, argument: Argument) -> int:
        """The address of the argument's value."""
        match argument:
            case TensorMap():
                # The driver needs a map to be aligned.
                self._held.append(room := ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES))
                return (ctypes.addressof(room) + TENSOR_MAP_BYTES) & -TENSOR_MAP_BYTES
            case Scalar():
                numbers = argument.value if isinstance(argument.value, tuple) else [argument.value]
                value = pack_scalar(argument.type, numbers, f"the argument {argument.name}")
            case RuntimeScalar() | Pointer(uid=None) | Sides(parts=()):
                value = bytes(_declared(argument).nbytes)
            case Sides():
                start = self._side_starts[argument]
                slots = memoryview(self._slots).cast("B")
                for place, part in enumerate(argument.parts, start):
                    if isinstance(part, RuntimeScalar):
                        self.scalars.append((part, slots[_WORD * place :][: _declared(part).nbytes]))
                return ctypes.addressof(self._slots) + _WORD * start
            case Pointer(uid=int(uid)):
                return ctypes.addressof(self._slots) + _WORD * self._uids.index(uid)
            case Prepared():
                return ctypes.addressof(self._prepared)
            case _:
                return ctypes.addressof(self._slots) + _WORD * len(self._uids)
        storage = ctypes.create_string_buffer(value, len(value))
        self._held.append(storage)
        if isinstance(argument, RuntimeScalar):
            self.scalars.append((argument, memoryview(storage).cast("B")))
        return ctypes.addressof(storage)


def _follow_workspace(prepared: ctypes.c_uint64, slots: Any, place: int, offset: int, stream: int) -> None:
    prepared.value = slots[place] + offset


def pack_scalar(scalar_type: ScalarType, values: Sequence[Any], label: str) -> bytes:
    try:
        numbers = values if scalar_type == "f32" else [_whole(number) for number in values]
        return struct.pack(f"={len(values)}{_FORMATS[scalar_type]}", *numbers)
    except (OverflowError, TypeError, struct.error):
        found = ", ".join(map(repr, values))
        raise LaunchError(f"{label} must be a number that fits {scalar_type}, not {found:.60}") from None


def _whole(number: Any) -> int:
    return int(number) if isinstance(number, float) and number.is_integer() else operator.index(number)


def _declared(argument: Argument) -> Parameter:
    if isinstance(argument, TensorMap):
        return Parameter("value", TENSOR_MAP_BYTES)
    if isinstance(argument, Sides):
        return Parameter("value", _WORD * max(len(argument.parts), 1))
    if not isinstance(argument, Scalar | RuntimeScalar):
        return Parameter("pointer", _WORD)
    nbytes = struct.calcsize(_FORMATS[argument.type])
    if isinstance(argument, Scalar) and isinstance(argument.value, tuple) and len(argument.value) != 1:
        return Parameter("value", nbytes * len(argument.value))
    return Parameter("float" if argument.type == "f32" else "integer", nbytes)


def _signature_fault(launch: Launch, binary: Binary) -> str | None:
    if len(launch.arguments) != len(binary.parameters):
        return f"takes {len(binary.parameters)} parameters, but args_signature lists {len(launch.arguments)}"
    for number, (argument, real) in enumerate(zip(launch.arguments, binary.parameters, strict=True), 1):
        given = _declared(argument)
        kind_fits = given.kind == real.kind or (real.kind == "value" and given.kind != "pointer")
        if not kind_fits or given.nbytes != real.nbytes:
            fault = f"takes {real} as parameter {number}, but args_signature passes {argument.name}, {given}"
            return f"{fault}; {_TAIL_HINT}" if isinstance(argument, Sides) else fault
    return None


def _resource_fault(launch: Launch, binary: Binary, target: Target) -> str | None:
    shared = binary.shared_mem_bytes + launch.shared_mem_bytes
    if target.lds_size is not None and shared > target.lds_size:
        return (
            f"needs {shared} bytes of shared memory ({binary.shared_mem_bytes} of them static), and "
            f"{target.arch} has {target.lds_size}; use smaller tiles, or test $device.lds_size in a criterion"
        )
    limits = (target.max_threads_per_block, binary.max_threads_per_block)
    return _thread_fault(launch, min(filter(None, limits), default=None))


def _thread_fault(launch: Launch, limit: int | None) -> str | None:
    threads = math.prod(launch.block)
    if limit is not None and threads > limit:
        return (
            f"is launched with {threads} threads in a block, and can have {limit}; "
            "use a smaller block, or give its size in __launch_bounds__"
        )
    return None
