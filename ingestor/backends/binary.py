"""A compiled kernel, and what its toolchain says about it."""

import re
from typing import Literal

from msgspec import Struct

# "value" is anything passed by value whose type is not a plain number, or is not recorded.
ParameterKind = Literal["pointer", "integer", "float", "value"]

_KINDS: dict[bytes, ParameterKind] = {b"p": "pointer", b"i": "integer", b"f": "float", b"v": "value"}
_SIGNATURE = re.compile(rb"ukd-signature:((?:[pifv][0-9]{5})*);")


class Parameter(Struct, frozen=True):
    kind: ParameterKind
    nbytes: int

    def __str__(self) -> str:
        return "a pointer" if self.kind == "pointer" else f"a {self.nbytes * 8}-bit {self.kind}"


class Binary(Struct, frozen=True, kw_only=True):
    """A compiled kernel. A figure is None where the toolchain does not report it."""

    entry: str
    code: bytes
    parameters: tuple[Parameter, ...]
    shared_mem_bytes: int
    registers: int | None = None
    # Each thread's memory outside registers: spills and local arrays.
    scratch_bytes: int | None = None
    max_threads_per_block: int | None = None
    key: str = ""


def recorded_parameters(code: bytes) -> tuple[Parameter, ...]:
    """Reads what support/signature.h wrote into a binary, if anything."""
    signature = _SIGNATURE.search(code)
    fields = re.findall(rb"([a-z])([0-9]+)", signature[1]) if signature else []
    return tuple(Parameter(_KINDS[kind], int(nbytes)) for kind, nbytes in fields)
