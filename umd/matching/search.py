"""Finding the ways in which a pattern lies on a graph, by bounded backtracking."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, product
from typing import Any

from umd.expr import Binding, show
from umd.expr.tree import FIRST_PATTERN_SLOT
from umd.files.diagnostics import quoted
from umd.graph import OPS, Graph, Node, Tensor
from umd.lazy import lazy
from umd.matching.device import DeviceFacts
from umd.matching.pattern import Pattern, Step, TailSlots
from umd.matching.tails import NotATail, Tail, read_tail

MAX_STEPS = 100_000
# So much of the cost of the criteria counts as one step.
COST_PER_STEP = 50

SMALL_GRAPH = 16
_UNBOUND: Any = object()
_COMMUTATIONS = {opcode: op.commutes for opcode, op in OPS.items() if op.commutes}


class Search:
    """An iterable of assignments, in graph order. Afterwards, `miss` says why there were none, or no more.

    With `whole`, an assignment must account for every node of the graph and every tensor on their edges.
    `criteria_cost` makes each assignment count for the work that the caller will do on it.
    """

    def __init__(
        self, pattern: Pattern, graph: Graph, device: DeviceFacts | None, *, whole: bool = False, criteria_cost: int = 0
    ) -> None:
        self._pattern, self._graph, self._device, self._whole = pattern, graph, device, whole
        self._steps_left = MAX_STEPS
        self._steps_per_assignment = criteria_cost // COST_PER_STEP
        # The failure that got furthest, as a function that words it and its arguments. Most are never read.
        self._furthest: tuple[float, Callable[..., str], tuple[Any, ...]] = (-1, str, ())
        # Assignments that differ only in the names of a tail's steps share its reading.
        self._tails: dict[tuple[int, ...], Tail | NotATail] = {}

    def __iter__(self) -> Iterator[Binding]:
        unbound = [_UNBOUND] * (len(self._pattern.steps) + len(self._pattern.variables) + bool(self._pattern.tail))
        return self._extend(0, [self._graph, self._device, None, *unbound], ())

    @property
    def is_capped(self) -> bool:
        return self._steps_left <= 0

    @property
    def miss(self) -> str:
        if self.is_capped:
            return f"the search stopped at its limit of {MAX_STEPS:,} steps"
        _, word, arguments = self._furthest
        return word(*arguments)

    def _fail(self, progress: float, word: Callable[..., str], *arguments: Any) -> None:
        if progress > self._furthest[0]:
            self._furthest = progress, word, arguments

    def _extend(self, depth: int, binding: Binding, used: tuple[int, ...]) -> Iterator[Binding]:
        nodes, steps = self._graph.nodes, self._pattern.steps
        if depth == len(steps):
            tail = self._pattern.tail
            if tail and tail.taken:
                if ended := self._with_tail(tail, binding):
                    yield ended
            elif self._whole and len(used) < len(nodes):
                self._fail(depth + len(used), self._uncovered, used)
            else:
                self._steps_left -= self._steps_per_assignment
                if tail or len(used) < depth:
                    binding = [None if each is _UNBOUND else each for each in binding]
                if tail:
                    binding[tail.result] = binding[tail.operand]
                yield binding
            return
        step, opcodes = steps[depth], steps[depth].opcodes
        for index in range(len(nodes)) if len(nodes) <= SMALL_GRAPH else self._nodes_near(step, binding):
            node = nodes[index]
            if self._steps_left <= 0:
                return
            if index in used:
                continue
            if opcodes is None:
                for extended in self._bind_any(step, node, binding):
                    yield from self._extend(depth + 1, extended, (*used, index))
            elif node.op in opcodes:
                if bound := self._bind(step, node, node.inputs, binding):
                    yield from self._extend(depth + 1, bound, (*used, index))
                if (swapped := _commuted(node)) and (bound := self._bind(step, node, swapped, binding)):
                    yield from self._extend(depth + 1, bound, (*used, index))
        if step.bypass is None:
            self._fail(depth, self._no_node, step)
        elif self._steps_left > 0 and (skipped := _skip(step, step.bypass, binding)):
            self._steps_left -= 1
            yield from self._extend(depth + 1, skipped, used)

    def _with_tail(self, slots: TailSlots, binding: Binding) -> Binding | None:
        """The finished binding, if the nodes that are left form a tail."""
        binding, nodes = [None if each is _UNBOUND else each for each in binding], self._graph.nodes
        self._steps_left -= len(nodes)
        if (start := binding[slots.start]) is None:
            self._fail(len(binding) + slots.slot, "${} is absent".format, self._pattern.variable_at(slots.start))
            return None
        outside = [id(binding[slot]) for slot in slots.outside]
        if (tail := self._tails.get(key := (start.uid, *outside))) is None:
            try:
                tail = read_tail(self._graph, start, [i for i, node in enumerate(nodes) if id(node) not in outside])
            except NotATail as fault:
                tail = fault
            self._tails[key] = tail
        if isinstance(tail, NotATail):
            self._fail(len(binding) + slots.slot, '"{}" cannot take the rest of the graph: {}'.format, slots.id, tail)
            return None
        self._steps_left -= self._steps_per_assignment
        binding[slots.slot], binding[slots.result] = tail, tail.result
        return binding

    def _bind(self, step: Step, node: Node, inputs: dict[str, int], binding: Binding) -> Binding | None:
        self._steps_left -= 1
        tensors, outputs = self._graph.tensors, node.outputs
        binding = binding.copy()
        binding[step.slot] = node
        for links, uids in (step.inputs, inputs), (step.outputs, outputs):
            for edge, slot, optional in links:
                tensor = tensors[uids[edge]] if edge in uids else None
                if binding[slot] is _UNBOUND and (optional or tensor is not None):
                    binding[slot] = tensor
                elif binding[slot] is not tensor or (tensor is None and not optional):
                    progress = step.slot - FIRST_PATTERN_SLOT + 0.5
                    self._fail(progress, self._wrong_edge, step, node, edge, tensor, slot, binding[slot])
                    return None
        if self._whole and not (step.edges.issuperset(inputs) and step.edges.issuperset(outputs)):
            unnamed = next(edge for edge in chain(inputs, outputs) if edge not in step.edges)
            self._fail(len(binding) + step.slot, self._unbound_edge, node, unnamed)
            return None
        return binding

    def _bind_any(self, step: Step, node: Node, binding: Binding) -> Iterator[Binding]:
        edges, choices = node.inputs | node.outputs, {}
        for links, uids in (step.inputs, node.inputs), (step.outputs, node.outputs):
            for _, slot, _ in links:
                if slot not in choices:
                    held = [binding[slot].uid] if isinstance(binding[slot], Tensor) else []
                    choices[slot] = dict.fromkeys(uids.values() if binding[slot] is _UNBOUND else held)
                choices[slot] = {uid: None for uid in uids.values() if uid in choices[slot]}
        work = 1 + (len(edges) * len(choices) + len(binding)) // 64
        self._steps_left -= work
        for chosen in product(*choices.values()):
            if self._steps_left <= 0:
                return
            self._steps_left -= work
            if self._whole and (unnamed := [edge for edge, uid in edges.items() if uid not in chosen]):
                self._fail(len(binding) + step.slot, self._unbound_edge, node, unnamed[0])
                continue
            extended = binding.copy()
            extended[step.slot] = node
            for slot, uid in zip(choices, chosen, strict=True):
                extended[slot] = self._graph.tensors[uid]
            yield extended

    def _nodes_near(self, step: Step, binding: Binding) -> Sequence[int]:
        """In a large graph, only the nodes that touch a tensor which is already bound, or else those with the op."""
        for _, slot, _ in (*step.inputs, *step.outputs):
            if binding[slot] is not _UNBOUND and binding[slot] is not None:
                near: Sequence[int] = self._nodes_by_uid[binding[slot].uid]
                break
        else:
            near = range(len(self._graph.nodes))
        self._steps_left -= len(near) // SMALL_GRAPH
        return near

    @lazy
    def _nodes_by_uid(self) -> dict[int, list[int]]:
        touching: dict[int, list[int]] = {}
        for index, node in enumerate(self._graph.nodes):
            for uid in {*node.inputs.values(), *node.outputs.values()}:
                touching.setdefault(uid, []).append(index)
        return touching

    def _no_node(self, step: Step) -> str:
        op = " or ".join(sorted(step.opcodes or ["any op"]))
        if any(step.opcodes is None or node.op in step.opcodes for node in self._graph.nodes):
            return f'no further node of the graph fits "{step.id}" ({op})'
        found = ", ".join(sorted({node.op for node in self._graph.nodes})) or "no nodes"
        return f'the node "{step.id}" needs {op}, and the graph has {found}'

    def _wrong_edge(self, step: Step, node: Node, edge: str, found: Any, slot: int, bound: Any) -> str:
        where = f'as "{step.id}", {show(node)} has {"no tensor" if found is None else show(found)} on its edge {edge}'
        if bound is _UNBOUND:
            return where
        return f"{where}, but ${self._pattern.variable_at(slot)} is {'absent' if bound is None else show(bound)}"

    def _unbound_edge(self, node: Node, edge: str) -> str:
        return f"{show(node)} has a tensor on its edge {edge}, which the pattern does not bind"

    def _uncovered(self, used: tuple[int, ...]) -> str:
        node = next(node for index, node in enumerate(self._graph.nodes) if index not in used)
        return f"the pattern does not cover the {node.op} node {quoted(node.name)}"


def _commuted(node: Node) -> dict[str, int] | None:
    inputs, commutation = node.inputs, _COMMUTATIONS.get(node.op)
    if commutation and node.attributes[commutation.attribute] in commutation.values:
        left, right = commutation.edges
        if left in inputs and right in inputs and inputs[left] != inputs[right]:
            return inputs | {left: inputs[right], right: inputs[left]}
    return None


def _skip(step: Step, bypass: tuple[int, int], binding: Binding) -> Binding | None:
    """The binding with an optional node skipped. Its other operands stay unbound, for later nodes to read."""
    operand, result = binding[bypass[0]], binding[bypass[1]]
    if operand is not result and operand is not _UNBOUND and result is not _UNBOUND:
        return None
    binding = binding.copy()
    for _, slot, _ in step.outputs:
        if binding[slot] is _UNBOUND:
            binding[slot] = None
    passed = result if operand is _UNBOUND else operand
    binding[bypass[0]] = binding[bypass[1]] = None if passed is _UNBOUND else passed
    return binding
