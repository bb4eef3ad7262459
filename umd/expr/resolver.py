"""The syntax of references, and what the checker asks of whoever knows what they name."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from umd.expr.errors import SHAPE_OF_FORMULA, Fault, bad_step, malformed_reference, no_such_member
from umd.expr.tree import Expr, constant, make, narrowed
from umd.expr.types import ARRAY, INT, Type
from umd.files.diagnostics import Diagnostic

_REFERENCE = re.compile(r"\$[A-Za-z_]\w*(\.[A-Za-z_]\w*|\[-?[0-9]{1,9}\]){0,8}", re.ASCII)

# The names and indices in a reference: ["x", "dims", 0] for "$x.dims[0]".
Steps = list[str | int]


@dataclass(kw_only=True)
class Resolver(ABC):
    """The names that expressions can read, apart from `$let`, `$_` and `$_i`. Its methods raise Fault."""

    # The types of the `$kernel` fields, or None where no KMD gives them.
    kernel: Mapping[str, Type] | None = None
    # Values that are read by their whole name, as a table's columns are.
    symbols: Mapping[str, Type] = field(default_factory=dict)
    # Whether any other reference is taken on trust, as under a native graph match.
    is_open: bool = False

    @abstractmethod
    def resolve(self, reference: str) -> Expr:
        """The core expression that reads a reference."""

    def follow(self, value: Expr, name: str, steps: Steps) -> Expr:
        """What a `let` or a parameter of this name holds, with the fields and indices that follow the name."""
        return indexed(value, steps)

    def name_axes(self, tensor: str, names: list[object]) -> Expr:
        """Makes the names of a `shape` readable, and gives the test that the tensor's rank fits them."""
        raise Fault(SHAPE_OF_FORMULA)

    def read_literal(self, literal: Expr, beside: Expr, faults: list[Diagnostic]) -> Any:
        """The value that a literal stands for beside an expression with a flavor. None is "every axis in order"."""
        return literal.value


@lru_cache(maxsize=1024)
def split_reference(reference: str) -> tuple[str | int, ...]:
    if not _REFERENCE.fullmatch(reference):
        raise Fault(malformed_reference(reference))
    return tuple(name or int(index) for name, index in re.findall(r"([A-Za-z_]\w*)|\[(-?\d+)", reference))


def indexed(expr: Expr, steps: Steps) -> Expr:
    """The expression with the last steps of its reference applied. They can only be indices."""
    for step in steps:
        if isinstance(step, str) or not expr.type & ARRAY:
            raise Fault(bad_step(expr.type, step))
        expr = make("at", INT, expr if expr.type == ARRAY else narrowed(expr, ARRAY), constant(step))
    return expr


def require(name: str, choices: Collection[str], owner: str, noun: str) -> None:
    if name not in choices:
        raise Fault(no_such_member(name, choices, owner, noun))
