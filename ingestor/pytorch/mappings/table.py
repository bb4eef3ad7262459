"""The table from ATen's operators to the functions that write them in hipDNN's ops."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ingestor.pytorch.draft import Unmapped

# Takes a `GraphDraft` and the operator's arguments. Gives its result, or a tuple with None for any that hipDNN lacks.
Mapper = Callable[..., Any]
Function = TypeVar("Function", bound=Mapper)

MAPPERS: dict[Any, Mapper] = {}
# The operators that may follow any other in a region: they read one element for each that they write.
ELEMENTWISE: set[Any] = set()
# For each operator, an op of hipDNN's that its graph is sure to have, if there is one.
MAIN_OPS: dict[Any, str | None] = {}


def maps(names: str, main_op: str | None, elementwise: bool = False) -> Callable[[Function], Function]:
    """Enters a function for operators such as "add.Tensor relu"."""

    def enter(function: Function) -> Function:
        for name in names.split():
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            MAPPERS[op], MAIN_OPS[op] = function, main_op
            if elementwise:
                ELEMENTWISE.add(op)
        return function

    return enter


def require(condition: object, what: str) -> None:
    if not condition:
        raise Unmapped(f"hipDNN has no {what}")
