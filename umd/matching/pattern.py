"""A pattern of op nodes: its format, its checks, and reading several as one."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Literal, NamedTuple, get_args

from msgspec import Meta, Struct

from umd.expr.tree import FIRST_PATTERN_SLOT
from umd.files.diagnostics import Diagnostic, Place, quoted
from umd.files.documents import Identifier, Strict
from umd.files.errors import did_you_mean
from umd.graph import OPS
from umd.graph.registry import OPS_BY_SPELLING
from umd.graph.spec import Attribute, Edge
from umd.matching.scope import RESERVED, NodeVariable, Scope, Variable
from umd.matching.tails import MAX_TAIL_STEPS

MAX_NODES = 32
MAX_EDGES = 64

Edges = Annotated[dict[str, str], Meta(max_length=MAX_EDGES)]
Side = Literal["operands", "results"]


class OneOf(Strict):
    one_of: Annotated[list[str], Meta(min_length=1, max_length=64)]


class OpNode(Strict, tag_field="kind", tag="op"):
    id: Identifier
    op: str | OneOf
    operands: Edges = {}  # noqa: RUF012
    results: Edges = {}  # noqa: RUF012
    optional: bool = False


class TailNode(Strict, tag_field="kind", tag="tail"):
    """Every node that the rest of the pattern leaves, as elementwise steps from `operand` to `result`."""

    id: Identifier
    operand: str
    result: str
    # An earlier value at which the steps begin. The pattern's nodes between it and the operand are then steps too.
    start: str | None = None


PatternNodes = Annotated[list[OpNode | TailNode], Meta(min_length=1, max_length=MAX_NODES)]


class Link(NamedTuple):
    """An edge of a pattern node, and the slot of the variable that it binds."""

    edge: str
    slot: int
    optional: bool


class Step(Struct, frozen=True):
    """One pattern node. `opcodes` is None for "any". A skipped node gives its two `bypass` slots one tensor."""

    id: str
    slot: int
    opcodes: frozenset[str] | None
    inputs: tuple[Link, ...]
    outputs: tuple[Link, ...]
    edges: frozenset[str]
    bypass: tuple[int, int] | None


class TailSlots(Struct, frozen=True):
    """A pattern's tail. One that is not `taken` is always skipped, and its result is then its operand."""

    id: str
    slot: int
    start: int
    operand: int
    result: int
    # The slots of the nodes that are not among its steps.
    outside: tuple[int, ...]
    taken: bool


class Pattern(Struct, frozen=True, cache_hash=True):
    """A checked pattern. `variables` names the tensor slots, which follow the steps' own. A tail has the last slot."""

    steps: tuple[Step, ...] = ()
    variables: tuple[str, ...] = ()
    tail: TailSlots | None = None
    # The most nodes that it can cover.
    most_nodes: int = 0

    def variable_at(self, slot: int) -> str:
        return self.variables[slot - FIRST_PATTERN_SLOT - len(self.steps)]


@dataclass
class _Merged:
    place: Place
    opcodes: frozenset[str] | None
    optional: bool
    # (edge, variable, optional), without repeats and in the order written.
    operands: dict[tuple[str, str, bool], None] = field(default_factory=dict)
    results: dict[tuple[str, str, bool], None] = field(default_factory=dict)


