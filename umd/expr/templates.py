"""Builds `ast` nodes from snippets of our own Python, whose names are holes."""

import ast
from collections.abc import Callable
from functools import cache
from typing import Any

_Builder = Callable[[dict[str, Any]], Any]

# compile() wants a position on every node. Giving it here is several times faster than ast.fix_missing_locations.
POSITION: dict[str, Any] = {"lineno": 1, "col_offset": 0}
LOAD = ast.Load()


def statements(snippet: str, **holes: Any) -> list[ast.stmt]:
    """A hole takes an expression, another name, or, where it stands alone, a list of statements."""
    return _builder(snippet, "exec")(holes)  # type: ignore[no-any-return]


def expression(snippet: str, **holes: ast.expr | str) -> ast.expr:
    return _builder(snippet, "eval")(holes)  # type: ignore[no-any-return]


def load(name: str) -> ast.expr:
    return ast.Name(name, LOAD, lineno=1, col_offset=0)


def literal(value: Any) -> ast.expr:
    return ast.Constant(value, lineno=1, col_offset=0)


@cache
def _builder(snippet: str, mode: str) -> _Builder:
    tree: Any = ast.parse(snippet, mode=mode)
    return _builder_of(tree.body) or (lambda holes: tree.body)


def _builder_of(part: Any) -> _Builder | None:
    """None for a part with no names in it, which every use can share."""
    if isinstance(part, ast.Name):
        name, context = part.id, part.ctx

        def fill(holes: dict[str, Any]) -> Any:
            filling = holes.get(name, part)
            return ast.Name(filling, context, lineno=1, col_offset=0) if type(filling) is str else filling

        return fill
    if not isinstance(part, list | ast.AST):
        return None
    parts = part if isinstance(part, list) else [getattr(part, field) for field in part._fields]
    builders = [(index, builder) for index, builder in enumerate(map(_builder_of, parts)) if builder]
    kind: Any = type(part)
    is_block = any(isinstance(each, ast.Expr) for each in parts)

    def build(holes: dict[str, Any]) -> Any:
        built = parts.copy()
        for index, builder in builders:
            built[index] = builder(holes)
        if kind is not list:
            return kind(*built, lineno=1, col_offset=0)
        return [statement for each in built for statement in _spliced(each)] if is_block else built

    return build if builders else None


def _spliced(node: Any) -> list[Any]:
    return node.value if isinstance(node, ast.Expr) and isinstance(node.value, list) else [node]
