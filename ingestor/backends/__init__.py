"""One HIP source on three back ends. A compiler needs only a target; a driver needs a device."""

import functools
import os
import re
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from ingestor.archs import ARCHS
from ingestor.backends.device import Device
from ingestor.backends.errors import CompileError, DeviceError
from ingestor.backends.targets import CPU, Target, named_target
from ingestor.locks import fork_safe_lock
from umd.files.errors import did_you_mean

__all__ = ["CompileError", "Device", "DeviceError", "Target", "find_device", "find_target", "list_devices"]

# The files of each vendor's kernel driver (/dev/dxg is WSL's). Looking for them is far quicker than
# importing the bindings.
GPU_DRIVER_FILES = {"hip": ("/dev/kfd", "/dev/dxg"), "cuda": ("/dev/nvidiactl", "/dev/dxg")}

_devices: dict[tuple[str, int], Device] = {}
_opening = fork_safe_lock()


def find_target(name: str | None = None) -> Target:
    """The target of a device's name, or of an arch such as gfx942 or sm_90, which needs no hardware."""
    return _target(name or default_device_name())


def find_device(name: str | None = None) -> Device:
    """The device named cpu, hip[:n] or cuda[:n], or the CPU's imitation of an arch such as gfx942.

    The default is `UKD_DEVICE`, or else the best device present.
    """
    name = name or default_device_name()
    if found := re.fullmatch(r"cpu|(hip|cuda)(?::([0-9]{1,4}))?", name):
        return _open(found[1] or "cpu", int(found[2] or 0))
    if target := named_target(name):
        return _imitation(target)
    hint = did_you_mean(name, ["cpu", "hip", "cuda", *ARCHS])
    raise DeviceError(f"{name!r} is not cpu, hip[:n], cuda[:n] or an arch such as gfx942 or sm_90{hint}")


def list_devices() -> list[Device]:
    """Every device that can run kernels here, the best first."""
    devices = []
    for backend in _installed_drivers():
        with suppress(DeviceError):
            devices += list_gpus(backend)
    return [*devices, find_device("cpu")]


def list_gpus(backend: str) -> list[Device]:
    """The GPUs of a back end. Raises a `DeviceError` that says why, when it has none."""
    return [_open(backend, ordinal) for ordinal in range(_count(backend))]


@functools.cache
def _target(name: str) -> Target:
    return CPU if name == "cpu" else named_target(name) or find_device(name).target


@functools.cache
def _imitation(target: Target) -> Device:
    from ingestor.backends.cpu import open_imitation

    return open_imitation(target)


def default_device_name() -> str:
    return os.environ.get("UKD_DEVICE") or _best_present()


@functools.cache
def _best_present() -> str:
    for backend in _installed_drivers():
        with suppress(DeviceError):
            return _open(backend, 0).name
    return "cpu"


def _installed_drivers() -> list[str]:
    return [name for name, files in GPU_DRIVER_FILES.items() if any(Path(file).exists() for file in files)]


def _count(backend: str) -> int:
    count: int = import_module(f"ingestor.backends.{backend}").device_count()
    return count


def _open(backend: str, ordinal: int) -> Device:
    with _opening:
        if (backend, ordinal) not in _devices:
            if ordinal >= (count := _count(backend)):
                raise DeviceError(f"there is no {backend}:{ordinal}; this machine has {count}, counted from 0")
            _devices[backend, ordinal] = import_module(f"ingestor.backends.{backend}").open_device(ordinal)
        return _devices[backend, ordinal]
