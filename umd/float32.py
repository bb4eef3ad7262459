"""Rounding to 32-bit floats, which graphs and expressions must do alike."""

import math
import struct

_FLOAT32 = struct.Struct("<f")


def round_to_float32(value: float) -> float:
    """To nearest even, as a C cast does: what is too large becomes infinite."""
    if isinstance(value, int) and (excess := value.bit_length() - 53) > 0:
        # A double would round once already; a sticky last bit keeps what the second rounding needs.
        value = (value >> excess | bool(value % (1 << excess))) << excess
    try:
        return float(_FLOAT32.unpack(_FLOAT32.pack(float(value)))[0])
    except OverflowError:
        return math.inf if value > 0 else -math.inf
