"""Loops. One over IntArrays becomes a loop of the core; one over a written list of anything else is unrolled."""

from collections.abc import Callable, Mapping, Sequence
from keyword import iskeyword
from typing import Any, NamedTuple

from msgspec.structs import replace

from umd.expr import errors
from umd.expr.calls import items_of, listed
from umd.expr.core import MAX_LOOP_LENGTH
from umd.expr.errors import Fault
from umd.expr.expansion import expand, opened
from umd.expr.fault_log import FaultLog
from umd.expr.operators import OPERATORS
from umd.expr.parsing import CONSTANTS
from umd.expr.tree import Expr, constant, make
from umd.expr.types import ARRAY, BOOL, INT
from umd.files.diagnostics import Place
from umd.files.documents import Expression

MAX_LOOP_DEPTH = 3
MAX_NAMES = 16
MAX_NAMES_DEPTH = 3

_TAKING_TENSORS = ("has_layout", "rank", "shape")


class Local(NamedTuple):
    """What a loop's variable or a parameter stands for, and how many values each reading of it counts as."""

    expr: Expr
    size: int = 1


class Locals(NamedTuple):
    """The names that loops and parameters give, and the number of the core's loops around them."""

    names: Mapping[str, Local] = {}
    loops: int = 0


class _Iterable(NamedTuple):
    """What one variable runs over: a written list's items, an IntArray, or, with neither, the positions."""

    name: str
    items: list[Local] | None = None
    array: Local | None = None


class Loop:
    """One use of `all`, `some`, `none` or `map`. `read` checks an expression among some local names."""

    def __init__(
        self, name: str, outer: Locals, log: FaultLog, read: Callable[[Expression, Place, Locals], Local]
    ) -> None:
        self._name, self._outer, self._log, self._read = name, outer, log, read
        self._sources: list[_Iterable] = []

    def typed(self, written: Sequence[Expression], place: Place) -> Expr:
        """The loop, from what it runs over, its body, and the names of its variables if it has any."""
        is_named = len(written) == 3
        if is_named:
            _check_names(written[2], place / 2)
        shown = self._add_source(written[0], place / 0, written[2] if is_named else "$_", place / 2)
        if not is_named:
            self._sources.append(_Iterable("$_i"))
        if not self._runs_over_ints(written[1], is_named):
            return self._unrolled(written[1], place)
        loop, body = self._rolled(written[1], place / 1)
        target = [replace(constant(None), label=_spelt(written[2]))] if is_named else []
        return replace(loop, sugar=(self._name, (shown, body, *target)))

    def _runs_over_ints(self, body: Expression, is_named: bool) -> bool:
        types = {item.expr.type for source in self._sources for item in source.items or ()}
        if not all(type & INT for type in types):
            return False
        if types <= {INT} or any(source.array for source in self._sources):
            return True
        # The items' type is open, as that of a native symbol is. `$_` is then an Int unless the body says otherwise.
        return not is_named and not _reads_tensor(expand(body))

    def _add_source(self, written: Expression, place: Place, target: Any, target_place: Place) -> Expr:
        """Notes what each name in the target runs over, and gives the whole for printing."""
        written, place = opened(written, place)
        match written:
            case {"zip": arguments} | {"enumerate": arguments} if len(written) == 1:
                (name,) = written
                parts = arguments_of(arguments, place / name)
                if name == "enumerate" and len(parts) != 1:
                    raise Fault(errors.wrong_count(name, 1, 1, len(parts)), place)
                count = 2 if name == "enumerate" else len(parts)
                if not parts or type(target) is not list or len(target) != count:
                    raise Fault(errors.wrong_names(name, count), place if target == "$_" else target_place)
                if name == "enumerate":
                    if type(target[0]) is not str:
                        raise Fault(errors.ONE_NAME, target_place)
                    self._sources.append(_Iterable(target[0]))
                shown = []
                for (part, part_place), names in zip(parts, target[-len(parts) :], strict=True):
                    shown.append(self._add_source(part, part_place, names, target_place))
                return replace(constant(None), sugar=(name, tuple(shown)))
            case _ if type(target) is not str:
                raise Fault(errors.ONE_NAME, target_place)
            case list():
                items = enumerate(written[: MAX_LOOP_LENGTH + 1])
                return self._add_items(target, [self._read(item, place / index, self._outer) for index, item in items])
        array, size = self._read(written, place, self._outer)
        if held := items_of(array):
            return self._add_items(target, [Local(item, 1 if item.label else item.cost) for item in held])
        array = self._log.expect(array, ARRAY, f' for "{self._name}"')
        self._sources.append(_Iterable(target, array=Local(array, size)))
        return array

    def _add_items(self, name: str, items: list[Local]) -> Expr:
        if len(items) > MAX_LOOP_LENGTH:
            raise Fault(errors.long_loop(self._name))
        self._sources.append(_Iterable(name, items))
        return listed([item.expr for item in items])

    def _rolled(self, written: Expression, place: Place) -> tuple[Expr, Expr]:
        """The core's loop, and its body."""
        number = self._outer.loops
        if number == MAX_LOOP_DEPTH:
            raise Fault(f"loops over IntArrays are nested deeper than the limit of {MAX_LOOP_DEPTH}")
        index, arrays, names = make("index", INT, value=number), list[Expr](), dict(self._outer.names)
        for source in self._sources:
            element, size = index, 1
            if array := self._array(source):
                element = make("at", INT, array.expr, index) if arrays else make("item", INT, value=number)
                size = array.size if arrays else 1
                arrays.append(array.expr)
            names[source.name] = Local(replace(element, label=source.name), size)
        items, *others = arrays
        for other in others:  # zip stops with the shortest
            items = make("slice", ARRAY, items, constant(0), make("length", INT, other))
        body = self._body(written, place, Locals(names, number + 1))
        if self._name == "map":
            return make("map", ARRAY, items, body, value=number), body
        loop = make("all", BOOL, items, body if self._name == "all" else make("!", BOOL, body), value=number)
        return make("!", BOOL, loop) if self._name == "some" else loop, body

    def _array(self, source: _Iterable) -> Local | None:
        if source.items is None:
            return source.array
        items = [self._log.expect(item.expr, INT, " in an IntArray") for item in source.items]
        return Local(listed(items), 1 + sum(item.size for item in source.items))

    def _unrolled(self, written: Expression, place: Place) -> Expr:
        if any(source.array for source in self._sources):
            raise Fault(errors.MIXED_ZIP, place / 0)
        parts = []
        for index in range(min(len(source.items) for source in self._sources if source.items is not None)):
            names = {each.name: each.items[index] if each.items else Local(constant(index)) for each in self._sources}
            parts.append(self._body(written, place / 1, Locals({**self._outer.names, **names}, self._outer.loops)))
        if self._name == "map":
            return listed(parts)
        if not parts:
            return constant(self._name != "some")
        joined = make("and" if self._name == "all" else "or", BOOL, *parts) if len(parts) > 1 else parts[0]
        return make("!", BOOL, joined) if self._name == "none" else joined

    def _body(self, written: Expression, place: Place, inner: Locals) -> Expr:
        wanted = OPERATORS[self._name].parameters[1]
        return self._log.expect(self._read(written, place, inner).expr, wanted, f' for "{self._name}"')


