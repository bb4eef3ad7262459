"""Builds `ast` nodes from snippets of our own Python, whose names are holes."""

import ast
from collections.abc import Callable
from functools import cache
from typing import Any

_Builder = Callable[[dict[str, Any]], Any]

# compile() wants a position on every node. Giving it here is several times faster than ast.fix_missing_locations.
POSITION: dict[str, Any] = {"lineno": 1, "col_offset": 0}


def template(source: str, **holes: Any) -> list[ast.stmt]:
    """A hole takes an expression, another name, or, where it stands alone, a list of statements."""
    return _parsed(source)(holes)  # type: ignore[no-any-return]


def load(name: str) -> ast.expr:
    return ast.Name(name, ast.Load(), **POSITION)


def literal(value: bool | float | str | None) -> ast.expr:
    return ast.Constant(value, **POSITION)


@cache
def _parsed(source: str) -> _Builder:
    return _builder(ast.parse(source).body)


def _builder(part: Any) -> _Builder:
    if isinstance(part, list):
        items = [_builder(item) for item in part]
        return lambda holes: [node for item in items for node in _spliced(item(holes))]
    if isinstance(part, ast.Name):
        return lambda holes: _filled(part, holes.get(part.id, part))
    if not isinstance(part, ast.AST) or not any(isinstance(node, ast.Name) for node in ast.walk(part)):
        return lambda holes: part
    kind, fields = type(part), [_builder(getattr(part, name)) for name in part._fields]
    position = POSITION if part._attributes else {}
    return lambda holes: kind(*[field(holes) for field in fields], **position)


def _filled(hole: ast.Name, filling: Any) -> Any:
    return ast.Name(filling, hole.ctx, **POSITION) if isinstance(filling, str) else filling


def _spliced(node: Any) -> list[Any]:
    return node.value if isinstance(node, ast.Expr) and isinstance(node.value, list) else [node]
