"""What a generator sees of the node that it shapes, and how one is registered."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from umd.graph import ENUMS, Tensor
from umd.graph.registry import require_op
from umd.graph.spec import Attribute, Op
from umd.testing.choices import ALWAYS, OFTEN, RARELY, SIZES, SOMETIMES, Chooser

Dims = tuple[int, ...]
Shapes = Mapping[str, Sequence[int]]
Generator = TypeVar("Generator", bound=Callable[["Sketch"], Shapes])

GENERATORS: dict[str, Callable[["Sketch"], Shapes]] = {}
NUMBER_KINDS = ("constant", "by value")
FLOATS = (0.0, 0.25, -0.5, 1.0, 6.0, -2.0)

_UNSET = ("UNSET", "NOT_SET", "PADDING_NOT_SET")


def generator(*ops: str) -> Callable[[Generator], Generator]:
    """Registers how to make well-formed problems of some ops, in place of any earlier way.

    The function is given a `Sketch`, and returns the dims of each edge that the node should have. It must take
    every decision from the sketch. Types, layouts and the attributes that it leaves alone are varied for it.
    """
    opcodes = [require_op(op).opcode for op in ops]

    def register(function: Generator) -> Generator:
        GENERATORS.update(dict.fromkeys(opcodes, function))
        return function

    return register


class Sketch:
    """One node under construction. A generator may set `attributes`, and the usual type of an edge in `dtypes`.

    `scratch` is how many elements the problem takes to compute, where its tensors do not show that. `indices` are the
    edges that must hold integers. `sequences` are those that may be ragged, each with a name for its lengths.
    """

    def __init__(
        self, id: str, op: Op, choose: Chooser, names: Mapping[str, str], tensors: Mapping[str, Tensor]
    ) -> None:
        self.id, self.op = id, op
        self.attributes: dict[str, Any] = {}
        self.dtypes: dict[str, str] = {}
        self.indices: set[str] = set()
        self.sequences: dict[str, str] = {}
        self.scratch = 0
        self._choose, self._names, self._tensors = choose, names, tensors

    def name_of(self, edge: str) -> str:
        return self._names.get(edge) or f"{self.id}_{edge}"

    def given(self, edge: str) -> Dims | None:
        """The dims that an earlier node has settled."""
        tensor = self._tensors.get(self.name_of(edge))
        return tensor.dims if tensor else None

    def has(self, edge: str) -> bool:
        """Decides whether an optional edge has a tensor."""
        return self.follows(edge, False, OFTEN if edge in self._names else 0)

    def follows(self, edge: str, is_usual: bool, odds: float = 0) -> bool:
        """Decides whether an optional edge has a tensor, where another decision makes that likely or unlikely."""
        is_usual = is_usual or self.given(edge) is not None
        return bool(self._choose(f"{self.name_of(edge)}.present", "presence", is_usual, (False, True), odds))

    def edges(self, settled: Mapping[str, bool]) -> list[str]:
        """Decides which edges have a tensor. `settled` has those for which that follows from something else."""
        edges = {**self.op.inputs, **self.op.outputs}
        free = {name: not edge.optional or self.has(name) for name, edge in edges.items() if name not in settled}
        return [name for name in edges if (free | dict(settled))[name]]

    def is_number(self, edge: str) -> bool:
        """Decides whether an operand is a constant or is passed by value."""
        name = f"{self.name_of(edge)}.number"
        return self.given(edge) is None and self._choose(name, "kind", None, NUMBER_KINDS) is not None

    def size(self, name: str) -> int:
        """The extent of an axis: 0 or more."""
        return int(self._choose(f"{self.id}.{name}", "size", 1, SIZES, ALWAYS, int, 0))

    def sizes(self, name: str, count: int) -> Dims:
        return tuple(self.size(f"{name}{axis}") for axis in range(count))

    def count(
        self, name: str, options: Sequence[int], *, odds: float = ALWAYS, most: int | None = None, topic: str = "size"
    ) -> int:
        """A whole number that is at least the least option. The first option is the simplest."""
        found = int(self._choose(f"{self.id}.{name}", topic, options[0], options, odds, int, min(options)))
        return found if most is None else min(found, most)

    def pick(self, name: str, options: Sequence[Any], *, odds: float = OFTEN) -> Any:
        """One of the options, of which the first is the simplest."""
        return self._choose(f"{self.id}.{name}", "size", options[0], options, odds)

    def defect(self, name: str, options: Sequence[int], topic: str = "size") -> int:
        """0 in a well-formed problem. One of the options when a malformed one is wanted."""
        return int(self._choose(f"{self.id}.{name}", topic, 0, options, defect=True))

    def attribute(self, name: str, *, odds: float | None = None) -> Any:
        """Decides an attribute from what the registry says of it, unless it is set already."""
        if name not in self.attributes:
            self.attributes[name] = self._decide(self.op.attributes[name], odds)
        return self.attributes[name]

    def require(self, name: str, value: Any) -> None:
        """Gives an attribute the only value that suits the node, unless a malformed one is wanted."""
        if self.attribute(name) != value and not self.defect(f"{name}.unsuited", [1], name):
            self.attributes[name] = value

    def _decide(self, attribute: Attribute, odds: float | None) -> Any:
        name, topic, default = f"{self.id}.{attribute.name}", attribute.name, attribute.default
        match attribute.kind:
            case "enum":
                options = ENUMS[attribute.enum or ""]
                if default in _UNSET and attribute.enum != "DataType":
                    return self._choose(name, topic, options[1], options[1:], odds or ALWAYS, wrong=[default])
                return self._choose(name, topic, default, options, odds or RARELY)
            case "bool":
                return self._choose(name, topic, default, (False, True), odds or SOMETIMES)
            case "int":
                value = self._choose(name, topic, default, (0, 1, 2, 3, 16, -1), odds or RARELY, int)
                return value if value is None or attribute.code == "q" else max(min(value, 2**31 - 1), -(2**31))
            case "float32" | "float64":
                return self._choose(name, topic, default, FLOATS, odds or RARELY, float)
            case "string":
                return self._choose(name, topic, default, ("", "other"), odds or RARELY, str)
            case "ints":
                length = self.count(f"{topic}.length", (2, 0, 1, 3), odds=RARELY, most=64, topic=topic)
                first = 0 if "padding" in topic else 1
                return tuple(
                    self._choose(f"{name}{index}", topic, first, (0, 1, 2, 3, -1), SOMETIMES, int)
                    for index in range(length)
                )
        return default