def is_local_name(name: object) -> bool:
    """Whether a loop's variable or a parameter can have this name, which infix must be able to spell."""
    return type(name) is str and name.isascii() and name.isidentifier() and not (iskeyword(name) or name in CONSTANTS)


def _check_names(target: Any, place: Place) -> None:
    names = [target]
    for _ in range(MAX_NAMES_DEPTH):
        names = [name for part in names for name in (part[: MAX_NAMES + 1] if type(part) is list else [part])]
    if len(names) > MAX_NAMES or list in map(type, names):
        raise Fault(f"a loop has at most {MAX_NAMES} names, in lists that nest {MAX_NAMES_DEPTH} deep", place)
    for index, name in enumerate(names):
        if not is_local_name(name) or (name != "_" and name in names[:index]):
            raise Fault(errors.bad_local(name), place)


def _spelt(target: Any) -> str:
    if type(target) is str:
        return target
    parts = [part if type(part) is str else f"({_spelt(part)})" for part in target]
    return ", ".join(parts) + "," * (len(parts) == 1)


def arguments_of(written: Expression, place: Place) -> list[tuple[Expression, Place]]:
    """An operation's arguments and their places. A lone one needs no list."""
    if type(written) is not list:
        return [(written, place)]
    return [(each, place / index) for index, each in enumerate(written)]


def _reads_tensor(body: Expression) -> bool:
    """Whether a loop's body treats `$_` as a tensor or a node."""
    if type(body) is dict:
        for name, each in body.items():
            takes_tensors = name in _TAKING_TENSORS or name.startswith("$let.")
            if (takes_tensors and "$_" in (each if type(each) is list else [each])) or _reads_tensor(each):
                return True
    return any(map(_reads_tensor, body)) if type(body) is list else type(body) is str and body.startswith("$_.")
