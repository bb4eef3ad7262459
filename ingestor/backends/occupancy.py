"""How many of a launch's blocks fit on a compute unit together."""

from typing import NamedTuple

from ingestor.archs import ARCHS, SIMDS, wave_size, without_features
from ingestor.backends.targets import KIB


class Occupancy(NamedTuple):
    """`share` is the blocks' waves as a share of the most that the unit holds, and `limit` is what runs out first."""

    blocks: int
    share: float
    limit: str


def occupancy(arch: str, threads: int, registers: int | None, shared_bytes: int) -> Occupancy | None:
    """None if the arch or the registers are not known. It leaves out the rounding of shared memory to whole pages."""
    if (known := ARCHS.get(without_features(arch))) is None or registers is None:
        return None
    unit, waves = known.unit, -(-threads // wave_size(arch))
    taken = -(-max(registers, 1) // unit.register_step) * unit.register_step
    fitting = {
        "waves": SIMDS * unit.most_waves // waves,
        "blocks": unit.most_blocks,
        "registers": SIMDS * (unit.registers // taken) // waves,
        "shared memory": unit.unit_kib * KIB // max(shared_bytes + unit.reserved_kib * KIB, 1),
    }
    limit, blocks = min(fitting.items(), key=lambda each: each[1])
    return Occupancy(blocks, blocks * waves / (SIMDS * unit.most_waves), limit)
