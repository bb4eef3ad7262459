"""One matcher on its own."""

import json
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from umd.expr import ANY, Binding, Checker, Decline, Interpreter, Metadata, lower_predicate, references
from umd.expr.lowering import Predicate
from umd.files import documents
from umd.files.diagnostics import DescriptorError, Diagnostic, Document, Place, has_errors
from umd.files.errors import UkdError
from umd.graph import Graph
from umd.graph.fields import TENSOR_FIELDS
from umd.graph.numbers import plain_values
from umd.lazy import lazy
from umd.matching.conditions import graph_conditions
from umd.matching.criteria import check_criteria, criteria_cost, nearest_miss
from umd.matching.device import DeviceFacts
from umd.matching.format import Umd
from umd.matching.pattern import PatternBuilder
from umd.matching.search import Search


class Matcher:
    """A checked UMD. `symbols` are the references that it reads; `kernel_fields`, the `$kernel` fields among them."""

    def __init__(self, umd: Umd, place: Place, faults: list[Diagnostic]) -> None:
        builder = PatternBuilder(faults)
        if umd.nodes:
            builder.add(umd.nodes, place / "nodes")
        self.descriptor, self.place, self.diagnostics = umd, place, faults
        self.pattern, self.scope = builder.build()
        self.scope.is_open = not umd.nodes
        self._checker = Checker(self.scope, faults)
        (self.clauses,) = check_criteria(self._checker, [(umd, place)])
        self.lets = self._checker.lets()
        self.graph_conditions = graph_conditions([umd])
        self._cost = criteria_cost(self.clauses, self.lets)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Reads a file. Raises DescriptorError, with every fault in the file."""
        return cls._from_document(documents.read(path))

    @classmethod
    def from_json(cls, source: str | Mapping[str, Any]) -> Self:
        text = source if isinstance(source, str) else json.dumps(source, indent=1)
        return cls._from_document(Document("<matcher>", text.encode(errors="surrogatepass")))

    @classmethod
    def _from_document(cls, document: Document) -> Self:
        faults: list[Diagnostic] = []
        umd = documents.decode(documents.parse(document), Umd, Place(document), faults)
        matcher = cls(umd, Place(document), faults) if umd else None
        if matcher is None or has_errors(faults):
            raise DescriptorError(faults)
        return matcher

    @property
    def name(self) -> str:
        return self.descriptor.name

    @lazy
    def symbols(self) -> frozenset[str]:
        return frozenset(references(self.clauses)) - {"$_", "$_i"}

    @lazy
    def kernel_fields(self) -> frozenset[str]:
        return frozenset().union(*(clause.kernel_fields for clause in self.clauses))

    @lazy
    def predicate(self) -> Predicate:
        """The criteria as one Python function, of a binding and a kernel's metadata."""
        return lower_predicate(self.clauses)

    def match(self, graph: Graph, kernel: Metadata | None = None, device: DeviceFacts | None = None) -> "Match":
        if self.descriptor.match_symbol:
            raise UkdError(f"{self.place.document.file}: a native matcher runs only in its pack; use `ukd select`")
        kernel = plain_values(kernel) if kernel else {}
        if self.graph_conditions.hold([graph], kernel):
            for binding in Search(self.pattern, graph, device, criteria_cost=self._cost):
                if self.predicate(binding, kernel):
                    return Match(self, graph, kernel, device, binding)
        return Match(self, graph, kernel, device, None)

    def _explain(self, graph: Graph, kernel: Metadata, device: DeviceFacts | None) -> Decline:
        if refusal := self.graph_conditions.first_unmet([graph]):
            return refusal
        search = Search(self.pattern, graph, device, criteria_cost=self._cost)
        assignments = iter(search)
        miss = nearest_miss(self.clauses, assignments, kernel)
        deque(assignments, maxlen=0)  # to learn whether the search reaches its end
        return miss if miss and not search.is_capped else Decline(search.miss, str(self.place / "nodes"))


class Match:
    """A verdict, which is falsy when declined. `match["$x.dims[0]"]` reads any reference of an accepted one."""

    def __init__(
        self, matcher: Matcher, graph: Graph, kernel: Metadata, device: DeviceFacts | None, binding: Binding | None
    ) -> None:
        self._matcher, self._graph, self._kernel, self._device = matcher, graph, kernel, device
        self.binding = binding

    def __bool__(self) -> bool:
        return self.binding is not None

    def __repr__(self) -> str:
        return "<matched>" if self else f"<declined: {self.reason}>"

    def __getitem__(self, reference: str) -> Any:
        """The value of a reference, or None where it is unknown."""
        if self.binding is None:
            raise UkdError(f"nothing is bound, as the matcher declined: {self.reason}")
        expr = self._matcher._checker.check_alone("$" + reference.removeprefix("$"), ANY)
        return Interpreter(self.binding, self._kernel)(expr)

    @lazy
    def decline(self) -> Decline | None:
        return None if self else self._matcher._explain(self._graph, self._kernel, self._device)

    @property
    def reason(self) -> str | None:
        return str(self.decline) if self.decline else None

    @lazy
    def bindings(self) -> dict[str, Any]:
        """Every known value that the match gives a name, without the `$`."""
        scope = self._matcher.scope
        fields = [field for field in TENSOR_FIELDS if field != "present"]
        names = [
            *(f"{name}.{field}" for name in scope.tensors for field in fields),
            *(f"{name}.present" for name, variable in scope.tensors.items() if variable.optional),
            *scope.axes,
            *(f"{id}.{name}" for id, node in scope.nodes.items() for name in node.readable),
            *(f"let.{name}" for name in self._matcher.lets),
        ]
        values = {name: self[name] for name in names if self}
        return {name: value for name, value in values.items() if isinstance(value, int | float | str | tuple)}
