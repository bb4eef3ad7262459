"""One kernel's launches for one graph, with every formula worked out. Plain data, so it can cross processes."""

import re
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import astuple, replace

from umd.graph import Graph

__all__ = ["CodeObject", "Launch", "Pointer", "RuntimeScalar", "Scalar", "Source", "Workspace"]

Define = bool | int | float | str | tuple[int, ...]
# A compiler flag for every back end, or a pair of a back end's name and a flag for it alone.
Flag = str | tuple[str, str]
ScalarType = Literal["i32", "u32", "i64", "f32"]

SAFE_TEXT_RULE = "text may hold only names, numbers, brackets and operators"
# Enough for a type or an expression; not for a statement, a string, a comment or another line.
is_safe_text = re.compile(r"(?!.*(/\*|//|\?\?|_Pragma))[A-Za-z0-9_ :<>,.+\-*/()\[\]&|^~!=?]*").fullmatch


class Source(Struct, frozen=True):
    """HIP C++ to compile. Quoted includes are found beside the file, then among the built-in headers."""

    path: Path
    entry: str
    defines: tuple[tuple[str, Define], ...] = ()
    flags: tuple[Flag, ...] = ()


class CodeObject(Struct, frozen=True):
    """An AMD code object that was compiled ahead of time."""

    path: Path
    entry: str


class Pointer(Struct, frozen=True):
    """A tensor's address, or null when an optional operand is absent."""

    name: str
    uid: int | None


class MapLayout(Struct, frozen=True):
    """How NVIDIA's copy engine sees a tensor, as a UDD's "tensor_map" states it. Strides are in bytes."""

    dims: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    steps: tuple[int, ...]
    lower_corner: tuple[int, ...]
    upper_corner: tuple[int, ...]
    element_bytes: int
    swizzle: int
    round_to_tf32: bool
    im2col: bool

    @property
    def words(self) -> list[int]:
        """The fields in order, each array padded to five. The cpu back end and exported libraries use this form."""
        fields = astuple(self)
        return [int(word) for each in fields for word in ((*each, *[0] * 5)[:5] if type(each) is tuple else [each])]


class TensorMap(Pointer, frozen=True):
    """A tensor's address and layout, encoded by the device in 128 bytes that are passed by value."""

    layout: MapLayout


class Workspace(Struct, frozen=True):
    """The address of the plan's scratch memory."""

    name: str


class Prepared(Struct, frozen=True):
    """The address of the memory that the preparing launches write."""

    name: str


class Scalar(Struct, frozen=True):
    """A number, or a fixed-length array of them passed by value."""

    name: str
    type: ScalarType
    value: int | float | tuple[int, ...]


class RuntimeScalar(Struct, frozen=True):
    """The value of a pass-by-value tensor, which the caller gives at each execution."""

    name: str
    type: ScalarType
    uid: int


class Sides(Struct, frozen=True):
    """A tail's side inputs as one value: 8 bytes for each, or for one if there are none. A scalar is at the start."""

    name: str
    parts: tuple[Pointer | RuntimeScalar, ...]


Argument = Pointer | Workspace | Prepared | Scalar | RuntimeScalar | Sides


class Launch(Struct, frozen=True):
    code: Source | CodeObject
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_mem_bytes: int = 0
    arguments: tuple[Argument, ...] = ()
    # Whether the kernel itself waits for earlier launches, so that the device may start it before they end.
    starts_early: bool = False


class Recipe(Struct, frozen=True):
    """What a plan is made from. `launches` is empty when the graph's outputs are."""

    engine: str
    kernel: str
    graph: Graph
    launches: tuple[Launch, ...]
    workspace_bytes: int = 0
    # Pairs of (output uid, input uid) that may be given the very same memory.
    in_place: frozenset[tuple[int, int]] = frozenset()
    relaxations: frozenset[str] = frozenset()
    # So many launches at the start write only the prepared memory, which is the end of the workspace.
    preparing: int = 0
    prepared_bytes: int = 0

    def stages(self) -> tuple["Recipe", "Recipe"]:
        """The preparing launches and the others, for a caller who keeps the prepared memory apart."""
        whole, count = replace(self, preparing=0, prepared_bytes=0), self.preparing
        return (
            replace(whole, launches=self.launches[:count], workspace_bytes=0),
            replace(whole, launches=self.launches[count:], workspace_bytes=self.workspace_bytes - self.prepared_bytes),
        )
