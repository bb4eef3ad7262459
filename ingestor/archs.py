"""The one table of GPU archs, from the vendors' data sheets and LLVM's list of AMD targets."""

from typing import NamedTuple


class ComputeUnit(NamedTuple):
    """A compute unit: NVIDIA's multiprocessor, or a Radeon's work-group processor, which HIP counts as one.

    Each has `SIMDS` SIMDs. A SIMD holds `most_waves` at most, and has `registers` for each lane, which it hands out
    in multiples of `register_step`.
    """

    registers: int
    register_step: int
    most_waves: int
    most_blocks: int
    # KiB of shared memory: the most that one block may use, the unit's whole, and what the driver adds to each block.
    block_kib: int
    unit_kib: int
    reserved_kib: int = 0
    # The instruction that kernels/common/matrix.h has for it.
    matrix_instruction: str | None = None
    # Operations in a cycle: on floats, and on 16-bit matrices.
    flops: int | None = None
    matrix_flops: int | None = None


class Product(NamedTuple):
    """A typical product of an arch. Its PCI device id is from AMD's amdgpu.ids, or from pci.ids."""

    name: str
    cu_count: int
    memory_gib: int
    bus_bits: int
    gigabytes_per_second: int
    pci_chip_id: int | None


class Arch(NamedTuple):
    unit: ComputeUnit
    product: Product | None = None
    # The peak clock of a typical product.
    megahertz: int | None = None


SIMDS = 4

_CDNA1 = ComputeUnit(256, 4, 10, 40, 64, 64, flops=128, matrix_flops=1024)
_CDNA2 = ComputeUnit(512, 8, 8, 32, 64, 64, matrix_instruction="mfma", flops=256, matrix_flops=1024)
_CDNA3 = _CDNA2._replace(matrix_flops=2048)
_CDNA4 = _CDNA2._replace(block_kib=160, unit_kib=160, matrix_flops=4096)
_RDNA2 = ComputeUnit(1024, 16, 16, 64, 64, 128, flops=256)
_RDNA3 = ComputeUnit(1536, 24, 16, 64, 64, 128, matrix_instruction="wmma", flops=512, matrix_flops=1024)
_SMALL_RDNA3 = _RDNA3._replace(registers=1024, register_step=16)
_RDNA4 = _RDNA3._replace(matrix_flops=2048)


def _multiprocessor(most_waves: int, most_blocks: int, kib: int) -> ComputeUnit:
    return ComputeUnit(512, 8, most_waves, most_blocks, kib - 1, kib, reserved_kib=1, matrix_instruction="mma")


ARCHS = {
    "gfx908": Arch(_CDNA1, Product("Instinct MI100", 120, 32, 4096, 1229, 0x738C), 1502),
    "gfx90a": Arch(_CDNA2, Product("Instinct MI210", 104, 64, 4096, 1638, 0x740F), 1700),
    "gfx942": Arch(_CDNA3, Product("Instinct MI300X", 304, 192, 8192, 5325, 0x74A1), 2100),
    "gfx950": Arch(_CDNA4, Product("Instinct MI355X", 256, 288, 8192, 8000, 0x75A3), 2400),
    "gfx1030": Arch(_RDNA2, Product("Radeon RX 6900 XT", 40, 16, 256, 512, None), 2250),
    "gfx1100": Arch(_RDNA3, Product("Radeon RX 7900 XTX", 48, 24, 384, 960, 0x744C), 2500),
    "gfx1101": Arch(_RDNA3, Product("Radeon RX 7800 XT", 30, 16, 256, 624, 0x747E), 2430),
    "gfx1102": Arch(_SMALL_RDNA3, Product("Radeon RX 7600", 16, 8, 128, 288, 0x7480), 2655),
    "gfx1103": Arch(_SMALL_RDNA3, megahertz=2700),
    "gfx1150": Arch(_SMALL_RDNA3, megahertz=2900),
    "gfx1151": Arch(_RDNA3, Product("Radeon 8060S", 20, 96, 256, 256, 0x1586), 2900),
    "gfx1152": Arch(_SMALL_RDNA3, megahertz=3000),
    "gfx1153": Arch(_SMALL_RDNA3, megahertz=2800),
    "gfx1200": Arch(_RDNA4, Product("Radeon RX 9060 XT", 16, 16, 128, 320, 0x7590), 3130),
    "gfx1201": Arch(_RDNA4, Product("Radeon RX 9070 XT", 32, 16, 256, 640, 0x7550), 2970),
    "sm_75": Arch(ComputeUnit(512, 8, 8, 16, 64, 64), Product("T4", 40, 16, 256, 320, 0x1EB8)),
    "sm_80": Arch(_multiprocessor(16, 32, 164), Product("A100", 108, 80, 5120, 2039, 0x20B2)),
    "sm_86": Arch(_multiprocessor(12, 16, 100), Product("A10", 72, 24, 384, 600, 0x2236)),
    "sm_87": Arch(_multiprocessor(12, 16, 164)),
    "sm_89": Arch(_multiprocessor(12, 24, 100), Product("L40S", 142, 48, 384, 864, 0x26B9)),
    "sm_90": Arch(_multiprocessor(16, 32, 228), Product("H100 SXM", 132, 80, 5120, 3352, 0x2330)),
    "sm_100": Arch(_multiprocessor(16, 32, 228), Product("B200", 148, 180, 8192, 7700, 0x2901)),
    "sm_120": Arch(_multiprocessor(12, 24, 100), Product("GeForce RTX 5090", 170, 32, 512, 1792, 0x2B85)),
}
PRODUCTS = {name: arch.product for name, arch in ARCHS.items() if arch.product}

# The archs that run the code of each generic target. The names are no guide: gfx9-generic does not run on gfx942.
GENERICS = {
    f"gfx{name}-generic": tuple(f"gfx{number}" for number in numbers.split())
    for name, numbers in {
        "9": "900 902 904 906 909 90c",
        "9-4": "942 950",
        "10-1": "1010 1011 1012 1013",
        "10-3": "1030 1031 1032 1033 1034 1035 1036",
        "11": "1100 1101 1102 1103 1150 1151 1152 1153 1154",
        "11-7": "1170 1171 1172",
        "12": "1200 1201",
        "12-5": "1250 1251",
    }.items()
}


def without_features(arch: str) -> str:
    """`gfx942` for `gfx942:sramecc+:xnack-`."""
    return arch.partition(":")[0]


def wave_size(arch: str) -> int:
    return 64 if arch.startswith("gfx9") else 32
