"""What an expression can read as `$device`."""

from msgspec import Struct


class DeviceFacts(Struct, frozen=True, kw_only=True, cache_hash=True):
    """The facts of a device. A field that is None reads as unknown."""

    arch: str | None = None
    cu_count: int | None = None
    warp_size: int | None = None
    lds_size: int | None = None
    total_global_mem: int | None = None
    memory_bus_width: int | None = None
    memory_clock_rate: int | None = None
    peak_memory_bandwidth: float | None = None
    # It tells apart products of one arch, such as the MI300X and the MI308X.
    pci_chip_id: int | None = None
    # "mma", "mfma" or "wmma".
    matrix_instruction: str | None = None
    # One compute unit's published operations in a second: on floats, and on 16-bit matrices.
    cu_flops: float | None = None
    cu_matrix_flops: float | None = None
    max_threads_per_block: int | None = None
    max_block_z: int | None = None
    max_grid_x: int | None = None
    max_grid_y: int | None = None
    max_grid_z: int | None = None
    # AMD limits grid times block in each dimension.
    max_grid_threads: int | None = None

    @property
    def multi_processor_count(self) -> int | None:
        return self.cu_count
