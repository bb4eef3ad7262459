"""The `let` names of a pack as they are written, and the `shape` tests that they and the criteria hold."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from umd.expr.errors import Fault, bad_local
from umd.expr.expansion import expand
from umd.expr.fault_log import MAX_NODES
from umd.expr.loops import is_local_name
from umd.expr.operators import OPERATORS
from umd.expr.parsing import parse
from umd.expr.resolver import Resolver
from umd.expr.tokens import PREFIX
from umd.files.diagnostics import Diagnostic, Place
from umd.files.documents import Expression

# For each loop's variable or parameter, the references that it stands for in turn.
_Meanings = Mapping[str, list[str]]
_LOOPS = frozenset(name for name, operator in OPERATORS.items() if operator.is_loop)
_MOST_FOLLOWED = 64

Origin = tuple[tuple[str, Place], ...]
lets_mentioned = re.compile(r"\$let\.(\w+)").findall


class Let(NamedTuple):
    written: Expression
    place: Place
    parameters: tuple[str, ...]
    # Every name that follows `$let.` in its text.
    mentions: list[str]


class Declarations:
    """The names that are readable before the expression that gives them is checked: `let` names, and axes."""

    def __init__(self, scope: Resolver) -> None:
        self.lets: dict[str, Let] = {}
        self._scope = scope
        self._may_call_shape = self._has_shapes = False
        # Expressions that need more steps than this will be refused for their size.
        self._steps_left = 8 * MAX_NODES

    def add_lets(self, lets: Mapping[str, Expression], place: Place, faults: list[Diagnostic]) -> None:
        for key, written in lets.items():
            name, _, rest = key.removesuffix(")").partition("(")
            text = repr(written)
            let = Let(written, place / key, tuple(rest.replace(",", " ").split()), lets_mentioned(text))
            for index, parameter in enumerate(let.parameters):
                if not is_local_name(parameter) or parameter in let.parameters[:index]:
                    faults.append(place.key(key).error(bad_local(parameter)))
            self._may_call_shape |= bool(let.parameters) and "shape" in text
            first = self.lets.setdefault(name, let)
            if first is not let and (first.parameters, expand(first.written)) != (let.parameters, expand(written)):
                faults.append(place.key(key).error(f"$let.{name} is already defined, at {first.place}"))
        for written in lets.values():
            self.add_shapes(written)

    def add_shapes(self, written: Expression) -> None:
        """Names the axes of each `shape`. Its faults are reported when it is checked."""
        if not self._may_reach_shape(repr(written)):
            return
        groups: list[tuple[list[Expression], _Meanings]] = [([written], {})]
        for pending, meanings in groups:
            for part in pending:
                self._steps_left -= 1
                if self._steps_left < 0:
                    return
                if type(part) is str:
                    if part.startswith(PREFIX) and self._may_reach_shape(part):
                        pending.append(self._plain(part))
                elif type(part) is list:
                    pending += part
                elif type(part) is dict:
                    for name, arguments in part.items():
                        if name == "shape" or name in _LOOPS or name[:1] == "$":
                            groups += self._follow(name, arguments, meanings)
                        else:
                            pending.append(arguments)

    def origin(self, place: Place, mentions: list[str]) -> Origin:
        """An expression's place, and each `let` that it may read with its own. With the scope, they decide its meaning.

        It is empty for one that is in no file or reads very many, and where a `shape` changes the scope.
        """
        if self._has_shapes or not place.document.data:
            return ()
        places, pending = {"": place}, [mentions]
        for names in pending:
            for name in names:
                if name not in places and name in self.lets:
                    places[name] = self.lets[name].place
                    pending.append(self.lets[name].mentions)
            if len(places) > _MOST_FOLLOWED:
                return ()
        return tuple(places.items())

    def _may_reach_shape(self, text: str) -> bool:
        """A quick test, since most expressions hold no `shape`."""
        return "shape" in text or (self._may_call_shape and "$let." in text)

    def _follow(self, name: str, written: Expression, meanings: _Meanings) -> list[tuple[list[Expression], _Meanings]]:
        """The expressions to search next, each group with what its local names stand for."""
        arguments = [*map(self._plain, written if type(written) is list else [written])]
        match arguments:
            case [tensor, list(names)] if name == "shape":
                self._has_shapes = True
                for reference in self._references([tensor], meanings):
                    with suppress(Fault):
                        self._scope.name_axes(reference[1:], names)
                return []
            case [items, body, *target] if name in _LOOPS:
                return [
                    ([items], meanings),
                    ([body], {**meanings, **self._bound(items, *target[:1], meanings=meanings)}),
                ]
        if let := self.lets.get(name.removeprefix("$let.")) if name[:1] == "$" else None:
            given = (self._references([argument], meanings) for argument in arguments)
            return [(arguments, meanings), ([let.written], dict(zip(let.parameters, given, strict=False)))]
        return [(arguments, meanings)]

    def _bound(self, items: Expression, target: Expression = "$_", *, meanings: _Meanings) -> dict[str, list[str]]:
        match self._plain(items), target:
            case _, str():
                return {target: self._references([items], meanings)}
            case {"enumerate": [inner] | inner}, [_, name]:
                return self._bound(inner, name, meanings=meanings)
            case {"zip": list(parts)}, list():
                bound = (self._bound(*pair, meanings=meanings) for pair in zip(parts, target, strict=False))
                return {name: references for each in bound for name, references in each.items()}
        return {}

    def _references(self, items: list[Expression], meanings: _Meanings) -> list[str]:
        """The references that these may stand for, through written lists and the `let` names that hold them."""
        found, pending = [], list(items)
        for item in map(self._plain, pending):
            self._steps_left -= 1
            if self._steps_left < 0:
                break
            match item:
                case list():
                    pending += item
                case str() if item.startswith("$let.") and item[5:] in self.lets:
                    pending.append(self.lets[item[5:]].written)
                case {"var": str(name)}:
                    found += meanings.get(name, [])
                case str():
                    found += meanings.get(item, [item])
        self._steps_left -= len(found)
        return list(dict.fromkeys(found))

    def _plain(self, written: Expression) -> Expression:
        if type(written) is not str or not written.startswith(PREFIX):
            return written
        self._steps_left -= len(written) // 16
        with suppress(Fault):
            return parse(written) if self._steps_left >= 0 else None
        return None