class PatternBuilder:
    """A reader of several patterns as one, in which an id is always one node and a variable always one tensor."""

    def __init__(self, faults: list[Diagnostic]) -> None:
        self._faults = faults
        self._nodes: dict[str, _Merged] = {}
        self._variables: dict[str, Place] = {}
        self._producers: dict[str, tuple[str, str]] = {}
        self._tail: tuple[TailNode, Place] | None = None

    def add(self, nodes: Sequence[OpNode | TailNode], place: Place) -> None:
        if isinstance(first := nodes[0], TailNode):
            self._refuse(place / 0 / "kind", "the first node cannot be a tail; the search starts from its op")
            return
        if first.op == "any":
            self._refuse(place / 0 / "op", 'the first node cannot be "any"; the search starts from its op')
        if first.optional:
            self._refuse(place / 0 / "optional", "the first node cannot be optional")
        for index, node in enumerate(nodes):
            if any(node.id == earlier.id for earlier in nodes[:index]):
                self._refuse(place / index / "id", f'the node id "{node.id}" is repeated')
            elif isinstance(node, OpNode):
                self._add_node(node, place / index)
            elif self._tail is None:
                self._tail = node, place / index
            elif node != self._tail[0]:
                self._refuse(place / index, f"a pattern has one tail, and there is another at {self._tail[1]}")

    def build(self, takes_tail: bool = True) -> tuple[Pattern, Scope]:
        """The pattern and its names. Without `takes_tail`, a tail is always skipped."""
        ids = [(id, node.place / "id") for id, node in self._nodes.items()]
        ends = self._tail_variables(*self._tail) if self._tail else []
        if self._tail:
            ids.append((self._tail[0].id, self._tail[1] / "id"))
        for name, place in [*self._variables.items(), *ids]:
            if name in RESERVED:
                self._refuse(place, f'"{name}" is reserved, and cannot name a node or a variable')
        for name in sorted(self._variables.keys() & dict(ids).keys()):
            self._refuse(self._variables[name], f'"{name}" names both a node and a variable')
        if len(self._nodes) > MAX_NODES:
            last = list(self._nodes.values())[-1]
            self._refuse(last.place, f"together, the patterns have more than the limit of {MAX_NODES} nodes")
        slots = {name: slot for slot, name in enumerate(self._variables, FIRST_PATTERN_SLOT + len(self._nodes))}
        steps: list[Step] = []
        for id, node in self._nodes.items():
            inputs, outputs = (
                tuple(Link(edge, slots[name], optional) for edge, name, optional in links)
                for links in (node.operands, node.results)
            )
            bypass = self._bypass(node, inputs, outputs, steps) if node.optional and steps else None
            edges = frozenset(link.edge for link in inputs + outputs)
            steps.append(Step(id, FIRST_PATTERN_SLOT + len(steps), node.opcodes, inputs, outputs, edges, bypass))
        always = {link.slot for step in steps if not step.bypass for link in _links([step]) if not link.optional}
        nodes = {step.id: _node_variable(step) for step in steps}
        tail, most_nodes = None, len(steps)
        if self._tail and ends:
            tail = self._tail_slots(*self._tail, steps, [slots[name] for name in ends], takes_tail)
            nodes[tail.id] = NodeVariable(tail.slot, {}, is_tail=True)
            always |= {tail.result} if tail.operand in always else set()
            most_nodes = max(most_nodes, len(tail.outside) + MAX_TAIL_STEPS * takes_tail)
        tensors = {name: Variable(slot, slot not in always) for name, slot in slots.items()}
        return Pattern(tuple(steps), tuple(slots), tail, most_nodes), Scope(tensors, nodes)

    def _tail_variables(self, tail: TailNode, place: Place) -> list[str]:
        """The names of the tail's start, operand and result, or none if one is faulty."""
        names = []
        for key, written in {"start": tail.start, "operand": tail.operand, "result": tail.result}.items():
            if written is None:
                continue
            if not re.fullmatch(r"\$[A-Za-z_]\w*", written, re.ASCII):
                self._refuse(place / key, f'expected a variable such as "$x", found {quoted(written)}')
            elif key != "result" and written[1:] not in self._producers:
                self._refuse(place / key, f"{written} is not a result of another node")
            else:
                names.append(written[1:])
        if tail.id in self._nodes:
            self._refuse(place / "id", f'the node id "{tail.id}" is repeated')
        if len(names) < 2 + (tail.start is not None):
            return []
        if other := self._variables.get(names[-1]):
            cause = f"{tail.result} is the result of the tail at {place}, and no other node may bind it"
            self._refuse(other, f"{cause}; the value before the tail is {tail.operand}")
        self._variables[names[-1]] = place / "result"
        return [names[0], *names[-2:]]

    def _tail_slots(self, tail: TailNode, place: Place, steps: list[Step], ends: list[int], taken: bool) -> TailSlots:
        start, operand, result = ends
        values, outside = {start}, steps
        while inside := [step for step in outside if any(link.slot in values for link in step.inputs)]:
            values |= {link.slot for step in inside for link in step.outputs}
            outside = [step for step in outside if step not in inside]
        if operand not in values:
            self._refuse(place / "start", f"{tail.operand} does not follow from {tail.start}")
        slot = FIRST_PATTERN_SLOT + len(steps) + len(self._variables)
        apart = outside if start != operand else steps
        return TailSlots(tail.id, slot, start, operand, result, tuple(step.slot for step in apart), taken)

    def _refuse(self, place: Place, cause: str) -> None:
        self._faults.append(place.error(cause))

    def _add_node(self, node: OpNode, place: Place) -> None:
        opcodes = self._opcodes(node.op, place / "op")
        merged = self._nodes.setdefault(node.id, _Merged(place, opcodes, node.optional))
        merged.optional &= node.optional
        if opcodes and merged.opcodes and not opcodes & merged.opcodes:
            self._refuse(place / "op", f'the node "{node.id}" has another op at {merged.place}')
        elif opcodes is not None:
            merged.opcodes = opcodes & (merged.opcodes or opcodes)
        for side in get_args(Side):
            for edge, written in getattr(node, side).items():
                variable = re.fullmatch(r"\$([A-Za-z_]\w*)(\??)", written, re.ASCII)
                if not variable:
                    self._refuse(place / side / edge, f'expected a variable such as "$x", found {quoted(written)}')
                    continue
                name, optional = variable[1], bool(variable[2])
                self._check_edge(opcodes, side, edge, name, optional, place / side)
                self._variables.setdefault(name, place / side / edge)
                getattr(merged, side)[edge, name, optional] = None
                if side == "results" and self._producers.setdefault(name, (node.id, edge)) != (node.id, edge):
                    self._refuse(place / side / edge, f'${name} is already a result of "{self._producers[name][0]}"')

    def _opcodes(self, op: str | OneOf, place: Place) -> frozenset[str] | None:
        if op == "any":
            return None
        names = [op] if isinstance(op, str) else op.one_of
        for index, name in enumerate(names):
            if name not in OPS_BY_SPELLING:
                hint = did_you_mean(name, OPS_BY_SPELLING) or "; `ukd ops` lists them"
                self._refuse(place if name is op else place / "one_of" / index, f"{quoted(name)} is not an op{hint}")
        return frozenset(OPS_BY_SPELLING[name].opcode for name in names if name in OPS_BY_SPELLING)

    def _check_edge(
        self, opcodes: frozenset[str] | None, side: Side, edge: str, name: str, optional: bool, place: Place
    ) -> None:
        if opcodes is None and optional:
            self._refuse(place / edge, f'the edges of "any" are matched by membership; write "${name}"')
        if not opcodes:
            return
        offered = [_edges(opcode, side) for opcode in sorted(opcodes)]
        shared = [each for each in offered[0] if all(each in edges for edges in offered)]
        generic = re.sub(r"\[(0|[1-9][0-9]*)\]$", "[i]", edge)
        if generic not in shared or edge.endswith("[i]"):
            hint = did_you_mean(edge, shared) or f"; it has {', '.join(shared) or 'none'}"
            self._refuse(place.key(edge), f"{' or '.join(sorted(opcodes))} has no {side[:-1]} {quoted(edge)}{hint}")
        elif optional != any(edges[generic].optional or edges[generic].vector for edges in offered):
            kind, mark = ("required", "") if optional else ("optional", "?")
            self._refuse(place / edge, f'the edge "{edge}" is {kind}; write "${name}{mark}"')

    def _bypass(
        self, node: _Merged, inputs: Sequence[Link], outputs: Sequence[Link], earlier: list[Step]
    ) -> tuple[int, int] | None:
        """The slots that a skipped node joins: its first operand that connects to an earlier node, and its result."""
        bound = {link.slot for link in _links(earlier)}
        inputs, outputs = (_in_op_order(links, node.opcodes) for links in (inputs, outputs))
        for operand in inputs if outputs else ():
            if operand.slot in bound or outputs[0].slot in bound:
                return operand.slot, outputs[0].slot
        cause = "an optional node needs an operand and a result, one of them shared with an earlier node"
        self._refuse(node.place / "optional", cause)
        return None


