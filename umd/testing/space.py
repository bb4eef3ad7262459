"""The graphs that have the form of a pattern, or nearly."""

from collections.abc import Iterator, Mapping, Sequence
from random import Random
from typing import Any, NamedTuple

from msgspec.structs import replace

from umd.expr import Metadata
from umd.expr.core import MAX_INT
from umd.expr.tree import FIRST_PATTERN_SLOT
from umd.files.errors import GraphError
from umd.graph import OPS, Graph, Node, Tensor
from umd.graph.layout import Ints
from umd.graph.spec import Edge
from umd.lazy import lazy
from umd.matching.device import DeviceFacts
from umd.matching.pattern import Link, Pattern, Step
from umd.testing.choices import ALWAYS, OFTEN, RARELY, Chooser, Constants
from umd.testing.generators import from_registry
from umd.testing.sketch import GENERATORS, Sketch
from umd.testing.tails import TailStep, present_steps, tail_steps
from umd.testing.tensors import DTYPES, choose_dims, choose_ragged, choose_tensor

_MOST_EXTRA_NODES = 64
_VECTOR_EDGES = ("inputs[{}]", "outputs[{}]")
_VERSIONS = tuple((1, minor, 0) for minor in range(6))


class Case:
    """A graph, with the kernel metadata and the device that it is matched for, and the choices that made it."""

    def __init__(
        self, graph: Graph, kernel: Metadata, device: DeviceFacts | None, chooser: Chooser, scratch: int
    ) -> None:
        self.graph, self.kernel, self.device, self._scratch = graph, kernel, device, scratch
        self.chooser, self.choices = chooser, chooser.made

    @property
    def values(self) -> dict[str, Any]:
        """The choices that left their defaults, which are enough to make it again."""
        return self.chooser.values

    @lazy
    def defects(self) -> list[str]:
        return [name for name, value in self.values.items() if self.choices[name].spoils(value)]

    @lazy
    def elements(self) -> int:
        return self._scratch + sum(tensor.numel for tensor in self.graph.tensors.values())

    @lazy
    def long_axes(self) -> int:
        return sum(size > 1 for tensor in self.graph.tensors.values() for size in tensor.dims[-4:])

    @lazy
    def is_empty(self) -> bool:
        return not any(tensor.numel for tensor in self.graph.outputs)


class Setting(NamedTuple):
    """What a case is matched for. Fields of the kernel and the device in `open_fields`, by type, are chosen too."""

    kernels: Sequence[Metadata] = ({},)
    device: DeviceFacts | None = None
    open_fields: Mapping[str, type] = {}


class Space:
    """The cases that choices can make for a pattern. Without `malformed`, generators give only well-formed problems."""

    def __init__(self, pattern: Pattern, setting: Setting, constants: Constants, malformed: bool = True) -> None:
        self.setting, self.constants, self.malformed = setting, constants, malformed
        self._pattern = pattern if pattern.steps else one_node(*OPS)
        self._steps = list(_in_dependency_order(self._pattern.steps))

    def make(
        self, values: Mapping[str, Any], random: Random | None = None, like: Case | None = None, wildness: float = 1
    ) -> Case | None:
        """The case with these values, or None if no graph can hold them. `random` draws choices that `like` lacks."""
        choose = Chooser(values, self.constants, self.malformed, random, like.chooser if like else None, wildness)
        draft = _Draft(self._pattern, choose)
        try:
            graph = draft.build(self._steps)
        except GraphError:
            return None
        if any(max(tensor.dims + tensor.strides, default=0) > MAX_INT for tensor in graph.tensors.values()):
            return None
        kernels, device, open_fields = self.setting
        kernel = kernels[choose("kernel", "kernel", 0, range(len(kernels)), ALWAYS)]
        for name, kind in open_fields.items():
            owner, _, field = name.partition(".")
            value = choose(name, owner, _OPEN_OPTIONS[kind][0], _OPEN_OPTIONS[kind], OFTEN, kind)
            if owner == "kernel":
                kernel = {**kernel, field: value}
            else:
                device = replace(device or DeviceFacts(), **{field: value})
        return Case(graph, kernel, device, choose, draft.scratch)


_OPEN_OPTIONS: dict[type, Sequence[Any]] = {
    int: (1, 2, 16, 64),
    float: (1.0, 0.5),
    bool: (False, True),
    str: ("FLOAT", "HALF"),
    tuple: ((1, 1, 1, 1), (16, 16, 16, 16), (1, 1), (1,)),
}


