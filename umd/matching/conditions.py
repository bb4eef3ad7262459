"""Conditions: what must be true whatever an author's criteria say, as core expressions with their causes."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from umd.expr import ARRAY, BOOL, INT, Binding, Decline, Expr, Interpreter, lower_predicate, show
from umd.expr.lowering import Predicate
from umd.expr.tree import GRAPH_SLOT, constant, make, slot
from umd.files.diagnostics import Place
from umd.files.documents import version_pair
from umd.graph import Tensor
from umd.graph.fields import read_field
from umd.lazy import lazy
from umd.matching.format import GRAPH_VERSION, Umd


class Condition(NamedTuple):
    """A test that declines unless it is true. `cause` has a `{}` for each of `shown`, which only messages read."""

    test: Expr
    cause: str
    shown: tuple[Expr, ...] = ()
    place: Place | None = None

    def decline(self, evaluate: Interpreter) -> Decline:
        texts = (value.label if isinstance(value, Tensor) else show(value) for value in map(evaluate, self.shown))
        return Decline(self.cause.format(*texts), str(self.place or ""))


class Conditions(list[Condition]):
    """Conditions in the order in which they are explained."""

    @property
    def tests(self) -> list[Expr]:
        return [condition.test for condition in self]

    @lazy
    def hold(self) -> Predicate:
        return lower_predicate(self.tests)

    def first_unmet(self, binding: Binding) -> Decline | None:
        evaluate = Interpreter(binding)
        return next((condition.decline(evaluate) for condition in self if not evaluate(condition.test)), None)


def graph_conditions(matchers: Sequence[Umd], default_sdk_version: str = "1.0") -> Conditions:
    """The tests of a graph's SDK version and shape overrides. They come before any pattern, and take `[graph]`."""
    stated = [umd.sdk_version or default_sdk_version for umd in matchers] or [default_sdk_version]
    allows_override = bool(matchers) and all(umd.allow_override_shape for umd in matchers)
    return _graph_conditions(*min(map(version_pair, stated)), allows_override)


@cache
def _graph_conditions(major: int, minor: int, allows_override: bool) -> Conditions:
    graph, limit = slot(GRAPH_SLOT), "the matcher states"
    if (major, minor) > GRAPH_VERSION:  # The kernel may handle such a graph, but its criteria would see only a part.
        (major, minor), limit = GRAPH_VERSION, "ukd reads graphs up to"
    needed = tuple(make("at", INT, read_field(graph, "version_floor", ARRAY), constant(index)) for index in (0, 1))
    same_major, older_major = (make(op, BOOL, needed[0], constant(major)) for op in ("==", "<"))
    is_served = make("if", BOOL, same_major, make("<=", BOOL, needed[1], constant(minor)), older_major)
    cause = f"the graph needs sdk_version {{}}.{{}}, and {limit} {major}.{minor}"
    conditions = Conditions([Condition(is_served, cause, needed)])
    if not allows_override:
        cause = "the graph has is_override_shape_enabled, and the matcher lacks allow_override_shape"
        conditions.append(Condition(make("!", BOOL, read_field(graph, "is_override_shape_enabled", BOOL)), cause))
    return conditions
