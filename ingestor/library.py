"""The way in: descriptor folders, and selecting and planning from them."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ingestor.backends import find_device, find_target
from ingestor.bounded import remember
from ingestor.loading.engine import Engine
from ingestor.loading.files import Root
from ingestor.loading.linker import Linked, link
from ingestor.loading.packages import built_in_folder, offered_folders
from ingestor.selection import natives
from ingestor.selection.catalog import EngineOrder, PackIndex, Selection
from ingestor.selection.filtering import Query
from umd.files.diagnostics import Diagnostic, quoted
from umd.files.errors import UkdError, did_you_mean
from umd.graph import Graph
from umd.graph.numbers import plain_values

if TYPE_CHECKING:
    from ingestor.runtime.plan import Plan

StrPath = str | os.PathLike[str]


def default_roots(builtin: bool = True) -> list[StrPath]:
    """What comes after the caller's own roots: `UKD_PATH`, installed packages, then the built-in engines."""
    roots: list[StrPath] = [path for path in os.environ.get("UKD_PATH", "").split(os.pathsep) if path]
    roots += offered_folders()
    return [*roots, str(built_in_folder())] if builtin else roots


class Library:
    """The engines under some folders. It is safe to share between threads.

    `trusted` lets a `custom_library` heuristic in those folders run its own machine code.
    `cache_size` is how many selections are remembered.
    `allow` names the relaxations that are allowed in a call that does not give its own.
    """

    def __init__(
        self,
        *roots: StrPath,
        builtin: bool = True,
        device: str | None = None,
        trusted: bool = False,
        cache_size: int = 1024,
        allow: Collection[str] = (),
    ) -> None:
        self.roots, self._absolute_roots = roots, list(map(os.path.abspath, roots))
        self.builtin, self.device, self.trusted = builtin, device, trusted
        self._paths = [*roots, *default_roots(builtin)]
        self._cache_size = cache_size
        self._cache: dict[Any, Selection] = {}
        # The first selection for each structure, which graphs with other names and uids then share.
        self._by_structure: dict[Any, Selection] = {}
        self.reload()
        self.allow = self.checked_relaxations(allow)
        natives.libraries.add(self)

    def __getstate__(self) -> tuple[Any, ...]:
        return self._absolute_roots, self.builtin, self.device, self.trusted, self._cache_size, self.allow

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        """Loads the folders again, as they are now."""
        roots, builtin, device, trusted, cache_size, allow = state
        Library.__init__(
            self, *roots, builtin=builtin, device=device, trusted=trusted, cache_size=cache_size, allow=allow
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Library":
        """A library that shares what this one has loaded, which never changes, until either is reloaded."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin.clear_cache()
        natives.libraries.add(twin)
        return twin

    def reload(self) -> None:
        """Picks up added, changed and removed files. Selections and plans made before keep working."""
        roots = [Root.at(path, rank) for rank, path in enumerate(self._paths)]
        disabled = [word for word in map(str.strip, os.environ.get("UKD_DISABLE", "").split(",")) if word]
        built_in = roots[-1] if self.builtin else None
        self._loaded: tuple[Linked, dict[str, PackIndex]] = link(roots, disabled, self.trusted, built_in), {}
        self.clear_cache()

    def clear_cache(self) -> None:
        # New dicts, so that a selection which is under way cannot leave a stale verdict in them.
        self._cache, self._by_structure = {}, {}

    @property
    def engines(self) -> Sequence[Engine]:
        return self._loaded[0].engines

    @property
    def diagnostics(self) -> Sequence[Diagnostic]:
        """What was found while loading. Each error quarantined a kernel, a pack or an engine."""
        return self._loaded[0].diagnostics

    def engine(self, name_or_id: str | int) -> Engine:
        for engine in self.engines:
            if name_or_id in (engine.name, engine.id):
                return engine
        hint = did_you_mean(str(name_or_id), (engine.name for engine in self.engines))
        raise UkdError(f"no engine {quoted(name_or_id)} is loaded{hint}")

    def checked_relaxations(self, allow: Collection[str]) -> frozenset[str]:
        """The names as a set. Raises UkdError for one that no pack states."""
        names = _names(allow)
        known = {name for engine in self.engines for pack in engine.sound_packs for name in pack.relaxations}
        for name in sorted(map(str, names - known)):
            hint = did_you_mean(name, known) or f"; the relaxations are {', '.join(sorted(known)) or 'none'}"
            raise UkdError(f"no pack has a relaxation {quoted(name)}{hint}")
        return names

    def select(
        self,
        graph: Graph | bytes,
        device: str | None = None,
        knobs: Mapping[str, Any] | None = None,
        engine: str | int | None = None,
        max_workspace: int | None = None,
        order: EngineOrder | None = None,
        allow: Collection[str] | None = None,
    ) -> Selection:
        """Ranks the kernels that apply. It compiles nothing, and `device` may be a target such as gfx942.

        `engine` comes first if it applies. The others are ordered by `estimate`, or by their top kernel's `score`.
        A pack is left out unless each of its relaxations is in `allow`, or is the value of one of `knobs`.
        """
        key: Any = graph
        if device or knobs or engine or order or max_workspace is not None or allow is not None:
            knobs = plain_values(knobs) if knobs else None
            key = graph, device, repr(knobs), engine, max_workspace, order, None if allow is None else _names(allow)
        cache = self._cache
        try:
            return cache[key]
        except KeyError:
            pass
        knobs = self._checked(knobs) if knobs else {}
        allow = self.allow if allow is None else self.checked_relaxations(allow)
        if order not in (None, "estimate", "score"):
            raise UkdError(f'engines are ordered by "estimate" or by "score", not by {quoted(order)}')
        if not isinstance(graph, Graph | bytes | memoryview):
            raise TypeError(f"expected a Graph, from Graph.load() or a builder's build(), not {type(graph).__name__}")
        target = find_target(device or self.device)
        query = Query(
            graph if isinstance(graph, Graph) else Graph.from_bytes(graph), target, knobs, max_workspace, allow
        )
        selection = self._select(query, None if engine is None else self.engine(engine).name, order or "estimate")
        return remember(cache, key, selection, self._cache_size) if self._cache_size else selection

    def plan(
        self,
        graph: Graph | bytes,
        device: str | None = None,
        knobs: Mapping[str, Any] | None = None,
        engine: str | int | None = None,
        max_workspace: int | None = None,
        order: EngineOrder | None = None,
        measure: int = 0,
        allow: Collection[str] | None = None,
    ) -> "Plan":
        """Compiles and loads the best kernel. Raises NoKernelError, with the reasons, if none applies.

        With `measure`, that many of the top kernels are checked and timed, and the winner is remembered on disk.
        """
        from ingestor.runtime.plan import Plan

        where = find_device(device or self.device)
        selection = self.select(graph, device, knobs, engine, max_workspace, order, allow)
        if measure and selection:
            from ingestor.trial.winners import fastest

            return Plan(fastest(selection.candidates, measure, where).recipe(), where)
        return Plan(selection.best.recipe(), where)

    def _select(self, query: Query, preferred: str | None, order: EngineOrder) -> Selection:
        (linked, indexes), arch = self._loaded, query.target.arch
        if arch not in indexes:
            indexes[arch] = PackIndex(linked.engines, arch)
        if not self._cache_size:
            return indexes[arch].select(query, preferred, order)
        by_structure, shapes = self._by_structure, frozenset([tensor.dims for tensor in query.graph.tensors.values()])
        key: tuple[Any, ...] = linked, shapes, query.target, repr(query.knobs), query.max_workspace, query.allow
        # The whole structure takes long to compare, so that waits until the same shapes come again.
        if (earlier := by_structure.get(key)) is not None and earlier.query.structure != query.structure:
            key += (query.structure,)
            earlier = by_structure.get(key)
        selection = indexes[arch].select(query, preferred, order, earlier)
        if earlier is None:
            remember(by_structure, key, selection, self._cache_size)
        return selection

    def _checked(self, knobs: Mapping[str, Any]) -> Mapping[str, Any]:
        known = {name for engine in self.engines for name in engine.knob_names}
        for name, value in knobs.items():
            if name not in known:
                hint = did_you_mean(name, known) or f"; the knobs are {', '.join(sorted(known)) or 'none'}"
                raise UkdError(f"no engine has a knob {quoted(name)}{hint}")
            for knob in (engine.runtime_knobs[name] for engine in self.engines if name in engine.runtime_knobs):
                low, high = knob.range
                if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
                    raise UkdError(f'the knob "{name}" takes a number from {low:g} to {high:g}, not {quoted(value)}')
        return knobs


def _names(allow: Collection[str]) -> frozenset[str]:
    """The names as a set. A bare string is one name."""
    return frozenset([allow] if isinstance(allow, str) else allow)
