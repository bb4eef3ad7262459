"""How the generated registry describes an op and the fields of its table."""

from typing import Any, Literal

from msgspec import Struct

from umd.lazy import lazy

Kind = Literal["bool", "int", "float32", "float64", "enum", "string", "ints", "other"]


class Edge(Struct, frozen=True):
    """A field that holds the uid of a tensor, or a vector of uids."""

    name: str
    field: str
    slot: int
    optional: bool = False
    vector: bool = False
    json_group: str | None = None


class Attribute(Struct, frozen=True):
    """A field that is not an edge. In an op, the kind "other" is opaque bytes."""

    name: str
    slot: int
    kind: Kind
    # The `struct` format of the scalar, or of one element of the vector.
    code: str
    default: Any = None
    optional: bool = False
    enum: str | None = None
    json_group: str | None = None
    json_integer: bool = False

    @property
    def is_scalar(self) -> bool:
        return self.kind not in ("string", "ints", "other")


class Commutation(Struct, frozen=True):
    """Two input edges that may change places while an attribute has one of some values."""

    edges: tuple[str, str]
    attribute: str
    values: tuple[str, ...]


class Op(Struct, frozen=True, dict=True):
    """One member of hipDNN's union of node attributes."""

    opcode: str
    table: str
    tag: int
    inputs: dict[str, Edge]
    outputs: dict[str, Edge]
    attributes: dict[str, Attribute]
    aliases: tuple[str, ...] = ()
    # An expression over the edges (`$x`), the attributes (`$node.stride`) and `flops_let` (`$let.pairs`).
    flops: Any = None
    flops_let: dict[str, Any] = {}
    commutes: Commutation | None = None
    json_omits_unset: bool = False

    @lazy
    def defaults(self) -> dict[str, Any]:
        """The attributes of a node that sets none."""
        return {name: field.default for name, field in self.attributes.items()}
