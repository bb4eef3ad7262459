"""The one expression language of criteria, launch formulas, defines and features."""

from umd.expr.checker import NOWHERE, Checker, compile_expression
from umd.expr.explain import Decline, explain, infix, show
from umd.expr.interpreter import Interpreter, Metadata
from umd.expr.lowering import lower_filter, lower_predicate, lower_rows, lower_values
from umd.expr.scope import NodeVariable, Scope, Variable
from umd.expr.tree import (
    ANY,
    ARRAY,
    BOOL,
    FLOAT,
    INT,
    NUMBER,
    SCALAR,
    STRING,
    TENSOR,
    VALUE,
    Binding,
    Expr,
    Type,
    conjuncts,
    references,
)

__all__ = [
    "ANY", "ARRAY", "BOOL", "FLOAT", "INT", "NOWHERE", "NUMBER", "SCALAR", "STRING", "TENSOR", "VALUE",
    "Binding", "Checker", "Decline", "Expr", "Interpreter", "Metadata", "NodeVariable", "Scope", "Type", "Variable",
    "compile_expression", "conjuncts", "explain", "infix", "lower_filter", "lower_predicate", "lower_rows",
    "lower_values", "references", "show",
]  # fmt: skip
