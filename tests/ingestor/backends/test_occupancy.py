"""How many blocks fit on a compute unit."""

import pytest

from ingestor.backends.occupancy import occupancy


@pytest.mark.parametrize(
    ("arch", "threads", "registers", "shared_bytes", "expected"),
    [
        ("gfx942:xnack-", 256, 64, 0, (8, 1.0, "waves")),
        ("gfx942", 256, 65, 0, (7, 7 / 8, "registers")),
        ("gfx942", 256, 129, 0, (3, 3 / 8, "registers")),
        ("gfx942", 256, 64, 32768, (2, 2 / 8, "shared memory")),
        ("gfx950", 256, 64, 32768, (5, 5 / 8, "shared memory")),
        ("gfx1100", 128, 97, 0, (12, 12 / 16, "registers")),
        ("gfx1102", 128, 97, 0, (9, 9 / 16, "registers")),
        ("gfx1201", 128, 32, 65536, (2, 2 / 16, "shared memory")),
        ("sm_90", 128, 168, 0, (3, 3 / 16, "registers")),
        ("sm_90", 128, 32, 114 << 10, (1, 1 / 16, "shared memory")),
        ("sm_86", 33, 32, 0, (16, 32 / 48, "blocks")),
        ("gfx1250", 64, 32, 0, None),
        ("gfx942", 64, None, 0, None),
    ],
)
def test_the_scarcest_resource_decides(arch, threads, registers, shared_bytes, expected):
    assert occupancy(arch, threads, registers, shared_bytes) == expected
