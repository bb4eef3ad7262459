"""The one expression language of criteria, launch formulas, defines and features.

The checker turns what authors write (`operators`) into a tree of a few typed operations (`core`), and every back end
handles only those. What a reference names is left to a `Resolver`, so nothing here knows of graphs.
"""

from umd.expr.checker import Checker, compile_expression
from umd.expr.expansion import expand
from umd.expr.explain import Decline, explain
from umd.expr.fault_log import NOWHERE
from umd.expr.interpreter import Interpreter, Metadata
from umd.expr.lowering import lower_filter, lower_predicate, lower_rows, lower_values
from umd.expr.printing import infix, show
from umd.expr.tree import Binding, Expr, conjuncts, references
from umd.expr.types import ANY, ARRAY, BOOL, FLOAT, INT, NUMBER, SCALAR, STRING, TENSOR, VALUE, Type

__all__ = [
    "ANY", "ARRAY", "BOOL", "FLOAT", "INT", "NOWHERE", "NUMBER", "SCALAR", "STRING", "TENSOR", "VALUE",
    "Binding", "Checker", "Decline", "Expr", "Interpreter", "Metadata", "Type",
    "compile_expression", "conjuncts", "expand", "explain", "infix", "lower_filter", "lower_predicate",
    "lower_rows", "lower_values", "references", "show",
]  # fmt: skip
