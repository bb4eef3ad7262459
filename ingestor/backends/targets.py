"""What a compiler and a selection need to know about a device, with no need for the device itself."""

import os
import re
from typing import Literal, get_args

from umd.matching.device import DeviceFacts

Backend = Literal["cpu", "hip", "cuda"]
BACKENDS = get_args(Backend)

KIB = 1 << 10
GIB = 1 << 30


class Target(DeviceFacts, frozen=True, kw_only=True, cache_hash=True):
    """A kind of device to select and compile for. `lds_size` is the most shared memory that one block may use."""

    backend: Backend
    arch: str


# From vendors' data sheets: a typical product, its compute units, KiB of shared memory for one block,
# GiB of memory, the bus width in bits, and GB/s. HIP counts a Radeon's compute units in pairs, and so does this.
PUBLISHED = {
    "gfx908": ("Instinct MI100", 120, 64, 32, 4096, 1229),
    "gfx90a": ("Instinct MI210", 104, 64, 64, 4096, 1638),
    "gfx942": ("Instinct MI300X", 304, 64, 192, 8192, 5325),
    "gfx950": ("Instinct MI355X", 256, 160, 288, 8192, 8000),
    "gfx1030": ("Radeon RX 6900 XT", 40, 64, 16, 256, 512),
    "gfx1100": ("Radeon RX 7900 XTX", 48, 64, 24, 384, 960),
    "gfx1101": ("Radeon RX 7800 XT", 30, 64, 16, 256, 624),
    "gfx1102": ("Radeon RX 7600", 16, 64, 8, 128, 288),
    "gfx1151": ("Radeon 8060S", 20, 64, 96, 256, 256),
    "gfx1200": ("Radeon RX 9060 XT", 16, 64, 16, 128, 320),
    "gfx1201": ("Radeon RX 9070 XT", 32, 64, 16, 256, 640),
    "sm_75": ("T4", 40, 64, 16, 256, 320),
    "sm_80": ("A100", 108, 163, 80, 5120, 2039),
    "sm_86": ("A10", 72, 99, 24, 384, 600),
    "sm_89": ("L40S", 142, 99, 48, 384, 864),
    "sm_90": ("H100 SXM", 132, 227, 80, 5120, 3352),
    "sm_100": ("B200", 148, 227, 180, 8192, 7700),
    "sm_120": ("GeForce RTX 5090", 170, 99, 32, 512, 1792),
}
# The PCI device ids of those products, from AMD's amdgpu.ids and from pci.ids. The RX 6900 XT has no single id.
_CHIP_IDS = {
    "gfx908": 0x738C, "gfx90a": 0x740F, "gfx942": 0x74A1, "gfx950": 0x75A3, "gfx1100": 0x744C, "gfx1101": 0x747E,
    "gfx1102": 0x7480, "gfx1151": 0x1586, "gfx1200": 0x7590, "gfx1201": 0x7550,
    "sm_75": 0x1EB8, "sm_80": 0x20B2, "sm_86": 0x2236, "sm_89": 0x26B9, "sm_90": 0x2330, "sm_100": 0x2901,
    "sm_120": 0x2B85,
}  # fmt: skip

_ARCH = re.compile(r"gfx[0-9]{2,3}[0-9a-f](:sramecc[+-])?(:xnack[+-])?|sm_[0-9]{2,3}")


def make_target(
    backend: Backend,
    arch: str,
    *,
    lds_size: int,
    cu_count: int | None = None,
    warp_size: int = 32,
    total_global_mem: int | None = None,
    memory_bus_width: int | None = None,
    memory_clock_rate: int | None = None,
    pci_chip_id: int | None = None,
) -> Target:
    """A target with its back end's launch limits, and its bandwidth in bytes a second. The clock is in kHz."""
    amd = backend == "hip"
    bandwidth = None
    if memory_bus_width and memory_clock_rate:
        bandwidth = 2 * memory_clock_rate * 1e3 * memory_bus_width / 8
    return Target(
        backend=backend,
        arch=arch,
        cu_count=cu_count,
        warp_size=warp_size,
        lds_size=lds_size,
        total_global_mem=total_global_mem,
        memory_bus_width=memory_bus_width,
        memory_clock_rate=memory_clock_rate,
        peak_memory_bandwidth=bandwidth,
        pci_chip_id=pci_chip_id,
        max_threads_per_block=1024,
        max_block_z=1024 if amd else 64,
        max_grid_x=2**31 - 1,
        max_grid_y=65535,
        max_grid_z=65535,
        max_grid_threads=2**32 - 1 if amd else None,
    )


def named_target(arch: str) -> Target | None:
    """The target of an arch, or None if it is not spelt like one. An unpublished one has little but launch limits."""
    if not _ARCH.fullmatch(arch):
        return None
    backend: Backend = "hip" if arch.startswith("gfx") else "cuda"
    warp_size = 64 if arch.startswith("gfx9") else 32
    published = PUBLISHED.get(name := arch.partition(":")[0])
    if published is None:
        return make_target(backend, arch, warp_size=warp_size, lds_size=(64 if backend == "hip" else 48) * KIB)
    _, cu_count, lds_kib, memory_gib, bus_width, gigabytes_per_second = published
    return make_target(
        backend,
        arch,
        cu_count=cu_count,
        warp_size=warp_size,
        lds_size=lds_kib * KIB,
        total_global_mem=memory_gib * GIB,
        memory_bus_width=bus_width,
        memory_clock_rate=round(gigabytes_per_second * 1e6 * 8 / bus_width / 2),
        pci_chip_id=_CHIP_IDS.get(name),
    )


# Blocks run one at a time, and the limits are a GPU's, so that selection behaves as it does on one.
# Shared memory is the most that any GPU has, so that every kernel can be tried here.
CPU = make_target(
    "cpu",
    "cpu",
    cu_count=1,
    lds_size=max(lds_kib for _, _, lds_kib, *_ in PUBLISHED.values()) * KIB,
    total_global_mem=os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
)


def arch_runs(built_for: str, arch: str) -> bool:
    """Whether an AMD code object can run on `arch`. A feature that either leaves out may be on or off."""
    (family, *needed), (name, *present) = built_for.split(":"), arch.split(":")
    opposites = {feature[:-1] + ("-" if feature.endswith("+") else "+") for feature in needed}
    # gfx11-generic is gfx11xx, and gfx10-3-generic is gfx103x.
    generic = family.endswith("-generic") and name.startswith(family.removesuffix("-generic").replace("-", ""))
    return (family == name or generic) and opposites.isdisjoint(present)
