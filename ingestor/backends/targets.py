"""What a compiler and a selection need to know about a device, with no need for the device itself."""

import os
import re
from typing import Any, Literal, get_args

from ingestor.archs import ARCHS, GENERICS, wave_size, without_features
from umd.matching.device import DeviceFacts

Backend = Literal["cpu", "hip", "cuda"]
BACKENDS = get_args(Backend)

KIB = 1 << 10
GIB = 1 << 30


class Target(DeviceFacts, frozen=True, kw_only=True, cache_hash=True):
    """A kind of device to select and compile for. `lds_size` is the most shared memory that one block may use."""

    backend: Backend
    arch: str


_ARCH = re.compile(r"gfx[0-9]{2,3}[0-9a-f](:sramecc[+-])?(:xnack[+-])?|sm_[0-9]{2,3}")


def make_target(backend: Backend, arch: str, **facts: Any) -> Target:
    """A target with these facts, its back end's launch limits, and its bandwidth in bytes a second."""
    amd, bits, kilohertz = backend == "hip", facts.get("memory_bus_width"), facts.get("memory_clock_rate")
    return Target(
        backend=backend,
        arch=arch,
        peak_memory_bandwidth=2 * kilohertz * 1e3 * bits / 8 if bits and kilohertz else None,
        max_threads_per_block=1024,
        max_block_z=1024 if amd else 64,
        max_grid_x=2**31 - 1,
        max_grid_y=65535,
        max_grid_z=65535,
        max_grid_threads=2**32 - 1 if amd else None,
        **_arithmetic(arch),
        **facts,
    )


def _arithmetic(arch: str) -> dict[str, Any]:
    """The facts that no driver reports, so that a live device has them from the table too."""
    if (known := ARCHS.get(without_features(arch))) is None:
        return {}
    rates = {"cu_flops": known.unit.flops, "cu_matrix_flops": known.unit.matrix_flops}
    per_second = {name: rate * known.megahertz * 1e6 for name, rate in rates.items() if rate and known.megahertz}
    return {"matrix_instruction": known.unit.matrix_instruction, **per_second}


def named_target(arch: str) -> Target | None:
    """The target of an arch, or None if it is not spelt like one. An unpublished one has little but launch limits."""
    if not _ARCH.fullmatch(arch):
        return None
    backend: Backend = "hip" if arch.startswith("gfx") else "cuda"
    known = ARCHS.get(without_features(arch))
    if known is None or (product := known.product) is None:
        return make_target(backend, arch, warp_size=wave_size(arch), lds_size=(64 if backend == "hip" else 48) * KIB)
    return make_target(
        backend,
        arch,
        cu_count=product.cu_count,
        warp_size=wave_size(arch),
        lds_size=known.unit.block_kib * KIB,
        total_global_mem=product.memory_gib * GIB,
        memory_bus_width=product.bus_bits,
        memory_clock_rate=round(product.gigabytes_per_second * 1e6 * 8 / product.bus_bits / 2),
        pci_chip_id=product.pci_chip_id,
    )


# Blocks run one at a time, and the limits are a GPU's, so that selection behaves as it does on one.
# Shared memory is the most that any GPU has, so that every kernel can be tried here.
CPU = make_target(
    "cpu",
    "cpu",
    cu_count=1,
    warp_size=32,
    lds_size=max(arch.unit.block_kib for arch in ARCHS.values()) * KIB,
    total_global_mem=os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
)


def arch_runs(built_for: str, arch: str) -> bool:
    """Whether an AMD code object can run on `arch`. A feature that either leaves out may be on or off."""
    (family, *needed), (name, *present) = built_for.split(":"), arch.split(":")
    opposites = {feature[:-1] + ("-" if feature.endswith("+") else "+") for feature in needed}
    return name in GENERICS.get(family, [family]) and opposites.isdisjoint(present)
