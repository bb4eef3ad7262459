"""An endless supply of graphs that a rule accepts, each aimed at an edge, and of those that it just declines."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import count, cycle, islice, product
from random import Random
from typing import Any

from umd.expr import Expr
from umd.testing.choices import SIZES, Choice
from umd.testing.climbing import Climber, Goal
from umd.testing.distance import Gap, all_of
from umd.testing.rule import Rule
from umd.testing.space import Case, Space

# How many fruitless steps a search takes: for any graph, for a stated condition, and to mend one changed choice.
PERSISTENT, PATIENT, HASTY = 150, 30, 8

_POOL = 48
_BREAKOUTS, _HEAVIER = 2, 5
_FEW_KERNELS = 4
_DECLINED_IN_AN_AIM = 12
_MENDED_ONE_IN = 4
_WILDNESS = (0.0, 0.5, 1.0, 1.0, 2.0)


class Explorer(Climber):
    """A search for graphs that a rule accepts and that meet `demand`. `nearest` is the best miss so far."""

    def __init__(self, rule: Rule, space: Space, random: Random, demand: Goal = lambda case: Gap()) -> None:
        super().__init__(space, random)
        self.rule, self.demand = rule, demand
        self.nearest: tuple[Case, Gap] | None = None
        self.met: set[int] = set()
        self.pool: list[Case] = []
        # For each choice, an accepted case that has it.
        self._homes: dict[str, Case] = {}
        self._by_kernel: dict[int | None, Case] = {}
        self._weights: dict[Expr, int] = {}

    def reach(self, goal: Goal, attempts: int, pinned: Mapping[str, Any] = {}, patience: int = PATIENT) -> Case | None:
        """A case that meets the goal. Attempts start in turn from a known graph, a random one and the simplest."""
        for attempt in range(attempts):
            if attempt % 3 == 0 and self.pool:
                like = self._by_kernel.get(pinned.get("kernel")) or self.random.choice(self.pool)
                start = self.space.make({**like.values, **pinned}, self.random, like, 0)
            elif attempt and attempt % 3 == 0 and self.nearest:
                start = self.space.make({**self.nearest[0].values, **pinned})
            elif attempt % 3 == 2:
                start = self.space.make(pinned)
            else:
                start = self._fresh(pinned)
            if start and (found := self._settle(start, goal, patience, pinned)):
                return found
        return None

    def to_rule(self, case: Case, condition: Expr | None = None) -> Gap:
        """The gap to the rule's accepting the case."""
        return self.rule.to_accept(case, condition, self._weights)

    def accepted(self, attempts: int, pinned: Mapping[str, Any] = {}) -> Case | None:
        return self.keep(self.reach(self._to_accept, attempts, pinned, PERSISTENT))

    def kernel_pins(self, expr: Expr) -> list[dict[str, int]]:
        """One kernel of each kind that the expression tells apart, if there are few. It may matter for just one."""
        fields, kernels = sorted(expr.kernel_fields), self.space.setting.kernels
        unlike = {tuple(map(kernel.get, fields)): index for index, kernel in enumerate(kernels)}
        return [{"kernel": index} for index in unlike.values()] if 1 < len(unlike) <= _FEW_KERNELS else [{}]

    def sampled(self, goal: Goal, count: int) -> Case | None:
        """A plain random graph that meets the goal. This is for where nothing shows the way, as behind native code."""
        for _ in range(count):
            self.tried += 1
            if (case := self.space.make({}, self.random, wildness=self.random.choice((0, 0.3)))) and not goal(case):
                return self.keep(case)
        return None

    def near_miss(self, clause: Expr, attempts: int) -> Case | None:
        """A graph that this clause alone declines."""
        goal = partial(self.rule.to_miss_only, clause=clause)
        return next(filter(None, (self.reach(goal, attempts, pin) for pin in self.kernel_pins(clause))), None)

    def mend(self, like: Case, pinned: Mapping[str, Any], goal: Goal, patience: int) -> Case | None:
        """Changes some choices of a case, and then others until the goal is met."""
        start = self.space.make({**like.values, **pinned}, self.random, like, 0)
        return start and self._settle(start, goal, patience, pinned)

    def edges(self) -> Iterator[Case | None]:
        """Accepted graphs at each edge in turn, and None for each aim that was missed. Call `accepted` first."""
        aims = [self._on_conditions(), self.afresh(), *[self._on_choices(), self._sweep()] * 3]
        return map(next, cycle(aims))

    def neighbours(self) -> Iterator[Case | None]:
        """Accepted graphs with one choice at an edge, whether or not they are still accepted."""
        swept = ((self._host(name), {name: edge}) for name, edge in self._pins())
        for like, pin in map(next, cycle([swept, self._changes()])):
            yield self.space.make({**like.values, **pin}, self.random, like, 0)

    def at_sizes(self, sizes: Iterable[int]) -> Iterator[Case | None]:
        """Graphs with each axis in turn at each of these sizes, whether or not they are still accepted."""
        names = [name for name, home in self._homes.items() if home.choices[name].options is SIZES]
        for size, name in product(sizes, names):
            like = self._host(name)
            yield self.space.make({**like.values, name: size}, self.random, like, 0)

    def _to_accept(self, case: Case, condition: Expr | None = None) -> Gap:
        return all_of([self.to_rule(case, condition), self.demand(case)])

    def _changed(self, like: Case, pin: Mapping[str, Any], patience: int) -> Case | None:
        """An accepted case with the pin. Where nothing is to be mended, the gap of a declined one is not measured."""
        return self.mend(like, pin, self._to_accept if patience else self._to_accept_at_once, patience)

    def _to_accept_at_once(self, case: Case) -> Gap:
        is_accepted, gap = self.rule.accepts(case), self.demand(case)
        return gap if is_accepted else Gap(math.inf)

    def _fresh(self, pinned: Mapping[str, Any]) -> Case | None:
        return self.space.make(pinned, self.random, wildness=self.random.choice(_WILDNESS))

    def _settle(self, start: Case, goal: Goal, patience: int, pinned: Mapping[str, Any]) -> Case | None:
        case, gap = self.climb(start, goal, patience, pinned)
        if gap and not self._homes and (not self.nearest or gap.distance < self.nearest[1].distance):
            self.nearest = case, gap
        if gap and patience > PATIENT:
            case, gap = self._break_out(case, gap, goal, patience, pinned)
        return None if gap else case

    def _break_out(
        self, case: Case, gap: Gap, goal: Goal, patience: int, pinned: Mapping[str, Any]
    ) -> tuple[Case, Gap]:
        """Climbs on with more weight on the clauses that still fail, since mending one may break several others."""
        for _ in range(_BREAKOUTS):
            if not gap or not (failures := self.rule.failures(case)):
                break
            self._weights |= {clause: _HEAVIER * self._weights.get(clause, 1) for clause in failures}
            case, gap = self.climb(case, goal, patience, pinned)
        self._weights = {}
        return case, gap

    def keep(self, case: Case | None) -> Case | None:
        if case is None or (self.pool and (case.is_empty or case.defects)):
            return case
        if binding := self.rule.accepted_binding(case):
            self.met.update(self.rule.conditions_met(binding, case.kernel))
        self._by_kernel.setdefault(case.choices["kernel"].value, case)
        # Oddities would pile up if every case bred, until no graph was plain enough for a fast path.
        if len(self.pool) < 4 or not self._homes.keys() >= case.choices.keys() or self.random.random() < 0.25:
            self._homes.update(dict.fromkeys(case.choices, case))
            if len(self.pool) == _POOL:
                self.pool.pop(self.random.randrange(_POOL))
            self.pool.append(case)
        return case

    def afresh(self) -> Iterator[Case | None]:
        """Accepted graphs that owe nothing to earlier ones."""
        while True:
            start = self._fresh({})
            yield self.keep(start and self._settle(start, self._to_accept, PATIENT, {}))

    def _on_conditions(self) -> Iterator[Case | None]:
        """Graphs aimed at the rule's conditions, unmet ones first. One that cannot be met is tried less and less."""
        conditions = self.rule.conditions
        order, failures = list(range(len(conditions))), [0] * len(conditions)
        for round in count(1):
            self.random.shuffle(order)
            for index in order:
                if (round == 1 and index in self.met) or round % 2 ** failures[index]:
                    continue
                goal = partial(self._to_accept, condition=conditions[index])
                pins = self.kernel_pins(conditions[index]) if index not in self.met else [{}]
                tries = (self.reach(goal, 1 if round == 1 else 3, pin, PATIENT // 2) for pin in pins)
                case = self.keep(next(filter(None, tries), None))
                failures[index] += index not in self.met
                yield case
            yield None

    def _on_choices(self) -> Iterator[Case | None]:
        """Graphs with one choice changed, and then mended. What could not be mended is tried less often."""
        failures = Counter[tuple[Any, ...]]()
        for like, pin in self._changes():
            key = tuple(pin.items())
            case = self._changed(like, pin, 0 if failures[key] % _MENDED_ONE_IN else HASTY)
            failures[key] = 0 if case else failures[key] + 1
            yield self.keep(case)

    def _sweep(self) -> Iterator[Case | None]:
        """Graphs with one choice at an edge. Little is mended, so the many that are declined cost little."""
        declined = set()
        for index, (name, edge) in enumerate(self._pins(), 1):
            patience = HASTY if name == "graph.dtype" else 0
            is_promising = self._goes_first(name, edge) and (name, edge) not in declined
            hosts = dict.fromkeys(self._host(name) for _ in range(4 if is_promising else 1))
            case = next(filter(None, (self._changed(host, {name: edge}, patience) for host in hosts)), None)
            if not case:
                declined.add((name, edge))
            if case or index % _DECLINED_IN_AN_AIM == 0:
                yield case

    def _pins(self) -> Iterator[tuple[str, Any]]:
        """The edges of every choice, over and over. A choice joins as soon as a graph has it."""
        pins: list[tuple[str, Any]] = []
        listed = 0
        while True:
            listed = listed if pins else 0
            if listed < len(self._homes):
                choices = [home.choices[name] for name, home in islice(self._homes.items(), listed, None)]
                pins += [(choice.name, edge) for choice in choices for edge in self._swept_edges(choice)]
                listed = len(self._homes)
                self.random.shuffle(pins)
                pins.sort(key=lambda pin: self._goes_first(*pin))
            yield pins.pop()

    def _swept_edges(self, choice: Choice) -> list[Any]:
        return [0, 1] if choice.options is SIZES else self.space.constants.edges(choice)[1:]

    def _goes_first(self, name: str, value: Any) -> bool:
        """Whether an edge is a type, a mode or a size. These are few, and overlooking one makes many graphs wrong."""
        return self._homes[name].choices[name].options is SIZES or (isinstance(value, str) and "compute" not in name)

    def _host(self, name: str) -> Case:
        """An accepted case that has the choice. Axes of size 1 hide most faults, so it likely has few."""
        hosts = [case for case in self.random.choices(self.pool, k=3) if name in case.choices]
        return max(hosts, key=lambda case: case.long_axes, default=self._homes[name])

    def _changes(self) -> Iterator[tuple[Case, dict[str, Any]]]:
        """Each choice in turn, at the next of its edges each time round."""
        turns: dict[str, int] = {}
        while self._homes:
            for name in self.random.sample(list(self._homes), len(self._homes)):
                like = self._host(name)
                choice = like.choices[name]
                if edges := [edge for edge in self.space.constants.edges(choice) if edge != choice.value]:
                    turn = turns[name] = turns.get(name, self.random.randrange(len(edges))) + 1
                    yield like, {name: edges[turn % len(edges)]}
