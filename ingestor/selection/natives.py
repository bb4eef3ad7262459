"""The escape hatch: Python functions that descriptors name by symbol.

Register one with `@native("symbol")`, or as an entry point of that name in the group `ukd.natives`.
"""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, Protocol, TypeVar
from weakref import WeakSet

from msgspec import Struct

from ingestor.recipe import Launch
from umd.expr import ANY, Binding, Checker, Interpreter, Metadata
from umd.expr.tree import DEVICE_SLOT, GRAPH_SLOT
from umd.files.errors import UkdError
from umd.graph import Graph
from umd.matching.device import DeviceFacts

if TYPE_CHECKING:
    from importlib.metadata import EntryPoints

Function = TypeVar("Function", bound=Callable[..., Any])


class KeepsVerdicts(Protocol):
    def clear_cache(self) -> None: ...


_registered: dict[str, Callable[..., Any]] = {}
# Their cached verdicts may rest on a symbol that was missing, or was another function.
libraries: WeakSet[KeepsVerdicts] = WeakSet()


class Problem:
    """What native code is given. `problem["$x.dims[0]"]` reads any reference of the pack."""

    def __init__(self, checker: Checker, binding: Binding, kernel: Metadata | None = None) -> None:
        self.graph: Graph = binding[GRAPH_SLOT]
        self.device: DeviceFacts = binding[DEVICE_SLOT]
        self.kernel = kernel or {}
        self._checker = checker
        self._evaluate = Interpreter(binding, kernel)

    def __getitem__(self, reference: str) -> Any:
        return self._evaluate(self._checker.check_alone(reference, ANY))


class Launches(Struct, frozen=True):
    """What a plan builder returns."""

    launches: tuple[Launch, ...]
    workspace_bytes: int = 0
    in_place: frozenset[tuple[int, int]] = frozenset()


def native(symbol: str) -> Callable[[Function], Function]:
    """Registers a graph match, a matcher, a scorer or a plan builder. The descriptor that names it says which."""

    def register(function: Function) -> Function:
        _registered[symbol] = function
        for library in list(libraries):
            library.clear_cache()
        return function

    return register


def is_registered(symbol: str) -> bool:
    return symbol in _registered or symbol in _entry_points().names


def call(symbol: str, *arguments: Any) -> Any:
    try:
        if symbol not in _registered:
            _registered[symbol] = _entry_points()[symbol].load()
        return _registered[symbol](*arguments)
    except Exception as error:
        raise UkdError(f'the native symbol "{symbol}" failed: {type(error).__name__}: {error}') from error


@cache
def _entry_points() -> "EntryPoints":
    from importlib.metadata import entry_points

    return entry_points(group="ukd.natives")