def one_node(*opcodes: str) -> Pattern:
    """A node of any of these ops. The tensors of a single op are named for its edges."""
    op = OPS[opcodes[0]]
    edges = [name for name, edge in (op.inputs | op.outputs).items() if len(opcodes) == 1 and not edge.vector]
    links = [Link(edge, slot, False) for slot, edge in enumerate(edges, FIRST_PATTERN_SLOT + 1)]
    inputs, outputs = (tuple(link for link in links if link.edge in side) for side in (op.inputs, op.outputs))
    step = Step("node", FIRST_PATTERN_SLOT, frozenset(opcodes), inputs, outputs, frozenset(edges), None)
    return Pattern((step,), tuple(edges))


class _Draft:
    def __init__(self, pattern: Pattern, choose: Chooser) -> None:
        self.scratch = 0
        self._pattern, self._choose = pattern, choose
        self._tensors: dict[str, Tensor] = {}
        self._indices: set[str] = set()
        self._nodes: list[Node] = []
        # A skipped node's operand and result are one tensor, under the result's name.
        self._renamed: dict[int, int] = {}
        self._dtype = choose("graph.dtype", "dtype", "FLOAT", DTYPES, ALWAYS)
        self._compute = choose("graph.compute_type", "dtype", "FLOAT", DTYPES)
        self._intermediate = choose("graph.intermediate_type", "dtype", "FLOAT", DTYPES)
        self._first_uid = choose("graph.first_uid", "uid", 1, (0, 1000), RARELY, int)

    def build(self, steps: Sequence[Step]) -> Graph:
        choose, kept = self._choose, []
        for step in steps:
            if step.bypass and not choose(f"{step.id}.present", "presence", False, (False, True), ALWAYS):
                operand, result = map(self._slot, step.bypass)
                if operand != result:
                    self._renamed[operand] = result
            else:
                kept.append(step)
        tail = self._tail()
        consumed = {self._name(link.slot) for step in kept for link in step.inputs}
        consumed.update(name for step in tail for edge, name in step.names.items() if edge in OPS[step.op].inputs)
        for step in kept:
            opcodes, names = self._opcodes_and_names(step)
            self._add_node(step.id, choose(f"{step.id}.op", "op", opcodes[0], opcodes, ALWAYS), {}, names, consumed)
        for each in tail:
            self._add_node(*each, consumed)
        for index in range(min(choose("graph.extra_nodes", "node_count", 0, (1, 2), 0, int, 0), _MOST_EXTRA_NODES)):
            self._add_extra_node(f"extra_{index}")
        if len(self._nodes) > 1 and choose("graph.nodes_reversed", "node_order", False, [True]):
            self._nodes.reverse()
        return Graph(
            "generated",
            {tensor.uid: tensor for tensor in self._tensors.values()},
            tuple(self._nodes),
            self._compute,
            self._intermediate,
            self._dtype,
            is_override_shape_enabled=choose("graph.override_shape", "is_override_shape_enabled", False, [True], 0),
            min_required_engine_api_version=choose("graph.version", "version", None, _VERSIONS, 0),
        )

    def _tail(self) -> list[TailStep]:
        """The steps that follow the pattern's own nodes."""
        if not (tail := self._pattern.tail):
            return []
        if not (ids := present_steps(self._choose, tail.id) if tail.taken else []):
            self._renamed[self._slot(tail.operand)] = tail.result
        values = list(dict.fromkeys(map(self._name, (tail.start, tail.operand))))
        return list(tail_steps(self._choose, ids, values, self._name(tail.result)))

    def _slot(self, slot: int) -> int:
        while slot in self._renamed:
            slot = self._renamed[slot]
        return slot

    def _name(self, slot: int) -> str:
        return self._pattern.variable_at(self._slot(slot))

    def _add_node(
        self, id: str, opcode: str, settled: Mapping[str, Any], names: dict[str, str], consumed: set[str]
    ) -> None:
        choose, op = self._choose, OPS[opcode]
        sketch = Sketch(id, op, choose, names, self._tensors)
        sketch.attributes |= settled
        shapes = GENERATORS.get(op.opcode, from_registry)(sketch)
        usual = next(filter(None, [*shapes.values(), *map(sketch.given, names)]), (1,))
        sides: list[dict[str, int]] = []
        for edges in (op.inputs, op.outputs):
            sides.append({})
            for edge in (name for each in edges.values() for name in self._connected(sketch, each, shapes)):
                name, dims = sketch.name_of(edge), tuple(shapes.get(edge, usual))
                is_input, is_consumed = edges is op.inputs, name in consumed
                if name not in self._tensors:
                    dtype = sketch.dtypes.get(edge, self._intermediate if is_consumed and not is_input else self._dtype)
                    self._add_tensor(sketch, edge, dims, dtype, is_input, is_consumed)
                sides[-1][edge] = self._tensors[name].uid
        inputs, outputs = sides
        attributes = {name: sketch.attribute(name) for name in op.attributes}
        if op.commutes and attributes[op.commutes.attribute] in op.commutes.values:
            left, right = op.commutes.edges
            if right in inputs and choose(f"{id}.swapped", "operand_order", False, [True], OFTEN):
                inputs[left], inputs[right] = inputs[right], inputs[left]
        compute = choose(f"{id}.compute_type", "dtype", self._compute, DTYPES, wrong=["UNSET"])
        self._nodes.append(Node(id, op.opcode, compute, inputs, outputs, attributes))
        self.scratch += sketch.scratch

    def _opcodes_and_names(self, step: Step) -> tuple[list[str], dict[str, str]]:
        if step.opcodes is not None:
            return sorted(step.opcodes), {link.edge: self._name(link.slot) for link in step.inputs + step.outputs}
        # "any" matches edges by membership, so the simplest op that has enough of them stands in.
        is_small = len(step.inputs) <= 3 and len(step.outputs) <= 1
        opcode, operand, result = ("pointwise", "in_{}", "out_{}") if is_small else ("custom_op", *_VECTOR_EDGES)
        sides = (operand, step.inputs), (result, step.outputs)
        return [opcode], {
            edge.format(index): self._name(link.slot) for edge, links in sides for index, link in enumerate(links)
        }

    def _connected(self, sketch: Sketch, edge: Edge, shapes: Mapping[str, Any]) -> Iterator[str]:
        if edge.vector:
            index = 0
            while (name := f"{edge.name}[{index}]") in shapes or sketch.has(name):
                yield name
                index += 1
        elif edge.optional:
            name = f"{sketch.name_of(edge.name)}.present"
            if self._choose(name, "presence", edge.name in shapes, (False, True), defect=True):
                yield edge.name
        else:
            yield edge.name

    def _add_tensor(self, sketch: Sketch, edge: str, dims: Ints, dtype: str, is_input: bool, is_consumed: bool) -> None:
        choose, name, is_index = self._choose, sketch.name_of(edge), edge in sketch.indices
        if is_index:
            self._indices.add(name)
        twins = [other for other, tensor in self._tensors.items() if is_input and tensor.dims == dims]
        twins = [other for other in twins if self._indices.isdisjoint((name, other))]
        if twins and (twin := choose(f"{name}.same_as", "uid", None, twins)):
            self._tensors[name] = self._tensors[twin]
            return
        uid = self._first_uid + len(self._tensors)
        dims = choose.part(choose_dims, name, dims, sketch.op.opcode in GENERATORS)
        tensor = choose.part(choose_tensor, uid, name, dims, dtype, is_input, is_index)
        is_between = is_consumed and not is_input
        if choose(f"{name}.virtual", "kind", is_between, (False, True), defect=not is_between):
            tensor = replace(tensor, virtual=True)
        is_in_memory = not (tensor.virtual or tensor.is_runtime_pass_by_value) and tensor.value is None
        if is_in_memory and (ragged := choose_ragged(choose, tensor, sketch.sequences.get(edge))):
            offsets, multiplier = ragged
            offsets = self._tensors.setdefault(offsets.name, offsets)
            self._indices.add(offsets.name)
            tensor = replace(tensor, ragged_offset_tensor_uid=offsets.uid, ragged_offset_multiplier=multiplier)
        self._tensors[name] = tensor

    def _add_extra_node(self, name: str) -> None:
        last = next(reversed(self._tensors.values()), None) or Tensor(self._first_uid, "in", "FLOAT", (1,), (1,))
        self._tensors.setdefault(last.name, last)
        uid = self._first_uid + len(self._tensors)
        self._tensors[name] = Tensor(uid, name, last.dtype, last.dims, last.strides)
        attributes = OPS["pointwise"].defaults | {"operation": "NEG"}
        self._nodes.append(Node(name, "pointwise", "FLOAT", {"in_0": last.uid}, {"out_0": uid}, attributes))


def _in_dependency_order(steps: Sequence[Step]) -> Iterator[Step]:
    """The steps, with producers first. A pattern that is a cycle fits no graph, and is left as it is."""
    pending = list(steps)
    while pending:
        unmade = {link.slot for step in pending for link in step.outputs}
        step = next((step for step in pending if unmade.isdisjoint(link.slot for link in step.inputs)), pending[0])
        pending.remove(step)
        yield step