def _node_variable(step: Step) -> NodeVariable:
    return NodeVariable(step.slot, _shared_attributes(step.opcodes), is_faulty=step.opcodes == frozenset())


def _links(steps: Iterable[Step]) -> list[Link]:
    return [link for step in steps for link in (*step.inputs, *step.outputs)]


def _in_op_order(links: Sequence[Link], opcodes: frozenset[str] | None) -> list[Link]:
    """The links in the order of the op's edges, so that sorting a file's keys changes nothing."""
    edges = [*OPS[min(opcodes)].inputs, *OPS[min(opcodes)].outputs] if opcodes else []
    return sorted(links, key=lambda link: (edges.index(link.edge) if link.edge in edges else len(edges), link.edge))


@cache
def _edges(opcode: str, side: Side) -> dict[str, Edge]:
    edges = OPS[opcode].inputs if side == "operands" else OPS[opcode].outputs
    return {f"{name}[i]" if edge.vector else name: edge for name, edge in edges.items()}


@cache
def _shared_attributes(opcodes: frozenset[str] | None) -> dict[str, Attribute]:
    if not opcodes:
        return {}
    first, *others = (OPS[opcode].attributes for opcode in sorted(opcodes))
    shared = {}
    for name, attribute in first.items():
        versions = [attribute, *(each[name] for each in others if name in each)]
        if len(versions) == len(opcodes) and len({(each.kind, each.enum) for each in versions}) == 1:
            shared[name] = max(versions, key=lambda each: each.optional)
    return shared
